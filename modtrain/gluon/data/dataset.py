"""Samples by position."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

from ..._files import StrPath
from ...batch.rows import split_rows
from ...errors import ShapeError
from ...ndarray import NDArray
from ...recordio import MXIndexedRecordIO
from .sampler import FilterSampler


class Dataset:
    """A subclass defines `__getitem__` and `__len__`."""

    def __getitem__(self, idx: Any) -> Any:
        raise NotImplementedError

    def __len__(self) -> int:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self)))

    def transform(self, fn: Callable[..., Any], lazy: bool = True) -> Dataset:
        """The samples as `fn` gives them: when each is read, or unless `lazy`, all now.

        A sample that is a tuple is passed as several arguments.
        """
        transformed = _Transformed(self, fn)
        return transformed if lazy else SimpleDataset(list(transformed))

    def transform_first(self, fn: Callable[[Any], Any], lazy: bool = True) -> Dataset:
        """`transform` of each sample's first part, such as the image beside a label."""
        return self.transform(partial(_on_first, fn), lazy)

    def sample(self, sampler: Iterable[int]) -> Dataset:
        """The samples at the positions that `sampler` gives."""
        return _Subset(self, list(sampler))

    def filter(self, fn: Callable[[Any], Any]) -> Dataset:
        """The samples for which `fn` holds."""
        return self.sample(FilterSampler(fn, self))

    def take(self, count: int | None) -> Dataset:
        """The first `count` samples, or all if there are fewer."""
        return self.sample(range(len(self))[:count])

    def shard(self, num_shards: int, index: int) -> Dataset:
        """One of `num_shards` runs that cover the samples once. The first may have one more."""
        if not 0 <= index < num_shards:
            raise ValueError(f"index must be from 0 to below {num_shards}, but is {index}")
        ends = list(accumulate(split_rows(len(self), (1,) * num_shards), initial=0))
        return self.sample(range(ends[index], ends[index + 1]))


class SimpleDataset(Dataset):
    """The entries of a list or an array."""

    def __init__(self, data: Any) -> None:
        self._data = data

    def __getitem__(self, idx: Any) -> Any:
        return self._data[idx]

    def __len__(self) -> int:
        return len(self._data)


class ArrayDataset(Dataset):
    """Tuples with a row of each of several arrays, lists or datasets of one length."""

    def __init__(self, *args: Any) -> None:
        if len(lengths := {len(each) for each in args}) != 1:
            raise ShapeError(f"ArrayDataset needs arrays of one length, but got {sorted(lengths)}")
        # An NDArray's single value has shape (1,), which would give labels a second axis.
        self._data = [a.asnumpy() if isinstance(a, NDArray) and a.ndim == 1 else a for a in args]

    def __getitem__(self, idx: Any) -> Any:
        rows = tuple(each[idx] for each in self._data)
        return rows if len(rows) > 1 else rows[0]

    def __len__(self) -> int:
        return len(self._data[0])


class RecordFileDataset(Dataset):
    """The bytes of each record of a .rec file, whose .idx lies beside it."""

    def __init__(self, filename: StrPath) -> None:
        self.filename, self.idx_file = filename, f"{os.path.splitext(filename)[0]}.idx"
        self._record = MXIndexedRecordIO(self.idx_file, filename, "r")

    def __getitem__(self, idx: Any) -> Any:
        return self._record.read_idx(self._record.keys[idx])

    def __len__(self) -> int:
        return len(self._record.keys)


class _Subset(Dataset):
    def __init__(self, dataset: Dataset, positions: list[int]) -> None:
        self._dataset, self._positions = dataset, positions

    def __getitem__(self, idx: Any) -> Any:
        return self._dataset[self._positions[idx]]

    def __len__(self) -> int:
        return len(self._positions)


class _Transformed(SimpleDataset):
    def __init__(self, dataset: Dataset, fn: Callable[..., Any]) -> None:
        super().__init__(dataset)
        self._fn = fn

    def __getitem__(self, idx: Any) -> Any:
        sample = self._data[idx]
        return self._fn(*sample) if isinstance(sample, tuple) else self._fn(sample)


def _on_first(fn: Callable[[Any], Any], first: Any, *others: Any) -> Any:
    return (fn(first), *others) if others else fn(first)
