"""The base classes of iterators, and the `state_dict` protocol."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..batch.data_batch import DataBatch, DataDesc
from ..batch.normalise import is_per_device
from ..errors import CallOrderError, UnsupportedError
from ..ndarray import NDArray

StateDict = dict[str, Any]


class StateMismatch(ValueError):
    """A state is from another kind of source, or from one with other data or settings."""

    def __init__(self, source: Any, reason: str) -> None:
        super().__init__(f"the saved state does not fit this {type(source).__name__}: {reason}")
        self.reason = reason


class DataIter:
    """A source of batches that can be gone through once per epoch.

    A subclass gives `provide_data`, `provide_label` and `reset`, and then either `next`, or
    `iter_next` with the `get...` methods that describe the batch it moved to. With `state_dict`
    and `load_state_dict` as well, `fit` resumes it without reading any batch again.
    """

    _is_stream = False
    """Whether it only moves forward, as DALI does. A stream has `_prepare_eval(whole=)` too."""

    _is_exact = True
    """Whether its state is complete, so that loading it reads nothing again."""

    _adapters: Sequence[Any] = ()
    """For a wrapper, the adapters of the sources inside it."""

    def __init__(self, batch_size: int = 0) -> None:
        self.batch_size = batch_size

    def __iter__(self) -> DataIter:
        return self

    def __next__(self) -> Any:
        return self.next()

    def reset(self) -> None:
        """Begin the next epoch."""

    def next(self) -> Any:
        """The next batch. Raises `StopIteration` at the end of the epoch."""
        if not self.iter_next():
            raise StopIteration
        return DataBatch(self.getdata(), self.getlabel(), self.getpad(), self.getindex())

    def iter_next(self) -> bool:
        """Move to the next batch, and say whether there is one."""
        return False

    def getdata(self) -> Any:
        """The current batch's data."""

    def getlabel(self) -> Any:
        """The current batch's labels."""

    def getindex(self) -> Any:
        """The ids of the current batch's samples, where they have any."""

    def getpad(self) -> Any:
        """How many rows at the end of the current batch are filler."""

    def state_dict(self) -> StateDict:
        """A copy of the iterator's position and random state, after the batches given so far.

        It holds only numbers, strings, bytes and arrays, in lists, tuples and dicts. A subclass
        that keeps state of its own extends this method and `load_state_dict`.
        """
        return {"kind": builtin_kind(self), "state": copy.deepcopy(self._get_state())}

    def load_state_dict(self, state: StateDict) -> None:
        """Make the next batch the one that followed `state_dict()`.

        Raises:
            ValueError: `state` is from another kind of iterator, or one with other settings.
        """
        check_kind(self, state, builtin_kind(self))
        set_builtin_state(self, copy.deepcopy(state["state"]))

    def _get_state(self) -> StateDict:
        """The state, with the settings that must agree under "setup".

        It is taken before every batch, so it shares arrays, which must never be written to again.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define state_dict()")

    def _set_state(self, state: StateDict) -> bool:
        """Go on from `state`, and say whether it fits."""
        raise NotImplementedError(f"{type(self).__name__} does not define load_state_dict()")

    def _can_reset(self) -> bool:
        """Whether `reset` leaves a begun epoch."""
        return True


def is_builtin(kind: type) -> bool:
    return kind.__module__.startswith("modtrain.")


def builtin_kind(source: Any) -> str | None:
    """The name of the built-in iterator that `source` is or extends, if that keeps a state."""
    kind = next(filter(is_builtin, type(source).__mro__), object)
    has_state = issubclass(kind, DataIter) and kind._set_state is not DataIter._set_state
    return kind.__name__ if has_state else None


def check_kind(source: Any, state: Any, kind: str | None) -> None:
    """Refuse what is not the `state_dict()` of an iterator of this `kind`."""
    if not isinstance(state, Mapping) or "kind" not in state:
        raise StateMismatch(source, "it is not from a built-in iterator's state_dict()")
    check_setup(source, {"kind": state["kind"]}, {"kind": kind})


def check_setup(source: Any, saved: StateDict, current: StateDict) -> None:
    """Refuse settings that differ, and name them."""
    if saved != current:
        raise StateMismatch(source, _changes(saved, current))


def set_builtin_state(source: DataIter, state: StateDict) -> None:
    if not source._set_state(state):
        setups = (each.get("setup", {}) for each in (state, source._get_state()))
        raise StateMismatch(source, _changes(*setups))


def _changes(saved: StateDict, current: StateDict) -> str:
    changes = [
        f"its {name} was {value!r} and is now {current[name]!r}"
        for name, value in saved.items()
        if value != current.get(name, value)
    ]
    return "; ".join(changes) or "its data or its settings have changed"


class WholeBatchIter(DataIter):
    """An iterator that comes by whole batches, of any kind, and answers the getters from them.

    For a list of batches, a getter gives a list with an answer for each device.
    """

    current_batch: Any = None

    def next(self) -> Any:
        if not self.iter_next():
            raise StopIteration
        return self.current_batch

    def iter_next(self) -> bool:
        self.current_batch = None  # Its memory may serve the next.
        self.current_batch = self._fetch()
        return self.current_batch is not None

    def getdata(self) -> Any:
        return self._get("data")

    def getlabel(self) -> Any:
        return self._get("label")

    def getindex(self) -> Any:
        return self._get("index")

    def getpad(self) -> Any:
        return self._get("pad")

    def _fetch(self) -> Any:
        """The next batch, or None at the end of the epoch."""
        raise NotImplementedError

    def _get(self, field: str) -> Any:
        batch = self.current_batch
        if batch is None:
            raise CallOrderError("there is no current batch: iter_next() must return True first")
        if is_per_device(batch):
            return [getattr(shard, field) for shard in batch]
        return getattr(batch, field)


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
        self._setup: StateDict = {"number of samples": rows, "batch size": self.batch_size}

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

    def _get_state(self) -> StateDict:
        return {"setup": self._setup, "start": self._start}

    def _set_state(self, state: StateDict) -> bool:
        fits = state["setup"] == self._setup
        self._start = state["start"] if fits else 0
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
