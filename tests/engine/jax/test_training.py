"""Flax models in `Module`, against hand-written Flax and Optax loops."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import linen as nn

import modtrain as mx
from modtrain.errors import LabelError, ModtrainWarning, ShapeError
from modtrain.parallel.executor_cache import SHAPES_PER_DEVICE
from tests.engine.jax.networks import (
    BATCHES,
    DATA,
    LABELS,
    PLAIN_SGD,
    Convnet,
    assert_same,
    by_hand,
    cross_entropy,
    first_variables,
    fit,
    images,
    linen_model,
    nnx_model,
    values,
)
from tests.models import SGD, as_list, batch, cpus, samples
from tests.modes import modes
from tests.runs import Killed, dies_at

pytestmark = pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning")

ADAMW = optax.adamw(0.01)


@pytest.mark.parametrize(
    ("make", "batch_norm", "split"),
    [
        *((linen_model, False, split) for split in ([8], [4, 4], [7, 1])),
        *((linen_model, True, split) for split in ([4, 4], [0, 8])),
        (nnx_model, False, [8]),
        (nnx_model, True, [7, 1]),
    ],
)
def test_twenty_steps_give_a_hand_written_loops_weights(make, batch_norm, split):
    model, lists = make(batch_norm), [as_list(*each, split) for each in BATCHES]
    module = mx.mod.Module(model, loss="cross_entropy", context=cpus(len(split)))
    for ours, theirs in [({"optimizer_params": SGD}, PLAIN_SGD), ({"optimizer": ADAMW}, ADAMW)]:
        module.fit(lists, num_epoch=1, **ours)
        start = linen_model(batch_norm)
        expected = by_hand(start, BATCHES, theirs, split=split if batch_norm else None)
        assert_same(model if make is nnx_model else module.get_variables(), expected)
        module.set_params(start.variables, None)


@pytest.mark.cpu_only(reason="it counts on the CPU's devices")
def test_each_context_is_a_jax_device_that_reads_the_replicas_own_memory():
    module = fit(linen_model(), BATCHES[:1], devices=2)
    for device, executor in zip(jax.devices(), module._exec_group.execs, strict=False):
        view = executor._views.params[0]()
        assert view.device == device
        assert view.unsafe_buffer_pointer() == executor.replica.params.flat.data_ptr()


def test_torch_keeps_to_one_thread_within_a_step_alone():
    before, seen = torch.get_num_threads(), []

    class Looks(mx.optimizer.Optimizer):
        def update(self, *_):
            seen.append(torch.get_num_threads())

    torch.set_num_threads(2)
    try:
        fit(pixel_model(), [(BATCHES[0][0], np.zeros((8, 6, 6)))], optimizer=Looks())
        assert (set(seen), torch.get_num_threads()) == ({1}, 2)
    finally:
        torch.set_num_threads(before)


def test_a_padded_last_batch_is_a_short_one_and_a_function_gets_float_labels_as_classes():
    data, labels = images(0, rows=12)
    expected = by_hand(linen_model(), [(data[:8], labels[:8]), (data[8:], labels[8:])])
    source = mx.io.NDArrayIter({"images": data}, {"label": labels[:, None].astype("f")}, 8)
    assert_same(fit(linen_model(), source, loss=cross_entropy), expected)


class Pixels(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(4)(x)


def pixel_model():
    return Pixels().bind(Pixels().init(jax.random.key(0), BATCHES[0][0], False))


@pytest.mark.parametrize("accumulate", [1, 2])
def test_cross_entropy_is_exact_over_the_valid_pixels_of_the_whole_batch(accumulate):
    rng = np.random.default_rng(0)
    masks = rng.integers(4, size=(6, 8, 6, 6))
    masks[:, :2] = masks[rng.random(masks.shape) < 0.3] = 255  # One shard has no pixel.
    batches = [(images(seed)[0], mask) for seed, mask in enumerate(masks)]

    def loss(logits, mask):
        smoothed = optax.smooth_labels(jax.nn.one_hot(mask, 4), 0.1)
        return optax.softmax_cross_entropy(logits, smoothed).mean(where=mask != 255)

    pieces = [zip(*(np.split(a, accumulate) for a in each), strict=True) for each in batches]
    pieces = [piece for each in pieces for piece in each]
    options = {"ignore_label": 255, "label_smoothing": 0.1}
    trained = fit(model := pixel_model(), pieces, 2, module=options, accumulate=accumulate)
    assert_same(trained, expected := by_hand(model, batches, loss=loss))

    logits = Pixels().apply(expected, batches[0][0], False)
    ((_, score),) = trained.score(pieces[:accumulate], "loss")
    assert score == pytest.approx(float(jax.jit(loss)(logits, masks[0])), rel=1e-5)


@pytest.mark.parametrize(
    ("name", "loss"),
    [("mse", optax.squared_error), ("cross_entropy", optax.softmax_cross_entropy)],
)
def test_dense_labels(name, loss):
    batches = [(x, np.asarray(jax.nn.softmax(np.tile(x, 2) * 3))) for x, _ in BATCHES[:3]]
    expected = by_hand(pixel_model(), batches, loss=lambda out, y: loss(out, y).mean())
    assert_same(fit(pixel_model(), batches, loss=name, eval_metric="loss"), expected)


def test_gradients_and_statistics_change_at_backward_and_as_grad_req_says():
    module = mx.mod.Module(model := linen_model(batch_norm=True), loss="cross_entropy")
    module.bind(DATA, LABELS, grad_req={"conv.kernel": "add", "fc.bias": "null"})
    module.forward(BATCHES[0])
    grads = module._exec_group.execs[0].grad_dict
    assert not grads["fc.kernel"].asnumpy().any() and grads["fc.bias"] is None
    assert_same(module, model.variables, tolerance=0)

    module.backward()
    module.backward()
    before, after = values(model.variables), values(by_hand(model, BATCHES[:1], optax.sgd(1.0)))
    for name, times in {"conv.kernel": 2, "fc.kernel": 1}.items():
        expected = times * (before[name] - after[name])
        np.testing.assert_allclose(grads[name].asnumpy(), expected, atol=1e-6)
    np.testing.assert_allclose(values(module)["norm.var"], after["norm.var"], atol=1e-6)


def test_without_a_loss_it_takes_out_grads_and_goes_back_through_the_same_dropout():
    class Drops(nn.Module):
        @nn.compact
        def __call__(self, x, deterministic):
            gain = self.param("gain", nn.initializers.constant(3), ())
            return nn.Dropout(0.5)(gain * x, deterministic)

    module = mx.mod.Module(Drops(), label_names=None, context=cpus(2))
    module.bind([("data", (6, 50))], inputs_need_grad=True)
    module.forward(batch(np.ones((6, 50))))
    with pytest.raises(ValueError, match="pass loss="):
        module.backward()
    module.backward([weights := samples(6, (50,))[0]])
    outputs = module.get_outputs()[0].asnumpy()
    assert set(outputs.flat) == {0, 6} and (outputs[:3] != outputs[3:]).any()
    np.testing.assert_allclose(module.get_input_grads()[0].asnumpy(), outputs * weights, rtol=1e-6)
    total = sum(grad.asnumpy() for grad in module._exec_group.grad_arrays[0])
    np.testing.assert_allclose(total, [(outputs * weights).sum() / 3], rtol=1e-4)


@pytest.mark.parametrize(
    ("make", "optimizer"),
    [
        (Convnet, lambda: "adam"),
        (nnx_model, lambda: optax.inject_hyperparams(optax.adam)(0.01, mu_dtype="bfloat16")),
    ],
)
def test_a_run_resumes_bit_for_bit(tmp_path, make, optimizer):
    def run(seed, *callbacks):
        mx.random.seed(seed)
        source = mx.io.NDArrayIter(*images(0, rows=40), 8, shuffle=True)
        callbacks = [*callbacks, mx.callback.ReduceLROnPlateau(patience=1, min_delta=1)]
        model = make(batch_norm=True, dropout=0.3)
        return fit(model, source, num_epoch=4, optimizer=optimizer(), callbacks=callbacks)

    with pytest.raises(Killed):
        run(0, mx.callback.Checkpoint(tmp_path, every=1), dies_at(13))
    resumed, unbroken = run(9, mx.callback.Checkpoint(tmp_path)), run(0)
    assert_same(resumed, unbroken, tolerance=0)
    assert resumed.history == unbroken.history
    assert resumed.history[-1]["learning_rate"] < resumed.history[0]["learning_rate"] / 50


def test_without_compiling_a_model_may_branch_on_values():
    seen = []

    class Branches(nn.Module):
        @nn.compact
        def __call__(self, x):
            seen.append(float(x.sum()))
            return nn.Dense(4)(x)

    batches = [samples(8, seed=seed) for seed in range(2)]
    variables = {"Dense_0": nn.Dense(4).init(jax.random.key(0), batches[0][0])["params"]}
    trained = fit(Branches(), batches, module={"compile": False}, arg_params=variables)
    assert seen[-2:] == pytest.approx([x.sum() for x, _ in batches], rel=1e-5)
    whole = [(x, y.astype(np.int32)) for x, y in batches]
    assert_same(trained, by_hand(Pixels().bind({"params": variables}), whole))
    with pytest.raises(ShapeError, match="Concretization"):
        fit(Branches(), batches)


@pytest.mark.parametrize(("make", "precision"), [(linen_model, "float16"), (nnx_model, "bfloat16")])
def test_lower_precision_stays_near_and_keeps_float32_weights(make, precision):
    trained = fit(make(batch_norm=True), BATCHES[:3], module={"precision": precision})
    assert_same(trained, exact := by_hand(linen_model(True), BATCHES[:3]), tolerance=0.01)
    kernel = values(trained)["fc.kernel"]
    assert abs(kernel - values(exact)["fc.kernel"]).max() > 1e-5
    assert (kernel.astype(jnp.dtype(precision)) != kernel).any()


def test_a_precision_that_no_layer_takes_up_is_pointed_out():
    with pytest.warns(ModtrainWarning, match="precision='bfloat16' has no effect"):
        module = mx.mod.Module(nn.Dense(4, dtype=jnp.float32), precision="bfloat16")
        module.bind([("data", (8, 6))])


def test_shapes_may_change_and_old_executables_are_freed():
    module = mx.mod.Module(model := pixel_model())
    module.bind([("data", (2, 1, 2))], for_training=False)
    dense, passes = model.variables["params"]["Dense_0"], []
    for size in range(1, SHAPES_PER_DEVICE + 3):
        module.forward(batch(data := samples(2, (size, 2))[0]))
        expected = data @ np.asarray(dense["kernel"])
        np.testing.assert_allclose(module.get_outputs()[0].asnumpy(), expected, atol=1e-6)
        passes.append(weakref.ref(module._exec_group.execs[0]._functions))
    gc.collect()
    assert sum(each() is not None for each in passes) == SHAPES_PER_DEVICE


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (optax.softmax_cross_entropy_with_integer_labels, r"must return a scalar.*shape \(2,\)"),
        (lambda out, y: 1.0, "must return a scalar.*no array"),
        (lambda out: out.mean(), "the loss.*failed.*takes 1 positional argument"),
        ("mse", r"got the output \(8, 4\) and the label \(8,\)"),
    ],
)
def test_a_loss_that_does_not_fit_says_so(loss, message):
    with pytest.raises(ShapeError, match=message):
        fit(linen_model(), loss=loss)


@pytest.mark.parametrize("make", [linen_model, nnx_model])
def test_a_model_that_does_not_fit_says_so(make):
    with pytest.raises(ShapeError, match=r"does not fit its input 'data' of shape \(8, 7, 7, 2\)"):
        fit(make(), [samples(8, (7, 7, 2))])


def test_a_bad_batch_is_named_and_changes_nothing():
    trained = fit(linen_model(batch_norm=True), BATCHES[:1])
    with pytest.raises(LabelError, match="label 4, but with 4 classes"):
        trained.forward_backward((BATCHES[0][0], np.full(8, 4)))
    with pytest.raises(ShapeError, match=r"'data' on .pu\(0\) has shape \(8, 7, 7, 2\)"):
        trained.forward_backward(samples(8, (7, 7, 2)))
    trained.fit(BATCHES[1:2], num_epoch=1)
    assert_same(trained, by_hand(Convnet(batch_norm=True).bind(first_variables(True)), BATCHES[:2]))


@pytest.mark.parametrize(
    ("compile", "mode"), [("auto", ("jit", "")), (False, ("eager", "the module has compile=False"))]
)
def test_the_execution_mode_is_jit_unless_that_is_turned_off(compile, mode):
    assert modes(fit(linen_model(), BATCHES[:1], module={"compile": compile}))[0][:2] == mode
