// Winograd's F(2x2, 3x3): 16 products for every 36 of the direct way.
//
// Its transforms only add and halve, and no output depends on a pixel outside its own window. So a
// zero stays exactly zero, as a ReLU needs it to, and it serves the forward pass.

#include "tile.h"

namespace {

constexpr int SIDE = 2;
constexpr long PATCHES = 48;

struct OfData {
    static INLINE void apply(const Vector* d, Vector* t) {
        t[0] = d[0] - d[2], t[1] = d[1] + d[2], t[2] = d[2] - d[1], t[3] = d[1] - d[3];
    }
};
struct OfFilter {
    static INLINE void apply(const Vector* w, Vector* t) {
        const Vector ends = w[0] + w[2];
        t[0] = w[0], t[1] = 0.5f * (ends + w[1]), t[2] = 0.5f * (ends - w[1]), t[3] = w[2];
    }
};
struct ToOutput {
    static INLINE void apply(const Vector* t, Vector* y) {
        y[0] = t[0] + t[1] + t[2], y[1] = t[1] - t[2] - t[3];
    }
};
struct ToFilter {
    static INLINE void apply(const Vector* t, Vector* w) {
        const Vector middle = 0.5f * (t[1] + t[2]);
        w[0] = t[0] + middle, w[1] = 0.5f * (t[1] - t[2]), w[2] = middle + t[3];
    }
};
struct OfOutput {
    static INLINE void apply(const Vector* y, Vector* t) {
        t[0] = y[0], t[1] = y[0] + y[1], t[2] = y[0] - y[1], t[3] = -y[1];
    }
};

}  // namespace

#include "winograd.h"
