"""Where images come from: a .rec file, a folder for each class, or a list of files."""

from __future__ import annotations

import os
import stat
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import numpy as np

from ..._files import StrPath, line_location
from ...errors import FormatError, LabelError, ModtrainWarning, ShapeError
from ...recordio import IRHeader, unpack
from ...recordio.framing import RecordFile
from ...recordio.index import Index, load_index, rebuild_index, scan_index
from ...recordio.listing import Listing, read_listing
from . import class_names

SAMPLE_ERRORS = (FormatError, LabelError, ShapeError)
"""What one bad sample can raise."""

_RECORDS_SEARCHED = 16
_MAX_BARE_BYTES = 2**16
MAX_FILE_BYTES = 2**29

_IMAGE_ENDINGS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif"),
    *(".tif", ".tiff", ".pbm", ".pgm", ".ppm", ".pnm"),
)
_STRAY_ENDINGS = (".db", ".ini", ".txt", ".md", ".csv", ".json", ".xml", ".lst", ".rec", ".idx")
_STRAY_NAMES = {"__MACOSX", "__pycache__", "@eaDir", "Icon\r", "LICENSE", "README"}


class Sample(NamedTuple):
    """An image as it is stored, its labels and its id."""

    encoded: bytes
    labels: Sequence[float]
    id: int


class ImageDataset(Protocol):
    """Encoded images by position, for any number of threads at once."""

    classes: list[str] | None
    """Their names by label, if those are known."""

    is_faces: bool
    """Whether this is a face-recognition set, where the class may have other labels after it."""

    def __len__(self) -> int: ...

    def read(self, position: int) -> Sample:
        """One sample. An error names its location."""

    def location(self, position: int) -> str:
        """Where a sample is, in words."""


@contextmanager
def locate_errors(dataset: ImageDataset, position: int) -> Iterator[None]:
    """Put a sample's location before the message of an error that it causes."""
    try:
        yield
    except SAMPLE_ERRORS as error:
        raise type(error)(f"{dataset.location(position)}: {error}") from None


class RecordDataset:
    """The images of a .rec file, in the file's order: those that its .idx lists, or else all.

    With `past_damage`, a damaged range of the file is a sample that cannot be read. Without it,
    what can be seen cheaply is refused at once.
    """

    classes: list[str] | None = None

    def __init__(self, rec_path: StrPath, idx_path: StrPath | None, *, past_damage: bool) -> None:
        self._file = RecordFile(rec_path)
        self._is_scanned = not idx_path or not os.path.exists(idx_path)
        if not idx_path:
            self.index = scan_index(self._file, past_damage=past_damage)
        elif self._is_scanned:
            self.index = rebuild_index(self._file, idx_path, past_damage=past_damage)
        else:
            self.index = load_index(idx_path)
        faces = _face_images(self._file, self.index) if len(self) else None
        self.is_faces = faces is not None
        self.index = faces or self.index
        if not len(self):
            empty = rec_path if self._is_scanned or not idx_path else idx_path
            raise FormatError(f"'{os.fspath(empty)}' is empty: it has no records")
        if self._is_scanned and len(self) == 1:
            # With no record anywhere, this is no damaged .rec, but a file of another kind.
            past_damage = False
        if not past_damage:
            # A short file or a foreign index shows at the far end, and should not take an epoch to.
            self._file.locate(*self._address(-1))

    def __len__(self) -> int:
        return len(self.index.offsets)

    def read(self, position: int) -> Sample:
        record, _ = self._file.read(*self._address(position))
        with locate_errors(self, position):
            header, encoded = unpack(record)
            if not encoded:
                raise FormatError("the record has a header but no image")
        return Sample(encoded, header.label if header.flag else (header.label,), header.id)

    def location(self, position: int) -> str:
        key = int(self.index.keys[position])
        return self._file.location(int(self.index.offsets[position]), None if key < 0 else key)

    def count_unlisted(self) -> int:
        """How many records of the file the index leaves out."""
        records = self._file.scan(0, past_damage=True)
        offsets = np.fromiter((offset for offset, _, length in records if length >= 0), np.int64)
        return int(np.isin(offsets, self.index.offsets, invert=True).sum())

    def _address(self, position: int) -> tuple[int, int | None]:
        key = None if self._is_scanned else int(self.index.keys[position])
        return int(self.index.offsets[position]), key


class RelabelledDataset:
    """Records whose labels are those that a .lst gives for their ids."""

    classes: list[str] | None = None
    is_faces = False

    def __init__(self, records: RecordDataset, lst_path: StrPath) -> None:
        self._records, self._lst_path = records, os.fspath(lst_path)
        self._listing = read_listing(lst_path)
        self._order = np.argsort(self._listing.ids)
        self._ids = np.asarray(self._listing.ids)[self._order]

    def __len__(self) -> int:
        return len(self._records)

    def read(self, position: int) -> Sample:
        sample = self._records.read(position)
        found = min(int(self._ids.searchsorted(sample.id)), len(self._ids) - 1)
        if self._ids[found] != sample.id:
            raise LabelError(
                f"{self.location(position)}: '{self._lst_path}' has no line with index {sample.id}"
            )
        return sample._replace(labels=self._listing.labels(self._order[found]))

    def location(self, position: int) -> str:
        return self._records.location(position)


def _face_images(file: RecordFile, index: Index) -> Index | None:
    """The part of `index` that is images, if the file has InsightFace's layout.

    There, record 0 is a table of contents with no image, whose first label is one more than the
    last image's key. The records from that key on describe identities, and hold no image either.
    """
    keys, offsets = index
    for offset, is_listed in _contents_offsets(file, index):
        header = _bare_header(file, offset)
        if header is None or not header.flag or not (is_listed or header.id == 0):
            continue
        end = float(header.label[0])
        if not end.is_integer() or end < 2:
            continue
        # Past 2**24 keys, float32 rounds the label, and the records themselves must say.
        slack = float(np.spacing(header.label[0])) // 2
        is_image = (keys != 0) & (keys < end - slack)
        for doubtful in np.flatnonzero((keys >= end - slack) & (keys < end + slack)):
            is_image[doubtful] = _bare_header(file, int(offsets[doubtful])) is None
        # An ordinary record 0 that lost its image is followed by images, whatever its label.
        identities = offsets[~is_image & (keys != 0)]
        if is_listed and keys.max() < end - slack - 1:
            continue
        if all(_bare_header(file, int(at)) for at in (*identities[:1], *identities[-1:])):
            return Index(keys[is_image], offsets[is_image])
    return None


def _contents_offsets(file: RecordFile, index: Index) -> Iterator[tuple[int, bool]]:
    if len(listed := index.offsets[index.keys == 0]):
        yield int(listed[0]), True
        return
    # An index of the images alone leaves it out. It lies before them, or soon after.
    yield 0, False
    offset = int(index.offsets[-1])
    try:
        for _ in range(_RECORDS_SEARCHED):
            _, offset = file.locate(offset)
            yield offset, False
    except FormatError:
        return


def _bare_header(file: RecordFile, offset: int) -> IRHeader | None:
    """The header of a record that holds nothing else."""
    try:
        if file.locate(offset)[1] - offset > _MAX_BARE_BYTES:
            return None
        header, payload = unpack(file.read(offset)[0])
    except FormatError:
        return None
    return None if payload else header


class FileDataset:
    """The files that `listing` names, under `root`."""

    is_faces = False

    def __init__(
        self, root: StrPath, listing: Listing, lst_path: StrPath | None, classes: list[str] | None
    ) -> None:
        self.listing, self.classes = listing, classes
        self._root, self._absolute_root = os.fspath(root), os.path.abspath(root)
        self._lst_path = lst_path
        self.has_labels = bool(len(listing.labels(0)))

    def __len__(self) -> int:
        return len(self.listing)

    def read(self, position: int) -> Sample:
        with locate_errors(self, position):
            encoded = _read_file(self.path(position))
        return Sample(encoded, self.listing.labels(position), self.listing.ids[position])

    def path(self, position: int) -> str:
        """The file itself. A .lst from elsewhere may spell its slashes and accents otherwise."""
        path = self.listing.path(position)
        exact = os.path.join(self._absolute_root, path)
        if (path.isascii() and "\\" not in path) or os.path.exists(exact):
            return exact
        slashed = path.replace("\\", "/")
        spellings = (slashed, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD")))
        paths = (os.path.join(self._absolute_root, spelling) for spelling in spellings)
        return next(filter(os.path.exists, paths), exact)

    def given_path(self, position: int) -> str:
        """As it is listed, under the root as that was given."""
        return os.path.join(self._root, self.listing.path(position))

    def location(self, position: int) -> str:
        file = f"'{self.given_path(position)}'"
        if self._lst_path is None:
            return file
        return f"{line_location(self._lst_path, self.listing.lines[position])}, {file}"


def listed_files(lst_path: StrPath, root: StrPath | None) -> FileDataset:
    """The images of a .lst, whose paths start at `root` or else at its own folder."""
    root = os.path.dirname(lst_path) if root is None else root
    samples = FileDataset(root, read_listing(lst_path), lst_path, None)
    if not any(os.path.exists(samples.path(position)) for position in range(len(samples))):
        raise FormatError(
            f"{samples.location(0)}: there is no such file, nor any other that is listed. "
            "Give the folder at which the paths start as the root (--root, in a command)."
        )
    return samples


def open_records(
    rec: StrPath, idx: StrPath | None, lst: StrPath | None, *, past_damage: bool
) -> ImageDataset:
    """The images of a .rec, with the labels of any .lst, or else the classes that lie beside it."""
    records = RecordDataset(rec, idx, past_damage=past_damage)
    if lst:
        return RelabelledDataset(records, lst)
    records.classes = class_names.read_beside(rec)
    return records


def open_files(
    root: StrPath | Iterable[StrPath], lst: StrPath | None, classes: Sequence[str] | None
) -> FileDataset:
    """The images of whatever `ImageFolderIter` takes."""
    if not isinstance(root, (str, os.PathLike)):
        if lst or classes is not None:
            raise ValueError("a list of paths has no labels, so classes and a .lst cannot apply")
        return unlabelled_files(root)
    if not lst and not os.path.isfile(root):
        entries = _entries(root)
        is_flat = not any(map(_has_images, entries)) and any(_is_image(e.name) for e in entries)
        return unlabelled_folder(root) if is_flat else class_folders(root, classes)
    if classes is not None:
        raise ValueError("classes names folders, but a .lst gives its labels itself")
    files = listed_files(lst, root) if lst else listed_files(root, None)
    files.classes = class_names.read_beside(lst or root)
    return files


def unlabelled_files(paths: Iterable[StrPath], root: StrPath = "") -> FileDataset:
    listing = Listing()
    for number, path in enumerate(paths):
        listing.add(number, (), os.fspath(path))
    if not listing:
        raise ValueError("the list of paths is empty")
    return FileDataset(root, listing, None, None)


def unlabelled_folder(root: StrPath) -> FileDataset:
    """The images at any depth under `root`."""
    paths = [path.removeprefix("./") for path in _files(root, ".", frozenset())]
    if not (images := list(filter(_is_image, paths))):
        endings = ", ".join(_IMAGE_ENDINGS)
        raise FormatError(f"'{os.fspath(root)}' has no images: no file there ends in {endings}")
    others = [path for path in paths if not path.lower().endswith(_IMAGE_ENDINGS + _STRAY_ENDINGS)]
    _warn_of_passed_over(root, others, "lack")
    return unlabelled_files(images, root)


def class_folders(root: StrPath, classes: Sequence[str] | None = None) -> FileDataset:
    """The images at any depth under each folder of `root`, labelled by that folder's number."""
    entries = _entries(root)
    folders = {_composed(entry.name): entry for entry in entries if entry.is_dir()}
    names = list(folders) if classes is None else [_composed(name) for name in classes]
    label_of = {name: label for label, name in enumerate(names)}
    if isinstance(classes, str) or len(label_of) < len(names):
        raise ValueError(f"classes must be a list of distinct folder names, but is {classes!r}")
    if unknown := [name for name in folders if name not in label_of]:
        raise LabelError(f"'{os.fspath(root)}' has folders that classes lacks: {unknown[:10]}")

    listing = Listing()
    passed_over = [entry.name for entry in entries if not entry.is_dir() and _is_image(entry.name)]
    for name, folder in folders.items():
        for path in _files(folder, folder.name, frozenset([os.path.realpath(root)])):
            if _is_image(path):
                listing.add(len(listing), [label_of[name]], path)
            elif not path.lower().endswith(_STRAY_ENDINGS):
                passed_over.append(path)
    if not listing:
        raise FormatError(
            f"'{os.fspath(root)}' has no images in class folders. Expected a folder for each "
            f"class, such as 'cat/1.jpg', with files that end in {', '.join(_IMAGE_ENDINGS)}."
        )
    _warn_of_passed_over(root, passed_over, "lie in no class folder or lack")
    return FileDataset(root, listing, None, names)


def _warn_of_passed_over(root: StrPath, paths: Sequence[str], fault: str) -> None:
    if paths:
        warnings.warn(
            f"'{os.fspath(root)}': passed over {len(paths):,} file(s), such as '{paths[0]}', that "
            f"{fault} the ending of an image format that can be read",
            ModtrainWarning,
            stacklevel=4,
        )


def _has_images(entry: os.DirEntry[str]) -> bool:
    return entry.is_dir() and any(map(_is_image, _files(entry, "", frozenset())))


def _files(folder: StrPath, prefix: str, above: frozenset[str]) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in above:  # A link that leads in a circle.
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _files(entry, f"{prefix}/{entry.name}", above | {real})
        else:
            yield f"{prefix}/{entry.name}"


def _entries(folder: StrPath) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = [e for e in entries if not e.name.startswith(".") and e.name not in _STRAY_NAMES]
    return sorted(kept, key=lambda entry: _composed(entry.name))


def _composed(name: str) -> str:
    """macOS stores accents apart from their letters, which would sort the classes otherwise."""
    return unicodedata.normalize("NFC", name)


def _is_image(name: str) -> bool:
    return name.lower().endswith(_IMAGE_ENDINGS)


def _read_file(path: str) -> bytes:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise FormatError("this is not a file")
        if status.st_size > MAX_FILE_BYTES:
            raise FormatError(
                f"it has {status.st_size:,} bytes, over the {MAX_FILE_BYTES:,} allowed"
            )
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise FormatError(f"it cannot be read ({error.strerror})") from None
