"""Pack images into a .rec file and its .idx.

Every image is decoded to see that it is sound. JPEG and PNG files are then stored as they are,
unless an option asks for a change. Nothing is written unless everything is.
"""

from __future__ import annotations

import argparse
import os
import warnings
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import BinaryIO

import numpy as np

from .._files import atomic_write
from ..errors import FormatError, ModtrainWarning
from ..io.images import class_names
from ..io.images.datasets import FileDataset, class_folders, listed_files, locate_errors
from ..io.images.decode import EncodedImage
from ..io.images.geometry import AREA, LINEAR, CropImage, ResizeImage
from ..recordio import IRHeader, codec, pack
from ..recordio.framing import frame
from ..recordio.headers import MAX_PIXELS, Header
from ..recordio.index import index_line
from ..recordio.listing import listing_line
from . import parallel
from .values import check_outputs, number_between

_ENCODINGS = {"JPEG": "jpg", "PNG": "png"}
_JPEG_QUALITY, _PNG_COMPRESSION = 95, 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a folder with a folder for each class, or a .lst")
    add("prefix", metavar="PREFIX", help="where to write: PREFIX.rec and PREFIX.idx")
    add("--root", metavar="FOLDER", help="where a .lst's paths start (default: its own folder)")
    add(
        "--val-ratio",
        type=number_between(float, 0, 1),
        default=0,
        metavar="SHARE",
        help="put this share of each class in PREFIX_val.rec, and the rest in PREFIX_train.rec",
    )
    add(
        "--shuffle",
        action=argparse.BooleanOptionalAction,
        help="store in a random order (default: a folder is shuffled, and a .lst keeps its order)",
    )
    add("--seed", type=number_between(int, 0, 2**64), default=0, help="of the split and the order")
    side, quality = number_between(int, 1, 2**13), number_between(int, 1, 100)
    add("--resize", type=side, metavar="PIXELS", help="bring the shorter side to this length")
    add("--center-crop", action="store_true", help="keep the largest square in the middle")
    add("--encoding", choices=["jpg", "png"], help="default: jpg for a JPEG, png for any other")
    add("--quality", type=quality, metavar="1..100", help="of a JPEG that is encoded (default: 95)")
    add("--on-error", choices=["raise", "skip"], default="raise", help="what a bad image does")
    add("--force", action="store_true", help="replace files that exist")
    parallel.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    dataset = _open(arguments.source, arguments.root)
    prefix = arguments.prefix.removesuffix(".rec")
    if not os.path.basename(prefix) or os.path.basename(prefix) in (".", ".."):
        raise ValueError(f"PREFIX must end in a name, as in '{os.path.join(prefix, 'data')}'")
    parts = {prefix + suffix: part for suffix, part in _split(dataset, arguments).items()}
    endings = [".rec", ".idx", ".lst"] if dataset.classes else [".rec", ".idx"]
    paths = [stem + ending for stem in parts for ending in endings]
    if dataset.classes:
        paths.append(class_names.path_for(prefix))
    inputs = chain([arguments.source], map(dataset.path, range(len(dataset))))
    check_outputs(paths, inputs, may_replace=arguments.force)

    with ExitStack() as stack:
        files = {path: stack.enter_context(atomic_write(path)) for path in paths}
        lines = [_write(dataset, part, stem, files, arguments) for stem, part in parts.items()]
        if dataset.classes:
            files[class_names.path_for(prefix)].write(class_names.content(dataset.classes))
        # A full disk should show before the first of the files takes its place.
        for file in files.values():
            file.flush()
    print(*lines, sep="\n")
    return 0


def _open(source: str, root: str | None) -> FileDataset:
    if not os.path.isdir(source):
        return listed_files(source, root)
    if root is not None:
        raise ValueError(f"--root goes with a .lst, but '{source}' is a folder")
    return class_folders(source)


def _split(dataset: FileDataset, arguments: argparse.Namespace) -> dict[str, np.ndarray]:
    """The positions that go into each file, in their order, by the suffix of its name."""
    random = np.random.default_rng(arguments.seed)
    count, ratio = len(dataset), arguments.val_ratio
    shuffled = random.permutation(count)
    shuffle = bool(dataset.classes) if arguments.shuffle is None else arguments.shuffle
    order = random.permutation(count) if shuffle else np.arange(count)
    if not ratio:
        return {"": order}

    # Picking at even steps along the classes gives each its share to within one image, and the
    # whole set too. It serves labels that are no classes as well.
    classes = np.array([dataset.listing.labels(position)[0] for position in shuffled])
    by_class = shuffled[np.argsort(classes, kind="stable")]
    held = round(count * ratio)
    if not 0 < held < count:
        raise ValueError(f"--val-ratio {ratio} of {count} image(s) leaves one of the files empty")
    is_held = np.zeros(count, bool)
    is_held[by_class[(2 * np.arange(held) + 1) * count // (2 * held)]] = True
    return {"_train": order[~is_held[order]], "_val": order[is_held[order]]}


def _write(
    dataset: FileDataset,
    positions: np.ndarray,
    stem: str,
    files: dict[str, BinaryIO],
    arguments: argparse.Namespace,
) -> str:
    """Write one .rec and what goes with it, and return a line about it."""
    rec, idx, lst = files[stem + ".rec"], files[stem + ".idx"], files.get(stem + ".lst")
    recode = Recoder(arguments.resize, arguments.center_crop, arguments.encoding, arguments.quality)
    work, order = partial(_record, dataset, recode), positions.tolist()
    listing, skipped = dataset.listing, 0
    with closing(parallel.mapped(work, order, os.path.basename(stem), arguments)) as records:
        for position, record in zip(order, records, strict=True):
            if isinstance(record, FormatError):
                if arguments.on_error == "raise":
                    raise FormatError(f"{record}. To leave such images out, add --on-error skip.")
                warnings.warn(f"skipped {record}", ModtrainWarning, stacklevel=1)
                skipped += 1
                continue
            key = listing.ids[position]
            idx.write(index_line(key, rec.tell()))
            rec.write(record)
            if lst is not None:
                lst.write(listing_line(key, listing.labels(position), listing.path(position)))
    if skipped == len(order):
        raise FormatError(f"every image for '{stem}.rec' was skipped")
    summary = f"{stem}.rec: {len(order) - skipped:,} images, {rec.tell() / 1e6:,.1f} MB"
    return f"{summary}, {skipped:,} skipped" if skipped else summary


def _record(dataset: FileDataset, recode: Recoder, position: int) -> bytes | FormatError:
    try:
        encoded, labels, key = dataset.read(position)
        with locate_errors(dataset, position):
            encoded = recode(encoded)
    except FormatError as error:
        return error
    return frame(pack(IRHeader(0, labels[0] if len(labels) == 1 else labels, key, 0), encoded))


@dataclass(frozen=True)
class Recoder:
    """Checks an image, and encodes it anew if it is to change or readers would differ over it."""

    resize: int | None
    center_crop: bool
    encoding: str | None
    quality: int | None

    def __call__(self, encoded: bytes) -> bytes:
        source = EncodedImage(encoded, channels=3)
        decoded = source.pixels()
        image = self._reshaped(decoded)
        stored = _ENCODINGS.get(source.header.format)
        encoding = self.encoding or stored or "png"
        changes = image.shape != decoded.shape or (encoding == "jpg" and self.quality)
        if encoding == stored and _is_plain(source.header) and not changes:
            return encoded

        is_grey = (image[:, :, 1:] == image[:, :, :1]).all()
        pixels = np.ascontiguousarray(image[:, :, 0] if is_grey else image[:, :, ::-1])
        quality = self.quality or _JPEG_QUALITY if encoding == "jpg" else _PNG_COMPRESSION
        return codec.encode(pixels, f".{encoding}", quality)

    def _reshaped(self, image: np.ndarray) -> np.ndarray:
        rows, columns = image.shape[:2]
        short = min(rows, columns)
        if self.center_crop:
            image = CropImage((short, short), (rows - short) // 2, (columns - short) // 2)(image)
            rows = columns = short
        if not self.resize:
            return image
        size = self.resize * rows // short, self.resize * columns // short
        if size[0] * size[1] > MAX_PIXELS:
            raise FormatError(f"--resize would make it {size[1]} x {size[0]}, which is too large")
        return ResizeImage(size, AREA if self.resize < short else LINEAR)(image)


def _is_plain(header: Header) -> bool:
    """Readers differ over CMYK, and over turning an image upright."""
    return header.components != 4 and header.orientation == 1
