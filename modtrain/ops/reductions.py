"""Operators that reduce axes. With none left, the result has shape (1,)."""

from collections.abc import Callable
from math import prod
from typing import ClassVar

import torch
from torch import Tensor

from ..errors import ShapeError
from .base import Operator, Types
from .dtypes import in_type_of
from .shapes import Shape, axis_of
from .table import register, register_variant


def _reduced(data: Shape, axes: Shape, keepdims: bool) -> Shape:
    if keepdims:
        return tuple(1 if axis in axes else size for axis, size in enumerate(data))
    return tuple(size for axis, size in enumerate(data) if axis not in axes) or (1,)


def _checked_axes(data: Shape, axes: Shape | None) -> Shape:
    named = tuple(axis_of(data, axis) for axis in axes or ())
    if len(set(named)) < len(named):
        raise ShapeError(f"axis {axes} names an axis of {data} twice")
    return named or tuple(range(len(data)))


class _Reduction(Operator):
    """Reduces `axis`, or with `exclude` all other axes; by default, every axis."""

    axis: Shape | None = None
    keepdims: bool = False
    exclude: bool = False

    function: ClassVar[Callable[..., Tensor]]

    def axes(self, rank: int) -> Shape:
        if not self.axis:
            return tuple(range(rank))
        named = [axis % rank for axis in self.axis]
        return tuple([axis for axis in range(rank) if (axis in named) != self.exclude])

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        _checked_axes(data, self.axis)
        return _reduced(data, self.axes(len(data)), self.keepdims)

    def forward(self, data: Tensor) -> Tensor:
        axes = self.axes(data.ndim)
        if not axes:  # To torch, no axes would mean all.
            return data
        output = torch.atleast_1d(self.function(data, axes, self.keepdims))
        return output if data.is_floating_point() else output.to(data.dtype)


class _Extreme(_Reduction):
    """The largest or smallest value along `axis`. Tied values each get the whole gradient."""

    def forward_training(self, data: Tensor) -> Tensor:
        axes = self.axes(data.ndim)
        if not axes or not data.requires_grad:
            return self.forward(data)
        values = data.detach()
        extreme = self.function(values, axes, True)
        # Zeros that carry the gradient. Subtracting infinities would not give zeros.
        carriers = torch.where((values == extreme) & values.isfinite(), data - values, 0)
        output = extreme + carriers.sum(axes, keepdim=True)
        return output if self.keepdims else torch.atleast_1d(output.squeeze(axes))


def _mean(data: Tensor, axes: Shape, keepdims: bool) -> Tensor:
    return (data if data.is_floating_point() else data.double()).mean(axes, keepdims)


def _prod(data: Tensor, axes: Shape, keepdims: bool) -> Tensor:
    for axis in reversed(axes):
        # Pair by pair: the gradient of torch.prod looks for zeros on the host.
        while (size := data.shape[axis]) > 1:
            first, second, odd = data.split((size // 2, size // 2, size % 2), axis)
            data = torch.cat((first * second, odd), axis)
    return data if keepdims else data.squeeze(axes)


def _nanprod(data: Tensor, axes: Shape, keepdims: bool) -> Tensor:
    return _prod(data.masked_fill(data.isnan(), 1), axes, keepdims)


register_variant(_Reduction, "prod", function=_prod)
register_variant(_Reduction, "nanprod", function=_nanprod)
register_variant(_Reduction, "nansum", function=torch.nansum)
register_variant(_Reduction, "sum sum_axis", function=torch.sum)
register_variant(_Reduction, "mean", function=_mean)
register_variant(_Extreme, "max max_axis", function=torch.amax)
register_variant(_Extreme, "min min_axis", function=torch.amin)


@register("norm")
class Norm(Operator):
    """The L1 or L2 norm of the values along `axis`."""

    ord: int = 2
    axis: Shape | None = None
    out_dtype: torch.dtype | None = None
    keepdims: bool = False

    def __post_init__(self) -> None:
        self.require(self.ord in (1, 2), "ord", "1 or 2")

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        return _reduced(data, _checked_axes(data, self.axis), self.keepdims)

    def output_types(self, common: torch.dtype | None) -> Types:
        return [self.out_dtype or common]

    def forward(self, data: Tensor) -> Tensor:
        values = data if data.is_floating_point() else data.float()
        norms = torch.linalg.vector_norm(values, self.ord, self.axis or None, self.keepdims)
        norms = in_type_of(data, norms) if self.out_dtype is None else norms.to(self.out_dtype)
        return torch.atleast_1d(norms)


def _as_values(positions: Tensor, data: Tensor) -> Tensor:
    # bfloat16 cannot tell 256 from 257.
    return positions.float() if data.dtype is torch.bfloat16 else positions.to(data.dtype)


class _Position(Operator):
    """Where the first largest or smallest value along `axis` stands, in the data's type."""

    axis: int | None = None
    keepdims: bool = False

    differentiable = False
    function: ClassVar[Callable[..., Tensor]]

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        axes = _checked_axes(data, None if self.axis is None else (self.axis,))
        return _reduced(data, axes, self.keepdims)

    def forward(self, data: Tensor) -> Tensor:
        return _as_values(torch.atleast_1d(self.function(data, self.axis, self.keepdims)), data)


register_variant(_Position, "argmax", function=torch.argmax)
register_variant(_Position, "argmin", function=torch.argmin)


@register("argmax_channel")
class ArgmaxChannel(Operator):
    """Where the first largest value along axis 1 stands."""

    differentiable = False

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        return _reduced(data, (axis_of(data, 1),), keepdims=False)

    def forward(self, data: Tensor) -> Tensor:
        return _as_values(data.argmax(1), data)


@register("moments")
class Moments(Operator):
    """The mean and the biased variance along `axes`."""

    axes: Shape | None = None
    keepdims: bool = False

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("output0", "output1")

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        return _reduced(data, _checked_axes(data, self.axes), self.keepdims)

    def forward(self, data: Tensor) -> tuple[Tensor, Tensor]:
        values = data if data.is_floating_point() else data.double()
        var, mean = torch.var_mean(values, self.axes or None, correction=0, keepdim=self.keepdims)
        return torch.atleast_1d(in_type_of(data, mean)), torch.atleast_1d(in_type_of(data, var))


@register("_np_cumsum", "cumsum")
class CumulativeSum(Operator):
    """The running total along `axis`; by default, along the flattened array."""

    axis: int | None = None
    dtype: torch.dtype | None = None

    arguments = ("a",)

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        if self.axis is None:
            return (prod(data),)
        axis_of(data, self.axis)
        return data

    def forward(self, data: Tensor) -> Tensor:
        data = data.flatten() if self.axis is None else data
        return data.cumsum(self.axis or 0, dtype=self.dtype or data.dtype)
