"""PyTorch's `DTensor`, of which each worker holds a shard. It is not imported unless in use."""

import sys
from typing import Any

import torch
from torch import Tensor

_MODULE = "torch.distributed.tensor"


def is_sharded(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get(_MODULE), "DTensor", ()))


def shard_of(tensor: Any) -> Tensor:
    """This worker's part of its memory, or all of a plain tensor."""
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local().detach()


def sharded_like(shard: Tensor, like: Any) -> Any:
    """The `DTensor` that has this `shard` here, and is laid out as `like`."""
    with torch.no_grad():
        return sys.modules[_MODULE].DTensor.from_local(
            shard, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        )


def empty_like(like: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
    """One that is sharded along those axes of `like` that it has too."""
    empty, placements = sys.modules[_MODULE].empty, _placements(shape, like)
    return empty(shape, dtype=dtype, device_mesh=like.device_mesh, placements=placements)


def distributed_like(whole: Tensor, like: Any) -> Any:
    """A `DTensor` with these values, which every worker has. Nothing is sent."""
    placements = _placements(tuple(whole.shape), like)
    distribute = sys.modules[_MODULE].distribute_tensor
    return distribute(whole, like.device_mesh, placements, src_data_rank=None)


def copies(tensor: Any) -> int:
    """How many workers hold each of its shards."""
    count = 1
    for axis, placement in enumerate(tensor.placements):
        count *= tensor.device_mesh.size(axis) if placement.is_replicate() else 1
    return count


def _placements(shape: tuple[int, ...], like: Any) -> list[Any]:
    whole = sys.modules[_MODULE].Replicate()
    return [each if _has_axis(shape, like.shape, each) else whole for each in like.placements]


def _has_axis(shape: tuple[int, ...], of: tuple[int, ...], placement: Any) -> bool:
    axis = getattr(placement, "dim", None)
    return axis is not None and len(shape) == len(of) and shape[axis] == of[axis]
