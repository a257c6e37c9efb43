"""The interface through which every source of batches is read."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from ...errors import ModtrainWarning
from ..iterator import DataIter, StateDict, is_builtin
from . import dataloader


class NoBatches(ValueError):
    """A source gave no batch, even from the start of an epoch."""


class DataAdapter(ABC):
    """An iterator over one epoch of `data`: a `DataIter` or its like, a collection, a generator.

    `next_epoch` moves on. The public methods keep the adapter's state in step with the source, and
    the private ones of the same names only move the source.
    """

    first_skipped: Any = None
    """The first batch that `load_state_dict` has read and passed over, if any."""

    def __init__(self, data: Any) -> None:
        if not any(hasattr(data, method) for method in ("__iter__", "__getitem__", "next")):
            raise TypeError(
                "expected a source of batches, such as a DataIter, a DataLoader or a list of "
                f"batches, but got a {type(data).__name__}"
            )
        self.data = data
        self.is_stream = isinstance(data, DataIter) and data._is_stream
        """Whether it only moves forward, so that scoring a few batches does not start it over."""
        self._batches: Iterator[Any] | None = None
        self._peeked: list[Any] = []
        self._has_ended = False  # Between `end_epoch` and `next_epoch`.

    def __iter__(self) -> Iterator[Any]:
        return self

    @abstractmethod
    def __next__(self) -> Any:
        """The batch that was peeked at or else a new one, which now counts as read."""

    def peek(self) -> Any:
        """The next batch, which does not count as read. Raises StopIteration at the end."""
        if not self._peeked:
            self._peeked.append(self._fetch())
        return self._peeked[0]

    @property
    def is_open(self) -> bool:
        """Whether this epoch has been begun."""
        return self._batches is not None

    def open(self) -> Iterator[Any]:
        """Begin this epoch, unless that has been done."""
        self._batches = self._batches or self._iterate()
        return self._batches

    def reset(self) -> None:
        """Go to the start of an epoch."""
        self._close()
        self._reset()

    def end_epoch(self) -> None:
        """Move any sampler on, early enough that a script's own `set_epoch` has the last word."""
        if not self._has_ended:
            dataloader.advance_epoch(self.data)
            self._has_ended = True

    def next_epoch(self) -> None:
        """Leave an epoch that has been read, in whole or in part, for the one after it."""
        self.reset()
        self.end_epoch()
        self._has_ended = False

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of epoch number `epoch`, if the source numbers its epochs."""
        self._close()
        self._set_epoch(epoch)

    def prepare_training(self) -> None:
        """Get ready to be trained on. As in MXNet, an iterator is taken as it stands."""
        if self.is_stream:
            self._reset()

    def prepare_eval(self, *, whole: bool) -> None:
        """Get ready to be scored, on a whole epoch or on a few batches."""
        self._close()
        self._prepare_eval(whole=whole)

    def eval_batches(self, *, reset: bool, limit: int | None) -> Iterator[Any]:
        """Up to `limit` batches of an epoch, of which no state is kept."""
        if reset:
            self._prepare_eval(whole=limit is None)
        batches = islice(self._iterate(), limit)
        if not reset or limit == 0:
            return batches
        for first in batches:
            return chain([first], batches)
        raise self.no_batches()

    @abstractmethod
    def state_dict(self) -> StateDict:
        """The state after the batches that have been read. It may share memory with the source."""

    @abstractmethod
    def load_state_dict(self, state: StateDict) -> None:
        """Go on from `state`, or raise `StateMismatch`. It may disturb the global generators."""

    def is_exact(self) -> bool:
        """Whether a new adapter's state says where the source stands, whoever has moved it."""
        return False

    def can_reset(self) -> bool:
        """Whether a begun epoch can be left for the start of another."""
        if isinstance(self.data, DataIter):
            return self.data._can_reset()
        return hasattr(self.data, "reset") or not isinstance(self.data, Iterator)

    def can_go_back(self) -> bool:
        """Whether it can load a state that it has passed."""
        return self.can_reset() and not self.is_stream

    def num_batches(self) -> int | None:
        """The batches in an epoch, where that is known without reading."""
        if hasattr(self.data, "_batch_count"):
            return self.data._batch_count()
        if hasattr(self.data, "_seek_epoch") and hasattr(self.data, "num_samples"):
            return -(-self.data.num_samples // self.data.batch_size)
        return known_length(self.data)

    def no_batches(self) -> NoBatches:
        """The error for a source that gives nothing even after `reset`."""
        if hasattr(self.data, "_no_batches"):
            return self.data._no_batches()
        name = type(self.data).__name__
        if isinstance(self.data, Iterator) and not hasattr(self.data, "reset"):
            return NoBatches(
                f"the {name} gave no batches: it is empty or used up, and has no reset() to start "
                "it over. Pass a list, a DataIter, or an object whose __iter__ starts afresh."
            )
        return NoBatches(
            f"the {name} gave no batches. Check that it has data and, if it drops a short last "
            "batch, at least one batch of it."
        )

    @abstractmethod
    def _fetch(self) -> Any:
        """A new batch from `open()`, which does not count as read yet."""

    def _close(self) -> None:
        self._batches, self._peeked, self.first_skipped = None, [], None

    def _iterate(self, *, mid_epoch: bool = False) -> Iterator[Any]:
        """The batches up to the end of the epoch. In `mid_epoch`, one that is over stays over."""
        if hasattr(self.data, "next") and not hasattr(self.data, "__next__"):
            return until_stopped(self.data.next)
        if mid_epoch and isinstance(self.data, Iterator):
            return until_stopped(self.data.__next__)
        # Wrapped, so that its `__iter__`, which may start it over, is not called again on the way.
        if not (samplers := dataloader.repeating_samplers(self.data)):
            return until_stopped(iter(self.data).__next__)
        # A loader may start its sampler at either call. In between, its length is as it was.
        shortened = dataloader.shortened(samplers)
        return until_stopped(shortened(shortened(iter)(self.data).__next__))

    def _reset(self) -> None:
        if hasattr(self.data, "reset"):
            self.data.reset()

    def _set_epoch(self, epoch: int) -> None:
        if hasattr(self.data, "_seek_epoch"):
            self.data._seek_epoch(epoch)
        else:
            dataloader.set_epoch(self.data, epoch)

    def _prepare_eval(self, *, whole: bool) -> None:
        if self.is_stream:
            self.data._prepare_eval(whole=whole)
        else:
            self._reset()


def pin_batches(source: Any, gpu: torch.device | None) -> bool:
    """Ask for batches in pinned memory that `gpu` can read, or with None, for ordinary ones again.

    Returns whether each batch is new memory that `source` never writes to again. A subclass may
    do anything with its batches, so it is taken as any other source is.
    """
    if type(source) is DataLoader:
        return source.pin_memory and (
            source.num_workers > 0 or source.collate_fn is default_collate
        )
    return is_builtin(type(source)) and hasattr(source, "_pin_batches") and source._pin_batches(gpu)


@contextmanager
def pinned_batches(source: Any, gpu: torch.device | None) -> Iterator[bool]:
    """`pin_batches` within `with`, if there is a `gpu`."""
    if gpu is None:
        yield False
        return
    try:
        yield pin_batches(source, gpu)
    finally:
        pin_batches(source, None)


@contextmanager
def quietly() -> Iterator[None]:
    """For a step of a move that gives one warning of its own."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ModtrainWarning)
        yield


def known_length(data: Any) -> int | None:
    """`len(data)`, or None. A `DataLoader` or a DALI iterator may have `__len__` and not know."""
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return None


def until_stopped(fetch: Callable[[], Any]) -> Iterator[Any]:
    """What `fetch` returns, call after call, until it raises StopIteration."""
    while True:
        try:
            batch = fetch()
        except StopIteration:
            return
        yield batch
