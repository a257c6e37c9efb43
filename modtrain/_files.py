"""Reading a text file as lines, and writing a file so that it is either whole or untouched."""

import gzip
import io
import json
import os
import secrets
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from .errors import FormatError, MissingFileError

StrPath = str | os.PathLike[str]

Line = tuple[int, str]
"""A line's number, from 1, and its text. Any line end is given as a newline."""

_CHUNK_CHARACTERS = 2**18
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


def read_lines(path: StrPath, max_length: int = -1) -> Iterator[Line]:
    """The lines of a text file, one at a time. One over `max_length` comes in pieces."""
    with _open_text(path) as text:
        yield from enumerate(iter(lambda: text.readline(max_length), ""), 1)


def read_line_chunks(path: StrPath) -> Iterator[list[Line]]:
    """The same, some thousands at a time."""
    with _open_text(path) as text:
        number = 1
        while lines := text.readlines(_CHUNK_CHARACTERS):
            yield list(enumerate(lines, number))
            number += len(lines)


def read_text(path: StrPath) -> str:
    """All of it, with its line ends as they are."""
    with _open_text(path, newline="") as text:
        return text.read()


@contextmanager
def _open_text(path: StrPath, newline: str | None = None) -> Iterator[TextIO]:
    """A file in UTF-8, UTF-16 or UTF-32, plain or gzipped.

    A byte that does not fit becomes U+FFFD, which is harmless in a header, and which a reader of
    file names must refuse.
    """
    with open_to_read(path) as file:
        if file.peek(4).startswith(_SPREADSHEET_MAGIC):
            raise FormatError(
                f"'{path}' is a spreadsheet or a zip archive, not text. Save it as CSV."
            )
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
        try:
            yield io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), "replace", newline)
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
