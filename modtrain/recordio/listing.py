"""The .lst file: a line of `index<TAB>label(s)<TAB>path` for each image."""

import os
import re
from array import array
from collections.abc import Sequence

import numpy as np

from .._files import StrPath, line_location
from ..errors import FormatError
from .tables import read_rows, shown

_COLUMNS = "an index, one or more labels and a path, with tabs between them"
_INDEX = re.compile(r"([0-9]{1,18})(\.0)?")
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_MAX_LABEL = float(np.finfo(np.float32).max)
_MAX_EXACT_LABEL = 2**24


class Listing:
    """The ids, labels and paths of images, packed so that millions take little memory."""

    def __init__(self) -> None:
        self.ids = array("q")
        self.lines = array("q")
        self._labels, self._label_ends = array("f"), array("q", [0])
        self._paths, self._path_ends = bytearray(), array("q", [0])

    def __len__(self) -> int:
        return len(self.ids)

    def add(self, id: int, labels: Sequence[float], path: str, line: int = 0) -> None:
        self.ids.append(id)
        self.lines.append(line)
        self._labels.extend(labels)
        self._label_ends.append(len(self._labels))
        self._paths += os.fsencode(path)
        self._path_ends.append(len(self._paths))

    def labels(self, position: int) -> Sequence[float]:
        return self._labels[self._label_ends[position] : self._label_ends[position + 1]]

    def path(self, position: int) -> str:
        start, end = self._path_ends[position : position + 2]
        return os.fsdecode(bytes(self._paths[start:end]))


def read_listing(path: StrPath) -> Listing:
    """The lines of a .lst, in its order."""
    listing, seen = Listing(), set()
    for number, (index, labels, image) in read_rows(path, _parse, _COLUMNS):
        if index in seen:
            location = line_location(path, number)
            raise FormatError(f"{location}: index {index} is on an earlier line too")
        seen.add(index)
        # The file's name is these UTF-8 bytes, even in a locale that cannot spell it.
        listing.add(index, labels, os.fsdecode(image.encode()), number)
    if not listing:
        raise FormatError(f"'{os.fspath(path)}' is empty: it lists no images")
    return listing


def listing_line(index: int, labels: Sequence[float], path: str) -> bytes:
    """The line for one image."""
    if any(mark in path for mark in "\t\r\n"):
        raise ValueError(f"a .lst cannot hold the path {path!r}: rename the file")
    if path.startswith('"'):
        path = f"./{path}"
    return os.fsencode("\t".join([str(index), *(f"{label:.9g}" for label in labels), path]) + "\n")


def _parse(fields: list[str]) -> tuple[int, list[float], str]:
    if len(fields) < 3 or _NUMBER.fullmatch(fields[-1]):
        raise ValueError(f"expected {_COLUMNS}, but found {shown(fields)}")
    first, *labels, path = fields
    if not (index := _INDEX.fullmatch(first)):
        raise ValueError(f"expected a whole number from 0 as the index, but found {first[:60]!r}")
    return int(index[1]), [_label(text) for text in labels], path


def _label(text: str) -> float:
    if not _NUMBER.fullmatch(text):
        raise ValueError(f"expected a label such as 3 or 0.5, but found {text[:60]!r}")
    size = abs(label := float(text))
    if size > _MAX_LABEL or (
        size > _MAX_EXACT_LABEL and text.isdecimal() and float(np.float32(label)) != label
    ):
        raise ValueError(f"labels are float32, which cannot hold {text[:60]}")
    return label
