"""The file of class names that goes with a .rec: line N, from 0, names label N."""

import os
from collections.abc import Sequence

from ..._files import StrPath, read_lines

_ENDING = ".classes.txt"


def path_for(prefix: str) -> str:
    return prefix + _ENDING


def content(names: Sequence[str]) -> bytes:
    return b"".join(os.fsencode(name) + b"\n" for name in names)


def beside(path: str) -> str | None:
    """The file that `im2rec` wrote with this .rec or .lst, if it is there."""
    stem = os.path.splitext(path)[0]
    prefixes = stem, stem.removesuffix("_train"), stem.removesuffix("_val")
    return next(filter(os.path.isfile, map(path_for, prefixes)), None)


def read(path: str) -> list[str]:
    """An empty line keeps its label's place, unless no name follows it."""
    names = [line.strip() for _, line in read_lines(path)]
    while names and not names[-1]:
        names.pop()
    return names


def read_beside(path: StrPath) -> list[str] | None:
    found = beside(os.fspath(path))
    return None if found is None else read(found)
