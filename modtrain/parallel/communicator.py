"""Collectives over all devices of all processes, and the all-reduce of gradients."""

import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .. import _cuda
from .._distributed import SINGLE_PROCESS, ProcessGroup, Wait
from .._torch_private import foreach
from ..engine.replica import Arrays, FlatArrays, Replica
from ..errors import ModtrainWarning, ParameterError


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

    @cached_property
    def _on_nccl(self) -> list[torch.device]:
        return self._devices if len(self._devices) > 1 and _nccl_works(self._devices) else []

    def _uses_nccl(self, buffers: Sequence[Tensor]) -> bool:
        # A module that has borrowed an optimizer may have fewer devices, or others.
        return [buffer.device for buffer in buffers] == self._on_nccl[: len(buffers)]


class GradientReducer:
    """Sums gradients over devices, then over accumulated batches, then over processes.

    Each sum has a name for just the parameters that some part of it has a gradient for.
    """

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self.batches = 0
        """How many have been added since the last `all_reduce`."""
        self._of_devices: FlatArrays | None = None
        self._total: FlatArrays | None = None
        self._used: set[str] | None = None
        """The parameters that `_total` has gradients for. None before the first of a step."""
        self._weight: float | Tensor = 0

    def over_devices(self, replicas: Sequence[Replica]) -> Arrays:
        """The sum of their gradients, on the first. Their own stay as they are."""
        if len(replicas) == 1:
            return replicas[0].gradients()
        own = [replica.gradients(flat=True) for replica in replicas]
        total = self._of_devices = _fitted(self._of_devices, replicas[0])
        for *buffers, out in zip(*(each.buffers for each in (*own, total)), strict=True):
            if out.numel():
                self._communicator.reduce(buffers, out)
        if replicas[0].skips_unused:
            total = total.only(set().union(*own))
        replicas[0].run_hooks(total)
        return total

    def add(self, replica: Replica, gradients: Mapping[str, Tensor], weight: Any) -> None:
        """Add some of one batch's, which stay as they are. A mean has this `weight`, a sum None."""
        total = self._started(replica)
        if getattr(gradients, "slices", None) == total.slices:
            targets, sources = total.buffers, gradients.buffers  # type: ignore[attr-defined]
        else:
            targets, sources = [total[name] for name in gradients], list(gradients.values())
        for target, source in zip(targets, sources, strict=True):
            if isinstance(weight, Tensor):
                target.addcmul_(source, weight.to(target.dtype))
            else:
                target.add_(source, alpha=1 if weight is None else weight)
        assert self._used is not None
        self._used.update(gradients)

    def end_batch(self, weight: float | Tensor | None) -> None:
        """All of a batch's gradients have been added."""
        self._weight = self._weight + (0 if weight is None else weight)
        self.batches += 1

    def restart(self) -> None:
        self.batches, self._used, self._weight = 0, None, 0

    def all_reduce(self, replica: Replica, *, of_means: bool) -> Arrays:
        """The sum or weighted mean of all processes' batches. It is valid until the next `add`."""
        total, used, weight = self._started(replica), self._used or set(), self._weight
        self.restart()
        process_group = self._communicator.process_group
        if replica.skips_unused and process_group.size > 1:
            used = _used_by_any(process_group, list(replica.params), total, used)
        buffers = [buffer for buffer in total.buffers if buffer.numel()]
        for wait in [self._communicator.all_reduce(buffer) for buffer in buffers]:
            wait()
        if of_means:
            weight = total.flat.new_zeros(1, dtype=torch.float64).add_(weight)
            wait_for_weight = self._communicator.all_reduce(weight)
            wait_for_weight()
            for buffer in buffers:
                buffer.div_(weight.where(weight > 0, 1).to(buffer.dtype))
        return total.only(used) if replica.skips_unused else total

    def _started(self, replica: Replica) -> FlatArrays:
        """The total, with zeros before a step's first gradient."""
        before, total = self._total, _fitted(self._total, replica)
        if self._used is None:
            self._used = set()
            foreach("zero_", total.buffers)
        elif before is not None and total is not before:  # A parameter has been frozen or thawed.
            self._used &= total.keys()
            for name in self._used:
                total[name].copy_(before[name])
        self._total = total
        return total


def _fitted(arrays: FlatArrays | None, replica: Replica) -> FlatArrays:
    """`arrays`, or new ones if the replica's gradients are laid out otherwise."""
    layout = replica.gradient_layout
    if arrays is None or arrays.flat.device != replica.device:
        return FlatArrays(layout, replica.device)
    return (
        arrays
        if arrays.slices is layout or arrays.slices == layout
        else FlatArrays(layout, replica.device)
    )


def _used_by_any(
    process_group: ProcessGroup, names: Sequence[str], trained: FlatArrays, used: set[str]
) -> set[str]:
    flags = [name in each for each in (trained, used) for name in names]
    counts = process_group.all_reduce_counts(*flags)
    if odd := [n for n, count in zip(names, counts, strict=False) if count % process_group.size]:
        raise ParameterError(f"'{odd[0]}' is frozen on some workers, and trained on others")
    return {name for name, count in zip(names, counts[len(names) :], strict=True) if count}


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
