"""Matrix products."""

from math import prod
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import ShapeError
from .attributes import Hint
from .base import Operator
from .dtypes import in_type_of_data
from .shapes import Shape, agree, axis_of, merge, replaced
from .table import register

# How many products of integers are held at once.
_MOST_TERMS = 2**24


def _matmul(lhs: Tensor, rhs: Tensor) -> Tensor:
    """CUDA has no kernel for integers, and going through floats would round the large ones."""
    if lhs.is_floating_point() or not lhs.is_cuda:
        return lhs @ rhs
    total = lhs.new_zeros((*lhs.shape[:-1], rhs.shape[-1]))
    step = max(1, _MOST_TERMS // max(1, total.numel()))
    for left, right in zip(lhs.split(step, -1), rhs.split(step, -2), strict=True):
        total += (left[..., None] * right[..., None, :, :]).sum(-2, dtype=total.dtype)
    return total


@register("FullyConnected")
class FullyConnected(Operator):
    """`data @ weight.T + bias`, on each row flattened, or on the last axis alone."""

    num_hidden: int
    no_bias: bool = False
    flatten: bool = True

    arguments = ("data", "weight", "bias")

    def __post_init__(self) -> None:
        self.require(self.num_hidden > 0, "num_hidden", "positive")

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.arguments[:2] if self.no_bias else self.arguments

    def expected_shapes(self, data: Shape) -> dict[str, Shape]:
        width = prod(data[1:]) if self.flatten else data[-1]
        return {"weight": (self.num_hidden, width), "bias": (self.num_hidden,)}

    def output_shape(self, data: Shape, *parameters: Shape) -> Shape:
        return (*(data[:1] if self.flatten else data[:-1]), self.num_hidden)

    def forward(self, data: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if data.ndim != 2 and self.flatten:
            data = data.reshape(data.shape[0], weight.shape[1])
        if data.dtype is not weight.dtype:
            data, weight, bias = in_type_of_data(data, weight, bias)
        if data.is_cuda and not data.is_floating_point():
            return _matmul(data, weight.T) + (0 if bias is None else bias)
        return F.linear(data, weight, bias)


@register("dot")
class Dot(Operator):
    """Sums products over the last axis of `lhs` and the first of `rhs`."""

    transpose_a: bool = False
    transpose_b: bool = False
    forward_stype: Hint = None

    arguments = ("lhs", "rhs")

    def output_shape(self, lhs: Shape, rhs: Shape, *_: Shape) -> Shape:
        left = (*lhs[1:], lhs[0]) if self.transpose_a else lhs
        right = (rhs[-1], *rhs[:-1]) if self.transpose_b else rhs
        if not agree(left[-1:], right[:1]):
            raise ShapeError(
                f"inputs of shapes {lhs} and {rhs} differ along the axis that is summed over: "
                f"{left[-1]} and {right[0]}"
            )
        return left[:-1] + right[1:] or (1,)

    def forward(self, lhs: Tensor, rhs: Tensor) -> Tensor:
        if lhs.dtype is not rhs.dtype:
            lhs, rhs, _ = in_type_of_data(lhs, rhs)
        lhs = lhs.movedim(0, -1) if self.transpose_a else lhs
        rhs = rhs.movedim(-1, 0) if self.transpose_b else rhs
        if lhs.is_floating_point():
            return torch.atleast_1d(torch.tensordot(lhs, rhs, dims=1))
        product = _matmul(lhs.reshape(-1, len(rhs)), rhs.reshape(len(rhs), -1))
        return product.reshape(lhs.shape[:-1] + rhs.shape[1:] or (1,))


class BatchedProduct(Operator):
    transpose_a: bool = False
    transpose_b: bool = False

    def output_shape(self, lhs: Shape, rhs: Shape, *_: Shape) -> Shape:
        if len(lhs) >= 2 and agree((*lhs[:-2], 0, 0), rhs):
            rows, inner = lhs[:-3:-1] if self.transpose_a else lhs[-2:]
            other, columns = rhs[:-3:-1] if self.transpose_b else rhs[-2:]
            if agree((inner,), (other,)):
                return (*(merge(lhs[:-2], rhs[:-2]) or ()), rows, columns)
        raise ShapeError(
            f"inputs of shapes {lhs} and {rhs} are not matrices that can be multiplied"
        )

    def product(self, lhs: Tensor, rhs: Tensor) -> Tensor:
        if lhs.dtype is not rhs.dtype:
            lhs, rhs, _ = in_type_of_data(lhs, rhs)
        return _matmul(lhs.mT if self.transpose_a else lhs, rhs.mT if self.transpose_b else rhs)


@register("batch_dot")
class BatchDot(BatchedProduct):
    """The products of the matrices in the last two axes."""

    forward_stype: Hint = None

    arguments = ("lhs", "rhs")

    def forward(self, lhs: Tensor, rhs: Tensor) -> Tensor:
        return self.product(lhs, rhs)


@register("_linalg_gemm2", "linalg_gemm2")
class ScaledProduct(BatchedProduct):
    """`alpha` times the products of matrices, whose rows lie along `axis`."""

    alpha: float = 1.0
    axis: int = -2

    arguments: ClassVar[tuple[str, ...]] = ("A", "B")

    def output_shape(self, lhs: Shape, rhs: Shape, *_: Shape) -> Shape:
        axis = axis_of(lhs, self.axis)
        lhs, rhs = ((*replaced(shape, axis)[:-1], shape[axis], shape[-1]) for shape in (lhs, rhs))
        *batch, rows, columns = super().output_shape(lhs, rhs)
        return (*batch[:axis], rows, *batch[axis:], columns)

    def forward(self, lhs: Tensor, rhs: Tensor) -> Tensor:
        product = self.product(lhs.movedim(self.axis, -2), rhs.movedim(self.axis, -2))
        return (product * self.alpha).movedim(-2, self.axis)


class _SelfAttention(Operator):
    """The projections are (length, rows, 3 * width): each head's query, key and value in turn."""

    heads: int

    def __post_init__(self) -> None:
        self.require(self.heads > 0, "heads", "positive")

    def attention_shape(self, data: Shape) -> Shape:
        if len(data) != 3 or data[2] % (3 * self.heads):
            raise ShapeError(f"shape {data} is not (length, rows, 3 * {self.heads} heads * width)")
        return (data[1] * self.heads, data[0], data[0])

    def parts(self, data: Tensor) -> tuple[Tensor, ...]:
        heads = data.unflatten(2, (self.heads, 3, -1)).flatten(1, 2)
        return heads.transpose(0, 1).unbind(2)


@register("_contrib_interleaved_matmul_selfatt_qk")
class AttentionScores(_SelfAttention):
    """Each head's scaled products of queries and keys, from interleaved projections."""

    arguments = ("queries_keys_values",)

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        return self.attention_shape(data)

    def forward(self, data: Tensor) -> Tensor:
        queries, keys, _ = self.parts(data)
        return queries @ keys.mT / keys.shape[-1] ** 0.5


@register("_contrib_interleaved_matmul_selfatt_valatt")
class AttendedValues(_SelfAttention):
    """Each head's values weighted by `attention`, from interleaved projections."""

    arguments = ("queries_keys_values", "attention")

    def expected_shapes(self, data: Shape) -> dict[str, Shape]:
        return {"attention": self.attention_shape(data)}

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        return (*data[:2], data[2] // 3)

    def forward(self, data: Tensor, attention: Tensor) -> Tensor:
        values = self.parts(data)[2]
        attended = (attention.to(values.dtype) @ values).transpose(0, 1)
        return attended.reshape(self.output_shape(tuple(data.shape)))


class _CrossAttention(Operator):
    """Keys and values are (length, rows, 2 * width): each head's key and value in turn."""

    heads: int

    def __post_init__(self) -> None:
        self.require(self.heads > 0, "heads", "positive")

    def check(self, data: Shape) -> Shape:
        if len(data) != 3 or data[2] % (2 * self.heads):
            raise ShapeError(f"shape {data} is not (length, rows, 2 * {self.heads} heads * width)")
        return data

    def parts(self, data: Tensor, count: int) -> tuple[Tensor, ...]:
        return data.unflatten(2, (self.heads, count, -1)).flatten(1, 2).transpose(0, 1).unbind(2)


@register("_contrib_interleaved_matmul_encdec_qk")
class CrossAttentionScores(_CrossAttention):
    """Each head's scaled products of `queries` and another sequence's interleaved keys."""

    arguments = ("queries", "keys_values")

    def output_shape(self, queries: Shape, other: Shape, *_: Shape) -> Shape:
        length, rows, width = self.check(other)
        if not agree(queries, (0, rows, width // 2)):
            raise ShapeError(f"queries of shape {queries} do not fit keys and values of {other}")
        return (rows * self.heads, queries[0], length)

    def forward(self, queries: Tensor, other: Tensor) -> Tensor:
        keys = self.parts(other, 2)[0]
        return self.parts(queries, 1)[0] @ keys.mT / keys.shape[-1] ** 0.5


@register("_contrib_interleaved_matmul_encdec_valatt")
class CrossAttendedValues(_CrossAttention):
    """Each head's interleaved values, weighted by `attention`."""

    arguments = ("keys_values", "attention")

    def expected_shapes(self, data: Shape) -> dict[str, Shape]:
        return {"attention": (self.check(data)[1] * self.heads, 0, data[0])}

    def output_shape(self, data: Shape, attention: Shape, *_: Shape) -> Shape:
        return (attention[1], data[1], data[2] // 2)

    def forward(self, data: Tensor, attention: Tensor) -> Tensor:
        values = self.parts(data, 2)[1]
        attended = (attention.to(values.dtype) @ values).transpose(0, 1)
        return attended.reshape(self.output_shape(tuple(data.shape), tuple(attention.shape)))
