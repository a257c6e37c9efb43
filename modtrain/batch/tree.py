"""Inputs that are more than one array: dicts, tuples, and lists with one entry a sample."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, combinations
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._trees import Path, branches, leaves_with_paths, map_arrays, map_with_paths
from ..errors import ShapeError
from ..ndarray.interop import as_tensor
from .data_batch import DataDesc


class ArrayTree:
    """A tree with `rows` samples, which stands in a batch like an array of the shape `(rows,)`.

    Its tensors have them along their first axis, and the lists at `sample_lists` an entry for each.
    Whatever else it holds, such as a flag or a scalar, is the same for all samples.
    """

    def __init__(self, value: Any, rows: int, sample_lists: Iterable[Path] = ()) -> None:
        self.value, self.shape = value, (rows,)
        self._sample_lists = frozenset(sample_lists)

    def take(self, rows: range | Sequence[int]) -> ArrayTree:
        def pick(path: Path, leaf: Any) -> Any:
            if path in self._sample_lists:
                return type(leaf)(leaf[row] for row in rows)
            if not self._has_rows(path, leaf):
                return leaf
            return leaf[rows.start : rows.stop] if isinstance(rows, range) else leaf[list(rows)]

        return ArrayTree(self._map(pick), len(rows), self._sample_lists)

    def split_with_sizes(self, sizes: Sequence[int], axis: int = 0) -> list[ArrayTree]:
        if self.shape[0] in sizes:
            return [self if size else ArrayTree(None, 0) for size in sizes]
        ends = zip(sizes, accumulate(sizes), strict=True)
        return [self.take(range(end - size, end)) for size, end in ends]

    @staticmethod
    def join(trees: Sequence[ArrayTree], cat: Callable[[list[Tensor]], Tensor]) -> ArrayTree:
        """The samples of all `trees`, whose tensors `cat` joins."""
        first = max(trees, key=lambda tree: tree.shape)
        by_path = [dict(leaves_with_paths(tree.value, first._is_sample_list)) for tree in trees]

        def joined(path: Path, leaf: Any) -> Any:
            pieces = [leaves[path] for leaves in by_path]
            if path in first._sample_lists:
                return type(leaf)(sample for piece in pieces for sample in piece)
            return cat(pieces) if first._has_rows(path, leaf) else leaf

        rows = sum(tree.shape[0] for tree in trees)
        return ArrayTree(first._map(joined), rows, first._sample_lists)

    def map_tensors(self, function: Callable[[Tensor], Any]) -> ArrayTree:
        return ArrayTree(map_arrays(function, self.value), self.shape[0], self._sample_lists)

    def describe(self) -> str:
        """Its first few shapes, for a message."""
        leaves = [(p, leaf) for p, leaf in leaves_with_paths(self.value) if hasattr(leaf, "shape")]
        shapes = [f"{_spelt(path)} of shape {tuple(leaf.shape)}" for path, leaf in leaves[:4]]
        return f"{self.shape[0]} sample(s): {', '.join(shapes + ['...'] * (len(leaves) > 4))}"

    def _map(self, function: Callable[[Path, Any], Any]) -> Any:
        return map_with_paths(function, self.value, self._is_sample_list)

    def _is_sample_list(self, path: Path, _: Any) -> bool:
        return path in self._sample_lists

    def _has_rows(self, path: Path, leaf: Any) -> bool:
        if not isinstance(leaf, Tensor) or not leaf.ndim:
            return False
        if len(leaf) not in (1, *self.shape):
            raise ShapeError(
                f"a batch of {self.shape[0]} samples cannot be split, as its {_spelt(path)} has "
                f"the shape {tuple(leaf.shape)}. Give that as a list with one entry a sample, or "
                "give a list with a batch for each device."
            )
        return len(leaf) == self.shape[0]


class NamedArrays(dict[str, Any]):
    """A `DataBatch`'s arrays, whose names an iterator may have made up."""


_CONTAINERS: dict[str, Any] = {
    "named": NamedArrays,
    "dict": Mapping,
    "list": list,
    "tuple": tuple,
    "fields": object,
}


class TreeType(NamedTuple):
    """What a `DataDesc` has as the type of a tree: the form of one example, in plain values."""

    form: Any = ("value", None)

    @staticmethod
    def like(tree: ArrayTree) -> TreeType:
        def form(node: Any) -> Any:
            if isinstance(node, Tensor):
                return "array", tuple(node.shape), str(node.dtype).removeprefix("torch.")
            if (children := branches(node)) is None:
                return "value", node if isinstance(node, (str, int, float)) else None
            kind = next(name for name, cls in _CONTAINERS.items() if isinstance(node, cls))
            return kind, *((key, form(child)) for key, child in children.items())

        return TreeType(form(tree.value))

    @staticmethod
    def named(descs: Sequence[DataDesc]) -> TreeType:
        """That of a `DataBatch` with these arrays."""
        arrays = [(d.name, ("array", tuple(d.shape), np.dtype(d.dtype).name)) for d in descs]
        return TreeType(("named", *arrays))

    @staticmethod
    def describes(dtype: Any) -> bool:
        """Whether that of a `DataDesc` is a tree's. A script gives it as `object`."""
        return isinstance(dtype, TreeType) or dtype is object or dtype is np.object_

    @staticmethod
    def of(dtype: Any) -> TreeType:
        return dtype if isinstance(dtype, TreeType) else TreeType()

    def typings(self) -> Iterator[tuple[tuple[int, ...], TreeType]]:
        """For a `DataBatch`: two of its rows, with integers at each choice of its floats."""
        kind, *arrays = self.form
        floats = [
            at
            for at, (_, form) in enumerate(arrays if kind == "named" else ())
            if "float" in form[2]
        ]
        for count in range(len(floats) + 1 if floats else 0):
            for chosen in combinations(reversed(floats), count):
                forms = [
                    (name, ("array", (2, *shape[1:]), "int64" if at in chosen else dtype))
                    for at, (name, (_, shape, dtype)) in enumerate(arrays)
                ]
                yield chosen, TreeType((kind, *forms))

    def example(self, array: Callable[[Any, torch.dtype], Any]) -> Any:
        """Such a tree, with an `array(shape, dtype)` for each tensor."""
        kind, *details = self.form
        if kind == "array":
            return array(details[0], getattr(torch, details[1]))
        if kind == "value":
            return details[0]
        children = {key: TreeType(form).example(array) for key, form in details}
        if kind in ("list", "tuple"):
            return _CONTAINERS[kind](children.values())
        if kind == "fields":
            return SimpleNamespace(**children)
        return NamedArrays(children) if kind == "named" else children


class TreeReader:
    """Reads the trees in one module's batches. With `whole`, a batch is all one input."""

    def __init__(self, whole: bool) -> None:
        self.whole = whole
        self.source_names: list[str] = []
        """What the iterator calls the arrays of batches that do not name them."""
        self.integer_arrays: Collection[int] = ()
        """The positions of those that the model needs as integers, and MXNet's give as floats."""
        self._had_samples: dict[tuple[str, Path], bool] = {}

    def read(self, inputs: Mapping[str, Any], rows: int | None) -> dict[str, ArrayTree]:
        """Each of `inputs` as a tree with that many rows, or with as many as they seem to have."""
        inputs = {name: self.as_tensors(value) for name, value in inputs.items()}
        if rows is None:
            # A whole batch's own tuple is never a list of samples.
            tops = [_unpacked(value) if self.whole else [value] for value in inputs.values()]
            rows = _count_rows([top for each in tops for top in each])
        return {name: self._tree(name, value, rows) for name, value in inputs.items()}

    def named(self, names: Sequence[str], arrays: Sequence[Any]) -> NamedArrays:
        """A `DataBatch`'s arrays, under these names if they have one each."""
        if len(set(names)) < len(arrays):
            names = [f"array{position}" for position in range(len(arrays))]
        wanted = self.integer_arrays
        typed = (as_tensor(a).long() if at in wanted else a for at, a in enumerate(arrays))
        return NamedArrays(zip(names, typed, strict=False))

    @staticmethod
    def as_tensors(value: Any) -> Any:
        """`value`, with a tensor for any library's array of numbers."""
        return map_with_paths(_as_leaf, value)

    def _tree(self, name: str, value: Any, rows: int) -> ArrayTree:
        def has_samples(path: Path, node: Any) -> bool:
            if not _is_list(node) or (self.whole and not path):
                return False
            if len(node) != rows or _shared_length(node) != rows:
                self._had_samples[name, path] = len(node) == rows
            # Two views of two samples look like two samples with two boxes each.
            return self._had_samples.get((name, path), _seems_to_have_samples(node))

        found = leaves_with_paths(value, has_samples)
        return ArrayTree(value, rows, (path for path, leaf in found if _is_list(leaf)))


def with_sample_lists(outputs: Any, rows: int) -> Any:
    """What a model returned, with an `ArrayTree` for each list that has an entry for each row."""

    def has_samples(_: Path, node: Any) -> bool:
        if type(node) is not list or len(node) != rows:
            return False
        return _shared_length(node) != rows or _seems_to_have_samples(node)

    def wrapped(_: Path, leaf: Any) -> Any:
        return ArrayTree(leaf, rows, [()]) if type(leaf) is list else leaf

    return map_with_paths(wrapped, outputs, has_samples)


def _count_rows(values: list[Any]) -> int:
    """An array that is in no list tells. Failing that, a list of samples does."""
    outer = [leaf for value in values for _, leaf in leaves_with_paths(value, _stops_at_lists)]
    if lengths := [len(leaf) for leaf in outer if isinstance(leaf, Tensor) and leaf.ndim]:
        return next((length for length in lengths if length != 1), 1)
    if not (lists := list(filter(_is_list, outer))):
        raise TypeError("expected a batch with arrays, or with lists of samples, but it has none")
    for each in lists:
        if _shared_length(each) is None or _are_images(each):
            return len(each)
    return _count_rows([item for each in lists for item in each])


def _shared_length(node: Any) -> int | None:
    """The length of all leaves in `node`, if they are tensors that have the same."""
    leaves = [leaf for _, leaf in leaves_with_paths(node)]
    lengths = {len(leaf) if isinstance(leaf, Tensor) and leaf.ndim else None for leaf in leaves}
    return lengths.pop() if len(lengths) == 1 else None


def _seems_to_have_samples(node: Sequence[Any]) -> bool:
    return _are_images(node) or all(isinstance(item, Mapping) for item in node)


def _are_images(node: Sequence[Any]) -> bool:
    return all(isinstance(i, Tensor) and i.ndim == 3 and len(i) in (1, 3) for i in node)


def _is_list(node: Any) -> bool:
    return type(node) in (list, tuple)


def _stops_at_lists(_: Path, node: Any) -> bool:
    return _is_list(node)


def _unpacked(value: Any) -> list[Any]:
    return list(value) if _is_list(value) else [value]


def _as_leaf(_: Path, leaf: Any) -> Any:
    if isinstance(leaf, np.generic) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSU"):
        return leaf.tolist()
    is_array = hasattr(leaf, "shape") or hasattr(leaf, "__dlpack__")
    return as_tensor(leaf) if is_array and not torch.is_tensor(leaf) else leaf


def _spelt(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path) or "array"
