"""How a block gets its prefix, and its parameters their names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ..name import Prefix, node_name
from .parameter_dict import ParameterDict

_current: ContextVar[BlockScope | None] = ContextVar("block", default=None)


class BlockScope:
    """A new block's `prefix` and `params`, which follow from the scope that it is made in."""

    def __init__(self, prefix: str | None, shared: ParameterDict | None, kind: str) -> None:
        self._is_transparent, self._counts = prefix == "", Counter[str]()
        parent = _current.get()
        if prefix is None:
            prefix = f"{parent._numbered(kind) if parent else node_name(None, kind)}_"
        self.prefix: str = parent.prefix + prefix if parent else prefix
        if shared is not None:
            self.params: ParameterDict = ParameterDict(shared.prefix, shared)
        elif parent:
            self.params = ParameterDict(parent.params.prefix + prefix, parent.params._shared)
        else:
            self.params = ParameterDict(prefix)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """A block with an empty prefix leaves the numbering to the scope around it."""
        if self._is_transparent:
            yield
            return
        token = _current.set(self)
        try:
            with Prefix(self.prefix):
                yield
        finally:
            _current.reset(token)

    def _numbered(self, kind: str) -> str:
        self._counts[kind] += 1
        return f"{kind}{self._counts[kind] - 1}"
