"""Datasets of (image, label). An image is a uint8 array of (height, width, channels).

The standard sets are read from `root`, by default under ~/.mxnet/datasets, and are downloaded to
there if their files are absent. A `transform(image, label)` applies to each sample.
"""

import os
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from .... import _download, image, ndarray, recordio
from ...._files import StrPath
from ....errors import FormatError
from ....io.images.datasets import class_folders
from ....io.mnist import read_idx_file
from ..dataset import Dataset, RecordFileDataset

Transform = Callable[[Any, Any], Any] | None

_CIFAR_PIXELS = 3 * 32 * 32


def _transformed(transform: Transform, pixels: Any, label: Any) -> Any:
    return (pixels, label) if transform is None else transform(pixels, label)


class _InMemory(Dataset):
    _name: ClassVar[str]

    def __init__(self, root: StrPath | None, train: bool, transform: Transform) -> None:
        folder = Path(root or _download.home("datasets", self._name)).expanduser()
        pixels, labels = self._read(folder, train)
        self._data, self._label = ndarray.array(pixels, dtype=np.uint8), labels.astype(np.int32)
        self._transform = transform

    def __getitem__(self, idx: Any) -> Any:
        return _transformed(self._transform, self._data[idx], self._label[idx])

    def __len__(self) -> int:
        return len(self._label)

    def _read(self, folder: Path, train: bool) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError

    def _fetched(self, path: Path) -> Path:
        return _download.on_disk(
            _download.gluon_url(f"gluon/dataset/{self._name}/{path.name}"), path
        )


class MNIST(_InMemory):
    """Handwritten digits of 28 by 28, from the four idx files, gzipped or not."""

    _name = "mnist"

    def __init__(
        self, root: StrPath | None = None, train: bool = True, transform: Transform = None
    ) -> None:
        super().__init__(root, train, transform)

    def _read(self, folder: Path, train: bool) -> tuple[np.ndarray, np.ndarray]:
        def read(role: str, ndim: int) -> np.ndarray:
            path = folder / f"{'train' if train else 't10k'}-{role}-idx{ndim}-ubyte"
            path = path if path.exists() else self._fetched(path.with_suffix(".gz"))
            return read_idx_file(path, role, ndim)

        return read("images", 3)[..., None], read("labels", 1)


class FashionMNIST(MNIST):
    """Zalando's clothes, in MNIST's format."""

    _name = "fashion-mnist"


class CIFAR10(_InMemory):
    """Photos of 32 by 32 in ten classes, from the binary version's files or its archive."""

    _name, _archive = "cifar10", "cifar-10-binary.tar.gz"
    _files: ClassVar = {
        True: [f"data_batch_{n}.bin" for n in range(1, 6)],
        False: ["test_batch.bin"],
    }
    _labels, _label_column = 1, 0

    def __init__(
        self, root: StrPath | None = None, train: bool = True, transform: Transform = None
    ) -> None:
        super().__init__(root, train, transform)

    def _read(self, folder: Path, train: bool) -> tuple[np.ndarray, np.ndarray]:
        content = b"".join(self._contents(folder, self._files[bool(train)]))
        if not content or len(content) % (width := self._labels + _CIFAR_PIXELS):
            raise FormatError(f"the CIFAR files in '{folder}' are truncated: fetch them again")
        rows = np.frombuffer(content, np.uint8).reshape(-1, width)
        pixels = rows[:, self._labels :].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        return pixels, rows[:, self._label_column]

    def _contents(self, folder: Path, names: list[str]) -> list[bytes]:
        found = {path.name: path for path in (*folder.glob("*/*.bin"), *folder.glob("*.bin"))}
        if found.keys() >= set(names):
            return [found[name].read_bytes() for name in names]
        path = self._fetched(folder / self._archive)
        try:
            with tarfile.open(path) as archive:
                members = {os.path.basename(member.name): member for member in archive}
                return [archive.extractfile(members[name]).read() for name in names]  # type: ignore[union-attr]
        except (tarfile.TarError, EOFError, KeyError) as error:
            raise FormatError(f"'{path}' is damaged, or lacks {names}: fetch it again") from error


class CIFAR100(CIFAR10):
    """As `CIFAR10`, in 20 coarse classes, or with `fine_label` in 100."""

    _name, _archive = "cifar100", "cifar-100-binary.tar.gz"
    _files: ClassVar = {True: ["train.bin"], False: ["test.bin"]}
    _labels = 2

    def __init__(
        self,
        root: StrPath | None = None,
        fine_label: bool = False,
        train: bool = True,
        transform: Transform = None,
    ) -> None:
        self._label_column = int(fine_label)
        super().__init__(root, train, transform)


class ImageRecordDataset(RecordFileDataset):
    """The images of a .rec file, whose .idx lies beside it: in RGB, or grey if `flag` is 0."""

    def __init__(self, filename: StrPath, flag: int = 1, transform: Transform = None) -> None:
        super().__init__(filename)
        self._flag, self._transform = flag, transform

    def __getitem__(self, idx: Any) -> Any:
        header, encoded = recordio.unpack(super().__getitem__(idx))
        return _transformed(self._transform, image.imdecode(encoded, self._flag), header.label)


class ImageFolderDataset(Dataset):
    """The images under `root`, which has a folder for each class: in RGB, or grey if `flag` is 0.

    `synsets` lists the classes by label, and `items` each image's path and label.
    """

    def __init__(self, root: StrPath, flag: int = 1, transform: Transform = None) -> None:
        files = class_folders(os.path.expanduser(root))
        self.synsets = files.classes
        self.items = [(files.path(n), int(files.listing.labels(n)[0])) for n in range(len(files))]
        self._flag, self._transform = flag, transform

    def __getitem__(self, idx: Any) -> Any:
        path, label = self.items[idx]
        return _transformed(self._transform, image.imread(path, self._flag), label)

    def __len__(self) -> int:
        return len(self.items)
