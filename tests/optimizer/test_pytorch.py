"""`torch.optim`'s optimizers and schedulers in `fit`, against hand-written loops."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers

import modtrain as mx
from tests.networks import (
    assert_same_model,
    classify,
    each_step,
    fit_on,
    mlp,
    own_loop,
    sgd,
    vectors,
)
from tests.runs import Killed, dies_at

pytestmark = pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning")

BATCHES = vectors()


def source():
    return mx.io.NDArrayIter(*map(torch.cat, zip(*BATCHES, strict=True)), 7)


def warm_then_cosine(optimizer):
    both = [
        schedulers.LinearLR(optimizer, total_iters=3),
        schedulers.CosineAnnealingLR(optimizer, 9),
    ]
    return schedulers.SequentialLR(optimizer, both, [3])


SCHEDULERS = [
    lambda optimizer: schedulers.OneCycleLR(optimizer, 0.3, total_steps=13),
    lambda optimizer: schedulers.MultiStepLR(optimizer, [2, 9], 0.5),
    lambda optimizer: schedulers.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    warm_then_cosine,
]


@pytest.mark.parametrize("interval", ["step", "epoch"])
@pytest.mark.parametrize("make", SCHEDULERS)
def test_a_scheduler_is_stepped_and_resumes_bit_for_bit(make, interval, tmp_path):
    def run(*callbacks):
        optimizer = sgd((model := copy.deepcopy(first)).parameters())
        settings = {"lr_scheduler": make(optimizer), "lr_scheduler_interval": interval}
        fit_on(
            2,
            model,
            source(),
            optimizer=optimizer,
            optimizer_params=settings,
            num_epoch=3,
            callbacks=callbacks,
        )
        return model

    expected = copy.deepcopy(first := mlp())
    schedule, period = make(optimizer := sgd(expected.parameters())), 1 if interval == "step" else 4
    own_loop(expected, BATCHES * 3, classify, [optimizer], lambda n: n % period or schedule.step())
    assert_same_model(unbroken := run(), expected)
    with pytest.raises(Killed):
        run(mx.callback.Checkpoint(tmp_path, every=1), dies_at(7))
    assert_same_model(run(mx.callback.Checkpoint(tmp_path)), unbroken, 0)


def test_a_function_may_make_the_scheduler_and_a_later_fit_may_pass_it_again():
    expected = copy.deepcopy(model := mlp())
    schedule = warm_then_cosine(optimizer := sgd(expected.parameters()))
    own_loop(expected, BATCHES * 2, classify, [optimizer], lambda _: schedule.step())
    settings = {
        "optimizer": sgd(model.parameters()),
        "optimizer_params": {"lr_scheduler": warm_then_cosine},
    }
    fit_on(1, model, BATCHES, **settings).fit(BATCHES, num_epoch=1, **settings)
    assert_same_model(model, expected)


def test_a_longer_schedule_finds_its_own_place_in_a_resumed_run(tmp_path):
    def run(epochs):
        settings = {"lr_scheduler": lambda own: schedulers.CosineAnnealingLR(own, 4 * epochs + 4)}
        saving = [mx.callback.Checkpoint(tmp_path)]
        return fit_on(
            1, mlp(), source(), optimizer_params=settings, num_epoch=epochs, callbacks=saving
        )

    run(1)
    assert run(3).history[1]["learning_rate"] == pytest.approx(0.05)


def test_a_plateau_watches_the_validation_loss():
    def plateau(optimizer):
        return schedulers.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)

    settings = {"optimizer_params": {"lr_scheduler": plateau}, "eval_data": BATCHES, "num_epoch": 4}
    history = fit_on(1, mlp(), BATCHES, **settings).history
    assert [record["learning_rate"] for record in history] == [0.1, 0.1, 0.05, 0.025]
    with pytest.raises(
        ValueError, match="watches 'loss', but the run measures.*lr_scheduler_monitor"
    ):
        fit_on(1, mlp(), BATCHES, eval_metric="acc", callbacks=[dies_at(1)], **settings)


def test_several_optimizers_step_their_own_parameters_and_resume(tmp_path):
    def tagger():
        torch.manual_seed(0)
        model = nn.Sequential(nn.EmbeddingBag(20, 6, sparse=True), *mlp())
        rest = torch.optim.Adagrad(model[1:].parameters(), lr=0.1)
        optimizers = [torch.optim.SparseAdam(model[0].parameters(), lr=0.1), rest]
        return model, optimizers, schedulers.ExponentialLR(rest, 0.8)

    def run(*callbacks):
        model, optimizers, schedule = tagger()
        source = mx.io.NDArrayIter(tokens, labels, 4)
        settings = {"optimizer": optimizers, "optimizer_params": {"lr_scheduler": schedule}}
        fit_on(
            2,
            model,
            source,
            callbacks=[mx.callback.Checkpoint(tmp_path, every=1), *callbacks],
            **settings,
        )
        return model

    tokens, labels = torch.randint(20, (24, 2)), torch.randint(4, (24,))
    expected, optimizers, schedule = tagger()
    own_loop(
        expected,
        zip(tokens.split(4), labels.split(4), strict=True),
        classify,
        optimizers,
        lambda _: schedule.step(),
    )
    with pytest.raises(Killed):
        run(dies_at(4))
    assert_same_model(run(), expected)


def test_a_group_that_was_added_on_the_way_and_any_setting_of_a_group_resume(tmp_path):
    def run(*callbacks):
        model = copy.deepcopy(first)
        optimizer = torch.optim.Adam(model[2].parameters(), lr=0.01)

        def change(step):
            if step == 2:
                optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.03})
                optimizer.param_groups[0].update(betas=(0.5, 0.9), weight_decay=0.1)

        fit_on(
            1,
            model,
            source(),
            optimizer=optimizer,
            num_epoch=2,
            callbacks=[each_step(change), *callbacks],
        )
        return model

    first = mlp()
    with pytest.raises(Killed):
        run(mx.callback.Checkpoint(tmp_path, every=1), dies_at(6))
    assert_same_model(resumed := run(mx.callback.Checkpoint(tmp_path)), run(), 0)
    assert not torch.equal(resumed[0].weight, first[0].weight)


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (lambda p: {"optimizer": [sgd(p), sgd(p[:1])]}, ValueError, "'0.weight' is in several"),
        (lambda p: {"optimizer": sgd(mlp().parameters())}, ValueError, "not the model's"),
        (
            lambda p: {"optimizer_params": {"lr_scheduler": warm_then_cosine(sgd(p))}},
            ValueError,
            "belongs to another optimizer",
        ),
        (
            lambda p: {
                "optimizer": "sgd",
                "optimizer_params": {"lr_scheduler": warm_then_cosine(sgd(p))},
            },
            TypeError,
            "needs its own optimizer",
        ),
        (
            lambda p: {
                "optimizer_params": {
                    "lr_scheduler": warm_then_cosine,
                    "lr_scheduler_interval": "batch",
                }
            },
            ValueError,
            "'step' or 'epoch'",
        ),
    ],
)
def test_what_does_not_belong_together_is_named(given, error, message):
    with pytest.raises(error, match=message):
        fit_on(1, model := mlp(), BATCHES, **given(list(model.parameters())))


def test_a_plateau_is_judged_by_validations_alone_wherever_they_fall():
    seen = []

    class Watching(schedulers.ReduceLROnPlateau):
        def step(self, value):
            seen.append(value)

    optimizer = sgd((model := mlp()).parameters())
    settings = {"optimizer": optimizer, "optimizer_params": {"lr_scheduler": Watching(optimizer)}}
    module = fit_on(
        1, model, BATCHES, eval_data=vectors(seed=1), eval_every=6, num_epoch=3, **settings
    )
    assert seen == [record["val-loss"] for record in module.history if "val-loss" in record]
    assert len(seen) == 2


@pytest.mark.model_zoo
@pytest.mark.parametrize("by_epoch", [True, False])
def test_timms_lookahead_and_scheduler_train_and_resume_as_in_its_loop(by_epoch, tmp_path):
    from timm.optim import create_optimizer_v2
    from timm.scheduler import CosineLRScheduler

    def made(model):
        optimizer = create_optimizer_v2(model, "lookahead_sgd", lr=0.1)
        return optimizer, CosineLRScheduler(optimizer, 12, warmup_t=2, t_in_epochs=by_epoch)

    def fit(model, *callbacks):
        optimizer, scheduler = made(model)
        callbacks = [mx.callback.Checkpoint(tmp_path, every=1), *callbacks]
        settings = {"optimizer": optimizer, "optimizer_params": {"lr_scheduler": scheduler}}
        fit_on(1, model, source(), num_epoch=3, callbacks=callbacks, **settings)

    def after_step(step):
        scheduler.step_update(step)
        if step % 4 == 0:
            scheduler.step(step // 4)

    optimizer, scheduler = made(expected := copy.deepcopy(first := mlp()))
    own_loop(expected, BATCHES * 3, classify, [optimizer], after_step)
    with pytest.raises(Killed):
        fit(first, dies_at(8))
    fit(model := mlp())
    assert_same_model(model, expected)
