// Scaled dot-product attention over sequences so short that all of a head fits a core's cache.
//
// The arrays are of type ELEMENT. Their axes are the batch, the heads, the tokens and the features.

#include "functions.h"
#include "tile.h"

struct Strides {
    long batch, head, token;
};

struct Problem {
    long batch, heads, queries, keys, features, is_causal;
    Strides query, key, value, mask, output, log_sum;
};

struct Gradients {
    Strides output, query, key, value;
};

namespace {

// Floats, with room for whole vectors and whole tiles. Nothing reads what lies beyond.
struct Matrix {
    const long rows, columns, step = ceil_div(columns, LANES) * LANES;
    const Scratch<float> values{(rows + 12) * step};

    Matrix(long rows, long columns) : rows(rows), columns(columns) {}

    INLINE float* operator[](long row) const { return values + row * step; }

    void read(const ELEMENT* from, long row_step) const {
        for (long row = 0; row < rows; ++row, from += row_step)
            along(columns, EACH(lanes) { lanes.put((*this)[row], lanes.of(from)); });
    }

    void read_transposed(const ELEMENT* from, long column_step) const {
        for (long at = 0; at < columns; at += LANES, from += LANES * column_step)
            copy_transposed(values + at, step, from, column_step, columns - at, rows);
    }

    void write(ELEMENT* to, long row_step) const {
        for (long row = 0; row < rows; ++row, to += row_step)
            along(columns, EACH(lanes) { lanes.put(to, lanes.of((*this)[row])); });
    }

    void multiply(const Matrix& left, const Matrix& right, bool is_left_transposed = false) const {
        const long down = is_left_transposed ? 1 : left.step;
        const long onward = is_left_transposed ? left.step : 1;
        for_each_panel(step / LANES, [&](auto empty, long first) {
            constexpr int R = empty.rows, V = empty.vectors;
            const float *scalars[R], *operands[V];
            UNROLLED for (int v = 0; v < V; ++v) operands[v] = right[0] + (first + v) * LANES;
            for (long row = 0; row < rows; row += R) {
                UNROLLED for (int r = 0; r < R; ++r)
                    scalars[r] = left[0] + min(row + r, rows - 1) * down;
                decltype(empty) tile;
                tile.add(scalars, 0, onward, operands, 0, right.step, right.rows);
                UNROLLED for (int r = 0; r < R; ++r)
                    UNROLLED for (int v = 0; v < V; ++v)
                        vector_at((*this)[row + r] + (first + v) * LANES) = tile.sums[r][v];
            }
        });
    }
};

// One head of one sample.
struct Head {
    const Problem& p;
    const long number;

    template <class Element>
    Element* in(Element* array, const Strides& strides) const {
        return array + number / p.heads * strides.batch + number % p.heads * strides.head;
    }

    // Scales and masks one query's scores. Returns how many keys it sees, and zeroes the others.
    INLINE long finish_scores(float* scores, long query, float scale, const ELEMENT* mask) const {
        const long seen = p.is_causal ? min(query + 1, p.keys) : p.keys;
        const ELEMENT* own = mask ? in(mask, p.mask) + query * p.mask.token : nullptr;
        along(seen, EACH(lanes) {
            lanes.put(scores, lanes.of(scores) * scale + (own ? lanes.of(own) : Vector{}));
        });
        zero(scores + seen, p.keys - seen);
        return seen;
    }
};

}  // namespace

extern "C" void forward(const Problem* problem, const ELEMENT* query, const ELEMENT* key,
                        const ELEMENT* value, const ELEMENT* mask, double scale, ELEMENT* output,
                        float* log_sums) {
    const Problem p = *problem;
    const float lowest = -__builtin_inff();
#pragma omp parallel
    {
        const Matrix queries(p.queries, p.features), keys(p.features, p.keys);
        const Matrix values(p.keys, p.features), weights(p.queries, p.keys);
#pragma omp for schedule(static) nowait
        for (long number = 0; number < p.batch * p.heads; ++number) {
            const Head head{p, number};
            queries.read(head.in(query, p.query), p.query.token);
            keys.read_transposed(head.in(key, p.key), p.key.token);
            values.read(head.in(value, p.value), p.value.token);
            weights.multiply(queries, keys);
            for (long row = 0; row < p.queries; ++row) {
                float* own = weights[row];
                const long seen = head.finish_scores(own, row, scale, mask);
                Vector greatest = all(lowest), sums = {};
                along(seen, EACH(lanes) {
                    greatest = at_least(greatest, lanes.or_else(lanes.of(own), lowest));
                });
                // A query that sees no key gives zeros, as in PyTorch.
                const float most =
                    across(greatest, [](Vector a, Vector b) { return at_least(a, b); });
                const float top = most == lowest ? 0 : most;
                along(seen, EACH(lanes) {
                    const Vector power = lanes.or_else(exponential(lanes.of(own) - top), 0);
                    lanes.put(own, power), sums += power;
                });
                const float sum = total(sums) == 0 ? 1 : total(sums);
                along(seen, EACH(lanes) { lanes.put(own, lanes.of(own) * (1 / sum)); });
                head.in(log_sums, p.log_sum)[row * p.log_sum.token] = top + __builtin_logf(sum);
            }
            queries.multiply(weights, values);
            queries.write(head.in(output, p.output), p.output.token);
        }
    }
}

extern "C" void backward(const Problem* problem, const Gradients* strides, const ELEMENT* grad,
                         const ELEMENT* query, const ELEMENT* key, const ELEMENT* value,
                         const ELEMENT* mask, double scale, const float* log_sums,
                         ELEMENT* query_grad, ELEMENT* key_grad, ELEMENT* value_grad) {
    const Problem p = *problem;
    const Gradients of = *strides;
#pragma omp parallel
    {
        const Matrix queries(p.queries, p.features), grads(p.queries, p.features);
        const Matrix by_key(p.keys, p.features), by_feature(p.features, p.keys);
        const Matrix weights(p.queries, p.keys), slopes(p.queries, p.keys);
#pragma omp for schedule(static) nowait
        for (long number = 0; number < p.batch * p.heads; ++number) {
            const Head head{p, number};
            queries.read(head.in(query, p.query), p.query.token);
            grads.read(head.in(grad, of.output), of.output.token);
            by_feature.read_transposed(head.in(key, p.key), p.key.token);
            weights.multiply(queries, by_feature);
            by_feature.read_transposed(head.in(value, p.value), p.value.token);
            slopes.multiply(grads, by_feature);
            for (long row = 0; row < p.queries; ++row) {
                float *own = weights[row], *slope = slopes[row];
                const long seen = head.finish_scores(own, row, scale, mask);
                const float log_sum = head.in(log_sums, p.log_sum)[row * p.log_sum.token];
                Vector sums = {}, mass = {};
                along(seen, EACH(lanes) {
                    const Vector weight = lanes.or_else(exponential(lanes.of(own) - log_sum), 0);
                    lanes.put(own, weight), sums += weight * lanes.of(slope), mass += weight;
                });
                // The mass is one, unless a mask of huge numbers has swallowed the logarithm.
                const float mean = total(mass) == 0 ? 0 : total(sums) / total(mass);
                along(p.keys, EACH(lanes) {
                    lanes.put(slope, lanes.of(own) * (lanes.of(slope) - mean) * float(scale));
                });
            }
            by_key.multiply(weights, grads, true);
            by_key.write(head.in(value_grad, of.value), of.value.token);
            by_key.multiply(slopes, queries, true);
            by_key.write(head.in(key_grad, of.key), of.key.token);
            by_key.read(head.in(key, p.key), p.key.token);
            grads.multiply(slopes, by_key);
            grads.write(head.in(query_grad, of.query), of.query.token);
        }
    }
}
