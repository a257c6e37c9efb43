"""Resuming a source that has no `state_dict`, by doing again what was done to it.

Its resets are repeated and its epoch is read again, each from the random state that it began in.
"""

import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from ... import random
from ...errors import ModtrainWarning
from ..iterator import StateDict, StateMismatch, builtin_kind, check_setup, set_builtin_state
from . import dataloader
from .base import DataAdapter, known_length, quietly


@dataclass
class History:
    """What has been done to a source."""

    epoch: int = 0
    resets: int = 0
    draws: tuple[tuple[int, dict[str, Any]], ...] = ()
    """For each reset that drew random numbers, its number and the states that it drew from."""
    start: StateDict | None = None
    """The random state, and what else can be known, from just before the epoch's first batch."""
    batches: int = 0
    """How many it has given since."""
    is_past: bool = False
    """Whether the source may have gone further than that."""
    keeps_alive: Any = None
    """The source, if it allows no weak reference, as `map` and `itertools.cycle` do not."""


class ReplayAdapter(DataAdapter):
    """The adapter for any source at all."""

    # By the source's id, since a generator takes no attributes. One that a later `fit` meets again
    # stands where it was left, and not at its start.
    _histories: ClassVar[dict[int, History]] = {}
    _warned: ClassVar[weakref.WeakSet[Any]] = weakref.WeakSet()

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        self._history = self._histories.get(id(data)) or History()
        self._has_position = hasattr(data, "__next__") or hasattr(data, "next")

    def __next__(self) -> Any:
        batch = self._peeked.pop() if self._peeked else self._fetch()
        self._history.batches += 1
        self._history.is_past = False
        return batch

    def open(self) -> Iterator[Any]:
        if not self.is_open and self._history.start is None:
            self._history.start = {"random": random.get_state(), **self._visible_state()}
        return super().open()

    def reset(self) -> None:
        with self._recording_reset():
            super().reset()

    def next_epoch(self) -> None:
        super().next_epoch()
        self._history.epoch += 1

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._history.epoch = epoch

    def prepare_eval(self, *, whole: bool) -> None:
        if self.is_stream and not whole:
            super().prepare_eval(whole=False)
            return
        with self._recording_reset():
            super().prepare_eval(whole=whole)

    def eval_batches(self, *, reset: bool, limit: int | None) -> Iterator[Any]:
        self._history.is_past = True
        return super().eval_batches(reset=reset, limit=limit)

    def state_dict(self) -> StateDict:
        self._remember()
        history, ended = self._history, self._has_ended
        return {
            "setup": self._setup,
            "is_open": self.is_open,
            "epoch": dataloader.current_epoch(self.data, history.epoch + ended) - ended,
            "resets": history.resets,
            "draws": history.draws,
            "start": history.start or self._visible_state(),
            "batches": history.batches,
        }

    def load_state_dict(self, state: StateDict) -> None:
        self._replay(state)

    def _replay(self, state: StateDict, because: str = "") -> None:
        self._check_setup(state)
        self._close()
        history = self._history
        if self._is_on_the_way_to(state):
            self._batches = self._iterate(mid_epoch=True)
        else:
            self._go_to_start(state)
        self._load_history(state)
        if "random" in state["start"]:
            self.open()
        while history.batches < state["batches"]:
            try:
                batch = next(self)
            except StopIteration:
                raise StateMismatch(self.data, "its epoch is now shorter") from None
            if history.batches == 1:
                self.first_skipped = batch
        if not state["is_open"]:
            self._close()
        elif not history.batches:
            with suppress(StopIteration):
                self.peek()  # A sampler draws its order only now.
        warnings.warn(
            f"a {type(self.data).__name__} cannot be put back where it was{because}, so it skips "
            f"ahead to batch {history.batches} of epoch {history.epoch}. If it has random state of "
            "its own, the batches may differ from those of an unbroken run.",
            ModtrainWarning,
            stacklevel=5,
        )

    def _load_history(self, state: StateDict) -> None:
        """Take over the history up to the epoch's start, with the global generators as then."""
        self._remember()
        history = self._history
        history.epoch, history.resets = state["epoch"], state["resets"]
        history.draws = tuple(map(tuple, state["draws"]))
        if "random" in state["start"]:
            history.start = state["start"]
            random.set_state(state["start"]["random"])

    def _fetch(self) -> Any:
        self._history.is_past = True
        return next(self._batches or self.open())

    @contextmanager
    def _recording_reset(self) -> Iterator[None]:
        history, before = self._history, random.get_state()
        has_ended = self.is_stream and history.is_past and not self._peeked
        yield
        if not self.can_reset() and not has_ended:
            return
        after = random.get_state()
        if drawn := {name: state for name, state in before.items() if state != after[name]}:
            history.draws += ((history.resets, drawn),)
        history.resets += 1
        history.start, history.batches, history.is_past = None, 0, False

    def _is_on_the_way_to(self, state: StateDict) -> bool:
        history = self._history
        if history.start is None or not self._has_position:
            return False
        is_behind = history.resets == state["resets"] and history.batches <= state["batches"]
        return (is_behind and not history.is_past) or not self.can_reset()

    def _go_to_start(self, state: StateDict) -> None:
        history, data, start = self._history, self.data, state["start"]
        is_used = history.start is not None or history.is_past
        first, draws = history.resets, dict(state["draws"])
        if first + is_used > state["resets"]:
            first = state["resets"] - 1
        # All of them, since a shuffle in place builds on those before it.
        for number in range(first, state["resets"]):
            if number in draws:
                random.set_state({**random.get_state(), **draws[number]})
            self._reset()
        history.start, history.batches, history.is_past = None, 0, False
        if state["resets"] and getattr(data, "persistent_workers", False):
            iter(data)  # Such a DataLoader draws one more seed in its first epoch than in others.
        dataloader.set_generator_states(data, start["generators"])
        with quietly():
            self._set_epoch(state["epoch"])
            if start["inherited"] is not None:
                set_builtin_state(data, start["inherited"])

    def _visible_state(self) -> StateDict:
        inherited = None
        if builtin_kind(self.data):
            with suppress(AttributeError, TypeError):  # A subclass may do without our __init__.
                inherited = self.data._get_state()
        return {"generators": dataloader.generator_states(self.data), "inherited": inherited}

    @cached_property
    def _setup(self) -> StateDict:
        sizes = {name: n if isinstance(n, int) else None for name, n in self._sizes().items()}
        return {**sizes, "kind": type(self.data).__name__}

    def _sizes(self) -> StateDict:
        data = self.data
        return {
            "length": known_length(data),
            "batch size": getattr(data, "batch_size", None),
            "number of samples": getattr(data, "num_data", None),
            "number of parts": getattr(getattr(data, "sampler", None), "num_replicas", None),
        }

    def _check_setup(self, state: StateDict) -> None:
        saved = {name: value for name, value in state["setup"].items() if name in self._setup}
        check_setup(self.data, saved, self._setup)

    def _remember(self) -> None:
        histories, key = self._histories, id(self.data)
        if key in histories or not self._has_position:
            return
        try:
            weakref.finalize(self.data, histories.pop, key)
        except TypeError:  # Only the latest such source is kept alive.
            for other, history in list(histories.items()):
                if history.keeps_alive is not None:
                    del histories[other]
            self._history.keeps_alive = self.data
        histories[key] = self._history

    def _warn_once(self, message: str) -> None:
        if self.data not in self._warned:
            self._warned.add(self.data)
            warnings.warn(message, ModtrainWarning, stacklevel=2)
