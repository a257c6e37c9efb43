"""Everything that follows from the shapes of one device's inputs."""

from dataclasses import dataclass, field
from functools import cached_property

import torch

from ..symbol.labels import ClassLabel
from ..symbol.outline import Shape
from ..symbol.rows import RowFlow


@dataclass(frozen=True)
class ShapePlan:
    inputs: dict[str, Shape]
    """Data and labels as the graph takes them, labels that no batch gave included."""
    states: dict[str, Shape]
    """Parameters and auxiliary states."""
    outputs: tuple[Shape, ...]
    rows: RowFlow
    class_labels: tuple[ClassLabel, ...]
    activations: int
    """How many elements a forward pass computes."""
    batch_rows: int
    carried: tuple[str, ...] = ()
    """The inputs that keep their values from batch to batch."""
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    """The inputs that are not read as float32, and the parameters that are not kept so."""
    loss_indices: tuple[ClassLabel, ...] = ()
    """The labels that a loss of the user's own reads as class indices."""
    reshapes_labels: bool = False
    """Whether such a loss cannot take the labels in the shapes that they come in."""
    trees: tuple[str, ...] = ()
    """The inputs that are more than one array, and so have no buffer."""

    @cached_property
    def checked_labels(self) -> tuple[ClassLabel, ...]:
        """Those that have a range to keep to."""
        return self.class_labels + self.loss_indices


def differ_by_unit_axes(first: Shape, second: Shape) -> bool:
    """Whether the shapes are the same but for axes of size one, as (N,) and (N, 1) are."""
    return [size for size in first if size != 1] == [size for size in second if size != 1]


def channels_last(shape: Shape) -> Shape:
    """The strides at which axis 1 is the innermost, and the others keep their order."""
    strides, step = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=lambda axis: (axis != 1, -axis)):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)
