"""A CSV file's numbers, checked and parsed once."""

from __future__ import annotations

import math
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

import numpy as np

from ..._files import Line, StrPath, line_location, read_line_chunks
from ...errors import FormatError
from .dialect import (
    Dialect,
    DialectOptions,
    has_fields,
    is_blank,
    is_comment,
    is_heading,
    parse_number,
    sniff,
    split_fields,
)

_BYTES_IN_MEMORY = 64 << 20
_EXACT_IN_FLOAT64 = 2**53
_STRAY_FILES = ("thumbs.db", "desktop.ini", "_success")


class Table:
    """The rows of a file or a folder, each of `shape`. A large table lies in a temporary file.

    `role` is "data" or "label", to name the argument in errors.
    """

    def __init__(
        self,
        path: StrPath,
        role: str,
        shape: tuple[int, ...],
        dtype: np.dtype,
        given: DialectOptions,
    ) -> None:
        self.name = os.fspath(path)
        self.rows = 0
        self.gaps: list[tuple[int, int]] = []
        """For each blank line below the first row, the rows above it and its line number."""
        self.first_empty_row: tuple[int, int] | None = None
        """The first of those that has delimiters or quotes, and so has fields."""
        self._role, self._shape, self._dtype = role, shape, dtype
        self._width = math.prod(shape)
        self._store = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._store.close)
        for file in _files_of(path):
            dialect = sniff(file, self._width, given)
            for chunk in read_line_chunks(file):
                if lines := list(self._samples(chunk, dialect.first_line)):
                    self._store.write(self._parse(file, lines, dialect).tobytes())

    def read(self, start: int, count: int) -> np.ndarray:
        """`count` rows from row `start` on, going round to the first after the last."""
        rows = np.empty((count, *self._shape), self._dtype)
        filled = 0
        while filled < count:
            piece = rows[filled : filled + self.rows - start]
            self._store.seek(start * rows[:1].nbytes)
            piece.reshape(-1)[:] = np.frombuffer(self._store.read(piece.nbytes), self._dtype)
            filled, start = filled + len(piece), 0
        return rows

    def _samples(self, chunk: list[Line], first_line: int) -> Iterator[Line]:
        for number, line in chunk:
            if number < first_line:
                continue
            if line[0].isdigit() or not (is_blank(line) or is_comment(line)):
                self.rows += 1
                yield number, line
            elif is_blank(line):
                self.gaps.append((self.rows, number))
                if self.first_empty_row is None and has_fields(line):
                    self.first_empty_row = self.gaps[-1]

    def _parse(self, file: Path, lines: list[Line], dialect: Dialect) -> np.ndarray:
        values = self._parse_plain([line for _, line in lines], dialect)
        if values is None:
            rows = [self._parse_row(line_location(file, n), line, dialect) for n, line in lines]
            values = np.array(rows, self._dtype)
        return values

    def _parse_plain(self, lines: list[str], dialect: Dialect) -> np.ndarray | None:
        """The fast path, through NumPy. None if any line needs `_parse_row`."""
        if dialect.decimal == ",":
            if dialect.delimiter == "," or any("." in line for line in lines):
                return None
            lines = [line.replace(",", ".") for line in lines]
        delimiter = None if dialect.delimiter == " " else dialect.delimiter
        with suppress(ValueError, FloatingPointError), np.errstate(over="raise", invalid="raise"):
            exact = np.loadtxt(lines, delimiter=delimiter, comments=None, ndmin=2)
            values = exact.astype(self._dtype)
            if self._dtype.kind == "f":
                fits = not np.isinf(exact).any()
            else:
                fits = (values == exact).all() and np.abs(exact).max() < _EXACT_IN_FLOAT64
            if fits and values.shape == (len(lines), self._width):
                return values
        return None

    def _parse_row(self, location: str, line: str, dialect: Dialect) -> list[float]:
        texts = split_fields(line, dialect.delimiter)
        while len(texts) > self._width and not texts[-1]:  # Spreadsheets save empty columns.
            texts.pop()
        if len(texts) != self._width:
            raise FormatError(
                f"{location} has {len(texts)} value(s), but {self._role}_shape={self._shape} calls "
                f"for {self._width}: {line.strip()[:60]!r}. {self._advice(line, texts, dialect)}"
            )
        values = []
        for column, text in enumerate(texts, 1):
            try:
                values.append(self._fitted(parse_number(text, dialect.decimal)))
            except ValueError as error:
                hint = " A header may only stand at the top." if is_heading(line) else ""
                raise FormatError(f"{location}, column {column} {error}.{hint}") from None
        return values

    def _fitted(self, value: Decimal) -> float:
        if self._dtype.kind == "f":
            with np.errstate(over="ignore"):
                if value.is_finite() and np.isinf(self._dtype.type(float(value))):
                    raise ValueError(f"is {value}, which is too large for dtype={self._dtype}")
            return float(value)
        limits = np.iinfo(self._dtype)
        if not value.is_finite() or not limits.min <= value <= limits.max or value != int(value):
            raise ValueError(f"is {value}, which dtype={self._dtype} cannot hold")
        return int(value)

    def _advice(self, line: str, texts: list[str], dialect: Dialect) -> str:
        if is_heading(line):
            return "Titles and notes may only stand above the first row."
        if len(texts) < self._width:
            return "Fill in what is missing, correct the shape, or pass skip_rows for a title."
        commas = (
            " Commas inside numbers also split them: remove thousands separators, or pass "
            "decimal=',' for decimal commas."
        )
        return "Remove any index or label column, or correct the shape." + (
            commas if dialect.delimiter == "," else ""
        )


def _files_of(path: StrPath) -> list[Path]:
    """The file at `path` or, as in MXNet, the files in that folder. They go by name."""
    if not Path(path).is_dir():
        return [Path(path)]
    files = [
        file
        for file in sorted(Path(path).iterdir())
        if file.is_file() and not file.name.lower().startswith((".", "~$", *_STRAY_FILES))
    ]
    if not files:
        raise FormatError(f"the folder '{path}' has no files to read")
    return files
