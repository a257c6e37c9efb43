// Batch normalisation with the sum and the ReLU around it, on channels-last float32 arrays.
//
// These are bound by memory, so each reads and writes its arrays as few times as it can. Any
// pointer that stands for an optional part may be null.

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

    // Repeats a row's first pixel over the rest of it.
    void spread(float* row) const {
        for (long c = channels; c < width; ++c) row[c] = row[c - channels];
    }
};

}  // namespace

extern "C" void statistics(const Extent* extent, const float* data, double eps, double momentum,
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
            const float *origin = data + t.start(chunk), *end = data + t.start(chunk + 1);
            for (const float* row = origin; row < end; row += t.width) {
#pragma omp simd
                for (long c = 0; c < t.width; ++c) {
                    const float step = row[c] - origin[c];
                    first[c] += step;
                    second[c] += step * step;
                }
            }
            const double count = (end - origin) / t.width;
#pragma omp simd
            for (long c = 0; c < t.width; ++c) {
                own_values[c] += count * origin[c] + first[c];
                own_squares[c] += (count * origin[c] + 2.0 * first[c]) * origin[c] + second[c];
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

// output = (data - mean) * inverse_std * gamma + beta + addend, and then the ReLU if `rectify`.
extern "C" void normalise(const Extent* extent, const float* data, const float* mean,
                          const float* inverse_std, const float* gamma, const float* beta,
                          const float* addend, long rectify, float* output) {
    const Table t(*extent);
    const Scratch<float> centre(t.width), scale(t.width), shift(t.width), nothing(t.width);
    for (long c = 0; c < t.channels; ++c) {
        centre[c] = mean[c];
        scale[c] = inverse_std[c] * (gamma ? gamma[c] : 1);
        shift[c] = beta ? beta[c] : 0;
    }
    t.spread(centre), t.spread(scale), t.spread(shift);
    const float floor = rectify ? 0 : -__builtin_inff();

#pragma omp parallel for schedule(static) firstprivate(floor)
    for (long at = 0; at < t.rows * t.width; at += t.width) {
        const float* more = addend ? addend + at : nothing;
#pragma omp simd
        for (long c = 0; c < t.width; ++c) {
            const float value = (data[at + c] - centre[c]) * scale[c] + shift[c] + more[c];
            output[at + c] = value < floor ? floor : value;
        }
    }
}

// The gradients of normalising by the batch's own statistics.
//
// With `rectified`, the output of a ReLU that followed, they start from `gated`. That is written
// here, and is grad + addend wherever the ReLU let its input through.
extern "C" void gradients(const Extent* extent, const float* grad, const float* addend,
                          const float* rectified, const float* data, const float* mean,
                          const float* inverse_std, const float* gamma, float* data_grad,
                          float* gamma_grad, float* beta_grad, float* gated) {
    const Table t(*extent);
    const Sums grads(t.width, t.channels), products(t.width, t.channels);
    const Scratch<float> centre(t.width), nothing(t.width);
    for (long c = 0; c < t.width; ++c) centre[c] = mean[c % t.channels];
    const float* start = rectified ? gated : grad;

#pragma omp parallel
    {
        const Scratch<float> first(t.width), second(t.width);
        double *own_grads = grads.own(), *own_products = products.own();
#pragma omp for schedule(static) nowait
        for (long chunk = 0; chunk < t.chunks; ++chunk) {
            for (long at = t.start(chunk); at < t.start(chunk + 1); at += t.width) {
                if (rectified) {
                    const float* more = addend ? addend + at : nothing;
#pragma omp simd
                    for (long c = 0; c < t.width; ++c) {
                        const float value = grad[at + c] + more[c];
                        gated[at + c] = rectified[at + c] <= 0 ? 0 : value;
                    }
                }
#pragma omp simd
                for (long c = 0; c < t.width; ++c) {
                    first[c] += start[at + c];
                    second[c] += start[at + c] * (data[at + c] - centre[c]);
                }
            }
            for (long c = 0; c < t.width; ++c) {
                own_grads[c] += first[c];
                own_products[c] += second[c];
                first[c] = second[c] = 0;
            }
        }
    }

    const Scratch<float> scale(t.width), offset(t.width), slope(t.width);
    for (long c = 0; c < t.channels; ++c) {
        const double of_beta = grads.of(c), of_gamma = products.of(c) * inverse_std[c];
        if (beta_grad) beta_grad[c] = of_beta;
        if (gamma_grad) gamma_grad[c] = of_gamma;
        scale[c] = inverse_std[c] * (gamma ? gamma[c] : 1);
        offset[c] = of_beta / t.pixels;
        slope[c] = of_gamma * inverse_std[c] / t.pixels;
    }
    if (!data_grad) return;
    t.spread(scale), t.spread(offset), t.spread(slope);

#pragma omp parallel for schedule(static)
    for (long at = 0; at < t.rows * t.width; at += t.width) {
#pragma omp simd
        for (long c = 0; c < t.width; ++c)
            data_grad[at + c] =
                (start[at + c] - offset[c] - (data[at + c] - centre[c]) * slope[c]) * scale[c];
    }
}
