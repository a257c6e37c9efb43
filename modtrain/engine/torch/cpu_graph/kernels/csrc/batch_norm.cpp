// The statistics of batch normalisation, from one pass over a channels-last array of type ELEMENT.

#include "elements.h"
#include "sums.h"

struct Extent {
    long pixels, channels;
};

namespace {

// The array as a table whose rows hold several pixels, if one is too short for a vector loop.
struct Table : Extent {
    long rows = pixels, width = channels, chunks;

    explicit Table(const Extent& extent) : Extent(extent) {
        for (; width < 128 && rows % 2 == 0; rows /= 2) width *= 2;
        chunks = ceil_div(rows, CHUNK);
    }

    long start(long chunk) const { return min(chunk * CHUNK, rows) * width; }
};

}  // namespace

extern "C" void statistics(const Extent* extent, const ELEMENT* data, double eps, double momentum,
                           float* mean, float* inverse_std, float* running_mean,
                           float* running_var) {
    const Table t(*extent);
    const Sums values(t.width, t.channels), squares(t.width, t.channels);
#pragma omp parallel
    {
        const Scratch<float> first(t.width), second(t.width);
        double *own_values = values.own(), *own_squares = squares.own();
#pragma omp for schedule(static) nowait
        for (long chunk = 0; chunk < t.chunks; ++chunk) {
            // Measured from a chunk's first row, so that a large mean does not swamp the variance.
            const ELEMENT *origin = data + t.start(chunk), *end = data + t.start(chunk + 1);
            for (const ELEMENT* row = origin; row < end; row += t.width) {
#pragma omp simd
                for (long c = 0; c < t.width; ++c) {
                    const float step = load(row + c) - load(origin + c);
                    first[c] += step;
                    second[c] += step * step;
                }
            }
            const double count = (end - origin) / t.width;
#pragma omp simd
            for (long c = 0; c < t.width; ++c) {
                const double from = load(origin + c);
                own_values[c] += count * from + first[c];
                own_squares[c] += (count * from + 2.0 * first[c]) * from + second[c];
                first[c] = second[c] = 0;
            }
        }
    }
    for (long c = 0; c < t.channels; ++c) {
        const double centre = values.of(c) / t.pixels;
        const double spread = squares.of(c) / t.pixels - centre * centre;
        const double variance = spread < 0 ? 0 : spread;
        mean[c] = centre;
        inverse_std[c] = 1 / __builtin_sqrt(variance + eps);
        if (running_mean) running_mean[c] += momentum * (centre - running_mean[c]);
        if (running_var)
            running_var[c] += momentum * (variance * t.pixels / (t.pixels - 1) - running_var[c]);
    }
}
