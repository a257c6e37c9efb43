"""Making batches on threads, ahead of their use and in a fixed order."""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from itertools import islice
from queue import SimpleQueue
from typing import Generic, TypeVar

_Result = TypeVar("_Result")

Task = Callable[[], None]
_Queue = SimpleQueue[tuple[Task, Future[None]] | None]


class Prefetcher(Generic[_Result]):
    """Runs up to `depth` jobs ahead, on `threads` threads that end when it is dropped.

    A job is a result and the tasks that fill it in. Tasks may run in any order, or twice. They
    must not refer to the prefetcher's owner, or a queued task would keep the threads alive.
    `taken` counts the jobs that `next` has handed out or raised the error of, since `start`.
    """

    def __init__(self, threads: int, depth: int) -> None:
        self.taken = 0
        self._threads, self._depth = threads, depth
        self._pool = _ThreadPool(threads)
        self._jobs: Iterator[tuple[_Result, Sequence[Task]]] = iter(())
        self._ahead: deque[tuple[_Result, Sequence[Task], list[Future[None]]]] = deque()

    def start(self, jobs: Iterator[tuple[_Result, Sequence[Task]]]) -> None:
        """Cancel the jobs in flight, and begin on these."""
        if self._pool.is_alive():
            for *_, futures in self._ahead:
                for future in futures:
                    future.cancel()
        self._ahead.clear()
        self._jobs, self.taken = jobs, 0
        self._top_up()

    def next(self) -> _Result | None:
        """The next job's result, or None after the last. Raises what its first failed task did."""
        self._top_up()
        if not self._ahead:
            return None
        # Waiting comes before taking, so that an interrupted wait loses no batch.
        wait(self._ahead[0][2])
        result, _, futures = self._ahead.popleft()
        self.taken += 1
        self._top_up()
        while futures:
            # No name may hold a failed future: its error's traceback holds this frame, and the
            # cycle would keep the threads until the next garbage collection.
            futures.pop(0).result()
        return result

    def peek(self) -> _Result | None:
        """The next job's result, if it is ready and sound."""
        if not self._ahead:
            return None
        result, _, futures = self._ahead[0]
        return result if all(each.done() and not each.exception() for each in futures) else None

    def _top_up(self) -> None:
        if not self._pool.is_alive():
            self._pool = _ThreadPool(self._threads)
            for _, tasks, futures in self._ahead:
                futures[:] = map(self._pool.submit, tasks)
        for result, tasks in islice(self._jobs, self._depth - len(self._ahead)):
            self._ahead.append((result, tasks, list(map(self._pool.submit, tasks))))


class _ThreadPool:
    """Daemon threads, in place of a `ThreadPoolExecutor`.

    That works off its whole queue before the process may exit, and takes no more work once the
    main thread has returned, which would stop a run on any other thread.
    """

    def __init__(self, size: int) -> None:
        self._pid = os.getpid()
        self._queue = _Queue()
        stopping = threading.Event()
        threads = [
            threading.Thread(
                target=_work, args=(self._queue, stopping), name="modtrain-prefetch", daemon=True
            )
            for _ in range(size)
        ]
        for thread in threads:
            thread.start()
        # This also runs at exit, where a thread cut off inside OpenCV would abort the process.
        self._stop = weakref.finalize(self, _stop, threads, self._queue, stopping, self._pid)

    def is_alive(self) -> bool:
        """False at exit, and in a forked child, which inherits this object but not its threads."""
        return self._stop.alive and self._pid == os.getpid()

    def submit(self, task: Task) -> Future[None]:
        future: Future[None] = Future()
        self._queue.put((task, future))
        return future


def _work(queue: _Queue, stopping: threading.Event) -> None:
    while (item := queue.get()) is not None and not stopping.is_set():
        task, future = item
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(task())
            except BaseException as error:
                future.set_exception(error)
        del item, task, future


def _stop(
    threads: list[threading.Thread], queue: _Queue, stopping: threading.Event, pid: int
) -> None:
    if pid != os.getpid():
        return
    stopping.set()
    for _ in threads:
        queue.put(None)
    # The garbage collector may call this on one of the threads, in the middle of anything.
    if threading.current_thread() not in threads:
        for thread in threads:
            thread.join()
