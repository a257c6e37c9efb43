// The register tile that the convolutions and the matrix product are built on.

#pragma once

#include "elements.h"

// Sums that stay in registers. With their operands, they fill the 16 of AVX2, or the 32 of AVX-512.
template <int V>
struct Tile {
    static constexpr int vectors = V, rows = V == 1 || LANES == 16 ? 8 : 12 / V;
    Vector sums[rows][V] = {};

    // Adds the outer product of one scalar for each row with V vectors, `depth` times.
    INLINE void add(const float* const* scalars, long scalar_at, long scalar_step,
                    const float* const* operands, long operand_at, long operand_step, long depth) {
        for (; depth; --depth, scalar_at += scalar_step, operand_at += operand_step) {
            Vector loaded[V];
            UNROLLED for (int v = 0; v < V; ++v) loaded[v] = vector_at(operands[v] + operand_at);
            UNROLLED for (int r = 0; r < rows; ++r) {
                const float scalar = scalars[r][scalar_at];
                UNROLLED for (int v = 0; v < V; ++v) sums[r][v] += scalar * loaded[v];
            }
        }
    }

    // Writes `finish(sum, vector)` to as many rows and columns as a matrix has left at `to`.
    template <class Finish>
    INLINE void store(float* to, long row_step, long height, long width, Finish finish) const {
        // A tile that sticks out goes there by way of `spare`.
        float spare[rows * V * LANES];
        const bool fits = height >= rows && width >= V * LANES;
        float* at = fits ? to : spare;
        UNROLLED for (int r = 0; r < rows; ++r, at += fits ? row_step : V * LANES)
            UNROLLED for (int v = 0; v < V; ++v) vector_at(at + v * LANES) = finish(sums[r][v], v);
        if (!fits)
            for (long r = 0; r < min(rows, height); ++r)
                copy(to + r * row_step, spare + r * V * LANES, min(width, V * LANES));
    }
};

// Covers `count` vectors with panels as wide as a tile. One of a single vector would be slow.
INLINE long panel_width(long left) { return left == 4 ? 2 : min(left, 3); }

template <class Work>
INLINE void for_each_panel(long count, Work work) {
    for (long first = 0, width; first < count; first += width) {
        width = panel_width(count - first);
        if (width == 3) work(Tile<3>(), first);
        else if (width == 2) work(Tile<2>(), first);
        else work(Tile<1>(), first);
    }
}
