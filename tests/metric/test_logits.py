"""Outputs that are logits, with their classes at either end."""

import math

import pytest
import torch
from torch.nn.functional import cross_entropy

import modtrain as mx
from modtrain.errors import ShapeError
from modtrain.metric.shards import update_from_shards
from modtrain.ndarray import NDArray


def values(metric, label, pred, logits=True, ignored=()):
    def merged():
        return {"y": NDArray(label)}, {"p": NDArray(pred)}

    metric = mx.metric.create(metric)
    labels, outputs = [{"y": a} for a in label.split(3)], [{"p": a} for a in pred.split(3)]
    update_from_shards(metric, labels, outputs, merged, ignored, logits=logits)
    return [value for _, value in metric.get_name_value()]


class Renamed(mx.metric.CrossEntropy):
    pass


class Wrapping(mx.metric.CrossEntropy):
    def update(self, labels, preds):
        super().update(labels, preds)


@pytest.mark.parametrize("scale", [1, 100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_likelihoods_are_torchs_and_a_users_metric_sees_the_logits(scale, dtype):
    label, pred = torch.tensor([0, 2, 9, 1, 1]), (scale * torch.randn(5, 3)).to(dtype)
    loss = cross_entropy(pred.double(), label, ignore_index=9).item()
    nested = mx.metric.create(["nll_loss", Renamed(), Wrapping()])
    metrics = ["ce", nested, mx.metric.Perplexity(None), lambda label, pred: pred.min()]
    *losses, perplexity, lowest = values(metrics, label, pred, ignored=[9])
    assert [*losses, math.log(perplexity)] == pytest.approx([loss] * 5, rel=1e-6)
    assert lowest == pred.min()


def test_soft_labels_weigh_the_log_softmax_and_stand_for_their_likeliest_class():
    label, pred = torch.randn(8, 3).softmax(1), torch.randn(8, 3)
    hits = (pred.argmax(1) == label.argmax(1)).sum().item()
    expected = [cross_entropy(pred, label).item(), hits / 8]
    assert values(["ce", "acc"], label, pred) == pytest.approx(expected, rel=1e-6)


def test_a_single_logit_says_yes_above_zero():
    label, pred = torch.tensor([1, 1, 0, 0]), torch.tensor([[0.2], [3], [-2], [-0.1]])
    assert values(["acc", "f1", "mcc", "pcc"], label, pred) == [1, 1, 1, 1]


@pytest.mark.parametrize("size", [(3, 4), (2, 4), (4, 2), (1, 1)])
@pytest.mark.parametrize("axis", [1, -1])
def test_the_class_axis_is_found_from_the_shapes(size, axis):
    def metrics():
        top = mx.metric.TopKAccuracy(1)
        return ["acc", top, "ce", mx.metric.Perplexity(None), "f1", "mcc", "pcc", "miou"]

    label, pred = torch.randint(2, (9, *size)), torch.randn(9, *size, 2)
    by_rows = values(metrics(), label.flatten(), pred.softmax(-1).view(-1, 2), logits=False)
    assert values(metrics(), label, pred.movedim(-1, axis)) == pytest.approx(by_rows, rel=1e-5)


def test_an_axis_that_was_asked_for_is_not_second_guessed():
    with pytest.raises(ShapeError, match="along axis -1"):
        values(mx.metric.Accuracy(axis=-1), torch.zeros(3, 4, 5), torch.zeros(3, 2, 4, 5))


def test_a_later_direct_update_takes_probabilities_again():
    metric = mx.metric.CrossEntropy()
    with pytest.raises(ShapeError):
        values(metric, torch.zeros(3, 7), torch.zeros(3, 2))
    metric.update([torch.zeros(1)], [torch.tensor([[0.25, 0.75]])])
    assert metric.get()[1] == pytest.approx(math.log(4))


def test_accuracy_on_several_labels_a_row_counts_each_label():
    logits = torch.randn(12, 4)
    labels = torch.cat([torch.eye(4), (torch.rand(8, 4) > 0.5).float()])
    module = mx.mod.Module(torch.nn.Identity())
    # The first batch by itself could be one-hot.
    batches = list(zip(logits.split(4), labels.split(4), strict=True))
    assert module.score(batches, "acc")[0][1] == ((logits > 0) == labels).double().mean()
    assert (
        module.score(batches[:1], "acc")[0][1]
        == (logits[:4].argmax(1) == torch.arange(4)).double().mean()
    )
