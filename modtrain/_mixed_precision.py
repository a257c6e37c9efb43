"""The precision that `mx.contrib.amp.init` sets for the rest of the process."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

precision = "float32"


def call(function: Callable[..., Any], tensors: Sequence[Tensor]) -> Any:
    """`function` of `tensors` in that precision. Results from float32 are in float32 again."""
    if precision == "float32" or not tensors:
        return function(*tensors)
    with torch.autocast(tensors[0].device.type, low := getattr(torch, precision)):
        results = function(*tensors)
    return results if any(tensor.dtype is low for tensor in tensors) else _widened(results, low)


def _widened(results: Any, low: torch.dtype) -> Any:
    if isinstance(results, tuple):
        return tuple(_widened(each, low) for each in results)
    return results.float() if results.dtype is low else results
