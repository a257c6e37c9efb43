"""Losses as blocks: `mx.gluon.loss`.

Each gives one value for each row along `batch_axis`, a mean over the other axes. `weight` is a
number that multiplies it, and `sample_weight` an array that is broadcast against the values
before the mean is taken.
"""

import math
from typing import Any

from .hybrid_block import HybridBlock

__all__ = [
    "CTCLoss",
    "CosineEmbeddingLoss",
    "HingeLoss",
    "HuberLoss",
    "KLDivLoss",
    "L1Loss",
    "L2Loss",
    "LogisticLoss",
    "Loss",
    "PoissonNLLLoss",
    "SDMLLoss",
    "SigmoidBCELoss",
    "SigmoidBinaryCrossEntropyLoss",
    "SoftmaxCELoss",
    "SoftmaxCrossEntropyLoss",
    "SquaredHingeLoss",
    "TripletLoss",
]

_TINY = 1e-12


# People's own losses import these two.
def _apply_weighting(
    F: Any, loss: Any, weight: float | None = None, sample_weight: Any = None
) -> Any:
    if sample_weight is not None:
        loss = F.broadcast_mul(loss, sample_weight)
    return loss if weight is None else loss * weight


def _reshape_like(F: Any, x: Any, y: Any) -> Any:
    return F.reshape_like(x, y)


def _softplus_of_minus_abs(F: Any, x: Any) -> Any:
    return F.Activation(-F.abs(x), act_type="softrelu")


def _logistic(F: Any, logit: Any, label: Any) -> Any:
    return F.relu(logit) - logit * label + _softplus_of_minus_abs(F, logit)


class Loss(HybridBlock):
    """The base of losses. A subclass defines `hybrid_forward`."""

    def __init__(self, weight: float | None, batch_axis: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._weight, self._batch_axis = weight, batch_axis

    def _row_means(self, F: Any, values: Any, sample_weight: Any) -> Any:
        values = _apply_weighting(F, values, self._weight, sample_weight)
        return F.mean(values, axis=self._batch_axis, exclude=True)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch_axis={self._batch_axis}, w={self._weight})"


class L2Loss(Loss):
    """`(label - pred) ** 2 / 2`."""

    def __init__(self, weight: float = 1.0, batch_axis: int = 0, **kwargs: Any) -> None:
        super().__init__(weight, batch_axis, **kwargs)

    def hybrid_forward(self, F: Any, pred: Any, label: Any, sample_weight: Any = None) -> Any:
        return self._row_means(F, F.square(F.reshape_like(label, pred) - pred) * 0.5, sample_weight)


class L1Loss(Loss):
    """`|label - pred|`."""

    def __init__(self, weight: float | None = None, batch_axis: int = 0, **kwargs: Any) -> None:
        super().__init__(weight, batch_axis, **kwargs)

    def hybrid_forward(self, F: Any, pred: Any, label: Any, sample_weight: Any = None) -> Any:
        return self._row_means(F, F.abs(F.reshape_like(label, pred) - pred), sample_weight)


class HuberLoss(Loss):
    """`error ** 2 / (2 * rho)` up to an error of `rho`, and of slope 1 beyond."""

    def __init__(
        self, rho: float = 1, weight: float | None = None, batch_axis: int = 0, **kwargs: Any
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._rho = rho

    def hybrid_forward(self, F: Any, pred: Any, label: Any, sample_weight: Any = None) -> Any:
        error, rho = F.abs(F.reshape_like(label, pred) - pred), self._rho
        values = F.where(error > rho, error - rho / 2, F.square(error) / (2 * rho))
        return self._row_means(F, values, sample_weight)


class SigmoidBinaryCrossEntropyLoss(Loss):
    """The cross-entropy of labels from 0 to 1 with `sigmoid(pred)`, or `from_sigmoid` with `pred`.

    `pos_weight` multiplies the positive labels' part.
    """

    def __init__(
        self,
        from_sigmoid: bool = False,
        weight: float | None = None,
        batch_axis: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._from_sigmoid = from_sigmoid

    def hybrid_forward(
        self, F: Any, pred: Any, label: Any, sample_weight: Any = None, pos_weight: Any = None
    ) -> Any:
        label = F.reshape_like(label, pred)
        if self._from_sigmoid:
            positive = _apply_weighting(F, F.log(pred + _TINY) * label, None, pos_weight)
            values = -(positive + F.log(1 - pred + _TINY) * (1 - label))
        elif pos_weight is None:
            values = _logistic(F, pred, label)
        else:
            minus_log_sigmoid = _softplus_of_minus_abs(F, pred) + F.relu(-pred)
            factor = 1 + F.broadcast_mul(pos_weight - 1, label)
            values = pred * (1 - label) + factor * minus_log_sigmoid
        return self._row_means(F, values, sample_weight)


SigmoidBCELoss = SigmoidBinaryCrossEntropyLoss


class LogisticLoss(Loss):
    """`log(1 + exp(-label * pred))`, for labels of -1 and 1, or if "binary", of 0 and 1."""

    def __init__(
        self,
        weight: float | None = None,
        batch_axis: int = 0,
        label_format: str = "signed",
        **kwargs: Any,
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        if label_format not in ("signed", "binary"):
            raise ValueError(f"label_format must be 'signed' or 'binary', but is {label_format!r}")
        self._label_format = label_format

    def hybrid_forward(self, F: Any, pred: Any, label: Any, sample_weight: Any = None) -> Any:
        label = F.reshape_like(label, pred)
        label = (label + 1) / 2 if self._label_format == "signed" else label
        return self._row_means(F, _logistic(F, pred, label), sample_weight)


class SoftmaxCrossEntropyLoss(Loss):
    """The cross-entropy with the softmax of `pred` along `axis`.

    Labels are classes, or without `sparse_label`, probabilities. As in MXNet, `from_logits` says
    that `pred` is a log-softmax already.
    """

    def __init__(
        self,
        axis: int = -1,
        sparse_label: bool = True,
        from_logits: bool = False,
        weight: float | None = None,
        batch_axis: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._axis, self._sparse_label, self._from_logits = axis, sparse_label, from_logits

    def hybrid_forward(self, F: Any, pred: Any, label: Any, sample_weight: Any = None) -> Any:
        logs, along = pred, {"axis": self._axis, "keepdims": True}
        if not self._from_logits:
            logs = F.log_softmax(pred, self._axis)
        if self._sparse_label:
            return self._row_means(F, -F.pick(logs, label, **along), sample_weight)
        return self._row_means(
            F, -F.sum(logs * F.reshape_like(label, logs), **along), sample_weight
        )


SoftmaxCELoss = SoftmaxCrossEntropyLoss


class KLDivLoss(Loss):
    """The sum of `label * (log(label) - pred)`. `pred` is a log-softmax, if `from_logits`."""

    def __init__(
        self,
        from_logits: bool = True,
        axis: int = -1,
        weight: float | None = None,
        batch_axis: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._from_logits, self._axis = from_logits, axis

    def hybrid_forward(self, F: Any, pred: Any, label: Any, sample_weight: Any = None) -> Any:
        logs = pred if self._from_logits else F.log_softmax(pred, self._axis)
        terms = label * (F.log(label + _TINY) - logs)
        terms = _apply_weighting(F, terms, self._weight, sample_weight)
        return F.sum(terms, axis=self._batch_axis, exclude=True)


class CTCLoss(Loss):
    """Connectionist temporal classification. The last class is the blank, and -1 pads labels."""

    def __init__(
        self,
        layout: str = "NTC",
        label_layout: str = "NT",
        weight: float | None = None,
        **kwargs: Any,
    ) -> None:
        if layout not in ("NTC", "TNC") or label_layout not in ("NT", "TN"):
            raise ValueError(
                f"the layouts must be NTC or TNC, and NT or TN, but are {layout} and {label_layout}"
            )
        super().__init__(weight, label_layout.index("N"), **kwargs)
        self._layout = layout

    def hybrid_forward(
        self,
        F: Any,
        pred: Any,
        label: Any,
        pred_lengths: Any = None,
        label_lengths: Any = None,
        sample_weight: Any = None,
    ) -> Any:
        values = F.CTCLoss(
            F.swapaxes(pred, 0, 1) if self._layout == "NTC" else pred,
            F.swapaxes(label, 0, 1) if self._batch_axis else label,
            pred_lengths,
            label_lengths,
            use_data_lengths=pred_lengths is not None,
            use_label_lengths=label_lengths is not None,
            blank_label="last",
        )
        return _apply_weighting(F, values, self._weight, sample_weight)


class _WithMargin(Loss):
    def __init__(
        self, margin: float = 1, weight: float | None = None, batch_axis: int = 0, **kwargs: Any
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._margin = margin

    def _shortfall(self, F: Any, pred: Any, label: Any) -> Any:
        return F.relu(self._margin - pred * F.reshape_like(label, pred))


class HingeLoss(_WithMargin):
    """`max(0, margin - pred * label)`, for labels of -1 and 1."""

    def hybrid_forward(self, F: Any, pred: Any, label: Any, sample_weight: Any = None) -> Any:
        return self._row_means(F, self._shortfall(F, pred, label), sample_weight)


class SquaredHingeLoss(_WithMargin):
    """The square of `HingeLoss`'s values."""

    def hybrid_forward(self, F: Any, pred: Any, label: Any, sample_weight: Any = None) -> Any:
        return self._row_means(F, F.square(self._shortfall(F, pred, label)), sample_weight)


class TripletLoss(_WithMargin):
    """By how much the squared distance to `negative` fails to exceed `positive`'s by `margin`."""

    def hybrid_forward(self, F: Any, pred: Any, positive: Any, negative: Any) -> Any:
        near, far = (F.square(F.reshape_like(each, pred) - pred) for each in (positive, negative))
        gap = F.sum(near - far, axis=self._batch_axis, exclude=True)
        return _apply_weighting(F, F.relu(gap + self._margin), self._weight)


class PoissonNLLLoss(Loss):
    """The negative log-likelihood of counts, as one mean over the whole batch.

    `pred` is the logarithm of the rate, or not `from_logits`, the rate. `compute_full` adds
    Stirling's approximation of `log(target!)`.
    """

    def __init__(
        self,
        weight: float | None = None,
        from_logits: bool = True,
        batch_axis: int = 0,
        compute_full: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._from_logits, self._compute_full = from_logits, compute_full

    def hybrid_forward(
        self, F: Any, pred: Any, target: Any, sample_weight: Any = None, epsilon: float = 1e-8
    ) -> Any:
        target = F.reshape_like(target, pred)
        rate, log_rate = (F.exp(pred), pred) if self._from_logits else (pred, F.log(pred + epsilon))
        values = rate - target * log_rate
        if self._compute_full:
            count = F.maximum(target, 1)
            stirling = count * (F.log(count) - 1) + F.log(2 * math.pi * count) / 2
            values = values + stirling * (target > 1)
        return F.mean(_apply_weighting(F, values, self._weight, sample_weight))


class CosineEmbeddingLoss(Loss):
    """`1 - cosine` for pairs labelled 1, and `max(0, cosine - margin)` for those labelled -1."""

    def __init__(
        self, weight: float | None = None, batch_axis: int = 0, margin: float = 0, **kwargs: Any
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._margin = margin

    def hybrid_forward(
        self, F: Any, input1: Any, input2: Any, label: Any, sample_weight: Any = None
    ) -> Any:
        input1, label = F.reshape_like(input1, input2), F.reshape(label, (-1, 1))
        lengths = F.maximum(F.norm(input1, axis=-1) * F.norm(input2, axis=-1), _TINY)
        cosine = F.reshape(F.sum(input1 * input2, axis=-1) / lengths, (-1, 1))
        values = (label == 1) * (1 - cosine) + (label == -1) * F.relu(cosine - self._margin)
        return _apply_weighting(F, values, self._weight, sample_weight)


class SDMLLoss(Loss):
    """Smoothed deep metric learning: each row of `x1` should be nearest to its own row of `x2`.

    The other rows share `smoothing_parameter` of the target. It reads the batch size, so it takes
    arrays and no symbols.
    """

    def __init__(
        self,
        smoothing_parameter: float = 0.3,
        weight: float = 1.0,
        batch_axis: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self.kl_loss = KLDivLoss(from_logits=True)
        self.smoothing_parameter = smoothing_parameter

    def hybrid_forward(self, F: Any, x1: Any, x2: Any) -> Any:
        rows, smoothing = x1.shape[0], self.smoothing_parameter
        distances = F.sum(F.square(x1.expand_dims(1) - x2.expand_dims(0)), axis=2)
        own = F.eye(rows, dtype=x1.dtype)
        targets = own * (1 - smoothing) + (1 - own) * smoothing / (rows - 1)
        return self.kl_loss(F.log_softmax(-distances, axis=1), targets)
