"""An update as a list of operations, apart from the numbers that change from step to step.

A rule is written once, with its rate among Python's floats. A CUDA graph or `jax.jit` would keep
those, so the rule runs on stand-ins at each step, and only the numbers go to the device.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .rules import Rule, Step


class GroupUpdate(NamedTuple):
    """The arguments of one call of a rule's `_apply`."""

    weight: Any
    grad: Any
    states: Sequence[Any]
    step: Step


Operation = tuple[str, int, tuple[Any, ...], tuple[str, ...]]
"""A method, the array that it is called on, its operands, and its keywords, which are numbers.

An array is a position among the weight, the gradient, the states and then the new arrays. None
stands for the next number.
"""

Program = tuple[Operation, ...]


def record(rule: Rule, updates: Sequence[GroupUpdate]) -> tuple[tuple[Program, ...], list[float]]:
    """What a rule that `_is_portable` does in each update, and the numbers of all, in order."""
    programs, numbers = [], list[float]()
    for _, _, states, step in updates:
        tape = _Tape(numbers)
        weight, grad, *kept = [_StandIn(tape) for _ in range(2 + len(states))]
        rule._apply(weight, grad, kept, step._replace(may_fuse=False))  # type: ignore[arg-type]
        programs.append(tuple(tape.operations))
    return tuple(programs), numbers


def replay(program: Program, arrays: Sequence[Any], numbers: Iterator[Any]) -> None:
    """Run it in place on the weight, the gradient and the states. Its `numbers` are arrays too."""
    arrays = list(arrays)
    for method, on, operands, keywords in program:
        given = [next(numbers) if at is None else arrays[at] for at in operands]
        given += [next(numbers) for _ in keywords]
        result = _WITH_ARRAYS.get((method, *keywords), _calling(method))(arrays[on], *given)
        if not method.endswith("_"):
            arrays.append(result)


def count_numbers(program: Program) -> int:
    return sum(operands.count(None) + len(keywords) for _, _, operands, keywords in program)


def _calling(method: str) -> Callable[..., Any]:
    return lambda array, *operands: getattr(array, method)(*operands)


# The forms in which PyTorch takes only a number of Python's.
_WITH_ARRAYS: dict[tuple[str, ...], Callable[..., Any]] = {
    ("add_", "alpha"): lambda array, other, alpha: array.addcmul_(other, alpha),
    ("addcdiv_", "value"): lambda array, above, below, by: array.addcmul_(above.div(below), by),
    ("lerp_",): lambda array, end, share: array.addcmul_(end.sub(array), share),
}


class _Tape:
    def __init__(self, numbers: list[float]) -> None:
        self.operations: list[Operation] = []
        self.numbers, self.arrays = numbers, 0


class _StandIn:
    def __init__(self, tape: _Tape) -> None:
        self._tape, self._position = tape, tape.arrays
        tape.arrays += 1

    def __getattr__(self, method: str) -> Callable[..., _StandIn]:
        def note(*operands: Any, **keywords: float) -> _StandIn:
            tape = self._tape
            arrays = tuple(
                [each._position if type(each) is _StandIn else None for each in operands]
            )
            tape.operations.append((method, self._position, arrays, tuple(keywords)))
            tape.numbers += [each for each in operands if type(each) is not _StandIn]
            tape.numbers += keywords.values()
            return self if method.endswith("_") else _StandIn(tape)

        return note
