"""Other libraries' arrays as torch tensors, and torch tensors as real MXNet's arrays."""

from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from .. import _cuda
from .._optional import import_mxnet
from .array import NDArray, as_tensor

__all__ = ["as_tensor", "mxnet_view", "to_mxnet"]


def mxnet_view(tensor: torch.Tensor) -> Any:
    """A real MXNet array on the memory of a contiguous `tensor`.

    MXNet runs asynchronously: wait for it before torch touches that memory again.
    """
    from_dlpack = import_mxnet().nd.from_dlpack
    if tensor.ndim > 1 and 1 in tensor.shape and tensor.numel():
        # An axis of length 1 may have any stride in torch and in DLPack, but not in MXNet.
        return from_dlpack(to_dlpack(tensor.view(-1))).reshape(tuple(tensor.shape))
    return from_dlpack(to_dlpack(tensor))


def to_mxnet(array: Any) -> Any:
    """A real MXNet array with a copy of the values, on the same device."""
    mxnet = import_mxnet()
    tensor = as_tensor(array)
    if tensor.is_cuda:
        tensor = tensor.contiguous()
        _cuda.wait_for_stream(tensor.device)
        copy = mxnet_view(tensor).copy()
        copy.wait_to_read()
        return copy
    values = tensor.numpy()
    device_id = array.context.device_id if isinstance(array, NDArray) else 0
    return mxnet.nd.array(values, ctx=mxnet.cpu(device_id), dtype=values.dtype)
