"""Several tensors as one operand of an optimizer's rule, so that it steps them in few kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._torch_private import foreach_kernel


class TensorList(list[Tensor]):
    """Tensors of one type on one device, with the element-wise methods of a tensor."""

    def __getattr__(self, method: str) -> Callable[..., TensorList]:
        if method.startswith("_"):
            raise AttributeError(method)

        def call(*operands: Any, **numbers: Any) -> TensorList:
            results = foreach_kernel(method)(self, *operands, **numbers)
            return self if method.endswith("_") else TensorList(results)

        return call

    # PyTorch would read a number that lies on the device, unless it is told otherwise.

    def add_(self, other: Any, alpha: float = 1) -> TensorList:
        is_number = not isinstance(other, (TensorList, Tensor))
        foreach_kernel("add_")(self, other, **({} if is_number else {"alpha": alpha}))
        return self

    def clamp_(self, low: Any, high: Any) -> TensorList:
        return self.clamp_min_([low] * len(self)).clamp_max_([high] * len(self))

    def addcmul_(self, others: TensorList, factor: Tensor) -> TensorList:
        return self.add_(others.mul(factor))


def as_list(operand: Tensor | TensorList) -> list[Tensor]:
    return operand if isinstance(operand, TensorList) else [operand]
