"""Resuming a source from its own state, without reading any batch again."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import torch

from ... import random
from ...ndarray import NDArray
from ..iterator import StateDict, StateMismatch, builtin_kind, check_setup, set_builtin_state
from . import dataloader
from .base import DataAdapter
from .replay import ReplayAdapter


class BuiltinAdapter(DataAdapter):
    """For our own iterators, whose state is cheap enough to take before every batch."""

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        self._setup = {"kind": builtin_kind(data)}
        self._before_fetch: StateDict | None = None

    def __next__(self) -> Any:
        batch = self._peeked.pop() if self._peeked else self._fetch()
        self._before_fetch = None
        return batch

    def state_dict(self) -> StateDict:
        state = self._before_fetch or self.data._get_state()
        return {"setup": self._setup, "is_open": self.is_open, "at": state}

    def load_state_dict(self, state: StateDict) -> None:
        self._close()
        check_setup(self.data, state["setup"], self._setup)
        set_builtin_state(self.data, state["at"])
        if state["is_open"]:
            self._batches = self._iterate(mid_epoch=True)

    def is_exact(self) -> bool:
        return self.data._is_exact and all(inner.is_exact() for inner in self.data._adapters)

    def can_go_back(self) -> bool:
        return super().can_go_back() and all(inner.can_go_back() for inner in self.data._adapters)

    def _fetch(self) -> Any:
        # A fetch that fails, or is only a peek, moves the iterator all the same.
        self._before_fetch = self._before_fetch or self.data._get_state()
        return next(self._batches or self.open())

    def _close(self) -> None:
        super()._close()
        self._before_fetch = None


class StatefulAdapter(ReplayAdapter):
    """For a source with `state_dict` and `load_state_dict`, such as a `StatefulDataLoader`.

    The source's state may be costly, so it is taken only on demand and before a peek. It is saved
    as a snapshot beside the replay history, which serves where the snapshot is absent or unusable.
    """

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        self._restarts_in_iter = not self._has_position and not hasattr(data, "reset")
        self._held_snapshot: StateDict | None = None  # It stands until a batch is read.
        self._is_exhausted = self._was_begun = self._may_be_spent = False

    def __next__(self) -> Any:
        batch = super().__next__()
        self._held_snapshot = None
        return batch

    def peek(self) -> Any:
        self._held_snapshot = self._held_snapshot or self._snapshot()
        return super().peek()

    def state_dict(self) -> StateDict:
        return {**super().state_dict(), "snapshot": self._held_snapshot or self._snapshot()}

    def load_state_dict(self, state: StateDict) -> None:
        snapshot = state.get("snapshot")
        if "at" in state:  # The first release saved only the state of a built-in base class.
            self._close()
            (base := BuiltinAdapter(self.data)).load_state_dict(state)
            self._batches = base._batches
        elif snapshot is None:
            self._replay(state)
        elif "obstacle" in snapshot:
            self._replay(state, f" ({snapshot['obstacle']})")
        else:
            self._restore(state, snapshot)

    def is_exact(self) -> bool:
        return not self._restarts_in_iter and "obstacle" not in self._snapshot()

    def _snapshot(self) -> StateDict:
        if self.is_open and self._history.is_past and not self._is_exhausted:
            return {"obstacle": "its last read failed, or was not training's"}
        if self._restarts_in_iter and self._was_begun and not (self.is_open or self._is_exhausted):
            # Once loaded, its state would go on with the epoch that was left.
            return {"obstacle": "it was left in mid-epoch, and has no reset()"}
        try:
            state = dataloader.state_dict(self.data)
            _check_storable(state)
        except Exception as error:  # Training needs no state, and a checkpoint can do without.
            return {"obstacle": f"its state_dict() cannot be saved: {error}"}
        return {
            "state": copy.deepcopy(state),
            "generators": dataloader.generator_states(self.data),
            "is_open": self.is_open,
            "is_exhausted": self._is_exhausted,
        }

    def _restore(self, state: StateDict, snapshot: StateDict) -> None:
        self._check_setup(state)
        self._close()
        dataloader.set_epoch(self.data, state["epoch"])
        # A sampler without a state of its own draws its order again, so go back to the start.
        self._history.start = None
        self._load_history(state)
        dataloader.set_generator_states(self.data, state["start"]["generators"])
        try:
            dataloader.load_state_dict(self.data, copy.deepcopy(snapshot["state"]))
        except Exception as error:
            raise StateMismatch(self.data, f"its load_state_dict() raised {error!r}") from error
        is_exhausted = snapshot["is_exhausted"]
        if snapshot["is_open"] and is_exhausted:
            self._batches = iter(())
            dataloader.set_epoch(self.data, state["epoch"])  # `end_epoch` will move it on again.
        elif snapshot["is_open"]:
            self._batches = self._iterate(mid_epoch=True)
        dataloader.set_generator_states(self.data, snapshot["generators"])
        self._history.batches, self._history.is_past = state["batches"], False
        self._is_exhausted, self._was_begun = is_exhausted, snapshot["is_open"]
        self._may_be_spent = is_exhausted and self._restarts_in_iter
        self._held_snapshot = snapshot
        if state["is_open"] and not self.is_open:  # The epoch's first batch had been peeked at.
            if "random" in state["start"]:
                random.set_state(state["start"]["random"])
            with suppress(StopIteration):
                self.peek()

    def _fetch(self) -> Any:
        try:
            return super()._fetch()
        except StopIteration:
            self._is_exhausted, self._held_snapshot = True, None
            raise

    def _iterate(self, *, mid_epoch: bool = False) -> Iterator[Any]:
        self._is_exhausted, self._was_begun = False, True
        if self._may_be_spent and not mid_epoch:
            # After a state from the end of an epoch, some sources first give the empty rest of it.
            self._may_be_spent = False
            shared, own = random.get_state(), dataloader.generator_states(self.data)
            for first in (batches := super()._iterate()):
                return chain([first], batches)
            random.set_state(shared)
            dataloader.set_generator_states(self.data, own)
        return super()._iterate(mid_epoch=mid_epoch)

    def _close(self) -> None:
        super()._close()
        self._held_snapshot = None


def _check_storable(value: Any) -> None:
    """Refuse what a checkpoint, which uses no pickle, cannot hold."""
    if isinstance(value, (Mapping, list, tuple)):
        for item in value.items() if isinstance(value, Mapping) else value:
            _check_storable(item)
    elif not (
        value.dtype.kind in "biufU"
        if isinstance(value, (np.ndarray, np.generic))
        else value is None or isinstance(value, (int, float, str, bytes, torch.Tensor, NDArray))
    ):
        raise TypeError(f"a checkpoint cannot hold a {type(value).__name__}")
