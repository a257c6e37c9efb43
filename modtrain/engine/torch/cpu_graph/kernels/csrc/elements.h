// The types that arrays are stored in, and vectors of them. All arithmetic is in float32.

#pragma once

#include "basics.h"

typedef float float32;
typedef unsigned short bfloat16;

// LANES is given to the compiler. A vector may lie at any element's address.
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef unsigned Words __attribute__((vector_size(4 * LANES)));
typedef short Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

INLINE Vector all(float x) { return x - Vector{}; }

// The upper half of each float's bits, rounded to even.
INLINE Words upper_half(Vector x) {
    const Words bits = (Words)x;
    return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : Words{} + 0x7fc0;
}

INLINE Vector widened(Halves halves) {
#ifdef __AVX512BW__
    typedef int Ints __attribute__((vector_size(64)));
    return (Vector)(__builtin_ia32_pmovzxwd512_mask(halves, Ints{}, -1) << 16);
#else
    return (Vector)(__builtin_convertvector(halves, Words) << 16);
#endif
}

INLINE Halves narrowed(Vector x) { return __builtin_convertvector(upper_half(x), Halves); }

INLINE float load(const float32* at) { return *at; }
INLINE float load(const bfloat16* at) {
    const unsigned bits = unsigned(*at) << 16;
    float x;
    __builtin_memcpy(&x, &bits, sizeof x);
    return x;
}
INLINE void store(float32* at, float x) { *at = x; }
INLINE void store(bfloat16* at, float x) { *at = upper_half(all(x))[0]; }

INLINE Vector& vector_at(float32* at) { return *reinterpret_cast<Vector*>(at); }
INLINE Vector vector_at(const float32* at) { return *reinterpret_cast<const Vector*>(at); }
INLINE Vector vector_at(const bfloat16* at) {
    return widened(*reinterpret_cast<const Halves*>(at));
}
INLINE void store(float32* at, Vector x) { vector_at(at) = x; }
INLINE void store(bfloat16* at, Vector x) { *reinterpret_cast<Halves*>(at) = narrowed(x); }

// The first `count` lanes, of fewer than all. The others read as zero.
#ifdef __AVX512BW__
INLINE Vector load_some(const float32* at, long count) {
    return __builtin_ia32_loadups512_mask(at, Vector{}, (1 << count) - 1);
}
INLINE Vector load_some(const bfloat16* at, long count) {
    return widened(__builtin_ia32_loaddquhi256_mask((const short*)at, Halves{}, (1 << count) - 1));
}
INLINE void store_some(float32* at, Vector x, long count) {
    __builtin_ia32_storeups512_mask(at, x, (1 << count) - 1);
}
INLINE void store_some(bfloat16* at, Vector x, long count) {
    __builtin_ia32_storedquhi256_mask((short*)at, narrowed(x), (1 << count) - 1);
}
#else
template <class Element>
INLINE Vector load_some(const Element* at, long count) {
    Element some[LANES] = {};
    __builtin_memcpy(some, at, count * sizeof *at);
    return vector_at(static_cast<const Element*>(some));
}
template <class Element>
INLINE void store_some(Element* at, Vector x, long count) {
    Element some[LANES];
    store(some, x);
    __builtin_memcpy(at, some, count * sizeof *at);
}
#endif

// One vector's place in some rows, of which it is `WHOLE` or else has the last `count` elements.
template <bool WHOLE>
struct Lanes {
    long at, count;

    template <class Element>
    INLINE Vector of(const Element* row) const {
        return WHOLE ? vector_at(row + at) : load_some(row + at, count);
    }
    template <class Element>
    INLINE void put(Element* row, Vector x) const {
        WHOLE ? store(row + at, x) : store_some(row + at, x, count);
    }
    // `x`, with `other` in the lanes past the end.
    INLINE Vector or_else(Vector x, float other) const {
        Vector numbers;
        UNROLLED for (int lane = 0; lane < LANES; ++lane) numbers[lane] = lane;
        return WHOLE ? x : numbers < float(count) ? x : all(other);
    }
};

// Calls `work(lanes)` for each vector of rows that are `length` long.
template <class Work>
INLINE void along(long length, Work work) {
    long at = 0;
    for (; at + LANES <= length; at += LANES) work(Lanes<true>{at, LANES});
    if (at < length) work(Lanes<false>{at, length - at});
}

#define EACH(lanes) [&](auto lanes) __attribute__((always_inline))

// Combines the lanes in pairs, and those results, until one is left.
template <class Combine>
INLINE float across(Vector x, Combine combine) {
    UNROLLED for (int apart = LANES / 2; apart; apart /= 2) {
        Vector partners;
        UNROLLED for (int lane = 0; lane < LANES; ++lane) partners[lane] = x[lane ^ apart];
        x = combine(x, partners);
    }
    return x[0];
}

INLINE float total(Vector x) { return across(x, [](Vector a, Vector b) { return a + b; }); }

// The lanes at these places among those of `a` and then `b`.
INLINE Vector picked(Vector a, Vector b, Words places) {
#ifdef __clang__
    Vector found;
    UNROLLED for (int lane = 0; lane < LANES; ++lane)
        found[lane] = (places[lane] < LANES ? a : b)[places[lane] % LANES];
    return found;
#else
    return __builtin_shuffle(a, b, places);
#endif
}

// Swaps the blocks beside the diagonal, then those within each block, and so on.
INLINE void transpose(Vector (&rows)[LANES]) {
    UNROLLED for (int apart = LANES / 2; apart; apart /= 2) {
        Words places = {};
        UNROLLED for (int lane = 0; lane < LANES; ++lane)
            places[lane] = lane & apart ? LANES + lane - apart : lane;
        UNROLLED for (int row = 0; row < LANES; ++row) {
            if (row & apart) continue;
            const Vector upper = rows[row], lower = rows[row + apart];
            rows[row] = picked(upper, lower, places);
            rows[row + apart] = picked(upper, lower, places + apart);
        }
    }
}

// Fills one vector of each of `length` rows from as many columns, each of which lies in one piece.
// Past the last of the `count` columns, it repeats that.
template <class Element>
INLINE void copy_transposed(float* to, long row_step, const Element* from, long column_step,
                            long count, long length) {
    along(length, EACH(lanes) {
        Vector block[LANES];
        UNROLLED for (int c = 0; c < LANES; ++c)
            block[c] = lanes.of(from + min(c, count - 1) * column_step);
        transpose(block);
        UNROLLED for (int row = 0; row < LANES; ++row)
            if (row < lanes.count) vector_at(to + (lanes.at + row) * row_step) = block[row];
    });
}
