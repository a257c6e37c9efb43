"""Operators that test or measure whole arrays."""

import torch
from torch import Tensor

from .base import MOST_ENTRIES, Operator, Types, numbered
from .dtypes import full_precision
from .shapes import Shape
from .table import register


class _OneValue(Operator):
    differentiable = False

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        return (1,)

    def output_types(self, common: torch.dtype | None) -> Types:
        return [torch.float32]


class _OfArrays(_OneValue):
    num_arrays: int

    arguments = ()

    def __post_init__(self) -> None:
        self.require(0 < self.num_arrays <= MOST_ENTRIES, "num_arrays", f"from 1 to {MOST_ENTRIES}")

    @property
    def inputs(self) -> tuple[str, ...]:
        return numbered("array_", self.num_arrays)


def _are_finite(*tensors: Tensor) -> Tensor:
    return torch.stack([each.isfinite().all() for each in tensors]).all().float().reshape(1)


@register("all_finite")
class AllFinite(_OneValue):
    """1 if no value is infinite or NaN, else 0."""

    init_output: bool = True

    def __post_init__(self) -> None:
        self.require(self.init_output, "init_output", "True: multiply the results instead")

    def forward(self, data: Tensor) -> Tensor:
        return _are_finite(data)


@register("multi_all_finite")
class MultiAllFinite(_OfArrays):
    """`all_finite` of several arrays."""

    num_arrays: int = 1
    init_output: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.init_output, "init_output", "True: multiply the results instead")

    def forward(self, *tensors: Tensor) -> Tensor:
        return _are_finite(*tensors)


@register("multi_sum_sq")
class SumsOfSquares(_OfArrays):
    """The sum of the squares of each array."""

    def output_shape(self, data: Shape, *others: Shape) -> Shape:
        return (self.num_arrays,)

    def forward(self, *tensors: Tensor) -> Tensor:
        return torch.stack([full_precision(each).square().sum().float() for each in tensors])


@register("_contrib_allclose")
class AllClose(_OneValue):
    """1 if `|a - b| <= atol + rtol * |b|` everywhere, else 0."""

    rtol: float = 1e-5
    atol: float = 1e-8
    equal_nan: bool = True

    arguments = ("a", "b")

    def expected_shapes(self, data: Shape) -> dict[str, Shape]:
        return {"b": data}

    def output_types(self, common: torch.dtype | None) -> Types:
        return [torch.int32]

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        is_close = ((a - b).abs() <= self.atol + self.rtol * b.abs()) | (a == b)
        return (
            (is_close | (a.isnan() & b.isnan()) if self.equal_nan else is_close)
            .all()
            .int()
            .reshape(1)
        )
