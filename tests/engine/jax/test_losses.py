"""A Flax model is called as its author would, stays current, and keeps its loss whole."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import modtrain as mx
from modtrain.errors import ModtrainWarning
from tests.engine.jax.networks import PLAIN_SGD, assert_same, fit, values
from tests.models import cpus, samples
from tests.networks import each_step
from tests.runs import Killed, dies_at

pytestmark = [
    pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning"),
    pytest.mark.usefixtures("quick_jax"),
]

BATCHES = [(x, np.tanh(x[:, :2])) for x, _ in (samples(7, seed=seed) for seed in range(3))]


class Net(nnx.Module):
    def __init__(self, outputs=2, **options):
        self.first = nnx.Linear(6, 5, rngs=nnx.Rngs(0), **options)
        self.last = nnx.Linear(5, outputs, rngs=nnx.Rngs(1))
        self.gain = 1.0

    def __call__(self, x, scale=1.0):
        return self.last(nnx.tanh(self.first(x * scale))) * self.gain


class OwnLoss(Net):
    def __call__(self, x, targets):
        errors = [
            row - own["value"].mean(0)
            for row, own in zip(super().__call__(x), targets, strict=True)
        ]
        return {
            "fit": jnp.square(jnp.stack(errors)).mean(),
            "size": jnp.abs(self.last.bias[...]).sum(),
        }


def by_hand(model, batches, loss, after_step=lambda step: None):
    optimizer = nnx.Optimizer(model, PLAIN_SGD, wrt=nnx.Param)
    step = nnx.jit(lambda own, optimizer, batch: optimizer.update(own, nnx.grad(loss)(own, batch)))
    for number, batch in enumerate(batches, 1):
        step(model, optimizer, batch)
        after_step(number)
    return model


def contrastive(out, y):
    return optax.softmax_cross_entropy_with_integer_labels(out @ y.T, jnp.arange(len(y))).mean()


def masked(out, y):
    return (jnp.square(out - y) * (y > 0)).sum() / jnp.maximum((y > 0).sum(), 1)


def test_a_loss_gets_the_outputs_of_all_devices_and_its_parts_are_logged():
    def loss(out, y):
        return {"loss": contrastive(out, y), "rows": jnp.float32(len(out))}

    module = fit(model := Net(), BATCHES, 2, loss, eval_metric="loss", eval_data=BATCHES)
    assert_same(model, by_hand(Net(), BATCHES, lambda own, b: contrastive(own(b[0]), b[1])))
    assert module.history[0]["train-rows"] == module.history[0]["val-rows"] == 7


def test_a_stated_weight_is_exact_over_accumulated_batches():
    pieces = [(x[rows], y[rows]) for x, y in BATCHES for rows in (slice(3), slice(3, None))]
    weight = {"loss_weight": lambda y: (y > 0).sum()}
    fit(model := Net(), pieces, 2, masked, weight, eval_metric="loss", accumulate=2)
    assert_same(model, by_hand(Net(), BATCHES, lambda own, b: masked(own(b[0]), b[1])))


@pytest.mark.parametrize("squeezes", [True, False])
def test_labels_keep_their_shape_unless_they_would_broadcast(squeezes):
    def loss(out, y):
        return jnp.square((out[:, 0] if squeezes else out) - y).mean()

    batches = [(x, y[:, 0]) for x, y in BATCHES]
    fit(model := Net(1), batches, 1, loss, eval_metric="loss")
    assert_same(
        model, by_hand(Net(1), batches, lambda own, b: jnp.square(own(b[0])[:, 0] - b[1]).mean())
    )


def test_inputs_go_by_name():
    batches = [{"scale": np.abs(x), "x": x, "label": y} for x, y in BATCHES]
    fit(
        model := Net(),
        batches,
        2,
        "mse",
        {"data_names": ["scale", "x"], "label_names": ["label"]},
        eval_metric="mse",
    )
    wanted = by_hand(
        Net(), batches, lambda own, b: jnp.square(own(b["x"], b["scale"]) - b["label"]).mean()
    )
    assert_same(model, wanted)


def test_a_model_returns_its_own_losses_for_a_list_of_targets():
    batches = [(x, [{"value": y[: 1 + row % 2]} for row in range(7)]) for x, y in BATCHES]
    fit(model := OwnLoss(), batches, 2, "model")
    assert_same(model, by_hand(OwnLoss(), batches, lambda own, batch: sum(own(*batch).values())))


def test_a_linen_model_with_its_own_loss_runs_whole_if_need_be_and_resumes(tmp_path):
    class Clip(linen.Module):
        @linen.compact
        def __call__(self, x, y):
            return contrastive(linen.Dense(2)(x), y)

    def run(devices, *callbacks):
        mx.random.seed(0)
        source = mx.io.NDArrayIter(*map(np.concatenate, zip(*BATCHES, strict=True)), 7)
        return fit(Clip(), source, devices, "model", callbacks=callbacks)

    with pytest.warns(ModtrainWarning, match="runs whole"), pytest.raises(Killed):
        run(2, mx.callback.Checkpoint(tmp_path, every=1), dies_at(3))
    with pytest.warns(ModtrainWarning, match="runs whole"):
        unbroken = run(2)
    assert_same(run(2, mx.callback.Checkpoint(tmp_path)), unbroken, 0)
    assert_same(unbroken, run(1))


def test_a_callback_sees_the_current_weights_and_its_edits_count():
    def editing(model, seen):
        def edit(step):
            seen.append(model.last.kernel[...])
            model.first.bias[...] = jnp.full(5, step / 10)
            model.gain = 2.0

        return edit

    expected, wanted, model, found = Net(), [], Net(), []
    by_hand(
        expected,
        BATCHES,
        lambda own, b: jnp.square(own(b[0]) - b[1]).mean(),
        editing(expected, wanted),
    )
    module = fit(
        model,
        BATCHES,
        2,
        "mse",
        eval_metric="mse",
        ema=0.5,
        callbacks=[each_step(editing(model, found))],
    )
    np.testing.assert_allclose(found, wanted, atol=1e-6)
    assert_same(model, expected)
    with module.averaged():
        np.testing.assert_allclose(
            model.last.kernel[...], np.average(wanted, 0, [1, 2, 4]), atol=1e-6
        )
    assert_same(model, expected)


def test_load_params_and_a_state_that_orbax_restored_reach_the_model(tmp_path):
    from orbax.checkpoint import StandardCheckpointer

    fit(trained := Net(), BATCHES, 1, "mse", eval_metric="mse").save_params(tmp_path / "net.params")
    mx.mod.Module(model := Net()).load_params(tmp_path / "net.params")
    assert_same(model, trained, 0)
    with StandardCheckpointer() as orbax:
        orbax.save(tmp_path / "orbax", nnx.state(trained))
        orbax.wait_until_finished()
        restored = orbax.restore(tmp_path / "orbax")
    fit(model := Net(), BATCHES, 1, "mse", eval_metric="mse", arg_params=restored, max_steps=0)
    assert_same(model, trained, 0)


def test_fixed_weights_keep_their_type_and_have_no_gradient():
    model, fixed = Net(param_dtype=jnp.bfloat16), ["first.kernel", "first.bias"]
    before = values(model)
    module = fit(model, BATCHES, 2, "mse", {"fixed_param_names": fixed}, eval_metric="mse")
    replica = module._exec_group.replicas[0]
    assert replica.params["first.kernel"].itemsize == 2 and "first.kernel" not in replica.grads
    changed = {name for name, value in values(model).items() if (value != before[name]).any()}
    assert changed == {"last.kernel", "last.bias"} and jax.dtypes.issubdtype(
        model.first.kernel.dtype, jnp.bfloat16
    )


@pytest.mark.parametrize("devices", [1, 2])
def test_what_a_call_writes_to_a_parameter_counts(devices):
    def normalised():
        return nnx.WeightNorm(nnx.Linear(6, 2, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(1))

    def every_other():
        return optax.MultiSteps(optax.sgd(0.1), 2)

    optimizer = nnx.Optimizer(expected := normalised(), every_other(), wrt=nnx.Param)
    for x, y in BATCHES:
        error = nnx.grad(lambda own, x, y: jnp.square(own(x) - y).mean())
        optimizer.update(expected, error(expected, x, y))
    module = mx.mod.Module(model := normalised(), loss="mse", context=cpus(devices))
    module.fit(BATCHES, eval_metric="loss", optimizer=every_other(), num_epoch=1)
    assert_same(values(model), values(expected))
