"""The arrays in whatever a PyTorch or Flax model returns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from .._trees import branches, map_arrays
from ..symbol.outline import Shape
from ..symbol.rows import RowAxis


def named_outputs(outputs: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The arrays in what a model returns: `output`; `output0`, `output1`; or a dict's keys."""
    if (children := branches(outputs)) is None:
        if hasattr(outputs, "shape"):
            yield name or "output", outputs
        return
    for key, child in children.items():
        if hasattr(outputs, "_fields"):
            inner = key
        elif name:
            inner = f"{name}.{key}"
        else:
            inner = str(key) if isinstance(outputs, Mapping) or type(key) is str else f"output{key}"
        yield from named_outputs(child, inner)


class _Gap:
    """Stands where a tree had an array."""

    shape = ()


def without_arrays(outputs: Any) -> Any:
    """A tree that `with_arrays` fills again."""
    return map_arrays(lambda _: _Gap(), outputs)


def with_arrays(outputs: Any, arrays: Iterable[Any]) -> Any:
    """`outputs` with these in the place of its own, in the order of `named_outputs`."""
    remaining = iter(arrays)
    return map_arrays(lambda _: next(remaining), outputs)


def row_axis_by_size(shapes: Sequence[Shape], rows: Sequence[int]) -> RowAxis | None:
    """Where an output seems to keep its rows, from its shapes on shards with that many."""
    pairs = list(zip(shapes, rows, strict=True))
    for axis in (0, 1):
        if all(tuple(shape[axis : axis + 1]) == (count,) for shape, count in pairs):
            return RowAxis(axis)
    return None
