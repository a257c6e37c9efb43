"""Copying DALI's tensors into torch's.

DALI reuses an output's buffer on a later run, so nothing here hands out a view of one.
"""

import ctypes
from typing import Any

import numpy as np
import torch

from .. import _cuda
from .._optional import import_dali, is_mxnet
from ..errors import ShapeError
from ..ndarray.array import NDArray
from ..ndarray.interop import as_tensor, to_mxnet


def feed_ndarray(dali_tensor: Any, arr: Any, cuda_stream: Any = None) -> None:
    """Copy a DALI tensor, or a tensor list of one shape, into `arr`.

    `arr` is one of our arrays, a torch tensor or a real MXNet array, of the same shape and type.
    A copy between GPU arrays is queued on `cuda_stream` (a handle, or a torch or CuPy stream),
    which is torch's current stream by default.
    """
    if is_mxnet(arr, "ndarray.NDArray"):
        staged = torch.empty_like(as_tensor(arr))
        feed_ndarray(dali_tensor, staged)
        to_mxnet(staged).copyto(arr)
        return
    if not isinstance(arr, (NDArray, torch.Tensor)):
        raise TypeError(
            f"feed_ndarray fills an NDArray or a torch tensor, but got a {type(arr).__name__}"
        )
    target = as_tensor(arr)
    shape, dtype = shape_of(dali_tensor, "the DALI tensor list"), _dtype_of(dali_tensor)
    if shape != target.shape:
        raise ShapeError(
            f"the DALI tensor has shape {shape}, but the array to fill has {tuple(target.shape)}"
        )
    if dtype != target.dtype:
        raise TypeError(
            f"the DALI tensor holds {dtype}, but the array to fill holds {target.dtype}"
        )

    if is_on_gpu(dali_tensor) and not target.is_cuda:
        dali_tensor = dali_tensor.as_cpu()
    if target.is_contiguous() and is_on_gpu(dali_tensor) == target.is_cuda:
        _copy(dali_tensor, target, cuda_stream)
    else:
        device = target.device if is_on_gpu(dali_tensor) else torch.device("cpu")
        target.copy_(to_torch(dali_tensor, shape, device))


def to_torch(
    source: Any, shape: tuple[int, ...], device: torch.device, pins_for: torch.device | None = None
) -> torch.Tensor:
    """A copy of a DALI tensor or tensor list that has this shape and lies on this device."""
    if pins_for is None or device.type == "cuda":
        target = torch.empty(shape, dtype=_dtype_of(source), device=device)
    else:
        target = _cuda.pinned_empty(shape, _dtype_of(source), pins_for)
    _copy(source, target)
    return target


def shape_of(source: Any, subject: str) -> tuple[int, ...]:
    """The shape of a DALI tensor, or of a tensor list's samples when stacked."""
    if not hasattr(source, "as_tensor"):
        return tuple(source.shape())
    samples = source.shape()
    if samples.count(samples[0]) < len(samples):
        other = next(shape for shape in samples if shape != samples[0])
        raise ShapeError(
            f"{subject} holds samples of shapes {samples[0]} and {other}, which do not make one "
            "array. Resize, crop or pad them to one shape in the pipeline."
        )
    return (len(samples), *samples[0])


def is_on_gpu(source: Any) -> bool:
    tensors = import_dali().tensors
    return isinstance(source, (tensors.TensorGPU, tensors.TensorListGPU))


def _dtype_of(source: Any) -> torch.dtype:
    return getattr(torch, np.dtype(import_dali().types.to_numpy_type(source.dtype)).name)


def _copy(source: Any, target: torch.Tensor, stream: Any = None) -> None:
    if target.numel() == 0:
        return
    address = ctypes.c_void_p(target.data_ptr())
    if not target.is_cuda:
        source.copy_to_external(address)
        return
    # On torch's stream, the copy comes after whatever last used the target's memory and before
    # whatever reads it next. DALI makes its own stream wait for the copy before reusing the source.
    stream = _cuda.stream_handle(target.device) if stream is None else stream
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, ctypes.c_void_p):
        handle = ctypes.c_void_p(handle)
    with _cuda.current(target.device):
        source.copy_to_external(address, handle, non_blocking=True)
