"""Segmentation metrics against scikit-learn."""

import math

import numpy as np
import pytest
import torch
from sklearn import metrics as sklearn

import modtrain as mx
from modtrain.errors import LabelError, ShapeError, UnsupportedError
from modtrain.metric.shards import update_from_shards


def scene():
    """Five classes, of which 3 is only predicted and 4 is absent, and a fifth of pixels void."""
    random = np.random.RandomState(0)
    label, scores = random.randint(3, size=(7, 4, 6)), random.randn(7, 5, 4, 6).astype("float32")
    np.put_along_axis(scores, label[:, None], 1, axis=1)
    scores[:, 4] = -9
    label[random.rand(*label.shape) < 0.2] = 255
    return label.astype("uint8"), scores


def all_three(**arguments):
    return mx.metric.create(["miou", "pixel_accuracy", "iou"], **arguments)


def feed(metric, label, pred, ignored=(), **options):
    """Two batches, each on two devices."""
    for shards in ([slice(0, 3), slice(3, 4)], [slice(4, 7), slice(7, 7)]):
        sides = ([{"a": torch.as_tensor(side)[rows]} for rows in shards] for side in (label, pred))
        update_from_shards(metric, *sides, None, ignored, **options)


@pytest.mark.parametrize(
    ("arguments", "form"),
    [
        ({}, lambda label, scores: (label, scores)),
        ({}, lambda label, scores: (label[:, None].astype("float32"), scores)),
        ({}, lambda label, scores: (label.reshape(7, -1), scores)),
        ({"axis": -1}, lambda label, scores: (label, np.moveaxis(scores, 1, -1))),
        ({}, lambda label, scores: (label[..., None], np.moveaxis(scores, 1, -1))),
        ({"num_classes": 5}, lambda label, scores: (label, scores.argmax(1))),
    ],
)
@pytest.mark.parametrize("who_ignores", ["metric", "model"])
def test_values_are_scikit_learns_over_the_whole_pass(arguments, form, who_ignores):
    label, scores = scene()
    truth, guess = label[label != 255], scores.argmax(1)[label != 255]
    metric = all_three(ignore_label=255 if who_ignores == "metric" else None, **arguments)
    feed(metric, *form(label, scores), [255] if who_ignores == "model" else ())

    by_class = sklearn.jaccard_score(truth, guess, labels=range(5), average=None, zero_division=0)
    expected = {
        "miou": sklearn.jaccard_score(truth, guess, average="macro"),
        "pixel_accuracy": sklearn.accuracy_score(truth, guess),
        **{f"iou_{index}": value for index, value in enumerate(by_class)},
    }
    assert dict(metric.get_name_value()) == pytest.approx(expected, rel=1e-12)
    np.testing.assert_array_equal(
        metric.get_metric(0).confusion_matrix(),
        sklearn.confusion_matrix(truth, guess, labels=range(5)),
    )


def test_the_recent_batches_and_the_whole_pass_are_kept_apart_as_classes_turn_up():
    metric = all_three()
    metric.update([np.array([0, 1, 1])], [np.array([0, 0, 1])])
    metric.reset_local()
    assert len(metric.get()[1]) == 4 and all(map(math.isnan, metric.get()[1]))
    metric.update([np.array([2])], [np.array([2])])
    assert metric.get()[1] == [1, 1, 0, 0, 1]
    assert metric.get_global()[1] == pytest.approx([2 / 3, 3 / 4, 1 / 2, 1 / 2, 1])


def test_an_ignored_class_is_a_wrong_prediction_but_has_no_score():
    metric = all_three(ignore_label=0)
    metric.update([np.array([0, 0, 1, 1, 2])], [np.array([1, 0, 0, 1, 2])])
    expected = {"miou": 3 / 4, "pixel_accuracy": 2 / 3, "iou_1": 1 / 2, "iou_2": 1}
    assert dict(metric.get_name_value()) == expected


@pytest.mark.parametrize(("logits", "pred"), [(False, [0.2, 0.7, 0.4]), (True, [-1, 0.2, -0.4])])
def test_one_channel_is_the_foregrounds_probability_or_logit(logits, pred):
    metric = mx.metric.IoU()
    label, pred = torch.tensor([[[0, 1, 1]]]), torch.tensor([[[pred]]])
    update_from_shards(metric, [{"y": label}], [{"p": pred}], None, logits=logits)
    assert metric.confusion_matrix().tolist() == [[1, 0], [1, 1]]


def test_nothing_is_read_from_a_device_before_the_metric_is():
    label, scores = (torch.from_numpy(array).to("meta") for array in scene())
    for pred in (scores, scores.argmax(1)):
        metric = all_three(num_classes=5, ignore_label=255)
        feed(metric, label, pred)
        with pytest.raises(RuntimeError, match="meta"):
            metric.get()


@pytest.mark.parametrize(
    ("num_classes", "label", "pred", "error", "message"),
    [
        (None, [255], [[0.1, 0.9]], LabelError, "holds 255.*2 classes.*ignore_label"),
        (3, [0], [[0.1, 0.9]], ShapeError, "num_classes is 3, and axis 1 has 2"),
        (3, [0], [3], LabelError, "a prediction holds 3"),
        (3, [0], [-1], LabelError, "a prediction holds -1"),
        (None, [10**9], [0], LabelError, "1000000000, not a class index"),
    ],
)
def test_mistakes_are_named_and_not_counted(num_classes, label, pred, error, message):
    metric = mx.metric.MeanIoU(num_classes)
    with pytest.raises(error, match=message):
        metric.update([np.array(label)], [np.array(pred)])
    assert not metric.confusion_matrix().any()


@pytest.mark.parametrize("of_scores", [True, False])
def test_a_hundred_thousand_classes_need_no_matrix(of_scores):
    random = np.random.RandomState(0)
    classes = np.array([0, 1, 2, 70_000, 99_999])
    label, guess = classes[random.randint(5, size=(2, 60))]
    label[:20], guess[:20] = label[:20] % 3, guess[:20] % 3  # A first batch that fits a matrix.
    label[-5:] = -1
    metric = mx.metric.create(["miou", "pixel_accuracy", "pcc"])
    for rows in np.split(np.arange(60), 3):
        scores = torch.nn.functional.one_hot(torch.tensor(guess[rows]), 100_000).float()
        metric.update([label[rows]], [scores if of_scores else guess[rows]])
    pairs = label[:-5], guess[:-5]
    expected = sklearn.jaccard_score(*pairs, average="macro"), sklearn.accuracy_score(*pairs)
    assert metric.get()[1] == pytest.approx([*expected, sklearn.matthews_corrcoef(*pairs)])
    with pytest.raises(UnsupportedError, match="there are 100,000"):
        metric.metrics[0].confusion_matrix()
