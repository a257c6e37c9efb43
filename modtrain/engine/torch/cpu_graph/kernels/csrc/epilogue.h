// What a convolution does to its sums while it has them at hand. Any pointer may be null.

#pragma once

#include "elements.h"

// A BatchNorm's fixed statistics, as a scale and a shift; a residual sum; and a ReLU.
struct Epilogue {
    const float *scale, *shift, *addend;
    long rectify;

    bool is_empty() const { return !(scale || addend || rectify); }

    // For sums that have their bias, and lie `at` some pixel of the output.
    template <class Lanes>
    INLINE Vector of(Vector sums, Lanes lanes, long at) const {
        if (scale) sums = sums * lanes.of(scale) + lanes.of(shift);
        if (addend) sums += lanes.of(addend + at);
        return rectify ? (sums < 0 ? 0 : sums) : sums;
    }
};
