"""Walking any source of batches: epoch after epoch for `fit`, once for `score` and `predict`."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from ... import random
from ...errors import ModtrainWarning
from ..foreign import foreign_source
from ..replay import ReplayWalk, lose_track
from ..walks import DirectWalk, Place, Walk, differences, knows_its_place, quietly
from .base import Relay, Source, Stream


def one_epoch(source: Any, *, reset: bool, limit: int | None = None) -> Iterator[Any]:
    """The batches of one epoch, of which at most `limit` are fetched.

    With `reset`, the pass starts at the start of an epoch, and a source with no batches is an
    error. DALI cannot go back, so there a whole pass first reads out a begun epoch, and a limited
    pass goes on where the last one stopped.
    """
    if limit is not None and limit < 0:
        raise ValueError(f"the number of batches must be None or at least 0, but got {limit}")
    walked = as_source(source)
    lose_track(source)
    if reset:
        walked.prepare_pass(whole=limit is None)
    batches = islice(walked.batches(), limit)
    if not reset or limit == 0:
        return batches
    for first in batches:
        return chain([first], batches)
    raise walked.no_batches()


class EpochIterator:
    """A source of batches that gives one whole epoch each time it is iterated.

    As in MXNet, the source is reset after each epoch, not before the first. One that numbers
    its epochs is moved to `begin_epoch`. At 0 it is left where it is, so that a second `fit` goes
    on to new epochs.

    Given a `place` from epoch `begin_epoch`, the first epoch is what is left of that one, which
    may be nothing. Moving there disturbs the global generators, so restore them afterwards.
    `resumed` is False if the place does not fit: the epoch then starts over, with a warning.
    """

    def __init__(self, source: Any, begin_epoch: int = 0, place: Place | None = None) -> None:
        self._walk = walk = as_walk(source)
        self._is_broken_off = False
        self._end_of_last: Place | None = None
        self.resumed = place is not None and _resume(
            walk, place, f"epoch {begin_epoch} starts over"
        )
        if place is not None and not self.resumed:
            self.start_over(begin_epoch)
        elif place is None and begin_epoch > 0:
            walk.seek(begin_epoch)

    def start_over(self, epoch: int) -> None:
        """Go to the start of `epoch`, before any batch has been asked for."""
        self._walk.rewind()
        self._walk.seek(epoch)

    def num_batches(self) -> int | None:
        """The batches in a whole epoch, where that is known without reading."""
        return self._walk.source.length()

    def state_dict(self) -> Place:
        """Where the source stands after the batches that have been yielded, as a tree of values.

        Once an epoch's loop has ended, that is the start of the next.
        """
        return copy.deepcopy(self._end_of_last or self._walk.place())

    def peek(self) -> Any:
        """A batch to take shapes from, which costs the coming epoch nothing.

        It is that epoch's first, or for a resumed epoch, some batch of the source.
        """
        self._open()
        if self._walk.first_skipped is not None:
            return self._walk.first_skipped
        try:
            return self._walk.peek()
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
            yield from self._walk
            self._walk.source.end_epoch()

    def advance(self) -> None:
        if self._end_of_last is None:
            self._walk.next_epoch()
        self._is_broken_off, self._end_of_last = False, None

    def _open(self) -> None:
        walk = self._walk
        if self._is_broken_off:
            self._is_broken_off = False
            walk.next_epoch()
        if walk.is_open:
            return
        walk.source.prepare_epoch()
        for _ in range(2):  # An iterator that was left at its end gets one more try.
            with suppress(StopIteration):
                walk.peek()
                return
            walk.rewind()
        raise walk.source.no_batches()

    def _peek_past_the_end(self) -> Any:
        """The first batch of the epoch after a resumed one, of which nothing is left."""
        walk, end, state = self._walk, self.state_dict(), random.get_state()
        walk.next_epoch()
        self._open()
        batch = walk.peek()
        if walk.can_go_back():
            with quietly():
                walk.resume(end)
            random.set_state(state)
        else:
            self._end_of_last = end
        return batch


def source_state(source: Any) -> Place | None:
    """The place of a source that resumes exactly; None for any other."""
    walk = as_walk(source)
    return copy.deepcopy(walk.place()) if walk.is_exact else None


def load_source_state(source: Any, mark: Place | None) -> bool:
    """Move `source` to its `mark`, if it has one. Warns if that does not fit."""
    return mark is not None and _resume(as_walk(source), mark, "it starts over")


def _resume(walk: Walk, place: Place, otherwise: str) -> bool:
    if walk.resume(copy.deepcopy(place)):
        return True
    reason = "; ".join(differences(place, walk.place())) or "its data or its settings have changed"
    warnings.warn(
        f"the saved place in the data does not fit this {type(walk.source.data).__name__}, so "
        f"{otherwise}: {reason}.",
        ModtrainWarning,
        stacklevel=4,
    )
    return False


def as_walk(data: Any) -> Walk:
    """A walk over `data`, of the kind that keeps its place best."""
    return (DirectWalk if knows_its_place(data) else ReplayWalk)(as_source(data))


def as_source(data: Any) -> Source:
    """`data` as the kind of source that it is."""
    if hasattr(data, "_relayed"):
        return Relay(data)
    if hasattr(type(data), "_read_out_epoch"):
        return Stream(data)
    return foreign_source(data) or Source(data)
