"""Reading other libraries' arrays."""

from typing import Any

import numpy as np
import torch

from .. import _cuda
from .._optional import is_mxnet
from .sharded import gathered, is_sharded


def foreign_tensor(array: Any) -> torch.Tensor:
    """Any array but ours and torch's as a tensor, on the same memory wherever that is safe."""
    if isinstance(array, np.ndarray):
        return _from_numpy(array)
    if is_mxnet(array, "ndarray.NDArray"):
        return _from_mxnet(array)
    if hasattr(array, "as_tensor"):  # A DALI TensorList.
        array = array.as_tensor()
    if is_sharded(array):
        array = gathered(array)
    if hasattr(array, "__dlpack__"):
        tensor = torch.from_dlpack(array)
    elif hasattr(array, "__cuda_array_interface__"):
        tensor = torch.as_tensor(array)
    else:
        return _from_numpy(np.asarray(array), type(array))
    # DALI refills its arrays, on a stream that does not wait for torch's.
    is_dalis = tensor.is_cuda and hasattr(array, "copy_to_external")
    return _cuda.copy_and_wait(tensor) if is_dalis else _cuda.borrow(tensor)


def _from_mxnet(array: Any) -> torch.Tensor:
    if array.context.device_type == "gpu":
        # MXNet's iterators refill their arrays, as DALI does.
        return _cuda.copy_and_wait(torch.from_dlpack(array.to_dlpack_for_read()))
    # On the CPU an array may be in oneDNN's blocked layout, which only a copy undoes.
    return _from_numpy(array.asnumpy())


def _from_numpy(array: np.ndarray, source: type = np.ndarray) -> torch.Tensor:
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"expected an array of numbers, but got a {source.__name__} of {array.dtype} values"
        )
    shareable = array.flags.writeable and array.dtype.isnative
    if not shareable or any(step < 0 or step % array.itemsize for step in array.strides):
        array = np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)
