"""Operators that rearrange their input, and leave the values as they are."""

from math import prod
from typing import ClassVar

import torch
from torch import Tensor

from ..errors import ShapeError
from .base import Operator
from .shapes import Shape, agree, axis_of, check_rank, replaced
from .table import register, register_variant


def _count(sizes: Shape | list[int], value: int) -> int:
    """`sizes.count`, which torch 2.6 cannot trace."""
    return sum(size == value for size in sizes)


def resolve_reshape(data: Shape, codes: Shape, reverse: bool = False) -> Shape:
    """The shape that MXNet's reshape `codes` make of `data`.

    0 keeps a size, -1 takes what is left, -2 keeps all the remaining sizes, -3 joins two, and -4
    splits one into the next two codes. With `reverse`, both shapes are read from the right.
    """
    misfit = f"an input of shape {data} cannot be reshaped to {codes}"
    step = -1 if reverse else 1
    sizes, pending, result = list(data[::step]), list(codes[::step]), []
    while pending:
        code = pending.pop(0)
        taken = len(sizes) if code == -2 else 2 if code == -3 else 1
        used, sizes = sizes[:taken], sizes[taken:]
        if code > 0 or code == -1:
            result.append(code)
        elif code < -4 or len(used) < taken:
            raise ShapeError(misfit)
        elif code == -2:
            result += used
        elif code == -4:
            parts, pending = pending[:2], pending[2:]
            if len(parts) < 2 or 0 in parts or min(parts) < -1 or max(parts) < 0:
                raise ShapeError(misfit)
            parts = [used[0] // max(parts) if part == -1 else part for part in parts]
            if used[0] and prod(parts) != used[0]:
                raise ShapeError(misfit)
            result += parts
        else:
            result.append(prod(used))

    if _count(result, -1) > 1:
        raise ShapeError(misfit)
    if -1 in result:
        # Sizes of 0 on both sides cancel, so that (0, -1) needs no count of rows.
        others = [size for size in result if size != -1]
        cancels = _count(data, 0) == _count(others, 0)
        rest = prod([size or 1 for size in data]) // prod([size or 1 for size in others])
        if cancels and not rest:
            raise ShapeError(misfit)
        result[result.index(-1)] = rest if cancels else 0
    if prod(result) != prod(data):
        raise ShapeError(misfit)
    return tuple(result[::step])


@register("Reshape", "reshape")
class Reshape(Operator):
    """Gives the values another shape, written with the codes 0, -1, -2, -3 and -4."""

    shape: Shape = ()
    reverse: bool = False
    target_shape: Shape = ()
    keep_highest: bool = False

    def __post_init__(self) -> None:
        if not self.shape:  # The older spelling, in which 0 takes what is left.
            self.require(self.target_shape, "shape", "given")
            sizes = tuple(size or -1 for size in self.target_shape)
            self.shape, self.reverse = (0, *sizes[1:]) if self.keep_highest else sizes, False
        self.torch_reads_alike = all(size > 0 or size == -1 for size in self.shape)

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        return resolve_reshape(data, self.shape, self.reverse)

    def forward(self, data: Tensor) -> Tensor:
        if self.torch_reads_alike:
            return data.reshape(self.shape)
        return data.reshape(resolve_reshape(tuple(data.shape), self.shape, self.reverse))


@register("reshape_like")
class ReshapeLike(Operator):
    """Gives `lhs` the shape of `rhs`; or a range of its axes the sizes of a range of `rhs`'s."""

    lhs_begin: int | None = None
    lhs_end: int | None = None
    rhs_begin: int | None = None
    rhs_end: int | None = None

    arguments = ("lhs", "rhs")
    own_type = ("rhs",)

    def output_shape(self, lhs: Shape, rhs: Shape, *_: Shape) -> Shape:
        after = () if self.lhs_end is None else lhs[self.lhs_end :]
        shape = lhs[: self.lhs_begin or 0] + rhs[self.rhs_begin : self.rhs_end] + after
        if not shape or not agree((prod(shape),), (prod(lhs),)):
            raise ShapeError(f"an input of shape {lhs} cannot be reshaped to {shape}")
        return shape

    def forward(self, lhs: Tensor, rhs: Tensor) -> Tensor:
        return lhs.reshape(self.output_shape(tuple(lhs.shape), tuple(rhs.shape)))


@register("Flatten", "flatten")
class Flatten(Operator):
    """Joins all axes but the first."""

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        return (data[0], prod(data[1:]))

    def forward(self, data: Tensor) -> Tensor:
        return data.flatten(1) if data.ndim > 1 else data.unsqueeze(1)


@register("transpose")
class Transpose(Operator):
    """Puts the axes in the order of `axes`; by default, in reverse."""

    axes: Shape = ()

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        if not self.axes:
            return data[::-1]
        if sorted(axis_of(data, axis) for axis in self.axes) != list(range(len(data))):
            raise ShapeError(f"axes {self.axes} must name each axis of {data} once")
        return tuple(data[axis] for axis in self.axes)

    def forward(self, data: Tensor) -> Tensor:
        return data.permute(self.axes or tuple(range(data.ndim - 1, -1, -1)))


@register("SwapAxis", "swapaxes")
class SwapAxis(Operator):
    """Exchanges two axes."""

    dim1: int = 0
    dim2: int = 0

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        first, second = axis_of(data, self.dim1), axis_of(data, self.dim2)
        return replaced(replaced(data, first, data[second]), second, data[first])

    def forward(self, data: Tensor) -> Tensor:
        return data.transpose(self.dim1, self.dim2)


@register("expand_dims")
class ExpandDims(Operator):
    """Adds an axis of size 1."""

    axis: int

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        axis = axis_of(data, self.axis, new=True)
        return (*data[:axis], 1, *data[axis:])

    def data_shape(self, output: Shape) -> Shape | None:
        return replaced(output, self.axis) or None

    def forward(self, data: Tensor) -> Tensor:
        return data.unsqueeze(self.axis)


@register("squeeze")
class Squeeze(Operator):
    """Drops the axes in `axis`, which must have size 1; by default, all such axes."""

    axis: Shape | None = None

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        if self.axis is None:
            return tuple(size for size in data if size != 1) or (1,)
        axes = {axis_of(data, axis) for axis in self.axis}
        if len(axes) < len(self.axis) or any(data[axis] > 1 for axis in axes):
            raise ShapeError(f"axis {self.axis} must name distinct axes of size 1 in {data}")
        return tuple(size for axis, size in enumerate(data) if axis not in axes) or (1,)

    def forward(self, data: Tensor) -> Tensor:
        return torch.atleast_1d(data.squeeze() if self.axis is None else data.squeeze(self.axis))


@register("reverse", "flip")
class Reverse(Operator):
    """Reverses the order of the values along each of `axis`."""

    axis: Shape

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        if len({axis_of(data, axis) for axis in self.axis}) < len(self.axis):
            raise ShapeError(f"axis {self.axis} names an axis of {data} twice")
        return data

    def forward(self, data: Tensor) -> Tensor:
        return data.flip(self.axis)


class _Blocks(Operator):
    """Moves values between channels and square blocks of pixels. Channels vary fastest."""

    block_size: int

    to_space: ClassVar[bool]

    def __post_init__(self) -> None:
        self.require(self.block_size > 0, "block_size", "positive")

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        check_rank(data, 4)
        (rows, channels, height, width), side = data, self.block_size
        if channels % side**2 if self.to_space else height % side or width % side:
            raise ShapeError(f"shape {data} does not divide into blocks of {side} by {side}")
        if self.to_space:
            return (rows, channels // side**2, height * side, width * side)
        return (rows, channels * side**2, height // side, width // side)

    def forward(self, data: Tensor) -> Tensor:
        side = self.block_size
        if self.to_space:
            blocks = data.unflatten(1, (side, side, -1)).permute(0, 3, 4, 1, 5, 2)
        else:
            blocks = data.unflatten(3, (-1, side)).unflatten(2, (-1, side))
            blocks = blocks.permute(0, 3, 5, 1, 2, 4)
        return blocks.reshape(self.output_shape(tuple(data.shape)))


register_variant(_Blocks, "depth_to_space", to_space=True)
register_variant(_Blocks, "space_to_depth", to_space=False)
