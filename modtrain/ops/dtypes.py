"""Element types, under NumPy's, torch's and MXNet's names."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

# The numbers that stand for types in MXNet's files.
TYPE_CODES = {
    torch.float32: 0,
    torch.float64: 1,
    torch.float16: 2,
    torch.uint8: 3,
    torch.int32: 4,
    torch.int8: 5,
    torch.int64: 6,
    torch.bool: 7,
    torch.int16: 8,
    torch.bfloat16: 12,
}


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def numpy_type(dtype: torch.dtype) -> type[np.generic]:
    """NumPy has no bfloat16, so that reads as float32."""
    return np.float32 if dtype is torch.bfloat16 else np.dtype(type_name(dtype)).type


_BY_NAME = {type_name(dtype): dtype for dtype in TYPE_CODES}


def as_dtype(value: Any) -> torch.dtype:
    """The torch type for a type's name, NumPy's type or torch's; None is float32."""
    if isinstance(value, torch.dtype):
        return value
    if value is None:
        return torch.float32
    # NumPy would hand some other strings to Python's parser.
    if not isinstance(value, str) or value.isalnum():
        with suppress(KeyError, TypeError):
            return _BY_NAME[value if value in _BY_NAME else np.dtype(value).name]
    raise ValueError(f"expected one of the types {', '.join(_BY_NAME)}: {value!r}")


def in_type_of_data(
    data: Tensor, weight: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Parameters are stored as float32, and follow data that was cast to another float type."""
    if not data.is_floating_point():
        return data.to(weight.dtype), weight, bias
    return data, weight.to(data.dtype), None if bias is None else bias.to(data.dtype)


def full_precision(data: Tensor) -> Tensor:
    """`data` in float32, unless it is in float64."""
    return data if data.dtype is torch.float32 or data.dtype is torch.float64 else data.float()


def in_type_of(data: Tensor, result: Tensor) -> Tensor:
    """MXNet's result for integers is an integer, where PyTorch's is a float."""
    return result if data.dtype.is_floating_point else result.to(data.dtype)


def constants(values: Sequence[float], like: Tensor) -> Tensor:
    """A vector of `values`, made on `like`'s device: a CUDA graph cannot copy one there."""
    return torch.stack([like.new_full((), value) for value in values])


def rounded(value: float) -> float:
    """`value` as the float32 that MXNet keeps a number in."""
    return float(np.float32(value))
