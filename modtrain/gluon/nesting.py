"""A block's inputs and outputs, which are arrays or symbols in nested lists."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..ndarray import NDArray
from ..symbol import Symbol


class _Fixed(NamedTuple):
    """Anything else that stands among them, such as None or a flag."""

    value: Any


# None for one array, a tuple for a list, or a `_Fixed`.
Structure = Any


def flatten(nested: Any) -> tuple[list[Any], Structure]:
    """The arrays or symbols in order, and what `unflatten` needs to put others in their places."""
    leaves: list[Any] = []
    return leaves, _collect(nested, leaves)


def unflatten(leaves: Sequence[Any], structure: Structure) -> Any:
    return _build(iter(leaves), structure)


def _collect(nested: Any, leaves: list[Any]) -> Structure:
    if isinstance(nested, NDArray) or (isinstance(nested, Symbol) and len(nested) == 1):
        leaves.append(nested)
        return None
    if isinstance(nested, (list, tuple, Symbol)):
        return tuple([_collect(each, leaves) for each in nested])
    return _Fixed(nested)


def _build(leaves: Iterator[Any], structure: Structure) -> Any:
    if structure is None:
        return next(leaves)
    if isinstance(structure, _Fixed):
        return structure.value
    return [_build(leaves, each) for each in structure]


def count(structure: Structure) -> int:
    """How many arrays it has places for."""
    if structure is None or isinstance(structure, _Fixed):
        return int(structure is None)
    return sum(map(count, structure))
