"""Collating what a source returns into one array for each input."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...batch.normalise import InputSpec, read_batch
from ...errors import ShapeError
from ...ndarray.interop import as_tensor


class ArraySpec(NamedTuple):
    """The shape and type of an array."""

    shape: tuple[int, ...]
    dtype: np.dtype


Allocate = Callable[[Sequence[ArraySpec]], list[np.ndarray]]
"""Gives arrays to fill. Those of an earlier call may share their memory."""


def allocate_private(specs: Sequence[ArraySpec]) -> list[np.ndarray]:
    return [np.empty(*spec) for spec in specs]


class Collator:
    """A batch that is being filled. Values are copied at once, as a source may reuse its buffers.

    `where` names the sample or the batch in errors.
    """

    def __init__(self, inputs: InputSpec, capacity: int, allocate: Allocate) -> None:
        self._inputs = inputs
        self._names = inputs.data + inputs.labels
        self._capacity = capacity
        self._allocate = allocate
        self._arrays: list[np.ndarray] = []
        self._first_where = ""
        self.rows = 0

    def filled(self) -> list[np.ndarray]:
        """The rows so far, of the data and then of the labels."""
        return [array[: self.rows] for array in self._arrays]

    def add_sample(self, sample: Any, where: str) -> None:
        self._add_row(self._fields(sample, where), where)

    def add_batch(self, batch: Any, where: str) -> None:
        """Take a whole batch. Each input is one array or, as DALI allows, a list of samples."""
        fields = [
            field if isinstance(field, (list, tuple)) else _as_numpy(field, name, where)
            for name, field in zip(self._names, self._fields(batch, where), strict=False)
        ]
        rows = self._count_rows(fields, where)
        arrays = [field for field in fields if isinstance(field, np.ndarray)]
        if len(arrays) < len(fields):
            for row in range(rows):
                self._add_row([field[row] for field in fields], f"row {row} of {where}")
            return
        self._start([ArraySpec(array.shape[1:], array.dtype) for array in arrays])
        for column, array in zip(self._arrays, arrays, strict=True):
            column[:rows] = array
        self.rows = rows

    def _fields(self, given: Any, where: str) -> Sequence[Any]:
        if isinstance(given, Mapping):
            try:
                [shard] = read_batch(given, self._inputs).shards
            except ShapeError:
                raise ShapeError(
                    f"{where} has the keys {list(given)}, but the iterator's inputs are "
                    f"{list(self._names)}. Rename the keys, or set data_names and label_names."
                ) from None
            return [*shard.data, *shard.labels]
        if given is None:
            raise TypeError(
                f"{where} is None. Return its arrays, or raise StopIteration to end the epoch."
            )
        fields = given if isinstance(given, (list, tuple)) else [given]
        if len(fields) not in (len(self._names), len(self._inputs.data)):
            raise ShapeError(
                f"{where} has {len(fields)} value(s), but the iterator's inputs are "
                f"{list(self._names)}. Return one for each, or set data_names and label_names."
            )
        return fields

    def _count_rows(self, fields: Sequence[Any], where: str) -> int:
        counts = {}
        for name, field in zip(self._names, fields, strict=False):
            if isinstance(field, np.ndarray) and field.ndim == 0:
                raise ShapeError(
                    f"'{name}' of {where} is a single number, but with batch=True it should have "
                    "a row for each sample"
                )
            counts[name] = len(field)
        rows = len(fields[0])
        if set(counts.values()) != {rows}:
            raise ShapeError(f"the inputs of {where} differ in their number of rows: {counts}")
        if rows == 0:
            raise ShapeError(f"{where} has no rows. Raise StopIteration to end the epoch.")
        if rows > self._capacity:
            raise ShapeError(f"{where} has {rows} rows, but batch_size is {self._capacity}")
        return rows

    def _add_row(self, fields: Sequence[Any], where: str) -> None:
        values = [
            _as_numpy(field, name, where) for name, field in zip(self._names, fields, strict=False)
        ]
        if self.rows == 0:
            self._first_where = where
            self._start([ArraySpec(value.shape, value.dtype) for value in values])
        elif len(values) != len(self._arrays):
            raise ShapeError(
                f"{where} has {list(self._names[: len(values)])}, but {self._first_where} has "
                f"{list(self._names[: len(self._arrays)])}"
            )
        for position, value in enumerate(values):
            column = self._arrays[position]
            if value.shape != column.shape[1:]:
                raise ShapeError(
                    f"'{self._names[position]}' of {where} has shape {value.shape}, but "
                    f"{self._first_where} has {column.shape[1:]}. The samples of a batch must "
                    "have one shape: resize, crop or pad them."
                )
            if value.dtype != column.dtype and not np.can_cast(value.dtype, column.dtype):
                self._widen(position, value.dtype)
        for column, value in zip(self._arrays, values, strict=True):
            column[self.rows] = value  # Only now, as widening keeps whole rows alone.
        self.rows += 1

    def _start(self, rows: Sequence[ArraySpec]) -> None:
        self._arrays = self._allocate(
            [ArraySpec((self._capacity, *row.shape), row.dtype.newbyteorder("=")) for row in rows]
        )

    def _widen(self, position: int, dtype: np.dtype) -> None:
        """A label of 0.5 after one of 0 must not be cut to an integer."""
        kept = [array.copy() for array in self.filled()]
        kept[position] = kept[position].astype(np.promote_types(kept[position].dtype, dtype))
        self._start([ArraySpec(array.shape[1:], array.dtype) for array in kept])
        for column, array in zip(self._arrays, kept, strict=True):
            column[: self.rows] = array


def _as_numpy(value: Any, name: str, where: str) -> np.ndarray:
    try:
        if isinstance(value, (np.ndarray, np.generic, int, float, list, tuple)):
            array = np.asarray(value)
        else:
            tensor = as_tensor(value).cpu()
            array = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    except (TypeError, ValueError) as error:
        raise TypeError(f"'{name}' of {where} is not an array of numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"'{name}' of {where} is not an array of numbers: it holds {array.dtype} values"
        )
    return array
