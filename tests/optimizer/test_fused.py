"""A rule's fused kernel computes what its plain formula does."""

import numpy as np
import pytest
import torch

import modtrain as mx
from modtrain.optimizer.rules import Step

# Not a whole number of vectors, so that a kernel's scalar tail runs too.
SIZE = 1003


def trained(optimizer, lr, wd, may_fuse):
    """The weight, the last gradient and the states after five updates."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(SIZE, generator=generator)
    states = optimizer._first_states(weight, optimizer._num_states)
    for t in range(1, 6):
        grad = torch.randn(SIZE, generator=generator)
        optimizer._apply(weight, grad, states, Step(lr, wd, t, 0, [SIZE], may_fuse))
    return weight, grad, *states


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("sgd", {"momentum": 0.9}),
        ("sgd", {"momentum": 0.9, "clip_gradient": 0.01}),
        ("sgd", {"momentum": torch.tensor([0.9])}),
        ("adam", {}),
        ("adam", {"beta1": np.array(0.9), "beta2": 1 - 1e-8}),
        ("adam", {"beta1": 0, "beta2": 0.5, "epsilon": 0.01, "clip_gradient": 0.01}),
        ("adamw", {"epsilon": 0.01}),
    ],
)
@pytest.mark.parametrize("lr", [0.1, np.float32(1e-4), 1e-6, 1e-12, 0])
@pytest.mark.parametrize(("wd", "rescale_grad"), [(0, 1), (0.1, 1 / 64), (0.1, 0)])
def test_it_equals_the_plain_formula(name, rule, lr, wd, rescale_grad):
    optimizer = mx.optimizer.create(name, rescale_grad=rescale_grad, **rule)
    fused, plain = (trained(optimizer, lr, wd, may_fuse) for may_fuse in (True, False))
    for found, expected in zip(fused, plain, strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=4e-7 * expected.abs().max())


@pytest.mark.parametrize(("name", "rule"), [("sgd", {"momentum": 0.9}), ("adam", {})])
def test_autograd_hears_that_the_weights_have_moved(name, rule):
    optimizer, weight = mx.optimizer.create(name, **rule), torch.ones(4)
    product = (torch.ones(4, requires_grad=True) * weight).sum()
    states = optimizer._first_states(weight, optimizer._num_states)
    optimizer._apply(weight, torch.ones(4), states, Step(0.1, 0, 1, 0, [4], may_fuse=True))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
