"""`fit`'s own keywords: callbacks, the history, `max_steps`, validation within an epoch."""

import itertools

import numpy as np
import pytest

import modtrain as mx
from tests.models import (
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
from tests.runs import BATCHES, long_run, untuned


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


@pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning")
def test_a_schedule_that_starts_over_at_a_later_epoch_is_named_and_its_cure_works():
    def rates(begin_epoch, **more):
        settings = {"learning_rate": 0.5, "lr_scheduler": mx.lr_scheduler.FactorScheduler(6, 0.5)}
        history = untuned(8).fit(
            BATCHES, optimizer_params=settings | more, begin_epoch=begin_epoch, num_epoch=3
        )
        return [record["learning_rate"] for record in history]

    with pytest.warns(mx.errors.ModtrainWarning, match="begins at epoch 2.*begin_num_update"):
        assert rates(2) == [0.5]
    assert rates(2, begin_num_update=12) == rates(0)[2:] == [0.125]
