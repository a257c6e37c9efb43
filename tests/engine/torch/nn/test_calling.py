"""How a batch reaches a PyTorch model and its loss, and how their results come back."""

import copy
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import modtrain as mx
from modtrain.errors import ShapeError
from tests.models import cpus
from tests.networks import assert_same_model, classify, fit_on, mlp, own_loop, sgd, vectors
from tests.runs import Killed, dies_at

pytestmark = pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning")
on_devices = pytest.mark.parametrize("devices", [1, 2])

BATCHES = vectors()


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x=None, scale=None, shift=None):
        return self.net(x * scale + shift)


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Named()

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


def inputs_of(x):
    return {"shift": x.flip(1), "x": x, "scale": x.abs()}


@on_devices
@pytest.mark.parametrize(
    ("kind", "names", "pack"),
    [
        (Named, ["shift", "x", "scale"], lambda x, y: {**inputs_of(x), "softmax_label": y}),
        (Wrapper, ["shift", "x", "scale"], lambda x, y: (*inputs_of(x).values(), y)),
        (Named, ["shift", "pixels", "scale"], lambda x, y: (*inputs_of(x).values(), y)),
        (Named, ["data"], lambda x, y: (inputs_of(x), y)),
    ],
)
def test_inputs_go_by_name_where_forward_has_their_names(devices, kind, names, pack):
    expected = copy.deepcopy(model := kind())
    own_loop(expected, BATCHES, lambda own, b: F.cross_entropy(own(**inputs_of(b[0])), b[1]))
    batches = [pack(*batch) for batch in BATCHES]
    module = fit_on(devices, model, batches, options={"data_names": names}, eval_metric="acc")
    assert_same_model(model, expected)
    found = torch.from_numpy(module.predict(batches[:1]).asnumpy())
    torch.testing.assert_close(found, expected(**inputs_of(BATCHES[0][0])))


@on_devices
@pytest.mark.parametrize(
    ("loss", "shape", "by_hand"),
    [
        (lambda out, y: (out.squeeze(1) - y).square().mean(), (-1,), None),
        (lambda out, y: (out - y).square().mean(), (-1, 1), None),
        (lambda out, y: ((out - out.T) * (y[:, None] - y)).tanh().mean(), (-1,), None),
        (lambda out, y: (out - y).square().mean(), (-1,), lambda out, y: F.mse_loss(out[:, 0], y)),
        (
            F.binary_cross_entropy_with_logits,
            (-1,),
            lambda o, y: F.binary_cross_entropy_with_logits(o[:, 0], y),
        ),
    ],
)
def test_labels_keep_their_shape_unless_the_loss_then_fails_or_broadcasts(
    devices, loss, shape, by_hand
):
    batches = [(x, x.sum(1).sigmoid().reshape(shape)) for x, _ in BATCHES]
    expected = copy.deepcopy(model := mlp(outputs=1))
    own_loop(expected, batches, lambda own, batch: (by_hand or loss)(own(batch[0]), batch[1]))
    fit_on(devices, model, batches, loss)
    assert_same_model(model, expected)


@dataclass
class Output:
    loss: torch.Tensor | None
    logits: torch.Tensor


class OwnLoss(nn.Module):
    def __init__(self, pack=Output):
        super().__init__()
        self.net, self.pack = mlp(), pack

    def forward(self, x, labels=None):
        logits = self.net(x)
        return self.pack(None if labels is None else F.cross_entropy(logits, labels), logits)


def in_halves(loss, logits):
    return {"first": loss * 0.25, "second": loss * 0.75}


@on_devices
@pytest.mark.parametrize(
    ("pack", "source"),
    [
        (Output, [{"labels": y, "x": x} for x, y in BATCHES]),
        (lambda loss, _: loss, BATCHES),
        (lambda loss, _: SimpleNamespace(loss=loss), BATCHES),
        (
            lambda loss, logits: (logits, loss),
            [(x.double().numpy(), y.numpy()) for x, y in BATCHES],
        ),
        (in_halves, BATCHES),
    ],
)
def test_a_model_may_return_its_own_loss(devices, pack, source):
    expected = copy.deepcopy((model := OwnLoss(pack)).net)
    losses = own_loop(expected, BATCHES, classify)
    module = mx.mod.Module(model, loss="model", context=cpus(devices))
    (record,) = module.fit(source, source, optimizer=sgd, num_epoch=1)
    assert_same_model(model.net, expected)
    assert record["train-loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    after = np.mean([classify(expected, batch).item() for batch in BATCHES])
    assert record["val-loss"] == pytest.approx(after, rel=1e-5)
    if pack is in_halves:
        assert record["val-first"] == pytest.approx(after / 4, rel=1e-5)


def test_its_logits_serve_metrics_and_predictions_and_padding_is_left_out():
    x, y = vectors(1, rows=11)[0]
    source = mx.io.NDArrayIter({"x": x}, {"labels": y}, 4)
    module = fit_on(2, model := OwnLoss(), source, "model")
    logits = model.net(x).detach()
    wanted = {
        "accuracy": (logits.argmax(1) == y).double().mean(),
        "loss": F.cross_entropy(logits, y),
    }
    wanted = {name: value.item() for name, value in wanted.items()}
    assert dict(module.score(source, ["acc", "loss"])) == pytest.approx(wanted, rel=1e-5)
    for batches in (source, [{"x": x}]):
        np.testing.assert_allclose(module.predict(batches).asnumpy(), logits, atol=1e-6)


def test_a_model_that_returns_no_loss_is_told_so():
    with pytest.raises(ShapeError, match=r"loss='model', the model must return a scalar.*\(7, 4\)"):
        fit_on(1, OwnLoss(), [{"x": BATCHES[0][0]}], "model")


@on_devices
def test_a_name_may_be_both_an_input_and_a_label(devices):
    batches = [(x, y.where(torch.arange(7) != step, -100)) for step, (x, y) in enumerate(BATCHES)]
    expected = copy.deepcopy((model := OwnLoss()).net)
    own_loop(expected, batches, classify)
    names = {"data_names": ["x", "labels"], "label_names": ["labels"]}
    module = fit_on(devices, model, batches, lambda out, y: out.loss, names)
    assert_same_model(model.net, expected)
    x, y = BATCHES[0]
    assert module.score([(x, y)], "acc")[0][1] == (expected(x).argmax(1) == y).double().mean()


@on_devices
def test_the_parts_of_a_loss_are_logged_whatever_the_metric_and_outlast_a_kill(devices, tmp_path):
    def loss(out, y):
        parts = {"fit": F.cross_entropy(out, y), "size": out.square().mean()}
        return {"loss": parts["fit"] + 0.1 * parts["size"], **parts}

    def run(*callbacks):
        torch.manual_seed(0)
        saving = mx.callback.Checkpoint(tmp_path, every=1, best="fit", mode="min")
        source = mx.io.NDArrayIter(*map(torch.cat, zip(*BATCHES, strict=True)), 7)
        return fit_on(
            devices, mlp(), source, loss, eval_metric="acc", callbacks=[saving, *callbacks]
        )

    seen = []
    torch.manual_seed(0)
    own_loop(mlp(), BATCHES, lambda own, b: seen.append(loss(own(b[0]), b[1])) or seen[-1]["loss"])
    with pytest.raises(Killed):
        run(dies_at(3))
    (record,) = run().history
    for name in ("loss", "fit", "size"):
        assert record[f"train-{name}"] == pytest.approx(
            np.mean([s[name].item() for s in seen]), rel=1e-5
        )
    assert (tmp_path / "best.safetensors").exists()


class Detector(nn.Module):
    """Takes a list of images of any size, and gives losses in training and else a list."""

    def __init__(self):
        super().__init__()
        self.box = nn.Linear(3, 4)

    def forward(self, images, targets=None):
        boxes = [self.box(image.mean((1, 2))) for image in images]
        if not self.training:
            return [
                {"boxes": box[None].repeat(image.shape[1], 1)}
                for box, image in zip(boxes, images, strict=True)
            ]
        gaps = [
            (box - own["boxes"]).square().sum() for box, own in zip(boxes, targets, strict=True)
        ]
        return {"box": sum(gaps) / len(gaps), "size": torch.stack(boxes).square().mean()}


def scenes(rows):
    images = tuple(torch.randn(3, 2 + row, 4) for row in range(rows))
    return images, tuple(
        {"boxes": torch.rand(row % 3, 4), "name": f"{row}.jpg"} for row in range(rows)
    )


@on_devices
def test_lists_with_an_entry_a_sample_are_split_by_sample(devices):
    batches = [scenes(rows) for rows in (3, 5, 1, 3)]
    expected = copy.deepcopy(model := Detector())
    own_loop(expected, batches, lambda own, batch: sum(own(*batch).values()))
    module = fit_on(devices, model, batches, "model", eval_data=batches[:2])
    assert_same_model(model, expected)
    wanted = np.average([sum(expected(*b).values()).item() for b in batches[:2]], weights=[3, 5])
    assert module.history[0]["val-loss"] == pytest.approx(wanted, rel=1e-5)
    found = [each["boxes"].cpu() for each in module.predict([batch[:1] for batch in batches])]
    torch.testing.assert_close(found, [d["boxes"] for b in batches for d in expected.eval()(b[0])])


@on_devices
def test_a_loss_takes_such_a_list_as_its_label(devices):
    def loss(out, targets):
        return sum((row - own["boxes"]).abs().sum() for row, own in zip(out, targets, strict=True))

    batches = [(x, list(scenes(7)[1])) for x, _ in BATCHES]
    expected = copy.deepcopy(model := mlp())
    own_loop(expected, batches, lambda own, batch: loss(own(batch[0]), batch[1]))
    module = fit_on(devices, model, batches, loss)
    assert_same_model(model, expected)
    with pytest.raises(TypeError, match="'accuracy' needs arrays.*eval_metric='loss'"):
        module.score(batches, "acc")


def test_two_views_of_a_batch_stay_views_when_it_has_two_rows():
    class Siamese(nn.Linear):
        def forward(self, views):
            return super().forward(views[0] - 2 * views[1])

    batches = [
        ([x[:rows], x[:rows].flip(1)], y[:rows])
        for (x, y), rows in zip(BATCHES, (7, 2, 5, 2), strict=True)
    ]
    expected = copy.deepcopy(model := Siamese(6, 4))
    own_loop(expected, batches, classify)
    fit_on(2, model, batches)
    assert_same_model(model, expected)


def test_an_array_with_other_rows_than_the_batch_is_not_split_in_silence():
    class Boxes(nn.Linear):
        def forward(self, x, boxes):
            return (super().forward(x)[boxes[:, 0].long()] - boxes[:, 1:]).square().mean()

    batches = [{"x": BATCHES[0][0], "boxes": torch.rand(9, 5)}]
    fit_on(1, Boxes(6, 4), batches, "model")
    with pytest.raises(ShapeError, match=r"7 samples cannot be split.*\['boxes'\].*\(9, 5\)"):
        fit_on(2, Boxes(6, 4), batches, "model")


def test_outputs_of_varying_length_are_not_joined_but_listed():
    module = mx.mod.Module(model := nn.Embedding(9, 4), context=cpus(2))
    batches = [(torch.randint(9, (2, length)),) for length in (3, 5)]
    samples = [tokens for (batch,) in batches for tokens in batch]
    for found, tokens in zip(module.predict(batches), samples, strict=True):
        np.testing.assert_array_equal(found.asnumpy(), model(tokens).detach())
    assert [out.shape for (out,) in module.predict(batches, merge_batches=False)] == [
        (2, 3, 4),
        (2, 5, 4),
    ]


def test_a_model_that_has_taken_a_few_lengths_is_not_probed_for_each_further_one():
    model, calls = nn.Sequential(nn.Embedding(9, 4)), []
    batches = [(tokens := torch.randint(9, (5, length)), tokens % 4) for length in range(6, 30)]
    expected = copy.deepcopy(model)
    own_loop(expected, batches, lambda own, batch: F.cross_entropy(own(batch[0]).mT, batch[1]))
    model.register_forward_hook(lambda _, inputs, __: calls.append(inputs[0].shape[1]))
    fit_on(1, model, batches)
    assert_same_model(model, expected)
    assert calls[-15:] == list(range(15, 30))


@pytest.mark.cpu_only("simulated GPUs do not pack sequences")
def test_an_output_may_be_as_long_as_the_longest_of_the_lengths():
    class Tagger(nn.Linear):
        def forward(self, x, lengths):
            rnn = nn.utils.rnn
            packed = rnn.pack_padded_sequence(super().forward(x), lengths.cpu(), True, False)
            return rnn.pad_packed_sequence(packed, True)[0].transpose(1, 2)

    batches = [(torch.randn(3, 5, 6), torch.tensor([2, 5, 4]), torch.randint(4, (3, 5)))] * 2
    expected = copy.deepcopy(model := Tagger(6, 4))
    own_loop(expected, batches, lambda own, b: F.cross_entropy(own(b[0], b[1]), b[2]))
    fit_on(1, model, batches, options={"data_names": ["x", "lengths"]})
    assert_same_model(model, expected)


@on_devices
def test_a_loss_gets_a_distribution_that_the_model_returns(devices):
    class Policy(nn.Linear):
        def forward(self, x):
            return torch.distributions.Categorical(logits=super().forward(x), validate_args=False)

    def loss(policy, actions):
        return -policy.log_prob(actions).mean()

    expected = copy.deepcopy(model := Policy(6, 4))
    own_loop(expected, BATCHES, lambda own, b: loss(own(b[0]), b[1]))
    fit_on(devices, model, BATCHES, loss)
    assert_same_model(model, expected)
