"""Reading one source on a thread."""

from __future__ import annotations

import threading
import weakref
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch

from ...batch.clone import clone_batch
from ..adapters.base import NoBatches, Source
from ..walks import Place, Walk, is_same

# A source that is blocked for good, on a queue or a socket, must not hold up the program's exit.
_PATIENCE_SECONDS = 5


class Pinning:
    """The GPU for which the thread pins its copies, which may be named after it has started."""

    gpu: torch.device | None = None


class ReadAhead(Source):
    """A source whose batches are read up to `depth` ahead, and fetched with `take`.

    Its thread lasts from an epoch's first batch to its end. Between epochs, the source is as it
    would be without it, and others may use it.
    """

    def __init__(self, walk: Walk, depth: int) -> None:
        super().__init__(walk.source.data)
        self.is_stream = walk.source.is_stream
        self._walk, self._depth = walk, depth
        self._reader: _Reader | None = None
        self.pinning = Pinning()

    def take(self) -> Any:
        """The next batch, or None at the end of the epoch. An error stays until `rewind`."""
        self._reader = self._reader or _Reader(self._walk, self._depth, self.pinning)
        return self._reader.take()

    def place(self) -> Place:
        """Where the source stood after the last batch that was taken."""
        return self._reader.place if self._reader else self._walk.place()

    def resume(self, place: Place) -> bool:
        reader = self._reader
        is_there = reader is not None and is_same(place, reader.place) and not reader.has_failed()
        if is_there and not self._walk.can_go_back():
            return True  # The batches in hand could not be read again.
        self._stop()
        return self._walk.resume(place)

    def length(self) -> int | None:
        return self._walk.source.length()

    def rewind(self) -> None:
        if self._reader is None:
            if self.can_rewind():
                self._walk.rewind()
        elif self.can_rewind() or self._reader.is_at_end():
            self._stop()
            self._walk.next_epoch()
        # Otherwise the source only goes forward, and the batches in hand are still its next.

    def can_rewind(self) -> bool:
        return self._walk.source.can_rewind()

    def no_batches(self) -> NoBatches:
        return self._walk.source.no_batches()

    def seek(self, epoch: int) -> None:
        if self._reader and (self.is_stream or self.can_rewind()):
            self._stop()
            self._walk.next_epoch()
        self._walk.seek(epoch)

    def prepare_pass(self, *, whole: bool) -> None:
        if self._reader is None:
            self._walk.prepare_pass(whole=whole)
        elif not self.is_stream:
            self.rewind()
        elif whole or self._reader.is_at_end():
            self._stop()
            self._walk.prepare_pass(whole=True)

    def _stop(self) -> None:
        if self._reader is not None:
            self._reader.stop()
            self._reader = None


class _Read(NamedTuple):
    batch: Any
    place_after: Place


class _End(NamedTuple):
    error: BaseException | None


class _Reader:
    """The thread. It does not refer to this object, and ends when this is dropped."""

    def __init__(self, walk: Walk, depth: int, pinning: Pinning) -> None:
        self.place = walk.place()
        walk.open()  # A DataLoader starts its workers here, which is safer on this thread.
        self._ready: SimpleQueue[Any] = SimpleQueue()
        self._permits: SimpleQueue[bool] = SimpleQueue()
        self._next: Any = None
        for _ in range(depth):
            self._permits.put(True)
        stopping = threading.Event()
        self._thread = threading.Thread(
            target=_read,
            args=(walk, pinning, self._ready, self._permits, stopping),
            name="modtrain-read-ahead",
            daemon=True,
        )
        self._thread.start()
        self._dismiss = weakref.finalize(self, _dismiss, self._thread, self._permits, stopping)

    def is_at_end(self) -> bool:
        """Whether no batch follows. It may have to wait to know."""
        if self._next is None:
            self._next = self._ready.get()
        return isinstance(self._next, _End)

    def has_failed(self) -> bool:
        return self.is_at_end() and self._next.error is not None

    def take(self) -> Any:
        if self.is_at_end():
            self._thread.join()
            if self._next.error is not None:
                raise self._next.error
            return None
        (batch, self.place), self._next = self._next, None
        self._permits.put(True)
        return batch

    def stop(self) -> None:
        """Return only once the thread has let go of the source."""
        self._dismiss()
        self._thread.join()


def _read(
    walk: Walk,
    pinning: Pinning,
    ready: SimpleQueue[Any],
    permits: SimpleQueue[bool],
    stopping: threading.Event,
) -> None:
    try:
        while permits.get() and not stopping.is_set():
            if (batch := next(walk, None)) is None:
                break
            ready.put(_Read(clone_batch(batch, pinning.gpu), walk.place()))
    except BaseException as error:
        ready.put(_End(error))
    else:
        ready.put(_End(None))


def _dismiss(
    thread: threading.Thread, permits: SimpleQueue[bool], stopping: threading.Event
) -> None:
    stopping.set()
    permits.put(False)
    if thread is not threading.current_thread():  # The garbage collector runs on any thread.
        thread.join(_PATIENCE_SECONDS)
