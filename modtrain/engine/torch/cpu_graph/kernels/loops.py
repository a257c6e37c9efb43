"""One pass over memory for several element-wise calls and sums, as generated C++.

A loop goes through its dense arrays in the order of memory, so all of those have one layout. A view
in a loop is of one of three kinds, told apart by its number of axes:

    dense       (size,)
    broadcast   (tables, rows, columns), with one row for each table: see csrc/loop.h
    scalar      ()
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

from ..graph import MemoryBlock, OpCall, View
from .build import CppKernel, Source, element
from .expressions import Assignment, Expression, Term, replaced, views_in

# More would leave the registers, and the streams that a core prefetches.
_MOST_ARRAYS = 24
_MOST_CALLS = 48

# A broadcast row is set up once for each table, in a core's own cache.
_SMALLEST_TABLE, _LONGEST_ROW = 64, 16_384


def is_dense(view: View) -> bool:
    return len(view.shape) == 1


def is_broadcast(view: View) -> bool:
    return len(view.shape) == 3


@dataclass(frozen=True, eq=False)
class Loop:
    """A view within the `values` stands for what it holds before the loop."""

    size: int
    values: dict[View, Term]
    """What each result gets. A broadcast one gets the sum over its rows."""
    calls: int = 1

    @staticmethod
    def of(assignment: Assignment) -> Loop | None:
        """None if the layouts of its arrays do not fit together."""
        result, value = assignment
        arrays = [result, *views_in([value])]
        axes = [axis for axis, size in enumerate(result.shape) if size > 1]
        leader = next((view for view in arrays if all(view.strides[axis] for axis in axes)), None)
        if leader is None:
            return None
        axes.sort(key=lambda axis: -leader.strides[axis])
        flat = {view: _flattened(view, axes) for view in arrays}
        if None in flat.values() or not flat[result].shape:  # type: ignore[union-attr]
            return None
        (term,) = replaced([value], flat.__getitem__)  # type: ignore[arg-type]
        loop = Loop(result.size, {flat[result]: term})  # type: ignore[dict-item]
        return loop if loop.is_sound else None

    @cached_property
    def loads(self) -> list[View]:
        return views_in(self.values.values())

    @cached_property
    def operands(self) -> frozenset[MemoryBlock]:
        return frozenset(view.block for view in self.loads)

    @cached_property
    def written(self) -> frozenset[MemoryBlock]:
        return frozenset(view.block for view in self.values)

    @property
    def is_sound(self) -> bool:
        """Whether the arrays agree on the tables, and what is written is met in one place only."""
        arrays = {*self.loads, *self.values}
        broadcast = [view.shape for view in arrays if is_broadcast(view)]
        tables, columns = {s[0] for s in broadcast} - {1}, {s[2] for s in broadcast}
        sums = [view for view in self.values if is_broadcast(view)]
        return (
            max(len(tables), len(columns)) <= 1
            and len(arrays) <= _MOST_ARRAYS
            and sum(view.block in self.written for view in arrays) == len(self.written)
            and self.operands.isdisjoint(view.block for view in sums)
        )

    @property
    def is_efficient(self) -> bool:
        shapes = (view.shape for view in (*self.loads, *self.values) if is_broadcast(view))
        return all(
            rows * columns >= _SMALLEST_TABLE and columns <= _LONGEST_ROW
            for _, rows, columns in shapes
        )

    def then(self, later: Loop) -> Loop | None:
        """One loop for both, if there is one."""
        if later.size != self.size or self.calls + later.calls > _MOST_CALLS:
            return None
        own = {view: term for view, term in self.values.items() if is_dense(view)}
        if any(view.block in self.written and view not in own for view in later.loads):
            return None
        values = self.values | later.reading(lambda view: own.get(view, view)).values
        both = Loop(self.size, values, self.calls + later.calls)
        return both if both.is_sound else None

    def reading(self, function: Callable[[View], Term]) -> Loop:
        """With `function` of each view that it loads in the place of that."""
        terms = replaced(self.values.values(), function)
        return replace(self, values=dict(zip(self.values, terms, strict=True)))

    def as_call(self, needed_later: Collection[MemoryBlock]) -> OpCall:
        """Its kernel, which may write over a dense operand that is not `needed_later`."""
        code = _Code(self.values.values())
        results, arrays = tuple(self.values), [*self.loads, *self.values]
        shapes = [view.shape for view in arrays if is_broadcast(view)] or [(1, self.size, 1)]
        tables, _, columns = max(shapes)
        operands = {"extent": (tables, self.size // tables // columns, columns), **code.arguments}

        spent = {
            name: view
            for view, name in code.arrays.items()
            if is_dense(view) and view.block.storage is None and view.block not in needed_later
        }
        overwrites = {}
        for number, result in enumerate(results):
            alike = (
                n for n, v in spent.items() if (v.shape, v.dtype) == (result.shape, result.dtype)
            )
            if name := next(alike, None):
                overwrites[number] = name
                del spent[name]
        kernel = CppKernel(Source("loop", code.function(results)), "loop", overwrites)
        return OpCall(kernel, (), operands, results)


def _flattened(view: View, axes: Sequence[int]) -> View | None:
    """`view` as one of the three kinds, where `axes` go from the outermost to the innermost."""
    runs = [list(run) for _, run in groupby(axes, lambda axis: view.strides[axis] == 0)]
    varied = [axis for axis in axes if view.strides[axis]]
    sizes = [view.shape[axis] for axis in varied]
    if any(view.strides[axis] != math.prod(sizes[at + 1 :]) for at, axis in enumerate(varied)):
        return None
    if len(varied) == len(axes):
        return replace(view, shape=(view.size,), strides=(1,))
    if not varied:
        return replace(view, shape=(), strides=())
    if len(runs) > 3 or varied[-1] != axes[-1]:
        return None
    *outer, _, columns = (math.prod(view.shape[axis] for axis in run) for run in runs)
    tables = math.prod(outer)
    shape = tables, view.size // tables // columns, columns
    return replace(view, shape=shape, strides=(columns if outer else 0, 0, 1))


class _Code:
    """The C++ for some terms. Sizes and numbers are arguments, so that layers share it."""

    def __init__(self, terms: Iterable[Term]) -> None:
        self.arguments: dict[str, View | float] = {}
        self.arrays: dict[View, str] = {}
        self._parameters: list[str] = []
        self._before: list[str] = []
        self._repeats: list[str] = []
        self._lines: dict[str, str] = {}
        self._names: dict[Term, str] = {}
        self._numbers: dict[str, str] = {}
        self._results = list(map(self._name, terms))

    def function(self, results: Sequence[View]) -> str:
        parameters, stores, writes = ["const Extent* extent", *self._parameters], [], list[str]()
        for number, (view, value) in enumerate(zip(results, self._results, strict=True)):
            parameters.append(f"{element(view.dtype)}* out{number}")
            if is_dense(view):
                stores.append(f"lanes.put(out{number} + at, {value});")
            else:
                row = f"partial + {len(writes)} * width"
                stores.append(f"lanes.put({row}, lanes.of({row}) + {value});")
                writes.append(f"frame.write({len(writes)}, out{number}, {_table_step(view)});")
        lines = [f"const Vector {name} = {code};" for code, name in self._lines.items()]
        return "\n".join(
            [
                '#include "loop.h"',
                f'extern "C" void loop({", ".join(parameters)}) {{',
                f"const Loop frame(*extent, {len(self._repeats)}, {len(writes)});",
                "const long width = frame.width;",
                *self._before,
                "frame.run([&](long table, float* repeated) {",
                *self._repeats,
                "}, [=](long at, long count, const float* repeated, float* partial) {",
                "along(count, EACH(lanes) {",
                *lines,
                *stores,
                "});});",
                *writes,
                "}",
            ]
        )

    def _name(self, term: Term) -> str:
        if isinstance(term, float):
            return self._number(term)
        if term not in self._names:
            if isinstance(term, Expression):
                code = term.code.format(**{k: self._name(v) for k, v in term.operands.items()})
            else:
                code = self._load(term)
            self._names[term] = self._lines.setdefault(code, f"t{len(self._lines)}")
        return self._names[term]

    def _number(self, value: float) -> str:
        if value == 1:
            return "all(1)"  # As most factors are.
        digits = value.hex()  # Unlike the number, these tell -0 from 0, and find a NaN again.
        if (name := self._numbers.get(digits)) is None:
            self._numbers[digits] = name = f"in{len(self.arguments)}"
            self.arguments[name] = value
            self._parameters.append(f"double {name}")
            self._before.append(f"const Vector {name}f = all({name});")
        return f"{name}f"

    def _load(self, view: View) -> str:
        self.arrays[view] = name = f"in{len(self.arguments)}"
        self.arguments[name] = view
        self._parameters.append(f"const {element(view.dtype)}* {name}")
        if is_dense(view):
            return f"lanes.of({name} + at)"
        if not view.shape:
            self._before.append(f"const Vector {name}f = all(load({name}));")
            return f"{name}f"
        row = f"{len(self._repeats)} * width"
        self._repeats.append(
            f"frame.repeat(repeated + {row}, {name} + table * {_table_step(view)});"
        )
        return f"lanes.of(repeated + {row})"


def _table_step(view: View) -> str:
    return "extent->columns" if view.strides[0] else "0"
