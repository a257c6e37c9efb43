"""Changes of type."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .base import MOST_ENTRIES, Elementwise, Operator, Shapes, Types, numbered
from .shapes import Shape
from .table import register


@register("Cast", "cast")
class Cast(Elementwise):
    """Converts each value to `dtype`."""

    dtype: torch.dtype

    def forward(self, data: Tensor) -> Tensor:
        return data.to(self.dtype)


@register("amp_cast")
class FloatCast(Cast):
    """Converts floats to `dtype`, and leaves integers alone."""

    def output_types(self, common: torch.dtype | None) -> Types:
        return [self.dtype if common is None or common.is_floating_point else common]

    def forward(self, data: Tensor) -> Tensor:
        return data.to(self.dtype) if data.is_floating_point() else data


@register("amp_multicast")
class Multicast(Operator):
    """Converts all its inputs to the widest of their types, or to the narrowest."""

    num_outputs: int
    cast_narrow: bool = False

    arguments = ()

    def __post_init__(self) -> None:
        is_count = 0 < self.num_outputs <= MOST_ENTRIES
        self.require(is_count, "num_outputs", f"from 1 to {MOST_ENTRIES}")
        vars(self)["own_type"] = self.inputs[1:]

    @property
    def inputs(self) -> tuple[str, ...]:
        return numbered("data_", self.num_outputs)

    @property
    def outputs(self) -> tuple[str, ...]:
        return numbered("output", self.num_outputs) if self.num_outputs > 1 else ("output",)

    def infer(self, shapes: Sequence[Shape | None]) -> tuple[Shapes, Shapes]:
        return list(shapes), list(shapes)

    def forward(self, *tensors: Tensor) -> Any:
        sizes = [tensor.element_size() for tensor in tensors]
        dtype = tensors[sizes.index(min(sizes) if self.cast_narrow else max(sizes))].dtype
        cast = tuple([tensor.to(dtype) for tensor in tensors])
        return cast if len(cast) > 1 else cast[0]
