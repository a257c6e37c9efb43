"""How a batch lies across the devices, and how results come back together."""

from collections.abc import Sequence
from functools import cached_property

import torch

from .._cuda import to_device
from ..batch.split import Sharding
from ..engine.base import Executor
from ..errors import ShapeError
from ..symbol.outline import Shape
from ..symbol.rows import RowAxis, with_rows


class Spread:
    """The `sharding` of batches of one form, and the executors of the devices that get any rows.

    `missing_labels` are the model's labels that such a batch lacks.
    """

    def __init__(
        self, sharding: Sharding, busy: dict[int, Executor], label_names: Sequence[str]
    ) -> None:
        self.sharding, self.busy = sharding, busy
        self.rows, self.pads = sharding.rows, sharding.pads
        device, executor = next(iter(busy.items()))
        self.engine, self.plan = executor.engine, executor.plan
        self.has_gpus = any(each.replica.device.type == "cuda" for each in busy.values())
        self.shapes = sharding.shapes[device]
        self.missing_labels = [name for name in label_names if name not in self.shapes]
        classes = self.plan.class_labels
        self.ignored = {c.name: [c.ignored] for c in classes if c.ignored is not None}
        """The label values that the model ignores, by name."""

    def merge(self, tensors: Sequence[torch.Tensor], axis: RowAxis | None) -> torch.Tensor:
        """A new tensor from one of each busy device. Without a row axis, they are stacked up."""
        return join(tensors, [self.rows[device] for device in self.busy], axis)

    def merged_shape(self, shapes: Sequence[Shape], axis: RowAxis | None) -> Shape:
        position = axis.axis if axis else 0
        return with_rows(shapes[0], position, sum(shape[position] for shape in shapes))

    def per_device(
        self, tensors: Sequence[torch.Tensor], axis: RowAxis | None
    ) -> list[torch.Tensor]:
        """A copy of each busy device's tensor, and one without rows for each idle device."""
        by_device = dict(zip(self.busy, tensors, strict=True))
        empty = tensors[0].narrow(axis.axis if axis else 0, 0, 0)
        return [by_device.get(device, empty).clone() for device in range(len(self.rows))]

    def split(self, tensor: torch.Tensor, output: int, name: str) -> list[torch.Tensor]:
        """Each busy device's share of a gradient for the merged output at position `output`."""
        axis = self.plan.rows.outputs[output]
        shapes = [executor.plan.outputs[output] for executor in self.busy.values()]
        if tensor.shape == self.merged_shape(shapes, axis):
            if axis is None:
                return list(tensor.split_with_sizes([shape[0] for shape in shapes]))
            starts = {device: sum(self.rows[:device]) for device in self.busy}
            return [
                axis.take(tensor, sum(self.rows), slice(start, start + self.rows[device]))
                for device, start in starts.items()
            ]
        if axis is None and all(tensor.shape == shape for shape in shapes):
            return [tensor] * len(shapes)
        raise ShapeError(
            f"the gradient for output '{name}' has shape {tuple(tensor.shape)}, "
            f"but the output has {self.merged_shape(shapes, axis)}"
        )

    def real_rows(self, tensor: torch.Tensor, axis: RowAxis | None) -> torch.Tensor:
        """A merged `tensor` without its padding, which may lie at the end of every shard."""
        if axis is None or not any(self.pads):
            return tensor
        return axis.take(tensor, sum(self.rows), to_device(self._real, tensor.device))

    @cached_property
    def _real(self) -> torch.Tensor:
        shards = zip(self.rows, self.pads, strict=True)
        return torch.cat([torch.arange(rows) < rows - pad for rows, pad in shards]).nonzero()[:, 0]


def join(
    tensors: Sequence[torch.Tensor], rows: Sequence[int], axis: RowAxis | None
) -> torch.Tensor:
    """A new tensor, on the first one's device, from tensors with these numbers of `rows`."""
    return (axis or RowAxis(0)).join([to_device(each, tensors[0].device) for each in tensors], rows)
