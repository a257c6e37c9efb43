"""How records lie in a .rec file.

A record is one or more parts. Each has a magic number, a word with a 3-bit flag above a 29-bit
length, and that many bytes, padded to a multiple of four. Wherever a payload holds the magic at an
aligned offset, it is cut there and the magic is left out, so an aligned magic always starts a part.
"""

from __future__ import annotations

import os
import struct
import weakref
from collections.abc import Iterator
from typing import Any

from .._files import StrPath, open_to_read
from ..errors import FormatError

ALIGNMENT = 4

_MAGIC = struct.pack("<I", 0xCED7230A)
_HEADER = struct.Struct("<4sI")
_LENGTH_BITS = 29
_MAX_LENGTH = 2**_LENGTH_BITS - 1
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)
_SEARCH_BYTES = 2**16

_WRONG_INDEX = (
    "Either the file is cut short or damaged, or the .idx belongs to another .rec. To rebuild the "
    ".idx, run: modtrain check FILE.rec --no-idx --write-idx NEW.idx"
)


def frame(payload: bytes) -> bytes:
    """The bytes that stand for `payload` in a file."""
    if len(payload) > _MAX_LENGTH:
        raise ValueError(f"a record holds at most {_MAX_LENGTH} bytes, but got {len(payload)}")
    parts = list(_cut_at_magic(payload))
    flags = [_WHOLE] if len(parts) == 1 else [_FIRST, *[_MIDDLE] * (len(parts) - 2), _LAST]
    pieces = []
    for flag, part in zip(flags, parts, strict=True):
        pieces += [_HEADER.pack(_MAGIC, flag << _LENGTH_BITS | len(part)), part]
    return b"".join([*pieces, bytes(-len(payload) % ALIGNMENT)])


def _cut_at_magic(payload: bytes) -> Iterator[bytes]:
    start, found = 0, -1
    while (found := payload.find(_MAGIC, found + 1)) >= 0:
        if found % ALIGNMENT == 0:
            yield payload[start:found]
            start = found + len(_MAGIC)
    yield payload[start:]


class RecordFile:
    """A .rec file, open for reading.

    It keeps no position, so threads and forked processes can share it. A `key` says that the
    offset beside it came from an index, and is only used in errors.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = os.fspath(path)
        self._absolute_path = os.path.abspath(path)
        self._file = open_to_read(path, buffering=0)
        self.close = weakref.finalize(self, self._file.close)
        self._size = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordFile, (self._absolute_path,)

    def has_byte(self, offset: int) -> bool:
        """Whether the file reaches past `offset`."""
        if offset >= self._size:  # A writer may still be adding to it.
            self._size = os.fstat(self._file.fileno()).st_size
        return offset < self._size

    def read(self, offset: int, key: Any = None) -> tuple[bytes, int]:
        """The payload of the record at `offset`, and the offset of the next."""
        spans, following = self.locate(offset, key)
        parts = [os.pread(self._file.fileno(), length, start) for start, length in spans]
        if any(len(part) < length for part, (_, length) in zip(parts, spans, strict=True)):
            raise self._error(offset, key, "the file was truncated after it was opened")
        return _MAGIC.join(parts), following

    def scan(self, peek: int, *, past_damage: bool) -> Iterator[tuple[int, bytes, int]]:
        """Each record's offset, its first `peek` bytes and its length, without reading the rest.

        With `past_damage`, a stretch that is no record counts as one, of length -1.
        """
        offset = 0
        while self.has_byte(offset):
            try:
                spans, following = self.locate(offset)
            except FormatError:
                if not past_damage:
                    raise
                yield offset, b"", -1
                following = self._next_record(offset + ALIGNMENT)
            else:
                pieces = (os.pread(self._file.fileno(), min(n, peek), at) for at, n in spans[:peek])
                length = sum(length + len(_MAGIC) for _, length in spans) - len(_MAGIC)
                yield offset, _MAGIC.join(pieces)[:peek], length
            offset = following

    def _next_record(self, offset: int) -> int:
        """The first offset from this one on at which a record starts, or else the file's end."""
        while chunk := os.pread(self._file.fileno(), _SEARCH_BYTES + _HEADER.size, offset):
            found = -1
            while 0 <= (found := chunk.find(_MAGIC, found + 1)) <= len(chunk) - _HEADER.size:
                flag = _HEADER.unpack_from(chunk, found)[1] >> _LENGTH_BITS
                if found % ALIGNMENT == 0 and flag in (_WHOLE, _FIRST):
                    return offset + found
            offset += _SEARCH_BYTES
        return offset

    def locate(self, offset: int, key: Any = None) -> tuple[list[tuple[int, int]], int]:
        """The start and length of each part of a record, and the offset of the next record."""
        spans: list[tuple[int, int]] = []
        position = offset
        while True:
            header = os.pread(self._file.fileno(), _HEADER.size, position)
            if not _MAGIC.startswith(header[: len(_MAGIC)]):
                found = header[: len(_MAGIC)].hex(" ")
                cause = f"expected the marker {_MAGIC.hex(' ')} at {position}, but found {found}"
                raise self._error(offset, key, cause)
            if len(header) < _HEADER.size:
                raise self._truncated(offset, key, position + _HEADER.size)
            flag, length = divmod(_HEADER.unpack(header)[1], 2**_LENGTH_BITS)
            if flag not in ((_MIDDLE, _LAST) if spans else (_WHOLE, _FIRST)):
                raise self._error(offset, key, f"the part at {position} has a wrong flag, {flag}")
            start = position + _HEADER.size
            position = start + length + -length % ALIGNMENT
            if not self.has_byte(position - 1):
                raise self._truncated(offset, key, position)
            spans.append((start, length))
            if flag in (_WHOLE, _LAST):
                return spans, position

    def location(self, offset: int, key: Any = None) -> str:
        """Where a record is, in words."""
        return f"'{self.path}', {'' if key is None else f'key {key!r}, '}offset {offset}"

    def _truncated(self, offset: int, key: Any, needed: int) -> FormatError:
        size = os.fstat(self._file.fileno()).st_size
        cause = f"the record runs to byte {needed}, but the file is truncated at {size}"
        return self._error(offset, key, cause)

    def _error(self, offset: int, key: Any, cause: str) -> FormatError:
        if key is not None:
            advice = _WRONG_INDEX
        elif offset == 0:
            advice = "Check that this is a RecordIO (.rec) file, and a complete one."
        else:
            advice = "The file is incomplete or damaged: copy or pack it again."
        return FormatError(f"{self.location(offset, key)}: {cause}. {advice}")
