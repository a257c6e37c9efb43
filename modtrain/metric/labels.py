"""Matching labels to predictions, and checking class indices without waiting for a GPU."""

import functools
from collections.abc import Collection, Hashable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._cuda import to_device
from ..errors import LabelError, ShapeError

__all__: list[str] = []

# The label values that a model ignores: in all its labels, or by the label's name.
Ignored = Collection[float] | Mapping[str, Collection[float]]

# What the model ignores, and whether its outputs are logits and not probabilities: for built-in
# metrics that are reached through a script's own `update`.
about_model: ContextVar[tuple[Ignored, bool]] = ContextVar("about_model", default=((), False))


class Labels(NamedTuple):
    """One shard of one label input. -1 and the values in `ignored` stand for no class."""

    values: Tensor
    name: str | int
    metric: str
    ignored: Collection[float]
    of_logits: bool = False
    known_axes: dict[Any, int] | None = None
    """Where the metric has found the classes before, by label."""

    @property
    def place(self) -> str:
        return f"metric {self.metric!r}: label {self.name!r}"

    def mismatch(self, pred: Tensor, advice: str) -> ShapeError:
        return ShapeError(
            f"{self.place} has shape {tuple(self.values.shape)}, but its predictions have "
            f"{tuple(pred.shape)}. {advice}"
        )

    def paired_with(self, pred: Tensor) -> Tensor:
        """The labels in the shape and on the device of `pred`, element for element."""
        values = self.values
        if values.shape != pred.shape:
            is_flat = values.squeeze().ndim <= 1 or pred.squeeze().ndim <= 1
            if values.numel() != pred.numel() or not (is_flat or len(values) == len(pred)):
                raise self.mismatch(pred, "Each predicted value needs a label of its own.")
            values = values.reshape(pred.shape)
        return move(values, pred)

    def class_axis(self, pred: Tensor, axis: int, default: int = 1) -> int:
        """`axis`, unless it is the metric's `default` and only the other end fits the labels.

        Where both fit, as in a batch with as many tokens as classes, it is the one that last did.
        """
        if axis != default or pred.ndim < 3:
            return axis
        wanted, fitting = [size for size in self.values.shape if size != 1], []
        for candidate in (axis, -axis):
            rest = list(pred.shape)
            if rest.pop(candidate) > 1 and [size for size in rest if size != 1] == wanted:
                fitting.append(candidate)
        known = {} if self.known_axes is None else self.known_axes
        if len(fitting) == 1:
            known[self.name] = fitting[0]
        return known.get(self.name, axis) if fitting else axis

    def per_score_vector(self, pred: Tensor, axis: int) -> Tensor:
        """The labels in the shape that `pred` has without its axis of classes."""
        if not -pred.ndim <= axis < pred.ndim:
            raise self.mismatch(pred, f"Expected a score for each class along axis {axis}.")
        shape = list(pred.shape)
        classes = shape.pop(axis)
        if self.values.numel() * classes != pred.numel():
            raise self.mismatch(
                pred,
                f"With {classes} classes along axis {axis}, that takes labels of shape "
                f"{tuple(shape)}. If the classes lie on another axis, give the metric that axis.",
            )
        return self.values if list(self.values.shape) == shape else self.values.reshape(shape)

    def are_soft(self, pred: Tensor, axis: int) -> bool:
        """Whether these are a probability for each class, in place of class indices."""
        has_classes = pred.ndim > 1 and -pred.ndim <= axis < pred.ndim and pred.shape[axis] > 1
        return has_classes and self.values.shape == pred.shape

    def hardened(self, pred: Tensor, axis: int) -> "Labels":
        """With the likeliest class for each row of soft labels."""
        if not self.are_soft(pred, axis):
            return self
        return self._replace(values=self.values.float().argmax(axis), ignored=())


def paired_outputs(outputs: Mapping[str, Any], labels: int) -> list[Any]:
    """Those of a network's that go with this many labels. Further ones are its features, say."""
    scores = [output for name, output in outputs.items() if name != "loss"]
    return (scores or list(outputs.values()))[: labels or None]


class RangeCheck:
    """Finds class indices that are out of range: on the host at once, on a GPU at `finish`."""

    def __init__(self) -> None:
        self._extremes: dict[tuple[Hashable, str, int, int], tuple[Tensor, Tensor]] = {}
        """The least and the greatest value, by where they lie and what they have to keep to."""

    def watch(self, values: Tensor, classes: int, labels: Labels) -> None:
        """Check `values`, in which every ignored label has become -1."""
        self._watch(values, classes, labels.place, -1)

    def watch_predictions(self, values: Tensor, classes: int, labels: Labels) -> None:
        self._watch(values, classes, f"metric {labels.metric!r}: a prediction", 0)

    def _watch(self, values: Tensor, classes: int, place: str, lowest: int) -> None:
        low, high = torch.aminmax(values)
        if values.is_cpu:
            _check_range(low.item(), high.item(), classes, place, lowest)
        else:
            self.defer(low, high, classes, place, lowest)

    def defer(self, low: Tensor, high: Tensor, classes: int, place: str, lowest: int = -1) -> None:
        key = low.device, place, classes, lowest
        if seen := self._extremes.get(key):
            low, high = torch.minimum(seen[0], low), torch.maximum(seen[1], high)
        self._extremes[key] = low, high

    def finish(self) -> None:
        extremes, self._extremes = self._extremes, {}
        for (_, place, classes, lowest), (low, high) in extremes.items():
            _check_range(low.item(), high.item(), classes, place, lowest)


def _check_range(low: float, high: float, classes: int, place: str, lowest: int) -> None:
    if low >= lowest and high < classes:
        return
    raise LabelError(
        f"{place} holds {low if high < classes else high:.10g}, but with {classes} classes an "
        f"index lies in 0 to {classes - 1}. Check the number of classes and that labels start "
        "at 0; a label to be ignored is -1 or the ignore_label."
    )


def few_indices(values: Tensor, classes: int) -> list[float] | None:
    """A few class indices on the host as a list, if all are in range; else None.

    Beside a small model's step the fixed cost of a kernel shows, and a list has a fraction of it.
    """
    shape = values.shape
    is_column = len(shape) == 1 or shape[1:] == (1,)
    if not (is_column and 0 < shape[0] <= 256 and classes <= 1024 and values.is_cpu):
        return None
    indices = (values if len(shape) == 1 else values[:, 0]).tolist()
    return indices if _indices_below(classes).issuperset(indices) else None


@functools.lru_cache(maxsize=16)
def _indices_below(classes: int) -> frozenset[int]:
    return frozenset(range(classes))


def ignored_in(name: str | int, ignored: Ignored) -> Collection[float]:
    """What is ignored in one label; in a label known only by its position, what any ignores."""
    if not isinstance(ignored, Mapping):
        return ignored
    return ignored.get(name, ()) if isinstance(name, str) else set().union(*ignored.values())


def mark_ignored(values: Tensor, ignored: Collection[float]) -> Tensor:
    """`values` in a signed type, with -1 for each one that is ignored."""
    if not values.is_floating_point():
        values = values.long()
    for value in ignored:
        if value != -1:
            values = values.masked_fill(values == value, -1)
    return values


def move(values: Tensor, to: Tensor) -> Tensor:
    """`values` on the device of `to`, without waiting for a GPU that receives them."""
    return values if values.device == to.device else to_device(values, to.device)
