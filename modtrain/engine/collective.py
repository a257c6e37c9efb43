"""Summing gradients over devices, and sending the new weights back."""

import warnings
from collections.abc import Sequence

import torch

from .. import _cuda
from ..errors import ModtrainWarning


class Collective:
    """Moves flat buffers between the first device and the others, without waiting for a GPU."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._use_nccl = len(devices) > 1 and _nccl_works(devices)
        self._total: torch.Tensor | None = None

    def sum(self, buffers: Sequence[torch.Tensor]) -> torch.Tensor:
        """The sum, on the first device. Each buffer keeps its own values."""
        first, *others = buffers
        if not others:
            return first
        if self._total is None:
            self._total = torch.empty_like(first)
        if self._use_nccl:
            _cuda.nccl_sum(buffers, self._total)
            return self._total
        torch.add(first, others[0].to(first.device), out=self._total)
        for other in others[1:]:
            self._total.add_(other.to(first.device))
        return self._total

    def broadcast(self, buffers: Sequence[torch.Tensor]) -> None:
        """Copy the first buffer over the others."""
        if self._use_nccl:
            _cuda.nccl_broadcast(buffers)
        else:
            for other in buffers[1:]:
                other.copy_(buffers[0])


def _nccl_works(devices: Sequence[torch.device]) -> bool:
    """Try NCCL on a few numbers. It serves distinct GPUs only."""
    if any(device.type != "cuda" for device in devices) or len(set(devices)) < len(devices):
        return False
    try:
        ones = [torch.ones(4, device=device) for device in devices]
        total = torch.zeros_like(ones[0])
        _cuda.nccl_sum(ones, total)
        _cuda.nccl_broadcast([total, *ones[1:]])
        if ones[-1].tolist() != [len(devices)] * 4:
            raise RuntimeError("a trial sum came out wrong")
    except Exception as error:
        message = f"NCCL is not usable ({error}); gradients are summed through plain copies"
        warnings.warn(message, ModtrainWarning, stacklevel=2)
        return False
    return True
