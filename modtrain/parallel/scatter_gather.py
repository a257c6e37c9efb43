"""Scattering a batch over the devices, with its shapes checked, and gathering the results."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, repeat
from typing import Any

import torch

from .._cuda import to_device
from ..batch.normalise import Batch, InputSpec, is_array
from ..batch.rows import count_rows, shard_shapes, split_rows
from ..batch.tree import ArrayTree
from ..context import Context
from ..engine.base import DeviceExecutor
from ..errors import ShapeError
from ..ndarray.interop import as_tensor
from ..symbol.outline import Shape
from ..symbol.rows import RowAxis, with_rows

Tensors = dict[str, torch.Tensor]

_IGNORED_BY_PYTORCH = -100.0

Signature = tuple[bool, list[tuple[int, list[Shape]]]]
"""Whether a batch is pre-sliced, and each shard's padding and shapes."""


def unpack(batch: Batch) -> tuple[list[list[torch.Tensor]], Signature]:
    """The data and then the labels of each shard, wherever they lie, and the batch's signature."""
    arrays, signatures = [], []
    for data, labels, pad, _ in batch.shards:
        tensors = list(map(_as_input, (*data, *labels)))
        shapes: list[Shape] = [tensor.shape for tensor in tensors]
        arrays.append(tensors)
        signatures.append((pad, shapes))
    return arrays, (batch.pre_sliced, signatures)


class BatchSplit:
    """Where the rows of any batch of one `signature` go. Making it checks the shapes.

    Each device gets `rows`, of which the last `pads` are padding. `executors` has one for each
    device that gets any, from `executor_for(device, shapes)`.
    """

    def __init__(
        self,
        signature: Signature,
        inputs: InputSpec,
        contexts: Sequence[Context],
        workload: tuple[float, ...],
        executor_for: Callable[[int, Mapping[str, Shape]], DeviceExecutor],
    ) -> None:
        self.signature, self.inputs, self._contexts = signature, inputs, contexts
        pre_sliced, shards = signature
        if pre_sliced:
            _check_count("batches", len(shards), contexts)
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

        self.executors = {
            device: executor_for(device, self.shapes[device])
            for device, rows in enumerate(self.rows)
            if rows
        }
        device, first = next(iter(self.executors.items()))
        self.first = first
        self.engine, self.plan, self.first_shapes = first.engine, first.plan, self.shapes[device]
        self.has_gpus = any(each.replica.device.type == "cuda" for each in self.executors.values())
        classes = self.plan.checked_labels
        self.ignored = {c.name: [c.ignored] for c in classes if c.ignored is not None}
        """The label values that the model ignores, by name."""
        if self.engine.trees and self.engine.trees.whole:
            self.ignored = {name: [_IGNORED_BY_PYTORCH] for name in inputs.labels}

    def scatter(self, arrays: Sequence[Sequence[torch.Tensor]]) -> list[Tensors]:
        """Each device's inputs by name. Nothing is copied, and a list is never gathered."""
        shards = list(map(dict, map(zip, self._names, arrays)))
        return self._slices(shards[0]) if self._cuts else shards

    def scatter_labels(self, labels: Any, pre_sliced: bool) -> list[Tensors]:
        """The same for the labels that were given to `update_metric`."""
        if not pre_sliced:
            whole = _named_labels(labels, sum(self.rows), self.inputs, None)
            return self._slices(whole) if len(self.rows) > 1 else [whole]
        _check_count("lists of labels", len(labels), self._contexts)
        return [
            _named_labels(arrays, rows, self.inputs, context) if rows else {}
            for arrays, rows, context in zip(labels, self.rows, self._contexts, strict=True)
        ]

    def scatter_out_grad(self, tensor: torch.Tensor, output: int, name: str) -> list[torch.Tensor]:
        """Each active device's share of a gradient for the gathered output at position `output`."""
        axis = self.first.output_axes[output]
        shapes = [executor.output_shapes[output] for executor in self.executors.values()]
        if tensor.shape == self.gathered_shape(shapes, axis):
            if axis is None:
                return list(tensor.split_with_sizes([shape[0] for shape in shapes]))
            starts = {device: sum(self.rows[:device]) for device in self.executors}
            return [
                axis.take(tensor, sum(self.rows), slice(start, start + self.rows[device]))
                for device, start in starts.items()
            ]
        if axis is None and all(tensor.shape == shape for shape in shapes):
            return [tensor] * len(shapes)
        raise ShapeError(
            f"the gradient for output '{name}' has shape {tuple(tensor.shape)}, "
            f"but the output has {self.gathered_shape(shapes, axis)}"
        )

    def gather(self, tensors: Sequence[torch.Tensor], axis: RowAxis | None) -> torch.Tensor:
        """A new tensor from one of each active device. Without a row axis, they are stacked up."""
        return gather(tensors, [self.rows[device] for device in self.executors], axis)

    def gathered_shape(self, shapes: Sequence[Shape], axis: RowAxis | None) -> Shape:
        position = axis.axis if axis else 0
        return with_rows(shapes[0], position, sum(shape[position] for shape in shapes))

    def per_device(
        self, tensors: Sequence[torch.Tensor], axis: RowAxis | None
    ) -> list[torch.Tensor]:
        """A copy of each active device's tensor, and one without rows for each idle device."""
        by_device = dict(zip(self.executors, tensors, strict=True))
        empty = tensors[0].narrow(axis.axis if axis else 0, 0, 0)
        return [by_device.get(device, empty).clone() for device in range(len(self.rows))]

    def without_padding(self, tensor: torch.Tensor, axis: RowAxis | None) -> torch.Tensor:
        """A gathered `tensor` without its padding, which may lie at the end of every shard."""
        if axis is None or not any(self.pads):
            return tensor
        return axis.take(tensor, sum(self.rows), to_device(self._real, tensor.device))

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
        active = [shard for shard in shards if shard[1]]
        for shapes, rows, context in active[1:]:
            first, _, first_context = active[0]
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

    @cached_property
    def _real(self) -> torch.Tensor:
        shards = zip(self.rows, self.pads, strict=True)
        return torch.cat([torch.arange(rows) < rows - pad for rows, pad in shards]).nonzero()[:, 0]


def gather(tensors: Sequence[Any], rows: Sequence[int], axis: RowAxis | None) -> Any:
    """A new tensor, on the first one's device, from tensors with these numbers of `rows`."""
    if isinstance(tensors[0], ArrayTree):
        return ArrayTree.join(tensors, lambda pieces: gather(pieces, rows, None))
    return (axis or RowAxis(0)).join([to_device(each, tensors[0].device) for each in tensors], rows)


def _as_input(value: Any) -> Any:
    return value if isinstance(value, ArrayTree) else as_tensor(value)


def _check_count(things: str, count: int, contexts: Sequence[Context]) -> None:
    """Refuse a per-device list of the wrong length."""
    if count != len(contexts):
        raise ShapeError(
            f"got {count} {things} for {len(contexts)} device(s), {list(contexts)}. "
            "A list needs exactly one element for each device."
        )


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
    if inputs.trees and isinstance(arrays, (list, tuple)) and not all(map(is_array, arrays)):
        given = dict(zip(inputs.label_names(len(arrays)), arrays, strict=True))
        trees = inputs.trees.read({n: v for n, v in given.items() if not is_array(v)}, rows)
        arrays = list((given | trees).values())
    if not isinstance(arrays, (list, tuple)) or (arrays and isinstance(arrays[0], (list, tuple))):
        raise TypeError(
            "update_metric takes a list of label arrays, or with pre_sliced=True, "
            "one such list for each device"
        )
    labels = {}
    for position, name in enumerate(inputs.label_names(len(arrays))):
        labels[name] = label = _as_input(arrays[position])
        shape, axis = label.shape, inputs.axis(name)
        if axis >= len(shape) or (axis >= 0 and shape[axis] != rows):
            place = "" if context is None else f" on {context}"
            raise ShapeError(
                f"label '{name}'{place} has shape {tuple(shape)}, but the last forward pass "
                f"ran {rows} rows{place}"
            )
    return labels
