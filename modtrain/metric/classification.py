"""Metrics of predicted classes."""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from .base import Names, registry
from .labels import Labels, few_indices, mark_ignored, move
from .streaming import Stats, StreamingMetric

__all__ = ["F1", "MCC", "Accuracy", "TopKAccuracy"]

# By how much probabilities may miss a sum of 1, as those in half precision do.
_SUM_TOLERANCE = 0.02


class _HitRate(StreamingMetric):
    """The share of labels that are predicted, leaving out those equal to `ignore_label`."""

    ignore_label: float | None

    def _classes(self, labels: Labels, pred: Tensor, axis: int) -> Tensor:
        """The checked class index for each vector of scores. Ignored ones keep their value."""
        values = labels.per_score_vector(pred, axis)
        ignored = labels.ignored
        if self.ignore_label is not None:
            ignored = (*ignored, self.ignore_label)
        self._range.watch(mark_ignored(values, ignored), pred.shape[axis], labels)
        return move(values, pred).long()

    def _count(self, hits: Tensor, classes: Tensor, labels: Labels) -> Stats:
        # What a symbol's loss ignores is a row like any other here, as in MXNet.
        left_out = [*(labels.ignored if labels.of_logits else ()), self.ignore_label]
        masks = [classes != value for value in left_out if value is not None]
        if not masks:
            return torch.count_nonzero(hits), hits.numel()
        counted = reduce(operator.and_, masks)
        return torch.count_nonzero(hits & counted), torch.count_nonzero(counted)


@registry.register
@registry.alias("acc")
class Accuracy(_HitRate):
    """The share of labels whose class has the highest score along `axis`.

    Predictions with one value for each label are taken as class indices. A label of -1 counts as
    a miss, unless it is the `ignore_label`, which is not counted.

    A network's labels in the shape of its logits are probabilities, and stand for their likeliest
    class. If any row of them does not add up to 1, each is a label of its own, with its own logit.
    A symbol's are probabilities if any of them is a fraction, as after mixup.

    Example:
        >>> metric = mx.metric.Accuracy()
        >>> metric.update([mx.nd.array([0, 1])], [mx.nd.array([[0.9, 0.1], [0.6, 0.4]])])
        >>> metric.get()
        ('accuracy', 0.5)
    """

    def __init__(
        self,
        axis: int = 1,
        name: str = "accuracy",
        output_names: Names = None,
        label_names: Names = None,
        *,
        ignore_label: float | None = None,
    ) -> None:
        extra = {} if ignore_label is None else {"ignore_label": ignore_label}
        super().__init__(name, output_names, label_names, axis=axis, **extra)
        self.axis = axis
        self.ignore_label = ignore_label

    def _measure(self, labels: Labels, pred: Tensor) -> Stats:
        leaves_out = self.ignore_label is not None or (labels.of_logits and labels.ignored)
        if self.axis == 1 and not leaves_out:
            hits = _hits_in_small_batch(labels.values, pred)
            if hits is not None:
                return hits
        if labels.of_logits and pred.ndim == 2 and labels.are_soft(pred, self.axis):
            values = move(labels.values, pred).float()
            others = torch.count_nonzero((values.sum(self.axis) - 1).abs() > _SUM_TOLERANCE)
            by_label = torch.count_nonzero((pred > 0) == (values > 0.5))
            by_row = self._measure(labels.hardened(pred, self.axis), pred)
            return *by_row, by_label, pred.numel(), others
        if labels.values.numel() == pred.numel():
            classes = (values := labels.paired_with(pred)).long()
            guesses = (pred > 0 if labels.of_logits else pred).long()
            by_index = self._count(guesses == classes, classes, labels)
            if pred.ndim != 2 or not labels.are_soft(pred, self.axis):
                return by_index
            # No class index is a fraction, so one such label tells that all are probabilities.
            is_hit = pred.argmax(self.axis) == values.argmax(self.axis)
            fractions = torch.count_nonzero((values > 0) & (values < 1))
            return *by_index, torch.count_nonzero(is_hit), is_hit.numel(), fractions
        axis = labels.class_axis(pred, self.axis)
        classes = self._classes(labels, pred, axis)
        return self._count(pred.argmax(axis) == classes, classes, labels)

    def _sum_and_count(self, stats: Stats) -> Sequence[float]:
        """Labels in the predictions' shape are counted two ways, and the last count chooses."""
        return stats[2:4] if len(stats) > 2 and stats[4] > 0 else stats[:2]


@registry.register
@registry.alias("top_k_accuracy", "top_k_acc")
class TopKAccuracy(_HitRate):
    """The share of labels whose class is among the `top_k` highest scores along `axis`.

    Soft labels stand for their likeliest class. `ignore_label` is as in `Accuracy`.
    """

    def __init__(
        self,
        top_k: int = 1,
        name: str = "top_k_accuracy",
        output_names: Names = None,
        label_names: Names = None,
        *,
        axis: int = 1,
        ignore_label: float | None = None,
    ) -> None:
        if top_k < 1:
            raise ValueError(f"top_k must be at least 1, but is {top_k}")
        extra: dict[str, Any] = {} if ignore_label is None else {"ignore_label": ignore_label}
        if axis != 1:
            extra["axis"] = axis
        super().__init__(f"{name}_{top_k}", output_names, label_names, top_k=top_k, **extra)
        self.top_k = top_k
        self.axis = axis
        self.ignore_label = ignore_label

    def get_config(self) -> dict[str, Any]:
        # The constructor adds the suffix again.
        return {**super().get_config(), "name": self.name.removesuffix(f"_{self.top_k}")}

    def _measure(self, labels: Labels, pred: Tensor) -> Stats:
        axis = labels.class_axis(pred, self.axis)
        classes = self._classes(labels.hardened(pred, axis), pred, axis)
        best = pred.topk(min(self.top_k, pred.shape[axis]), axis, sorted=False).indices
        return self._count((best == classes.unsqueeze(axis)).any(axis), classes, labels)


class _Confusion(StreamingMetric):
    """A score of the two-class confusion matrix, where class 1 is the positive one."""

    def __init__(self, name: str, output_names: Names, label_names: Names, average: str) -> None:
        if average not in ("macro", "micro"):
            raise ValueError(f"average must be 'macro' or 'micro', but is {average!r}")
        super().__init__(name, output_names, label_names)
        self.average = average

    def _score(self, tp: int, fp: int, fn: int, tn: int) -> float:
        raise NotImplementedError

    def _measure(self, labels: Labels, pred: Tensor) -> Stats:
        axis = labels.class_axis(pred, 1)
        is_soft = labels.are_soft(pred, axis) and (pred.ndim == 2 or pred.shape[axis] == 2)
        if pred.ndim < 2 or (labels.values.numel() == pred.numel() and not is_soft):
            values, says_yes = labels.paired_with(pred), pred > (0 if labels.of_logits else 0.5)
        else:
            values = labels.hardened(pred, axis).per_score_vector(pred, axis)
            says_yes = pred.argmax(axis) == 1
        values = mark_ignored(values, labels.ignored)
        self._range.watch(values, 2, labels)
        classes = move(values, pred).long()
        yes, no = classes == 1, classes == 0
        return [torch.count_nonzero(m) for m in (yes & says_yes, no & says_yes, yes, no)]

    def _sum_and_count(self, stats: Stats) -> Sequence[float]:
        tp, fp, positives, negatives = stats
        rows = positives + negatives
        count = rows if self.average == "micro" else min(rows, 1)
        return count * self._score(tp, fp, positives - tp, negatives - fp), count


@registry.register
class F1(_Confusion):
    """The F1 score of two classes: `2 tp / (2 tp + fp + fn)`, or 0 where that is undefined.

    Predictions are two scores a row, or the one probability of class 1. Ignored labels are left
    out. Either `average` gives the score of the whole pass.
    """

    def __init__(
        self,
        name: str = "f1",
        output_names: Names = None,
        label_names: Names = None,
        average: str = "macro",
    ) -> None:
        super().__init__(name, output_names, label_names, average)

    def _score(self, tp: int, fp: int, fn: int, tn: int) -> float:
        return 2 * tp / (2 * tp + fp + fn) if tp else 0.0


@registry.register
class MCC(_Confusion):
    """The Matthews correlation of two classes, or 0 where that is undefined. Inputs are `F1`'s."""

    def __init__(
        self,
        name: str = "mcc",
        output_names: Names = None,
        label_names: Names = None,
        average: str = "macro",
    ) -> None:
        super().__init__(name, output_names, label_names, average)

    def _score(self, tp: int, fp: int, fn: int, tn: int) -> float:
        margins = (tp + fp) * (tp + fn) * (tn + fp) * (tn + fn)
        return (tp * tn - fp * fn) / math.sqrt(margins) if margins else 0.0


def _hits_in_small_batch(values: Tensor, pred: Tensor) -> Stats | None:
    """Hits and rows of a small, plain batch on the host; None for any other batch."""
    shape = pred.shape
    if len(shape) != 2 or shape[1] < 2 or not pred.is_cpu:
        return None
    truth = few_indices(values, shape[1])
    if truth is None or len(truth) != shape[0]:
        return None
    return sum(map(operator.eq, pred.argmax(1).tolist(), truth)), len(truth)
