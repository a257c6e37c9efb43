"""How a CSV file was saved (first row, delimiter, decimal mark), and what its fields hold."""

from __future__ import annotations

import csv
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from ..._files import Line, read_lines
from ...errors import FormatError, ModtrainWarning

DELIMITERS = (";", "\t", "|", ",", " ")
"""In the order in which they are tried. A space stands for any run of white space."""

_PADDING = " \t\r\n\xa0\u202f\u200b\ufeff\x1a"
_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.I | re.A)
_DIGITS_AND_MARKS = re.compile(r"[+\u2212-]?[.,]?\d[\d.,]*(e[+-]?\d+)?", re.I)
_GROUPED = re.compile(r"[+\u2212-]?[1-9]\d{0,2}([.,' \u2019\xa0\u202f\ufffd]\d{2,3})+([.,]\d+)?")
_EITHER_WAY = re.compile(r"[+\u2212-]?[1-9]\d{0,2}[.,]\d{3}")
_NAME = re.compile(r"[\W_]*[^\W\d_]")
_NOT_NAMES = {"na", "n/a", "#n/a", "<na>", "null", "none", "true", "false"}
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]")


class DialectOptions(NamedTuple):
    """What the user has said of a file. None leaves it to be worked out."""

    delimiter: str | None
    decimal: str | None
    skip_rows: int | None


class Dialect(NamedTuple):
    """How to read one file. The lines before number `first_line` are no samples."""

    first_line: int
    delimiter: str
    decimal: str


def sniff(path: Path, width: int, given: DialectOptions) -> Dialect:
    """The dialect of a file whose rows should have `width` values."""
    rows = _rows(path, given.skip_rows)
    if not (head := list(islice(rows, 2))):
        raise FormatError(
            f"'{path}' has no line of numbers: it is empty, or every line is text. Classes and "
            "categories must be given as numbers."
        )
    first_line, text = head[0]
    delimiter = given.delimiter or _delimiter(text, width, given.decimal)
    if given.skip_rows is None:
        _warn_of_column_numbers(path, head, delimiter)
        if width == 1:
            _warn_of_numbers_in_titles(path, first_line)
    decimal = given.decimal or _decimal(path, chain(head, rows), delimiter)
    return Dialect(first_line, delimiter, decimal)


def _rows(path: Path, skip_rows: int | None) -> Iterator[Line]:
    is_above_rows = skip_rows is None
    for number, line in islice(read_lines(path), skip_rows, None):
        if is_blank(line) or is_comment(line):
            continue
        is_above_rows = is_above_rows and is_heading(line)
        if not is_above_rows:
            yield number, line


def _delimiter(line: str, width: int, decimal: str | None) -> str:
    """The one that cuts `line` into `width` numbers, else the likeliest, for the error's sake."""
    unquoted = "".join(line.strip().split('"')[::2])
    found = [each for each in DELIMITERS if each in unquoted and each != decimal]
    for delimiter in found:
        values = list(filter(None, split_fields(line, delimiter)))
        if len(values) == width and all(map(looks_numeric, values)):
            return delimiter
    return found[0] if found else ";" if decimal == "," else ","


def _decimal(path: Path, rows: Iterator[Line], delimiter: str) -> str:
    """The mark in the first value that leaves no doubt."""
    if delimiter == ",":
        return "."
    doubtful = None
    for number, line in rows:
        if "," not in line and "." not in line:
            continue
        for field in filter(looks_numeric, split_fields(line, delimiter)):
            marks = [character for character in field if character in ".,"]
            if could_be_thousands(field):
                doubtful = doubtful or (number, field, marks[0])
            elif len(marks) == 1:
                return marks[0]
    if doubtful is None:
        return "."
    number, field, mark = doubtful
    if delimiter == " " and mark == ".":  # No spreadsheet saves so, and programs do not group.
        return "."
    raise FormatError(
        f"'{path}', line {number}: the {mark!r} in {field!r} may be a decimal mark or a thousands "
        f"separator, and no other value tells. Pass decimal={mark!r} if it is the former, or save "
        "the file without separators."
    )


def _warn_of_numbers_in_titles(path: Path, first_line: int) -> None:
    """In a single column, nothing tells the title "Results 2024" from the value "about 3"."""
    for number, line in islice(read_lines(path), first_line - 1):
        if not is_comment(line) and any(map(looks_numeric, split_fields(line, " "))):
            warnings.warn(
                f"'{path}', line {number} is taken as a title, though it holds a number: "
                f"{line.strip()[:60]!r}. Pass skip_rows={first_line - 1} if that is right, or "
                "correct the line.",
                ModtrainWarning,
                stacklevel=5,
            )
            return


def _warn_of_column_numbers(path: Path, head: list[Line], delimiter: str) -> None:
    """pandas names an array's columns 0, 1, 2, which is also a good row of a good file."""
    first, second = (split_fields(line, delimiter) for _, line in (head[0], head[-1]))
    counting = [str(number) for number in range(2 * len(first))]
    if first != counting[: len(first)] or second in (first, counting[len(first) :]):
        return
    if len(first) > 2 or (len(first) == 2 and not "".join(second).isdigit()):
        warnings.warn(
            f"'{path}', line {head[0][0]} counts up from 0, as the header that pandas writes does, "
            f"but is read as a sample. Pass skip_rows={head[0][0]} if it is a header, or "
            f"skip_rows={head[0][0] - 1} if it is not.",
            ModtrainWarning,
            stacklevel=5,
        )


def split_fields(line: str, delimiter: str) -> list[str]:
    """The fields of `line`, without their quotes and padding."""
    if delimiter == " ":
        return [field.strip(_PADDING + '"') for field in re.split(r"[ \t]+", line.strip(_PADDING))]
    fields = line.split(delimiter)
    if '"' in line:
        with suppress(csv.Error):
            [fields] = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    return [field.strip(_PADDING) for field in fields]


def is_blank(line: str) -> bool:
    """Whether `line` is empty, or is a spreadsheet's empty row."""
    return not line.strip(_PADDING + '";|,')


def has_fields(line: str) -> bool:
    """Whether a blank `line` has delimiters or quotes."""
    return bool(line.strip(_PADDING))


def is_comment(line: str) -> bool:
    """Whether `line` is a comment as NumPy writes them. `#N/A` is not."""
    return line.lstrip(_PADDING).startswith(("# ", "##")) or line.strip(_PADDING) == "#"


def is_heading(line: str) -> bool:
    """Whether `line` is a title or names the columns: it has a name, and no number as a field."""
    delimiter = next((each for each in DELIMITERS[:-1] if each in line), None)
    fields = split_fields(line, delimiter or " ")
    if delimiter is None and _is_name(fields[0]):
        return True  # A title, such as "Results 2024".
    return any(map(_is_name, fields)) and not any(map(looks_numeric, fields))


def looks_numeric(field: str) -> bool:
    """Whether `field` is a number in anyone's spelling."""
    return any(pattern.fullmatch(field) for pattern in (_NUMBER, _DIGITS_AND_MARKS, _GROUPED))


def could_be_thousands(field: str) -> bool:
    """Whether `field` is like 1.234 or 1,234, where the mark has two meanings."""
    return bool(_EITHER_WAY.fullmatch(field))


def parse_number(field: str, decimal: str) -> Decimal:
    """The exact value of `field`. The ValueError's message says what else it is."""
    text = field.replace("\u2212", "-")
    if decimal == ",":
        text = text.translate(str.maketrans(",.", ".,"))
    if _NUMBER.fullmatch(text):
        return Decimal(text)
    if not field:
        raise ValueError("is empty. Fill it in, with nan if the value is missing")
    if text.count(",") == 1 and _NUMBER.fullmatch(text.replace(",", ".")):
        other = "." if decimal == "," else ","
        raise ValueError(
            f"is {field!r}, but the file is read with {decimal!r} as its decimal mark. Remove any "
            f"thousands separators, or pass decimal={other!r} if that is the mark"
        )
    if _GROUPED.fullmatch(field):
        raise ValueError(f"is {field!r}, which has thousands separators. Save it without them")
    raise ValueError(f"is {field[:40]!r}, which is not a number")


def _is_name(field: str) -> bool:
    is_value = field.lower() in _NOT_NAMES or _SPREADSHEET_ERROR.fullmatch(field)
    return bool(_NAME.match(field)) and not is_value and not looks_numeric(field)
