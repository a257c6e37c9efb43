"""What a pass needs from a source of batches, and how the ordinary kinds provide it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .. import samplers


class NoBatches(ValueError):
    """A source gave no batch, even from the start of an epoch."""


class Source:
    """Anything that yields batches: a `DataIter` or its like, a collection, a generator."""

    is_stream = False
    """Whether a limited pass goes on where the last one stopped, rather than start over."""

    has_ended = False
    """Whether it stands between `end_epoch` and `next_epoch`."""

    def __init__(self, data: Any) -> None:
        if not any(hasattr(data, method) for method in ("__iter__", "__getitem__", "next")):
            raise TypeError(
                "expected a source of batches, such as a DataIter, a DataLoader or a list of "
                f"batches, but got a {type(data).__name__}"
            )
        self.data = data

    def batches(self, *, go_on: bool = False) -> Iterator[Any]:
        """The batches from here to the end of the epoch.

        With `go_on`, the epoch is a begun one, and is not left for the next even if it is over.
        """
        if hasattr(self.data, "next") and not hasattr(self.data, "__next__"):
            return until_stopped(self.data.next)
        if go_on and isinstance(self.data, Iterator):
            return until_stopped(self.data.__next__)
        # Wrapped, so that its `__iter__`, which may start it over, is not called again on the way.
        return until_stopped(iter(self.data).__next__)

    def length(self) -> int | None:
        """The batches in an epoch, where that is known without reading."""
        if hasattr(self.data, "_batch_count"):
            return self.data._batch_count()
        if hasattr(self.data, "_resume") and hasattr(self.data, "num_samples"):
            return -(-self.data.num_samples // self.data.batch_size)
        return known_length(self.data)

    def rewind(self) -> None:
        """Go to the start of an epoch."""
        if hasattr(self.data, "reset"):
            self.data.reset()

    def can_rewind(self) -> bool:
        """Whether a begun epoch can be left for the start of another."""
        return hasattr(self.data, "reset") or not isinstance(self.data, Iterator)

    def end_epoch(self) -> None:
        """Move any sampler on, early enough that a script's own `set_epoch` has the last word."""
        if not self.has_ended:
            samplers.advance_epoch(self.data)
            self.has_ended = True

    def next_epoch(self) -> None:
        """Leave an epoch that has been read, in whole or in part, for the one after it."""
        self.rewind()
        self.end_epoch()
        self.has_ended = False

    def seek(self, epoch: int) -> None:
        """Go to the start of epoch number `epoch`, if the source numbers its epochs."""
        if hasattr(self.data, "_seek_epoch"):
            self.data._seek_epoch(epoch)
        else:
            samplers.set_epoch(self.data, epoch)

    def prepare_pass(self, *, whole: bool) -> None:
        """Get ready to be scored, on a whole epoch or on a few batches."""
        self.rewind()

    def prepare_epoch(self) -> None:
        """Get ready to be trained on. As in MXNet, an iterator is taken as it stands."""

    def no_batches(self) -> NoBatches:
        """The error for a source that gives nothing even after `rewind`."""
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


class Stream(Source):
    """A source that only moves forward, as `modtrain.dali`'s iterators do.

    It is known by its `_read_out_epoch()`, which reads to the end of a begun epoch however long
    that takes. Its `reset()` does so only where the end is known to come, and its `__iter__`
    starts the next epoch if the last is over.
    """

    is_stream = True

    def can_rewind(self) -> bool:
        return known_length(self.data) is not None

    def prepare_pass(self, *, whole: bool) -> None:
        if whole:
            self.data._read_out_epoch()

    def prepare_epoch(self) -> None:
        self.rewind()


class Relay(Source):
    """A wrapper that must be moved as the sources inside it are, which are its `_relayed`."""

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        self._inner: Sequence[Source] = data._relayed
        self.is_stream = any(source.is_stream for source in self._inner)

    def can_rewind(self) -> bool:
        return all(source.can_rewind() for source in self._inner)

    def prepare_pass(self, *, whole: bool) -> None:
        if not self.is_stream:
            self.rewind()
            return
        for source in self._inner:
            source.prepare_pass(whole=whole)

    def prepare_epoch(self) -> None:
        if self.is_stream:
            self.rewind()

    def length(self) -> int | None:
        return self._inner[0].length()

    def no_batches(self) -> NoBatches:
        return self._inner[0].no_batches()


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
