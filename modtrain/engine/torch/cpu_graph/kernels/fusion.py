"""Putting the kernels into a graph, and fusing neighbouring calls into them."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import torch

from ..graph import CpuGraph, MemoryBlock, OpCall
from . import batch_norm, convolution, dense
from .build import CppKernel, build
from .layout import is_float32

aten = torch.ops.aten

_SUBSTITUTES = {
    aten.convolution.default: convolution.forward,
    aten.convolution_backward.default: convolution.backward,
    aten.native_batch_norm.default: batch_norm.forward,
    aten.native_batch_norm_backward.default: batch_norm.backward,
    aten.mm.default: dense.product,
    aten.addmm.default: dense.product,
    aten.sum.dim_IntList: dense.total,
}


def with_kernels(graph: CpuGraph) -> CpuGraph:
    """A graph that computes the same as `graph`, up to rounding. The two share their blocks."""
    backward = _fused(_substituted(graph.backward), graph.kept)
    needed = graph.kept.union(*(call.touched for call in backward))
    forward = _fused(_substituted(graph.forward), needed)
    build({call.op.source for call in forward + backward if isinstance(call.op, CppKernel)})
    return replace(graph, forward=forward, backward=backward)


def _substituted(calls: Iterable[OpCall]) -> list[OpCall]:
    found: list[OpCall] = []
    for call in calls:
        substitute = _SUBSTITUTES.get(call.op)
        found += (substitute and is_float32(call) and substitute(call)) or [call]
    return found


def _fused(calls: list[OpCall], needed_later: Collection[MemoryBlock]) -> list[OpCall]:
    """`calls`, with each pair that can be one call in the place of its second."""
    index = 0
    while index < len(calls):
        if _fuse_onward(calls, index, needed_later):
            index = max(index - 1, 0)  # The call before may now lead into the fused one.
        else:
            index += 1
    return calls


def _fuse_onward(calls: list[OpCall], index: int, needed_later: Collection[MemoryBlock]) -> bool:
    first = calls[index]
    if len(first.results) != 1 or first.results[0] is None:
        return False
    if (link := first.results[0].block).storage is not None:
        return False
    for place in range(index + 1, len(calls)):
        second = calls[place]
        if link in second.touched:
            break
        if second.written & first.operands:
            return False
    else:
        return False

    def is_needed() -> bool:
        if first.results[0] in second.results:
            return False
        return link in needed_later or any(link in call.touched for call in calls[place + 1 :])

    both = batch_norm.fused(first, second, is_needed) or dense.fused(first, second, is_needed)
    if both is None:
        return False
    calls[place] = both
    del calls[index]
    return True
