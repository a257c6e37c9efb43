"""Worker processes that make batches in shared memory: the pool, a worker's loop, their messages.

`DataLoader`'s workers take about three times the CPU time, as they map new shared memory for each
batch. Nor can they drop the tasks in flight when an epoch is left early.
"""

from __future__ import annotations

import gc
import importlib
import math
import mmap
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler, recv_handle, send_handle
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

import numpy as np
import torch

from ...errors import UnsupportedError
from .collate import ArraySpec
from .info import BatchInfo
from .makers import Made, Maker, seeded

# A loop holds one batch while it asks for the next. Whoever keeps more than this gets copies.
_ZERO_COPY_BUFFERS = 2
_POLL_SECONDS = 0.2
_GRACE_SECONDS = 0.2
_THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
)
_ALIGNMENT = 64


class _Task(NamedTuple):
    """Make batch `info` in this buffer. A new `generation` cancels the tasks of older ones."""

    generation: int
    info: BatchInfo
    buffer: int


class _Result(NamedTuple):
    """The buffer holds arrays of these specs, whose first `rows` rows are filled."""

    specs: Sequence[ArraySpec]
    rows: int
    is_last: bool


class WorkerPool:
    """Processes that make an epoch's batches round-robin, each up to `prefetch` ahead.

    Any batch may be asked for. Unless it is the next in turn, the tasks in flight are dropped.
    """

    def __init__(
        self, maker: Maker, seed: int, size: int, prefetch: int, start_method: str | None
    ) -> None:
        context = _context(start_method)
        self._ahead = size * prefetch
        self._generation = 0
        self._pending: deque[tuple[_Worker, _Task]] = deque()
        self._workers: list[_Worker] = []
        self._pid = os.getpid()
        # Unlike weakref's, this finalizer does nothing in a forked child.
        self.close = Finalize(self, _stop, (self._workers,), exitpriority=0)
        try:
            with _one_thread_each():
                for _ in range(size):
                    self._workers.append(_Worker(context, maker, seed, max(1, prefetch)))
            for worker in self._workers:
                worker.send_setup()
        except BaseException:
            self.close()
            raise

    def is_open(self) -> bool:
        """False once it is closed, and in a forked child, whose workers these are not."""
        return self.close.still_active() and self._pid == os.getpid()

    def prefetch_from(self, info: BatchInfo) -> None:
        """Begin on batch `info` and those after it."""
        self._schedule(info, self._ahead)

    def get(self, info: BatchInfo) -> Made:
        """Batch `info`. Raises what the source raised for it."""
        self._schedule(info, max(1, self._ahead))
        worker, task = self._pending[0]
        if (outcome := worker.wait_for(task)) is None:
            self.close()
            raise RuntimeError(worker.exit_reason(info))
        self._pending.popleft()
        if isinstance(outcome, _Failure):
            raise outcome.exception()
        made = worker.collect(task, outcome)
        if not made.is_last:
            self.prefetch_from(info._replace(iteration=info.iteration + 1))
        return made

    def _schedule(self, first: BatchInfo, count: int) -> None:
        if self._pending and self._pending[0][1].info != first:
            self._pending.clear()
            self._generation += 1
            for worker in self._workers:
                worker.drop_replies()
        for iteration in range(first.iteration + len(self._pending), first.iteration + count):
            worker = self._workers[iteration % len(self._workers)]
            # A worker keeps to the order of its tasks, so a dropped one's buffer is free already.
            taken = {task.buffer for owner, task in self._pending if owner is worker}
            info = first._replace(iteration=iteration)
            task = _Task(self._generation, info, worker.free_buffer(taken))
            self._pending.append((worker, task))
            worker.send(task)


class _Worker:
    """The parent's handle on one process. Its death is noticed when a batch is awaited."""

    def __init__(self, context: Any, maker: Maker, seed: int, depth: int) -> None:
        self._buffers = [SharedBuffer() for _ in range(depth + _ZERO_COPY_BUFFERS)]
        self._argument = _MakerArgument(maker)
        self._pipe, far_end = context.Pipe()
        self.process = context.Process(
            target=_worker_loop,
            args=(far_end, self._argument, len(self._buffers), seed),
            name="modtrain-worker",
            daemon=True,
        )
        with far_end:
            self.process.start()

    def send_setup(self) -> None:
        """Send the buffers, and the maker unless it was inherited."""
        with suppress(ConnectionError):
            for buffer in self._buffers:
                send_handle(self._pipe, buffer.descriptor, self.process.pid)
            if self._argument.content is not None:
                self._pipe.send_bytes(self._argument.content)
        self._argument.content = None

    def send(self, task: _Task | None) -> None:
        with suppress(ConnectionError):
            self._pipe.send(task)

    def free_buffer(self, taken: set[int]) -> int:
        buffers = enumerate(self._buffers)
        return min(i for i, buffer in buffers if i not in taken and not buffer.is_in_use())

    def drop_replies(self) -> None:
        """Left unread, they would in time fill the pipe and stop both processes."""
        with suppress(EOFError, OSError):
            while self._pipe.poll():
                self._pipe.recv_bytes()

    def wait_for(self, task: _Task) -> _Result | _Failure | None:
        """Wait for the answer to `task`, which is None if the process has died."""
        with suppress(EOFError, ConnectionError):
            # The pipe alone would not tell of its death, if a child of the source holds it open.
            while (has_reply := self._pipe.poll(_POLL_SECONDS)) or self.process.is_alive():
                if has_reply:
                    generation, outcome = self._pipe.recv()
                    if generation == task.generation:
                        return outcome
        return None

    def collect(self, task: _Task, result: _Result) -> Made:
        """The finished batch. Its buffer is not written to while anything refers to it."""
        if result.rows == 0:
            return Made([], result.is_last)
        is_zero_copy = sum(buffer.is_in_use() for buffer in self._buffers) < _ZERO_COPY_BUFFERS
        whole = self._buffers[task.buffer].allocate(result.specs)
        arrays = [array[: result.rows] for array in whole]
        return Made(arrays if is_zero_copy else [array.copy() for array in arrays], result.is_last)

    def exit_reason(self, awaited: BatchInfo) -> str:
        code = self.process.exitcode
        if code == -signal.SIGKILL:
            cause = "was killed by SIGKILL, which is what the system does when memory runs out"
        elif code < 0:
            cause = f"was killed by signal {-code} ({signal.strsignal(-code)})"
        else:
            cause = (
                f"exited with code {code} (any error of its own is printed above; a script that "
                "spawns workers needs `if __name__ == '__main__':`)"
            )
        return (
            f"worker process {self.process.pid} {cause}. It was to make batch {awaited.iteration} "
            f"of epoch {awaited.epoch_idx}. To debug the source, pass num_workers=0."
        )

    def release(self) -> None:
        """End the process now. Batches in use keep their memory."""
        self.process.kill()
        self.process.join()
        self._pipe.close()
        for buffer in self._buffers:
            buffer.close()
        self._buffers.clear()


def _stop(workers: list[_Worker]) -> None:
    """Give the workers a moment to flush what they have printed."""
    try:
        for worker in workers:
            worker.send(None)
        deadline = time.monotonic() + _GRACE_SECONDS
        for worker in workers:
            worker.process.join(max(0, deadline - time.monotonic()))
    finally:
        for worker in workers:
            worker.release()


def _context(start_method: str | None) -> Any:
    if os.name != "posix":
        raise UnsupportedError("worker processes need Linux or macOS: pass num_workers=0")
    chosen = start_method or multiprocessing.get_start_method(allow_none=True)
    return multiprocessing.get_context(chosen or ("fork" if sys.platform == "linux" else "spawn"))


@contextmanager
def _one_thread_each() -> Iterator[None]:
    """Libraries read these as they load, which in a spawned process is before our code runs."""
    unset = [name for name in _THREAD_LIMITS if name not in os.environ]
    os.environ.update(dict.fromkeys(unset, "1"))
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]


def _worker_loop(
    parent: Connection, argument: _MakerArgument | None, buffer_count: int, seed: int
) -> None:
    """Answer each task with `(generation, outcome)`, until None comes or the parent is gone."""
    # After a fork, collecting would copy the parent's pages, and could free its CUDA tensors.
    gc.freeze()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    with suppress(EOFError, ConnectionError):
        buffers = [SharedBuffer(recv_handle(parent)) for _ in range(buffer_count)]
        maker = argument.maker if argument else _unpickled(parent.recv_bytes())
        _use_one_thread()
        for task in _tasks(parent):
            buffer = buffers[task.buffer]
            outcome = maker if isinstance(maker, _Failure) else _run_task(maker, task, buffer, seed)
            parent.send((task.generation, outcome))


def _tasks(parent: Connection) -> Iterator[_Task]:
    waiting: deque[_Task] = deque()
    while True:
        while not waiting or parent.poll():
            if (task := parent.recv()) is None:
                return
            if waiting and waiting[0].generation != task.generation:
                waiting.clear()
            waiting.append(task)
        yield waiting.popleft()


def _run_task(maker: Maker, task: _Task, buffer: SharedBuffer, seed: int) -> _Result | _Failure:
    try:
        with seeded(seed, task.info):
            arrays, is_last = maker.make(task.info, buffer.allocate)
    except Exception as error:
        iteration, epoch = task.info
        return _Failure.of(error, f"making batch {iteration} of epoch {epoch}")
    return _Result(buffer.specs, len(arrays[0]) if arrays else 0, is_last)


def _unpickled(content: bytes) -> Maker | _Failure:
    try:
        return pickle.loads(content)
    except Exception as cause:
        error = RuntimeError(
            f"a spawned worker cannot load the source ({cause}). Define it at the top of a module "
            "that the worker can import, outside `if __name__ == '__main__':`."
        )
        error.__cause__ = cause
        return _Failure.of(error, "starting")


def _use_one_thread() -> None:
    """The workers are the parallelism. Besides, OpenMP's pool hangs when used after a fork."""
    torch.set_num_threads(1)
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)  # 1 would wait for threads that a fork has not copied.
    with suppress(ImportError):
        importlib.import_module("threadpoolctl").threadpool_limits(1, "blas")


def _exit_with_parent(parent_id: int) -> None:
    """Runs on a thread, so that a parent's death also ends a worker that is stuck in its source."""
    parent = multiprocessing.parent_process()
    # `is_alive` watches a pipe, which the parent's other children may hold open.
    while parent and parent.is_alive() and os.getppid() == parent_id:
        parent.join(_POLL_SECONDS)
    os._exit(1)


class WorkerTraceback(Exception):
    """The cause of an exception that was raised in a worker: its traceback there."""


class _Failure(NamedTuple):
    """An exception on its way from a worker. Pickling drops a traceback, so that goes as text."""

    pickled: bytes
    summary: str
    report: str

    @staticmethod
    def of(error: Exception, activity: str) -> _Failure:
        pickled = b""
        with suppress(Exception):
            pickled = pickle.dumps(error)
        lines = "".join(traceback.format_exception(error)).rstrip()
        report = f"in worker process {os.getpid()}, while {activity}:\n{lines}"
        return _Failure(pickled, f"{type(error).__name__}: {error}", report)

    def exception(self) -> Exception:
        try:
            error = pickle.loads(self.pickled)
        except Exception:
            error = RuntimeError(self.summary)
        error.__cause__ = WorkerTraceback(self.report)
        return error


class _MakerArgument:
    """A maker as an argument of a process. A forked one inherits it, and any other gets None.

    It is then pickled into `content`, to be sent once the process runs. Locks and shared values
    can be pickled only during `start()`, but `start()` hangs on a large argument if the process
    dies before it has read it.
    """

    def __init__(self, maker: Maker) -> None:
        self.maker = maker
        self.content: bytes | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        self.content = _pickled(self.maker)
        return type(None), ()


def _pickled(maker: Maker) -> bytes:
    try:
        by_value = importlib.import_module("cloudpickle").dumps
    except ImportError:
        by_value = None
    # Plain pickle names a function for the worker to import, which it cannot do from a notebook.
    is_interactive = not hasattr(sys.modules["__main__"], "__file__")
    ways = (by_value, ForkingPickler.dumps) if is_interactive else (ForkingPickler.dumps, by_value)
    errors = []
    for dumps in filter(None, ways):
        try:
            return bytes(dumps(maker))
        except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
            errors.append(error)
    install = "" if by_value else "install cloudpickle for lambdas and closures, "
    raise TypeError(
        f"the source cannot be sent to spawned workers, as it cannot be pickled ({errors[-1]}). "
        "Define its functions and classes at the top of a module and open its files on first use, "
        f"{install}or pass start_method='fork' or num_workers=0."
    ) from errors[-1]


class SharedBuffer:
    """Room for one batch, which a worker fills and its parent reads in place.

    Both hold a descriptor of one file in memory, which grows to the largest batch. It has no name,
    so the system frees it however they end.
    """

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = _anonymous_file() if descriptor is None else descriptor
        self.close = weakref.finalize(self, os.close, self.descriptor)
        self._mapping: mmap.mmap | None = None
        self._bytes: weakref.ref[np.ndarray] | None = None
        self.specs: Sequence[ArraySpec] = ()

    def is_in_use(self) -> bool:
        """Whether anything still refers to the arrays that it last gave, or to a view of them."""
        return self._bytes is not None and self._bytes() is not None

    def allocate(self, specs: Sequence[ArraySpec]) -> list[np.ndarray]:
        """Arrays that lie one after another, at the same offsets in every process."""
        slices, stop = [], 0
        for shape, dtype in specs:
            start = stop + -stop % _ALIGNMENT
            slices.append(slice(start, stop := start + math.prod(shape) * dtype.itemsize))
        whole = np.frombuffer(self._map(stop), np.uint8)
        self._bytes, self.specs = weakref.ref(whole), specs
        return [
            whole[extent].view(dtype).reshape(shape)
            for (shape, dtype), extent in zip(specs, slices, strict=True)
        ]

    def _map(self, size: int) -> mmap.mmap:
        if self._mapping is None or len(self._mapping) < size:
            size = max(size, mmap.PAGESIZE)
            if os.fstat(self.descriptor).st_size < size:
                os.ftruncate(self.descriptor, size)
            self._mapping = mmap.mmap(self.descriptor, size)
        return self._mapping


def _anonymous_file() -> int:
    try:
        # Unlike /dev/shm, this is not held to the 64 MB that containers allow by default.
        return os.memfd_create("modtrain-batch")
    except (AttributeError, OSError):
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())
