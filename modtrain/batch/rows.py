"""Counting the rows of a batch, and sharing them out."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from ..errors import ShapeError
from ..symbol.outline import Shape
from ..symbol.rows import with_rows
from .data_batch import DataDesc
from .normalise import Batch, InputSpec, provided_by, read_batch


@lru_cache(maxsize=256)
def split_rows(rows: int, workload: tuple[float, ...]) -> tuple[int, ...]:
    """`rows` shared in proportion to `workload`, by largest remainder: 10 in 4 is 3, 3, 2, 2."""
    exact = [rows * load / sum(workload) for load in workload]
    counts = [int(share) for share in exact]
    neediest = sorted(range(len(counts)), key=lambda device: counts[device] - exact[device])
    for device in neediest[: rows - sum(counts)]:
        counts[device] += 1
    return tuple(counts)


def shard_shapes(shapes: Mapping[str, Shape], inputs: InputSpec, rows: int) -> dict[str, Shape]:
    """The shapes of these inputs on a device that has `rows` of their rows."""
    return {name: with_rows(shape, inputs.axis(name), rows) for name, shape in shapes.items()}


def count_rows(shapes: Mapping[str, Sequence[int]], inputs: InputSpec, place: str = "") -> int:
    """The number of rows that all these inputs have."""
    first, rows = None, 1
    for name, shape in shapes.items():
        if (axis := inputs.axis(name)) < 0:
            continue
        if 0 not in shape and axis >= len(shape):
            raise ShapeError(
                f"input '{name}'{place} has shape {tuple(shape)}, "
                f"but its layout puts the rows on axis {axis}"
            )
        found = 0 if 0 in shape else shape[axis]
        if first is None:
            first, rows = name, found
        elif found != rows:
            raise ShapeError(
                f"input '{name}'{place} has shape {tuple(shape)}, with {found} rows along axis "
                f"{axis}, but '{first}' has {rows} rows, in shape {tuple(shapes[first])}"
            )
    return rows


def describe_source(
    source: Any, first: Any, known: InputSpec
) -> tuple[list[DataDesc], list[DataDesc]]:
    """The data and labels of a full batch from `source`, whose first batch is `first`.

    Batch axes come from the module if it is bound, else from the source, else from the batch.
    """
    data, labels = provided_by(source)
    provided = InputSpec.described_by(data, labels, known.labels)
    names = known.data if known.trees and known.trees.whole else provided.data or known.data
    inputs = InputSpec(names, provided.labels, {**provided.axes, **known.axes}, known.trees)
    batch = read_batch(first, inputs).described()
    found_data, found_labels = batch.describe(full_batch_size(batch, data, inputs))
    return found_data, found_labels or labels


def full_batch_size(first: Batch, provided: Sequence[DataDesc], inputs: InputSpec) -> int:
    """That of the `provided` data, unless there is none, or it reports one shard of a list."""
    rows = sum(first.rows())
    if not provided:
        return rows
    reported = count_rows({desc.name: desc.shape for desc in provided}, inputs)
    return max(rows, reported) if first.pre_sliced else reported
