"""The split between devices and accumulated batches does not change a PyTorch model's loss."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import modtrain as mx
from modtrain.errors import ModtrainWarning
from tests.models import as_list
from tests.networks import assert_same_model, fit_on, mlp, own_loop, vectors
from tests.runs import Killed, dies_at

pytestmark = pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning")

CLASS_WEIGHTS = torch.tensor([0.1, 0.02, 0.3, 0.05])
BATCHES = vectors(5, rows=9)
# The first shard, and the first of the accumulated batches, have no label at all.
SPARSE = [
    (x, y.where((torch.arange(9) > 3) & (y > 0) | (torch.arange(9) == 8), -100)) for x, y in BATCHES
]
WITHOUT_FIRST = torch.tensor([0.0, 0.2, 0.3, 0.5])
FIRST_IN_A_ROW = [(x, y.clamp(min=1) * (torch.arange(9) > 2)) for x, y in BATCHES]
VALUES = [(x, x[:, :4].sigmoid()) for x, _ in BATCHES]


def trained_by_hand(model, batches, loss):
    expected = copy.deepcopy(model)
    return expected, own_loop(expected, batches, lambda own, b: loss(own(b[0]), b[1]))


def in_pieces(batches, sizes=(3, 4, 2)):
    return [piece for x, y in batches for piece in zip(x.split(sizes), y.split(sizes), strict=True)]


def masked(out, y):
    return ((out - y).square() * (y > 0.5)).sum() / (y > 0.5).sum().clamp(min=1)


@pytest.mark.parametrize(("devices", "accumulate"), [(3, 1), (1, 3), (2, 3)])
@pytest.mark.parametrize(
    ("loss", "batches", "weight"),
    [
        (nn.CrossEntropyLoss(CLASS_WEIGHTS), BATCHES, None),
        (nn.CrossEntropyLoss(CLASS_WEIGHTS, label_smoothing=0.1), SPARSE, None),
        (nn.CrossEntropyLoss(WITHOUT_FIRST), FIRST_IN_A_ROW, None),
        (nn.CrossEntropyLoss(WITHOUT_FIRST, label_smoothing=0.1), FIRST_IN_A_ROW, None),
        (nn.CrossEntropyLoss(reduction="sum"), SPARSE, None),
        (F.cross_entropy, SPARSE, None),
        (nn.NLLLoss(ignore_index=2), BATCHES, None),
        (nn.MultiMarginLoss(), BATCHES, None),
        (nn.BCEWithLogitsLoss(pos_weight=CLASS_WEIGHTS), VALUES, None),
        (nn.L1Loss(reduction="sum"), VALUES, None),
        (lambda out, y: 2 * F.cross_entropy(out * 2, y), SPARSE, None),
        (masked, VALUES, lambda y: (y > 0.5).sum()),
        (lambda out, y: (out - y).square().sum() / 9, VALUES, "sum"),
        (lambda out, y: (out - y).square().mean(), VALUES, "rows"),
    ],
)
def test_a_loss_with_a_known_weight_is_exact(devices, accumulate, loss, batches, weight):
    expected, _ = trained_by_hand(model := mlp(), batches, loss)
    source = in_pieces(batches) if accumulate > 1 else batches
    fit_on(devices, model, source, loss, {"loss_weight": weight}, accumulate=accumulate)
    assert_same_model(model, expected)


def contrastive(out, y):
    left, right = F.normalize(out[:, :2]), F.normalize(out[:, 2:])
    return F.cross_entropy(left @ right.T * 3, torch.arange(len(out), device=out.device))


@pytest.mark.parametrize("split", [None, (0, 8, 1)])
@pytest.mark.parametrize("loss", [contrastive, masked, lambda out, y: (out - y).norm()])
def test_any_other_loss_gets_the_outputs_of_all_devices(loss, split):
    expected, losses = trained_by_hand(model := mlp(), VALUES, loss)
    source = [as_list(x.numpy(), y.numpy(), split) for x, y in VALUES] if split else VALUES
    module = fit_on(3, model, source, loss)
    assert_same_model(model, expected)
    assert module.history[0]["train-loss"] == pytest.approx(np.mean(losses), rel=1e-5)


@pytest.mark.parametrize("devices", [1, 3])
def test_in_float16_its_gradients_are_scaled_on_their_way_back(devices):
    def faint(out, y):
        return masked(out, y) * 1e-7  # Unscaled, they would be zeros.

    def optimizer(parameters):
        return torch.optim.SGD(parameters, lr=1e6)

    expected = copy.deepcopy(model := mlp())
    own_loop(
        expected, VALUES, lambda m, b: faint(m(b[0]), b[1]), [optimizer(expected.parameters())]
    )
    settings = {"optimizer": "sgd", "optimizer_params": {"learning_rate": 1e6}}
    fit_on(devices, model, VALUES, faint, {"precision": "float16"}, **settings)
    assert_same_model(model, expected, 2e-3)


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(), nn.CrossEntropyLoss(reduction="sum")])
def test_the_reported_loss_is_one_devices_even_if_a_shard_has_no_label(loss):
    _, losses = trained_by_hand(model := mlp(), SPARSE, loss)
    weights = [(y >= 0).sum() if loss.reduction == "mean" else 1 for _, y in SPARSE]
    (record,) = fit_on(3, model, SPARSE, loss, eval_metric=["loss", "acc"]).history
    assert record["train-loss"] == pytest.approx(np.average(losses, weights=weights), rel=1e-5)


class Paired(nn.Module):
    """It returns rows on axis 1, a temperature, and an output that no loss reads."""

    def __init__(self):
        super().__init__()
        self.net, self.unread = mlp(), nn.Linear(6, 1)
        self.temperature = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        out = self.net(x)
        return {"steps": out.T, "scale": self.temperature.exp(), "unread": self.unread(x)}


def test_outputs_without_rows_or_with_them_elsewhere_are_gathered_too():
    def loss(out, y):
        return contrastive(out["steps"].T, y) * out["scale"]

    expected, _ = trained_by_hand(model := Paired(), BATCHES, loss)
    fit_on(2, model, BATCHES, loss)
    assert_same_model(model, expected)


def test_a_loss_that_reads_what_a_hook_kept_is_computed_on_each_device():
    def with_loss(model):
        kept = {}
        model[1].register_forward_hook(lambda _, __, hidden: kept.update(hidden=hidden))
        return lambda out, y: F.cross_entropy(out, y) + kept["hidden"].square().mean()

    expected = copy.deepcopy(model := mlp())
    by_hand = with_loss(expected)
    own_loop(expected, BATCHES, lambda own, batch: by_hand(own(batch[0]), batch[1]))
    module = fit_on(2, model, BATCHES, with_loss(model))
    assert_same_model(model, expected)
    assert module._exec_group.split.rows == [5, 4]


class OwnLoss(nn.Module):
    def __init__(self, loss, net=None):
        super().__init__()
        self.net, self.loss = net or mlp(), loss

    def forward(self, x, y):
        return self.loss(self.net(x), y)


@pytest.mark.parametrize(("devices", "accumulate"), [(3, 1), (2, 3)])
@pytest.mark.parametrize(
    ("loss", "batches", "weight"),
    [(F.cross_entropy, SPARSE, None), (masked, VALUES, lambda x, y: (y > 0.5).sum())],
)
def test_a_models_own_loss_with_a_known_weight_is_exact(devices, accumulate, loss, batches, weight):
    expected, _ = trained_by_hand((model := OwnLoss(loss)).net, batches, loss)
    source = in_pieces(batches) if accumulate > 1 else batches
    module = fit_on(devices, model, source, "model", {"loss_weight": weight}, accumulate=accumulate)
    assert_same_model(model.net, expected)
    assert all(module._exec_group.split.rows)


@pytest.mark.parametrize("loss", [contrastive, masked, lambda out, y: (out - y).square().sum() / 9])
def test_any_other_runs_whole_on_one_device_and_says_so_once(loss, tmp_path):
    def run(*callbacks):
        source = mx.io.NDArrayIter(*map(torch.cat, zip(*VALUES, strict=True)), 9)
        saving = mx.callback.Checkpoint(tmp_path, every=1)
        fit_on(2, model := copy.deepcopy(first), source, "model", callbacks=[saving, *callbacks])
        return model

    expected, _ = trained_by_hand((first := OwnLoss(loss)).net, VALUES, loss)
    with (
        pytest.warns(ModtrainWarning, match="runs whole on .*loss_weight=") as said,
        pytest.raises(Killed),
    ):
        run(dies_at(3))
    assert len(said) == 1
    assert_same_model(run().net, expected)


def test_a_sum_shows_even_through_a_models_own_noise():
    def noisy(reduce):
        return OwnLoss(lambda out, y: reduce((out + 0.1 * torch.randn_like(out) - y).square()))

    assert all(fit_on(2, noisy(torch.mean), VALUES, "model")._exec_group.split.rows)
    with pytest.warns(ModtrainWarning, match="runs whole"):
        fit_on(2, noisy(torch.sum), VALUES[:1], "model")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "mse", "loss_weight": "rows"}, "knows its weight"),
        ({"loss": "model", "loss_weight": "tokens"}, "a function or one of"),
        ({"loss_weight": "sum"}, "loss_weight a loss"),
    ],
)
def test_a_bad_loss_weight_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        mx.mod.Module(mlp(), **options)


@pytest.mark.parametrize("marker", [-100, 0, 255])
def test_a_loss_that_added_up_is_tried_again_when_labels_are_first_left_out(marker):
    def loss(out, y):
        return F.cross_entropy(out, y, ignore_index=marker, reduction="sum") / (y != marker).sum()

    batches = [(x, y.clamp(min=1)) for x, y in BATCHES]
    batches[3][1][6:8] = marker
    expected, _ = trained_by_hand(model := mlp(), batches, loss)
    fit_on(2, OwnLoss(loss), batches[:3], "model")
    with pytest.warns(ModtrainWarning, match="runs whole"):
        fit_on(2, OwnLoss(loss, model), batches, "model")
    assert_same_model(model, expected)


class Noisy(nn.Linear):
    """It draws numbers, to no effect."""

    def forward(self, x):
        drawn = torch.randn_like(x) + torch.randint(5, x.shape, device=x.device)
        return super().forward(x + 0 * drawn)


def test_a_model_that_draws_numbers_is_tried_like_any_other():
    expected, _ = trained_by_hand(model := Noisy(6, 4), VALUES, contrastive)
    fit_on(2, OwnLoss(lambda out, y: (out - y).abs().mean(), Noisy(6, 4)), VALUES, "model")
    with pytest.warns(ModtrainWarning, match="runs whole"):
        fit_on(2, OwnLoss(contrastive, model), VALUES, "model")
    assert_same_model(model, expected)


@pytest.mark.parametrize("join", [torch.cat, lambda views: torch.stack(views, 1).flatten(0, 1)])
def test_an_output_with_several_rows_a_sample_is_gathered_in_its_own_order(join):
    class TwoViews(nn.Linear):
        def forward(self, x):
            return super().forward(join([x, x.flip(1)]))

    def loss(out, y):
        return contrastive(torch.cat([half[:, :2] for half in out.chunk(2)], 1), y)

    expected, _ = trained_by_hand(model := TwoViews(6, 4), VALUES, loss)
    fit_on(2, model, VALUES, loss)
    assert_same_model(model, expected)
