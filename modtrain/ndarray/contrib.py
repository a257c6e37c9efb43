"""Contributed operators, as functions of arrays: `mx.nd.contrib`."""

from collections.abc import Callable

import torch

from ..errors import ShapeError
from ..ops.calls import functions
from .array import NDArray, apply_operator
from .updates import adamw_update, multi_adamw_update


def _test(data: NDArray, test: Callable[[torch.Tensor], torch.Tensor]) -> NDArray:
    return data._derived(lambda values: test(values).to(values.dtype))


def isnan(data: NDArray) -> NDArray:
    """1 where a value is NaN, else 0."""
    return _test(data, torch.isnan)


def isinf(data: NDArray) -> NDArray:
    """1 where a value is infinite, else 0."""
    return _test(data, torch.isinf)


def isfinite(data: NDArray) -> NDArray:
    """1 where a value is neither infinite nor NaN, else 0."""
    return _test(data, torch.isfinite)


def boolean_mask(data: NDArray, index: NDArray, axis: int = 0) -> NDArray:
    """The slices along `axis` where `index` is not 0. No symbol has it, as its shape varies."""
    if index.shape != (data.shape[axis],):
        raise ShapeError(f"a mask of shape {index.shape} does not fit axis {axis} of {data.shape}")
    return data._derived(lambda values: values.index_select(axis, index._tensor.nonzero()[:, 0]))


_functions = functions(apply_operator, __name__, "_contrib_")

__all__ = ["adamw_update", "boolean_mask", "isfinite", "isinf", "isnan", "multi_adamw_update"]
__all__ = sorted([*__all__, *_functions])
globals().update(_functions)
