// Elementary functions of vectors.

#pragma once

#include "elements.h"

// These keep a NaN.
INLINE Vector at_least(Vector x, Vector least) { return x < least ? least : x; }
INLINE Vector within(Vector x, Vector least, Vector most) {
    return x > most ? most : at_least(x, least);
}
INLINE Vector within(Vector x, float least, float most) { return within(x, all(least), all(most)); }

// Keeps a product from being fused with a later sum. Or a * a - a * a could be less than zero.
INLINE Vector rounded(Vector x) {
    asm("" : "+vm"(x));
    return x;
}

INLINE Vector as_bfloat16(Vector x) { return (Vector)(upper_half(x) << 16); }

INLINE Vector square_root(Vector x) {
    UNROLLED for (int lane = 0; lane < LANES; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
    return x;
}

// e^x = 2 * half * (1 + the result), for x from -86 to 89. `half` is a power of two.
INLINE Vector reduced_exp(Vector x, Vector& half) {
    const Vector shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;
    half = (Vector)(((Words)shifted + 126) << 23);
    // ln 2 in two parts, of which the first has so few bits that its product is exact.
    const Vector r = x - n * 0.693359375f + n * 2.12194440e-4f;
    const Vector tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
    return r + r * r * (0.5f + r * (1.f / 6 + r * tail));
}

INLINE Vector exponential(Vector x) {
    Vector half;
    const Vector rest = reduced_exp(within(x, -86, 89), half);
    return x < -86 ? 0 : (2 + 2 * rest) * half;
}

INLINE Vector sigmoid(Vector x) { return 1 / (1 + exponential(-x)); }

INLINE Vector hyperbolic_tangent(Vector x) {
    Vector half;
    const Vector rest = reduced_exp(within(2 * x, -20, 20), half);
    const Vector less_one = 2 * half * rest + (2 * half - 1);
    return less_one / (less_one + 2);
}

// The normal distribution's density, less its constant factor.
INLINE Vector bell(Vector x) { return exponential(-0.5f * x * x); }

// Its distribution function, by formula 7.1.26 of Abramowitz and Stegun: within 1e-7.
INLINE Vector normal_below(Vector x) {
    const Vector t = 1 / (1 + 0.3275911f * 0.70710678f * (x < 0 ? -x : x));
    const Vector late = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
    const Vector beyond = 0.5f * t * (0.254829592f + t * (-0.284496736f + t * late)) * bell(x);
    return x < 0 ? beyond : 1 - beyond;
}

INLINE Vector gelu_slope(Vector x) { return normal_below(x) + x * 0.39894228f * bell(x); }

// (1 + tanh(u)) / 2 is the sigmoid of 2u.
INLINE Vector tanh_gate(Vector x) { return sigmoid(1.59576912f * (x + 0.044715f * x * x * x)); }

INLINE Vector tanh_gelu_slope(Vector x) {
    const Vector gate = tanh_gate(x);
    return gate + x * gate * (1 - gate) * 1.59576912f * (1 + 3 * 0.044715f * x * x);
}

INLINE Vector silu_slope(Vector x) { return sigmoid(x) * (1 + x * (1 - sigmoid(x))); }
