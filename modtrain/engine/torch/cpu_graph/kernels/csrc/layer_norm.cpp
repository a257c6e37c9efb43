// Layer normalisation of dense rows of type ELEMENT, with float32 weights and statistics.

#include "elements.h"
#include "sums.h"

extern "C" void forward(long rows, long columns, const ELEMENT* data, const float* gamma,
                        const float* beta, double eps, ELEMENT* output, float* means,
                        float* inverse_stds) {
#pragma omp parallel for schedule(static)
    for (long row = 0; row < rows; ++row) {
        const ELEMENT* x = data + row * columns;
        Vector sum = {}, squares = {};
        along(columns, EACH(lanes) { sum += lanes.of(x); });
        const float mean = total(sum) / columns;
        along(columns, EACH(lanes) {
            const Vector centred = lanes.or_else(lanes.of(x) - mean, 0);
            squares += centred * centred;
        });
        const float inverse_std = 1 / __builtin_sqrtf(total(squares) / columns + float(eps));
        along(columns, EACH(lanes) {
            const Vector scaled = (lanes.of(x) - mean) * inverse_std * lanes.of(gamma);
            lanes.put(output + row * columns, scaled + lanes.of(beta));
        });
        means[row] = mean, inverse_stds[row] = inverse_std;
    }
}

// Any of the three results may be null.
extern "C" void backward(long rows, long columns, const ELEMENT* grad, const ELEMENT* data,
                         const float* means, const float* inverse_stds, const float* gamma,
                         ELEMENT* data_grad, float* gamma_grad, float* beta_grad) {
    const Sums of_gamma(columns, columns), of_beta(columns, columns);
#pragma omp parallel
    {
        const Scratch<float> partial(2 * columns);
        float *products = partial, *grads = partial + columns;
        double *own_gamma = of_gamma.own(), *own_beta = of_beta.own();
#pragma omp for schedule(static) nowait
        for (long first = 0; first < rows; first += CHUNK) {
            for (long row = first; row < min(first + CHUNK, rows); ++row) {
                const ELEMENT *x = data + row * columns, *g = grad + row * columns;
                const float mean = means[row], inverse_std = inverse_stds[row];
                Vector sum = {}, weighted = {};
                along(columns, EACH(lanes) {
                    const Vector own = lanes.of(g);
                    const Vector product = own * (lanes.of(x) - mean) * inverse_std;
                    lanes.put(products, lanes.of(products) + product);
                    lanes.put(grads, lanes.of(grads) + own);
                    sum += own * lanes.of(gamma), weighted += product * lanes.of(gamma);
                });
                const float offset = total(sum) / columns;
                const float slope = total(weighted) / columns * inverse_std;
                along(data_grad ? columns : 0, EACH(lanes) {
                    const Vector own = lanes.of(g) * lanes.of(gamma) - (lanes.of(x) - mean) * slope;
                    lanes.put(data_grad + row * columns, (own - offset) * inverse_std);
                });
            }
            for (long c = 0; c < columns; ++c) own_gamma[c] += products[c], own_beta[c] += grads[c];
            zero(partial, 2 * columns);
        }
    }
    for (long c = 0; c < columns; ++c) {
        if (gamma_grad) gamma_grad[c] = of_gamma.of(c);
        if (beta_grad) beta_grad[c] = of_beta.of(c);
    }
}
