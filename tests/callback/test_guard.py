import re
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import modtrain as mx
from modtrain.callback import Checkpoint, GradientGuard
from modtrain.callback.base import Gradients
from modtrain.errors import GradientError
from tests import gpus
from tests.models import assert_same_weights, batch, cpus, mlp, ready, samples, train, weights

BATCHES = [batch(*samples(8, seed=seed)) for seed in range(6)]


class Tampered(mx.mod.Module):
    """Calls `tamper(gradients by name)` in step 4."""

    steps = 0

    def update(self):
        self.steps += 1
        if self.steps == 4:
            group = self._exec_group
            for arrays in zip(*group.grad_arrays, strict=True):
                self.tamper(dict(zip(group.param_names, arrays, strict=True)))
        super().update()


def setter(name, value):
    def tamper(gradients):
        gradients[name][:] = value

    return tamper


def vanish(gradients):
    for name, gradient in gradients.items():
        gradient[:] = 0 if name == "fc2_bias" else 1e-12


FAULTS = [
    (setter("fc2_weight", np.nan), "became NaN at step 4.*'fc2_weight'"),
    (setter("fc1_bias", np.inf), "exploded.*at step 4.*'fc1_bias'"),
    (setter("fc1_weight", 1e12), r"exploded.*above max_mean=1e\+09.*step 4.*'fc1_weight'"),
    (vanish, "vanished.*below min_mean=1e-09.*at step 4.*'fc2_bias'"),
]


@pytest.mark.parametrize(("tamper", "message"), FAULTS)
def test_it_names_the_step_and_the_parameter_and_saves_nothing_bad(
    tmp_path, engine, tamper, message
):
    sound = train(ready(mlp(), (8, 6), 2, engine=engine), BATCHES[:3])
    module = ready(mlp(), (8, 6), 2, engine=engine)
    module.__class__, module.tamper = Tampered, tamper
    with pytest.raises(GradientError, match=message):
        module.fit(BATCHES, num_epoch=1, callbacks=[Checkpoint(tmp_path, every=1), GradientGuard()])
    if gpus.device().type == "cpu":  # A GPU has taken more steps by the time that the host hears.
        assert_same_weights(module, sound, tolerance=0)
    assert max(tmp_path.iterdir()).name == "step-00000003.safetensors"


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_the_bounds_apply_to_the_mean_over_trained_parameters_and_rows(precision):
    def module(**options):
        return ready(mlp(), (8, 6), 2, fixed_param_names=["fc1_weight"], **options)

    by_hand = module()
    by_hand.forward_backward(BATCHES[0])
    trained = [arrays for arrays in by_hand._exec_group.grad_arrays if arrays[0] is not None]
    mean = (
        np.abs(np.concatenate([(a.asnumpy() + b.asnumpy()).ravel() for a, b in trained])).mean() / 8
    )

    def fit(*bounds):
        module(precision=precision).fit(BATCHES, max_steps=1, callbacks=[GradientGuard(*bounds)])

    fit(mean * 0.99, mean * 1.01)
    for bounds in [(mean * 1.01, 1e9), (0, mean * 0.99)]:
        with pytest.raises(GradientError) as error:
            fit(*bounds)
        said = re.search(r"magnitude ([\d.]+)", str(error.value))[1]
        assert float(said) == pytest.approx(mean, rel=0.01)


def test_a_step_that_loss_scaling_skips_is_no_fault():
    module = ready(mlp(grad_scale=1e3), (8, 6), precision="float16")
    before = weights(module)
    module.fit(BATCHES, max_steps=2, callbacks=[GradientGuard()])
    assert_same_weights(module, before, tolerance=0)


def test_nan_that_no_loss_scale_cures_is_a_fault():
    module = ready(mlp(), (8, 6), precision="float16")
    poisoned = [batch(np.full((8, 6), np.nan), np.zeros(8))]
    with pytest.raises(GradientError, match="NaN"):
        module.fit(poisoned, num_epoch=50, callbacks=[GradientGuard()])


def test_weights_that_overflow_from_sound_gradients_reach_no_file(tmp_path):
    for saving in (
        {"callbacks": [GradientGuard(), Checkpoint(tmp_path)]},
        {
            "callbacks": [GradientGuard()],
            "epoch_end_callback": mx.callback.do_checkpoint(tmp_path / "a"),
        },
    ):
        module = mx.mod.Module(mlp(grad_scale=1e6), context=cpus(2))
        with pytest.raises(GradientError, match="after step 1, 'fc.*' holds NaN or infinity"):
            module.fit(BATCHES[:1], num_epoch=1, optimizer_params={"learning_rate": 1e38}, **saving)
    assert not list(tmp_path.iterdir())


def test_it_guards_only_the_fit_that_it_was_given_to():
    module = ready(mlp(), (8, 6))
    with pytest.raises(GradientError):
        module.fit(BATCHES, num_epoch=1, callbacks=[GradientGuard(min_mean=10)])
    assert module.fit(BATCHES, num_epoch=1)[-1]["step"] == 6


@pytest.mark.parametrize("nonzero", [1, 100, 10_000])
@pytest.mark.parametrize("mean", [1e-5, 0.9e-3, 1.1e-3, 1, 900, 1100, 1e30])
def test_only_the_mean_counts_however_it_is_spread(mean, nonzero):
    values = torch.zeros(10_000)
    values[:nonzero] = -4 * mean * len(values) / nonzero
    gradients = Gradients(["a", "b"], list(values.chunk(2)), 0.25, None)
    with nullcontext() if 1e-3 < mean < 1e3 else pytest.raises(GradientError):
        GradientGuard(1e-3, 1e3)._inspect(SimpleNamespace(step=0), gradients)
