"""Putting the kernels into a graph, and fusing neighbouring calls into them.

Each pass takes a time in proportion to the graph.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain

from ..graph import CpuGraph, MemoryBlock, OpCall, View
from . import attention, batch_norm, convolution, dense, layer_norm
from .build import CppKernel, build
from .epilogues import with_epilogues
from .expressions import Assignment, Term, as_assignment, replaced, views_in
from .layout import is_supported_type
from .loops import Loop, is_dense
from .widening import widened

Call = OpCall | Loop

_SUBSTITUTES = {
    "convolution": convolution.forward,
    "convolution_backward": convolution.backward,
    "native_batch_norm": batch_norm.forward,
    "native_batch_norm_backward": batch_norm.backward,
    "native_layer_norm": layer_norm.forward,
    "native_layer_norm_backward": layer_norm.backward,
    "_scaled_dot_product_flash_attention_for_cpu": attention.forward,
    "_scaled_dot_product_flash_attention_for_cpu_backward": attention.backward,
    "mm": dense.product,
    "addmm": dense.product,
}

# A loop over fewer elements would not repay the time that it takes to build.
_WORTH_A_LOOP = 2048

# How many loops may wait at once for a later call to join them.
_MOST_OPEN = 8


def with_kernels(graph: CpuGraph) -> CpuGraph:
    """A graph that computes the same as `graph`, up to rounding. The two share their blocks."""
    sides = [_substituted(graph.forward), _substituted(graph.backward)]
    last_reader = {block: call for calls in sides for call in calls for block in call.operands}
    for block in graph.kept:
        last_reader.pop(block, None)
    sides = [with_epilogues(calls, last_reader) for calls in sides]
    fuser = _Fuser(call for calls in sides for call in calls)
    forward, backward = map(fuser.fused, sides)
    needed = set(graph.kept)
    backward, forward = _needed(backward, needed), _needed(forward, needed)  # type: ignore[assignment]
    calls: list[OpCall] = [*forward, *backward]  # type: ignore[list-item]
    build({call.op.source for call in calls if isinstance(call.op, CppKernel)})
    return replace(graph, forward=forward, backward=backward)  # type: ignore[arg-type]


def _substituted(calls: Iterable[OpCall]) -> list[Call]:
    found: list[Call] = []
    for call in chain.from_iterable(map(widened, calls)):
        substitute = _SUBSTITUTES.get(str(call.op).removeprefix("aten.").removesuffix(".default"))
        found += (substitute and is_supported_type(call) and substitute(call)) or [call]
    return found


class _Fuser:
    """Makes loops of the element-wise calls, and one of those that follow each other.

    A loop computes a value again, rather than load it, if it loads all that takes anyway. So the
    input of an activation need not be kept beside that of the BatchNorm before it.
    """

    def __init__(self, calls: Iterable[Call]) -> None:
        self._writes_left: dict[MemoryBlock, int] = {}
        for block in (block for call in calls for block in call.written):
            self._writes_left[block] = self._writes_left.get(block, 0) + 1
        self._repeated: dict[View, Term] = {}
        """What only repeats smaller arrays, and so suits a loop in any layout."""
        self._computed: dict[View, Term] = {}
        """What the closed loops have computed each dense array from."""
        self._open: list[Loop] = []
        self._done: list[Call] = []

    def fused(self, calls: Iterable[Call]) -> list[Call]:
        for call in calls:
            assignment = self._assignment(call) if isinstance(call, OpCall) else None
            if isinstance(call, Loop):
                self._add(call)
            elif assignment and (loop := Loop.of(assignment)) and loop.is_efficient:
                self._add(loop)
            else:
                if assignment is None or self._meeting(call):
                    self._close(self._open)
                self._done.append(call)
            for block in call.written:
                self._writes_left[block] -= 1
            if assignment and _only_repeats(assignment) and self._is_final(*assignment):
                self._repeated[assignment.result] = assignment.value
        self._close(self._open)
        done, self._done = self._done, []
        return done

    def _assignment(self, call: OpCall) -> Assignment | None:
        if (found := as_assignment(call)) is None or found.result.size < _WORTH_A_LOOP:
            return None
        (value,) = replaced([found.value], lambda view: self._repeated.get(view, view))
        return found._replace(value=value)

    def _add(self, loop: Loop) -> None:
        """The open loops are independent of each other."""
        meeting = self._meeting(loop)
        for earlier in meeting:
            if earlier.size != loop.size:
                self._close([earlier])
        for earlier in [
            each for each in self._open if each in meeting or each.operands & loop.operands
        ]:
            if both := earlier.then(loop):
                self._open.remove(earlier)
                loop = both
            elif earlier in meeting:
                self._close([earlier])
        self._open.append(loop)
        self._close(self._open[:-_MOST_OPEN])

    def _meeting(self, call: Call) -> list[Loop]:
        """The open loops that have to come before `call`."""
        touched = call.operands | call.written
        return [o for o in self._open if o.written & touched or o.operands & call.written]

    def _close(self, loops: Sequence[Loop]) -> None:
        for loop in list(loops):
            self._open.remove(loop)
            self._done.append(self._recomputing(loop))
            for result, term in loop.values.items():
                is_apart = loop.written.isdisjoint(view.block for view in views_in([term]))
                if is_dense(result) and is_apart and self._is_final(result, term):
                    self._computed[result] = term

    def _recomputing(self, loop: Loop) -> Loop:
        def own(view: View) -> Term:
            term = self._computed.get(view, view)
            is_at_hand = all(v in loop.loads for v in views_in([term]) if is_dense(v))
            return term if is_at_hand else view

        return other if (other := loop.reading(own)).is_sound else loop

    def _is_final(self, result: View, term: Term) -> bool:
        """Whether nothing writes to it or its sources any more. A script may, to a parameter."""
        arrays = [result, *views_in([term])]
        return not any(
            v.block.storage is not None or self._writes_left.get(v.block) for v in arrays
        )


def _only_repeats(assignment: Assignment) -> bool:
    def repeats(view: View) -> bool:
        return any(
            size > 1 and not step for size, step in zip(view.shape, view.strides, strict=True)
        )

    sources = views_in([assignment.value])
    is_apart = all(view.block is not assignment.result.block for view in sources)
    return is_apart and not repeats(assignment.result) and all(map(repeats, sources))


def _needed(calls: Sequence[Call], needed: set[MemoryBlock]) -> list[OpCall]:
    """`calls`, less the element-wise results that nothing reads. `needed` gains what they read."""

    def is_read(block: MemoryBlock) -> bool:
        return block.storage is not None or block in needed

    found = []
    for call in reversed(calls):
        if isinstance(call, Loop):
            if not (values := {v: term for v, term in call.values.items() if is_read(v.block)}):
                continue
            call = replace(call, values=values).as_call(needed)
        elif not any(map(is_read, call.written)) and as_assignment(call):
            continue
        needed |= call.operands
        found.append(call)
    return found[::-1]
