"""The rows of an .idx or a .lst, as editors and spreadsheets save them."""

import csv
import re
from collections.abc import Callable, Iterator
from typing import TypeVar

from .._files import StrPath, line_location, read_lines
from ..errors import FormatError

_Row = TypeVar("_Row")

_MAX_LINE_LENGTH = 2**20
_SEPARATORS = "\t;,"
_COLUMN_NAME = re.compile(r"[^\W\d][\w ()-]*|#[\w ()-]*|")
_KEY_COLUMN = re.compile(r"#? ?((\w+[ _])?(index|idx|id|key|no|number|row))?", re.IGNORECASE)


def read_rows(
    path: StrPath, parse: Callable[[list[str]], _Row], columns: str
) -> Iterator[tuple[int, _Row]]:
    """The number of each line that holds data, and what `parse` makes of its fields.

    The first line decides the separator, and may name the columns. A `ValueError` from `parse`
    becomes a `FormatError` with the file and the line. `columns` describes them, for errors.
    """
    separator, is_first = None, True
    for number, line in read_lines(path, _MAX_LINE_LENGTH + 1):
        try:
            _check_text(line)
            if not line.strip().strip(_SEPARATORS):
                continue
            separator = separator or next((mark for mark in _SEPARATORS if mark in line), "\t")
            fields = _fields(line, separator)
            if not any(fields):
                continue
            if not (is_first and _is_header(fields, columns)):
                yield number, parse(fields)
            is_first = False
        except (ValueError, csv.Error) as error:
            raise FormatError(f"{line_location(path, number)}: {error}") from None


def shown(fields: list[str]) -> str:
    """The start of a row, for an error."""
    return repr("\t".join(fields)[:60])


def _check_text(line: str) -> None:
    if "\N{REPLACEMENT CHARACTER}" in line or "\0" in line:
        raise ValueError("this is not UTF-8 text. If it is the right file, save it as UTF-8.")
    if len(line) > _MAX_LINE_LENGTH:
        raise ValueError(f"a line may have at most {_MAX_LINE_LENGTH:,} characters")


def _fields(line: str, separator: str) -> list[str]:
    # Files that were joined end to end have a byte-order mark at each seam.
    line = line.lstrip("\ufeff")
    if '"' in line:
        fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    else:
        fields = line.split(separator)
    fields = [field.strip() for field in fields]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def _is_header(fields: list[str], columns: str) -> bool:
    if len(fields) < 2 or not all(map(_COLUMN_NAME.fullmatch, fields)):
        return False
    if not _KEY_COLUMN.fullmatch(fields[0]):
        raise ValueError(f"expected {columns}, in that order, but the header is {shown(fields)}")
    return True
