"""The loss of a PyTorch or Flax model, as far as that does not depend on the framework."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

from .._trees import branches
from ..errors import ShapeError
from ..symbol.outline import Shape
from .outputs import named_outputs
from .shape_plan import differ_by_unit_axes

_NAMES = ("cross_entropy", "mse", "model")
_WEIGHTS = ("rows", "sum")


@dataclass(frozen=True)
class LossSpec:
    """A name, or `function(outputs, *labels)`. `weight` is `Module`'s `loss_weight`.

    "cross_entropy" and "mse" are between the model's first output and its one label.
    """

    function: str | Callable[..., Any]
    ignore_label: int | None = None
    label_smoothing: float = 0.0
    weight: str | Callable[..., Any] | None = None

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
        if self.weight is not None and self.is_built_in:
            raise ValueError(f"loss={self.function!r} knows its weight, and takes no loss_weight")
        if not (self.weight is None or callable(self.weight) or self.weight in _WEIGHTS):
            raise ValueError(
                f"loss_weight must be a function or one of {_WEIGHTS}, but is {self.weight!r}"
            )

    @property
    def is_models_own(self) -> bool:
        return isinstance(self.function, str) and self.function == "model"

    @property
    def is_built_in(self) -> bool:
        return isinstance(self.function, str) and not self.is_models_own

    def label_shapes(self, given: Sequence[Shape], output: Shape, usual_axis: int) -> list[Shape]:
        """The shapes in which labels of the `given` ones fit the first `output`."""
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


class LossTerm(NamedTuple):
    """The loss of some rows."""

    value: Any
    weight: Any
    """What it is a mean over, as a number or a scalar array; or None, if it is a sum."""
    parts: Mapping[str, Any]
    """What else the loss returned, to be logged."""


def split_loss(returned: Any) -> tuple[Any, dict[str, Any]] | None:
    """The value to train on and the other scalars, in what a loss returned. None if there is none.

    That is a scalar, something with a `loss`, a dict of losses to add up, or a tuple with one.
    """
    if (children := branches(returned)) is None:
        returned = getattr(returned, "loss", returned)
        return (returned, {}) if _is_one_value(returned) else None
    scalars = {name: array for name, array in named_outputs(returned) if not array.shape}
    if _is_one_value(value := children.get("loss", ())):
        numbers = {str(key): each for key, each in children.items() if isinstance(each, Real)}
        return value, {n: v for n, v in (scalars | numbers).items() if n != "loss"}
    if isinstance(returned, Mapping) and scalars:
        first, *others = scalars.values()
        return sum(others, first), scalars
    if isinstance(returned, tuple) and len(scalars) == 1:
        return scalars.popitem()[1], {}
    return None


def no_scalar(returned: Any, source: str) -> ShapeError:
    """The error for what `split_loss` found no value in."""
    shapes = [tuple(array.shape) for _, array in named_outputs(returned)]
    found = f"the shape {', '.join(map(str, shapes[:4]))}" if shapes else "no array"
    return ShapeError(
        f"{source} must return a scalar, something with a .loss, or a dict of losses, but "
        f"returned {found}"
    )


def _is_one_value(value: Any) -> bool:
    return tuple(getattr(value, "shape", (0,))) in ((), (1,))


def _alike(first: Shape, second: Shape) -> bool:
    """Whether they have as many rows, and differ at most by axes of size one."""
    return first[:1] == second[:1] and differ_by_unit_axes(first[1:], second[1:])


def _without(shape: Shape, axis: int) -> Shape:
    axis %= len(shape)
    return shape[:axis] + shape[axis + 1 :]
