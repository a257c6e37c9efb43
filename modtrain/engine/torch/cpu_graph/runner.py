"""Replaying a CPU graph, and planning its memory.

Autograd, views and allocation cost a small model as much as its arithmetic does. A replay calls
kernels on fixed buffers and nothing else, with gradients written where they belong.
"""

import ctypes
import mmap
import sys
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch

from ...._torch_private import schema, unwrapped
from ...replica import GradientSink
from ..runners.eager import CapturableRunner, Gradients, load_out_grads
from .graph import CpuGraph, Kernel, MemoryBlock, OpCall, View, blocks, mapped, views

Named = tuple[str, Callable[[], Any]]

# What a function that is given its result's tensor need not be told.
_TAKEN_FROM_OUT = ("dtype", "layout", "device", "pin_memory")

# Beside the element-wise ones, these are known to write only their result into a given tensor.
# Others, such as the losses, first resize it to use as scratch space.
_WITH_GRADIENTS = (
    *("max_pool2d_with_indices", "avg_pool2d", "upsample_nearest2d"),
    *("hardtanh", "leaky_relu", "elu", "gelu", "silu", "hardswish", "threshold"),
)
_WRITE_IN_PLACE = frozenset(
    {"mm", "addmm", "bmm", "baddbmm", "cat", "sum", "mean", "arange", "index_select", "gather"}
    | {"stack", "nll_loss_backward"}
    | {"_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"}
    | {name + part for name in _WITH_GRADIENTS for part in ("", "_backward")}
)


_CACHE_LINE = 64

# In bytes. A smaller arena is not worth the page faults that it would take to fill it again.
_WORTH_RELEASING = 64 << 20


class CpuGraphRunner:
    """Does what `eager` did when it was traced into `graph`."""

    def __init__(self, eager: CapturableRunner, graph: CpuGraph) -> None:
        _trim_heap()
        self.source = eager
        self._arena = Arena(graph, eager.written)
        self._is_resident = False
        self.has_kernels = any(isinstance(c.op, Kernel) for c in graph.forward + graph.backward)
        tags = (getattr(call.op, "tags", ()) for call in graph.forward + graph.backward)
        self.is_random = any(torch.Tag.nondeterministic_seeded in own for own in tags)
        self._outputs, self._out_grads = _tensors((graph.outputs, graph.out_grads))
        commits = eager.commits(*_tensors((graph.grads, graph.statistics)))
        self.forward_calls = [_named(call) for call in graph.forward]
        self.backward_calls = [_named(call) for call in graph.backward]
        self.backward_calls += [("commit", commit) for commit in commits]
        self._completed = _completed_by(graph, eager.names)

    def forward(self) -> list[torch.Tensor]:
        self._is_resident = True
        # Nothing is recorded. But without it, oneDNN's LSTM keeps nothing for its backward pass.
        with torch.enable_grad():
            for _, call in self.forward_calls:
                call()
        return self._outputs

    def backward(self, out_grads: Gradients, sink: GradientSink | None = None) -> None:
        load_out_grads(self._out_grads, out_grads)
        for index, (_, call) in enumerate(self.backward_calls):
            call()
            if sink is not None:
                for name, gradient in self._completed.get(index, ()):
                    sink(name, gradient)

    def release(self) -> None:
        if self._is_resident:
            self._is_resident = False
            self._arena.release()


def _tensors(tree: Any) -> Any:
    return mapped(View, View.tensor, tree)


def _completed_by(graph: CpuGraph, names: Sequence[str]) -> dict[int, list[tuple[str, Any]]]:
    """For the backward calls, by index, the gradients that are whole after each."""
    last = {block: index for index, call in enumerate(graph.backward) for block in call.written}
    completed = defaultdict(list)
    for name, grad in zip(names, graph.grads, strict=False):
        if grad is not None and grad.block in last:
            completed[last[grad.block]].append((name, torch.atleast_1d(grad.tensor())))
    return completed


def _named(call: OpCall) -> Named:
    op = call.op
    args, kwargs, results = _tensors((call.args, call.kwargs, call.results))
    if isinstance(op, Kernel):
        return op.name, op.bind([*kwargs.values(), *results])
    if call.operands >= blocks(call.results) and schema(op).is_mutable:
        return str(op), partial(unwrapped(op), *args, **kwargs)
    if str(op) in ("aten.clone.default", "aten._to_copy.default"):
        return str(op), partial(results[0].copy_, args[0])
    if variant := _out_variant(op):
        formals = schema(variant).arguments
        outs = dict(zip((each.name for each in formals if each.is_out), results, strict=True))
        kept = {each.name: kwargs[each.name] for each in formals if each.name in kwargs}
        return str(op), partial(unwrapped(variant), *args, **kept, **outs)
    return str(op), partial(_call_and_copy, partial(unwrapped(op), *args, **kwargs), results)


def _call_and_copy(function: Callable[[], Any], results: Sequence[torch.Tensor | None]) -> None:
    fresh = function()
    fresh = fresh if isinstance(fresh, (list, tuple)) else [fresh]
    for result, values in zip(results, fresh, strict=True):
        if result is not None:
            result.copy_(values)


@cache
def _out_variant(op: Any) -> Any:
    """The overload of `op` that writes its results into given tensors, if that is safe to use."""

    def operands(overload: Any) -> list[str]:
        arguments = (each for each in schema(overload).arguments if not each.is_out)
        return [str(each.type) for each in arguments if each.name not in _TAKEN_FROM_OUT]

    if torch.Tag.pointwise not in op.tags and op.overloadpacket.__name__ not in _WRITE_IN_PLACE:
        return None
    for name in op.overloadpacket.overloads():
        variant = getattr(op.overloadpacket, name)
        outs = [str(each.type) for each in schema(variant).arguments if each.is_out]
        if outs == ["Tensor"] * len(schema(op).returns) and operands(variant) == operands(op):
            return variant
    return None


class Arena:
    """A fixed place for all that `graph` computes. Blocks that are never live together share one.

    Each gradient goes straight to its target, where it can. Others last until the next pass.
    """

    def __init__(self, graph: CpuGraph, targets: Sequence[torch.Tensor | None]) -> None:
        _place_gradients(graph, targets)
        for block in blocks((graph.outputs, graph.statistics)):
            if block.storage is None:
                block.storage = torch.UntypedStorage(block.size)
        starts = _pack([*graph.forward, *graph.backward], lasting := blocks(graph.grads))
        self._lasting = sorted((starts[b], starts[b] + b.size) for b in lasting & starts.keys())
        self.size = max((start + block.size for block, start in starts.items()), default=0)
        self._memory = mmap.mmap(-1, self.size or 1, access=mmap.ACCESS_COPY)
        self._advise("MADV_HUGEPAGE")
        for block, start in starts.items():
            # A storage that ends with the block, so that torch refuses to write past it.
            own = torch.frombuffer(self._memory, dtype=torch.uint8, count=block.size, offset=start)
            block.storage = own.untyped_storage()

    def release(self) -> None:
        """Give a large arena's pages back to the system, but for the gradients'."""
        if self.size < _WORTH_RELEASING:
            return
        page, free_from = mmap.PAGESIZE, 0
        for start, end in [*self._lasting, (self.size + page - 1, 0)]:
            if (length := start // page * page - free_from) > 0:
                self._advise("MADV_DONTNEED", free_from, length)
            free_from = -(-end // page) * page

    def _advise(self, advice: str, *span: int) -> None:
        with suppress(AttributeError, OSError):
            self._memory.madvise(getattr(mmap, advice), *span)


def _trim_heap() -> None:
    """The C library holds on to what the eager steps freed, for more of them that won't come."""
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def _place_gradients(graph: CpuGraph, targets: Sequence[torch.Tensor | None]) -> None:
    readers = Counter(view.block for view in views(graph.grads))
    of_forward = blocks(graph.outputs).union(*(call.touched for call in graph.forward))
    for grad, target in zip(graph.grads, targets, strict=True):
        if grad is None or target is None:
            continue
        block = grad.block
        if block.storage is not None or readers[block] > 1 or block in of_forward:
            continue
        fills_it = (block.size, grad.dtype) == (target.nbytes, target.dtype)
        if fills_it and grad.has_strides(target.stride()):
            block.storage = target.untyped_storage()
            block.start = int(target.storage_offset()) * target.itemsize


def _pack(calls: Sequence[OpCall], lasting: Iterable[MemoryBlock]) -> dict[MemoryBlock, int]:
    """For each block without a place, the lowest start that is free for as long as it is used."""
    last_use = {block: index for index, call in enumerate(calls) for block in call.touched}
    last_use |= dict.fromkeys(lasting, len(calls))
    starts: dict[MemoryBlock, int] = {}
    held: dict[MemoryBlock, int] = {}  # Their sizes.
    space = _Space()
    for index, call in enumerate(calls):
        for number, result in enumerate(call.results):
            if result is None or (block := result.block).storage is not None or block in starts:
                continue
            # Writing over what was just read spares the cache a third of its traffic.
            if (spent := _overwritten(call, number)) in held and last_use[spent] == index:
                starts[block], held[block] = starts[spent], held.pop(spent)
            else:
                held[block] = -(-block.size // _CACHE_LINE) * _CACHE_LINE
                starts[block] = space.take(held[block])
        for block in call.touched:
            if last_use[block] == index and block in held:
                space.free(starts[block], held.pop(block))
    return starts


class _Space:
    """Hands out the lowest range that is free."""

    def __init__(self) -> None:
        self._gaps = [(0, sys.maxsize)]  # Start and end, in order.

    def take(self, size: int) -> int:
        at, (start, end) = next((at, g) for at, g in enumerate(self._gaps) if g[1] - g[0] >= size)
        self._gaps[at : at + 1] = [(start + size, end)] * (start + size < end)
        return start

    def free(self, start: int, size: int) -> None:
        gaps, end = self._gaps, start + size
        first = last = bisect_left(gaps, (start, end))
        if first and gaps[first - 1][1] == start:
            first -= 1
            start = gaps[first][0]
        if gaps[last][0] == end:
            end, last = gaps[last][1], last + 1
        gaps[first:last] = [(start, end)]


def _overwritten(call: OpCall, number: int) -> Any:
    """The block that result `number` may replace, if `call` uses it in no other way."""
    if not isinstance(call.op, Kernel) or number not in call.op.overwrites:
        return None
    operand, result = call.kwargs[call.op.overwrites[number]], call.results[number]
    uses = sum(view.block is operand.block for view in views((call.kwargs, call.results)))
    fits = result and (operand.offset, operand.block.size) == (result.offset, result.block.size)
    return operand.block if fits and uses == 1 else None
