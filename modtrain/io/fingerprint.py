"""Telling whether two workers read the same data."""

import inspect
import zlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler

from ..batch.normalise import Batch, is_array
from ..batch.tree import ArrayTree
from ..ndarray.interop import as_tensor
from .array_iter import NDArrayIter

__all__: list[str] = []


_DEPTH, _ITEMS, _ATTRIBUTES = 8, 8, 100


def fingerprint(source: Any, first: Batch) -> int:
    """A checksum of what a source shuffles, where that can be seen, and else of its `first` batch.

    A dataset is never asked for a sample: it might open a file, which forked workers would share.
    """
    if type(source) is NDArrayIter:
        held: Any = [array for _, array in source.data + source.label]
    elif isinstance(source, DataLoader) and type(source.sampler) is RandomSampler:
        held = source.dataset
    else:
        held = [[*shard.data, *shard.labels] for shard in first.shards]
    return zlib.crc32(repr(list(_excerpts(held, _DEPTH))).encode(errors="replace"))


def _excerpts(value: Any, depth: int) -> Iterator[Any]:
    """Sizes, and some of the content. What cannot be looked into differs by its address."""
    parts: Any = ()
    if isinstance(value, ArrayTree):
        parts = [value.value]
    elif isinstance(value, (list, tuple)):
        yield len(value)
        parts = value[:: max(1, len(value) // _ITEMS)]
    elif isinstance(value, Mapping):
        parts = list(islice(value.items(), _ATTRIBUTES))
    elif inspect.isroutine(value) or inspect.isclass(value):
        yield value.__name__
    elif is_array(value) and hasattr(value, "__dlpack__"):
        yield _sums(value)
    elif hasattr(value, "__dict__"):
        parts = [vars(value)]
    else:
        yield value
    if parts and not depth:
        yield id(value)
    for part in parts if depth else ():
        yield from _excerpts(part, depth - 1)


def _sums(array: Any) -> Any:
    """Those of some of its rows."""
    try:
        rows = array[:: max(1, array.shape[0] // _ITEMS)] if len(array.shape) else array
        values = torch.atleast_1d(as_tensor(rows)).detach().cpu().double()
        return tuple(array.shape), values.reshape(len(values), -1).sum(1).tolist()
    except Exception:  # Strings, objects, or an array that cannot be sliced.
        return array
