"""The processes that train one model together, on `torch.distributed`."""

import atexit
import os
import secrets
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from . import _cuda
from .errors import ModtrainError, ModtrainWarning, WorkerError

T = TypeVar("T")

Wait = Callable[[], None]
"""Call it before the result of a collective is used. On a GPU it orders streams, not the host."""

TIMEOUT = 600.0
"""How many seconds a worker waits for a silent one, by default."""

_PLAINLY = nullcontext()
_LAUNCH_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class Sums:
    """Of some numbers over the workers, on their way. Calling it waits for them."""

    def __init__(
        self, result: Callable[[], Sequence[float]], have_arrived: Callable[[], bool]
    ) -> None:
        self._result, self.have_arrived = result, have_arrived

    def __call__(self) -> Sequence[float]:
        return self._result()


class ProcessGroup:
    """One process on its own. With more, all must call the same methods in the same order."""

    rank = 0
    size = 1
    gloo: Any = None
    """PyTorch's group that carries the messages, for its own library calls."""

    def all_gather_object(self, value: T) -> list[T]:
        """Every worker's `value`, by rank."""
        return [value]

    def broadcast_object(self, value: T) -> T:
        """The `value` of rank 0."""
        return value

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """What `work` returns there. If the file system refuses it, all raise that error."""
        result: Any = None
        try:
            result = work() if self.rank == 0 else None
        except (OSError, ModtrainError) as error:
            self.broadcast_object(error)
            raise
        if isinstance(result := self.broadcast_object(result), Exception):
            raise result
        return result

    def all_reduce_counts(self, *numbers: int) -> Sequence[int]:
        """The sum of each number over the workers. It never waits for a GPU."""
        return [int(total) for total in self.start_sums(*numbers)()]

    def start_sums(self, *numbers: float) -> Sums:
        """Send for their sums, and go on."""
        return Sums(lambda: numbers, lambda: True)

    def all_reduce(self, flat: torch.Tensor) -> Wait:
        """Start to replace a flat buffer with its sum over the workers."""
        return lambda: None

    def uses_nccl(self, device: torch.device) -> bool:
        """Whether buffers on `device` travel without the host. It is the same on all workers."""
        return False

    def naming_lost_workers(self) -> AbstractContextManager[None]:
        """Within `with`, a collective that fails raises `WorkerError`."""
        return _PLAINLY

    def broadcast(self, flat: torch.Tensor, root: int = 0) -> None:
        """Replace a flat buffer with that of the worker `root`."""


SINGLE_PROCESS = ProcessGroup()


class _TorchProcessGroup(ProcessGroup):
    """Messages go through Gloo, and a GPU's buffers through NCCL where that works."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timedelta(seconds=timeout)
        if not dist.is_initialized():
            _start(self._timeout)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.gloo = dist.new_group(backend="gloo", timeout=self._timeout)
        self._by_device: dict[torch.device, Any] = {}

    def all_gather_object(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        with self.naming_lost_workers():
            dist.all_gather_object(values, value, self.gloo)
        return values

    def broadcast_object(self, value: T) -> T:
        box = [value]
        with self.naming_lost_workers():
            dist.broadcast_object_list(box, 0, self.gloo)
        return box[0]

    def start_sums(self, *numbers: float) -> Sums:
        work = self._start_all_reduce(sums := torch.tensor(numbers, dtype=torch.float64), self.gloo)

        def result() -> Sequence[float]:
            self._wait(work)
            return sums.tolist()

        return Sums(result, work.is_completed)

    def all_reduce(self, flat: torch.Tensor) -> Wait:
        return partial(self._wait, self._start_all_reduce(flat, self._group_for(flat.device)))

    def uses_nccl(self, device: torch.device) -> bool:
        return self._group_for(device) is not self.gloo

    def broadcast(self, flat: torch.Tensor, root: int = 0) -> None:
        group = self._group_for(flat.device)
        with self.naming_lost_workers():
            dist.broadcast(flat, root, group)

    def _start_all_reduce(self, flat: torch.Tensor, group: Any) -> Any:
        with self.naming_lost_workers():
            return dist.all_reduce(flat, group=group, async_op=True)

    def _wait(self, work: Any) -> None:
        with self.naming_lost_workers():
            work.wait()

    def _group_for(self, device: torch.device) -> Any:
        if device not in self._by_device:
            on_gpus = self.all_reduce_counts(device.type == "cuda")[0] == self.size
            self._by_device[device] = (self._try_nccl(device) if on_gpus else None) or self.gloo
        return self._by_device[device]

    def _try_nccl(self, device: torch.device) -> Any:
        failure = ""
        try:
            with _cuda.current(device):
                group: Any = dist.new_group(backend="nccl", timeout=self._timeout)
                dist.all_reduce(one := torch.ones(1, device=device), group=group)
            if one.item() != self.size:
                failure = "a trial sum came out wrong"
        except Exception as error:
            failure = str(error).strip() or type(error).__name__
        if failure := max(self.all_gather_object(failure)):
            message = f"NCCL is not usable ({failure}); workers sum their gradients through Gloo"
            warnings.warn(message, ModtrainWarning, stacklevel=2)
            return None
        return group

    @contextmanager
    def naming_lost_workers(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise WorkerError(
                f"worker {self.rank} of {self.size} has lost the others: one has died, or has "
                f"been silent for {self._timeout.total_seconds():g} seconds. See the others' logs."
            ) from error


_group: ProcessGroup | None = None


def join(timeout: float = TIMEOUT) -> ProcessGroup:
    """The workers of this job. The first call waits for all of them."""
    global _group
    if _group is None:
        _group = _TorchProcessGroup(timeout)
    return _group


def naming_lost_shards(workers: ProcessGroup | None) -> AbstractContextManager[None]:
    """For a pass of a model that is sharded over `workers`, and so calls collectives of its own."""
    return _PLAINLY if workers is None else _naming_transport_errors(workers)


@contextmanager
def _naming_transport_errors(workers: ProcessGroup) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        is_lost = isinstance(error, dist.DistError) or "gloo/transport" in str(error)
        with workers.naming_lost_workers() if is_lost else _PLAINLY:
            raise


def current_group() -> ProcessGroup:
    """The workers that this process has joined, or else itself."""
    return _group or SINGLE_PROCESS


def has_default_group() -> bool:
    """Whether `torch.distributed` has been started, by us or by the script."""
    return dist.is_available() and dist.is_initialized()


def launch_rank() -> int:
    """This process's rank, also before it has joined the others."""
    return dist.get_rank() if has_default_group() else int(os.environ.get("RANK") or 0)


def launch_size() -> int:
    """How many workers have been started, whether or not this one has joined them."""
    if has_default_group():
        return dist.get_world_size()
    is_launched = all(name in os.environ for name in _LAUNCH_VARIABLES)
    return int(os.environ["WORLD_SIZE"]) if is_launched else 1


def local_rank() -> int | None:
    """This process's number on its machine, if it is one of several workers."""
    has_one = launch_size() > 1 and "LOCAL_RANK" in os.environ
    return int(os.environ["LOCAL_RANK"]) if has_one else None


def is_rank_zero() -> bool:
    """Whether this process writes the job's files."""
    return current_group().rank == 0


def _start(timeout: timedelta) -> None:
    if missing := [name for name in _LAUNCH_VARIABLES if name not in os.environ]:
        raise WorkerError(
            f"a distributed kvstore needs the variables that torchrun sets, and {missing[0]} is "
            "missing. Start the script as `torchrun --nproc-per-node N script.py`; MXNet's "
            "launch.py and its parameter servers are not used. For one process, use 'local'."
        )
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    # torchrun keeps its store across restarts, and in it the addresses of dead workers.
    store = dist.PrefixStore(_agree_on_a_name(store, rank, size, timeout), store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


def _agree_on_a_name(store: Any, rank: int, size: int, timeout: timedelta) -> str:
    """A name that no earlier attempt used. Restart counts would not do: machines differ in them."""
    own = secrets.token_hex(8)
    if rank:
        store.set(f"modtrain/asks/{rank}", own)
        name = store.get(f"modtrain/answers/{own}").decode()
        store.add(f"modtrain/heard/{name}", 1)
        return name
    deadline = time.monotonic() + timeout.total_seconds()
    while (heard := store.add(f"modtrain/heard/{own}", 0)) < size - 1:
        if time.monotonic() > deadline:
            raise WorkerError(f"only {heard + 1} of {size} workers have started within {timeout}")
        for other in range(1, size):
            if store.check([key := f"modtrain/asks/{other}"]):
                store.set(f"modtrain/answers/{store.get(key).decode()}", own)
        time.sleep(0.02)
    return own
