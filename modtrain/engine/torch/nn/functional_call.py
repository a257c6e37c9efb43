"""Calling the user's own `torch.nn.Module` with other tensors, such as another device's.

The model is not copied, so its hooks and attributes stay live. For the length of a pass, those
tensors are swapped in for its parameters and buffers, as by `torch.func.functional_call`.
"""

from collections.abc import Iterator, MutableMapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from ...._torch_private import tensor_tables_replaced
from .state import ModuleState

# Set while devices have threads: this one's copies of the model's tables, by the originals' ids.
_own_tables: ContextVar[dict[int, dict[str, Any]] | None] = ContextVar("own_tables", default=None)


def swapped_in(state: ModuleState, tensors: dict[str, Tensor]) -> AbstractContextManager[None]:
    """Within `with`, the model holds `tensors`. One that it replaces is replaced among them."""
    return (_for_this_thread if state.is_in_threads else _for_all_threads)(state, tensors)


@contextmanager
def in_threads(state: ModuleState) -> Iterator[None]:
    """Within `with`, what a thread has `swapped_in` holds for it alone."""
    state.is_in_threads = True
    try:
        with tensor_tables_replaced(state.modules, _ThreadTable):
            yield
    finally:
        state.is_in_threads = False


@contextmanager
def _for_all_threads(state: ModuleState, tensors: dict[str, Tensor]) -> Iterator[None]:
    swaps = [(name, refs) for name, refs in state.refs.items() if name in tensors]
    held = [(ref, ref.tensor) for _, refs in swaps for ref in refs]
    for name, refs in swaps:
        for _, table, key in refs:
            table[key] = tensors[name]
    try:
        yield
    finally:
        for name, refs in swaps:
            if (now := refs[0].tensor) is not tensors[name] and now is not None:
                tensors[name] = now.detach()
        for (_, table, key), own in held:
            table[key] = own


@contextmanager
def _for_this_thread(state: ModuleState, tensors: dict[str, Tensor]) -> Iterator[None]:
    swaps = [(name, refs) for name, refs in state.refs.items() if name in tensors]
    tables = {id(ref.table): dict(ref.table) for _, refs in swaps for ref in refs}
    for name, refs in swaps:
        for _, table, key in refs:
            tables[id(table)][key] = tensors[name]
    token = _own_tables.set(tables)
    try:
        yield
    finally:
        _own_tables.reset(token)
        for name, ((_, table, key), *_) in swaps:
            if (now := tables[id(table)].get(key)) is not tensors[name] and now is not None:
                tensors[name] = now.detach()


class _ThreadTable(MutableMapping[str, Any]):
    """A layer's parameters or buffers, as the calling thread has them."""

    def __init__(self, shared: dict[str, Any]) -> None:
        self._shared = shared

    def _table(self) -> dict[str, Any]:
        own = _own_tables.get()
        return self._shared if own is None else own.get(id(self._shared), self._shared)

    def __contains__(self, key: object) -> bool:
        return key in self._table()

    def __getitem__(self, key: str) -> Any:
        return self._table()[key]

    def __setitem__(self, key: str, tensor: Any) -> None:
        self._table()[key] = tensor

    def __delitem__(self, key: str) -> None:
        del self._table()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._table())

    def __len__(self) -> int:
        return len(self._table())
