// What the kernels would take from the standard headers, which take longer to compile than they do.

#pragma once

extern "C" int omp_get_max_threads(), omp_get_num_threads(), omp_get_thread_num();

#define UNROLLED _Pragma("GCC unroll 16")
#define INLINE inline __attribute__((always_inline))

INLINE long min(long a, long b) { return a < b ? a : b; }
INLINE long max(long a, long b) { return a > b ? a : b; }
INLINE long ceil_div(long a, long b) { return (a + b - 1) / b; }

INLINE void copy(float* to, const float* from, long n) { __builtin_memcpy(to, from, 4 * n); }
INLINE void zero(float* to, long n) { __builtin_memset(to, 0, 4 * n); }

// Zeroed memory, on whole cache lines.
template <class T>
class Scratch {
    struct alignas(64) Line { char bytes[64]; };
    Line* lines;

public:
    explicit Scratch(long size) : lines(new Line[size * sizeof(T) / 64 + 1]()) {}
    Scratch(const Scratch&) = delete;
    ~Scratch() { delete[] lines; }
    operator T*() const { return reinterpret_cast<T*>(lines); }
};
