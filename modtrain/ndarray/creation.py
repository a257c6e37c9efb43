"""New arrays."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _cuda
from .._optional import import_mxnet, is_mxnet, is_mxnet_loaded
from ..context import as_context, torch_device
from ..errors import ShapeError, UnsupportedError, lacking
from ..ops.dtypes import as_dtype
from .array import NDArray, apply_operator, as_tensor

Sizes = int | Sequence[int]


def array(source_array: Any, ctx: Any = None, dtype: Any = None) -> NDArray:
    """A copy of any array, or of nested lists, on `ctx`.

    As in MXNet, the type is float32 unless `dtype` is given or the source is an NDArray.
    """
    source = torch.atleast_1d(as_tensor(source_array))
    keeps_type = isinstance(source_array, NDArray) or is_mxnet(source_array, "ndarray.NDArray")
    result = empty(source.shape, ctx, source.dtype if dtype is None and keeps_type else dtype)
    result._tensor.copy_(source)
    return result


def empty(shape: Sizes, ctx: Any = None, dtype: Any = None, stype: str | None = None) -> NDArray:
    """An array whose values are not set."""
    if stype not in (None, "default"):
        raise lacking(f"stype={stype!r} was asked for, but all storage is dense")
    context = as_context(ctx)
    tensor = torch.empty(_shape(shape), dtype=as_dtype(dtype), device=torch_device(context))
    return NDArray(tensor, context)


def zeros(shape: Sizes, ctx: Any = None, dtype: Any = None, stype: str | None = None) -> NDArray:
    """An array of zeros."""
    return full(shape, 0, out=empty(shape, ctx, dtype, stype))


def ones(shape: Sizes, ctx: Any = None, dtype: Any = None) -> NDArray:
    """An array of ones."""
    return full(shape, 1, ctx, dtype)


def full(
    shape: Sizes, val: float, ctx: Any = None, dtype: Any = None, out: NDArray | None = None
) -> NDArray:
    """An array with `val` everywhere."""
    out = destination(shape, ctx, dtype, out)
    out[...] = val
    return out


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1.0,
    repeat: int = 1,
    infer_range: None = None,
    ctx: Any = None,
    dtype: Any = None,
) -> NDArray:
    """Values from `start` up to `stop`, or from 0 up to `start`, each `repeat` times."""
    if infer_range:
        raise UnsupportedError("arange's infer_range is not implemented: give start and stop")
    if step == 0:
        raise ValueError("arange's step must not be 0")
    start, stop = (0, start) if stop is None else (start, stop)
    return array(np.arange(start, stop, step).repeat(repeat), ctx, dtype)


def linspace(
    start: float, stop: float, num: int, endpoint: bool = True, ctx: Any = None, dtype: Any = None
) -> NDArray:
    """`num` evenly spaced values from `start` to `stop`."""
    return apply_operator("_linspace", start, stop, num, endpoint, ctx=ctx, dtype=dtype)


def eye(N: int, M: int = 0, k: int = 0, ctx: Any = None, dtype: Any = None) -> NDArray:
    """An `N` by `M` matrix with ones on its `k`th diagonal."""
    return apply_operator("_eye", N, M, k, ctx=ctx, dtype=dtype)


def moveaxis(tensor: NDArray, source: Sizes, destination: Sizes) -> NDArray:
    """A copy with the `source` axes moved to the places in `destination`."""
    moved = tensor._tensor.movedim(source, destination)  # type: ignore[arg-type]
    return NDArray(moved, tensor._context).copy()


def onehot_encode(indices: NDArray, out: NDArray) -> NDArray:
    """Fill each row of `out` with zeros, and a one at its index."""
    return apply_operator("one_hot", indices, out.shape[1], out=out)


def concatenate(arrays: Sequence[NDArray], axis: int = 0, always_copy: bool = True) -> NDArray:
    """`arrays` joined along `axis`, on the first one's context."""
    if len(arrays) == 0 or not all(isinstance(part, NDArray) for part in arrays):
        raise TypeError("concatenate takes a list of one or more NDArrays")
    first = arrays[0]
    if len(arrays) == 1 and not always_copy:
        return first
    parts = [NDArray(part._tensor.to(first._tensor.device), first._context) for part in arrays]
    return apply_operator("Concat", *parts, dim=axis)


def from_dlpack(dlpack: Any) -> NDArray:
    """An array on the memory of a DLPack capsule, or of anything that has `__dlpack__`."""
    return NDArray(dlpack.detach() if isinstance(dlpack, Tensor) else _cuda.from_dlpack(dlpack))


def from_numpy(ndarray: np.ndarray, zero_copy: bool = True) -> NDArray:
    """An array with the values and type of NumPy's; with `zero_copy`, on its memory if possible."""
    shared = NDArray(as_tensor(ndarray))
    return shared if zero_copy else shared.copy()


def waitall() -> None:
    """Wait until every device has finished its work, real MXNet's included."""
    if is_mxnet_loaded():
        import_mxnet().nd.waitall()
    _cuda.wait_for_all()


def destination(shape: Sizes | None, ctx: Any, dtype: Any, out: NDArray | None) -> NDArray:
    """The array that a function with an `out` argument is to fill."""
    if out is None:
        return empty(1 if shape is None else shape, ctx, dtype)
    if shape is not None and _shape(shape) != out.shape:
        raise ShapeError(f"shape {shape} was asked for, but `out` has shape {out.shape}")
    return out


def _shape(sizes: Any) -> tuple[int, ...]:
    try:
        shape = tuple(map(operator.index, sizes if np.iterable(sizes) else (sizes,)))
    except TypeError:
        raise TypeError(f"a shape must be an integer or a tuple of integers: {sizes!r}") from None
    if any(size < 0 for size in shape):
        raise ShapeError(f"a shape cannot have a negative size: {shape}")
    return shape
