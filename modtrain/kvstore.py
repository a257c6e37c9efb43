"""How gradients are shared: `mx.kv`."""

import zlib
from collections.abc import Callable
from numbers import Integral
from pathlib import Path
from typing import Any

import torch

from . import _distributed
from ._files import StrPath, atomic_write
from ._optional import import_mxnet, is_mxnet
from .errors import (
    CallOrderError,
    ParameterError,
    ShapeError,
    UnsupportedError,
    WorkerError,
    lacking,
)
from .ndarray import NDArray
from .ndarray.interop import as_tensor, to_mxnet
from .optimizer import get_updater

__all__ = ["KVStore", "create"]

# In MXNet these choose where the sum is taken. Here it is always on the first device.
_ONE_PROCESS = (
    "local",
    "device",
    "nccl",
    "local_update_cpu",
    "local_allreduce",
    "local_allreduce_cpu",
    "local_allreduce_device",
)
_SEVERAL_PROCESSES = ("dist", "dist_sync", "dist_device_sync", "dist_sync_device")

Key = int | str


class KVStore:
    """Says who sums their gradients: the devices of this process, or of all that torchrun began.

    For a loop written by hand, it also holds arrays by key. There is no server: each worker has
    its own copy, and all must make the same calls of `init` and `push`, in the same order.
    """

    def __init__(self, name: str = "local", *, timeout: float = _distributed.TIMEOUT) -> None:
        if not isinstance(name, str):
            raise TypeError(f"kvstore must be a name, a KVStore or None, but is {name!r}")
        if "async" in (name := name.lower()):
            raise UnsupportedError(
                f"kvstore {name!r} lets a parameter server apply each worker's stale gradients as "
                "they come, and modtrain has no such server. Use 'dist_sync'."
            )
        if name not in _ONE_PROCESS + _SEVERAL_PROCESSES:
            raise ValueError(
                f"unknown kvstore {name!r}: use 'local', 'device', 'dist_sync' or None"
            )
        self._type = name
        self._workers = (
            _distributed.join(timeout)
            if name in _SEVERAL_PROCESSES
            else _distributed.SINGLE_PROCESS
        )
        self._values: dict[Key, NDArray] = {}
        self._updater: Any = None

    @property
    def type(self) -> str:
        """The name that it was made with."""
        return self._type

    @property
    def rank(self) -> int:
        """This process's number among the workers, from 0."""
        return self._workers.rank

    @property
    def num_workers(self) -> int:
        """How many processes sum their gradients."""
        return self._workers.size

    def init(self, key: Any, value: Any) -> None:
        """Store a copy of `value` under a new key, or a list under several. Rank 0's counts."""
        given = _by_key(key, value)
        for name, arrays in given.items():
            if name in self._values or len(arrays) > 1:
                raise ParameterError(f"the key {name!r} can be given its first value only once")
        self._check_agreement("init", given)
        for name, (array,) in given.items():
            tensor = as_tensor(array).clone(memory_format=torch.contiguous_format)
            self._workers.broadcast(tensor.view(-1))
            self._values[name] = NDArray(tensor)

    def push(self, key: Any, value: Any, priority: int = 0) -> None:
        """Sum each key's arrays over devices and workers, and give the sum to the updater.

        Without an updater, the sum replaces the stored value.
        """
        given = self._known(key, value)
        self._check_agreement("push", given)
        for name, arrays in given.items():
            stored = self._values[name]
            total = torch.zeros_like(as_tensor(stored))
            for array in arrays:
                total += as_tensor(array).to(total)
            wait = self._workers.all_reduce(total.view(-1))
            wait()
            if self._updater is None:
                stored[:] = total
            else:
                self._update(name, NDArray(total), stored)

    def pull(
        self, key: Any, out: Any = None, priority: int = 0, ignore_sparse: bool = True
    ) -> None:
        """Copy each key's value into its array in `out`, or into each of its list."""
        given = self._known(key, out)
        for name, arrays in given.items():
            for array in arrays:
                if isinstance(array, NDArray) or is_mxnet(array, "ndarray.NDArray"):
                    self._values[name].copyto(array)
                else:
                    raise TypeError(f"pull writes to NDArrays, but got a {type(array).__name__}")

    def pushpull(self, key: Any, value: Any, out: Any = None, priority: int = 0) -> None:
        """`push`, then `pull` into `out`, or else into `value`."""
        out = value if out is None else out
        self._known(key, out)
        self.push(key, value)
        self.pull(key, out)

    def broadcast(self, key: Any, value: Any, out: Any, priority: int = 0) -> None:
        """`init`, then `pull`."""
        self.init(key, value)
        self.pull(key, out)

    def set_optimizer(self, optimizer: Any) -> None:
        """Have `push` take its sums as gradients. Each key is the optimizer's index."""
        is_real = is_mxnet(optimizer, "optimizer.Optimizer")
        self._set_updater(
            (import_mxnet().optimizer.get_updater if is_real else get_updater)(optimizer)
        )

    def save_optimizer_states(self, fname: StrPath, dump_optimizer: bool = False) -> None:
        """Write the states in MXNet's format; with `dump_optimizer`, the settings too."""
        states = self._optimizer_updater("save_optimizer_states").get_states(dump_optimizer)
        with atomic_write(fname) as file:
            file.write(states)

    def load_optimizer_states(self, fname: StrPath) -> None:
        """Go on from a file of `save_optimizer_states`, ours or MXNet's. Every worker calls it."""
        self._optimizer_updater("load_optimizer_states").set_states(Path(fname).read_bytes())

    def is_capable(self, capability: str) -> bool:
        """Whether it has the capability of this name."""
        if capability.lower() != "optimizer":
            raise ValueError(f"the only capability is 'optimizer', not {capability!r}")
        return True

    def set_gradient_compression(self, compression_params: Any) -> None:
        """Refused, unless the type is "none": gradients are not compressed."""
        if compression_params and compression_params.get("type") != "none":
            raise lacking("modtrain does not support gradient compression")

    def row_sparse_pull(self, *args: Any, **kwargs: Any) -> None:
        """Refused: all storage is dense."""
        raise lacking("row_sparse_pull needs sparse storage, which modtrain lacks")

    def _set_updater(self, updater: Callable[[Key, Any, Any], None]) -> None:
        """Have `push` call `updater(key, sum, stored)`, which changes `stored` in place."""
        self._updater = updater

    def _barrier(self) -> None:
        """Wait for all workers."""
        self._workers.all_reduce_counts(0)

    def _update(self, key: Key, total: NDArray, stored: NDArray) -> None:
        if is_mxnet(self._updater, "optimizer.Updater"):
            self._updater(key, to_mxnet(total), theirs := to_mxnet(stored))
            stored[:] = theirs
        else:
            self._updater(key, total, stored)

    def _optimizer_updater(self, action: str) -> Any:
        if not hasattr(self._updater, "get_states"):
            raise CallOrderError(
                f"call set_optimizer() before {action}(). A module keeps its optimizer itself, "
                f"and has its own {action}()."
            )
        return self._updater

    def _known(self, key: Any, value: Any) -> dict[Key, list[Any]]:
        """`_by_key`, once each array is known to fit a stored value."""
        given = _by_key(key, value)
        for name, arrays in given.items():
            if name not in self._values:
                raise CallOrderError(f"the key {name!r} has no value yet: call init() for it first")
            stored = self._values[name].shape
            if odd := [tuple(array.shape) for array in arrays if tuple(array.shape) != stored]:
                raise ShapeError(f"the key {name!r} has shape {stored}, but was given {odd[0]}")
        return given

    def _check_agreement(self, action: str, given: dict[Key, list[Any]]) -> None:
        """Sums over different keys would go unnoticed wherever their shapes are the same."""
        if self.num_workers == 1:
            return
        call = f"{action} of {[(name, tuple(arrays[0].shape)) for name, arrays in given.items()]}"
        if action == "push":
            call += " without an updater" if self._updater is None else " to an updater"
        own = zlib.crc32(call.encode())
        if self._workers.all_reduce_counts(own)[0] != own * self.num_workers:
            calls = self._workers.all_gather_object(call)
            odd = next(rank for rank, other in enumerate(calls) if other != calls[0])
            raise WorkerError(
                f"worker 0 is at the {calls[0]}, but worker {odd} at the {calls[odd]}. There is no "
                "server, so all workers must make the same calls in the same order."
            )


def create(name: str = "local", *, timeout: float = _distributed.TIMEOUT) -> KVStore:
    """A store of the given type.

    A process's first distributed store joins the other workers, and sets for how many seconds
    they wait for one that has gone silent.
    """
    return KVStore(name, timeout=timeout)


def as_kvstore(given: Any) -> KVStore:
    """Our store for a module's `kvstore` argument. With None, too, gradients are summed."""
    if isinstance(given, KVStore):
        return given
    if is_mxnet(given, "kvstore.KVStore"):
        return KVStore(given.type)
    return KVStore("local" if given is None else given)


def _by_key(key: Any, value: Any) -> dict[Key, list[Any]]:
    """The arrays of each key, from one key or a list, with one array or a list for each."""
    if not isinstance(key, (list, tuple)):
        key, value = [key], [value]
    elif not isinstance(value, (list, tuple)) or len(value) != len(key):
        raise ValueError(f"the {len(key)} keys {key} need a list with one entry for each")
    found: dict[Key, list[Any]] = {}
    for name, arrays in zip(key, value, strict=True):
        if not isinstance(name, (Integral, str)):
            raise TypeError(f"a key must be an integer or a string, but is {name!r}")
        arrays = arrays if isinstance(arrays, (list, tuple)) else [arrays]
        if not arrays or not all(hasattr(array, "shape") for array in arrays):
            raise TypeError(f"the key {name!r} needs an array or a list of them, not {arrays}")
        found.setdefault(name if isinstance(name, str) else int(name), []).extend(arrays)
    return found
