"""A whole step as one executable gives what forward, backward and update do apart."""

import pickle
import signal

import numpy as np
import optax
import pytest

import modtrain as mx
from modtrain.engine.jax.fused_step import FusedStep
from modtrain.metric.glance import glance
from tests.engine.jax.networks import BATCHES, assert_same, images, linen_model, nnx_model, values
from tests.runs import Killed, dies_at

pytestmark = [
    pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning"),
    pytest.mark.usefixtures("quick_jax"),
]


class Apart(mx.mod.Module):
    def update(self):
        super().update()


class Edits(mx.callback.Callback):
    """It reads and changes what a fused step keeps to itself."""

    def __init__(self):
        self.seen, self.were_fused = [], []

    def on_step(self, run):
        module, (rule,) = run.module, run.optimizers
        fused = module._engine._fused
        self.were_fused.append(fused is not None and fused.variables is not None)
        if run.step == 3:
            self.seen += values(module).values()
            rule.momentum, rule.rescale_grad = 0.5, 0.7
        if run.step == 5:
            module.set_params({"fc.bias": np.ones(4)}, {}, allow_missing=True)
            rule.set_lr_mult({"fc.bias": 0.5})
        if run.step == 7:
            self.seen += [arrays[0].asnumpy() for arrays in module._exec_group.grad_arrays]


@pytest.mark.parametrize(
    ("make", "optimizer", "settings"),
    [
        (linen_model, "sgd", {"wd": 0.1, "clip_gradient": 0.2}),
        (nnx_model, "adamw", {"wd": 0.1, "epsilon": 1e-3}),
        (linen_model, optax.inject_hyperparams(optax.sgd)(0.1, 0.9), {}),
    ],
    ids=["sgd", "adamw", "optax"],
)
def test_whatever_a_script_reads_or_changes_between_steps(make, optimizer, settings):
    def run(kind):
        mx.random.seed(0)
        module = kind(make(batch_norm=True, dropout=0.3), loss="cross_entropy")
        schedule = {"lr_scheduler": mx.lr_scheduler.FactorScheduler(2, 0.8, base_lr=0.05)}
        options = {"optimizer": optimizer, "optimizer_params": settings | schedule}
        options["eval_metric"] = ["acc", "ce", "loss"]
        history = module.fit(BATCHES[:9], num_epoch=1, callbacks=[edits := Edits()], **options)
        return module, history, edits

    (found, history, edits), (expected, theirs, watched) = run(mx.mod.Module), run(Apart)
    assert edits.were_fused == [True] * 7 + [False] * 2 and not any(watched.were_fused)
    assert_same(found, expected)
    assert history[0] == pytest.approx(theirs[0])
    for ours, wanted in zip(edits.seen, watched.seen, strict=True):
        np.testing.assert_allclose(ours, wanted, atol=1e-5)


def test_a_metric_counts_every_batch_once_whenever_it_is_read_reset_or_changed():
    def run(kind):
        metric, seen = mx.metric.TopKAccuracy(2), []

        def look(at):
            waits.append(len(metric._deferred))
            if at.nbatch == 3:
                seen.extend([*glance(metric), pickle.loads(pickle.dumps(metric)).get()])
            if at.nbatch == 5:
                metric.top_k = 3
            if at.nbatch == 7:
                seen.append(metric.get())
                metric.reset_local()

        module = kind(linen_model(), loss="cross_entropy")
        source = [*BATCHES * 3, *(images(seed, rows=5) for seed in range(3))]
        module.fit(source, eval_metric=metric, num_epoch=1, batch_end_callback=look)
        return [*seen, metric.get(), metric.get_global(), metric.global_num_inst]

    waits = []
    assert run(mx.mod.Module) == run(Apart) and max(waits) == 32


@pytest.mark.parametrize("is_watched", [False, True])
def test_a_run_resumes_bit_for_bit(tmp_path, is_watched):
    def run(*callbacks):
        mx.random.seed(0)
        module = mx.mod.Module(linen_model(batch_norm=True), loss="cross_entropy")
        watch = [lambda _: module._exec_group.grad_arrays] * is_watched
        source = mx.io.NDArrayIter(*map(np.concatenate, zip(*BATCHES[:6], strict=True)), 8)
        options = {"optimizer": "adam", "batch_end_callback": watch, "callbacks": callbacks}
        module.fit(source, num_epoch=1, **options)
        return module

    with pytest.raises(Killed):
        run(mx.callback.Checkpoint(tmp_path, every=1), dies_at(4))
    assert_same(run(mx.callback.Checkpoint(tmp_path)), run(), 0)


@pytest.mark.parametrize("optimizer", ["adam", optax.adam(0.01)], ids=["adam", "optax"])
def test_ctrl_c_just_after_the_weights_are_donated_loses_no_step(optimizer, monkeypatch):
    def interrupting(self, *arguments):
        step, calls = jitted(self, *arguments), iter(range(1, 99))

        def call(*arguments):
            results = step(*arguments)
            if next(calls) == 4:
                signal.raise_signal(signal.SIGINT)
            return results

        return call

    def module():
        mx.random.seed(0)
        return mx.mod.Module(linen_model(), loss="cross_entropy")

    (expected := module()).fit(BATCHES[:6], num_epoch=1, optimizer=optimizer)
    jitted, found = FusedStep._jitted, module()
    monkeypatch.setattr(FusedStep, "_jitted", interrupting)
    with pytest.raises(KeyboardInterrupt):
        found.fit(BATCHES[:6], num_epoch=1, optimizer=optimizer)
    found.fit(BATCHES[4:6], num_epoch=1, optimizer=optimizer)
    assert_same(found, expected)
