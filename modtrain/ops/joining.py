"""Operators that join their inputs, or make one larger by repeating or padding it."""

from collections.abc import Sequence
from math import prod
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import ShapeError
from .base import Operator, Shapes, Variadic
from .shapes import Shape, agree, axis_of, check_rank, merge, replaced
from .table import register, register_variant


@register("Concat", "concat")
class Concat(Variadic):
    """Joins its inputs along axis `dim`."""

    dim: int = 1

    def infer(self, shapes: Sequence[Shape | None]) -> tuple[Shapes, Shapes]:
        """The inputs share all other sizes, so each also tells the others'."""
        inputs, (output,) = super().infer(shapes)
        if output is not None:
            inputs = [merge(each, replaced(output, self.dim, 0)) for each in inputs]
        return inputs, [output]

    def output_shape(self, data: Shape, *others: Shape) -> Shape:
        common = replaced(data, self.dim, 0)
        for position, shape in enumerate(others, 1):
            if not agree(shape, common):
                raise ShapeError(
                    f"input {position} has shape {shape}, but input 0 has {data}, "
                    f"and they may differ only along axis {self.dim}"
                )
            common = merge(common, replaced(shape, self.dim, 0)) or common
        sizes = [shape[self.dim] for shape in (data, *others)]
        return replaced(common, self.dim, sum(sizes) if all(sizes) else 0)

    def forward(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, self.dim)


# The open ones are the first layer's input weights, one for each direction.
register_variant(Concat, "_rnn_param_concat", open_sizes_are_equal=True)


@register("stack")
class Stack(Variadic):
    """Joins inputs of one shape along a new axis."""

    axis: int = 0

    def expected_shapes(self, data: Shape) -> dict[str, Shape]:
        return dict.fromkeys(self.inputs, data)

    def output_shape(self, data: Shape, *others: Shape) -> Shape:
        for shape in others:
            data = merge(data, shape) or data
        axis = axis_of(data, self.axis, new=True)
        return (*data[:axis], self.num_args, *data[axis:])

    def forward(self, *parts: Tensor) -> Tensor:
        return torch.stack(parts, self.axis)


@register("tile")
class Tile(Operator):
    """Repeats the whole array `reps` times along its last axes."""

    reps: Shape

    def __post_init__(self) -> None:
        self.require(min(self.reps, default=1) > 0, "reps", "positive")

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        extra = len(self.reps) - len(data)
        pairs = zip((1,) * extra + data, (1,) * -extra + self.reps, strict=True)
        return tuple(size * times for size, times in pairs)

    def forward(self, data: Tensor) -> Tensor:
        return data.tile(self.reps)


@register("repeat")
class Repeat(Operator):
    """Repeats each value along `axis`; by default, in the flattened array."""

    repeats: int
    axis: int | None = None

    def __post_init__(self) -> None:
        self.require(self.repeats > 0, "repeats", "positive")

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        if self.axis is None:
            return (prod(data) * self.repeats,)
        return replaced(data, self.axis, data[axis_of(data, self.axis)] * self.repeats)

    def forward(self, data: Tensor) -> Tensor:
        return data.repeat_interleave(self.repeats, self.axis)


class _Stretch(Operator):
    def sizes(self, data: Shape, *others: Shape) -> list[tuple[int, int]]:
        """The axes to stretch, each with its new size."""
        raise NotImplementedError

    def output_shape(self, data: Shape, *others: Shape) -> Shape:
        shape = data
        for axis, size in self.sizes(data, *others):
            if size < 0 or (size and data[axis_of(data, axis)] not in (0, 1, size)):
                raise ShapeError(f"axis {axis} of shape {data} cannot be broadcast to {size}")
            shape = replaced(shape, axis, size)
        return shape

    def forward(self, *tensors: Tensor) -> Tensor:
        return tensors[0].expand(self.output_shape(*[tuple(each.shape) for each in tensors]))


@register("broadcast_to")
class BroadcastTo(_Stretch):
    """Repeats the values along axes of size 1 to fill `shape`, in which 0 keeps a size."""

    shape: Shape = ()

    def sizes(self, data: Shape, *_: Shape) -> list[tuple[int, int]]:
        check_rank(data, len(self.shape))
        return [(axis, size) for axis, size in enumerate(self.shape) if size]


@register("broadcast_axis", "broadcast_axes")
class BroadcastAxis(_Stretch):
    """Repeats the values along each of `axis`, from size 1 to its `size`."""

    axis: Shape = ()
    size: Shape = ()

    def __post_init__(self) -> None:
        self.require(len(self.size) == len(self.axis), "size", "as long as axis")

    def sizes(self, data: Shape, *_: Shape) -> list[tuple[int, int]]:
        return list(zip(self.axis, self.size, strict=True))


@register("broadcast_like")
class BroadcastLike(_Stretch):
    """Repeats `lhs` to the shape of `rhs`, or along `lhs_axes` to the sizes of its `rhs_axes`."""

    lhs_axes: Shape | None = None
    rhs_axes: Shape | None = None

    arguments = ("lhs", "rhs")
    own_type = ("rhs",)

    def __post_init__(self) -> None:
        paired = len(self.lhs_axes or ()) == len(self.rhs_axes or ())
        self.require(paired, "rhs_axes", "as long as lhs_axes")

    def sizes(self, data: Shape, *others: Shape) -> list[tuple[int, int]]:
        like = others[0]
        if not (self.lhs_axes and self.rhs_axes):
            check_rank(like, len(data), name="rhs")
            return list(enumerate(like))
        pairs = zip(self.lhs_axes, self.rhs_axes, strict=True)
        return [(ours, like[axis_of(like, theirs)]) for ours, theirs in pairs]


@register("Pad", "pad")
class Pad(Operator):
    """Pads the spatial axes of images or volumes. `pad_width` has two sizes for every axis."""

    mode: Literal["constant", "edge", "reflect"]
    pad_width: Shape
    constant_value: float = 0.0

    def __post_init__(self) -> None:
        widths = self.pad_width
        is_valid = len(widths) in (8, 10) and min(widths) >= 0 and not any(widths[:4])
        self.require(is_valid, "pad_width", "8 or 10 sizes, of which the first 4 are 0")
        self.pairs = list(zip(widths[::2], widths[1::2], strict=True))
        self.last_axis_first = [size for pair in self.pairs[:1:-1] for size in pair]

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        check_rank(data, len(self.pairs))
        axes = list(zip(data, self.pairs, strict=True))
        if self.mode == "reflect" and any(0 < size <= max(pair) for size, pair in axes):
            raise ShapeError(f"shape {data} is too small to be reflected by {self.pad_width}")
        return tuple(size and size + sum(pair) for size, pair in axes)

    def forward(self, data: Tensor) -> Tensor:
        if self.mode == "constant":
            return F.pad(data, self.last_axis_first, value=self.constant_value)
        return F.pad(data, self.last_axis_first, "replicate" if self.mode == "edge" else "reflect")
