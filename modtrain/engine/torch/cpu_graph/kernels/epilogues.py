"""Calls that our products and convolutions take in, so that they cost no pass of their own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from ..graph import Kernel, MemoryBlock, OpCall, View, views
from .layout import channel_strides
from .loops import Loop

aten = torch.ops.aten

# A kernel with an epilogue has "rectify" and some other of these operands, applied in this order.
_STAGES = ("scale", "addend", "rectify", "rectified")

# How many calls ahead it looks.
_REACH = 8


def with_epilogues(
    calls: list[OpCall | Loop], last_reader: Mapping[MemoryBlock, object]
) -> list[OpCall | Loop]:
    """Each kernel that can take in the next call on its result, in the place of that call."""
    found = []
    for index, first in enumerate(calls):
        if not (isinstance(first, OpCall) and _move_onward(first, calls, index, last_reader)):
            found.append(first)
    return found


def _move_onward(
    first: OpCall, calls: list[OpCall | Loop], index: int, last_reader: Mapping[MemoryBlock, object]
) -> bool:
    """Put `first` in the place of the later call that it can take in, if there is one."""
    if not (isinstance(first.op, Kernel) and "rectify" in first.kwargs):
        return False
    (link,) = views(first.results)
    for place, second in enumerate(calls[index + 1 : index + _REACH], index + 1):
        if second.written & first.operands:
            return False
        if link.block in second.operands | second.written:
            is_spent = link.block in second.written or last_reader.get(link.block) is second
            if not (is_spent and isinstance(second, OpCall) and (more := _stage(link, second))):
                return False
            stage = next(name for name in _STAGES if name in more)
            later = _STAGES[_STAGES.index(stage) :]
            if stage not in first.kwargs or any(map(first.kwargs.get, later)):
                return False
            calls[place] = OpCall(first.op, (), first.kwargs | more, second.results)
            return True
    return False


def _stage(link: View, call: OpCall) -> dict[str, Any] | None:
    """The operands with which a kernel would also do what `call` does to its result `link`."""

    def is_alike(view: Any) -> bool:
        return (
            isinstance(view, View) and replace(view, block=link.block, offset=link.offset) == link
        )

    def is_apart(view: Any) -> bool:
        return is_alike(view) and view.block not in (link.block, *call.written)

    args, result = call.args, call.results[0] if call.results else None
    if not is_alike(result) or link not in args:
        return None
    if call.op in (aten.relu.default, aten.relu_.default):
        return {"rectify": True}
    if call.op is aten.threshold_backward.default and args[2] == 0 and is_apart(args[1]):
        return {"rectified": args[1]}
    if call.op in (aten.add.Tensor, aten.add_.Tensor) and call.arguments()["alpha"] == 1:
        other = args[1] if args[0] == link else args[0]
        return {"addend": other} if is_apart(other) else None
    if call.op is aten.addcmul.default and call.arguments()["value"] == 1 and args[1] == link:
        by_channel = torch.float32, link.shape, channel_strides(link)
        shift, _, scale = args
        if all((each.dtype, each.shape, each.strides) == by_channel for each in (shift, scale)):
            return {"scale": scale, "shift": shift}
    return None
