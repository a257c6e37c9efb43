"""Reading a text file as lines, and writing a file so that it is either whole or untouched."""

import gzip
import io
import os
import secrets
import shutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from .errors import FormatError, MissingFileError

StrPath = str | os.PathLike[str]

Line = tuple[int, str]
"""A line's number, from 1, and its text. Any line end is given as a newline."""

_BLOCK_BYTES = 2**18
_GZIP_MAGIC = b"\x1f\x8b"
_SPREADSHEET_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def open_to_read(path: StrPath, buffering: int = -1) -> Any:
    """`open(path, "rb")`, whose error for a missing file is an `MXNetError` too."""
    try:
        return open(path, "rb", buffering)
    except FileNotFoundError as error:
        raise MissingFileError(error.errno, error.strerror, error.filename) from None


def line_location(path: StrPath, number: int) -> str:
    """A file and a line, as error messages name them."""
    return f"'{os.fspath(path)}', line {number}"


def read_lines(path: StrPath, max_length: int = sys.maxsize) -> Iterator[Line]:
    """The lines of a text file, one at a time. See `read_line_chunks`."""
    return chain.from_iterable(read_line_chunks(path, max_length))


def read_line_chunks(path: StrPath, max_length: int = sys.maxsize) -> Iterator[list[Line]]:
    """Stream a text file, plain or gzipped, some thousands of lines at a time.

    It is decoded by the WHATWG standard: as its byte-order mark says, and otherwise as UTF-8.
    Nothing is guessed. A byte that does not fit becomes U+FFFD, which is harmless in a header, and
    which a reader of file names must refuse. A line over `max_length` may come in pieces.
    """
    import webencodings

    pieces, _ = webencodings.iter_decode(_read_blocks(path), "utf-8", errors="replace")
    number, text = 1, ""
    for piece in pieces:
        text += piece
        if number == 1 and "\0" in text[:2]:
            raise FormatError(
                f"{line_location(path, 1)}: this is not UTF-8 text, nor UTF-16 with a byte-order "
                "mark. If it is the right file, save it as UTF-8."
            )
        # A CR at the very end may be the first half of a CRLF.
        end = max(text.rfind("\n"), text.rfind("\r", 0, -1)) + 1
        if len(text) - end > max_length:
            end = len(text)
        lines = io.StringIO(text[:end], newline=None).readlines()
        yield list(enumerate(lines, number))
        number, text = number + len(lines), text[end:]
    yield list(enumerate(io.StringIO(text, newline=None), number))


def _read_blocks(path: StrPath) -> Iterator[bytes]:
    with open_to_read(path) as file:
        if file.peek(4).startswith(_SPREADSHEET_MAGIC):
            raise FormatError(
                f"'{path}' is a spreadsheet or a zip archive, not text. Save it as CSV."
            )
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
        try:
            while block := stream.read(_BLOCK_BYTES):
                yield block
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise FormatError(f"'{path}' is a truncated or damaged gzip file ({error})") from error


@contextmanager
def atomic_write(path: StrPath) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path`, synced, only if the block ends cleanly."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise MissingFileError(f"cannot write '{path}': there is no folder '{target.parent}'")
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        with open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)
    _sync_folder(target.parent)


def _sync_folder(folder: Path) -> None:
    """A rename survives a power cut only once its folder is synced."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
