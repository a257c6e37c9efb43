"""Whether some work can become a CUDA graph, and how much memory that would keep.

A capture that fails may leave CUDA unusable, so the work first runs once in the ordinary way.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ... import _cuda
from .tape.recording import DependsOnValues, check_values

_COPIES = ("copy_", "_to_copy", "_foreach_copy_")


class Findings(NamedTuple):
    obstacle: str | None
    """Why a capture would fail, or its replay be wrong."""
    peak_bytes: int


def check_capture(work: Callable[[], Any], device: torch.device) -> Findings:
    """Run `work` once on the GPU `device`."""
    with _cuda.noting_waits() as waits, _Observer(device) as observer:
        work()
    obstacle = observer.obstacle or ("it waits for the GPU" if waits else None)
    return Findings(obstacle, observer.peak_bytes)


class _Observer(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.obstacle: str | None = None
        self.peak_bytes = self._live_bytes = 0
        self._device = device

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Or torch would guard the hook below against its compiler, which takes seconds to import.
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        operands, results = _tensors((args, kwargs)), _tensors(result)
        if self.obstacle is None and (operands or results):
            try:
                check_values(op, args, result)
                self._check_devices(op, operands, results)
                self._count_memory(operands, results)
            except DependsOnValues as error:
                self.obstacle = str(error)
        return result

    def _check_devices(self, op: Any, operands: list[Tensor], results: list[Tensor]) -> None:
        tensors = operands + results
        if any(tensor.is_nested or tensor.layout is not torch.strided for tensor in tensors):
            raise DependsOnValues("a tensor is sparse or nested")
        is_here = any(tensor.device == self._device for tensor in tensors)
        if op is torch.ops.aten.lift_fresh.default and is_here:
            raise DependsOnValues("a tensor is made from Python's values")
        if torch.Tag.nondeterministic_seeded in op.tags and not is_here:
            raise DependsOnValues(f"{op} draws on another device, and a graph would keep the draw")
        # A kernel takes a single number from the host as an argument, with no copy.
        is_copy = op.overloadpacket.__name__ in _COPIES
        moved = tensors if is_copy else [tensor for tensor in operands if tensor.ndim]
        if others := {t.device for t in moved if is_here or t.is_cuda} - {self._device}:
            raise DependsOnValues(f"{op} copies between {self._device} and {others.pop()}")

    def _count_memory(self, operands: list[Tensor], results: list[Tensor]) -> None:
        known = {tensor.untyped_storage() for tensor in operands}
        for storage in {t.untyped_storage() for t in results if t.is_cuda} - known:
            self._add(size := storage.nbytes())
            weakref.finalize(storage, self._add, -size)

    def _add(self, size: int) -> None:
        self._live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
