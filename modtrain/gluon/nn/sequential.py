"""Blocks that are made of others, or of a function."""

from collections.abc import Callable, Iterator
from typing import Any

from ... import ndarray
from ..block import Block
from ..hybrid_block import HybridBlock


class _Stack(Block):
    def add(self, *blocks: Block) -> None:
        """Append these blocks."""
        for block in blocks:
            self.register_child(block)

    def __len__(self) -> int:
        return len(self._children)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._children.values())

    def __getitem__(self, key: int | slice) -> Any:
        """One of its blocks; or for a slice, a block of its kind that shares those."""
        if not isinstance(key, slice):
            return list(self)[key]
        part = type(self)(prefix=self._prefix)
        part.add(*list(self)[key])
        return part

    def _chained(self, x: Any) -> Any:
        for block in self:
            x = block(x)
        return x


class Sequential(_Stack):
    """Calls its blocks in turn, each on what the one before gave."""

    def forward(self, x: Any) -> Any:
        return self._chained(x)


class HybridSequential(_Stack, HybridBlock):
    """A `Sequential` of hybrid blocks, which is one itself."""

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return self._chained(x)


class Lambda(Block):
    """`function(*inputs)` as a block. It may be the name of one in `mx.nd`."""

    def __init__(self, function: str | Callable[..., Any], prefix: str | None = None) -> None:
        super().__init__(prefix)
        self._func, self._func_name = function, _checked(function)

    def forward(self, *args: Any) -> Any:
        return (getattr(ndarray, self._func) if isinstance(self._func, str) else self._func)(*args)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._func_name})"


class HybridLambda(HybridBlock):
    """`function(F, *inputs)` as a block. It may be the name of one in `mx.nd` and `mx.sym`."""

    def __init__(self, function: str | Callable[..., Any], prefix: str | None = None) -> None:
        super().__init__(prefix)
        self._func, self._func_name = function, _checked(function)

    def hybrid_forward(self, F: Any, x: Any, *args: Any) -> Any:
        if isinstance(self._func, str):
            return getattr(F, self._func)(x, *args)
        return self._func(F, x, *args)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._func_name})"


def _checked(function: Any) -> str:
    """Its name."""
    if not callable(getattr(ndarray, function, None) if isinstance(function, str) else function):
        raise ValueError(f"expected a function, or the name of one in mx.nd, but got {function!r}")
    return function if isinstance(function, str) else getattr(function, "__name__", repr(function))
