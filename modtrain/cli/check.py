"""Decode every image of a data set, and report counts, classes, sizes and bad records.

Exits with 0 if all is well, with 1 if there are bad records, and with 2 if it could not check.
"""

import argparse
import math
import os
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from .._files import atomic_write
from ..errors import FormatError, LabelError
from ..io.images import class_names
from ..io.images.datasets import (
    SAMPLE_ERRORS,
    FileDataset,
    ImageDataset,
    RecordDataset,
    class_folders,
    listed_files,
    locate_errors,
)
from ..io.images.decode import EncodedImage
from ..recordio.index import index_line
from . import parallel
from .sheet import contact_sheet
from .values import check_outputs, number_between

_MAX_CLASSES_LISTED = 20
_MAX_VALUES_LISTED = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="a .rec, a .lst, or a folder with a folder for each class")
    index = parser.add_mutually_exclusive_group()
    index.add_argument("--idx", help="the .rec's index (default: the .idx beside it, if any)")
    index.add_argument(
        "--no-idx", action="store_true", help="scan the .rec, whatever its .idx says"
    )
    add("--root", metavar="FOLDER", help="where a .lst's paths start (default: its own folder)")
    add("--classes", metavar="TXT", help="class names, one a line (default: those from im2rec)")
    add("--sheet", metavar="PNG", help="draw a contact sheet with labels")
    add("--write-idx", metavar="IDX", help="write an index of a .rec's good images alone")
    add("--force", action="store_true", help="let --write-idx replace a file that exists")
    add(
        "--list-bad",
        type=number_between(int, 0, 10**9),
        default=20,
        metavar="N",
        help="how many bad records to name (default: 20)",
    )
    parallel.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    path = arguments.file
    if arguments.sheet and not arguments.sheet.lower().endswith(".png"):
        raise ValueError(f"--sheet draws a PNG, so '{arguments.sheet}' must end in .png")
    dataset, source, inputs = _open(arguments)
    names = dataset.classes if isinstance(dataset, FileDataset) else None
    if names_path := arguments.classes or (None if names else class_names.beside(path)):
        names, inputs = class_names.read(names_path), chain([names_path], inputs)
    outputs = [output for output in (arguments.write_idx, arguments.sheet) if output]
    replaces_idx = arguments.write_idx and os.path.exists(arguments.write_idx)
    check_outputs(outputs, inputs, may_replace=arguments.force or not replaces_idx)

    survey = Survey(names or [], arguments.list_bad)
    work, title = partial(examine, dataset), os.path.basename(path)
    with closing(parallel.mapped(work, range(len(dataset)), title, arguments)) as findings:
        for position, finding in enumerate(findings):
            survey.add(position, finding)
    print(f"{path}: {source}", *survey.report(), sep="\n")

    if outputs and not survey.good:
        raise FormatError(f"'{path}' has no good image, so '{outputs[0]}' was not written")
    if arguments.write_idx and isinstance(dataset, RecordDataset):
        keys, offsets = dataset.index
        with atomic_write(arguments.write_idx) as file:
            file.writelines(index_line(keys[good], offsets[good]) for good in survey.good)
    if arguments.sheet:
        with atomic_write(arguments.sheet) as file:
            file.write(contact_sheet(dataset, survey.good, survey.caption))
    for output in outputs:
        print(f"wrote {output}")
    return 1 if survey.bad else 0


def _open(arguments: argparse.Namespace) -> tuple[RecordDataset | FileDataset, str, Iterable[str]]:
    """The dataset, what it is in words, and the files that it is read from."""
    path = arguments.file
    stem, ending = os.path.splitext(path)
    if ending.lower() == ".idx":
        raise ValueError(
            f"an .idx is checked with its .rec: modtrain check {stem}.rec --idx {path}"
        )
    is_folder, is_list = os.path.isdir(path), ending.lower() in (".lst", ".txt", ".tsv", ".csv")
    if arguments.root and (is_folder or not is_list):
        raise ValueError(f"--root goes with a .lst, but '{path}' is not one")
    if is_folder or is_list:
        if arguments.idx or arguments.no_idx or arguments.write_idx:
            raise ValueError(f"only a .rec has an index, but '{path}' is not one")
        files = class_folders(path) if is_folder else listed_files(path, arguments.root)
        inputs = chain([path], map(files.path, range(len(files))))
        return files, "class folders" if is_folder else "a list of files", inputs

    idx = arguments.idx
    if idx is not None:
        os.stat(idx)  # The iterators scan for a missing index, but here it was asked for by name.
    elif not arguments.no_idx and os.path.exists(stem + ".idx"):
        idx = stem + ".idx"
    records = RecordDataset(path, idx, past_damage=True)
    source = f"indexed by {idx}" if idx else "scanned without an index"
    if records.is_faces:
        source += ", face-recognition layout"
    elif idx and (unlisted := records.count_unlisted()):
        source += f", which leaves out {unlisted:,} record(s)"
    return records, source, [path, idx] if idx else [path]


class Finding(NamedTuple):
    """A good image."""

    size: tuple[int, int]
    format: str
    label: float
    label_width: int


def examine(dataset: ImageDataset, position: int) -> Finding | str:
    """What a sample is, or what is wrong with it."""
    try:
        encoded, labels, _ = dataset.read(position)
        with locate_errors(dataset, position):
            image = EncodedImage(encoded, channels=3)
            image.pixels()
            if not math.isfinite(labels[0]):
                raise LabelError(f"its label is {labels[0]}")
    except SAMPLE_ERRORS as error:
        return str(error)
    return Finding(image.size, image.header.format, float(labels[0]), len(labels))


class Survey:
    """Counts over findings. `good` holds the positions of the good samples."""

    def __init__(self, names: Sequence[str], errors_kept: int) -> None:
        self.good = array("q")
        self.bad = 0
        self._names, self._errors_kept = names, errors_kept
        self._errors: list[str] = []
        self._sizes: Counter[tuple[int, int]] = Counter()
        self._formats: Counter[str] = Counter()
        self._labels: Counter[float] = Counter()
        self._widths: Counter[int] = Counter()

    def add(self, position: int, finding: Finding | str) -> None:
        if isinstance(finding, str):
            self.bad += 1
            if self.bad <= self._errors_kept:
                self._errors.append(finding)
            return
        self.good.append(position)
        self._sizes[finding.size] += 1
        self._formats[finding.format] += 1
        self._labels[finding.label] += 1
        self._widths[finding.label_width] += 1

    def caption(self, label: float) -> str:
        """A label, with its class's name where that is known."""
        if not label.is_integer():
            return f"{label:g}"
        number = int(label)
        return f"{number} {self._names[number]}" if 0 <= number < len(self._names) else str(number)

    def report(self) -> Iterator[str]:
        yield f"images   {len(self.good):,}"
        if self.good:
            yield from self._describe_labels()
            yield f"sizes    {self._describe_sizes()}"
            yield f"formats  {_most_common(self._formats)}"
        yield f"bad      {self.bad:,}"
        yield from (f"  {error}" for error in self._errors)
        if self.bad > len(self._errors):
            yield f"  and {self.bad - len(self._errors):,} more (see --list-bad)"

    def _describe_labels(self) -> Iterator[str]:
        labels, low, high = self._labels, min(self._labels), max(self._labels)
        if set(self._widths) != {1}:
            yield f"widths   labels per image: {_most_common(self._widths)}; the first is counted"
        if not all(label.is_integer() for label in labels):
            yield f"labels   from {low:g} to {high:g}, not all whole numbers"
            return
        fewest, most = min(labels.values()), max(labels.values())
        each = f"{most:,}" if fewest == most else f"{fewest:,} to {most:,}"
        line = (
            f"classes  {len(labels):,}, labelled {low:.0f} to {high:.0f}, with {each} images each"
        )
        unused = int(high - low) + 1 - len(labels)
        yield f"{line}; {unused:,} label(s) in between have none" if unused else line
        if len(labels) <= _MAX_CLASSES_LISTED:
            width = max(len(self.caption(label)) for label in labels)
            for label, count in sorted(labels.items()):
                yield f"  {self.caption(label):{width}}  {count:>{len(f'{most:,}')},}"

    def _describe_sizes(self) -> str:
        (rows, columns), count = self._sizes.most_common(1)[0]
        if len(self._sizes) == 1:
            return f"all {columns} x {rows}"
        heights, widths = zip(*self._sizes, strict=True)
        return (
            f"{min(widths)} to {max(widths)} wide, {min(heights)} to {max(heights)} high; "
            f"most often {columns} x {rows} ({count:,})"
        )


def _most_common(counts: Counter[Any]) -> str:
    listed = [f"{value} ({count:,})" for value, count in counts.most_common(_MAX_VALUES_LISTED)]
    return ", ".join(listed) + (" and others" if len(counts) > len(listed) else "")
