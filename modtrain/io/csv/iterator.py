"""The iterator over a file of data and a file of labels."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from ..._files import StrPath
from ..._validation import whole_number
from ...batch.data_batch import DataDesc
from ...errors import FormatError, ModtrainWarning, UnsupportedError
from ..arguments import parsing_strings
from ..iterator import HostBatch, SingleInputIter, output_type
from .dialect import DialectOptions
from .table import Table

_TYPES = ("float32", "float16", "float64", "int32", "int64", "int8", "uint8")
_TUNING_HINTS = ("ctx", "prefetch_buffer", "preprocess_threads", "verbose")
# MXNet takes these without a word, and then neither shuffles nor splits.
_WITHOUT_EFFECT = {"shuffle": False, "num_parts": 1, "part_index": 0}


class CSVIter(SingleInputIter):
    """Batches from a CSV file with a sample on each line, and another with the labels.

    The constructor reads and checks both files. The last batch is padded with the first rows,
    whatever `round_batch` says, and the padding is counted in `pad`.

    Args:
        data_csv: A file, plain or gzipped, or a folder of them.
        data_shape: The shape of one sample.
        batch_size: The samples in a batch.
        label_csv: The same for labels. Without it, every label is 0.
        label_shape: The shape of one label. With `(1,)`, a batch's labels are a vector.
        dtype: The type of data and labels; float32 by default.
        delimiter: The character between values, with " " for any white space.
        decimal: The decimal mark, "." or ",".
        skip_rows: The lines above the first sample, in each file.

    The last three are worked out from each file unless they are given.
    """

    @parsing_strings
    def __init__(
        self,
        *,
        data_csv: StrPath,
        data_shape: Any,
        batch_size: int,
        label_csv: StrPath | None = "NULL",
        label_shape: Any = (1,),
        round_batch: bool = True,
        dtype: Any = None,
        data_name: str = "data",
        label_name: str = "softmax_label",
        delimiter: str | None = None,
        decimal: str | None = None,
        skip_rows: int | None = None,
        **hints: Any,
    ) -> None:
        _check_hints(hints)
        batch_size = whole_number("batch_size", batch_size, 1)
        options = _dialect_options(delimiter, decimal, skip_rows)
        self._dtype = np.dtype(output_type(dtype, _TYPES))
        data_shape = _as_shape("data_shape", data_shape)
        label_shape = _as_shape("label_shape", label_shape)
        self._data = Table(data_csv, "data", data_shape, self._dtype, options)
        self._labels = None
        if label_csv is not None and label_csv != "NULL":
            self._labels = Table(label_csv, "label", label_shape, self._dtype, options)
            _check_pairing(self._data, self._labels)
        else:
            _warn_of_empty_rows(self._data)
        if self._labels is None or label_shape == (1,):
            label_shape = ()
        super().__init__(
            DataDesc(data_name, (batch_size, *data_shape), self._dtype.type),
            DataDesc(label_name, (batch_size, *label_shape), self._dtype.type),
            self._data.rows,
        )

    def _read(self, start: int) -> HostBatch:
        size, rows = self.batch_size, self._rows
        labels = self._labels.read(start, size) if self._labels else np.zeros(size, self._dtype)
        return HostBatch(
            self._data.read(start, size),
            labels.reshape(self.provide_label[0].shape),
            (np.arange(start, start + size) % rows).astype(np.uint64),
            pad=max(0, start + size - rows),
        )


def _check_pairing(data: Table, labels: Table) -> None:
    if data.rows != labels.rows:
        raise FormatError(
            f"'{data.name}' has {data.rows} rows of numbers, but '{labels.name}' has "
            f"{labels.rows}. Each sample needs one line in each. A blank line is no row, and a "
            "header of numbers is one, unless you pass skip_rows."
        )
    # As many blank lines in each, but in different places, may well be missing values.
    ours, theirs = ([gap for gap in t.gaps if gap[0] < t.rows] for t in (data, labels))
    if len(ours) == len(theirs):
        for (row, line), (other_row, other_line) in zip(ours, theirs, strict=True):
            if row != other_row:
                raise FormatError(
                    f"line {line} of '{data.name}' and line {other_line} of '{labels.name}' are "
                    "blank, so the samples between them may not match their labels. Fill in the "
                    "blank lines, or remove them."
                )


def _warn_of_empty_rows(data: Table) -> None:
    """pandas saves a row of missing values so, and without labels no count would show the loss."""
    if data.first_empty_row is not None and data.first_empty_row[0] < data.rows:
        warnings.warn(
            f"line {data.first_empty_row[1]} of '{data.name}' has only empty fields and is passed "
            "over, so the rows below it move up. Fill it in with nan if it is a sample, or "
            "remove it.",
            ModtrainWarning,
            stacklevel=3,
        )


def _as_shape(name: str, value: Any) -> tuple[int, ...]:
    sizes = value if isinstance(value, (list, tuple, np.ndarray)) else (value,)
    return tuple(whole_number(f"each size in {name}", size, 1) for size in sizes)


def _dialect_options(
    delimiter: str | None, decimal: str | None, skip_rows: int | None
) -> DialectOptions:
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '0123456789+-.e"\r\n'):
        raise ValueError(f"delimiter must be one character, such as ';', but is {delimiter!r}")
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', but is {decimal!r}")
    skip_rows = None if skip_rows is None else whole_number("skip_rows", skip_rows, 0)
    return DialectOptions(delimiter, decimal, skip_rows)


def _check_hints(hints: dict[str, Any]) -> None:
    for name, value in hints.items():
        if name in _WITHOUT_EFFECT and value != _WITHOUT_EFFECT[name]:
            raise UnsupportedError(
                f"{name}={value!r} is not supported: CSVIter reads its files whole and in order. "
                "Load them into arrays, and use NDArrayIter or DatasetIter."
            )
        if name not in (*_WITHOUT_EFFECT, *_TUNING_HINTS):
            raise TypeError(f"CSVIter has no argument {name!r}")
