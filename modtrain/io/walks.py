"""Reading a source while keeping its place, so that another process can go on from there.

An iterator of ours has `_place()`, a tree of plain values and of arrays that it never writes to,
and `_resume(place)`, which is False if the place does not fit. Its place may have a `setup`, the
settings that must agree. A wrapper lists the walks over its sources in `_walks`.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..errors import ModtrainWarning
from .adapters.base import Source

Place = dict[str, Any]

_MOVES = frozenset({"__iter__", "__next__", "next", "iter_next", "reset"})


class Walk:
    """The batches of a source, up to the end of its epoch. `next_epoch` moves on."""

    is_exact = False
    """Whether it resumes without reading what it has read before."""

    first_skipped: Any = None
    """The first batch that `resume` has read and passed over, if any."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._batches: Iterator[Any] | None = None
        self._held: list[Any] = []

    @property
    def is_open(self) -> bool:
        """Whether this epoch has been begun."""
        return self._batches is not None

    def can_go_back(self) -> bool:
        """Whether it can resume at a place that it has passed."""
        return self.source.can_rewind() and not self.source.is_stream

    def open(self) -> Iterator[Any]:
        """Begin this epoch, unless that has been done."""
        self._batches = self._batches or self.source.batches()
        return self._batches

    def peek(self) -> Any:
        """The next batch, which does not count as read. Raises StopIteration at the end."""
        if not self._held:
            self._before_fetch()
            self._held.append(next(self._batches or self.open()))
        return self._held[0]

    def __iter__(self) -> Walk:
        return self

    def __next__(self) -> Any:
        self.peek()
        self._after_batch()
        return self._held.pop()

    def rewind(self) -> None:
        self._close()
        self.source.rewind()

    def next_epoch(self) -> None:
        self._close()
        self.source.next_epoch()

    def seek(self, epoch: int) -> None:
        self._close()
        self.source.seek(epoch)

    def prepare_pass(self, *, whole: bool) -> None:
        self._close()
        self.source.prepare_pass(whole=whole)

    def place(self) -> Place:
        """Where it stands after the batches that it has given."""
        raise NotImplementedError

    def resume(self, place: Place) -> bool:
        """Go to `place`, if that fits. It may draw from the global generators, and set them."""
        raise NotImplementedError

    def _before_fetch(self) -> None:
        raise NotImplementedError

    def _after_batch(self) -> None:
        raise NotImplementedError

    def _close(self) -> None:
        self._batches, self.first_skipped = None, None
        self._held.clear()


class DirectWalk(Walk):
    """The walk over an iterator that knows its own place."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._inner: list[Walk] = getattr(source.data, "_walks", [])
        self._setup = {"kind": maker_of_places(source.data)}
        self._before: Place | None = None
        self.is_exact = getattr(source.data, "_is_exact", True) and all(
            walk.is_exact for walk in self._inner
        )

    def can_go_back(self) -> bool:
        return super().can_go_back() and all(walk.can_go_back() for walk in self._inner)

    def place(self) -> Place:
        at = self._before or self.source.data._place()
        return {"setup": self._setup, "is_open": self.is_open, "at": at}

    def resume(self, place: Place) -> bool:
        self._close()
        if place["setup"] != self._setup or not self.source.data._resume(place["at"]):
            return False
        if place["is_open"]:
            self._batches = self.source.batches(go_on=True)
        return True

    def _before_fetch(self) -> None:
        # A fetch that fails, or is only a peek, moves the iterator all the same.
        self._before = self._before or self.source.data._place()

    def _after_batch(self) -> None:
        self._before = None

    def _close(self) -> None:
        super()._close()
        self._before = None


def maker_of_places(data: Any) -> str | None:
    """The name of the class of ours that `data` is or extends, if that has places."""
    ours = next(filter(_is_ours, type(data).__mro__), None)
    return ours.__name__ if ours is not None and hasattr(ours, "_resume") else None


def knows_its_place(data: Any) -> bool:
    """Whether `data` has places, and no subclass moves it in ways that they would miss."""
    holders = [data, *(each for each in type(data).__mro__ if not _is_ours(each))]
    return maker_of_places(data) is not None and not any(
        _MOVES.intersection(getattr(holder, "__dict__", ())) for holder in holders
    )


def is_same(one: Any, other: Any) -> bool:
    """Whether two places are equal. One that was stored may have lists for tuples."""
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(is_same(one[key], other[key]) for key in one)
    if isinstance(one, (list, tuple)) and isinstance(other, (list, tuple)):
        return len(one) == len(other) and all(map(is_same, one, other))
    if isinstance(one, np.ndarray) or isinstance(other, np.ndarray):
        return np.array_equal(one, other)
    return bool(one == other)


def differences(saved: Any, current: Any) -> Iterator[str]:
    """How the setups in two places differ, in words."""
    if isinstance(saved, (list, tuple)) and isinstance(current, (list, tuple)):
        for pair in zip(saved, current, strict=False):
            yield from differences(*pair)
    elif isinstance(saved, Mapping) and isinstance(current, Mapping):
        then, now = saved.get("setup", {}), current.get("setup", {})
        for name in then:
            if name in now and not is_same(then[name], now[name]):
                yield f"its {name} was {then[name]!r} and is now {now[name]!r}"
        if then.get("kind") == now.get("kind"):
            for key in saved:
                yield from differences(saved[key], current.get(key))


@contextmanager
def quietly() -> Iterator[None]:
    """For a step of a move that gives one warning of its own."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ModtrainWarning)
        yield


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("modtrain.")
