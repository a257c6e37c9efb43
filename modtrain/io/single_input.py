"""What the iterators over files share."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from ..batch.data_batch import DataBatch, DataDesc
from ..errors import CallOrderError, UnsupportedError
from ..ndarray import NDArray
from .iterator import DataIter
from .walks import Place


class HostBatch(NamedTuple):
    """A batch in NumPy arrays that nothing else will write to."""

    data: np.ndarray
    label: np.ndarray
    ids: np.ndarray
    pad: int


class SingleInputIter(DataIter):
    """An iterator with one data array and one label array, whose epochs are all alike.

    As in MXNet's iterators over files, `getdata` and `getlabel` give an array, not a list.
    """

    def __init__(self, data: DataDesc, label: DataDesc, rows: int) -> None:
        super().__init__(data.shape[0])
        self.provide_data = [data]
        self.provide_label = [label]
        self._batch: HostBatch | None = None
        self._rows = rows
        self._start = 0
        self._setup: Place = {"number of samples": rows, "batch size": self.batch_size}

    def reset(self) -> None:
        self._start = 0

    def next(self) -> DataBatch:
        if not self.iter_next():
            raise StopIteration
        return DataBatch([self.getdata()], [self.getlabel()], self.getpad(), self.getindex())

    def iter_next(self) -> bool:
        self._batch = None
        if self._start >= self._rows:
            return False
        self._batch = self._read(self._start)
        self._start += self.batch_size
        return True

    def getdata(self) -> NDArray:
        return NDArray(torch.from_numpy(self._current().data))

    def getlabel(self) -> NDArray:
        return NDArray(torch.from_numpy(self._current().label))

    def getindex(self) -> np.ndarray:
        return self._current().ids

    def getpad(self) -> int:
        return self._current().pad

    def _read(self, start: int) -> HostBatch:
        """The batch that begins at row `start` of the epoch."""
        raise NotImplementedError

    def _batch_count(self) -> int:
        return -(-self._rows // self.batch_size)

    def _place(self) -> Place:
        return {"setup": self._setup, "start": self._start}

    def _resume(self, place: Place) -> bool:
        fits = place["setup"] == self._setup
        self._start = place["start"] if fits else 0
        return fits

    def _current(self) -> HostBatch:
        if self._batch is None:
            raise CallOrderError("there is no current batch: iter_next() must return True first")
        return self._batch


def batch_at(order: np.ndarray, start: int, batch_size: int) -> tuple[np.ndarray, int]:
    """One batch of `order`, filled up from the beginning, and how much of it is filler."""
    pad = max(0, start + batch_size - len(order))
    return order.take(np.arange(start, start + batch_size), mode="wrap"), pad


def output_type(dtype: Any, allowed: tuple[str, ...]) -> type[np.generic]:
    """The NumPy type that a `dtype` argument names; float32 for None."""
    try:
        name = np.dtype("float32" if dtype is None else dtype).name
    except TypeError:
        name = None
    if name not in allowed:
        raise UnsupportedError(f"dtype={dtype!r} is not supported: use one of {', '.join(allowed)}")
    return np.dtype(name).type
