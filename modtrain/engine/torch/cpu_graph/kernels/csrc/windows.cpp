// Channels-last images as a matrix with a row for each window, which makes a convolution a product.

#include "elements.h"
#include "geometry.h"

extern "C" void unfold(const Geometry* geometry, const ELEMENT* data, ELEMENT* windows) {
    const Geometry g = *geometry;
    const long run = g.window_width * g.channels, bytes = sizeof(ELEMENT);
#pragma omp parallel for schedule(static)
    for (long row = 0; row < g.images * g.out_height; ++row) {
        const long image = row / g.out_height, top = row % g.out_height * g.stride_y - g.pad_y;
        ELEMENT* to = windows + row * g.out_width * g.window_height * run;
        for (long column = 0; column < g.out_width; ++column) {
            const long left = column * g.stride_x - g.pad_x;
            const long first = max(left, 0), end = min(left + g.window_width, g.width);
            for (long y = top; y < top + g.window_height; ++y, to += run) {
                const long count = y < 0 || y >= g.height ? 0 : max(end - first, 0) * g.channels;
                if (count < run) __builtin_memset(to, 0, run * bytes);
                const ELEMENT* from =
                    data + ((image * g.height + y) * g.width + first) * g.channels;
                if (count) __builtin_memcpy(to + (first - left) * g.channels, from, count * bytes);
            }
        }
    }
}

// The transpose: each pixel gets the sum over the windows that cover it.
extern "C" void fold(const Geometry* geometry, const ELEMENT* windows, ELEMENT* data) {
    const Geometry g = *geometry;
    const long run = g.window_width * g.channels, line = g.width * g.channels;
    const long padded = line + 2 * g.pad_x * g.channels;
#pragma omp parallel
    {
        const Scratch<float> sums(padded);
#pragma omp for schedule(static) nowait
        for (long row = 0; row < g.images * g.height; ++row) {
            const long image = row / g.height, y = row % g.height + g.pad_y;
            zero(sums, padded);
            for (long down = y % g.stride_y; down < min(g.window_height, y + 1);
                 down += g.stride_y) {
                const long out_y = (y - down) / g.stride_y;
                for (long column = 0; column < g.out_width && out_y < g.out_height; ++column) {
                    const long window = (image * g.out_height + out_y) * g.out_width + column;
                    const ELEMENT* from = windows + (window * g.window_height + down) * run;
                    float* to = sums + column * g.stride_x * g.channels;
                    along(run, EACH(lanes) { lanes.put(to, lanes.of(to) + lanes.of(from)); });
                }
            }
            const float* inner = sums + g.pad_x * g.channels;
            along(line, EACH(lanes) { lanes.put(data + row * line, lanes.of(inner)); });
        }
    }
}
