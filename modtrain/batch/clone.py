"""Copying a batch of any kind, since its source may reuse the buffers for the next."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .. import _cuda
from .._optional import is_mxnet
from ..ndarray import NDArray
from ..ndarray.interop import as_tensor
from .normalise import is_array


def clone_batch(value: Any, pins_for: torch.device | None = None) -> Any:
    """`value` with all its arrays copied, each on its device and, if it can be, in its library.

    With a GPU as `pins_for`, the copies on the host go to memory from which that can read.
    """
    if is_array(value):
        return _copied(value, pins_for)
    if isinstance(value, Mapping):
        return {key: clone_batch(item, pins_for) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [clone_batch(item, pins_for) for item in value]
        return getattr(value, "_make", tuple if isinstance(value, tuple) else list)(items)
    if isinstance(getattr(value, "data", None), (list, tuple)):
        batch = copy.copy(value)
        for name, attribute in _attributes(value).items():
            if not name.startswith("provide_"):
                setattr(batch, name, clone_batch(attribute, pins_for))
        return batch
    return value


def _copied(array: Any, pins_for: torch.device | None) -> Any:
    if is_mxnet(array, "ndarray.NDArray"):
        copied = array.copy()
        copied.wait_to_read()  # MXNet's C++ iterators refill their buffers behind its engine.
        return copied
    is_numpys = isinstance(array, (np.ndarray, np.generic))
    fits_torch = not is_numpys or (type(array) is np.ndarray and array.dtype.kind in "biuf")
    if pins_for is not None and fits_torch and (tensor := as_tensor(array)).is_cpu:
        pinned = _cuda.pinned_like(tensor, pins_for).copy_(tensor)
        if isinstance(array, NDArray):
            return NDArray(pinned, array.context)
        return pinned.numpy() if is_numpys else pinned
    return array.copy() if is_numpys or isinstance(array, NDArray) else as_tensor(array).clone()


def _attributes(batch: Any) -> dict[str, Any]:
    names = getattr(batch, "__dict__", None) or getattr(batch, "__slots__", ())
    return {name: getattr(batch, name) for name in names if hasattr(batch, name)}
