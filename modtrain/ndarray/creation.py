"""New arrays."""

import operator
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _cuda
from .._optional import import_mxnet, is_mxnet, is_mxnet_loaded
from ..context import as_context, torch_device
from ..errors import ShapeError, UnsupportedError, lacking
from ..ops.attributes import from_text
from ..ops.base import is_note
from ..ops.dtypes import as_dtype
from ..ops.shapes import Shape
from .array import NDArray, apply_operator, as_tensor
from .running import copied

Sizes = int | Sequence[int]


def array(source_array: Any, ctx: Any = None, dtype: Any = None) -> NDArray:
    """A copy of any array, or of nested lists, on `ctx`.

    As in MXNet, the type is float32 unless `dtype` is given or the source is an NDArray.
    """
    source = torch.atleast_1d(as_tensor(as_numbers(source_array)))
    keeps_type = isinstance(source_array, NDArray) or is_mxnet(source_array, "ndarray.NDArray")
    result = empty(source.shape, ctx, source.dtype if dtype is None and keeps_type else dtype)
    result[...] = source_array if isinstance(source_array, NDArray) else source
    return result


def empty(shape: Sizes, ctx: Any = None, dtype: Any = None, stype: str | None = None) -> NDArray:
    """An array whose values are not set."""
    if stype not in (None, "default"):
        raise lacking(f"stype={stype!r} was asked for, but all storage is dense")
    context = as_context(ctx)
    tensor = torch.empty(_shape(shape), dtype=as_dtype(dtype), device=torch_device(context))
    return NDArray(tensor, context)


def zeros(
    shape: Sizes,
    ctx: Any = None,
    dtype: Any = None,
    stype: str | None = None,
    *,
    out: NDArray | None = None,
    **hints: Any,
) -> NDArray:
    """An array of zeros. `hints`, such as a symbol's `name`, have no effect."""
    _check_hints(hints)
    return full(shape, 0, out=empty(shape, ctx, dtype, stype) if out is None else out)


def ones(
    shape: Sizes, ctx: Any = None, dtype: Any = None, *, out: NDArray | None = None, **hints: Any
) -> NDArray:
    """An array of ones. `hints` are as in `zeros`."""
    _check_hints(hints)
    return full(shape, 1, ctx, dtype, out)


def full(
    shape: Sizes, val: float, ctx: Any = None, dtype: Any = None, out: NDArray | None = None
) -> NDArray:
    """An array with `val` everywhere."""
    out = destination(shape, ctx, dtype, out)
    out[...] = as_numbers(val)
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
    start, stop, step = map(as_numbers, (start, stop, step))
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
    axes = (np.ravel(each).astype(int).tolist() for each in (source, destination))
    return tensor._derived(lambda values: copied(values.movedim(*axes)))


def histogram(a: NDArray, bins: Any = 10, range: Any = None) -> tuple[NDArray, NDArray]:
    """The counts, as int64, and the edges: of `bins` equal bins over `range`, or of those edges."""
    counts, edges = np.histogram(a.asnumpy(), np.asarray(bins), range)
    return array(counts, a.context, np.int64), array(edges, a.context, a.dtype)


def reset_arrays(*data: NDArray, num_arrays: int | None = None) -> None:
    """Fill these arrays with zeros."""
    for each in data:
        each[...] = 0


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
    parts = [part.as_in_context(first.context) for part in arrays]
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


def as_numbers(source: Any) -> Any:
    """Loaders pass the fields of a line as they split it: numbers as strings."""
    if not isinstance(source, (list, tuple, str, np.ndarray)):
        return source
    values = np.asarray(source)
    if values.dtype.kind in "US":
        with suppress(ValueError):  # Other text is refused where it is read.
            return values.astype(np.float64)
    return values


def _check_hints(hints: dict[str, Any]) -> None:
    if unknown := [key for key in hints if key != "name" and not is_note(key)]:
        raise TypeError(f"got an unexpected keyword argument '{unknown[0]}'")


def _shape(sizes: Any) -> tuple[int, ...]:
    try:
        sizes = from_text(sizes, Shape) if isinstance(sizes, str) else sizes
        shape = tuple(map(operator.index, sizes if np.iterable(sizes) else (sizes,)))
    except (TypeError, ValueError):
        raise TypeError(f"a shape must be an integer or a tuple of integers: {sizes!r}") from None
    if any(size < 0 for size in shape):
        raise ShapeError(f"a shape cannot have a negative size: {shape}")
    return shape
