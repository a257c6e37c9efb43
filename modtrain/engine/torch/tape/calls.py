"""What a tape is made of. It says where each tensor lies, and holds none that the step computes."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from ....symbol.outline import Shape


@dataclass(eq=False)
class Block:
    """The memory of one tensor and its views."""

    size: int
    """In bytes."""
    storage: torch.UntypedStorage | None = None
    """None for what the step computes, until that is given a place."""
    start: int = 0
    """Where in `storage` it starts, in bytes."""


@dataclass(frozen=True)
class View:
    block: Block
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def fresh(cls, shape: Shape) -> View:
        """A float32 array in a block of its own, with its channels last."""
        return cls(Block(4 * math.prod(shape)), torch.float32, shape, channels_last(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def has_strides(self, strides: Shape) -> bool:
        axes = zip(self.shape, self.strides, strides, strict=True)
        return all(size == 1 or own == other for size, own, other in axes)

    @property
    def is_channels_last(self) -> bool:
        return self.has_strides(channels_last(self.shape))

    def tensor(self) -> torch.Tensor:
        """The tensor that this stands for, once its block has a place."""
        assert self.block.storage is not None
        offset = self.block.start // self.dtype.itemsize + self.offset
        empty = torch.empty(0, dtype=self.dtype, device="cpu")
        return empty.set_(self.block.storage, offset, self.shape, self.strides)


@dataclass(frozen=True, eq=False)
class Call:
    """`op(*args, **kwargs)`, whose tensors are `View`s. `op` is an ATen overload or a `Kernel`."""

    op: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    results: tuple[View | None, ...] = ()

    @cached_property
    def operands(self) -> frozenset[Block]:
        return blocks((self.args, self.kwargs))

    @cached_property
    def written(self) -> frozenset[Block]:
        if isinstance(self.op, Kernel) or not self.op._schema.is_mutable:
            return blocks(self.results)
        given = zip(self.op._schema.arguments, self.arguments().values(), strict=True)
        changed = [value for it, value in given if it.alias_info and it.alias_info.is_write]
        return blocks((self.results, changed))

    @cached_property
    def touched(self) -> frozenset[Block]:
        return self.operands | self.written

    def arguments(self) -> dict[str, Any]:
        """All arguments of an ATen call by name, with the defaults."""
        formals = self.op._schema.arguments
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
class Tape:
    forward: list[Call]
    backward: list[Call]
    outputs: list[View]
    out_grads: list[View]
    grads: list[View | None]
    statistics: list[View]

    @property
    def kept(self) -> frozenset[Block]:
        """The blocks that are read from outside the tape."""
        return blocks((self.outputs, self.grads, self.statistics))


def views(tree: Any) -> Iterator[View]:
    if isinstance(tree, View):
        yield tree
    elif isinstance(tree, (tuple, list, dict)):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from views(branch)


def mapped(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """`tree`, with `function` applied to each leaf of this kind. torch's pytrees are far slower."""
    if type(tree) in (tuple, list):
        return type(tree)([mapped(kind, function, branch) for branch in tree])
    if type(tree) is dict:
        return {key: mapped(kind, function, branch) for key, branch in tree.items()}
    return function(tree) if isinstance(tree, kind) else tree


def blocks(tree: Any) -> frozenset[Block]:
    return frozenset(view.block for view in views(tree))


def channels_last(shape: Shape) -> Shape:
    """The strides at which axis 1 is the innermost, and the others keep their order."""
    strides, step = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=lambda axis: (axis != 1, -axis)):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)
