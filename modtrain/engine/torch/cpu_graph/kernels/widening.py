"""Products of bfloat16 as float32's, on a CPU that has no instructions for them.

oneDNN would emulate those, at a third of the speed or less. The result is the same: the factors are
exact in float32, in which the instructions add up too.
"""

import math
from functools import cache
from pathlib import Path

import torch

from ..graph import MemoryBlock, OpCall, View, mapped, views
from .layout import copying, is_supported_type

aten = torch.ops.aten

_MATRIX_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
_CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)


@cache
def multiplies_bfloat16() -> bool:
    return "avx512_bf16" in Path("/proc/cpuinfo").read_text()


def widened(call: OpCall) -> list[OpCall]:
    """`call` itself, or the same in float32 between the copies that convert its arrays."""
    if not _gains(call):
        return [call]
    operands = {view: _in_float32(view) for view in views((call.args, call.kwargs))}
    results = {view: _in_float32(view) for view in views(call.results)}
    own = mapped(View, (operands | results).__getitem__, (call.args, call.kwargs, call.results))
    return [
        *(copying(wide, view) for view, wide in operands.items()),
        OpCall(call.op, *own),
        *(copying(view, wide) for view, wide in results.items()),
    ]


def _gains(call: OpCall) -> bool:
    if call.op in _CONVOLUTIONS:
        given = call.arguments()
        if 1 < given["groups"] == given["input"].shape[1]:
            return False  # A depthwise one waits for memory.
    elif call.op not in _MATRIX_PRODUCTS:
        return False
    is_narrow = all(view.dtype is torch.bfloat16 for view in views(call.args))
    return is_narrow and is_supported_type(call) and not multiplies_bfloat16()


def _in_float32(view: View) -> View:
    """A dense array whose axes lie in the same order."""
    inner_first = sorted(range(len(view.shape)), key=lambda axis: (view.strides[axis], -axis))
    sizes = [view.shape[axis] for axis in inner_first]
    strides = tuple(math.prod(sizes[: inner_first.index(axis)]) for axis in range(len(sizes)))
    return View(MemoryBlock(4 * view.size), torch.float32, view.shape, strides)
