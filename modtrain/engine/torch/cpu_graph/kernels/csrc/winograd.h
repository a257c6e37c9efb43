// A 3x3 convolution of stride 1 and its gradients, by one of Winograd's algorithms.
//
// A patch of the image and a filter are each transformed into a square of cells. Their products,
// summed over the channels, transform back into SIDE x SIDE outputs. Arrays are channels-last
// float32. Channels and filters both have to fill whole vectors.
//
// The file that includes this one gives:
//
//   SIDE
//   PATCHES                      how many a thread takes at once; each tile's rows must divide it
//   OfData, OfFilter, ToOutput   the transforms along one axis
//   ToFilter, OfOutput           the transposes of the last two

#include "epilogue.h"
#include "geometry.h"
#include "tile.h"

namespace {

constexpr int PATCH = SIDE + 2, CELLS = PATCH * PATCH;

// Applies a transform along both axes of a square, whose cells are numbered row by row.
template <class Rule, int FROM, int TO, class Load, class Store>
INLINE void transform(Load load, Store store) {
    Vector rows[FROM][TO], before[FROM], after[TO];
    UNROLLED for (int y = 0; y < FROM; ++y) {
        UNROLLED for (int x = 0; x < FROM; ++x) before[x] = load(y * FROM + x);
        Rule::apply(before, rows[y]);
    }
    UNROLLED for (int x = 0; x < TO; ++x) {
        UNROLLED for (int y = 0; y < FROM; ++y) before[y] = rows[y][x];
        Rule::apply(before, after);
        UNROLLED for (int y = 0; y < TO; ++y) store(y * TO + x, after[y]);
    }
}

// One matrix for each cell. An odd cache line between them keeps them in different sets.
struct Planes {
    const long width, step;
    const Scratch<float> values;

    Planes(long rows, long width) : width(width), step(rows * width + 16), values(CELLS * step) {}

    INLINE float* at(long cell, long row = 0) const { return values + cell * step + row * width; }
};

// A patch's place: the top left of its outputs.
struct Place {
    long image, y, x;
};

struct Layout : Geometry {
    const long across = ceil_div(out_width, SIDE), down = ceil_div(out_height, SIDE);
    const long patches = images * down * across, groups = ceil_div(patches, PATCHES);
    const long data_size = images * height * width * channels;
    const long output_size = images * out_height * out_width * filters;

    explicit Layout(const Geometry& geometry) : Geometry(geometry) {}

    long patches_in(long group) const { return min(PATCHES, patches - group * PATCHES); }

    // Asks for one cell's share of a later group's part of an array. The transforms do too little
    // arithmetic to hide a wait for memory, so that is done beside the products.
    INLINE void prefetch(const float* array, long size, long group, long cell) const {
        const long part = size * PATCHES / patches;
        const float* from = array + (group + 2) * part + cell * part / CELLS;
        for (long at = 0; at <= part / CELLS; at += 16) __builtin_prefetch(from + at, 0, 2);
    }

    template <class Work>
    INLINE void for_each_patch(long group, Work work) const {
        const long first = group * PATCHES;
        Place at{first / across / down, first / across % down * SIDE, first % across * SIDE};
        for (long patch = 0; patch < patches_in(group); ++patch) {
            work(patch, at);
            if ((at.x += SIDE) < out_width) continue;
            at.x = 0;
            if ((at.y += SIDE) >= out_height) at.y = 0, ++at.image;
        }
    }
};

// Points at each pixel of a square in an array of images, or at `outside`.
template <int N, class Float>
INLINE void find_pixels(Float** pixels, Float* images, Place at, long height, long width,
                        long channels, Float* outside) {
    Float* corner = images + ((at.image * height + at.y) * width + at.x) * channels;
    UNROLLED for (int y = 0; y < N; ++y)
        UNROLLED for (int x = 0; x < N; ++x)
            pixels[y * N + x] = corner + (y * width + x) * channels;
    if (at.y >= 0 && at.x >= 0 && at.y + N <= height && at.x + N <= width) return;
    for (long y = at.y; y < at.y + N; ++y)
        for (long x = at.x; x < at.x + N; ++x, ++pixels)
            if (y < 0 || y >= height || x < 0 || x >= width) *pixels = outside;
}

// Transforms a group's squares of `images`, which start `up` and `left` of their places.
template <class Rule, int FROM>
void gather(const Layout& g, long group, const float* images, long height, long width, long up,
            long left, const float* zeros, const Planes& planes) {
    const long channels = planes.width, step = planes.step;
    g.for_each_patch(group, [&](long patch, Place at) {
        const float* pixels[FROM * FROM];
        at.y -= up, at.x -= left;
        find_pixels<FROM>(pixels, images, at, height, width, channels, zeros);
        float* row = planes.at(0, patch);
        for (long c = 0; c < channels; c += LANES)
            transform<Rule, FROM, PATCH>(
                [&](int cell) { return vector_at(pixels[cell] + c); },
                [&](int cell, Vector v) { vector_at(row + cell * step + c) = v; });
    });
}

// `taps` holds nine matrices of channels by filters: `tap_step` apart, with rows `row_step` apart.
void convolve(const Layout& g, const float* data, const float* taps, long tap_step, long row_step,
              const float* bias, const Epilogue epilogue, float* output) {
    const long vectors = g.filters / LANES;
    const Planes weights(g.channels, g.filters);
    const Scratch<float> zeros(max(g.channels, g.filters));
    if (!bias) bias = zeros;

#pragma omp parallel
    {
        // Each panel of the weights lies in one piece, as a tile reads it.
#pragma omp for schedule(static)
        for (long c = 0; c < g.channels; ++c)
            for (long first = 0, width; first < vectors; first += width) {
                width = panel_width(vectors - first);
                for (long v = 0; v < width; ++v) {
                    const float* from = taps + c * row_step + (first + v) * LANES;
                    const long to = (first * g.channels + c * width + v) * LANES;
                    transform<OfFilter, 3, PATCH>(
                        [&](int tap) { return vector_at(from + tap * tap_step); },
                        [&](int cell, Vector value) { vector_at(weights.at(cell) + to) = value; });
                }
            }

        const Planes patches(PATCHES, g.channels), products(PATCHES, g.filters);
#pragma omp for schedule(guided) nowait
        for (long group = 0; group < g.groups; ++group) {
            gather<OfData, PATCH>(g, group, data, g.height, g.width, g.pad_y, g.pad_x, zeros,
                                  patches);

            const long count = g.patches_in(group), channels = g.channels, filters = g.filters;
            for (long cell = 0; cell < CELLS; ++cell) {
                g.prefetch(data, g.data_size, group, cell);
                g.prefetch(output, g.output_size, group, cell);
                for_each_panel(vectors, [&](auto empty, long first) {
                    constexpr int R = empty.rows, V = empty.vectors;
                    const float *rows[R], *columns[V];
                    UNROLLED for (int r = 0; r < R; ++r) rows[r] = patches.at(cell, r);
                    UNROLLED for (int v = 0; v < V; ++v)
                        columns[v] = weights.at(cell) + (first * channels + v) * LANES;
                    float* to = products.at(cell) + first * LANES;
                    for (long patch = 0; patch < count; patch += R) {
                        decltype(empty) tile;
                        tile.add(rows, patch * channels, 1, columns, 0, V * LANES, channels);
                        UNROLLED for (int r = 0; r < R; ++r, to += filters)
                            UNROLLED for (int v = 0; v < V; ++v)
                                vector_at(to + v * LANES) = tile.sums[r][v];
                    }
                });
            }

            const long step = products.step;
            g.for_each_patch(group, [&](long patch, Place at) {
                float* pixels[SIDE * SIDE];
                find_pixels<SIDE, float>(pixels, output, at, g.out_height, g.out_width, filters,
                                         nullptr);
                const float* row = products.at(0, patch);
                for (long f = 0; f < filters; f += LANES)
                    transform<ToOutput, PATCH, SIDE>(
                        [&](int cell) { return vector_at(row + cell * step + f); },
                        [&](int cell, Vector v) {
                            if (!pixels[cell]) return;
                            const Lanes<true> lanes{f, LANES};
                            v = epilogue.of(v + lanes.of(bias), lanes, pixels[cell] - output);
                            lanes.put(pixels[cell], v);
                        });
            });
        }
    }
}

}  // namespace

extern "C" void forward(const Geometry* geometry, const float* data, const float* weight,
                        const float* bias, const float* scale, const float* shift,
                        const float* addend, long rectify, float* output) {
    const Layout g(*geometry);
    const long window = 9 * g.channels;
    const Scratch<float> transposed(window * g.filters);
#pragma omp parallel for schedule(static)
    for (long at = 0; at < window; ++at)
        for (long f = 0; f < g.filters; ++f)
            transposed[at * g.filters + f] = weight[f * window + at];
    convolve(g, data, transposed, g.channels * g.filters, g.filters, bias,
             {scale, shift, addend, rectify}, output);
}

// This is a convolution too: from filters to channels, with the taps in reverse.
extern "C" void data_gradient(const Geometry* geometry, const float* grad, const float* weight,
                              float* data_grad) {
    const Geometry& g = *geometry;
    const Layout back({g.images, g.out_height, g.out_width, g.filters, g.height, g.width,
                       g.channels, 3, 3, 1, 1, 2 - g.pad_y, 2 - g.pad_x, 0});
    convolve(back, grad, weight + 8 * g.channels, -g.channels, 9 * g.channels, nullptr, {},
             data_grad);
}

extern "C" void weight_gradient(const Geometry* geometry, const float* grad, const float* data,
                                float* weight_grad) {
    const Layout g(*geometry);
    const Scratch<float> zeros(max(g.channels, g.filters));
    const Scratch<const Planes*> shares(omp_get_max_threads());

#pragma omp parallel
    {
        const long channels = g.channels, filters = g.filters;
        const Planes patches(PATCHES, channels), grads(PATCHES, filters), share(filters, channels);
        shares[omp_get_thread_num()] = &share;
        // Each thread always gets the same groups, so that the sum is rounded the same way.
#pragma omp for schedule(static)
        for (long group = 0; group < g.groups; ++group) {
            gather<OfData, PATCH>(g, group, data, g.height, g.width, g.pad_y, g.pad_x, zeros,
                                  patches);
            gather<OfOutput, SIDE>(g, group, grad, g.out_height, g.out_width, 0, 0, zeros, grads);

            const long count = g.patches_in(group);
            for (long cell = 0; cell < CELLS; ++cell) {
                g.prefetch(data, g.data_size, group, cell);
                g.prefetch(grad, g.output_size, group, cell);
                for_each_panel(channels / LANES, [&](auto empty, long first) {
                    constexpr int R = empty.rows, V = empty.vectors;
                    const float *rows[R], *columns[V];
                    UNROLLED for (int r = 0; r < R; ++r) rows[r] = grads.at(cell) + r;
                    UNROLLED for (int v = 0; v < V; ++v)
                        columns[v] = patches.at(cell) + (first + v) * LANES;
                    float* to = share.at(cell) + first * LANES;
                    // Rows past the last filter read the gap after the plane, and are dropped.
                    for (long f = 0; f < filters; f += R) {
                        decltype(empty) tile;
                        tile.add(rows, f, filters, columns, 0, channels, count);
                        UNROLLED for (int r = 0; r < R; ++r, to += channels) {
                            if (f + r >= filters) break;
                            UNROLLED for (int v = 0; v < V; ++v)
                                vector_at(to + v * LANES) += tile.sums[r][v];
                        }
                    }
                });
            }
        }

        const int threads = omp_get_num_threads();
#pragma omp for schedule(static)
        for (long f = 0; f < filters; ++f)
            for (long c = 0; c < channels; c += LANES)
                transform<ToFilter, PATCH, 3>(
                    [&](int cell) {
                        Vector total = {};
                        for (int thread = 0; thread < threads; ++thread)
                            total += vector_at(shares[thread]->at(cell, f) + c);
                        return total;
                    },
                    [&](int tap, Vector value) {
                        vector_at(weight_grad + (f * 9 + tap) * channels + c) = value;
                    });
    }
}
