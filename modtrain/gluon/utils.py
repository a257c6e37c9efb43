"""Splitting a batch, clipping gradients and fetching files: `mx.gluon.utils`."""

import math
import os
import warnings
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch

from .. import _download, ndarray
from .._files import StrPath
from ..batch.rows import split_rows
from ..errors import ModtrainWarning, ShapeError
from ..ndarray import NDArray
from ..ndarray.interop import as_tensor

__all__ = ["check_sha1", "clip_global_norm", "download", "split_and_load", "split_data"]


def split_data(
    data: NDArray, num_slice: int, batch_axis: int = 0, even_split: bool = True
) -> list[NDArray]:
    """`num_slice` runs of the rows of `data`. Without `even_split`, the first may have one more."""
    rows = data.shape[batch_axis]
    if even_split and rows % num_slice:
        raise ShapeError(
            f"the {rows} rows of shape {data.shape} do not make {num_slice} equal slices. Use a "
            "multiple of that as the batch size, or pass even_split=False."
        )
    before = (slice(None),) * (batch_axis % data.ndim)
    ends = accumulate(split_rows(rows, (1,) * num_slice), initial=0)
    return [data[(*before, slice(start, end))] for start, end in pairwise(ends) if end > start]


def split_and_load(
    data: Any, ctx_list: Sequence[Any], batch_axis: int = 0, even_split: bool = True
) -> list[NDArray]:
    """`split_data`, with each slice on its context. With too few rows, the last get none."""
    if not isinstance(data, NDArray):
        data = ndarray.array(data, ctx_list[0])
    if len(ctx_list) == 1:
        return [data.as_in_context(ctx_list[0])]
    slices = split_data(data, len(ctx_list), batch_axis, even_split)
    return [part.as_in_context(ctx) for part, ctx in zip(slices, ctx_list, strict=False)]


def clip_global_norm(
    arrays: Sequence[NDArray], max_norm: float, check_isfinite: bool = True
) -> Any:
    """Scale `arrays` in place so that, taken as one vector, they are at most `max_norm` long.

    Returns the length that they had: as a number, with a warning if it is not finite; or without
    `check_isfinite` as an array, which spares a wait for the device.
    """
    if not (tensors := list(map(as_tensor, arrays))):
        raise ValueError("clip_global_norm needs at least one array")
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    norms = [torch.linalg.vector_norm(each.to(wide)).to(tensors[0].device) for each in tensors]
    total = torch.linalg.vector_norm(torch.stack(norms))
    scale = (max_norm / (total + 1e-8)).clamp(max=1)
    for tensor in tensors:
        tensor.mul_(scale.to(tensor.device))
    norm = NDArray(total.reshape(1), arrays[0].context)
    if not check_isfinite:
        return norm
    if not math.isfinite(length := norm.asscalar()):
        message = f"the arrays' norm is {length}, so clipping has not made them finite"
        warnings.warn(message, ModtrainWarning, stacklevel=2)
    return length


def check_sha1(filename: StrPath, sha1_hash: str) -> bool:
    """Whether the file's SHA-1 starts with these hexadecimal digits."""
    return _download.has_sha1(filename, sha1_hash)


def download(
    url: str,
    path: StrPath | None = None,
    overwrite: bool = False,
    sha1_hash: str | None = None,
    retries: int = 5,
    verify_ssl: bool = True,
) -> str:
    """Fetch `url` to the file `path`, or into that folder, and return the file's path.

    A file that is there already is kept, unless `overwrite` is set or it lacks `sha1_hash`.
    """
    target = os.path.expanduser(path or "")
    if not target or os.path.isdir(target):
        target = os.path.join(target, _download.file_name(url))
    is_wrong = sha1_hash and os.path.exists(target) and not check_sha1(target, sha1_hash)
    if overwrite or is_wrong or not os.path.exists(target):
        _download.fetch(url, target, sha1_hash, retries, verify_ssl)
    return target
