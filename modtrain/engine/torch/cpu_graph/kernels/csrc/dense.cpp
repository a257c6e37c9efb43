// The arithmetic of a fully connected layer so small that BLAS takes as long to set itself up.

#include "tile.h"

// An array of rows by columns, with its strides.
struct Matrix {
    long rows, columns, row_step, column_step;
};

namespace {

// Less work than this is done before another thread has woken.
constexpr long PRODUCTS_WORTH_A_THREAD = 200000;

// This thread's part of `count` things, if `parts` threads share them and it is number `part`.
struct Part {
    const long first, end;
    Part(long count, long part, long parts)
        : first(count * part / parts), end(count * (part + 1) / parts) {}
};

// Copies `columns` columns of a matrix into a panel whose rows are `width` floats long.
void fill_panel(float* panel, long width, const Matrix& m, const float* from, long columns) {
    if (m.column_step == 1 && columns == width) {
        for (long row = 0; row < m.rows; ++row)
            for (long c = 0; c < width; c += LANES)
                vector_at(panel + row * width + c) = vector_at(from + row * m.row_step + c);
        return;
    }
    // Whole vectors are stored, and past the last column they repeat it.
    for (long c = 0; c < width; c += LANES) {
        if (m.row_step == 1) {
            const float* first = from + c * m.column_step;
            copy_transposed(panel + c, width, first, m.column_step, columns - c, m.rows);
            continue;
        }
        const float* sources[LANES];
        for (long lane = 0; lane < LANES; ++lane)
            sources[lane] = from + min(c + lane, columns - 1) * m.column_step;
        for (long row = 0; row < m.rows; ++row) {
            Vector values;
            UNROLLED for (int lane = 0; lane < LANES; ++lane)
                values[lane] = sources[lane][row * m.row_step];
            vector_at(panel + row * width + c) = values;
        }
    }
}

}  // namespace

// output = left x right + bias, which is contiguous. Then the ReLU if `rectify`; or with
// `rectified`, the output of a ReLU, zero wherever that is.
extern "C" void product(const Matrix* left_is, const float* left, const Matrix* right_is,
                        const float* right, const float* bias, long rectify,
                        const float* rectified, float* output) {
    const Matrix a = *left_is, b = *right_is;
    const long vectors = ceil_div(b.columns, LANES);
    const float floor = rectify ? 0 : -__builtin_inff();

#pragma omp parallel if (a.rows * a.columns * b.columns > PRODUCTS_WORTH_A_THREAD)
    {
        // Threads share out the columns, and the rows as well where the columns are too few.
        const long threads = omp_get_num_threads(), thread = omp_get_thread_num();
        const long across = max(min(threads, vectors / 2), 1), down = threads / across;
        const Part columns(vectors, thread % across, across), rows(a.rows, thread / across, down);
        const Scratch<float> panel(b.rows * 3 * LANES);

        if (thread < across * down)
            for_each_panel(columns.end - columns.first, [&](auto empty, long first) {
                constexpr int R = empty.rows, V = empty.vectors;
                const long start = (columns.first + first) * LANES;
                const long width = min(V * LANES, b.columns - start);
                fill_panel(panel, V * LANES, b, right + start * b.column_step, width);
                float shift[V * LANES] = {};
                if (bias) copy(shift, bias + start, width);

                const float *scalars[R], *operands[V];
                UNROLLED for (int v = 0; v < V; ++v) operands[v] = panel + v * LANES;
                for (long row = rows.first; row < rows.end; row += R) {
                    UNROLLED for (int r = 0; r < R; ++r)
                        scalars[r] = left + min(row + r, rows.end - 1) * a.row_step;
                    decltype(empty) tile;
                    tile.add(scalars, 0, a.column_step, operands, 0, V * LANES, b.rows);
                    tile.store(output + row * b.columns + start, b.columns, rows.end - row, width,
                               [&](Vector sum, int v) {
                                   sum += vector_at(shift + v * LANES);
                                   return sum < floor ? floor + Vector{} : sum;
                               });
                }
            });

        const long start = columns.first * LANES, end = min(columns.end * LANES, b.columns);
        if (rectified && thread < across * down)
            for (long at = rows.first * b.columns; at < rows.end * b.columns; at += b.columns) {
#pragma omp simd
                for (long c = at + start; c < at + end; ++c)
                    output[c] = rectified[c] <= 0 ? 0 : output[c];
            }
    }
}
