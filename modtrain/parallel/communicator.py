"""Collectives over all devices of all processes."""

import warnings
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from .. import _cuda
from .._distributed import SINGLE_PROCESS, ProcessGroup
from ..errors import ModtrainWarning


class Communicator:
    """Moves flat buffers, given as one for each of this process's `devices`, between all of them.

    The first device speaks for its process. Distinct GPUs use NCCL, and are never waited for.
    """

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self.process_group = SINGLE_PROCESS
        self._devices = list(devices)

    def across(self, process_group: ProcessGroup) -> "Communicator":
        """One for the same devices, and for these processes."""
        other = Communicator(self._devices)
        other.process_group, other._on_nccl = process_group, self._on_nccl
        return other

    def reduce(self, buffers: Sequence[Tensor], total: Tensor) -> None:
        """Put this process's sum into `total`, on the first device. The others stay the same."""
        first, second, *others = buffers
        if self._uses_nccl(buffers):
            _cuda.nccl_sum(buffers, total)
            return
        torch.add(first, second.to(first.device), out=total)
        for other in others:
            total.add_(other.to(first.device))

    def broadcast(self, buffers: Sequence[Tensor]) -> None:
        """Copy the first buffer over this process's others."""
        if len(buffers) > 1 and self._uses_nccl(buffers):
            _cuda.nccl_broadcast(buffers)
        else:
            for other in buffers[1:]:
                other.copy_(buffers[0])

    def reduce_scatter(self, buffers: Sequence[Tensor], parts: Sequence[Tensor]) -> None:
        """Put into each device's tensor in `parts` its equal part of the sum."""
        if self._uses_nccl(buffers):
            _cuda.nccl_reduce_scatter(buffers, parts)
            return
        by_device = zip(*(buffer.chunk(len(parts)) for buffer in buffers), strict=True)
        for own, part in zip(by_device, parts, strict=True):
            self.reduce(own, part)

    def all_gather(self, buffers: Sequence[Tensor]) -> None:
        """Copy each device's equal part of its own buffer to the others."""
        by_device = list(zip(*(buffer.chunk(len(buffers)) for buffer in buffers), strict=True))
        if self._uses_nccl(buffers):
            _cuda.nccl_all_gather([parts[own] for own, parts in enumerate(by_device)], buffers)
            return
        for own, parts in enumerate(by_device):
            self.broadcast([parts[own], *parts[:own], *parts[own + 1 :]])

    @property
    def has_nccl(self) -> bool:
        return bool(self._on_nccl)

    @cached_property
    def _on_nccl(self) -> list[torch.device]:
        return self._devices if len(self._devices) > 1 and _nccl_works(self._devices) else []

    def _uses_nccl(self, buffers: Sequence[Tensor]) -> bool:
        # A module that has borrowed an optimizer may have fewer devices, or others.
        return [buffer.device for buffer in buffers] == self._on_nccl[: len(buffers)]


def _nccl_works(devices: Sequence[torch.device]) -> bool:
    """Try NCCL on a few numbers. It serves distinct GPUs only."""
    if any(device.type != "cuda" for device in devices) or len(set(devices)) < len(devices):
        return False
    try:
        ones = [torch.ones(4, device=device) for device in devices]
        total = torch.zeros_like(ones[0])
        _cuda.nccl_sum(ones, total)
        _cuda.nccl_broadcast(sums := [total, *ones[1:]])
        longer = [each.repeat(len(devices)) for each in sums]
        _cuda.nccl_reduce_scatter(longer, ones)
        _cuda.nccl_all_gather(ones, longer)
        if longer[-1].tolist() != [len(devices) ** 2] * 4 * len(devices):
            raise RuntimeError("a trial sum came out wrong")
    except Exception as error:
        message = f"NCCL is not usable ({error}); gradients are summed through plain copies"
        warnings.warn(message, ModtrainWarning, stacklevel=2)
        return False
    return True
