"""A step traced into a list of ATen calls.

A graph says where each tensor lies, and holds none that the step computes.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ...._torch_private import observing_ops, schema
from ....symbol.outline import Shape
from ...shape_plan import channels_last
from ..runners.base import DependsOnValues, as_tuple, check_values, leaves
from ..runners.eager import CapturableRunner


@dataclass(eq=False)
class MemoryBlock:
    """The memory of one tensor and its views."""

    size: int
    """In bytes."""
    storage: torch.UntypedStorage | None = field(default=None, repr=False)
    """None for what the step computes, until that is given a place."""
    start: int = 0
    """Where in `storage` it starts, in bytes."""


@dataclass(frozen=True)
class View:
    block: MemoryBlock
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def fresh(cls, shape: Shape, dtype: torch.dtype = torch.float32) -> View:
        """An array in a block of its own, with its channels last."""
        block = MemoryBlock(dtype.itemsize * math.prod(shape))
        return cls(block, dtype, shape, channels_last(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def has_strides(self, strides: Shape) -> bool:
        axes = zip(self.shape, self.strides, strides, strict=True)
        return all(size == 1 or own == other for size, own, other in axes)

    @property
    def is_channels_last(self) -> bool:
        return self.has_strides(channels_last(self.shape))

    @property
    def is_contiguous(self) -> bool:
        return self.has_strides(
            tuple(math.prod(self.shape[at + 1 :]) for at in range(len(self.shape)))
        )

    def tensor(self) -> torch.Tensor:
        """The tensor that this stands for, once its block has a place."""
        assert self.block.storage is not None
        offset = self.block.start // self.dtype.itemsize + self.offset
        empty = torch.empty(0, dtype=self.dtype, device="cpu")
        return empty.set_(self.block.storage, offset, self.shape, self.strides)


@dataclass(frozen=True, eq=False)
class OpCall:
    """`op(*args, **kwargs)`, whose tensors are `View`s. `op` is an ATen overload or a `Kernel`."""

    op: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    results: tuple[View | None, ...] = ()

    @cached_property
    def operands(self) -> frozenset[MemoryBlock]:
        return blocks((self.args, self.kwargs))

    @cached_property
    def written(self) -> frozenset[MemoryBlock]:
        if isinstance(self.op, Kernel) or not schema(self.op).is_mutable:
            return blocks(self.results)
        given = zip(schema(self.op).arguments, self.arguments().values(), strict=True)
        changed = [value for it, value in given if it.alias_info and it.alias_info.is_write]
        return blocks((self.results, changed))

    @cached_property
    def touched(self) -> frozenset[MemoryBlock]:
        return self.operands | self.written

    def arguments(self) -> dict[str, Any]:
        """All arguments of an ATen call by name, with the defaults."""
        formals = schema(self.op).arguments
        named = {each.name: self.kwargs.get(each.name, each.default_value) for each in formals}
        return named | dict(zip(named, self.args, strict=False))


class Kernel(ABC):
    """A function that is given a call's keyword arguments, and after them its results to fill."""

    name: str
    overwrites: Mapping[int, str]
    """For some of its results, by number, an operand of that shape in whose place it may lie."""

    @abstractmethod
    def bind(self, values: list[Any]) -> Callable[[], Any]:
        """What makes the call on these, which have tensors for views."""


@dataclass
class CpuGraph:
    forward: list[OpCall]
    backward: list[OpCall]
    outputs: list[View]
    out_grads: list[View]
    grads: list[View | None]
    statistics: list[View]

    @property
    def kept(self) -> frozenset[MemoryBlock]:
        """The blocks that are read from outside the graph."""
        return blocks((self.outputs, self.grads, self.statistics))


def views(tree: Any) -> Iterator[View]:
    return leaves(View, tree)


def mapped(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """`tree`, with `function` applied to each leaf of this kind. torch's pytrees are far slower."""
    if type(tree) in (tuple, list):
        return type(tree)([mapped(kind, function, branch) for branch in tree])
    if type(tree) is dict:
        return {key: mapped(kind, function, branch) for key, branch in tree.items()}
    return function(tree) if isinstance(tree, kind) else tree


def blocks(tree: Any) -> frozenset[MemoryBlock]:
    return frozenset(view.block for view in views(tree))


def trace(eager: CapturableRunner) -> CpuGraph:
    """Run `eager` once, and commit nothing."""
    tracer = _Tracer()
    with eager.dry_run():
        with observing_ops(tracer.observe):
            outputs = eager.forward()
        forward, tracer.calls = tracer.calls, []
        out_grads = eager.out_grad_buffers(outputs)
        with observing_ops(tracer.observe):
            grads, statistics = eager.differentiate(out_grads)
    ends = [tracer.views(list(each)) for each in (outputs, out_grads, grads, statistics)]
    return CpuGraph(forward, tracer.calls, *ends)


class _Tracer:
    """Notes each call that computes or checks something. A view needs no replay."""

    def __init__(self) -> None:
        self.calls: list[OpCall] = []
        # Weakly, so that the step frees its activations as it always does.
        self._blocks: dict[StorageWeakRef, MemoryBlock] = {}

    def observe(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        check_values(op, args, result)
        if op is torch.ops.aten.lift_fresh.default:
            # Each step makes this tensor from Python's values anew, and may then write to it.
            op, args = torch.ops.aten.clone.default, (result.clone(),)
        if torch.Tag.inplace_view not in op.tags:
            args, kwargs = self.views((args, kwargs))
            call = OpCall(op, args, kwargs, self.views(as_tuple(result), computed=True))
            fresh = (v for v in views(call.results) if v.size and v.block not in call.operands)
            if schema(op).is_mutable or any(fresh) or result is None:
                self.calls.append(call)

    def views(self, tree: Any, computed: bool = False) -> Any:
        """`tree` with views for tensors. One first seen as an operand stays where it is."""

        def view(tensor: torch.Tensor) -> View:
            if tensor.is_nested or tensor.layout is not torch.strided or tensor.is_complex():
                raise DependsOnValues("a tensor is sparse, nested or complex")
            storage = tensor.untyped_storage()
            if (block := self._blocks.get(key := StorageWeakRef(storage))) is None:
                is_moved = computed and storage.nbytes() > 0
                block = self._blocks[key] = MemoryBlock(0, None if is_moved else storage)
            block.size = max(block.size, storage.nbytes())
            offset = int(tensor.storage_offset())
            return View(block, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)

        return mapped(torch.Tensor, view, tree)
