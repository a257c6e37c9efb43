"""modtrain's CPU kernels equal PyTorch in float64, and a run through them equals the plain one."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import modtrain as mx
from modtrain.callback import Callback, Checkpoint
from modtrain.engine.torch.cpu_graph.kernels import build, convolution, dense, widening
from modtrain.engine.torch.runners import policy
from modtrain.errors import ModtrainWarning
from tests.engine.torch.cpu_graph.replaying import KERNEL_MARKS, Replayed, channels_last
from tests.models import assert_same_weights, batch, cpus, ready, samples, train
from tests.modes import modes

pytestmark = KERNEL_MARKS

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2}


def convolved(
    images,
    channels,
    size,
    filters,
    window,
    bias=True,
    make=channels_last,
    dtype=torch.float32,
    **options,
):
    depth = channels // options.get("groups", 1)
    tensors = [make(images, channels, *size), make(filters, depth, *window)]
    tensors = [each.to(dtype) for each in tensors + [torch.randn(filters)] * bias]
    return Replayed(lambda *x: (F.conv2d(*x, **options),), tensors).check(TOLERANCES[dtype])


def methods(found):
    """The sources of the forward pass and of the two gradients."""
    parts = [name.partition("::") for name in found.names]
    return [source for source, _, name in parts if name.endswith(("forward", "_gradient"))]


def test_the_direct_convolution_on_any_geometry(machine, monkeypatch):
    monkeypatch.setattr(convolution, "choose", lambda *_: "direct")
    draw = random.Random(0).randint
    for _ in range(40):
        monkeypatch.setattr(convolution, "_BAND", 4 ** draw(2, 8))
        window = (draw(1, 5), draw(1, 5))
        options = {"stride": (draw(1, 3), draw(1, 3)), "padding": (draw(0, 3), draw(0, 3))}
        size = [side + draw(0, 12) for side in window]
        found = convolved(draw(1, 4), draw(1, 20), size, draw(1, 70), window, draw(0, 1), **options)
        assert methods(found) == ["direct"] * 3


@pytest.mark.parametrize("method", ["winograd_2x2", "winograd_4x4"])
def test_winograds_convolution_on_any_geometry(method, machine, monkeypatch):
    monkeypatch.setattr(convolution, "choose", lambda *_: method)
    draw = random.Random(0).randint
    for _ in range(12):
        size, padding = (draw(3, 20), draw(3, 20)), (draw(0, 3), draw(0, 3))
        channels, filters = 16 * draw(1, 5), 16 * draw(1, 5)
        found = convolved(draw(1, 5), channels, size, filters, (3, 3), draw(0, 1), padding=padding)
        assert methods(found) == [method] * 3


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("method", ["depthwise", "product"])
def test_the_other_convolutions_on_any_geometry(method, dtype, machine, monkeypatch):
    monkeypatch.setattr(convolution, "choose", lambda *_: "product")
    monkeypatch.setattr(widening, "multiplies_bfloat16", lambda: True)
    draw = random.Random(0).randint
    for _ in range(20):
        window, channels = (draw(1, 5), draw(1, 5)), draw(16, 50)
        options = {"stride": (draw(1, 3), draw(1, 3)), "padding": (draw(0, 3), draw(0, 3))}
        options |= {"groups": channels} if method == "depthwise" else {}
        sizes = draw(1, 4), channels, [side + draw(0, 9) for side in window]
        filters, make = options.get("groups", draw(1, 40)), [channels_last, torch.randn][draw(0, 1)]
        found = convolved(*sizes, filters, window, draw(0, 1), make, dtype, **options)
        assert not any("aten.convolution" in name for name in found.names)


@pytest.mark.parametrize("is_slow", [False, True])
def test_a_large_product_goes_to_onednn_where_blas_is_slow(is_slow, monkeypatch):
    def function(x, weight, bias, other):
        return F.linear(x, weight, bias), torch.addmm(bias, x, other), x.T @ x

    monkeypatch.setattr(dense, "has_slow_blas", lambda: is_slow)
    shapes = [(600, 300), (200, 300), (200,), (300, 200)]
    found = Replayed(function, [torch.randn(shape) for shape in shapes]).check()
    forward = [name for name, _ in found.step.forward_calls]
    assert sum("convolution" in name for name in forward) == (3 if is_slow else 0)


@pytest.mark.parametrize("has_instructions", [False, True])
def test_bfloat16_is_multiplied_as_float32_where_the_cpu_cannot(has_instructions, monkeypatch):
    def function(image, weight, x, other, bias):
        grouped = F.conv2d(image, weight[:, :8], groups=2)
        batched = x.view(4, 10, 30) @ other.T[None].expand(4, -1, -1)
        return F.conv2d(image, weight), grouped, F.linear(x, other, bias), x.T @ x, batched

    monkeypatch.setattr(widening, "multiplies_bfloat16", lambda: has_instructions)
    varied = [channels_last(8, 16, 9, 9), torch.randn(32, 16, 3, 3)]
    varied += [torch.randn(40, 30), torch.randn(20, 30), torch.randn(20)]
    found = Replayed(function, [each.bfloat16() for each in varied]).check(2e-2)
    narrow = [
        name
        for call, name in zip(found.graph.forward, found.names, strict=False)
        if ("mm" in name or "convolution" in name) and call.results[0].dtype is torch.bfloat16
    ]
    assert len(narrow) == (5 if has_instructions else 0)


def test_an_output_whose_window_holds_only_zeros_is_exactly_zero(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    data = channels_last(8, 16, 16, 16) * (torch.rand(8, 1, 16, 16) < 0.05)
    found = Replayed(lambda *x: (F.conv2d(*x),), [data, weight := channels_last(16, 16, 3, 3)])
    assert methods(found.check())[0] == "winograd_2x2"
    assert torch.equal(found.step.forward()[0] == 0, F.conv2d(data, weight) == 0)


@pytest.mark.parametrize(
    ("channels", "filters", "window", "options", "expected"),
    [
        (16, 32, 3, {}, ["winograd_2x2", "winograd_4x4", "winograd_4x4"]),
        (16, 32, 3, {"make": torch.randn}, ["winograd_2x2", "winograd_4x4", "winograd_4x4"]),
        (16, 144, 3, {}, ["winograd_2x2"] * 3),
        (16, 32, 3, {"stride": 2}, ["direct"] * 3),
        (16, 24, 3, {}, ["direct"] * 3),
        (1, 1, 5, {"make": torch.randn}, ["direct"] * 3),
        (16, 32, 3, {"dilation": 2}, []),
        (128, 64, 5, {}, []),
    ],
)
def test_each_convolution_gets_its_method(
    channels, filters, window, options, expected, monkeypatch
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    found = convolved(8, channels, (12, 12), filters, (window, window), **options)
    assert methods(found) == expected


@pytest.mark.parametrize(
    ("function", "data", "weight"),
    [
        (F.conv_transpose2d, (4, 16, 9, 9), (16, 16, 3, 3)),
        (lambda x, w: F.conv2d(x, w, groups=2), (4, 32, 9, 9), (16, 16, 3, 3)),
        (F.conv1d, (4, 16, 30), (16, 16, 3)),
        (F.conv3d, (2, 4, 6, 6, 6), (4, 4, 3, 3, 3)),
    ],
)
def test_other_convolutions_stay_with_torch(function, data, weight):
    found = Replayed(lambda *x: (function(*x),), [channels_last(*data), channels_last(*weight)])
    assert "aten.convolution.default" in found.check().names


AFTER_A_CONVOLUTION = {
    "a block": (lambda y, x, norm: (norm(y).add_(x).relu_(),), 0),
    "a sum": (lambda y, x, norm: (x + y,), 0),
    "the wrong order": (lambda y, x, norm: (norm(y.relu()),), 1),
    "into its input": (lambda y, x, norm: (x.add_(norm(y)),), 1),
    "also returned": (lambda y, x, norm: (z := norm(y), z.relu()), 1),
    "a broadcast sum": (lambda y, x, norm: (norm(y) + x[:1],), 1),
}


@pytest.mark.parametrize("channels", [16, 20], ids=["winograd", "direct"])
@pytest.mark.parametrize("name", AFTER_A_CONVOLUTION)
def test_in_inference_a_convolution_takes_in_its_batch_norm_sum_and_relu(name, channels):
    model, passes_left = AFTER_A_CONVOLUTION[name]

    def function(unused, x, weight, bias, mean, var, gamma):
        def norm(y):
            return F.batch_norm(y, mean, var, gamma, bias)

        return unused * 2, *model(F.conv2d(x, weight, bias, padding=1), x, norm)

    fixed = [channels_last(16, channels, 9, 9), channels_last(channels, channels, 3, 3)]
    found = Replayed(function, [torch.randn(1)], [*fixed, *torch.rand(4, channels) + 0.5]).check()
    assert len(found.passes_over(fixed[0])) == 1 + passes_left


def test_dense_layers_of_any_size(machine):
    def function(x, first, bias, second):
        return (F.linear(F.linear(x, first, bias).relu(), second),)

    draw = random.Random(0).randint
    for _ in range(20):
        rows, inputs, hidden, outputs = draw(8, 300), draw(1, 150), draw(8, 100), draw(8, 40)
        shapes = [(rows, inputs), (hidden, inputs), (hidden,), (outputs, hidden)]
        found = Replayed(function, [torch.randn(shape) for shape in shapes]).check()
        assert found.names.count("dense::product") == len(found.names) - 1 == 6


AROUND_A_PRODUCT = {
    "also returned": lambda x, w: ((y := x @ w), y.relu()),
    "in place": lambda x, w: ((x @ w).relu_() @ w,),
    "part": lambda x, w: ((x @ w)[1:].relu(),),
    "transposed": lambda x, w: ((x.T @ w.T).T.relu() @ w,),
    "strided": lambda x, w: (x[:, ::2] @ w[::2, 1::3],),
    "expanded": lambda x, w: (x[:1].expand(20, -1) @ w[:, :1].expand(-1, 20),),
    "scaled": lambda x, w: (torch.addmm(w[0], x, w, beta=2, alpha=3),),
    "whole bias": lambda x, w: (torch.addmm(w, x, w),),
    "strided bias": lambda x, w: (torch.addmm(w[:, 0], x, w),),
    "another threshold": lambda x, w: (F.threshold(x, 0.5, 0) @ w,),
    "sums": lambda x, w: (x.sum(0), w.T.sum(0), x.sum(1), x[::2].sum(0, keepdim=True)),
}


@pytest.mark.parametrize("name", AROUND_A_PRODUCT)
def test_a_product_takes_in_only_what_it_may(name):
    Replayed(AROUND_A_PRODUCT[name], [torch.randn(20, 20), torch.randn(20, 20)]).check()


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_layer_norm_on_any_shape(machine, dtype):
    def function(x, gamma, beta):
        return (F.layer_norm(x * 2, gamma.shape, gamma, beta),)

    for shape, axes in [((1, 7), 1), ((200, 40), 1), ((3, 5, 193), 1), ((70, 4, 9), 2)]:
        varied = [(torch.randn(shape) + 1).to(dtype), *torch.randn(2, *shape[-axes:])]
        found = Replayed(function, varied).check(TOLERANCES[dtype])
        assert {"layer_norm::forward", "layer_norm::backward"} <= {*found.names}


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_attention_on_any_shape_and_mask(machine, dtype):
    draw = random.Random(0)
    for kind in ["plain", "causal", "masked", "biased"] * 3:
        batch, heads, queries, keys, features = (draw.randint(2, n) for n in (3, 3, 64, 70, 70))
        queries += 6
        mask = torch.randn(draw.choice([1, batch]), 1, queries, keys).to(dtype)
        if kind == "masked":
            mask[mask < 0] = mask[:, :, 0] = -torch.inf  # The first query sees nothing.

        def function(*arrays, kind=kind):
            *by_token, mask = arrays
            options = {"causal": {"is_causal": True}, "plain": {"scale": 0.2}}.get(kind)
            by_head = (each.transpose(1, 2) for each in by_token)
            return (F.scaled_dot_product_attention(*by_head, **options or {"attn_mask": mask}),)

        varied = [torch.randn(batch, n, heads, features).to(dtype) for n in (queries, keys, keys)]
        found = Replayed(function, varied, [mask]).check(TOLERANCES[dtype])
        assert {"attention::forward", "attention::backward"} <= {*found.names}


def test_attention_has_pytorchs_gradients_where_a_finite_mask_hides_all_keys():
    def function(query, key, value, mask):
        return (F.scaled_dot_product_attention(query, key, value, mask),)

    varied, mask = list(torch.randn(3, 2, 2, 12, 16)), torch.zeros(1, 1, 12, 12)
    mask[..., 8:, :] = mask[..., 8:] = -1e9
    found = Replayed(function, varied, [mask]).check(exact=torch.float32)
    assert "attention::backward" in found.names


IMAGE = (3, 12, 12)


def residual_symbol(lib=mx):
    def layer(x, name, stride=1):
        window = {"kernel": (3, 3), "pad": (1, 1), "stride": (stride, stride)}
        x = lib.sym.Convolution(x, num_filter=16, no_bias=True, name=name, **window)
        return lib.sym.BatchNorm(x, fix_gamma=name == "b", name=f"{name}_bn")

    x = lib.sym.relu(layer(lib.sym.Variable("data"), "a"))
    x = layer(lib.sym.relu(layer(x, "b") + x), "c", 2)
    x = lib.sym.Pooling(x, kernel=(1, 1), global_pool=True, pool_type="avg")
    return lib.sym.SoftmaxOutput(lib.sym.FullyConnected(x, num_hidden=4, name="fc"), name="softmax")


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.Tanh())
        self.b = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16))
        self.fc = nn.Linear(16, 4)

    def forward(self, x):
        x = self.a(x)
        y = self.b(x)
        y += x
        return self.fc(y.relu_().mean((2, 3)))


def residual(kind, lib=mx, **options):
    if kind == "symbol":
        return ready(residual_symbol(lib), (16, *IMAGE), 2, lib, **options)
    return ready(Residual(), (16, *IMAGE), 2, loss="cross_entropy", **options)


def kernels_of(module, training=True):
    step = module._exec_group.execs[0].phases[training].runner
    return {name for name, _ in getattr(step, "forward_calls", ()) if "." not in name}


@pytest.fixture
def soon(monkeypatch):
    monkeypatch.setattr(policy, "_WORTH_KERNELS", (5, 0))
    monkeypatch.setattr(policy, "_REPAYS_TRACING", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)


STEPS = [batch(*samples(16, IMAGE, seed)) for seed in range(7)]
ALL_KERNELS = {
    "direct::forward",
    "winograd_2x2::forward",
    "dense::product",
    "batch_norm::statistics",
    "loop::loop",
}


@pytest.mark.parametrize("grad_req", ["write", "add"])
@pytest.mark.parametrize("kind", ["symbol", "network"])
@pytest.mark.model_graphs
def test_a_run_through_them_obeys_new_weights_rates_and_gradients(kind, grad_req, soon):
    def run(compile):
        module = residual(kind, compile=compile, bind={"grad_req": grad_req})
        module._optimizer.lr = 0.01
        train(module, STEPS)
        module.set_params({k: 0.5 * v for k, v in module.get_params()[0].items()}, {}, True)
        module._optimizer.lr = 0.003
        module.forward_backward(STEPS[0])
        module._exec_group.grad_arrays[0][1][:] = 0
        module.update()
        return train(module, [batch(*samples(6, IMAGE)), *STEPS[:2]])

    fast, plain = run("auto"), run(False)
    assert_same_weights(fast, plain)
    np.testing.assert_allclose(*(m.predict(STEPS).asnumpy() for m in (fast, plain)), atol=1e-5)
    assert kernels_of(fast) == ALL_KERNELS
    assert kernels_of(fast, training=False) == ALL_KERNELS - {"batch_norm::statistics"}


def test_a_run_through_them_gives_mxnets_weights(mxnet, soon):
    def run(lib):
        module = residual("symbol", lib)
        train(module, [batch(*samples(16, IMAGE, seed), lib) for seed in range(12)])
        mxnet.nd.waitall()
        return module

    assert_same_weights(ours := run(mx), run(mxnet), 1e-4)
    assert kernels_of(ours) == ALL_KERNELS


@pytest.mark.parametrize("small", [True, False])
@pytest.mark.parametrize("kind", ["symbol", "network"])
@pytest.mark.model_graphs
def test_a_run_resumes_bit_for_bit_before_and_after_it_takes_them(
    kind, small, soon, tmp_path, monkeypatch
):
    monkeypatch.setattr(policy, "_REPAYS_TRACING", 0 if small else 99)

    class Dies(Callback):
        def __init__(self, step):
            self.step = step

        def on_step(self, run):
            if run.step == self.step:
                raise ZeroDivisionError

    def run(*callbacks):
        mx.random.seed(0)
        model, loss = (
            (residual_symbol(), None) if kind == "symbol" else (Residual(), "cross_entropy")
        )
        module = mx.mod.Module(model, context=cpus(2), loss=loss)
        source = mx.io.NDArrayIter(*samples(70, IMAGE), 16)
        module.fit(source, num_epoch=2, callbacks=list(callbacks))
        return module

    unbroken = run()
    for step in (4, 7, 9):
        with pytest.raises(ZeroDivisionError):
            run(Checkpoint(tmp_path / str(step), every=1), Dies(step))
        assert_same_weights(resumed := run(Checkpoint(tmp_path / str(step))), unbroken, 0)
    resumed.forward(STEPS[0], is_train=True)
    assert kernels_of(resumed) == ALL_KERNELS
    assert modes(resumed)[0] == ("cpu_graph", "", False, True)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty one, as on a new machine."""
    monkeypatch.setenv("MODTRAIN_CACHE", str(tmp_path / "cache"))
    build._load.cache_clear()
    yield tmp_path / "cache"
    build._load.cache_clear()


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [("absent", "there is no C.. compiler 'absent'"), ("g++ -mno-such", "g.. failed: .*-mno-such")],
)
def test_without_a_compiler_it_says_so_once_and_replays(compiler, cause, cache, soon, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    with pytest.warns(ModtrainWarning, match=f"without its own CPU kernels.*{cause}") as said:
        module = train(residual("symbol"), STEPS)
    assert len(said) == 1
    assert modes(module)[0] == ("cpu_graph", str(said[0].message), False, False)
    assert_same_weights(module, train(residual("symbol", compile=False), STEPS), 0)


def test_a_damaged_build_is_made_again_and_then_needs_no_compiler(cache, monkeypatch):
    def build_in(folder):
        monkeypatch.setenv("MODTRAIN_CACHE", str(folder))
        build._load.cache_clear()
        build.build([build.Source.of("batch_norm")])
        (built,) = folder.iterdir()
        return built

    whole = build_in(cache)
    (other := cache.with_name("copy")).mkdir()
    (other / whole.name).write_bytes(whole.read_bytes()[:5000])
    assert build_in(other).stat().st_size == whole.stat().st_size
    monkeypatch.setenv("CXX", "absent")
    build_in(other)


def test_they_run_where_the_cache_cannot_be_written(cache):
    cache.write_text("a file, where the folder should be")
    found = Replayed(lambda x: (F.batch_norm(x, None, None, training=True),), [torch.randn(8, 3)])
    assert "batch_norm::statistics" in found.check().names
