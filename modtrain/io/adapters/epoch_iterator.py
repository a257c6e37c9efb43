"""Reading any source of batches: epoch after epoch for `fit`, once for `score` and `predict`."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from ... import random
from ..._optional import is_mxnet
from ...errors import ModtrainWarning
from ..iterator import DataIter, StateDict, StateMismatch, builtin_kind, is_builtin
from .base import DataAdapter, quietly
from .dali_internals import PluginAdapter, is_plugin_iterator
from .mxnet import MXDataIterAdapter, RollOverAdapter
from .replay import ReplayAdapter
from .stateful import BuiltinAdapter, StatefulAdapter

_ITERATION_METHODS = {"__iter__", "__next__", "next", "iter_next", "next_sample", "reset"}


def adapt(data: Any) -> DataAdapter:
    """The adapter that reads `data` correctly, and resumes it best."""
    if is_mxnet(data, "io.NDArrayIter") and data.last_batch_handle == "roll_over":
        return RollOverAdapter(data)
    if is_mxnet(data, "io.MXDataIter"):
        return MXDataIterAdapter(data)
    if is_plugin_iterator(data):
        return PluginAdapter(data)

    # By class: a proxy's `__getattr__` would answer with the state of the source inside it.
    classes = type(data).__mro__
    owner = next((each for each in classes if "state_dict" in vars(each)), None)
    if owner is None or owner is torch.nn.Module or not hasattr(type(data), "load_state_dict"):
        return ReplayAdapter(data)
    if is_builtin(owner):
        # A subclass that moves in its own way may have state that the inherited methods miss.
        holders = [data, *(each for each in classes if not is_builtin(each))]
        if any(_ITERATION_METHODS.intersection(getattr(each, "__dict__", ())) for each in holders):
            return ReplayAdapter(data)
    if owner is DataIter:
        return BuiltinAdapter(data) if builtin_kind(data) else ReplayAdapter(data)
    return StatefulAdapter(data)


def one_epoch(source: Any, *, reset: bool, limit: int | None = None) -> Iterator[Any]:
    """The batches of one epoch, of which at most `limit` are fetched.

    With `reset`, they start at the start of an epoch, and a source with no batches is an error.
    DALI cannot go back, so there a begun epoch is first read out or, with a `limit`, continued.
    """
    if limit is not None and limit < 0:
        raise ValueError(f"the number of batches must be None or at least 0, but got {limit}")
    return adapt(source).eval_batches(reset=reset, limit=limit)


class EpochIterator:
    """A source of batches that gives one whole epoch each time it is iterated.

    As in MXNet, the source is reset after each epoch, not before the first. One that numbers
    its epochs is moved to `begin_epoch`. At 0 it is left where it is, so that a second `fit` goes
    on to new epochs.

    Given a `state` from epoch `begin_epoch`, the first epoch is what is left of that one, which
    may be nothing. Moving there disturbs the global generators, so restore them afterwards.
    `resumed` is False if the state does not fit: the epoch then starts over, with a warning.
    """

    def __init__(self, source: Any, begin_epoch: int = 0, state: StateDict | None = None) -> None:
        self._adapter = adapter = adapt(source)
        self._is_broken_off = False
        self._end_of_last: StateDict | None = None
        self.resumed = state is not None and _load_or_warn(
            adapter, state, f"epoch {begin_epoch} starts over"
        )
        if state is not None and not self.resumed:
            self.start_over(begin_epoch)
        elif state is None and begin_epoch > 0:
            adapter.set_epoch(begin_epoch)

    def start_over(self, epoch: int) -> None:
        """Go to the start of `epoch`, before any batch has been asked for."""
        self._adapter.reset()
        self._adapter.set_epoch(epoch)

    def num_batches(self) -> int | None:
        """The batches in a whole epoch, where that is known without reading."""
        return self._adapter.num_batches()

    def state_dict(self) -> StateDict:
        """Where the source stands after the batches that have been yielded, as a tree of values.

        Once an epoch's loop has ended, that is the start of the next.
        """
        return copy.deepcopy(self._end_of_last or self._adapter.state_dict())

    def peek(self) -> Any:
        """A batch to take shapes from, which costs the coming epoch nothing.

        It is that epoch's first, or for a resumed epoch, some batch of the source.
        """
        self._open()
        if self._adapter.first_skipped is not None:
            return self._adapter.first_skipped
        try:
            return self._adapter.peek()
        except StopIteration:
            return self._peek_past_the_end()

    def __iter__(self) -> Iterator[Any]:
        yield from self.remaining()
        self.advance()

    def remaining(self) -> Iterator[Any]:
        """What is left of this epoch. The source stays at its end until `advance`."""
        if self._end_of_last is None:
            self._open()
            self._is_broken_off = True
            yield from self._adapter
            self._adapter.end_epoch()

    def advance(self) -> None:
        if self._end_of_last is None:
            self._adapter.next_epoch()
        self._is_broken_off, self._end_of_last = False, None

    def _open(self) -> None:
        adapter = self._adapter
        if self._is_broken_off:
            self._is_broken_off = False
            adapter.next_epoch()
        if adapter.is_open:
            return
        adapter.prepare_training()
        for _ in range(2):  # An iterator that was left at its end gets one more try.
            with suppress(StopIteration):
                adapter.peek()
                return
            adapter.reset()
        raise adapter.no_batches()

    def _peek_past_the_end(self) -> Any:
        """The first batch of the epoch after a resumed one, of which nothing is left."""
        adapter, end, generators = self._adapter, self.state_dict(), random.get_state()
        adapter.next_epoch()
        self._open()
        batch = adapter.peek()
        if adapter.can_go_back():
            with quietly(), suppress(StateMismatch):
                adapter.load_state_dict(end)
            random.set_state(generators)
        else:
            self._end_of_last = end
        return batch


def source_state(source: Any) -> StateDict | None:
    """The state of a source that resumes exactly; None for any other."""
    adapter = adapt(source)
    return copy.deepcopy(adapter.state_dict()) if adapter.is_exact() else None


def load_source_state(source: Any, state: StateDict | None) -> bool:
    """Move `source` to its `state`, if it has one. Warns if that does not fit."""
    return state is not None and _load_or_warn(adapt(source), state, "it starts over")


def _load_or_warn(adapter: DataAdapter, state: StateDict, otherwise: str) -> bool:
    try:
        adapter.load_state_dict(copy.deepcopy(state))
    except StateMismatch as mismatch:
        warnings.warn(
            f"the saved state of the data does not fit this {type(adapter.data).__name__}, so "
            f"{otherwise}: {mismatch.reason}.",
            ModtrainWarning,
            stacklevel=4,
        )
        return False
    return True
