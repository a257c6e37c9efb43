"""Horovod's calls for MXNet, on `torch.distributed`. Under the alias this is `horovod.mxnet`.

Start the workers with torchrun. A script that is started alone is the only worker. A `name` or a
`priority` has no effect: all workers must make the same calls in the same order.
"""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from . import _distributed
from ._distributed import current_group
from .errors import WorkerError, lacking
from .gluon import Parameter, Trainer
from .ndarray import NDArray
from .ndarray.interop import as_tensor
from .optimizer.distributed import DistributedOptimizer

__all__ = [
    "Average",
    "Compression",
    "DistributedOptimizer",
    "DistributedTrainer",
    "Sum",
    "allgather",
    "allgather_object",
    "allreduce",
    "allreduce_",
    "broadcast",
    "broadcast_",
    "broadcast_object",
    "broadcast_parameters",
    "cross_rank",
    "cross_size",
    "init",
    "is_initialized",
    "local_rank",
    "local_size",
    "rank",
    "shutdown",
    "size",
]

Average, Sum = "Average", "Sum"

# Where horovodrun, Open MPI and MPICH say how many workers they have started.
_OTHER_LAUNCHERS = ("HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")

_is_initialized = False


class Compression:
    """`none` and `fp16`, for `DistributedTrainer`. With either, gradients keep their type."""

    none, fp16 = "none", "fp16"


def init(comm: Any = None) -> None:
    """Join the other workers."""
    global _is_initialized
    if comm is not None:
        raise lacking("hvd.init() was given a communicator, but all workers make one group")
    if _distributed.launch_size() > 1:
        _distributed.join()
    elif other := [name for name in _OTHER_LAUNCHERS if int(os.environ.get(name) or 1) > 1]:
        raise WorkerError(
            f"{other[0]} says that this is one of several workers, but they can find each other "
            "only under torchrun: torchrun --nproc-per-node N -m modtrain run script.py"
        )
    _is_initialized = True


def is_initialized() -> bool:
    """Whether `init` has been called, and `shutdown` has not."""
    return _is_initialized


def shutdown() -> None:
    """The workers part when their processes end."""
    global _is_initialized
    _is_initialized = False


def rank() -> int:
    """This worker's number, from 0."""
    return _workers().rank


def size() -> int:
    """The number of workers."""
    return _workers().size


def local_rank() -> int:
    """This worker's number on its machine."""
    return _distributed.local_rank() or 0


def local_size() -> int:
    """The number of workers on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or size())


def cross_rank() -> int:
    """This machine's number."""
    return rank() // local_size()


def cross_size() -> int:
    """The number of machines."""
    return size() // local_size()


def allreduce(tensor: NDArray, *args: Any, **kwargs: Any) -> NDArray:
    """`allreduce_` on a copy."""
    return allreduce_(tensor.detach().copy(), *args, **kwargs)


def allreduce_(
    tensor: NDArray,
    average: bool = True,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    op: str | None = None,
) -> NDArray:
    """Replace the array with its mean over the workers; or without `average`, with the sum."""
    values = as_tensor(tensor)
    total = (values if prescale_factor == 1 else values * prescale_factor).contiguous()
    _workers().all_reduce(total)()
    factor = postscale_factor / (size() if (average if op is None else op == Average) else 1)
    values.copy_(total if factor == 1 else total.double() * factor)
    return tensor


def allgather(tensor: NDArray, name: str | None = None, priority: int = 0) -> NDArray:
    """All workers' arrays, joined along the first axis, in which they may differ."""
    values = as_tensor(tensor)
    joined = torch.cat(_workers().all_gather_object(values.to("cpu", copy=True)))
    return NDArray(joined.to(values.device), tensor.context)


def broadcast(
    tensor: NDArray, root_rank: int, name: str | None = None, priority: int = 0
) -> NDArray:
    """A copy of the array of worker `root_rank`."""
    return broadcast_(tensor.detach().copy(), root_rank)


def broadcast_(
    tensor: NDArray, root_rank: int, name: str | None = None, priority: int = 0
) -> NDArray:
    """Replace the array with that of worker `root_rank`."""
    values = as_tensor(tensor)
    _workers().broadcast(shared := values.contiguous(), root_rank)
    values.copy_(shared)
    return tensor


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    """Every worker's `obj`, by rank."""
    return _workers().all_gather_object(obj)


def broadcast_object(obj: Any, root_rank: int = 0, name: str | None = None) -> Any:
    """The `obj` of worker `root_rank`."""
    return allgather_object(obj if rank() == root_rank else None)[root_rank]


def broadcast_parameters(params: Mapping[str, Any], root_rank: int = 0, prefix: Any = None) -> None:
    """`broadcast_` each array or `Parameter`. One that is deferred follows once it has values."""
    for _, value in sorted(params.items()):
        if not isinstance(value, Parameter):
            broadcast_(value, root_rank)
        elif value._deferred_init:
            value._after_init = partial(_broadcast_parameter, root_rank=root_rank)
        else:
            _broadcast_parameter(value, root_rank)


class DistributedTrainer(Trainer):
    """A `Trainer` that steps on the mean of the workers' gradients.

    Horovod's further arguments tune how they are summed, and have no effect.
    """

    def __init__(
        self,
        params: Mapping[str, Parameter] | Sequence[Parameter],
        optimizer: Any,
        optimizer_params: Mapping[str, Any] | None = None,
        *hints: Any,
        **named_hints: Any,
    ) -> None:
        is_wrapped = isinstance(optimizer, DistributedOptimizer)  # That has divided already.
        optimizer = optimizer._optimizer if is_wrapped else optimizer
        super().__init__(params, optimizer, optimizer_params, None, update_on_kvstore=False)
        self._workers = _workers()
        self._scale /= 1 if is_wrapped else size()


def _workers() -> _distributed.ProcessGroup:
    if not _is_initialized:
        raise ValueError("call hvd.init() first")  # Scripts catch this class.
    return current_group()


def _broadcast_parameter(param: Parameter, root_rank: int) -> None:
    param.set_data(broadcast(param.list_data()[0], root_rank))
