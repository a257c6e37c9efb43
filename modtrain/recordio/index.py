"""The .idx file: a line of `key<TAB>offset` for each record."""

import os
import re
import shlex
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from .._files import StrPath, line_location
from ..errors import FormatError, ModtrainWarning
from .framing import ALIGNMENT, RecordFile
from .payload import HEADER_SIZE, peek_id
from .tables import read_rows, shown

_COLUMNS = "a key, a tab and an offset"
_MAX_NUMBER = 2**63 - 1
_MAX_OFFSET = 2**62
_CLEAN_LINE = re.compile(rb"\d{1,18}\t\d{1,18}\n")
_BLOCK_BYTES = 2**16


class Index(NamedTuple):
    """Records with whole-number keys, in the order of the file."""

    keys: np.ndarray
    offsets: np.ndarray


def read_index(
    path: StrPath, key_type: Callable[[str], Any], *, distinct: Literal["key", "offset"]
) -> Iterator[tuple[Any, int]]:
    """Each line's key and offset. `distinct` is the one of the two that may not repeat."""
    seen = set()
    for number, (key, offset) in read_rows(path, partial(_parse, key_type), _COLUMNS):
        value = key if distinct == "key" else offset
        if value in seen:
            location = line_location(path, number)
            raise FormatError(f"{location}: {distinct} {value!r} is on an earlier line too")
        seen.add(value)
        yield key, offset


def load_index(path: StrPath) -> Index:
    """An .idx as two arrays, which is what millions of records call for."""
    if (pairs := _clean_pairs(path)) is not None:
        index = _in_file_order(pairs)
        if np.diff(index.offsets).all() and not (index.offsets % ALIGNMENT).any():
            return index
    lines = read_index(path, _int64, distinct="offset")
    return _in_file_order(np.fromiter(lines, np.dtype((np.int64, 2))))


def scan_index(file: RecordFile, *, past_damage: bool) -> Index:
    """The index that `file` would have had.

    The keys are the ids in the records' headers, as packing tools make them. Where those are
    missing or repeat, the records are numbered from 0.
    """
    damaged, unusable = -1, -2

    def entries() -> Iterator[tuple[int, int]]:
        for offset, start, length in file.scan(HEADER_SIZE, past_damage=past_damage):
            key = damaged if length < 0 else peek_id(start, length)
            yield unusable if key is None or key > _MAX_NUMBER else key, offset

    keys, offsets = np.fromiter(entries(), np.dtype((np.int64, 2))).T
    ids = np.sort(keys[keys != damaged])
    if unusable in ids[:1] or not np.diff(ids).all():
        keys = np.arange(len(offsets))
    return Index(keys, offsets)


def rebuild_index(file: RecordFile, missing: StrPath, *, past_damage: bool) -> Index:
    """`scan_index`, with a warning that it stands in for the .idx at `missing`."""
    index = scan_index(file, past_damage=past_damage)
    warnings.warn(
        f"'{os.fspath(missing)}' does not exist, so '{file.path}' was scanned for its "
        f"{len(index.keys):,} records. To keep the index, run: "
        + shlex.join(["modtrain", "check", file.path, "--write-idx", os.fspath(missing)]),
        ModtrainWarning,
        stacklevel=2,
    )
    return index


def index_line(key: Any, offset: int) -> bytes:
    """The line for one record."""
    text = str(key)
    if not text or text != text.strip() or text[0] == '"' or any(c in text for c in "\t\r\n"):
        raise ValueError(
            f"an .idx file cannot hold the key {key!r}: it may not be empty, start with a quote, "
            "have spaces at its ends, or hold a tab or a line break"
        )
    return f"{text}\t{offset}\n".encode()


def _clean_pairs(path: StrPath) -> np.ndarray | None:
    """The numbers of an .idx that is exactly as a program wrote it, read by the block."""
    blocks = []
    with open(path, "rb") as file:
        while block := file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES):
            if _CLEAN_LINE.sub(b"", block):
                return None
            blocks.append(np.fromstring(block, np.int64, sep=" "))
    return np.concatenate(blocks).reshape(-1, 2) if blocks else None


def _in_file_order(pairs: np.ndarray) -> Index:
    order = np.argsort(pairs[:, 1], kind="stable")
    return Index(pairs[order, 0], pairs[order, 1])


def _int64(text: str) -> int:
    if abs(number := int(text)) > _MAX_NUMBER:
        raise ValueError(text)
    return number


def _parse(key_type: Callable[[str], Any], fields: list[str]) -> tuple[Any, int]:
    if len(fields) != 2:
        raise ValueError(f"expected {_COLUMNS}, but found {shown(fields)}")
    key, offset = fields
    if not offset.isdecimal() or int(offset) % ALIGNMENT or int(offset) > _MAX_OFFSET:
        raise ValueError(
            f"expected an offset in bytes, in plain digits and a multiple of {ALIGNMENT}, "
            f"but found {offset[:60]!r}"
        )
    try:
        return key_type(key), int(offset)
    except ValueError:
        name = getattr(key_type, "__name__", str(key_type)).lstrip("_")
        raise ValueError(f"expected a key of type {name}, but found {key[:60]!r}") from None
