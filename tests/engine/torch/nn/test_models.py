"""A `torch.nn.Module` in `Module`, against hand-written loops."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import modtrain as mx
from modtrain.errors import LabelError, ShapeError
from tests.models import (
    SGD,
    as_list,
    assert_same_weights,
    batch,
    cpus,
    mlp,
    ready,
    samples,
    train,
    weights,
)
from tests.modes import modes
from tests.networks import Convnet, assert_same_model, by_hand, sgd
from tests.runs import Killed, dies_at, shuffled

pytestmark = pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning")


def images(seed, rows=8):
    data, labels = samples(rows, (3, 8, 8), seed)
    return data, labels.astype(np.int64)


BATCHES = [images(seed) for seed in range(20)]


def fit(model, batches=BATCHES, devices=2, loss="cross_entropy", module=None, **settings):
    trained = mx.mod.Module(model, loss=loss, context=cpus(devices), **(module or {}))
    if "optimizer" not in settings:
        settings.setdefault("optimizer_params", SGD)
    trained.history = trained.fit(batches, **{"num_epoch": 1, **settings})
    return trained


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01)


@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize("split", [[8], [4, 4], [7, 1], [0, 8]])
@pytest.mark.parametrize("own_optimizer", [None, adamw])
def test_twenty_steps_give_a_hand_written_loops_weights(batch_norm, split, own_optimizer):
    model = Convnet(batch_norm=batch_norm)
    expected = by_hand(model, BATCHES, own_optimizer, split=split if batch_norm else None)
    settings = {"optimizer": own_optimizer} if own_optimizer else {}
    fit(model, [as_list(*each, split) for each in BATCHES], len(split), **settings)
    assert_same_model(model, expected)


def test_a_padded_last_batch_is_a_short_one_and_float_labels_are_classes():
    model, (data, labels) = Convnet(), images(0, rows=19)
    expected = by_hand(model, [(data[i : i + 8], labels[i : i + 8]) for i in (0, 8, 16)])
    for loss in ("cross_entropy", F.cross_entropy, nn.CrossEntropyLoss()):
        for shaped in (labels, labels[:, None]):
            source = mx.io.NDArrayIter({"images": data}, {"label": shaped}, 8)
            fit(trained := copy.deepcopy(model), source, devices=3, loss=loss)
            assert_same_model(trained, expected)


def test_mse_does_not_broadcast():
    model = nn.Linear(6, 1)
    batches = [samples(8, seed=seed) for seed in range(5)]
    expected = by_hand(model, batches, loss=lambda out, y: F.mse_loss(out[:, 0], y))
    for loss in ("mse", F.mse_loss):
        fit(trained := copy.deepcopy(model), batches, 3, loss, eval_metric="mse")
        assert_same_model(trained, expected)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_cross_entropy_is_exact_over_the_valid_pixels_of_the_whole_batch(accumulate):
    rng = np.random.default_rng(0)
    masks = rng.integers(4, size=(6, 8, 8, 8))
    masks[:, :2] = masks[rng.random(masks.shape) < 0.3] = 255  # The first device has no pixel.
    batches = [(images(seed)[0], mask) for seed, mask in enumerate(masks)]
    model, losses = nn.Conv2d(3, 4, 3, padding=1), []

    def loss(out, y):
        losses.append(F.cross_entropy(out, y, ignore_index=255, label_smoothing=0.1))
        return losses[-1]

    expected = by_hand(model, batches, loss=loss)
    pieces = [zip(*(np.split(a, accumulate) for a in each), strict=True) for each in batches]
    options = {"ignore_label": 255, "label_smoothing": 0.1}
    trained = fit(
        model,
        [piece for each in pieces for piece in each],
        4 // accumulate,
        module=options,
        accumulate=accumulate,
        eval_metric=["loss", "miou"],
    )
    assert_same_model(model, expected)
    mean = np.average([each.item() for each in losses], weights=(masks != 255).sum((1, 2, 3)))
    assert trained.history[0]["train-loss"] == pytest.approx(mean, rel=1e-5)


def test_outputs_are_logits_and_metrics_take_the_softmax():
    model, (data, labels) = Convnet(batch_norm=True, dropout=0.5), images(50, rows=11)
    trained = fit(model)
    logits = model.eval()(torch.from_numpy(data)).detach()
    source = mx.io.NDArrayIter(data, labels, 8)
    np.testing.assert_allclose(trained.predict(source).asnumpy(), logits, atol=1e-5)
    loss = F.cross_entropy(logits, torch.from_numpy(labels)).item()
    assert dict(trained.score(source, ["ce", "loss"])) == pytest.approx(
        {"cross-entropy": loss, "loss": loss}, rel=1e-5
    )


def test_accuracy_leaves_out_the_modules_ignored_label():
    model, (data, labels) = Convnet(), images(0, rows=40)
    trained = fit(model, module={"ignore_label": 2})
    hits = model(torch.from_numpy(data)).argmax(1).numpy() == labels
    assert trained.score([(data, labels)], "acc")[0][1] == hits[labels != 2].mean()


class Tied(nn.Module):
    """Tokens in, with a tied, a frozen and a scalar parameter, and buffers of every kind."""

    def __init__(self, pack):
        super().__init__()
        self.embed, self.mix = nn.Embedding(4, 5), nn.GRU(5, 5, batch_first=True)
        self.frozen, self.out = nn.Linear(5, 5).requires_grad_(False), nn.Linear(5, 4, bias=False)
        self.out.weight = self.embed.weight
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.register_buffer("order", torch.tensor([2, 0, 1]), persistent=False)
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("level", torch.tensor(0.0))
        self.pack = pack

    def forward(self, tokens):
        if self.training:
            self.calls += 1
            self.level = self.level * 0.5 + 1
        hidden = self.frozen(self.mix(self.embed(tokens[:, self.order]))[0][:, -1])
        return self.pack(self.out(hidden) * self.scale, hidden)


@pytest.mark.parametrize(
    ("pack", "keys", "names"),
    [
        (lambda a, b: (a, b), (0, 1), ["output0", "output1"]),
        (lambda a, b: {"logits": a, "none": None, "state": b}, ("logits", "state"), None),
    ],
)
def test_tied_and_frozen_parameters_buffers_and_several_outputs(pack, keys, names):
    def loss(out, y):
        return F.cross_entropy(out[keys[0]], y) + out[keys[1]].square().mean()

    rng = np.random.default_rng(0)
    tokens, labels = rng.integers(4, size=(40, 3)), rng.integers(4, size=40)
    model = Tied(pack)
    expected = by_hand(model, zip(np.split(tokens, 5), np.split(labels, 5), strict=True), loss=loss)
    trained = fit(model, mx.io.NDArrayIter(tokens, labels, 8), loss=loss)
    expected.level.fill_(2 - 2**-4)
    assert_same_model(model, expected)
    assert model.out.weight is model.embed.weight
    assert trained.output_names == (names or list(keys))


def test_a_model_that_views_its_maps_flat_or_is_lazy_or_checkpointed():
    class Old(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.fc = nn.Conv2d(3, 2, 3), nn.LazyLinear(4)

        def forward(self, x):
            x = torch.utils.checkpoint.checkpoint(self.conv, x, use_reentrant=False)
            return self.fc(x.view(-1, 72))

    module = mx.mod.Module(model := Old(), loss="cross_entropy", context=cpus(2))
    module.bind([("data", (8, 3, 8, 8))], [("softmax_label", (8,))])
    expected = by_hand(model, BATCHES[:5])
    module.fit(BATCHES[:5], num_epoch=1, optimizer_params=SGD)
    assert_same_model(model, expected)


def test_a_shard_of_one_row_passes_batch_norm():
    model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4))
    fit(model, [as_list(*samples(5), (4, 1))])
    assert all(value.isfinite().all() for value in model.state_dict().values())
    assert model[1].training


def test_a_later_fit_sees_what_was_done_to_the_model():
    model = Convnet()
    model.conv.requires_grad_(False)
    trained = fit(model, BATCHES[:3], optimizer_params={"learning_rate": 0.1})
    model.conv.requires_grad_(True)
    nn.init.zeros_(model.fc.bias)
    expected = by_hand(model, BATCHES[:3], lambda p: torch.optim.SGD(p, lr=0.1))
    trained.fit(BATCHES[:3], num_epoch=1)
    assert_same_model(model, expected)


def test_weight_decay_applies_to_all_that_wd_mult_does_not_spare():
    module = mx.mod.Module(model := Convnet(), loss=lambda out, y: 0 * out.sum())
    before = copy.deepcopy(model)
    module.bind([("data", (8, 3, 8, 8))], [("softmax_label", (8,))])
    module.init_optimizer(optimizer_params={"learning_rate": 1, "wd": 0.5})
    module._optimizer.set_wd_mult({"fc.weight": 0})
    module.fit(BATCHES[:1], num_epoch=1)
    for name, value in before.state_dict().items():
        torch.testing.assert_close(
            model.state_dict()[name], value * (1 if name == "fc.weight" else 0.5)
        )


def test_an_initializer_applies_only_if_it_is_named():
    fit(model := Convnet(batch_norm=True), max_steps=0, initializer=mx.init.Constant(0.5))
    assert (model.conv.weight == 0.5).all() and (model.norm.weight == 1).all()
    assert not model.fc.bias.any()


def test_a_torch_optimizer_may_have_groups_be_made_already_and_follow_a_schedule():
    def grouped(model):
        groups = [{"params": model.conv.parameters(), "lr": 0.1}, {"params": [model.fc.weight]}]
        return torch.optim.SGD(groups, lr=0.05, momentum=0.9, fused=True)

    model = Convnet()
    expected = copy.deepcopy(model)
    optimizer = grouped(expected)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
    for x, y in BATCHES:
        optimizer.zero_grad()
        F.cross_entropy(expected(torch.from_numpy(x)), torch.from_numpy(y)).backward()
        optimizer.step()
        schedule.step()
    ours = {"lr_scheduler": mx.lr_scheduler.FactorScheduler(4, 0.5, base_lr=0.1)}
    fit(model, optimizer=grouped(model), optimizer_params=ours)
    assert_same_model(model, expected)


@pytest.mark.parametrize("optimizer", ["adam", lambda p: torch.optim.Adam(p, fused=True)])
def test_a_run_resumes_bit_for_bit(tmp_path, optimizer):
    def run(seed, *callbacks):
        mx.random.seed(seed)
        plateau = mx.callback.ReduceLROnPlateau(patience=1, min_delta=1)
        model = Convnet(batch_norm=True, dropout=0.3)
        fit(model, shuffled(), num_epoch=4, optimizer=optimizer, callbacks=[*callbacks, plateau])
        return model

    with pytest.raises(Killed):
        run(0, mx.callback.Checkpoint(tmp_path, every=1), dies_at(15))
    assert_same_model(run(9, mx.callback.Checkpoint(tmp_path)), run(0), tolerance=0)


def is_replayed(module):
    return modes(module)[0].name in ("cpu_graph", "cuda_graph")


@pytest.mark.once
def test_a_compiled_model_equals_the_plain_one():
    model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4))
    batches = [(x, y.astype(int)) for x, y in (samples(8, seed=seed) for seed in range(4))]
    expected = by_hand(model, batches, split=[4, 4])
    trained = fit(model, batches, module={"compile": True})
    assert all(mode.compiled for mode in modes(trained))
    assert_same_model(model, expected)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_lower_precision_stays_near_and_keeps_float32_weights(precision):
    model = Convnet()
    expected = by_hand(model, BATCHES[:5])
    fit(model, BATCHES[:5], module={"precision": precision})
    assert_same_model(model, expected, tolerance=0.01)
    assert not torch.equal(model.fc.weight, expected.fc.weight)


def test_without_a_loss_it_takes_out_grads_and_gives_input_grads():
    module = mx.mod.Module(model := nn.Linear(6, 2), label_names=None, context=cpus(2))
    module.bind([("data", (5, 6))], inputs_need_grad=True)
    module.forward(batch(samples(5)[0]))
    with pytest.raises(ValueError, match="pass loss="):
        module.backward()
    module.backward([mx.nd.ones((5, 2))])
    expected = torch.ones(5, 2) @ model.weight.detach()
    np.testing.assert_allclose(module.get_input_grads()[0].asnumpy(), expected, atol=1e-6)


def test_the_summary_lists_layers_as_they_run():
    model = Convnet(batch_norm=True)
    model.conv.requires_grad_(False)
    summary = mx.mod.Module(model).summary([("data", (5, 3, 8, 8))])
    assert [(layer.name, layer.shapes) for layer in summary.layers] == [
        ("data", ((5, 3, 8, 8),)),
        *((name, ((5, 6, 6, 6),)) for name in ("conv", "norm")),
        ("drop", ((5, 54),)),
        ("fc", ((5, 4),)),
    ]
    assert (summary.fixed, summary.trained) == (6 * 27, 12 + 55 * 4)


@pytest.mark.parametrize(
    ("model", "loss", "message"),
    [
        (Convnet, nn.CrossEntropyLoss(reduction="none"), r"must return a scalar.*shape \(2,\)"),
        (Convnet, lambda out, y: 1.0, "must return a scalar.*no array"),
        (Convnet, lambda out: out.mean(), "the loss.*failed.*takes 1 positional argument"),
        (Convnet, "mse", r"got the output \(4, 4\) and the label \(4,\)"),
        (lambda: nn.Linear(5, 4), "mse", r"does not fit its input 'data' of shape \(8, 3, 8, 8\)"),
    ],
)
def test_a_model_or_a_loss_that_does_not_fit_says_so(model, loss, message):
    with pytest.raises(ShapeError, match=message):
        fit(model(), loss=loss)


def test_a_bad_batch_is_named_and_changes_nothing():
    model = Convnet(batch_norm=True)
    expected = by_hand(model, BATCHES[:2], split=[4, 4])
    trained = fit(model, BATCHES[:1])
    with pytest.raises(LabelError, match="label 4, but with 4 classes"):
        trained.forward_backward((BATCHES[0][0], np.full(8, 4)))
    with pytest.raises(LabelError, match="needs the labels"):
        trained.forward_backward(batch(BATCHES[0][0]))
    with pytest.raises(ShapeError, match=r"'data' on .pu\(0\) has shape \(4, 3, 12, 12\)"):
        trained.forward_backward(samples(8, (3, 12, 12)))
    trained.fit(BATCHES[1:2], num_epoch=1)
    assert_same_model(model, expected)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"loss": "hinge"}, ValueError, "loss must be a function or one of"),
        ({"loss": nn.MSELoss}, TypeError, r"write MSELoss\(\)"),
        ({"loss": "mse", "ignore_label": 0}, ValueError, "need loss='cross_entropy'"),
        ({"engine": "mxnet"}, ValueError, "runs on engine='torch'"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        mx.mod.Module(Convnet(), **options)


def test_a_symbol_takes_a_torch_optimizer_too():
    batches = [batch(*samples(8, seed=seed)) for seed in range(5)]
    module = ready(mlp(), (8, 6), 2, optimizer=None)
    module.init_optimizer(optimizer=sgd)
    expected = ready(mlp(), (8, 6))
    expected._optimizer.set_wd_mult({"fc1_bias": 1, "fc2_bias": 1})
    assert_same_weights(train(module, batches), train(expected, batches))


def test_a_label_that_a_users_loss_cannot_take_is_named_and_its_ignored_one_is_not():
    data, label = samples(8)
    loss = nn.CrossEntropyLoss(ignore_index=255)
    module = mx.mod.Module(nn.Linear(6, 4), loss=loss, context=cpus(2))
    module.fit([(data, np.where(label == 0, 255, label))], num_epoch=1)
    before = weights(module)
    with pytest.raises(LabelError, match="label 4, but with 4 classes"):
        module.fit([(data, label + 1)], num_epoch=1)
    assert_same_weights(module, before, 0)


def test_a_loss_with_as_many_classes_as_rows_takes_any_row_as_a_label():
    def contrastive(outputs, partner):
        return F.cross_entropy(outputs @ outputs.T, partner)

    model, steps = nn.Linear(6, 4), [(samples(8)[0], np.arange(8) ^ 1)] * 4
    expected = by_hand(model, steps, loss=contrastive)
    mx.mod.Module(model, loss=contrastive).fit(steps, None, "loss", optimizer=sgd, num_epoch=1)
    assert_same_model(model, expected)
