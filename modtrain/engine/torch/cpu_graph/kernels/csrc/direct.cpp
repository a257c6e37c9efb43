// A two-dimensional convolution and its gradients, on channels-last float32 arrays.
//
// In that layout each row of a window is one run of floats, in the image as in a filter. So all
// three are products of matrices that can be read where they lie, and share one register tile:
//
//                    rows      vectors   summed over
//   output           pixels    filters   the window
//   data gradient    pixels    window    filters, and then added into the image
//   weight gradient  filters   window    pixels
//
// A thread takes one band of an image at a time, and keeps it on a canvas that has the padding
// around it.

#include "epilogue.h"
#include "geometry.h"
#include "tile.h"

namespace {

struct Band {
    long image, top, rows;
};

struct Layout : Geometry {
    // A band's gradient also comes from this many rows of the output above it.
    const long overlap = (window_height - 1) / stride_y;
    const long bands_per_image = ceil_div(out_height, band_height);
    const long bands = images * bands_per_image;

    const long run = window_width * channels, window = window_height * run;
    const long run_vectors = ceil_div(run, LANES), window_vectors = window_height * run_vectors;

    const long line = width * channels, canvas_line = (width + 2 * pad_x) * channels;
    // A run's last vector may reach past it.
    const long canvas_size =
        ((band_height + overlap) * stride_y + window_height) * canvas_line + LANES;

    explicit Layout(const Geometry& geometry) : Geometry(geometry) {}

    Band band(long number) const {
        const long top = number % bands_per_image * band_height;
        return {number / bands_per_image, top, min(band_height, out_height - top)};
    }

    // Where a band starts in the output.
    long out_offset(const Band& band) const {
        return (band.image * out_height + band.top) * out_width * filters;
    }

    // Where one of a window's vectors lies on the canvas, from the window's corner.
    long tap(long vector) const {
        return vector / run_vectors * canvas_line + vector % run_vectors * LANES;
    }

    // Where the same one lies in a filter, and how many of its lanes belong to the window.
    long in_filter(long vector) const {
        return vector / run_vectors * run + vector % run_vectors * LANES;
    }
    long lanes(long vector) const { return min(LANES, run - vector % run_vectors * LANES); }

    // The corner of each pixel's window on the canvas.
    void find_corners(long* corners, long rows) const {
        for (long y = 0; y < rows; ++y)
            for (long x = 0; x < out_width; ++x)
                *corners++ = y * stride_y * canvas_line + x * stride_x * channels;
    }

    // Copies in what the band's windows cover. The margins are never written, and stay zero.
    void paint(float* canvas, const float* data, const Band& band) const {
        const long first = band.top * stride_y - pad_y;
        for (long row = 0; row < (band.rows - 1) * stride_y + window_height; ++row) {
            float* to = canvas + row * canvas_line + pad_x * channels;
            if (first + row < 0 || first + row >= height) zero(to, line);
            else copy(to, data + (band.image * height + first + row) * line, line);
        }
    }
};

// The weight gradient goes through a band in steps of about this many pixels, which stay in L1.
constexpr long PIXELS_AT_ONCE = 128;

}  // namespace

extern "C" void forward(const Geometry* geometry, const float* data, const float* weight,
                        const float* bias, const float* scale, const float* shift,
                        const float* addend, long rectify, float* output) {
    const Layout g(*geometry);
    const Epilogue epilogue{scale, shift, addend, rectify};
    const long vectors = ceil_div(g.filters, LANES);
    const Scratch<float> panels(vectors * LANES * g.window), biases(vectors * LANES);
    const Scratch<long> corners(g.band_height * g.out_width);
    g.find_corners(corners, g.band_height);
    if (bias) copy(biases, bias, g.filters);

#pragma omp parallel
    {
        for (long first = 0, width; first < vectors; first += width) {
            width = panel_width(vectors - first);
            const long filters = min(width * LANES, g.filters - first * LANES);
            const long start = first * LANES * g.window;
#pragma omp for schedule(static) nowait
            for (long at = 0; at < g.window; ++at)
                for (long f = 0; f < filters; ++f)
                    panels[start + at * width * LANES + f] = weight[start + f * g.window + at];
        }
        const Scratch<float> canvas(g.canvas_size);
#pragma omp barrier
#pragma omp for schedule(dynamic) nowait
        for (long number = 0; number < g.bands; ++number) {
            const Band band = g.band(number);
            const long pixels = band.rows * g.out_width;
            g.paint(canvas, data, band);
            for_each_panel(vectors, [&](auto empty, long first) {
                constexpr int R = empty.rows, V = empty.vectors;
                const float *windows[R], *columns[V];
                UNROLLED for (int v = 0; v < V; ++v)
                    columns[v] = panels + first * LANES * g.window + v * LANES;
                const Vector* own = &vector_at(biases + first * LANES);
                for (long pixel = 0; pixel < pixels; pixel += R) {
                    UNROLLED for (int r = 0; r < R; ++r)
                        windows[r] = canvas + corners[min(pixel + r, pixels - 1)];
                    decltype(empty) tile;
                    for (long y = 0; y < g.window_height; ++y)
                        tile.add(windows, y * g.canvas_line, 1,
                                 columns, y * g.run * V * LANES, V * LANES, g.run);
                    float* out = output + g.out_offset(band) + pixel * g.filters + first * LANES;
                    tile.store(out, g.filters, pixels - pixel, g.filters - first * LANES,
                               [&](Vector sum, int v) { return sum + own[v]; });
                }
            });
            for (long pixel = 0; pixel < pixels && !epilogue.is_empty(); ++pixel) {
                const long at = g.out_offset(band) + pixel * g.filters;
                float* sums = output + at;
                along(g.filters, EACH(lanes) {
                    lanes.put(sums, epilogue.of(lanes.of(sums), lanes, at));
                });
            }
        }
    }
}

extern "C" void data_gradient(const Geometry* geometry, const float* grad, const float* weight,
                              float* data_grad) {
    const Layout g(*geometry);
    // Lanes past the end of a run hold zeros, so they add nothing to the next pixel.
    const Scratch<float> panels(g.window_vectors * LANES * g.filters);
    const Scratch<long> corners((g.band_height + g.overlap) * g.out_width);
    g.find_corners(corners, g.band_height + g.overlap);

#pragma omp parallel
    {
        for (long first = 0, width; first < g.window_vectors; first += width) {
            width = panel_width(g.window_vectors - first);
            for (long v = 0; v < width; ++v) {
                const float* from = weight + g.in_filter(first + v);
                const long lanes = g.lanes(first + v);
#pragma omp for schedule(static) nowait
                for (long f = 0; f < g.filters; ++f)
                    copy(panels + (first * g.filters + f * width + v) * LANES,
                         from + f * g.window, lanes);
            }
        }
        const Scratch<float> canvas(g.canvas_size);
#pragma omp barrier
#pragma omp for schedule(dynamic) nowait
        for (long number = 0; number < g.bands; ++number) {
            const Band own = g.band(number);
            const long above = min(g.overlap, own.top);
            const Band band{own.image, own.top - above, own.rows + above};
            const long pixels = band.rows * g.out_width;
            const float* grads = grad + g.out_offset(band);
            zero(canvas, g.canvas_size);
            for_each_panel(g.window_vectors, [&](auto empty, long first) {
                constexpr int R = empty.rows, V = empty.vectors;
                const float *rows[R], *columns[V];
                float* taps[V];
                UNROLLED for (int v = 0; v < V; ++v) {
                    columns[v] = panels + (first * g.filters + v) * LANES;
                    taps[v] = canvas + g.tap(first + v);
                }
                for (long pixel = 0; pixel < pixels; pixel += R) {
                    UNROLLED for (int r = 0; r < R; ++r)
                        rows[r] = grads + min(pixel + r, pixels - 1) * g.filters;
                    decltype(empty) tile;
                    tile.add(rows, 0, 1, columns, 0, V * LANES, g.filters);
                    UNROLLED for (int r = 0; r < R; ++r) {
                        if (pixel + r >= pixels) break;
                        const long corner = corners[pixel + r];
                        UNROLLED for (int v = 0; v < V; ++v)
                            vector_at(taps[v] + corner) += tile.sums[r][v];
                    }
                }
            });

            // The band's own rows of the image end where the next band's first window starts.
            const bool is_last = own.top + own.rows == g.out_height;
            const long next = (own.top + own.rows) * g.stride_y - g.pad_y;
            const long origin = band.top * g.stride_y - g.pad_y;
            for (long y = max(own.top * g.stride_y - g.pad_y, 0);
                 y < g.height && (is_last || y < next); ++y)
                copy(data_grad + (band.image * g.height + y) * g.line,
                     canvas + (y - origin) * g.canvas_line + g.pad_x * g.channels, g.line);
        }
    }
}

extern "C" void weight_gradient(const Geometry* geometry, const float* grad, const float* data,
                                float* weight_grad) {
    const Layout g(*geometry);
    const long filter_size = g.window_vectors * LANES, size = g.filters * filter_size;
    const long rows_at_once = ceil_div(PIXELS_AT_ONCE, g.out_width);
    const Scratch<float*> shares(omp_get_max_threads());

#pragma omp parallel
    {
        const Scratch<float> canvas(g.canvas_size), share(size);
        shares[omp_get_thread_num()] = share;
        // Each thread always gets the same bands, so that the sum is rounded the same way.
#pragma omp for schedule(static)
        for (long number = 0; number < g.bands; ++number) {
            const Band band = g.band(number);
            const float* grads = grad + g.out_offset(band);
            g.paint(canvas, data, band);
            for (long top = 0; top < band.rows; top += rows_at_once) {
                for_each_panel(g.window_vectors, [&](auto empty, long first) {
                    constexpr int R = empty.rows, V = empty.vectors;
                    const float *filters[R], *taps[V];
                    UNROLLED for (int v = 0; v < V; ++v) taps[v] = canvas + g.tap(first + v);
                    for (long f = 0; f < g.filters; f += R) {
                        UNROLLED for (int r = 0; r < R; ++r)
                            filters[r] = grads + min(f + r, g.filters - 1);
                        decltype(empty) tile;
                        for (long y = top; y < min(top + rows_at_once, band.rows); ++y)
                            tile.add(filters, y * g.out_width * g.filters, g.filters,
                                     taps, y * g.stride_y * g.canvas_line,
                                     g.stride_x * g.channels, g.out_width);
                        UNROLLED for (int r = 0; r < R; ++r) {
                            if (f + r >= g.filters) break;
                            float* to = share + (f + r) * filter_size + first * LANES;
                            UNROLLED for (int v = 0; v < V; ++v)
                                vector_at(to + v * LANES) += tile.sums[r][v];
                        }
                    }
                });
            }
        }

        const int threads = omp_get_num_threads();
#pragma omp for schedule(static)
        for (long f = 0; f < g.filters; ++f) {
            float* total = shares[0] + f * filter_size;
            for (int thread = 1; thread < threads; ++thread)
                for (long at = 0; at < filter_size; at += LANES)
                    vector_at(total + at) += vector_at(shares[thread] + f * filter_size + at);
            for (long y = 0; y < g.window_height; ++y)
                copy(weight_grad + f * g.window + y * g.run,
                     total + y * g.run_vectors * LANES, g.run);
        }
    }
}
