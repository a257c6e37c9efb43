"""Batches from arrays in memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .. import _cuda, random
from .._optional import is_mxnet
from .._validation import whole_number
from ..batch.data_batch import DataDesc
from ..context import as_context
from ..errors import CallOrderError, ShapeError
from ..ndarray import NDArray
from ..ndarray.creation import as_numbers
from ..ndarray.interop import as_tensor
from ..symbol.rows import with_rows
from .iterator import DataIter, StateDict

_LAST_BATCH_HANDLES = ("pad", "discard", "roll_over")


class NDArrayIter(DataIter):
    """Batches of rows from one array, a list of arrays, or a dict of name to array.

    Inputs stand in the order of their names; a list's are `_0_data`, `_1_data` and so on. An
    `NDArray` keeps its type and device, and any other array is copied as float32. Rows lie along
    the `N` of `layout`, or along the first axis of an array that is too flat to have that one.

    `last_batch_handle` says what becomes of rows that do not fill a batch. "pad" fills it up and
    counts the filler in `pad`, "discard" leaves them out, and "roll_over" opens the next epoch
    with them.

    Example:
        >>> batches = mx.io.NDArrayIter(np.zeros((10, 3)), np.arange(10), batch_size=4)
        >>> [batch.pad for batch in batches]
        [0, 0, 2]
    """

    _ordered_until = 0
    """Rows before this are in their stored order. An iterator that is unpickled may not say."""

    _pins_for: torch.device | None = None

    def __init__(
        self,
        data: Any,
        label: Any = None,
        batch_size: int = 1,
        shuffle: bool = False,
        last_batch_handle: str = "pad",
        data_name: str = "data",
        label_name: str = "softmax_label",
        layout: str = "NCHW",
    ) -> None:
        super().__init__(whole_number("batch_size", batch_size, 1))
        if last_batch_handle not in _LAST_BATCH_HANDLES:
            raise ValueError(
                f"last_batch_handle must be one of {_LAST_BATCH_HANDLES}, "
                f"but is {last_batch_handle!r}"
            )
        if DataDesc.get_batch_axis(layout) < 0:
            raise ValueError(f"layout must mark the batch axis with 'N', but is {layout!r}")
        self.shuffle = shuffle
        self.last_batch_handle = last_batch_handle
        self.layout = layout
        self.data = _named_arrays(data, data_name)
        self.label = _named_arrays(label, label_name)
        if not self.data:
            raise ValueError(f"NDArrayIter needs at least one data array, but data is {data!r}")
        self.num_data = _common_length(self.data + self.label, layout)
        if self.num_data < batch_size and last_batch_handle != "pad":
            raise ShapeError(
                f"{self.num_data} rows do not fill one batch of {batch_size}, so "
                f"last_batch_handle={last_batch_handle!r} would give none. "
                "Use 'pad', or a smaller batch."
            )
        self._data_rows = [_Rows(array, layout) for _, array in self.data]
        self._label_rows = [_Rows(array, layout) for _, array in self.label]
        self.idx = np.arange(self.num_data)
        self._order = np.arange(self.num_data)
        self._begin_epoch(carried=self._order[:0])

    @property
    def provide_data(self) -> list[DataDesc]:
        """The name, shape and type of each data array in a batch."""
        return self._describe(self.data)

    @property
    def provide_label(self) -> list[DataDesc]:
        """The name, shape and type of each label array in a batch."""
        return self._describe(self.label)

    def reset(self) -> None:
        """Begin the next epoch, with the rows that "roll_over" held back."""
        if self.cursor < 0:
            carried = self._carried
        elif self.last_batch_handle == "roll_over" and self.cursor + self.batch_size >= self._end:
            carried = self._rows[self._end :]
        else:
            carried = self._rows[:0]
        self._begin_epoch(carried)

    def hard_reset(self) -> None:
        """Begin the next epoch, and forget the rows that "roll_over" held back."""
        self._begin_epoch(carried=self._rows[:0])

    def iter_next(self) -> bool:
        self.cursor += self.batch_size
        return self.cursor < self._end

    def getdata(self) -> list[NDArray]:
        return self._current(self._data_rows)

    def getlabel(self) -> list[NDArray]:
        return self._current(self._label_rows)

    def getpad(self) -> int:
        return self._filler if self.cursor + self.batch_size == self._end else 0

    def _batch_count(self) -> int:
        return self._end // self.batch_size

    def _pin_batches(self, gpu: torch.device | None) -> bool:
        self._pins_for = gpu
        return True

    def _get_state(self) -> StateDict:
        return {
            "setup": {
                "number of samples": self.num_data,
                "batch size": self.batch_size,
                "shuffle": bool(self.shuffle),
                "last_batch_handle": self.last_batch_handle,
            },
            "shuffled": [self.idx, self._order] if self.shuffle else None,
            "carried": self._carried,
            "cursor": int(self.cursor),
        }

    def _set_state(self, state: StateDict) -> bool:
        if state["setup"] != self._get_state()["setup"]:
            self.hard_reset()
            return False
        if self.shuffle:
            self.idx, self._order = state["shuffled"]
        self._lay_out(state["carried"])
        self.cursor = state["cursor"]
        return True

    def _begin_epoch(self, carried: np.ndarray) -> None:
        if self.shuffle:
            # MXNet shuffles the last permutation and applies it to the last order. Doing the same
            # gives its batches under the same NumPy seed.
            self.idx = self.idx.copy()  # A state may refer to the old one.
            random.shuffle(self.idx)
            self._order = self._order[self.idx]
        self._lay_out(carried)

    def _lay_out(self, carried: np.ndarray) -> None:
        rows = np.concatenate([carried, self._order])
        self._filler = -len(rows) % self.batch_size if self.last_batch_handle == "pad" else 0
        self._rows = np.resize(rows, len(rows) + self._filler)
        self._end = len(self._rows) - len(self._rows) % self.batch_size
        self._ordered_until = len(rows) if np.array_equal(rows, np.arange(len(rows))) else 0
        self._carried = carried
        self.cursor = -self.batch_size

    def _current(self, arrays: list[_Rows]) -> list[NDArray]:
        start, count = self.cursor, self.batch_size
        if not 0 <= start < self._end:
            raise CallOrderError("there is no current batch: iter_next() must return True first")
        if start + count <= self._ordered_until and self._pins_for is None:
            return [array.stretch(start, count) for array in arrays]
        return [array.take(self._rows[start : start + count], self._pins_for) for array in arrays]

    def _describe(self, arrays: list[tuple[str, NDArray]]) -> list[DataDesc]:
        descriptions = []
        for name, array in arrays:
            axis = _batch_axis(array, self.layout)
            shape = (*array.shape[:axis], self.batch_size, *array.shape[axis + 1 :])
            layout = self.layout if axis == DataDesc.get_batch_axis(self.layout) else "N"
            descriptions.append(DataDesc(name, shape, array.dtype, layout))
        return descriptions


def _named_arrays(arrays: Any, default_name: str) -> list[tuple[str, NDArray]]:
    if arrays is None:
        return []
    if not isinstance(arrays, (Mapping, list, tuple)):
        arrays = [arrays]
    if not isinstance(arrays, Mapping):
        arrays = {
            default_name if len(arrays) == 1 else f"_{position}_{default_name}": array
            for position, array in enumerate(arrays)
        }
    return [(name, _as_ndarray(name, arrays[name])) for name in sorted(arrays)]


def _as_ndarray(name: str, array: Any) -> NDArray:
    if isinstance(array, NDArray):
        return array
    try:
        tensor = as_tensor(as_numbers(array))
    except (TypeError, ValueError) as error:
        raise TypeError(f"input '{name}' is not an array of numbers: {error}") from error
    if tensor.ndim == 0:
        raise ShapeError(
            f"input '{name}' is a single number, but should have a row for each sample. "
            "A list stands for several inputs; for one, pass np.array(values)."
        )
    if is_mxnet(array, "ndarray.NDArray"):
        return NDArray(tensor, as_context(array.context))
    return NDArray(tensor.to(torch.float32, copy=True, memory_format=torch.contiguous_format))


def _batch_axis(array: NDArray, layout: str) -> int:
    axis = DataDesc.get_batch_axis(layout)
    return axis if axis < len(array.shape) else 0


def _common_length(arrays: list[tuple[str, NDArray]], layout: str) -> int:
    (first_name, first), *others = (
        (name, array.shape[_batch_axis(array, layout)]) for name, array in arrays
    )
    for name, rows in others:
        if rows != first:
            raise ShapeError(
                f"input '{name}' has {rows} rows, but '{first_name}' has {first}. "
                "Every data and label array needs one row for each sample."
            )
    if first == 0:
        raise ShapeError(f"input '{first_name}' has no rows, so there would be no batches")
    return first


class _Rows:
    """An array to copy rows from. Whoever gets the copy may write into it."""

    _is_contiguous = False

    def __init__(self, array: NDArray, layout: str) -> None:
        self._tensor = tensor = as_tensor(array)
        self._context = array.context
        self._axis = _batch_axis(array, layout)
        self._is_contiguous = tensor.is_contiguous()
        # To gather one batch NumPy costs less per call than torch, and wakes no threads.
        suits_numpy = tensor.is_cpu and self._is_contiguous and tensor.dtype != torch.bfloat16
        self._values = tensor.numpy() if suits_numpy else None

    def stretch(self, start: int, count: int) -> NDArray:
        if not self._is_contiguous:  # `narrow_copy` would first copy the whole array.
            return self.take(np.arange(start, start + count))
        return NDArray(self._tensor.narrow_copy(self._axis, start, count), self._context)

    def take(self, rows: np.ndarray, pins_for: torch.device | None = None) -> NDArray:
        if self._values is not None and pins_for is not None:
            shape = with_rows(self._values.shape, self._axis, len(rows))
            pinned = _cuda.pinned_empty(shape, self._tensor.dtype, pins_for)
            # In its default mode NumPy would gather into a buffer first.
            self._values.take(rows, self._axis, pinned.numpy(), mode="clip")
            return NDArray(pinned, self._context)
        if self._values is not None:
            return NDArray(torch.from_numpy(self._values.take(rows, self._axis)), self._context)
        index = _cuda.to_device(torch.from_numpy(rows), self._tensor.device)
        return NDArray(self._tensor.index_select(self._axis, index), self._context)
