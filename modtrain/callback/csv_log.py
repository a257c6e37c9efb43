"""A run's metrics as a CSV file that any kill leaves readable."""

import csv
import io
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

from .._files import StrPath, atomic_write, read_text
from ..errors import FormatError
from .base import Record, Run
from .file_logger import FileLogger, unused_path

_TIMING = ("elapsed_seconds", "samples_per_second")
_FIRST_COLUMNS = ("epoch", "step", *_TIMING, "learning_rate")


class CSVLogger(FileLogger):
    """Writes a row for each record, and for every `every` steps. A step has at most one row.

    A resumed run replaces the rows that came after its checkpoint. Any other run first moves a
    file that is in its way: `log.csv` becomes `log.earlier-1.csv`.
    """

    def __init__(self, path: StrPath, *, every: int | None = None) -> None:
        super().__init__(every)
        self.path = Path(path)
        self._file: BinaryIO
        self._columns: list[str] = []
        self._first = ""
        self._last: Record = {}
        self._last_offset = 0

    def _open(self, run: Run, position: Any) -> None:
        if self.path.exists() and not self.path.is_file():
            raise OSError(f"CSVLogger cannot write '{self.path}': it exists, and is not a file")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        columns, rows = self._read() if position is not None else ([], [])
        if not columns or position != (_stamp(rows[0]) if rows else ""):
            self._set_aside()
            columns, rows = [], []
        kept = [row for row in rows if int(row["step"]) <= run.step]
        self._rewrite([*columns, *_FIRST_COLUMNS, *map(_as_text, run.metric_keys)], kept)

    def _position(self) -> str:
        return self._first

    def _write(self, row: Record) -> None:
        row = {_as_text(name): value for name, value in row.items()}
        is_same_step = str(self._last.get("step")) == str(row["step"])
        if is_same_step:
            row = self._last | row | {name: self._last.get(name) for name in _TIMING}
        if not row.keys() <= set(self._columns):
            rows = self._read()[1]
            self._close()
            self._rewrite([*self._columns, *row], [*(rows[:-1] if is_same_step else rows), row])
            return
        if is_same_step:
            self._file.seek(self._last_offset)
        self._first = self._first or _stamp(row)
        self._last, self._last_offset = row, self._file.tell()
        self._file.write(self._line(row))
        self._file.flush()
        if is_same_step:
            self._file.truncate()

    def _close(self) -> None:
        self._file.close()

    def _read(self) -> tuple[list[str], list[Record]]:
        """The columns, and the rows but a torn last one. A file of another kind has neither."""
        try:
            lines = io.StringIO(read_text(self.path), newline="")
            reader = csv.DictReader(line for line in lines if line.endswith(("\n", "\r")))
            columns, rows = list(reader.fieldnames or ()), list(reader)
        except (FileNotFoundError, FormatError, csv.Error):
            return [], []
        if not set(_FIRST_COLUMNS) <= set(columns):
            return [], []
        return columns, [row for row in rows if (row["step"] or "").isdecimal()]

    def _rewrite(self, columns: Iterable[str], rows: list[Record]) -> None:
        """Replace the file, and open it to go on."""
        self._columns = list(dict.fromkeys(columns))
        lines = [self._line({name: name for name in self._columns}), *map(self._line, rows)]
        with atomic_write(self.path) as file:
            file.writelines(lines)
        self._file = open(self.path, "r+b")  # noqa: SIM115
        self._last_offset = self._file.seek(0, io.SEEK_END) - len(lines[-1])
        self._first, self._last = (_stamp(rows[0]), rows[-1]) if rows else ("", {})

    def _line(self, row: Record) -> bytes:
        text = io.StringIO()
        # With a line end of its own, the writer would not quote a name that has the other.
        csv.writer(text).writerow(row.get(name) for name in self._columns)
        return text.getvalue().removesuffix("\r\n").encode() + b"\n"

    def _set_aside(self) -> None:
        if self.path.exists() and self.path.stat().st_size:
            aside = unused_path(self.path.parent, f"{self.path.stem}.earlier-", self.path.suffix)
            self.path.rename(aside)
            logging.info('Moved the log of an earlier run to "%s"', aside)


def _as_text(name: str) -> str:
    """With escapes for what a text file cannot hold, such as a file name's stray bytes."""
    return name.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def _stamp(row: Record) -> str:
    """What tells one run's first row from another's."""
    return " ".join(str(row.get(name) or "") for name in ("step", *_TIMING))
