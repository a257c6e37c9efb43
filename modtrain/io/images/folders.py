"""Images as files of their own: in a folder for each class, or listed in a .lst."""

from __future__ import annotations

import os
import stat
import unicodedata
import warnings
from collections.abc import Iterator, Sequence

from ..._files import StrPath, line_location
from ...errors import FormatError, LabelError, ModtrainWarning
from ...recordio.listing import Listing, read_listing
from .samples import Sample, naming

MAX_FILE_BYTES = 2**29

_IMAGE_ENDINGS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp"),
    *(".tif", ".tiff", ".pbm", ".pgm", ".ppm", ".pnm"),
)
_STRAY_ENDINGS = (".db", ".ini", ".txt", ".md", ".csv", ".json", ".xml", ".lst", ".rec", ".idx")
_STRAY_NAMES = {"__MACOSX", "__pycache__", "@eaDir", "Icon\r", "LICENSE", "README"}


class FileSamples:
    """The files that `listing` names, under `root`. `classes` is known for folders alone."""

    is_faces = False

    def __init__(
        self, root: StrPath, listing: Listing, lst_path: StrPath | None, classes: list[str] | None
    ) -> None:
        self.listing, self.classes = listing, classes
        self._root, self._absolute_root = os.fspath(root), os.path.abspath(root)
        self._lst_path = lst_path

    def __len__(self) -> int:
        return len(self.listing)

    def read(self, position: int) -> Sample:
        with naming(self, position):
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

    def place(self, position: int) -> str:
        file = f"'{os.path.join(self._root, self.listing.path(position))}'"
        if self._lst_path is None:
            return file
        return f"{line_location(self._lst_path, self.listing.lines[position])}, {file}"


def listed_files(lst_path: StrPath, root: StrPath | None) -> FileSamples:
    """The images of a .lst, whose paths start at `root` or else at its own folder."""
    root = os.path.dirname(lst_path) if root is None else root
    samples = FileSamples(root, read_listing(lst_path), lst_path, None)
    if not any(os.path.exists(samples.path(position)) for position in range(len(samples))):
        raise FormatError(
            f"{samples.place(0)}: there is no such file, nor any other that is listed. "
            "Give the folder at which the paths start as the root (--root, in a command)."
        )
    return samples


def class_folders(root: StrPath, classes: Sequence[str] | None = None) -> FileSamples:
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
    if passed_over:
        warnings.warn(
            f"'{os.fspath(root)}': passed over {len(passed_over):,} file(s), such as "
            f"'{passed_over[0]}', that lie in no class folder or lack the ending of an image "
            "format that can be read",
            ModtrainWarning,
            stacklevel=3,
        )
    return FileSamples(root, listing, None, names)


def _files(folder: os.DirEntry[str], prefix: str, above: frozenset[str]) -> Iterator[str]:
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
