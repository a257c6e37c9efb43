"""Batches in one piece: for a module that lacks a device for each shard, and for `predict`."""

from collections.abc import Sequence
from typing import Any

import torch

from .._cuda import to_device
from .._optional import is_mxnet
from ..errors import ShapeError
from ..ndarray import NDArray
from ..ndarray.interop import as_tensor, to_mxnet
from ..symbol.rows import with_rows
from .normalise import Batch, Shard, editable_copy


class ConcatenatedBatch:
    """Where the rows of `batch` lie once its shards are concatenated, and which are padding."""

    def __init__(self, batch: Batch) -> None:
        self.inputs, self.rows = batch.inputs, batch.rows()
        self._is_real = [
            row < rows - shard.pad
            for rows, shard in zip(self.rows, batch.shards, strict=True)
            for row in range(rows)
        ]
        if not self._is_real:
            raise ShapeError("the batch has no rows on any device")
        filler = self._is_real.count(False)
        self.has_inner_padding = not all(self._is_real[: len(self._is_real) - filler])
        """Whether padding lies between samples, where one `pad` cannot describe it."""
        self.pad = 0 if self.has_inner_padding else filler

    def data(self, batch: Batch) -> list[Any]:
        """New arrays with the data of all shards."""
        return self._join([shard.data for shard in batch.shards], self.inputs.data)

    def labels(self, labels: Any, pre_sliced: bool) -> list[Any]:
        """New arrays with the labels, which come as `update_metric` takes them."""
        if not pre_sliced:
            return [_as_array([array], 0) for array in labels or ()]
        if len(labels) != len(self.rows):
            raise ShapeError(f"got {len(labels)} lists of labels for {len(self.rows)} batches")
        count = max(len(arrays or ()) for arrays in labels)
        return self._join([arrays or () for arrays in labels], self.inputs.label_names(count))

    def real_rows(self, array: Any, axis: int) -> Any:
        """`array` without padding, if it has the batch's rows along `axis`."""
        if all(self._is_real) or not self.matches(array, axis):
            return array
        tensor = as_tensor(array)
        kept = torch.tensor(self._is_real).nonzero()[:, 0]
        real = tensor.index_select(axis, to_device(kept, tensor.device))
        return to_mxnet(real) if is_mxnet(array, "ndarray.NDArray") else NDArray(real)

    def matches(self, array: Any, axis: int) -> bool:
        return tuple(array.shape[axis : axis + 1]) == (len(self._is_real),)

    def _join(self, shards: Sequence[Sequence[Any]], names: Sequence[str]) -> list[Any]:
        active = {place: shard for place, shard in enumerate(shards) if self.rows[place]}
        if any(len(shard) != len(names) for shard in active.values()):
            raise ShapeError(f"each batch in the list needs the arrays {list(names)}")
        joined = []
        for name, arrays in zip(names, zip(*active.values(), strict=True), strict=True):
            axis, shapes = self.inputs.axis(name), [as_tensor(array).shape for array in arrays]
            for place, shape in zip(active, shapes, strict=True):
                wanted = [self.rows[place] if i == axis else n for i, n in enumerate(shapes[0])]
                if list(shape) != wanted:
                    raise ShapeError(
                        f"input '{name}' has shape {tuple(shape)} in batch {place} of the list, "
                        f"where {tuple(wanted)} is expected"
                    )
            joined.append(_as_array(arrays if axis >= 0 else arrays[:1], max(axis, 0)))
        return joined


def concatenate_outputs(arrays: Sequence[Any], axis: int) -> Any:
    """One output's arrays from all batches, as one array of their kind.

    Where their lengths differ, or they are lists already, it is a list with an entry a sample.
    """
    if isinstance(arrays[0], list):
        return [sample for samples in arrays for sample in samples]
    tensors = [as_tensor(array) for array in arrays]
    if len({with_rows(tuple(tensor.shape), axis, 0) for tensor in tensors}) > 1:
        samples = (sample for tensor in tensors for sample in tensor.unbind(axis))
        return [array_like(arrays[0], torch.atleast_1d(s).contiguous()) for s in samples]
    return array_like(
        arrays[0], torch.cat([tensor.to(tensors[0].device) for tensor in tensors], axis)
    )


def array_like(array: Any, tensor: torch.Tensor) -> Any:
    """`tensor` as an array of `array`'s library: ours, or real MXNet."""
    return NDArray(tensor, array.context) if isinstance(array, NDArray) else to_mxnet(tensor)


def refilled(shard: Shard, data: Sequence[Any], labels: Sequence[Any], pad: int) -> Any:
    """A batch of these arrays, with whatever attributes the iterator added to `shard`'s."""
    batch = editable_copy(shard.source)
    batch.data, batch.label, batch.pad = list(data), list(labels) or None, pad
    batch.provide_data = batch.provide_label = None
    return batch


def _as_array(arrays: Sequence[Any], axis: int) -> Any:
    """One new float32 array, which is real MXNet's if they are."""
    tensors = [as_tensor(array) for array in arrays]
    joined = torch.cat([tensor.to(tensors[0].device, torch.float32) for tensor in tensors], axis)
    return to_mxnet(joined) if is_mxnet(arrays[0], "ndarray.NDArray") else NDArray(joined)
