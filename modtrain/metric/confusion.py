"""Metrics of one confusion matrix over the whole pass, for any number of classes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..errors import LabelError, UnsupportedError
from .base import Names, registry
from .labels import Labels, mark_ignored, move
from .streaming import Stats, StreamingMetric, _Tally

__all__ = ["PCC", "MacroF1"]

# Where only the data tells the number of classes, a stray value must not take all memory.
_MOST_CLASSES_GUESSED = 2**20


class Margins(NamedTuple):
    """All that the scores read of a confusion matrix: for each class, three counts of labels."""

    hits: Tensor
    true: Tensor
    predicted: Tensor


class ConfusionMetric(StreamingMetric):
    """A score of the matrix that has a row for each true class, and a column for each predicted.

    Predictions are scores along `axis`, or one value for each label: a class index, or the
    probability of class 1. Ignored labels are left out.

    Its one statistic is the matrix, or beyond `_most_in_matrix` classes, its stacked `Margins`.
    """

    axis = 1
    num_classes: int | None = None
    ignore_label: float | None = None
    _most_in_matrix = 2**10

    def _score(self, margins: Margins) -> float:
        raise NotImplementedError

    def _measure(self, labels: Labels, pred: Tensor) -> Stats:
        ignored = labels.ignored
        if self.ignore_label is not None:
            ignored = (*ignored, self.ignore_label)
        if labels.values.numel() == pred.numel():
            truth = mark_ignored(labels.paired_with(pred), ignored)
            guess = _as_classes(pred, labels.of_logits).masked_fill(truth == -1, 0)
            classes = self.num_classes or (2 if labels.of_logits else _count(labels, truth, guess))
            self._range.watch_predictions(guess, classes, labels)
        else:
            axis = labels.class_axis(pred, self.axis)
            truth = mark_ignored(labels.per_score_vector(pred, axis), ignored)
            classes = pred.shape[axis]
            if self.num_classes not in (None, classes):
                advice = f"num_classes is {self.num_classes}, and axis {axis} has {classes}."
                raise labels.mismatch(pred, advice)
            guess = pred.max(axis).indices
        self._range.watch(truth, classes, labels)

        # Ignored labels go to an extra first row. On a GPU, selecting or `bincount` would wait,
        # and an index out of range would end the process.
        rows = move(truth, pred).long().clamp(-1, classes - 1).add_(1)
        guess = guess.clamp_(0, classes - 1)
        if classes <= self._most_in_matrix:
            counts = _counted(rows.mul_(classes).add_(guess), (classes + 1) * classes)
            return [counts[classes:].view(classes, classes)]
        guess = guess.add_(1).mul_(rows > 0)
        columns = rows * (rows == guess), rows, guess
        return [torch.stack([_counted(each, classes + 1)[1:] for each in columns])]

    def _merge(self, a: Stats, b: Stats) -> Stats:
        small, large = sorted((a[0], b[0]), key=lambda counts: counts.shape[1])
        missing = large.shape[1] - small.shape[1]
        if not (is_matrix(small) and is_matrix(large)):
            small, large = torch.stack(margins_of(small)), torch.stack(margins_of(large))
        if missing:
            small = pad(small, (0, missing, 0, len(large) - len(small)))
        return [small + large]

    def _sum_and_count(self, stats: Stats) -> Sequence[float]:
        margins = margins_of(stats[0].double())
        return (self._score(margins), 1) if margins.true.any() else (0.0, 0)

    def _counts(self, tally: _Tally) -> Tensor:
        """The statistic of `_local` or `_global`; all zero if that has seen nothing."""
        self._totals(tally)
        if tally.outputs:
            return tally.outputs[0][0]
        seen = self._global.outputs
        classes = seen[0][0].shape[1] if seen else self.num_classes or 0
        rows = classes if classes <= self._most_in_matrix else len(Margins._fields)
        return torch.zeros(rows, classes, dtype=torch.int64)


@registry.register
class PCC(ConfusionMetric):
    """The Matthews correlation of any number of classes; NaN if either side has only one."""

    def __init__(
        self,
        name: str = "pcc",
        output_names: Names = None,
        label_names: Names = None,
        has_global_stats: Any = True,
    ) -> None:
        super().__init__(name, output_names, label_names)

    def _score(self, margins: Margins) -> float:
        hits, true, predicted = margins
        total = true.sum()
        spread = float(true.dot(total - true) * predicted.dot(total - predicted))
        agreement = float(hits.sum() * total - true.dot(predicted))
        return agreement / math.sqrt(spread) if spread else math.nan


class MatrixMetric(ConfusionMetric):
    """One that also gives its matrix."""

    _default_name: str
    _most_in_matrix = 2**14

    def __init__(
        self,
        num_classes: int | None = None,
        ignore_label: float | None = None,
        axis: int = 1,
        name: str | None = None,
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        if num_classes is not None and num_classes < 2:
            raise ValueError(
                f"num_classes counts any background too, so it is at least 2, but is {num_classes}"
            )
        config = {"num_classes": num_classes, "ignore_label": ignore_label, "axis": axis}
        super().__init__(name or self._default_name, output_names, label_names, **config)
        self.num_classes = num_classes
        self.ignore_label = ignore_label
        self.axis = axis

    def confusion_matrix(self) -> np.ndarray:
        """The labels since `reset`, by true class (rows) and predicted class (columns)."""
        if not is_matrix(counts := self._counts(self._global)):
            raise UnsupportedError(
                f"the matrix is kept for up to {self._most_in_matrix:,} classes, but there are "
                f"{counts.shape[1]:,}. Count the pairs in a metric of your own."
            )
        return counts.numpy().copy()

    def _mean_of_classes(self, scores: Tensor) -> float:
        """Less an ignored class, and those that are absent and so have NaN."""
        is_class = torch.tensor([index != self.ignore_label for index in range(len(scores))])
        return float(scores[is_class].nanmean())


@registry.register
@registry.alias("macro_f1")
class MacroF1(MatrixMetric):
    """The mean of each class's F1 score, over the classes that are in the labels or predicted.

    Args:
        num_classes: checked against the scores. Give it where predictions are class indices.
        ignore_label: samples with this label are left out, and so is its class.
        axis: the axis of classes.
        name, output_names, label_names: as in `EvalMetric`.

    Example:
        >>> metric = mx.metric.MacroF1()
        >>> metric.update([mx.nd.array([0, 1, 2, 2])], [mx.nd.array([0, 1, 1, 2])])
        >>> round(metric.get()[1], 3), metric.confusion_matrix().tolist()
        (0.778, [[1, 0, 0], [0, 1, 0], [0, 1, 1]])
    """

    _default_name = "macro_f1"

    def _measure(self, labels: Labels, pred: Tensor) -> Stats:
        is_soft = pred.ndim == 2 and pred.is_floating_point() and labels.are_soft(pred, self.axis)
        return super()._measure(labels.hardened(pred, self.axis) if is_soft else labels, pred)

    def _score(self, margins: Margins) -> float:
        return self._mean_of_classes(2 * margins.hits / (margins.true + margins.predicted))


def is_matrix(counts: Tensor) -> bool:
    return counts.shape[0] == counts.shape[1]


def margins_of(counts: Tensor) -> Margins:
    if is_matrix(counts):
        return Margins(counts.diagonal(), counts.sum(1), counts.sum(0))
    return Margins(*counts)


def _counted(indices: Tensor, size: int) -> Tensor:
    indices = indices.flatten()
    return indices.new_zeros(size).scatter_add_(0, indices, indices.new_ones(1).expand_as(indices))


def _as_classes(pred: Tensor, is_logit: bool) -> Tensor:
    if is_logit:
        return (pred > 0).long()
    return (pred.round() if pred.is_floating_point() else pred).long()


def _count(labels: Labels, truth: Tensor, guess: Tensor) -> int:
    """The number of classes that these indices need. It waits for a GPU."""
    highest = max(1, guess.max().item(), truth.max().item())
    if not highest < _MOST_CLASSES_GUESSED:
        raise LabelError(
            f"{labels.place} or its prediction holds {highest:.10g}, not a class index"
        )
    return int(highest) + 1
