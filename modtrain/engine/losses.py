"""The loss of a PyTorch or Flax model, as far as that does not depend on the framework."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch

from ..errors import ShapeError
from ..symbol.outline import Shape
from .shape_plan import differ_by_unit_axes

_NAMES = ("cross_entropy", "mse")


@dataclass(frozen=True)
class LossSpec:
    """A name, or `function(outputs, *labels)`. Either is a mean over a device's rows.

    A named loss is between the model's first output and its one label.
    """

    function: str | Callable[..., Any]
    ignore_label: int | None = None
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        if isinstance(self.function, type):
            raise TypeError(f"expected a loss, but got a class: write {self.function.__name__}()")
        if not callable(self.function) and self.function not in _NAMES:
            raise ValueError(
                f"loss must be a function or one of {_NAMES}, but is {self.function!r}"
            )
        has_options = self.ignore_label is not None or self.label_smoothing
        if has_options and self.function != "cross_entropy":
            raise ValueError("ignore_label and label_smoothing need loss='cross_entropy'")
        if not 0 <= self.label_smoothing <= 1:
            raise ValueError(f"label_smoothing must be from 0 to 1, but is {self.label_smoothing}")

    def label_shapes(self, given: Sequence[Shape], output: Shape, usual_axis: int) -> list[Shape]:
        """The shapes in which the loss takes labels of the `given` ones."""
        if callable(self.function):
            # Either shape of one value a row could broadcast against the other, unnoticed.
            return [
                (output if output == (*shape[:1], 1) else shape[:1])
                if shape[1:] in ((), (1,))
                else shape
                for shape in given
            ]
        if len(given) != 1:
            raise ShapeError(f"loss={self.function!r} takes one label, but there are {len(given)}")
        if _alike(given[0], output) and (self.function == "mse" or 1 not in output[1:][-1:]):
            return [output]
        if self.function == "cross_entropy" and len(output) > 1:
            for axis in (usual_axis, -usual_axis):
                if _alike(given[0], shape := _without(output, axis)):
                    return [shape]
        wanted = "its shape" if self.function == "mse" else "its shape less the class axis"
        raise ShapeError(
            f"loss={self.function!r} got the output {output} and the label {given[0]}, which "
            f"should have {wanted}"
        )

    def takes_indices(self, label: Shape, output: Shape) -> bool:
        """Whether a label of one of `label_shapes` holds classes, and not their probabilities."""
        return self.function == "cross_entropy" and len(label) < len(output)


def class_axis(label: Shape, output: Shape, usual_axis: int) -> int:
    """The framework's `usual_axis`, 1 or -1, unless only the other end fits the labels."""
    fits = label == output or label == _without(output, usual_axis)
    return (usual_axis if fits else -usual_axis) % len(output)


class LossTerm:
    """One device's part in the loss of a batch.

    The loss is the mean of the devices' `value`s under their `weight`s, so a backward pass starts
    from its `share` of those.
    """

    def __init__(
        self, device: torch.device, count: int, labels: torch.Tensor | None, loss: LossSpec
    ):
        self.value = torch.full((), math.nan, device=device)
        self.share = torch.ones((), device=device)
        self._count, self._ignored = count, loss.ignore_label
        self._labels = None if loss.ignore_label is None else labels
        self._fraction = 1.0

    def weight(self) -> float | torch.Tensor:
        """What the value is a mean over: rows, or labels that are not ignored."""
        if self._labels is None or self._ignored is None:
            return self._count
        return (self._labels != self._ignored).sum(dtype=torch.float64)


def share_out(terms: Sequence[LossTerm]) -> float | torch.Tensor:
    """Give each term its share, and return the weight of all. No GPU is waited for."""
    if terms[0]._labels is None:
        count = sum([term._count for term in terms])
        for term in terms:
            if (fraction := term._count / count) != term._fraction:
                term.share.fill_(fraction)
                term._fraction = fraction
        return count
    weights = [torch.as_tensor(term.weight()).to(terms[0].share.device) for term in terms]
    total = reduce(torch.add, weights)
    divisor = total.clamp(min=1)
    for term, weight in zip(terms, weights, strict=True):
        term.share.copy_(weight / divisor)
    return total


def _alike(first: Shape, second: Shape) -> bool:
    """Whether they have as many rows, and differ at most by axes of size one."""
    return first[:1] == second[:1] and differ_by_unit_axes(first[1:], second[1:])


def _without(shape: Shape, axis: int) -> Shape:
    axis %= len(shape)
    return shape[:axis] + shape[axis + 1 :]
