"""Giving each device its rows of a batch, with the shapes checked."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, repeat
from typing import Any

import torch

from ..context import Context
from ..errors import ShapeError
from ..ndarray.interop import as_tensor
from ..symbol.outline import Shape
from ..symbol.rows import with_rows
from .normalise import Batch, InputSpec

Tensors = dict[str, torch.Tensor]
# Whether a batch is pre-sliced, and each shard's padding and shapes.
Form = tuple[bool, list[tuple[int, list[Shape]]]]


def unpack(batch: Batch) -> tuple[list[list[torch.Tensor]], Form]:
    """The data and then the labels of each shard, wherever they lie, and the form that they have."""
    arrays, forms = [], []
    for data, labels, pad, _ in batch.shards:
        tensors = []
        shapes: list[Shape] = []
        for array in (*data, *labels):
            tensors.append(tensor := as_tensor(array))
            shapes.append(tensor.shape)
        arrays.append(tensors)
        forms.append((pad, shapes))
    return arrays, (batch.pre_sliced, forms)


class Sharding:
    """What each device gets of any batch of one `form`. Making it checks the shapes.

    The last `pads` of a device's `rows` are filler.
    """

    def __init__(
        self,
        form: Form,
        inputs: InputSpec,
        contexts: Sequence[Context],
        workload: tuple[float, ...],
    ) -> None:
        self.form, self.inputs, self._contexts = form, inputs, contexts
        pre_sliced, shards = form
        if pre_sliced:
            check_count("batches", len(shards), contexts)
        places = [f" on {context}" for context in contexts] if pre_sliced else [""]
        checked = [_checked(*shard, inputs, at) for shard, at in zip(shards, places, strict=True)]
        self.shapes = [shapes for shapes, _ in checked]
        self.rows = [rows for _, rows in checked]
        self.pads = [pad for pad, _ in shards]
        self._names = [inputs.names(len(shapes)) for _, shapes in shards]
        self._cuts = len(shards) < len(contexts)
        if self._cuts:
            self._cut(workload)
        else:
            self._check_agreement()
        if not any(self.rows):
            raise ShapeError("the batch has no rows on any device")

    def deal(self, arrays: Sequence[Sequence[torch.Tensor]]) -> list[Tensors]:
        """Each device's inputs by name. Nothing is copied, and a list is never gathered."""
        shards = list(map(dict, map(zip, self._names, arrays)))
        return self._slices(shards[0]) if self._cuts else shards

    def deal_labels(self, labels: Any, pre_sliced: bool) -> list[Tensors]:
        """The same for the labels that were given to `update_metric`."""
        if not pre_sliced:
            whole = _named_labels(labels, sum(self.rows), self.inputs, None)
            return self._slices(whole) if len(self.rows) > 1 else [whole]
        check_count("lists of labels", len(labels), self._contexts)
        return [
            _named_labels(arrays, rows, self.inputs, context) if rows else {}
            for arrays, rows, context in zip(labels, self.rows, self._contexts, strict=True)
        ]

    def _cut(self, workload: tuple[float, ...]) -> None:
        (whole,), (total,), (pad,) = self.shapes, self.rows, self.pads
        self.rows = list(split_rows(total, workload))
        self.shapes = [shard_shapes(whole, self.inputs, rows) for rows in self.rows]
        ends = zip(self.rows, accumulate(self.rows), strict=True)
        self.pads = [min(rows, max(0, end - (total - pad))) for rows, end in ends]

    def _slices(self, tensors: Tensors) -> list[Tensors]:
        slices: list[Tensors] = [{} for _ in self.rows]
        for name, tensor in tensors.items():
            axis = self.inputs.axis(name)
            pieces = tensor.split_with_sizes(self.rows, axis) if axis >= 0 else repeat(tensor)
            for device, piece in zip(slices, pieces, strict=False):
                device[name] = piece
        return slices

    def _check_agreement(self) -> None:
        shards = zip(self.shapes, self.rows, self._contexts, strict=True)
        busy = [shard for shard in shards if shard[1]]
        for shapes, rows, context in busy[1:]:
            first, _, first_context = busy[0]
            if shapes.keys() != first.keys():
                raise ShapeError(
                    f"the batch on {context} has the inputs {list(shapes)}, "
                    f"but {first_context} has {list(first)}"
                )
            for name, wanted in shard_shapes(first, self.inputs, rows).items():
                if shapes[name] != wanted:
                    raise ShapeError(
                        f"input '{name}' on {context} has shape {shapes[name]}, but "
                        f"{first_context} has {first[name]}.\nBatches in a list may differ only "
                        f"along the batch axis ({self.inputs.axis(name)})."
                    )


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


def check_count(things: str, count: int, contexts: Sequence[Context]) -> None:
    """Refuse a per-device list of the wrong length."""
    if count != len(contexts):
        raise ShapeError(
            f"got {count} {things} for {len(contexts)} device(s), {list(contexts)}. "
            "A list needs exactly one element for each device."
        )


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


def _checked(
    pad: int, shapes: Sequence[Shape], inputs: InputSpec, place: str
) -> tuple[dict[str, Shape], int]:
    """One shard's shapes by name, and its rows."""
    named = dict(zip(inputs.names(len(shapes)), map(tuple, shapes), strict=True))
    rows = count_rows(named, inputs, place)
    if not 0 <= pad <= rows:
        raise ShapeError(f"the batch{place} has {rows} rows, and so cannot have pad={pad}")
    return named, rows


def _named_labels(arrays: Any, rows: int, inputs: InputSpec, context: Context | None) -> Tensors:
    arrays = () if arrays is None else arrays
    if not isinstance(arrays, (list, tuple)) or (arrays and isinstance(arrays[0], (list, tuple))):
        raise TypeError(
            "update_metric takes a list of label arrays, or with pre_sliced=True, "
            "one such list for each device"
        )
    labels = {}
    for position, name in enumerate(inputs.label_names(len(arrays))):
        labels[name] = label = as_tensor(arrays[position])
        shape, axis = label.shape, inputs.axis(name)
        if axis >= len(shape) or (axis >= 0 and shape[axis] != rows):
            place = "" if context is None else f" on {context}"
            raise ShapeError(
                f"label '{name}'{place} has shape {tuple(shape)}, but the last forward pass "
                f"ran {rows} rows{place}"
            )
    return labels
