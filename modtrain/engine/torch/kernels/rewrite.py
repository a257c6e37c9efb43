"""Putting the kernels on a tape."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import torch

from ..tape.calls import Block, Call, Kernel, Tape, views
from . import batch_norm, convolution, dense
from .layout import is_float32
from .library import CppKernel, build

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


def with_kernels(tape: Tape) -> Tape:
    """A tape that computes the same as `tape`, up to rounding. The two share their blocks."""
    backward = _merged(_substituted(tape.backward), tape.kept)
    needed = tape.kept.union(*(call.touched for call in backward))
    forward = _merged(_substituted(tape.forward), needed)
    build({call.op.source for call in forward + backward if isinstance(call.op, CppKernel)})
    return replace(tape, forward=forward, backward=backward)


def share_of_kernels(tape: Tape) -> float:
    """How much of all that the tape writes is written by modtrain's kernels."""
    calls = [*tape.forward, *tape.backward]
    sizes = [sum(view.size for view in views(call.results)) for call in calls]
    own = sum(size for call, size in zip(calls, sizes, strict=True) if isinstance(call.op, Kernel))
    return own / max(sum(sizes), 1)


def _substituted(calls: Iterable[Call]) -> list[Call]:
    found: list[Call] = []
    for call in calls:
        substitute = _SUBSTITUTES.get(call.op)
        found += (substitute and is_float32(call) and substitute(call)) or [call]
    return found


def _merged(calls: list[Call], needed_later: Collection[Block]) -> list[Call]:
    """`calls`, with each pair that can be one call in the place of its second."""
    index = 0
    while index < len(calls):
        if _merge_onward(calls, index, needed_later):
            index = max(index - 1, 0)  # The call before may now lead into the merged one.
        else:
            index += 1
    return calls


def _merge_onward(calls: list[Call], index: int, needed_later: Collection[Block]) -> bool:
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

    both = batch_norm.merged(first, second, is_needed) or dense.merged(first, second, is_needed)
    if both is None:
        return False
    calls[place] = both
    del calls[index]
    return True
