"""Collectives over all devices of all processes, and the all-reduce of gradients."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _cuda
from .._distributed import ProcessGroup, Wait
from ..errors import ModtrainWarning


class Communicator:
    """Moves flat buffers, given as one for each of this process's `devices`, between all of them.

    The first device speaks for its process. Distinct GPUs use NCCL, and are never waited for.
    """

    def __init__(self, devices: Sequence[torch.device], process_group: ProcessGroup) -> None:
        self.process_group = process_group
        self._on_nccl = list(devices) if len(devices) > 1 and _nccl_works(devices) else []
        self._total: Tensor | None = None

    def reduce(self, buffers: Sequence[Tensor]) -> Tensor:
        """This process's sum, on the first device. Each buffer keeps its own values."""
        first, *others = buffers
        if not others:
            return first
        if self._total is None or self._total.device != first.device:
            self._total = torch.empty_like(first)
        if self._uses_nccl(buffers):
            _cuda.nccl_sum(buffers, self._total)
            return self._total
        torch.add(first, others[0].to(first.device), out=self._total)
        for other in others[1:]:
            self._total.add_(other.to(first.device))
        return self._total

    def all_reduce(self, total: Tensor) -> Wait:
        """Start to replace this process's sum with that of all. Other work may overlap with it."""
        return self.process_group.all_reduce(total)

    def broadcast(self, buffers: Sequence[Tensor], *, from_rank_zero: bool = False) -> None:
        """Copy the first buffer over the others: this process's, or that of rank 0."""
        if from_rank_zero:
            self.process_group.broadcast(buffers[0])
        if len(buffers) > 1 and self._uses_nccl(buffers):
            _cuda.nccl_broadcast(buffers)
        else:
            for other in buffers[1:]:
                other.copy_(buffers[0])

    def _uses_nccl(self, buffers: Sequence[Tensor]) -> bool:
        # A module that has borrowed an optimizer may have fewer devices, or others.
        return [buffer.device for buffer in buffers] == self._on_nccl[: len(buffers)]


class GradientReducer:
    """Sums gradients over devices, then over accumulated batches, then over processes."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self.batches = 0
        """How many have been added since the last `all_reduce`."""
        self._total: Tensor | None = None
        self._weight: float | Tensor | None = None

    def add(self, gradients: Sequence[Tensor], weight: float | Tensor | None) -> None:
        """Add one batch's, which stay as they are. If they sum to a mean, it has this `weight`."""
        summed = self._communicator.reduce(gradients)
        if self._total is None:
            self._total = torch.empty_like(summed)
        if not self.batches:
            self._total.zero_()
            self._weight = None
        if isinstance(weight, Tensor):
            self._total.addcmul_(summed, weight.float())
        else:
            self._total.add_(summed, alpha=1 if weight is None else weight)
        if weight is not None:
            self._weight = weight if self._weight is None else self._weight + weight
        self.batches += 1

    def all_reduce(self) -> Tensor:
        """The sum or weighted mean of all processes' batches. It is valid until the next `add`."""
        total, self.batches = self._total, 0
        assert total is not None
        wait_for_total = self._communicator.all_reduce(total)
        wait_for_total()
        if self._weight is not None:
            weight = total.new_zeros(1, dtype=torch.float64).add_(self._weight)
            wait_for_weight = self._communicator.all_reduce(weight)
            wait_for_weight()
            total.div_(weight.clamp(min=1).float())
        return total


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
