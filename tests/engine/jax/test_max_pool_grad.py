"""The rewritten gradient of max pooling is XLA's own, bit for bit."""

import jax
import numpy as np
import pytest
from flax import linen as nn

import modtrain as mx
from modtrain.engine.jax import max_pool_grad
from modtrain.engine.jax.max_pool_grad import with_fast_max_pool_grad


@pytest.mark.parametrize(
    ("shape", "window", "strides", "padding", "is_rewritten"),
    [
        ((2, 8, 8, 3), (2, 2), (2, 2), "VALID", True),
        ((2, 8, 11, 3), (3, 2), (3, 2), "VALID", True),
        ((2, 9, 3), (4,), (4,), "VALID", True),
        ((2, 7, 7, 3), (2, 2), (2, 2), "SAME", False),
        ((2, 8, 8, 3), (3, 3), (2, 2), "VALID", False),
    ],
)
def test_ties_go_to_the_same_cell(shape, window, strides, padding, is_rewritten):
    rng = np.random.default_rng(0)
    data = rng.integers(3, size=shape).astype(np.float32)

    def pool(x):
        return nn.max_pool(x, window, strides, padding)

    def gradient(given):
        return {"data": jax.vjp(pool, given["data"])[1](given["grad"])[0]}

    given = {"data": data, "grad": rng.standard_normal(pool(data).shape, np.float32)}
    quick = jax.jit(with_fast_max_pool_grad(gradient))
    np.testing.assert_array_equal(quick(given)["data"], gradient(given)["data"])
    assert ("select_and_scatter" not in quick.lower(given).as_text()) == is_rewritten


def test_a_module_on_the_cpu_trains_through_it(monkeypatch):
    class Pooled(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.max_pool(nn.Dense(3)(x), (2,), (2,)).sum(1)

    calls, own = [], max_pool_grad._replaced
    monkeypatch.setattr(max_pool_grad, "_replaced", lambda each: calls.append(1) or own(each))
    batches = [(np.ones((4, 6, 2), np.float32), np.zeros(4))]
    mx.mod.Module(Pooled(), loss="cross_entropy").fit(batches, num_epoch=1)
    assert calls == [1]


@pytest.mark.parametrize("gone", ["jaxpr_as_fun", "JaxprEqn.replace"])
def test_without_jaxs_internals_the_gradient_is_xlas_own(gone, monkeypatch):
    def gradient(x):
        return jax.grad(lambda x: nn.max_pool(x, (2,), (2,)).sum())(x)

    monkeypatch.delattr(f"jax.extend.core.{gone}")
    jitted, data = jax.jit(with_fast_max_pool_grad(gradient)), np.float32([[[1], [2], [4], [3]]])
    assert jitted(data).ravel().tolist() == [0, 1, 1, 0]
    assert "select_and_scatter" in jitted.lower(data).as_text()
