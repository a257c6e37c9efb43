"""The processes that train one model together, on `torch.distributed`."""

import atexit
import os
import secrets
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from . import _cuda
from .errors import ModtrainWarning, WorkerError

T = TypeVar("T")

Wait = Callable[[], None]
"""Call it before the result of a collective is used. On a GPU it orders streams, not the host."""

# In float32 elements, 25 MB: enough to fill a link, and several buckets travel at once.
_BUCKET = 25 * 2**18
_LAUNCH_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class ProcessGroup:
    """One process on its own. With more, all must call the same methods in the same order."""

    rank = 0
    size = 1

    def all_gather_object(self, value: T) -> list[T]:
        """Every worker's `value`, by rank."""
        return [value]

    def broadcast_object(self, value: T) -> T:
        """The `value` of rank 0."""
        return value

    def all_reduce_counts(self, *numbers: int) -> Sequence[int]:
        """The sum of each number over the workers. It never waits for a GPU."""
        return numbers

    def all_reduce(self, flat: torch.Tensor) -> Wait:
        """Start to replace a flat buffer with its sum over the workers."""
        return lambda: None

    def broadcast(self, flat: torch.Tensor) -> None:
        """Replace a flat buffer with that of rank 0."""


SINGLE_PROCESS = ProcessGroup()


class _TorchProcessGroup(ProcessGroup):
    """Messages go through Gloo, and a GPU's buffers through NCCL where that works."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timedelta(seconds=timeout)
        if not dist.is_initialized():
            _start(self._timeout)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._gloo: Any = dist.new_group(backend="gloo", timeout=self._timeout)
        self._by_device: dict[torch.device, Any] = {}

    def all_gather_object(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        with self._naming_lost_workers():
            dist.all_gather_object(values, value, self._gloo)
        return values

    def broadcast_object(self, value: T) -> T:
        box = [value]
        with self._naming_lost_workers():
            dist.broadcast_object_list(box, 0, self._gloo)
        return box[0]

    def all_reduce_counts(self, *numbers: int) -> Sequence[int]:
        sums = torch.tensor(numbers, dtype=torch.int64)
        with self._naming_lost_workers():
            dist.all_reduce(sums, group=self._gloo)
        return sums.tolist()

    def all_reduce(self, flat: torch.Tensor) -> Wait:
        group = self._group_for(flat.device)
        with self._naming_lost_workers():
            works = [dist.all_reduce(b, group=group, async_op=True) for b in flat.split(_BUCKET)]

        def wait() -> None:
            with self._naming_lost_workers():
                for work in works:
                    work.wait()

        return wait

    def broadcast(self, flat: torch.Tensor) -> None:
        group = self._group_for(flat.device)
        with self._naming_lost_workers():
            dist.broadcast(flat, 0, group)

    def _group_for(self, device: torch.device) -> Any:
        if device not in self._by_device:
            on_gpus = self.all_reduce_counts(device.type == "cuda")[0] == self.size
            self._by_device[device] = (self._try_nccl(device) if on_gpus else None) or self._gloo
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
    def _naming_lost_workers(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise WorkerError(
                f"worker {self.rank} of {self.size} has lost the others: one has died, or has "
                f"been silent for {self._timeout.total_seconds():g} seconds. See the others' logs."
            ) from error


_group: ProcessGroup | None = None


def join(timeout: float) -> ProcessGroup:
    """The workers of this job. The first call waits for all of them."""
    global _group
    if _group is None:
        _group = _TorchProcessGroup(timeout)
    return _group


def current_group() -> ProcessGroup:
    """The workers that this process has joined, or else itself."""
    return _group or SINGLE_PROCESS


def launch_rank() -> int:
    """This process's rank, also before it has joined the others."""
    is_started = dist.is_available() and dist.is_initialized()
    return dist.get_rank() if is_started else int(os.environ.get("RANK") or 0)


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
