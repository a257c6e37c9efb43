"""Resuming a source that does not know its place, by doing again what was done to it.

Its resets are repeated and its epoch is read again, each from the random state that it began in.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from .. import random
from ..errors import ModtrainWarning
from . import samplers
from .adapters.base import Source, known_length
from .walks import Place, Walk, maker_of_places, quietly


@dataclass
class History:
    """What has been done to a source."""

    epoch: int = 0
    resets: int = 0
    draws: tuple[tuple[int, dict[str, Any]], ...] = ()
    """For each reset that drew random numbers, its number and the states that it drew from."""
    start: Place | None = None
    """The random state, and what else can be known, from just before the epoch's first batch."""
    batches: int = 0
    """How many it has given since."""
    is_past: bool = False
    """Whether the source may have gone further than that."""


# An iterator that is met again in this process stands where it was left, and not at its start.
_histories: dict[int, History] = {}
# `map` and `itertools.cycle` allow no weak reference, so the latest of these is kept alive.
_pinned: list[Any] = []


def lose_track(data: Any) -> None:
    """Note that something other than a walk is about to read `data`."""
    if history := _histories.get(id(data)):
        history.is_past = True


class ReplayWalk(Walk):
    """The walk over any source at all."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._history = _histories.get(id(source.data)) or History()
        self._setup: Place | None = None

    def open(self) -> Iterator[Any]:
        if not self.is_open and self._history.start is None:
            self._history.start = {"random": random.get_state(), **self._own_state()}
        return super().open()

    def rewind(self) -> None:
        self._reset(super().rewind)

    def next_epoch(self) -> None:
        self._reset(super().next_epoch)
        self._history.epoch += 1

    def seek(self, epoch: int) -> None:
        super().seek(epoch)
        self._history.epoch = epoch

    def prepare_pass(self, *, whole: bool) -> None:
        if self.source.is_stream and not whole:
            super().prepare_pass(whole=False)
        else:
            self._reset(lambda: Walk.prepare_pass(self, whole=whole))

    def place(self) -> Place:
        self._remember()
        history, ended = self._history, self.source.has_ended
        return {
            "setup": self._describe(),
            "is_open": self.is_open,
            "epoch": samplers.current_epoch(self.source.data, history.epoch + ended) - ended,
            "resets": history.resets,
            "draws": history.draws,
            "start": history.start or self._own_state(),
            "batches": history.batches,
        }

    def resume(self, place: Place) -> bool:
        if place["setup"] != self._describe():
            return False
        self._close()
        self._remember()
        history, start = self._history, place["start"]
        if self._is_on_the_way_to(place):
            self._batches = self.source.batches(go_on=True)
        elif not self._go_to_start(place):
            return False
        history.epoch, history.resets = place["epoch"], place["resets"]
        history.draws = tuple(map(tuple, place["draws"]))
        if "random" in start:
            history.start = start
            random.set_state(start["random"])
            self.open()
        if not self._skip_to(place["batches"]):
            return False
        if not place["is_open"]:
            self._close()
        elif not history.batches:
            with suppress(StopIteration):
                self.peek()  # A sampler draws its order only now.
        warnings.warn(
            f"a {type(self.source.data).__name__} cannot be put back where it was, so it skips "
            f"ahead to batch {history.batches} of epoch {history.epoch}. If it has random state of "
            "its own, the batches may differ from those of an unbroken run.",
            ModtrainWarning,
            stacklevel=4,
        )
        return True

    def _before_fetch(self) -> None:
        self._history.is_past = True

    def _after_batch(self) -> None:
        self._history.batches += 1
        self._history.is_past = False

    def _reset(self, move: Callable[[], None]) -> None:
        history, before = self._history, random.get_state()
        has_ended = self.source.is_stream and history.is_past and not self._held
        move()
        if not self.source.can_rewind() and not has_ended:
            return
        after = random.get_state()
        if drawn := {name: state for name, state in before.items() if state != after[name]}:
            history.draws += ((history.resets, drawn),)
        history.resets += 1
        history.start, history.batches, history.is_past = None, 0, False

    def _is_on_the_way_to(self, place: Place) -> bool:
        history = self._history
        if history.start is None or not _has_position(self.source.data):
            return False
        is_behind = history.resets == place["resets"] and history.batches <= place["batches"]
        return (is_behind and not history.is_past) or not self.source.can_rewind()

    def _go_to_start(self, place: Place) -> bool:
        history, data, start = self._history, self.source.data, place["start"]
        is_used = history.start is not None or history.is_past
        first, draws = history.resets, dict(place["draws"])
        if first + is_used > place["resets"]:
            first = place["resets"] - 1
        # All of them, since a shuffle in place builds on those before it.
        for number in range(first, place["resets"]):
            if number in draws:
                random.set_state({**random.get_state(), **draws[number]})
            self.source.rewind()
        history.start, history.batches, history.is_past = None, 0, False
        if place["resets"] and getattr(data, "persistent_workers", False):
            iter(data)  # Such a DataLoader draws one more seed in its first epoch than in others.
        for generator, state in zip(samplers.generators(data), start["generators"], strict=False):
            generator.set_state(random.as_torch_state(state))
        with quietly():
            self.source.seek(place["epoch"])
            return start["inherited"] is None or data._resume(start["inherited"])

    def _skip_to(self, count: int) -> bool:
        while self._history.batches < count:
            try:
                batch = next(self)
            except StopIteration:
                return False
            if self._history.batches == 1:
                self.first_skipped = batch
        return True

    def _own_state(self) -> Place:
        data, inherited = self.source.data, None
        if maker_of_places(data):
            with suppress(AttributeError, TypeError):  # A subclass may do without our __init__.
                inherited = data._place()
        states = [each.get_state().numpy().tobytes() for each in samplers.generators(data)]
        return {"generators": states, "inherited": inherited}

    def _describe(self) -> Place:
        if self._setup is None:
            data = self.source.data
            sizes = {
                "length": known_length(data),
                "batch size": getattr(data, "batch_size", None),
                "number of samples": getattr(data, "num_data", None),
                "number of parts": getattr(getattr(data, "sampler", None), "num_replicas", None),
                "number of pipelines": getattr(data, "_num_gpus", None),
            }
            self._setup = {name: n if isinstance(n, int) else None for name, n in sizes.items()}
            self._setup["kind"] = type(data).__name__
        return self._setup

    def _remember(self) -> None:
        data = self.source.data
        if id(data) in _histories or not _has_position(data):
            return
        try:
            weakref.finalize(data, _histories.pop, id(data))
        except TypeError:
            if _pinned:
                del _histories[id(_pinned.pop())]
            _pinned.append(data)
        _histories[id(data)] = self._history


def _has_position(data: Any) -> bool:
    return hasattr(data, "__next__") or hasattr(data, "next")
