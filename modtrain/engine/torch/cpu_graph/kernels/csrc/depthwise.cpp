// A convolution in which each channel has one filter of its own, and its gradients.
//
// The arrays are channels-last, of type ELEMENT, with at least a vector of channels. A thread takes
// one vector of an image's channels at a time, and keeps it on a canvas with the padding around it.

#include "elements.h"
#include "geometry.h"

namespace {

struct Layout : Geometry {
    const long vectors = ceil_div(channels, LANES), taps = window_height * window_width;

    explicit Layout(const Geometry& geometry) : Geometry(geometry) {}

    // The last vector overlaps the one before it, so that it is whole.
    long first_channel(long vector) const { return min(vector * LANES, channels - LANES); }
};

// `rows` by `columns` pixels of an image: from (`top`, `left`) on, and `spacing` apart.
struct Picture {
    long rows, columns, top, left, spacing_y, spacing_x;
};

// It has room for the windows of `rows` by `columns` outputs. What is never painted stays zero.
struct Canvas {
    const long height, width, pixels;
    const Scratch<Vector> values{height * width};
    // Where each output's window starts, and where each tap lies from there.
    const Scratch<long> corners{pixels}, taps;

    Canvas(const Layout& g, long rows, long columns, long stride_y, long stride_x)
        : height((rows - 1) * stride_y + g.window_height),
          width((columns - 1) * stride_x + g.window_width), pixels(rows * columns), taps(g.taps) {
        for (long at = 0; at < pixels; ++at)
            corners[at] = at / columns * stride_y * width + at % columns * stride_x;
        for (long at = 0; at < g.taps; ++at)
            taps[at] = at / g.window_width * width + at % g.window_width;
    }

    void paint(const ELEMENT* image, long channels, const Picture& p) const {
        for (long row = 0, y = p.top; row < p.rows && y < height; ++row, y += p.spacing_y) {
            const ELEMENT* from = image + row * p.columns * channels;
            for (long column = 0, x = p.left; y >= 0 && column < p.columns && x < width;
                 ++column, x += p.spacing_x, from += channels) {
                __builtin_prefetch(from + 64 / sizeof(ELEMENT), 0, 2);
                if (x >= 0) values[y * width + x] = vector_at(from);
            }
        }
    }
};

// A filter's taps lie side by side, and a vector needs one tap of several filters.
void gather_filters(const Layout& g, const ELEMENT* weight, bool reversed, Vector* filters) {
    for (long vector = 0; vector < g.vectors; ++vector)
        for (long lane = 0; lane < LANES; ++lane)
            for (long tap = 0; tap < g.taps; ++tap)
                filters[vector * g.taps + (reversed ? g.taps - 1 - tap : tap)][lane] =
                    load(weight + (g.first_channel(vector) + lane) * g.taps + tap);
}

void correlate(const Layout& g, const ELEMENT* images, const Picture& picture,
               const Vector* filters, const ELEMENT* bias, long rows, long columns, long stride_y,
               long stride_x, ELEMENT* output) {
    constexpr int PIXELS = 8;
    const long channels = g.channels, taps = g.taps;
#pragma omp parallel
    {
        const Canvas canvas(g, rows, columns, stride_y, stride_x);
        const long pixels = canvas.pixels, *offsets = canvas.taps;
#pragma omp for schedule(static) nowait
        for (long task = 0; task < g.images * g.vectors; ++task) {
            const long image = task / g.vectors, first = g.first_channel(task % g.vectors);
            const Vector* filter = filters + task % g.vectors * taps;
            const Vector shift = bias ? vector_at(bias + first) : Vector{};
            canvas.paint(images + image * picture.rows * picture.columns * channels + first,
                         channels, picture);
            ELEMENT* to = output + image * pixels * channels + first;
            for (long pixel = 0; pixel < pixels; pixel += PIXELS) {
                const Vector* windows[PIXELS];
                Vector sums[PIXELS];
                UNROLLED for (int p = 0; p < PIXELS; ++p) {
                    windows[p] = canvas.values + canvas.corners[min(pixel + p, pixels - 1)];
                    sums[p] = shift;
                }
                for (long tap = 0; tap < taps; ++tap)
                    UNROLLED for (int p = 0; p < PIXELS; ++p)
                        sums[p] += windows[p][offsets[tap]] * filter[tap];
                UNROLLED for (int p = 0; p < PIXELS; ++p)
                    if (pixel + p < pixels) store(to + (pixel + p) * channels, sums[p]);
            }
        }
    }
}

}  // namespace

extern "C" void forward(const Geometry* geometry, const ELEMENT* data, const ELEMENT* weight,
                        const ELEMENT* bias, ELEMENT* output) {
    const Layout g(*geometry);
    const Scratch<Vector> filters(g.vectors * g.taps);
    gather_filters(g, weight, false, filters);
    correlate(g, data, {g.height, g.width, g.pad_y, g.pad_x, 1, 1}, filters, bias, g.out_height,
              g.out_width, g.stride_y, g.stride_x, output);
}

// This is such a convolution too: of the gradient spaced out by the stride, with the taps reversed.
extern "C" void data_gradient(const Geometry* geometry, const ELEMENT* grad, const ELEMENT* weight,
                              ELEMENT* data_grad) {
    const Layout g(*geometry);
    const Scratch<Vector> filters(g.vectors * g.taps);
    gather_filters(g, weight, true, filters);
    const long top = g.window_height - 1 - g.pad_y, left = g.window_width - 1 - g.pad_x;
    correlate(g, grad, {g.out_height, g.out_width, top, left, g.stride_y, g.stride_x}, filters,
              nullptr, g.height, g.width, 1, 1, data_grad);
}

extern "C" void weight_gradient(const Geometry* geometry, const ELEMENT* grad, const ELEMENT* data,
                                ELEMENT* weight_grad) {
    constexpr int TAPS = 9;
    const Layout g(*geometry);
    const long channels = g.channels, size = g.vectors * g.taps, threads = omp_get_max_threads();
    const Scratch<Vector> shares(threads * size);
#pragma omp parallel
    {
        const Canvas canvas(g, g.out_height, g.out_width, g.stride_y, g.stride_x);
        const long pixels = canvas.pixels, *corners = canvas.corners;
        // Each thread always gets the same images, so that the sum is rounded the same way.
#pragma omp for schedule(static) nowait
        for (long task = 0; task < g.images * g.vectors; ++task) {
            const long image = task / g.vectors, first = g.first_channel(task % g.vectors);
            canvas.paint(data + image * g.height * g.width * channels + first, channels,
                         {g.height, g.width, g.pad_y, g.pad_x, 1, 1});
            Vector* share = shares + omp_get_thread_num() * size + task % g.vectors * g.taps;
            for (long tap = 0; tap < g.taps; tap += TAPS) {
                const Vector* taps[TAPS];
                Vector sums[TAPS] = {};
                UNROLLED for (int t = 0; t < TAPS; ++t)
                    taps[t] = canvas.values + canvas.taps[min(tap + t, g.taps - 1)];
                const ELEMENT* from = grad + image * pixels * channels + first;
                for (long pixel = 0; pixel < pixels; ++pixel, from += channels) {
                    __builtin_prefetch(from + 64 / sizeof(ELEMENT), 0, 2);
                    const Vector factor = vector_at(from);
                    UNROLLED for (int t = 0; t < TAPS; ++t)
                        sums[t] += taps[t][corners[pixel]] * factor;
                }
                UNROLLED for (int t = 0; t < TAPS; ++t)
                    if (tap + t < g.taps) share[tap + t] += sums[t];
            }
        }
    }
    for (long at = 0; at < size; ++at) {
        for (long thread = 1; thread < threads; ++thread) shares[at] += shares[thread * size + at];
        ELEMENT* to = weight_grad + g.first_channel(at / g.taps) * g.taps + at % g.taps;
        for (long lane = 0; lane < LANES; ++lane)
            store(to + lane * g.taps, float(shares[at][lane]));
    }
}
