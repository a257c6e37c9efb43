"""Joining the batches of several iterators side by side, under new names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...batch.data_batch import DataBatch, DataDesc
from ...batch.normalise import Batch, InputSpec, Shard, as_descs, read_batch
from ...errors import ShapeError

Renames = Mapping[str, str]


class Member(NamedTuple):
    """One of the iterators, and the new names of its inputs."""

    iterator: Any
    data_names: Renames
    label_names: Renames

    def provided(self, role: str, holder: Any) -> list[DataDesc]:
        """`holder.provide_data` or `.provide_label`, renamed; empty where it has none."""
        names = self.data_names if role == "data" else self.label_names
        return [
            DataDesc(names.get(desc.name, desc.name), desc.shape, desc.dtype, desc.layout)
            for desc in as_descs(getattr(holder, f"provide_{role}", None))
        ]

    def read(self, given: Any) -> Batch:
        """A batch of this iterator. Of arrays that nothing names, the first is taken as data."""
        data, labels = (
            as_descs(getattr(self.iterator, role, None))
            for role in ("provide_data", "provide_label")
        )
        if data:
            return read_batch(given, InputSpec.described_by(data, labels))
        first = _first_shard(given)
        count = len(first.data) if isinstance(getattr(first, "data", None), (list, tuple)) else 1
        return read_batch(given, InputSpec(tuple(f"data{i}" for i in range(count)), ()))


def merge(members: Sequence[Member], batches: Sequence[Any]) -> Any:
    """One batch with all the data and then all the labels, or for lists, one for each device."""
    if all(isinstance(_first_shard(batch), Mapping) for batch in batches):
        is_list = [not isinstance(batch, Mapping) for batch in batches]
        shards: list[Sequence[Any]] = [
            batch if many else [batch] for batch, many in zip(batches, is_list, strict=True)
        ]
        join: Any = _join_dicts
    else:
        read = [member.read(batch) for member, batch in zip(members, batches, strict=True)]
        is_list, shards = [batch.pre_sliced for batch in read], [batch.shards for batch in read]
        join = _join_parts
    if len(set(zip(is_list, map(len, shards), strict=True))) > 1:
        kinds = [
            f"a list of {len(each)}" if many else "a single batch"
            for each, many in zip(shards, is_list, strict=True)
        ]
        raise ShapeError(
            f"PrefetchingIter cannot join {' and '.join(kinds)}. Give all its iterators the same "
            "devices."
        )
    joined = [join(members, pieces) for pieces in zip(*shards, strict=True)]
    return joined if is_list[0] else joined[0]


def _first_shard(batch: Any) -> Any:
    is_sequence = isinstance(batch, (list, tuple)) and not hasattr(batch, "data")
    return batch[0] if is_sequence and batch else batch


def _join_dicts(members: Sequence[Member], dicts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    joined = {}
    for member, arrays in zip(members, dicts, strict=True):
        for key, array in arrays.items():
            name = member.data_names.get(key, member.label_names.get(key, key))
            if name in joined:
                raise ShapeError(
                    f"two of PrefetchingIter's iterators have the key {name!r}. Tell them apart "
                    "with rename_data or rename_label."
                )
            joined[name] = array
    return joined


def _join_parts(members: Sequence[Member], parts: Sequence[Shard]) -> DataBatch:
    if len({part.pad for part in parts}) > 1:
        raise ShapeError(
            f"PrefetchingIter's iterators give batches with pads of {[p.pad for p in parts]}, so "
            "their rows do not match. They must have the same number of samples."
        )
    joined = DataBatch([])
    for part in reversed(parts):  # The index, the bucket key and whatever else an iterator adds.
        vars(joined).update(getattr(part.source, "__dict__", {}))
    joined.data = [array for part in parts for array in part.data]
    joined.label = [array for part in parts for array in part.labels]
    joined.pad = parts[0].pad
    joined.provide_data = _described(members, parts, "data")
    joined.provide_label = _described(members, parts, "label")
    return joined


def _described(
    members: Sequence[Member], parts: Sequence[Shard], role: str
) -> list[DataDesc] | None:
    """The names of the joined arrays, each with the shape that it has in this batch."""
    descs = []
    for member, part in zip(members, parts, strict=True):
        arrays = part.data if role == "data" else part.labels
        named = member.provided(role, member.iterator) or member.provided(role, part.source)
        if len(named) != len(arrays):
            return None
        for desc, array in zip(named, arrays, strict=True):
            descs.append(DataDesc(desc.name, array.shape, desc.dtype, desc.layout))
    return descs
