// Winograd's F(4x4, 3x3): 36 products for every 144 of the direct way.
//
// Its rounding errors are a few times the direct way's, and spread over a whole patch. So it serves
// only the gradients: in the forward pass, noise where a zero should be would open a ReLU.

#include "tile.h"

namespace {

constexpr int SIDE = 4;
constexpr long PATCHES = 24;

// It interpolates at 0, ±A, ±B and infinity. These round far less than the usual 1 and 2.
constexpr float A = 0.625f, B = 1.5f, AA = A * A, BB = B * B;
constexpr float AT_0 = 1 / (AA * BB), AT_A = 0.5f / AA / (AA - BB), AT_B = 0.5f / BB / (BB - AA);

// The values at a point and at its negative, from a polynomial's even and odd part.
INLINE void both_signs(Vector even, float point, Vector odd, Vector* t) {
    t[0] = even + point * odd, t[1] = even - point * odd;
}

struct OfData {
    static INLINE void apply(const Vector* d, Vector* t) {
        t[0] = AA * BB * d[0] + (d[4] - (AA + BB) * d[2]);
        both_signs(d[4] - BB * d[2], A, d[3] - BB * d[1], t + 1);
        both_signs(d[4] - AA * d[2], B, d[3] - AA * d[1], t + 3);
        t[5] = AA * BB * d[1] + (d[5] - (AA + BB) * d[3]);
    }
};
struct OfFilter {
    static INLINE void apply(const Vector* w, Vector* t) {
        t[0] = AT_0 * w[0], t[5] = w[2];
        both_signs(AT_A * (w[0] + AA * w[2]), AT_A * A, w[1], t + 1);
        both_signs(AT_B * (w[0] + BB * w[2]), AT_B * B, w[1], t + 3);
    }
};
struct ToOutput {
    static INLINE void apply(const Vector* t, Vector* y) {
        const Vector even_a = t[1] + t[2], odd_a = t[1] - t[2];
        const Vector even_b = t[3] + t[4], odd_b = t[3] - t[4];
        y[0] = t[0] + even_a + even_b;
        y[1] = A * odd_a + B * odd_b;
        y[2] = AA * even_a + BB * even_b;
        y[3] = t[5] + A * AA * odd_a + B * BB * odd_b;
    }
};
struct ToFilter {
    static INLINE void apply(const Vector* t, Vector* w) {
        const Vector even_a = AT_A * (t[1] + t[2]), even_b = AT_B * (t[3] + t[4]);
        w[0] = AT_0 * t[0] + even_a + even_b;
        w[1] = AT_A * A * (t[1] - t[2]) + AT_B * B * (t[3] - t[4]);
        w[2] = t[5] + AA * even_a + BB * even_b;
    }
};
struct OfOutput {
    static INLINE void apply(const Vector* y, Vector* t) {
        t[0] = y[0], t[5] = y[3];
        both_signs(y[0] + AA * y[2], A, y[1] + AA * y[3], t + 1);
        both_signs(y[0] + BB * y[2], B, y[1] + BB * y[3], t + 3);
    }
};

}  // namespace

#include "winograd.h"
