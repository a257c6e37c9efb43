"""The named losses in PyTorch, and what PyTorch's own losses are a mean over."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ....symbol.labels import ClassLabel
from ...losses import LossSpec, LossTerm, class_axis

_OVER_CLASSES = (F.cross_entropy, F.nll_loss)
_OVER_ELEMENTS = (
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.kl_div, F.poisson_nll_loss),
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits, F.gaussian_nll_loss),
    *(F.soft_margin_loss, F.hinge_embedding_loss, F.margin_ranking_loss),
)
_OVER_ROWS = (
    *(F.multi_margin_loss, F.multilabel_margin_loss, F.multilabel_soft_margin_loss, F.ctc_loss),
    *(F.cosine_embedding_loss, F.triplet_margin_loss),
)
_LOSSES = (*_OVER_CLASSES, *_OVER_ELEMENTS, *_OVER_ROWS)
_PARAMETERS = {loss: tuple(inspect.signature(loss).parameters) for loss in _LOSSES}

# A shard's class weights may add up to 0. PyTorch's mean is then NaN, while with label smoothing
# its sum still counts towards the batch's.
_LEAST_WEIGHT = 1e-12


def built_in_loss(loss: LossSpec, output: Tensor, label: Tensor) -> LossTerm:
    output = output if output.dtype is torch.float64 else output.float()
    if loss.function == "mse":
        return LossTerm(F.mse_loss(output, label.to(output.dtype)), output.numel(), {})
    if class_axis(tuple(label.shape), tuple(output.shape), 1) != 1:
        output, label = output.flatten(0, -2), label.flatten()
    smoothing, ignored = loss.label_smoothing, loss.ignore_label
    if label.ndim == output.ndim or ignored is None:
        label = label.to(output.dtype if label.ndim == output.ndim else torch.int64)
        value = F.cross_entropy(output, label, label_smoothing=smoothing)
        return LossTerm(value, output.numel() // output.shape[1], {})
    count = (label != ignored).sum()
    total = F.cross_entropy(
        output, label.long(), ignore_index=ignored, reduction="sum", label_smoothing=smoothing
    )
    return LossTerm(total / count.clamp(min=1), count, {})


def is_pytorchs_own(loss: Any) -> bool:
    """Whether it is one of those that `WeightFinder` knows, as a function or as a layer."""
    if isinstance(loss, nn.Module):
        return (
            type(loss).__module__ == nn.MSELoss.__module__ and "Distance" not in type(loss).__name__
        )
    return any(loss is each for each in _LOSSES)


def in_range(values: Tensor, label: ClassLabel) -> Tensor:
    """`values`, with some class for each that is out of range. `LabelCheck` reports those.

    Left as they are, they would bring a GPU down.
    """
    classes = values.clamp(0, label.classes - 1)
    return classes if label.ignored is None else values.where(values == label.ignored, classes)


class WeightFinder(TorchFunctionMode):
    """Notes the calls of PyTorch's losses, which is how Hugging Face's models compute theirs."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[Callable[..., Any], dict[str, Any], Tensor]] = []

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in _PARAMETERS:
            return function(*args, **(kwargs or {}))
        given = dict(zip(_PARAMETERS[function], args, strict=False)) | (kwargs or {})
        is_weighted = given.get("weight") is not None and _is_reduced_by(given, "mean")
        if is_weighted and isinstance(total := _weight(function, given, 0), Tensor):
            summed = function(**given | {"reduction": "sum"})
            result = summed / total.to(summed.dtype)
        else:
            result = function(*args, **(kwargs or {}))
        self._calls.append((function, given, result))
        return result

    def weight_of(self, value: Tensor, rows: int) -> float | Tensor | None:
        """That of the call that gave `value`; or of the one cross-entropy that is a part of it."""
        for function, given, result in self._calls:
            if result is value:
                return None if _is_reduced_by(given, "sum") else _weight(function, given, rows)
        over_classes = [call for call in self._calls if call[0] in _OVER_CLASSES]
        if len(over_classes) == 1 and _is_reduced_by(over_classes[0][1], "mean"):
            return _weight(*over_classes[0][:2], rows)
        return rows


def _weight(function: Any, given: dict[str, Any], rows: int) -> float | Tensor:
    if function in _OVER_ROWS or not _is_reduced_by(given, "mean"):
        return rows
    scores, target, weight = *list(given.values())[:2], given.get("weight")
    if function in (F.mse_loss, F.l1_loss) and weight is not None:
        return weight.detach().sum(dtype=torch.float64).clamp(min=_LEAST_WEIGHT)
    if function in _OVER_ELEMENTS:
        return max(scores.numel(), target.numel())
    if target.is_floating_point():
        return scores.numel() // scores.shape[min(1, scores.ndim - 1)]
    counts = target != given.get("ignore_index", -100)
    if weight is None:
        return counts.sum()
    weights = weight.detach()[target.long() * counts] * counts
    return weights.sum(dtype=torch.float64).clamp(min=_LEAST_WEIGHT)


def _is_reduced_by(given: dict[str, Any], reduction: str) -> bool:
    if given.get("size_average") is False:
        return reduction == "sum"
    return given.get("reduction", "mean") == reduction
