"""A fixed place for all that a tape computes. Blocks that are never live together share one."""

import ctypes
import mmap
from bisect import insort
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from .calls import Block, Call, Kernel, Tape, blocks, views

_CACHE_LINE = 64

# In bytes. A smaller arena is not worth the page faults that it would take to fill it again.
_WORTH_RELEASING = 64 << 20


class Arena:
    """Places the blocks of `tape`. Each gradient goes straight to its target, where it can."""

    def __init__(self, tape: Tape, targets: Sequence[torch.Tensor | None]) -> None:
        _place_gradients(tape, targets)
        for block in tape.kept:
            if block.storage is None:
                block.storage = torch.UntypedStorage(block.size)
        starts = _pack([*tape.forward, *tape.backward])
        self.size = max((start + block.size for block, start in starts.items()), default=0)
        self._memory = mmap.mmap(-1, self.size or 1, access=mmap.ACCESS_COPY)
        self._advise("MADV_HUGEPAGE")
        if self.size >= _WORTH_RELEASING:
            _trim_heap()
        for block, start in starts.items():
            # A storage that ends with the block, so that torch refuses to write past it.
            own = torch.frombuffer(self._memory, dtype=torch.uint8, count=block.size, offset=start)
            block.storage = own.untyped_storage()

    def release(self) -> None:
        """Give a large arena's pages back to the system. Its addresses stay valid."""
        if self.size >= _WORTH_RELEASING:
            self._advise("MADV_DONTNEED")

    def _advise(self, advice: str) -> None:
        with suppress(AttributeError, OSError):
            self._memory.madvise(getattr(mmap, advice))


def _trim_heap() -> None:
    """The C library holds on to what the steps before the tape freed, for steps that won't come."""
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def _place_gradients(tape: Tape, targets: Sequence[torch.Tensor | None]) -> None:
    readers = Counter(view.block for view in views(tape.grads))
    of_forward = blocks(tape.outputs).union(*(call.touched for call in tape.forward))
    for grad, target in zip(tape.grads, targets, strict=True):
        if grad is None or target is None:
            continue
        block = grad.block
        if block.storage is not None or readers[block] > 1 or block in of_forward:
            continue
        fills_it = (block.size, grad.dtype) == (target.nbytes, target.dtype)
        if fills_it and grad.has_strides(target.stride()):
            block.storage = target.untyped_storage()
            block.start = int(target.storage_offset()) * target.itemsize


def _pack(calls: Sequence[Call]) -> dict[Block, int]:
    """For each block without a place, the lowest start that is free for as long as it is used."""
    last_use = {block: index for index, call in enumerate(calls) for block in call.touched}
    starts: dict[Block, int] = {}
    taken: list[tuple[int, int, int]] = []  # Start, end and last use, in order of start.
    for index, call in enumerate(calls):
        taken = [span for span in taken if span[2] >= index]
        for number, result in enumerate(call.results):
            if result is None or (block := result.block).storage is not None or block in starts:
                continue
            size = -(-block.size // _CACHE_LINE) * _CACHE_LINE
            # Writing over what was just read spares the cache a third of its traffic.
            if (spent := _overwritten(call, number)) in starts and last_use[spent] == index:
                start = starts[spent]
            else:
                start = _lowest_gap(taken, size)
            starts[block] = start
            insort(taken, (start, start + size, last_use[block]))
    return starts


def _lowest_gap(taken: Sequence[tuple[int, int, int]], size: int) -> int:
    start = 0
    for other_start, other_end, _ in taken:
        if start + size <= other_start:
            break
        start = other_end
    return start


def _overwritten(call: Call, number: int) -> Any:
    """The block that result `number` may replace, if `call` uses it in no other way."""
    if not isinstance(call.op, Kernel) or number not in call.op.overwrites:
        return None
    operand, result = call.kwargs[call.op.overwrites[number]], call.results[number]
    uses = sum(view.block is operand.block for view in views((call.kwargs, call.results)))
    fits = result and (operand.offset, operand.block.size) == (result.offset, result.block.size)
    return operand.block if fits and uses == 1 else None
