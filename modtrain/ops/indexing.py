"""Operators that take indices, which may be floats. No index can reach outside an array."""

from collections.abc import Sequence
from math import prod
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import ShapeError
from .attributes import Hint
from .base import Operator, Shapes, Types
from .shapes import Shape, agree, axis_of, check_rank, merge, replaced
from .table import register


def _within(indices: Tensor, size: int, mode: str = "clip") -> Tensor:
    return indices.long().clamp(0, size - 1) if mode == "clip" else indices.long() % size


@register("Embedding")
class Embedding(Operator):
    """Looks up a row of `weight` for each index. One out of range takes the nearest row."""

    input_dim: int
    output_dim: int
    dtype: torch.dtype = torch.float32
    sparse_grad: Hint = None

    arguments = ("data", "weight")
    own_type = ("data",)

    def __post_init__(self) -> None:
        self.require(self.input_dim > 0, "input_dim", "positive")
        self.require(self.output_dim > 0, "output_dim", "positive")

    def expected_shapes(self, data: Shape) -> dict[str, Shape]:
        return {"weight": (self.input_dim, self.output_dim)}

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        return (*data, self.output_dim)

    @property
    def usual_type(self) -> torch.dtype:
        return self.dtype

    def output_types(self, common: torch.dtype | None) -> Types:
        return [common]

    def forward(self, data: Tensor, weight: Tensor) -> Tensor:
        rows = F.embedding(_within(data, self.input_dim), weight)
        return rows if self.dtype is torch.float32 else rows.to(self.dtype)


@register("pick", "choose_element_0index")
class Pick(Operator):
    """Takes one value along `axis` for each index."""

    axis: int = -1
    keepdims: bool = False
    mode: Literal["clip", "wrap"] = "clip"

    arguments = ("data", "index")
    own_type = ("index",)

    def expected_shapes(self, data: Shape) -> dict[str, Shape]:
        return {"index": replaced(data, self.axis) or (1,)}

    def also_takes(self, shape: Shape, data: Shape) -> bool:
        return agree(shape, replaced(data, self.axis, 1))

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        return replaced(data, self.axis, 1) if self.keepdims else replaced(data, self.axis) or (1,)

    def forward(self, data: Tensor, index: Tensor) -> Tensor:
        shape = list(data.shape)
        size, shape[self.axis] = shape[self.axis], 1
        picked = data.gather(self.axis, _within(index, size, self.mode).reshape(shape))
        return picked if self.keepdims or data.ndim == 1 else picked.squeeze(self.axis)


@register("one_hot")
class OneHot(Operator):
    """A row of `off_value` for each index, with `on_value` at the index if that is in range."""

    depth: int
    on_value: float = 1.0
    off_value: float = 0.0
    dtype: torch.dtype = torch.float32

    arguments = ("indices",)
    differentiable = False

    def __post_init__(self) -> None:
        self.require(self.depth > 0, "depth", "positive")

    def output_shape(self, indices: Shape, *_: Shape) -> Shape:
        return (*indices, self.depth)

    def forward(self, indices: Tensor) -> Tensor:
        is_on = indices.long().unsqueeze(-1) == torch.arange(self.depth, device=indices.device)
        wide = torch.float64 if self.dtype.itemsize > 4 else torch.float32
        off = torch.full_like(is_on, self.off_value, dtype=wide)
        return off.masked_fill(is_on, self.on_value).to(self.dtype)


@register("take")
class Take(Operator):
    """The slices along `axis` at `indices`. `mode` says what an index out of range does."""

    axis: int = 0
    mode: Literal["raise", "wrap", "clip"] = "clip"

    arguments = ("a", "indices")
    own_type = ("indices",)

    @property
    def runs_on_host(self) -> bool:
        return self.mode == "raise"

    def output_shape(self, data: Shape, indices: Shape, *_: Shape) -> Shape:
        return replaced(data, self.axis, *indices)

    def forward(self, data: Tensor, indices: Tensor) -> Tensor:
        size = data.shape[self.axis]
        if self.mode == "raise" and len(stray := indices[(indices < -size) | (indices >= size)]):
            raise IndexError(f"take got the index {stray[0]:g} for an axis of size {size}")
        taken = data.index_select(self.axis, _within(indices, size, self.mode).flatten())
        return taken.unflatten(self.axis, indices.shape)


@register("batch_take")
class BatchTake(Operator):
    """One value of each row of a matrix."""

    arguments = ("a", "indices")
    own_type = ("indices",)

    def expected_shapes(self, data: Shape) -> dict[str, Shape]:
        check_rank(data, 2, name="a")
        return {"indices": data[:1]}

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        return data[:1]

    def forward(self, data: Tensor, indices: Tensor) -> Tensor:
        return data.gather(1, _within(indices, data.shape[1]).unsqueeze(1)).squeeze(1)


def _coordinates(indices: Tensor, shape: Shape) -> tuple[Tensor, ...]:
    """An index for each leading axis of `shape`. A negative one counts from the end.

    On the CPU, PyTorch raises for one that is out of range. It would bring a GPU down.
    """
    rows = indices.long().unbind()
    return rows if indices.is_cpu else tuple([row % shape[axis] for axis, row in enumerate(rows)])


def _spoilt(values: Tensor, indices: Tensor, shape: Shape) -> Tensor:
    """On a GPU, which no step waits for, `values` with NaN for each index that is out of range."""
    if indices.is_cpu or not values.is_floating_point():
        return values
    for axis, row in enumerate(indices.long().unbind()):
        is_stray = (row < -shape[axis]) | (row >= shape[axis])
        values = values.masked_fill(is_stray[(..., *[None] * (values.ndim - row.ndim))], torch.nan)
    return values


def _gathered(data: Shape, indices: Shape) -> Shape:
    if len(indices) < 2 or not 0 < indices[0] <= len(data):
        raise ShapeError(f"indices of shape {indices} are not rows for axes of shape {data}")
    return indices[1:] + data[indices[0] :]


@register("gather_nd")
class GatherND(Operator):
    """`data[indices[0], indices[1], ...]`."""

    arguments = ("data", "indices")
    own_type = ("indices",)

    def output_shape(self, data: Shape, indices: Shape, *_: Shape) -> Shape:
        return _gathered(data, indices)

    def forward(self, data: Tensor, indices: Tensor) -> Tensor:
        shape = tuple(data.shape)
        return _spoilt(data[_coordinates(indices, shape)], indices, shape)


@register("scatter_nd")
class ScatterND(Operator):
    """Zeros of `shape`, with `data` at `[indices[0], indices[1], ...]`."""

    shape: Shape

    arguments = ("data", "indices")
    own_type = ("indices",)

    def __post_init__(self) -> None:
        self.require(min(self.shape, default=0) > 0, "shape", "positive sizes")

    def output_shape(self, data: Shape, indices: Shape, *_: Shape) -> Shape:
        if not agree(data, expected := _gathered(self.shape, indices)):
            raise ShapeError(f"input 'data' has shape {data}, but {expected} is expected")
        return self.shape

    def forward(self, data: Tensor, indices: Tensor) -> Tensor:
        values = _spoilt(data, indices, self.shape)
        return data.new_zeros(self.shape).index_put(_coordinates(indices, self.shape), values)


@register("_contrib_index_copy")
class IndexCopy(Operator):
    """`old_tensor`, with the rows of `new_tensor` at `index_vector`."""

    arguments = ("old_tensor", "index_vector", "new_tensor")
    own_type = ("index_vector",)

    def output_shape(self, old: Shape, indices: Shape, new: Shape, *_: Shape) -> Shape:
        if len(indices) != 1 or not agree(new, indices + old[1:]):
            raise ShapeError(f"rows of shape {new} at indices of shape {indices} do not fit {old}")
        return old

    def forward(self, old: Tensor, indices: Tensor, new: Tensor) -> Tensor:
        shape, indices = tuple(old.shape), indices.unsqueeze(0)
        return old.index_put(_coordinates(indices, shape), _spoilt(new, indices, shape))


@register("fill_element_0index")
class FillElements(Operator):
    """The matrix `lhs`, in which each row has its value of `mhs` at its index in `rhs`."""

    arguments = ("lhs", "mhs", "rhs")
    differentiable = False

    def expected_shapes(self, data: Shape) -> dict[str, Shape]:
        check_rank(data, 2, name="lhs")
        return {"mhs": data[:1], "rhs": data[:1]}

    def forward(self, data: Tensor, values: Tensor, indices: Tensor) -> Tensor:
        return data.scatter(1, _within(indices, data.shape[1]).unsqueeze(1), values.unsqueeze(1))


class _FlatIndices(Operator):
    shape: Shape = ()

    differentiable = False

    def __post_init__(self) -> None:
        is_shape = self.shape and min(self.shape[1:], default=1) > 0
        self.require(is_shape, "shape", "positive sizes, of which the first may be -1")
        self.strides = [prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]


@register("_ravel_multi_index", "ravel_multi_index")
class Ravel(_FlatIndices):
    """From a row of indices for each axis of `shape`, the positions in the flattened array."""

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        if not agree(data, (len(self.shape), 0)):
            raise ShapeError(f"shape {data} is not a row for each axis of {self.shape}")
        return data[1:]

    def forward(self, data: Tensor) -> Tensor:
        terms = [row * stride for row, stride in zip(data.long(), self.strides, strict=True)]
        return torch.stack(terms).sum(0).to(data.dtype)


@register("_unravel_index", "unravel_index")
class Unravel(_FlatIndices):
    """The inverse of `ravel_multi_index`."""

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        return (len(self.shape), *data)

    def forward(self, data: Tensor) -> Tensor:
        first, *others = (data.long() // stride for stride in self.strides)
        wrapped = [row % size for row, size in zip(others, self.shape[1:], strict=True)]
        return torch.stack([first, *wrapped]).to(data.dtype)


@register("_contrib_index_array")
class IndexArray(Operator):
    """Each value's own indices along `axes`, or along all, on a new last axis."""

    axes: Shape | None = None

    differentiable = False

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        return (*data, len([axis_of(data, axis) for axis in self.axes or range(len(data))]))

    def output_types(self, common: torch.dtype | None) -> Types:
        return [torch.int64]

    def forward(self, data: Tensor) -> Tensor:
        ranges = [torch.arange(size, device=data.device) for size in data.shape]
        grids = torch.meshgrid(*ranges, indexing="ij")
        return torch.stack([grids[axis] for axis in self.axes or range(data.ndim)], -1)


@register("where")
class Where(Operator):
    """`x` where `condition` is not 0, else `y`. A vector of conditions chooses whole rows."""

    arguments = ("condition", "x", "y")
    own_type = ("condition",)

    def infer(self, shapes: Sequence[Shape | None]) -> tuple[Shapes, Shapes]:
        condition, x, y = shapes
        if not agree(x, y):
            raise ShapeError(f"input 'y' has shape {y}, but 'x' has {x}")
        common = merge(x, y)
        if condition is not None and len(condition) == 1:
            rows = common and (condition + common[1:])
        else:
            rows = condition
        if not agree(rows, common):
            raise ShapeError(f"input 'condition' has shape {condition}, but 'x' has {common}")
        common = merge(rows, common)
        if common is not None:
            condition = common[: len(condition or common)]
        return [condition, common, common], [common]

    def forward(self, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
        condition = condition.reshape(condition.shape + (1,) * (x.ndim - condition.ndim))
        return torch.where(condition != 0, x, y)


@register("diag")
class Diag(Operator):
    """The `k`th diagonal of two axes; or of a vector, the matrix with that diagonal."""

    k: int = 0
    axis1: int = 0
    axis2: int = 1

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        if len(data) == 1:
            return (data[0] and data[0] + abs(self.k),) * 2
        axes = axis_of(data, self.axis1), axis_of(data, self.axis2)
        length = min(data[axes[0]] + min(self.k, 0), data[axes[1]] - max(self.k, 0))
        if length < 1 or axes[0] == axes[1]:
            raise ShapeError(f"axes {axes} of shape {data} have no diagonal {self.k}")
        return (*(size for axis, size in enumerate(data) if axis not in axes), length)

    def forward(self, data: Tensor) -> Tensor:
        return (
            data.diag(self.k) if data.ndim == 1 else data.diagonal(self.k, self.axis1, self.axis2)
        )
