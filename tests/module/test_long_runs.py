"""`fit`'s own keywords: steps, validation, accumulation, clipping, averaging, loss scaling."""

import itertools

import numpy as np
import pytest
import torch

import modtrain as mx
from modtrain.errors import CallOrderError, ParameterError
from modtrain.optimizer import transforms
from tests.models import (
    SGD,
    assert_same_weights,
    batch,
    convnet,
    cpus,
    mlp,
    mlp_by_hand,
    ready,
    samples,
    train,
    weights,
)
from tests.runs import long_run

BATCHES = [batch(*samples(8, seed=seed)) for seed in range(6)]


def untuned(rows, devices=2, **options):
    return ready(mlp(), (rows, 6), devices, optimizer=None, **options)


class Hooks(mx.callback.Callback):
    report_every = 4

    def __init__(self):
        self.calls = []

    def on_start(self, run):
        self.calls.append("start")

    def on_step(self, run):
        self.calls.append((run.epoch, run.nbatch, run.step, run.samples))

    def on_report(self, run, record):
        self.calls.append(f"report {record['step']}")

    def on_record(self, run, record):
        self.calls.append(f"record {record['step']}")

    def on_end(self, run):
        self.calls.append("end")


def test_hooks_come_in_order_and_count_no_padding():
    source, seen = mx.io.NDArrayIter(*samples(20), batch_size=8), []
    untuned(8).fit(source, num_epoch=2, callbacks=[hooks := Hooks(), seen.append])
    assert hooks.calls == [
        *("start", (0, 1, 1, 8), (0, 2, 2, 16), (0, 3, 3, 20), "record 3"),
        *((1, 1, 4, 28), "report 4", (1, 2, 5, 36), (1, 3, 6, 40), "record 6", "end"),
    ]
    assert [(param.epoch, param.nbatch) for param in seen] == list(np.ndindex(2, 3))


def test_on_end_follows_an_error_too():
    with pytest.raises(mx.ShapeError):
        untuned(8).fit(
            [BATCHES[0], batch(*samples(8, (7,)))], num_epoch=1, callbacks=[h := Hooks()]
        )
    assert h.calls[-1] == "end"


def test_the_history_has_each_epochs_metrics_and_rate():
    data, labels = samples(30, seed=9)
    module, held_out = ready(mlp(), (8, 6)), mx.io.NDArrayIter(data, labels, 8)
    history = module.fit(BATCHES, held_out, metric := mx.metric.Accuracy(), num_epoch=2)
    assert [record["step"] for record in history] == [6, 12]
    assert history[1].keys() == {"epoch", "step", "learning_rate", "train-accuracy", "val-accuracy"}
    expected = (mlp_by_hand(weights(module), data).argmax(1) == labels).mean()
    assert (history[1]["val-accuracy"], history[1]["learning_rate"]) == (expected, 0.1)
    assert metric.get()[1] == expected  # As in MXNet, one instance serves both passes.


@pytest.mark.parametrize("steps", [0, 4, 6, 15])
def test_max_steps_is_that_many_updates(engine, steps):
    expected = train(ready(mlp(), (8, 6), 2), itertools.islice(itertools.cycle(BATCHES), steps))
    for source in (BATCHES, itertools.cycle(BATCHES)):
        module = ready(mlp(), (8, 6), 2, engine=engine)
        history = module.fit(source, max_steps=steps)
        assert_same_weights(module, expected)
        assert [record["step"] for record in history[-1:]] == [steps] * bool(steps)


def test_max_steps_reads_no_batch_too_many_and_ends_the_epoch_for_callbacks():
    source, ended = iter(BATCHES), []
    untuned(8).fit(source, max_steps=4, epoch_end_callback=lambda epoch, *_: ended.append(epoch))
    assert (next(source), ended) == (BATCHES[4], [0])


def test_validation_comes_every_n_steps_and_at_the_end_over_at_most_m_batches():
    counts = []
    history = untuned(8).fit(
        BATCHES,
        itertools.cycle(BATCHES),
        num_epoch=2,
        eval_every=5,
        eval_batches=3,
        eval_end_callback=lambda param: counts.append(param.eval_metric.num_inst),
    )
    assert [record["step"] for record in history if "val-accuracy" in record] == [5, 10, 12]
    assert counts == [24] * 3


def test_validation_within_an_epoch_may_not_move_the_training_iterator():
    source = mx.io.NDArrayIter(*samples(40), 8)
    with pytest.raises(ValueError, match="needs an iterator of its own"):
        mx.mod.Module(mlp()).fit(source, source, num_epoch=1, eval_every=2)


def test_validating_within_an_epoch_leaves_training_and_its_metric_alone():
    held_out = mx.io.NDArrayIter(*samples(20, (3, 8, 8)), 8)
    expected, plain = long_run()
    found, history = long_run(eval_data=held_out, eval_every=4, eval_metric=mx.metric.Accuracy())
    assert_same_weights(found, expected, tolerance=0)
    assert history[1] == plain[0]


def test_validation_within_an_epoch_measures_what_get_params_gives():
    held_out = mx.io.NDArrayIter(*samples(20, (3, 8, 8)), 8)
    module, history = long_run(eval_data=held_out, eval_every=4, max_steps=4, eval_metric="ce")
    alone = ready(convnet(batch_norm=True), (8, 3, 8, 8))
    alone.set_params(*module.get_params())
    assert history[0]["val-cross-entropy"] == pytest.approx(alone.score(held_out, "ce")[0][1])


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


def test_a_later_fit_changes_the_options_that_it_names():
    module = untuned(8)
    module.fit(BATCHES, num_epoch=1, accumulate=2)
    assert module.fit(BATCHES, num_epoch=1, clip_norm=1)[-1]["step"] == 3
    assert module.fit(BATCHES, num_epoch=1, accumulate=3)[-1]["step"] == 2
    assert module._optimizer.rescale_grad == 1 / 24


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"num_epoch": None}, ValueError, "num_epoch.*or max_steps"),
        ({"max_steps": 1.5}, TypeError, "max_steps must be an integer"),
        ({"accumulate": 0}, ValueError, "accumulate must be at least 1"),
        ({"clip_norm": 0}, ValueError, "clip_norm must be above 0"),
        ({"ema": 1}, ValueError, "ema is a decay"),
        ({"eval_every": 5}, ValueError, "need eval_data"),
        ({"callbacks": [mx.callback.GradientGuard]}, TypeError, r"write GradientGuard\(\)"),
        ({"callbacks": ["bar"]}, TypeError, "Callbacks and functions"),
    ],
)
def test_bad_settings_are_named(settings, error, message):
    with pytest.raises(error, match=message):
        mx.mod.Module(mlp(), context=cpus(2)).fit(BATCHES, **{"num_epoch": 1, **settings})
