"""Metrics of the probability that a model gives to the true class, and of its own loss."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ndarray.interop import as_tensor
from .base import Names, registry
from .labels import Ignored, Labels, mark_ignored, move
from .loss_parts import weighted
from .streaming import Reading, Stats, StreamingMetric

__all__ = ["Caffe", "CrossEntropy", "Loss", "NegativeLogLikelihood", "Perplexity", "Torch"]


class Scored(dict[str, Tensor]):
    """One device's outputs, with its `loss` and the `weight` that this is a mean over."""

    def __init__(self, outputs: Mapping[str, Tensor], loss: Tensor, weight: float | Tensor) -> None:
        super().__init__(outputs)
        self.loss, self.weight = loss, weight

    def __bool__(self) -> bool:
        return True  # A model may return its loss alone.


class _LogLoss(StreamingMetric):
    """The mean of -log(p) over the labels that are not ignored."""

    axis: int
    ignore_label: float | None
    _default_axis = 1

    def _log(self, probabilities: Tensor) -> Tensor:
        raise NotImplementedError

    def _measure(self, labels: Labels, pred: Tensor) -> Stats:
        axis = labels.class_axis(pred, self.axis, self._default_axis)
        log: Callable[[Tensor], Tensor] = self._log
        # Without that axis, `per_score_vector` gives the error.
        if labels.of_logits and -pred.ndim <= axis < pred.ndim:
            pred = pred.log_softmax(axis, dtype=torch.promote_types(pred.dtype, torch.float32))
            log = _unchanged
        if labels.are_soft(pred, axis):
            weights = move(labels.values, pred)
            terms = (log(pred.double()) * weights).masked_fill_(weights == 0, 0)
            return -terms.sum(), pred.numel() // pred.shape[axis]

        ignored = labels.ignored
        if self.ignore_label is not None:
            ignored = (*ignored, self.ignore_label)
        values = mark_ignored(labels.per_score_vector(pred, axis), ignored)
        self._range.watch(values, pred.shape[axis], labels)
        classes = move(values, pred).long().unsqueeze(axis)
        # An index out of range must not reach the gather: on a GPU it would end the process.
        chosen = pred.gather(axis, classes.clamp(0, pred.shape[axis] - 1))
        counted = classes >= 0
        return -log(chosen.double()).where(counted, 0).sum(), torch.count_nonzero(counted)


@registry.register
@registry.alias("ce")
class CrossEntropy(_LogLoss):
    """The mean of `-log(p + eps)`, where p is the probability of the label's class along `axis`.

    Labels of the predictions' own shape are soft, and weigh each class's term. Labels of -1 or
    `ignore_label` are left out.
    """

    def __init__(
        self,
        eps: float = 1e-12,
        name: str = "cross-entropy",
        output_names: Names = None,
        label_names: Names = None,
        *,
        axis: int = 1,
        ignore_label: float | None = None,
    ) -> None:
        extra: dict[str, Any] = {} if ignore_label is None else {"ignore_label": ignore_label}
        if axis != 1:
            extra["axis"] = axis
        super().__init__(name, output_names, label_names, eps=eps, **extra)
        self.eps = eps
        self.axis = axis
        self.ignore_label = ignore_label

    def _log(self, probabilities: Tensor) -> Tensor:
        return (probabilities + self.eps).log_()


@registry.register
@registry.alias("nll_loss")
class NegativeLogLikelihood(CrossEntropy):
    """`CrossEntropy` under another name."""

    def __init__(
        self,
        eps: float = 1e-12,
        name: str = "nll-loss",
        output_names: Names = None,
        label_names: Names = None,
        *,
        axis: int = 1,
        ignore_label: float | None = None,
    ) -> None:
        super().__init__(eps, name, output_names, label_names, axis=axis, ignore_label=ignore_label)


@registry.register
class Perplexity(_LogLoss):
    """`exp` of the mean of `-log(max(p, 1e-10))`. `ignore_label` may be None."""

    _default_axis = -1

    def __init__(
        self,
        ignore_label: float | None,
        axis: int = -1,
        name: str = "perplexity",
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        extra = {} if axis == -1 else {"axis": axis}
        super().__init__(name, output_names, label_names, ignore_label=ignore_label, **extra)
        self.ignore_label = ignore_label
        self.axis = axis

    def _log(self, probabilities: Tensor) -> Tensor:
        return probabilities.clamp(min=1e-10).log_()

    def _value(self, total: float, count: float) -> float:
        try:
            return math.exp(super()._value(total, count))
        except OverflowError:
            return math.inf


@registry.register
class Loss(StreamingMetric):
    """The mean of a module's `loss`, or for a symbol, of all values in its outputs."""

    def __init__(
        self, name: str = "loss", output_names: Names = None, label_names: Names = None
    ) -> None:
        super().__init__(name, output_names, label_names)

    def _read_dicts(
        self, labels: Mapping[str, Any], outputs: Mapping[str, Any], ignored: Ignored, logits: bool
    ) -> list[Reading]:
        if isinstance(outputs, Scored) and self.output_names is None:
            loss, weight = outputs.loss, outputs.weight
            return [((0, loss.device), (weighted(loss, weight), weight))]
        return super()._read_dicts(labels, outputs, ignored, logits)

    def _read(
        self,
        labels: Sequence[tuple[Any, Any]],
        preds: Sequence[Any],
        ignored: Ignored,
        logits: bool,
    ) -> list[Reading]:
        losses = map(as_tensor, preds)
        return [((0, x.device), (x.sum(dtype=torch.float64), x.numel())) for x in losses]


@registry.register
class Torch(Loss):
    """`Loss`, under the name that it had for Lua Torch's criteria."""

    def __init__(
        self, name: str = "torch", output_names: Names = None, label_names: Names = None
    ) -> None:
        super().__init__(name, output_names, label_names)


@registry.register
class Caffe(Loss):
    """`Loss`, under the name that it had for Caffe's loss layers."""

    def __init__(
        self, name: str = "caffe", output_names: Names = None, label_names: Names = None
    ) -> None:
        super().__init__(name, output_names, label_names)


def _unchanged(values: Tensor) -> Tensor:
    return values
