"""Around the optimizer's step: accumulation, clipping, the moving average, loss scaling."""

import numpy as np
import pytest
import torch

import modtrain as mx
from modtrain.errors import CallOrderError, ParameterError
from modtrain.optimizer import transforms
from modtrain.parallel import split_update
from modtrain.parallel.communicator import Communicator
from tests.models import (
    SGD,
    assert_same_weights,
    batch,
    mlp,
    mlp_by_hand,
    ready,
    samples,
    train,
    weights,
)
from tests.runs import BATCHES, untuned


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize("rows", [192, 150])
def test_accumulating_four_batches_of_16_equals_one_of_64(engine, optimizer, rows):
    def fit(batch_size, **settings):
        module = untuned(batch_size, engine=engine)
        schedule = mx.lr_scheduler.FactorScheduler(2, 0.5)
        history = module.fit(
            mx.io.NDArrayIter(*samples(rows), batch_size),
            num_epoch=3,
            eval_metric="ce",
            optimizer=optimizer,
            optimizer_params={"learning_rate": 0.05, "wd": 0.01, "lr_scheduler": schedule},
            **settings,
        )
        return module, history

    (expected, history), (found, accumulated) = fit(64), fit(16, accumulate=4)
    assert_same_weights(found, expected)
    assert accumulated == [pytest.approx(record) for record in history]


def test_a_hand_written_loop_accumulates_too_and_keeps_each_batchs_own_gradients():
    module, whole = untuned(8, 1), untuned(16, 1)
    module.init_optimizer(optimizer_params=SGD, accumulate=2)
    whole.init_optimizer(optimizer_params=SGD)
    data, labels = samples(16)
    train(module, [batch(data[:8], labels[:8])])
    assert_same_weights(module, whole, tolerance=0)
    module.forward_backward(batch(data[8:], labels[8:]))
    own = module._exec_group.grad_arrays[0][0].asnumpy()
    module.update()
    np.testing.assert_array_equal(module._exec_group.grad_arrays[0][0].asnumpy(), own)
    assert_same_weights(module, train(whole, [batch(data, labels)]))


def by_hand(start, clip_norm=None, frozen=()):
    """Yields the weights after each step of a PyTorch loop."""
    params = {n: torch.tensor(value, requires_grad=n not in frozen) for n, value in start.items()}
    trained = [param for param in params.values() if param.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=0.1, momentum=0.9)
    for each in BATCHES:
        x, y = (torch.from_numpy(array[0].asnumpy()) for array in (each.data, each.label))
        hidden = torch.tanh(x @ params["fc1_weight"].T + params["fc1_bias"])
        optimizer.zero_grad()
        scores = hidden @ params["fc2_weight"].T + params["fc2_bias"]
        torch.nn.functional.cross_entropy(scores, y.long()).backward()
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(trained, clip_norm)
        optimizer.step()
        yield {name: param.detach().numpy().copy() for name, param in params.items()}


MOMENTUM = {"learning_rate": 0.1, "momentum": 0.9}


@pytest.mark.parametrize("frozen", [(), ("fc2_weight",)])
@pytest.mark.parametrize("bound", [0.1, 0.7, 100])
def test_clipping_is_pytorchs(engine, bound, frozen):
    module = untuned(8, engine=engine, fixed_param_names=list(frozen))
    *_, expected = by_hand(weights(module), bound, frozen)
    module.fit(BATCHES, num_epoch=1, optimizer_params=MOMENTUM, clip_norm=bound)
    assert_same_weights(module, expected)


def test_the_average_is_validated_saved_and_lent_but_not_trained(tmp_path, engine):
    module = untuned(8, engine=engine)
    steps = list(by_hand(weights(module)))
    shares = 0.7 ** np.arange(6)[::-1]
    average = {n: np.average([step[n] for step in steps], 0, shares) for n in steps[0]}
    data, labels = samples(16, seed=9)
    history = module.fit(
        BATCHES,
        [batch(data, labels)],
        "ce",
        num_epoch=1,
        optimizer_params=MOMENTUM,
        ema=0.7,
        callbacks=[mx.callback.Checkpoint(tmp_path)],
    )
    loss = -np.log(mlp_by_hand(average, data)[np.arange(16), labels.astype(int)]).mean()
    assert history[0]["val-cross-entropy"] == pytest.approx(loss, rel=1e-5)
    with module.averaged():
        assert_same_weights(module, average)
        with pytest.raises(CallOrderError, match="undone"):
            train(module, BATCHES)
    assert_same_weights(module, steps[-1])
    module.load_params(tmp_path / "step-00000006.safetensors", averaged=True)
    assert_same_weights(module, average)


def test_asking_for_an_average_that_was_not_kept_is_an_error(tmp_path):
    module = untuned(8)
    module.fit(BATCHES, num_epoch=1, callbacks=[mx.callback.Checkpoint(tmp_path)])
    with pytest.raises(CallOrderError, match="ema="), module.averaged():
        pass
    with pytest.raises(ParameterError, match="had no ema"):
        module.load_params(tmp_path / "step-00000006.safetensors", averaged=True)


def test_loss_scaling_keeps_gradients_that_float16_cannot_hold():
    def gradient(precision):
        module = ready(mlp(grad_scale=2e-8), (8, 6), precision=precision)
        module.forward_backward(BATCHES[0])
        return module._exec_group.grad_arrays[0][0].asnumpy()

    assert not np.float16(2e-8)
    expected = gradient("float32")
    np.testing.assert_allclose(gradient("float16"), expected, atol=0.05 * abs(expected).max())


def test_overflowing_steps_are_skipped_until_the_scale_fits():
    module = ready(mlp(grad_scale=1e3), (8, 6), 2, precision="float16", optimizer=None)
    module.init_optimizer(optimizer_params={**SGD, "learning_rate": 1e-4})
    before = weights(module)
    assert_same_weights(train(module, BATCHES[:1]), before, tolerance=0)
    history = module.fit(BATCHES, num_epoch=10, eval_metric="ce")
    assert history[-1]["train-cross-entropy"] < 0.8 * history[0]["train-cross-entropy"]


def test_the_scale_moves_as_pytorchs_does(monkeypatch):
    monkeypatch.setattr(transforms, "_GROWTH_INTERVAL", 3)
    ours, scale, tracker = (
        transforms.DynamicLossScale(64.0),
        torch.tensor(64.0),
        torch.tensor(0).int(),
    )
    for overflows in np.random.default_rng(0).random(60) < 0.25:
        skipped, _ = ours.observe(torch.tensor([1.0, np.inf if overflows else 2.0]))
        torch._amp_update_scale_(scale, tracker, torch.tensor(float(overflows)), 2.0, 0.5, 3)
        assert (ours.scale, skipped) == (scale, bool(overflows))


def test_validation_goes_through_an_override_of_averaged():
    calls = []

    class Counts(mx.mod.Module):
        def averaged(self):
            calls.append(self)
            return super().averaged()

    Counts(mlp()).fit(BATCHES, BATCHES, num_epoch=2, ema=0.9)
    assert len(calls) == 2


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "lamb"])
def test_devices_that_each_step_a_part_reach_one_devices_weights_and_state(
    engine, optimizer, monkeypatch, tmp_path
):
    def fit(devices):
        module = untuned(8, devices, engine=engine)
        schedule = mx.lr_scheduler.FactorScheduler(2, 0.5)
        settings = {"learning_rate": 0.05, "wd": 0.01, "lr_scheduler": schedule}
        settings |= {"momentum": 0.9} if optimizer == "sgd" else {}
        module.fit(BATCHES, num_epoch=1, optimizer=optimizer, optimizer_params=settings)
        module.save_optimizer_states(tmp_path / "saved.states")
        train(module, BATCHES[:2]).load_optimizer_states(tmp_path / "saved.states")
        train(module, BATCHES[:2])
        module.fit(BATCHES, num_epoch=1, clip_norm=0.1)  # This needs the whole gradient.
        return module

    split, step = [], split_update.SplitUpdate.step
    monkeypatch.setattr(split_update, "has_cores_for", lambda count: True)
    monkeypatch.setattr(split_update, "_WORTH_SPLITTING", 0)
    monkeypatch.setattr(split_update.SplitUpdate, "step", lambda *given: split.append(step(*given)))
    assert_same_weights(fit(3), fit(1))
    assert len(split) == (0 if optimizer == "lamb" else 10)


def test_accumulated_batches_are_summed_over_the_devices_once_an_update(monkeypatch):
    sums, reduce = [], Communicator.reduce
    monkeypatch.setattr(Communicator, "reduce", lambda *given: sums.append(reduce(*given)))
    untuned(8).fit(BATCHES, num_epoch=1, accumulate=3)
    assert len(sums) == 2
