"""Reading whatever an iterator gave as one kind of batch.

Only this code looks at whether a batch is a list, a dict or a `DataBatch`. Other code is given a
`Batch`, whose `pre_sliced` tells whether the iterator has split it.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from .._trees import branches
from ..errors import ShapeError
from ..ndarray import NDArray
from ..ndarray.interop import as_tensor
from ..ndarray.sharded import is_sharded, pieces_along
from ..symbol.rows import with_rows
from .data_batch import DataBatch, DataDesc
from .tree import ArrayTree, TreeReader, TreeType

_DATA_KEYS = ("data", "image", "images")
_LABEL_KEYS = ("label", "labels")
_PAD = attrgetter("pad")


@dataclass(frozen=True)
class InputSpec:
    """The names of a module's inputs, in the order of a batch's arrays, and their batch axes."""

    data: tuple[str, ...]
    labels: tuple[str, ...]
    axes: Mapping[str, int] = field(default_factory=dict)
    trees: TreeReader | None = field(default=None, compare=False)
    """Set if an input may be more than one array."""

    @staticmethod
    def described_by(
        data: Sequence[DataDesc], labels: Sequence[DataDesc] | None, label_names: Sequence[str] = ()
    ) -> InputSpec:
        """The inputs that these descriptions name; `label_names` stand in for absent `labels`."""
        return InputSpec(
            tuple(desc.name for desc in data),
            tuple(desc.name for desc in labels) if labels else tuple(label_names),
            {desc.name: DataDesc.get_batch_axis(desc.layout) for desc in (*data, *(labels or ()))},
        )

    def axis(self, name: str) -> int:
        """The batch axis of input `name`, or -1 if it has none."""
        return self.axes.get(name, 0)

    def names(self, count: int) -> tuple[str, ...]:
        """Names for `count` arrays: all the data, and then labels."""
        return self.data + self.label_names(count - len(self.data))

    def label_names(self, count: int) -> tuple[str, ...]:
        """Names for `count` label arrays. Those beyond the module's own serve metrics alone."""
        if count == len(self.labels):
            return self.labels
        if 0 < count < len(self.labels):
            raise ShapeError(f"expected the labels {list(self.labels)}, but got {count} array(s)")
        return (*self.labels, *(f"label{i}" for i in range(len(self.labels), count)))[:count]


def as_descs(shapes: Sequence[Any] | Mapping[str, Any] | None) -> list[DataDesc]:
    """Our descriptions from ours, real MXNet's, or (name, shape) pairs."""
    descs = []
    for given in shapes.items() if isinstance(shapes, Mapping) else shapes or ():
        try:
            name, shape, *details = given
            desc = DataDesc(name, [int(size) for size in shape], *details)
        except (TypeError, ValueError):
            raise TypeError(
                f"expected shapes as a list of DataDesc or (name, shape) pairs, but got {shapes!r}"
            ) from None
        desc.dtype = getattr(given, "dtype", desc.dtype)
        desc.layout = getattr(given, "layout", desc.layout)
        descs.append(desc)
    return descs


def provided_by(source: Any) -> tuple[list[DataDesc], list[DataDesc]]:
    """The `provide_data` and `provide_label` of an iterator or a batch, where it has them."""
    data, labels = (as_descs(getattr(source, r, None)) for r in ("provide_data", "provide_label"))
    return data, labels


class Shard(NamedTuple):
    """A whole batch, or one device's element of a list. Its arrays are still the iterator's."""

    data: Sequence[Any]
    labels: Sequence[Any]
    pad: int
    source: Any


class Batch(NamedTuple):
    """What an iterator gave as `source`: one shard, or if `pre_sliced`, one for each device."""

    shards: Sequence[Shard]
    pre_sliced: bool
    inputs: InputSpec
    source: Any

    @property
    def labels(self) -> Any:
        """The labels as `update_metric` takes them."""
        return [shard.labels for shard in self.shards] if self.pre_sliced else self.shards[0].labels

    def rows(self) -> list[int]:
        """The number of rows of each shard, padding included."""
        return [self._rows_of(shard) for shard in self.shards]

    def samples(self) -> int:
        """How many rows are more than padding."""
        return sum(map(self._rows_of, self.shards)) - sum(map(_PAD, self.shards))

    @property
    def is_padded(self) -> bool:
        return any(map(_PAD, self.shards))

    def described(self) -> Batch:
        """The batch under the layouts that it gives itself, for inputs that have none yet."""
        own = InputSpec.described_by(*provided_by(self.shards[0].source))
        return self._replace(inputs=replace(self.inputs, axes={**own.axes, **self.inputs.axes}))

    def describe(self, rows: int) -> tuple[list[DataDesc], list[DataDesc]]:
        """The data and the labels of a batch like this one, with `rows` rows in all."""
        shard = max(self.shards, key=self._rows_of)

        def desc(name: str, array: Any) -> DataDesc:
            if isinstance(array, ArrayTree):
                return DataDesc(name, (rows,), TreeType.like(array))
            axis, tensor = self.inputs.axis(name), as_tensor(array)
            layout = "NCHW" if axis == 0 else "" if axis < 0 else "T" * axis + "N"
            kind = torch.float32 if tensor.is_floating_point() else tensor.dtype
            dtype = torch.empty(0, dtype=kind).numpy().dtype.type
            return DataDesc(name, with_rows(tensor.shape, axis, rows), dtype, layout)

        label_names = self.inputs.label_names(len(shard.labels))
        return (
            list(map(desc, self.inputs.data, shard.data)),
            list(map(desc, label_names, shard.labels)),
        )

    def without_padding(self) -> Batch:
        """The same kind of batch, less its filler rows."""
        if not self.is_padded:
            return self
        return self._with_rows([self._rows_of(shard) - shard.pad for shard in self.shards])

    def filled(self, shard_rows: Sequence[int]) -> Batch:
        """The batch padded with its own rows, where it is too short for shards of these sizes."""
        rows, wanted = self.rows(), shard_rows if self.pre_sliced else [sum(shard_rows)]
        if len(rows) != len(wanted):
            return self
        filled = [have and max(have, want) for have, want in zip(rows, wanted, strict=True)]
        return self if filled == rows else self._with_rows(filled)

    def with_labels(self, change: Callable[[Any], Any]) -> Batch:
        """The same kind of batch, with `change` of each array of labels."""
        sources = [editable_copy(shard.source) for shard in self.shards]
        for source, shard in zip(sources, self.shards, strict=True):
            source.data, source.label = list(shard.data), list(map(change, shard.labels))
        return self._made_of(sources)

    def _with_rows(self, rows: Sequence[int]) -> Batch:
        return self._made_of(list(map(self._resized, self.shards, rows)))

    def _made_of(self, sources: list[Any]) -> Batch:
        if not self.pre_sliced:
            return read_batch(sources[0], self.inputs)
        return read_batch(
            tuple(sources) if isinstance(self.source, tuple) else sources, self.inputs
        )

    def _rows_of(self, shard: Shard) -> int:
        for position, name in enumerate(self.inputs.data):
            if (axis := self.inputs.axis(name)) >= 0:
                array = shard.data[position]
                shape = getattr(array, "shape", None)
                shape = shape if isinstance(shape, tuple) else as_tensor(array).shape
                rows = 0 if 0 in shape else shape[axis] if axis < len(shape) else 1
                if not 0 <= shard.pad <= rows:
                    raise ShapeError(f"a batch of {rows} rows cannot have pad={shard.pad}")
                return rows
        return 1

    def _resized(self, shard: Shard, rows: int) -> Any:
        before = self._rows_of(shard)
        if rows == before and shard.source is not self.source and _is_data_batch(shard.source):
            return shard.source

        def resize(name: str, array: Any) -> Any:
            return _resize(array, name, self.inputs.axis(name), before, rows)

        batch = editable_copy(shard.source)
        batch.data = list(map(resize, self.inputs.data, shard.data))
        label_names = self.inputs.label_names(len(shard.labels))
        batch.label = list(map(resize, label_names, shard.labels)) if shard.labels else shard.labels
        batch.pad = max(0, rows - (before - shard.pad))
        for name in ("index", "paths"):
            if isinstance(own := getattr(batch, name, None), Sized) and rows < before == len(own):
                setattr(batch, name, getattr(batch, name)[:rows])
        for role, names in (("provide_data", self.inputs.data), ("provide_label", label_names)):
            if descs := as_descs(getattr(batch, role, None)):
                by_name = {desc.name: desc for desc in descs}
                if by_name.keys() == set(names):
                    descs = [by_name[name] for name in names]
                setattr(batch, role, [desc_with_rows(desc, rows) for desc in descs])
        return batch


def read_batch(source: Any, inputs: InputSpec, *, labels_optional: bool = True) -> Batch:
    """Match the arrays of `source`, any kind of batch, to `inputs`."""
    if is_per_device(source) and not (inputs.trees and _is_one_tree(source)):
        if not source:
            raise ShapeError("the batch is an empty list; expected one DataBatch for each device")
        shards = [_read_shard(shard, inputs, labels_optional) for shard in source]
        return Batch(shards, True, inputs, source)
    whole = _read_shard(source, inputs, labels_optional)
    is_foreign = whole.data and not isinstance(whole.data[0], NDArray)
    if is_foreign and is_sharded(whole.data[0]) and (pieces := _taken_apart(whole, inputs)):
        return Batch(pieces, True, inputs, source)
    return Batch((whole,), False, inputs, source)


def is_per_device(source: Any) -> bool:
    """Whether `source` is a list of batches, and not one batch."""
    if not isinstance(source, (list, tuple)) or _is_data_batch(source):
        return False
    if not source or _is_data_batch(source[0]):
        return True
    return isinstance(source[0], Mapping) and not is_array(source[-1])


def bucket_keys(source: Any) -> list[Any]:
    """Those that a batch names, with None for a shard that names none."""
    if is_per_device(source):
        return [key for element in source for key in bucket_keys(element)]
    if isinstance(source, Mapping):
        key = source.get("bucket_key")
    else:
        key = getattr(source, "bucket_key", None)
    if is_array(key) and not isinstance(key, np.generic):
        # A pipeline gives the key as one more output, with a value for each row.
        return as_tensor(key).unique().long().tolist()
    return [key]


def is_array(value: Any) -> bool:
    """Whether `value` is one array, of any library."""
    return hasattr(value, "shape") or hasattr(value, "__dlpack__")


def _is_data_batch(value: Any) -> bool:
    # Scripts pass any object with a list as its `data`, often a namedtuple.
    return isinstance(getattr(value, "data", None), (list, tuple))


def _is_one_tree(source: Sequence[Any]) -> bool:
    """Whether this is a pair such as (inputs, targets), whose first happens to be a dict."""
    if not source or not isinstance(source[0], Mapping):
        return False
    return any(not isinstance(each, Mapping) or set(each).isdisjoint(source[0]) for each in source)


def _read_shard(source: Any, inputs: InputSpec, labels_optional: bool) -> Shard:
    if inputs.trees and inputs.trees.whole:
        return _read_whole(source, inputs, inputs.trees)
    if _is_data_batch(source):
        data, labels = source.data, getattr(source, "label", None)
        if len(data) > 1:
            data = _in_order(data, getattr(source, "provide_data", None), inputs.data)
        if type(labels) is not list and is_array(labels):
            labels = [labels]
        elif labels and len(labels) > 1:
            labels = _in_order(labels, getattr(source, "provide_label", None), inputs.labels)
        shard = Shard(data, labels or [], int(getattr(source, "pad", None) or 0), source)
    elif isinstance(source, Mapping):
        shard = _read_mapping(source, inputs, labels_optional)
    elif isinstance(source, (list, tuple)) and (inputs.trees or all(map(is_array, source))):
        shard = Shard(source[: len(inputs.data)], list(source[len(inputs.data) :]), 0, source)
    elif is_array(source):
        shard = Shard([source], [], 0, source)
    elif inputs.trees and (fields := branches(source)):
        shard = _read_mapping(fields, inputs, labels_optional)._replace(source=source)
    else:
        raise TypeError(
            "expected a batch (a DataBatch, a dict of arrays, a list of either with one for each "
            f"device, or a sequence of arrays), but got {_summary(source)}"
        )
    if len(shard.data) != len(inputs.data):
        raise ShapeError(
            f"expected the data {list(inputs.data)}, but the batch has {len(shard.data)} array(s)"
        )
    if inputs.trees is None:
        return shard
    if not shard.labels and inputs.labels and set(inputs.labels) <= set(inputs.data):
        shard = shard._replace(labels=[shard.data[inputs.data.index(n)] for n in inputs.labels])
    if all(map(is_array, shard.data)) and all(map(is_array, shard.labels)):
        return shard
    return _with_trees(shard, inputs, inputs.trees)


def _with_trees(shard: Shard, inputs: InputSpec, trees: TreeReader) -> Shard:
    """`shard`, with an `ArrayTree` for each input that is no array."""
    names = inputs.names(len(shard.data) + len(shard.labels))
    values = dict(zip(names, (*shard.data, *shard.labels), strict=True))
    others = {name: value for name, value in values.items() if not is_array(value)}
    axes = [(v, inputs.axis(name)) for name, v in values.items() if name not in others]
    rows = next((v.shape[axis] for v, axis in axes if 0 <= axis < len(v.shape)), None)
    values |= trees.read(others, rows)
    data, labels = names[: len(shard.data)], names[len(shard.data) :]
    return shard._replace(data=[values[n] for n in data], labels=[values[n] for n in labels])


def _read_whole(source: Any, inputs: InputSpec, trees: TreeReader) -> Shard:
    """All of `source` as the one input. What looks like its labels serves metrics too."""
    whole, pad = source, 0
    if _is_data_batch(source):
        labels, pad = getattr(source, "label", None), int(getattr(source, "pad", None) or 0)
        labels = [labels] if is_array(labels) else list(labels or ())
        if isinstance(source.data[0], ArrayTree):  # It has been read before, and cut short.
            return Shard(source.data, labels, pad, source)
        arrays = [*source.data, *labels]
        names = [desc.name for descs in provided_by(source) for desc in descs] or trees.source_names
        whole = trees.named(names, arrays)
    elif isinstance(source, Mapping):
        keys = [name for name in inputs.labels if name in source]
        labels = [source[key] for key in keys or [k for k in _LABEL_KEYS if k in source][:1]]
    else:
        labels = list(source[1:][-1:]) if isinstance(source, (list, tuple)) else []
    tree = trees.read({inputs.data[0]: whole}, None)[inputs.data[0]]
    (rows,) = tree.shape
    labels = [
        label if is_array(label) else ArrayTree(trees.as_tensors(label), rows, [()])
        for label in labels
        if (tuple(label.shape[:1]) if is_array(label) else _list_shape(label)) == tree.shape
    ]
    return Shard([tree], labels, pad, source)


def _list_shape(value: Any) -> tuple[int, ...]:
    return (len(value),) if isinstance(value, (list, tuple)) else ()


def _taken_apart(whole: Shard, inputs: InputSpec) -> list[Shard]:
    """A shard for each device, if JAX has sharded the first input along its batch axis."""
    names = inputs.names(len(whole.data) + len(whole.labels))
    if not (first := pieces_along(whole.data[0], inputs.axis(names[0]))):
        return []
    count, rows = len(first), first[0].shape[inputs.axis(names[0])]

    def cut(name: str, array: Any) -> Sequence[Any]:
        if len(pieces := pieces_along(array, axis := inputs.axis(name)) or ()) == count:
            return pieces
        return as_tensor(array).tensor_split(count, axis) if axis >= 0 else [array] * count

    shards, data = [], len(whole.data)
    for device, arrays in enumerate(
        zip(*map(cut, names, (*whole.data, *whole.labels)), strict=True)
    ):
        pad = min(rows, max(0, whole.pad - (count - 1 - device) * rows))
        shards.append(Shard(arrays[:data], list(arrays[data:]), pad, whole.source))
    return shards


def _in_order(arrays: Sequence[Any], descs: Any, names: tuple[str, ...]) -> Sequence[Any]:
    """`arrays` in the order of `names`, if the batch names them so; else as they stand."""
    if descs:
        by_name = dict(zip((desc[0] for desc in descs), arrays, strict=False))
        if len(by_name) == len(arrays) and by_name.keys() >= set(names):
            return [by_name.pop(name) for name in names] + list(by_name.values())
    return arrays


def _read_mapping(source: Mapping[str, Any], inputs: InputSpec, labels_optional: bool) -> Shard:
    lone = len(inputs.data) == 1 and len(inputs.labels) <= 1

    def keys_for(names: Sequence[str], aliases: Sequence[str]) -> list[str]:
        if lone:
            return [key for key in (*names, *aliases) if key in source][:1]
        return [name for name in names if name in source]

    data, labels = keys_for(inputs.data, _DATA_KEYS), keys_for(inputs.labels, _LABEL_KEYS)
    lacks_labels = len(labels) < len(inputs.labels) and (labels or not labels_optional)
    if len(data) < len(inputs.data) or lacks_labels:
        raise ShapeError(
            f"the batch has the keys {list(source)}, but the module's inputs are "
            f"{[*inputs.data, *inputs.labels]}. Rename the keys, or set data_names and label_names."
        )
    return Shard([source[key] for key in data], [source[key] for key in labels], 0, source)


def editable_copy(source: Any) -> Any:
    """A batch to fill, with the class of `source` and whatever attributes the iterator added."""
    if _is_data_batch(source) and not isinstance(source, tuple):
        return copy.copy(source)
    batch = DataBatch(None)
    if _is_data_batch(source):
        vars(batch).update(source._asdict())
    return batch


def _resize(array: Any, name: str, axis: int, before: int, rows: int) -> Any:
    if axis < 0 or rows == before:
        return array
    if isinstance(array, ArrayTree):
        return array.take(range(rows) if rows < before else [row % before for row in range(rows)])
    tensor = as_tensor(array)
    if tensor.shape[axis : axis + 1] != (before,):
        raise ShapeError(
            f"input '{name}' has shape {tuple(tensor.shape)}, but the batch has {before} rows, "
            f"which should lie along its axis {axis}"
        )
    if 0 < rows < before and hasattr(array, "__getitem__"):
        return array[(*(slice(None),) * axis, slice(rows))]
    return NDArray(tensor.index_select(axis, torch.arange(rows, device=tensor.device) % before))


def desc_with_rows(desc: DataDesc, rows: int) -> DataDesc:
    shape = with_rows(desc.shape, DataDesc.get_batch_axis(desc.layout), rows)
    return DataDesc(desc.name, shape, desc.dtype, desc.layout)


def _summary(value: Any) -> str:
    if isinstance(value, (list, tuple)):
        return f"a {type(value).__name__} of {[type(item).__name__ for item in value[:4]]}"
    return f"a {type(value).__name__}"
