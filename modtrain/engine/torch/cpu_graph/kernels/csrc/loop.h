// The frame of a generated loop: element-wise work on dense arrays, and sums over their rows.
//
// The arrays are `outer` tables of rows by columns. A broadcast operand has one row, for all tables
// or for each, and so has a sum. The loop's body gets several rows at once, as one may be too short
// for whole vectors, and with them each broadcast row repeated as often.

#pragma once

#include "functions.h"
#include "sums.h"

struct Extent {
    long outer, rows, columns;
};

class Loop : Extent {
    // Less work than this is done before another thread has woken.
    static constexpr long WORTH_A_THREAD = 32768;

    const long broadcasts, sums;
    const long threads = outer * rows * columns < WORTH_A_THREAD ? 1 : omp_get_max_threads();
    const long parts = ceil_div(threads, outer);
    const Scratch<double> totals{outer * parts * sums * columns};

    long rows_at_once() const {
        long count = 1;
        while ((count * columns % LANES || count * columns < 256) && count < rows) count *= 2;
        return count;
    }

public:
    const long width = rows_at_once() * columns;

    Loop(const Extent& extent, long broadcasts, long sums)
        : Extent(extent), broadcasts(broadcasts), sums(sums) {}

    template <class Element>
    void repeat(float* to, const Element* row) const {
        along(columns, EACH(lanes) { lanes.put(to, lanes.of(row)); });
        for (long at = columns; at < width; at += columns) copy(to + at, to, columns);
    }

    // `prepare(table, repeated)` fills the broadcast rows, each `width` long. So are the rows that
    // `body(at, count, repeated, partial)` adds to.
    template <class Prepare, class Body>
    INLINE void run(Prepare prepare, Body body) const {
        const long size = rows * columns, steps = ceil_div(size, width);
#pragma omp parallel num_threads(threads)
        {
            const Scratch<float> repeated(broadcasts * width), partial(sums * width);
#pragma omp for schedule(static) nowait
            for (long task = 0; task < outer * parts; ++task) {
                const long table = task / parts, part = task % parts;
                const long end = steps * (part + 1) / parts;
                prepare(table, repeated);
                for (long step = steps * part / parts; step < end; ++step) {
                    const long at = step * width;
                    body(table * size + at, min(width, size - at), repeated, partial);
                    if (step % CHUNK == CHUNK - 1 || step == end - 1) add_up(partial, task);
                }
            }
        }
    }

    // Writes one of the sums: a row for each table if `step` lies between those, and else one.
    template <class Element>
    void write(long sum, Element* to, long step) const {
        const long tasks = step ? parts : outer * parts;
        const Scratch<float> row(columns);
        for (long first = 0; first < outer * parts; first += tasks, to += step) {
            double* total = totals + (first * sums + sum) * columns;
            for (long task = 1; task < tasks; ++task)
                for (long c = 0; c < columns; ++c) total[c] += total[task * sums * columns + c];
            for (long c = 0; c < columns; ++c) row[c] = total[c];
            along(columns, EACH(lanes) { lanes.put(to, lanes.of(&row[0])); });
        }
    }

private:
    void add_up(float* partial, long task) const {
        for (long sum = 0; sum < sums; ++sum) {
            double* total = totals + (task * sums + sum) * columns;
            for (long at = sum * width; at < (sum + 1) * width; at += columns) {
#pragma omp simd
                for (long c = 0; c < columns; ++c) total[c] += partial[at + c];
            }
        }
        zero(partial, sums * width);
    }
};
