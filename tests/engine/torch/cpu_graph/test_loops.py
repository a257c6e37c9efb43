"""Element-wise calls, sums and BatchNorm as fused loops, against PyTorch in float64."""

import random

import pytest
import torch
import torch.nn.functional as F

from modtrain.engine.torch.cpu_graph.kernels import build, fusion, loops
from tests.engine.torch.cpu_graph.replaying import KERNEL_MARKS, Replayed, channels_last

pytestmark = KERNEL_MARKS


@pytest.fixture(autouse=True)
def _loops_of_any_size(monkeypatch):
    monkeypatch.setattr(fusion, "_WORTH_A_LOOP", 2)
    monkeypatch.setattr(loops, "_SMALLEST_TABLE", 1)


FUNCTIONS = {
    "arithmetic": lambda x, y: (-x + 2 * y).sub(y, alpha=3) / (2 + y * y) + (1 - x) ** 3,
    "roots": lambda x, y: (x * x + 1).sqrt() * (y**2 + 1).rsqrt(),
    "exp": lambda x, y: (x / 2).exp() * y,
    "relu": lambda x, y: F.relu(x) * F.leaky_relu(y, 0.3),
    "hard": lambda x, y: F.relu6(x) + F.hardsigmoid(y) * F.hardtanh(x, -0.5, 2),
    "sigmoid": lambda x, y: x.sigmoid() * y.tanh(),
    "silu": lambda x, y: F.silu(x * y, inplace=True),
    "gelu": lambda x, y: F.gelu(x) - F.gelu(y, approximate="tanh"),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_and_its_gradient_is_one_loop(name):
    function = FUNCTIONS[name]
    found = Replayed(lambda *x: (function(*x),), list(4 * torch.randn(2, 7, 11))).check()
    assert [name for name, _ in found.step.forward_calls] == ["loop::loop"]
    assert sum("loop" in name for name, _ in found.step.backward_calls) == 1


def test_the_functions_keep_their_precision_near_zero_and_their_limits_far_from_it():
    def function(weight, x):
        return weight * 2, x.exp(), x.tanh(), x.sigmoid(), F.silu(x), x.relu(), F.hardswish(x)

    sizes = torch.tensor([0, 1e-30, 1e-7, 1e-3, 0.3, 1, 9, 30, 80, 88.5, 89.5, 1e9, torch.inf])
    values = torch.cat([sizes, -sizes, torch.tensor([torch.nan])])
    found = Replayed(function, [torch.randn(1)], [values])
    found.held[1].copy_(values)
    for ours, theirs in zip(found.step.forward()[1:], function(1, values)[1:], strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-36, equal_nan=True)


def test_a_cast_to_bfloat16_rounds_as_pytorchs_even_if_it_is_never_stored():
    def function(weight, x):
        return weight * 2, x.bfloat16().float() - x, x.bfloat16()

    ties = 1 + torch.arange(64) / 256
    values = torch.cat([torch.randn(99), ties, torch.tensor([torch.nan, torch.inf, 3.4e38, -0.0])])
    found = Replayed(function, [torch.randn(1)], [values])
    found.held[1].copy_(values)
    for ours, theirs in zip(found.step.forward()[1:], function(1, values)[1:], strict=True):
        torch.testing.assert_close(ours, theirs.float(), rtol=0, atol=0, equal_nan=True)


def gated(x, bias, gate):
    """A squeeze and an excitation."""
    x = x + bias[:, None, None]
    return (x * (x.mean((2, 3), keepdim=True) * gate).sigmoid(),)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_broadcasts_and_sums_on_any_shape(machine, dtype):
    draw = random.Random(0).randint
    for _ in range(5):
        images, channels, side = draw(2, 5), draw(2, 90), draw(2, 24)
        varied = [channels_last(images, channels, side, side), *torch.randn(1, channels)]
        varied = [each.to(dtype) for each in varied]
        found = Replayed(gated, varied, [torch.randn((), dtype=dtype)])
        found.check(1e-5 if dtype is torch.float32 else 2e-2)
        assert found.passes_over(varied[0]) == ["loop::loop"] * 4


STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * b[:1, :, :1, :1],
    lambda a, b: a - b.mean((2, 3), keepdim=True),
    lambda a, b: a * b.sum((0, 2, 3))[:, None, None] / 99,
    lambda a, b: a * b[:, :1],
    lambda a, b: a + b.transpose(2, 3),
    lambda a, b: a.contiguous() * b,
    lambda a, b: a.clone().mul_(b).add_(a),
    lambda a, b: (c := a * 2, c[1:].add_(b[:-1]), c)[2],
    lambda a, b: (c := a * 2, d := c + b, c.mul_(3), c + d)[3],
    lambda a, b: a.tanh() + b.sin(),
    lambda a, b: b.mean((2, 3), keepdim=True).expand_as(a) / 2,
    lambda a, b: F.silu(F.batch_norm(a + b, None, None, training=True), inplace=True),
]


@pytest.mark.parametrize("seed", range(8))
def test_any_program_of_views_writes_and_layouts(seed):
    def function(*values):
        draw, values = random.Random(seed), list(values)
        for _ in range(7):
            values.append(draw.choice(STEPS)(values[-1], draw.choice(values)))
        return values[-1] + values[0], draw.choice(values) * values[1]

    Replayed(function, [channels_last(3, 5, 4, 4), channels_last(3, 5, 4, 4)]).check()


def sum_changed_meanwhile(norm, x, other):
    y, term = norm(x), other * 1
    return y + term.mul_(3), term


def data_changed_meanwhile(norm, x, other):
    y = norm(data := x.detach() * 1)
    data.zero_()
    return (y.detach().relu() * x + norm(other),)


# Each with the calls of ATen's that are left over the whole array, in the forward pass.
AROUND_BATCH_NORM = {
    "alone": (lambda norm, x, other: (norm(x), other), []),
    "block": (lambda norm, x, other: ((norm(x) + other).relu(),), []),
    "in place": (lambda norm, x, other: (norm(x).add_(other).relu_(),), []),
    "two branches": (lambda norm, x, other: ((norm(x) + norm(other)).relu(),), []),
    "read again": (lambda norm, x, other: (((y := norm(x)) + other).relu() * y, y), []),
    "part": (lambda norm, x, other: (norm(x)[1:].relu(), other), []),
    "threshold": (lambda norm, x, other: (F.threshold(norm(x), 0.5, 0), other), ["threshold"]),
    "sum changed meanwhile": (sum_changed_meanwhile, []),
    "data changed meanwhile": (data_changed_meanwhile, ["zero_"]),
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", AROUND_BATCH_NORM)
def test_batch_norm_takes_in_what_it_may_and_no_more(name, training):
    model, left = AROUND_BATCH_NORM[name]

    def function(x, other, gamma, beta, mean, var):
        return model(lambda y: F.batch_norm(y, mean, var, gamma, beta, training), x, other)

    varied = [channels_last(4, 5, 3, 6), channels_last(4, 5, 3, 6), *torch.randn(2, 5)]
    found = Replayed(function, varied, [torch.randn(5), torch.rand(5) + 0.5]).check()
    whole = [call for call in found.graph.forward if call.results[0].size > 5]
    others = [call.op for call in whole if not isinstance(call.op, build.CppKernel)]
    assert [op.overloadpacket.__name__ for op in others] == left


@pytest.mark.parametrize("activation", [F.relu, F.relu6, F.silu])
def test_batch_norm_and_its_activation_keep_one_array_for_the_backward_pass(activation):
    def function(x):
        y = activation(F.batch_norm(x * 2, None, None, training=True), inplace=True)
        return (F.avg_pool2d(y, 2),)

    found = Replayed(function, [data := channels_last(4, 5, 6, 6)]).check()
    ours = [call for call in found.graph.backward if isinstance(call.op, build.CppKernel)]
    written = {block for call in found.graph.forward for block in call.written}
    kept = {block for call in ours for block in call.operands & written}
    assert sum(block.size == data.nbytes for block in kept) == 1
    assert sum(any(view.size == data.numel() for view in call.results) for call in ours) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_batch_norm_on_any_shape(machine, dtype):
    def function(x, gamma, beta, mean, var):
        return (F.batch_norm(x, mean, var, gamma, beta, True, 0.3).tanh(),)

    for shape in [(7, 3), (64, 200), (5, 2, 77), (33, 16, 21, 10), (2, 3, 4, 5, 6)]:
        varied = [channels_last(*shape).to(dtype), *torch.randn(2, shape[1])]
        found = Replayed(function, varied, [*torch.rand(2, shape[1])])
        found.check(1e-5 if dtype is torch.float32 else 2e-2)
        assert "batch_norm::statistics" in found.names
        assert not any("native_batch_norm" in name for name in found.names)


def test_a_large_mean_does_not_swamp_the_variance():
    def function(weight, x, mean, var):
        return (weight * 2, F.batch_norm(x, mean, var, None, None, True, 1.0) * weight * 0)

    fixed = [channels_last(16, 4, 20, 20) + 1e4, *torch.rand(2, 4)]
    assert "batch_norm::statistics" in Replayed(function, [torch.randn(1)], fixed).check().names


def test_a_nan_passes_the_relu_and_stays_in_its_channel():
    (data := channels_last(4, 3, 5, 5))[1, 1, 2, 2] = torch.nan
    found = Replayed(lambda x: (F.batch_norm(x, None, None, training=True).relu(),), [data])
    assert found.check().step.forward()[0].isnan().sum((0, 2, 3)).tolist() == [0, 100, 0]


def test_equal_products_cancel_exactly():
    values = torch.randn(100)
    found = Replayed(lambda x, a, b: (x * 2, (a * a - b**2).sqrt()), [values], [values, values])
    assert not found.check().step.forward()[1].any()


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_whose_weights_have_more_axes(training):
    def function(x, gamma, mean, var):
        return x * 2, F.batch_norm(x.detach(), mean, var, gamma, gamma, training)

    fixed = [torch.randn(1, 5, 1, 1), *torch.rand(2, 5)]
    Replayed(function, [channels_last(4, 5, 3, 3)], fixed).check()


def test_a_recurrence_does_not_compute_its_past_again():
    def function(x, weight):
        state, total = x, 0
        for _ in range(12):
            state = (0.9 * state + x).tanh()
            total = total + state @ weight
        return (total,)

    found = Replayed(function, [torch.randn(8, 8), torch.randn(8, 8)]).check()
    sources = [call.op.source.text for call in found.graph.forward if "loop" in call.op.name]
    assert max(text.count("hyperbolic_tangent") for text in sources) <= 2


def test_an_operator_of_another_library_is_not_taken_for_its_namesake():
    with torch.library._scoped_library("modtrain_loop_tests", "DEF") as library:
        library.define("silu(Tensor self) -> Tensor")
        library.impl("silu", torch.cos, "CPU")
        silu = torch.ops.modtrain_loop_tests.silu
        Replayed(lambda x: (x * silu(x.detach()),), [torch.randn(50)]).check()
