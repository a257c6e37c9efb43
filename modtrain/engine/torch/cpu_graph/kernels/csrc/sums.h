// Summing the rows of a table over several threads.

#pragma once

#include "basics.h"

// Floats are summed over this many rows, and those sums in doubles.
constexpr long CHUNK = 64;

// A sum for each channel. Every thread has a row of its own to add to, in which they may repeat.
class Sums {
    const long width, channels;
    const long threads = omp_get_max_threads(), step = width + 16;
    const Scratch<double> rows{threads * step};

public:
    Sums(long width, long channels) : width(width), channels(channels) {}

    double* own() const { return rows + omp_get_thread_num() * step; }

    double of(long channel) const {
        double total = 0;
        for (long thread = 0; thread < threads; ++thread)
            for (long c = channel; c < width; c += channels) total += rows[thread * step + c];
        return total;
    }
};
