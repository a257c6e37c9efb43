"""Data sets for scripts. Files that are on disk are used, and others are downloaded."""

import bz2
import gzip
import os
import shutil
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from .. import _download
from .._files import StrPath, atomic_write
from ..io import MNISTIter
from ..io.mnist import read_idx_file

_DATA_URL = "http://data.mxnet.io/mxnet/data/"
_MNIST_FILES = {
    "train_data": "train-images-idx3-ubyte",
    "train_label": "train-labels-idx1-ubyte",
    "test_data": "t10k-images-idx3-ubyte",
    "test_label": "t10k-labels-idx1-ubyte",
}


def download(
    url: str,
    fname: StrPath | None = None,
    dirname: StrPath | None = None,
    overwrite: bool = False,
    retries: int = 5,
) -> str:
    """Fetch `url` as `fname` in `dirname`, unless that file is there, and return its path."""
    path = os.path.join(dirname or "", fname or _download.file_name(url))
    if overwrite or not os.path.exists(path):
        _download.fetch(url, path, retries=retries)
    return path


def get_mnist() -> dict[str, np.ndarray]:
    """ "train_data" and "test_data", of (N, 1, 28, 28) from 0 to 1; "train_label" and "test_label".

    The files may lie here, in `data`, or where Gluon keeps them, gzipped or not.
    """

    def read(key: str, name: str) -> np.ndarray:
        if key.endswith("label"):
            return read_idx_file(_mnist_file(name, "."), "labels", 1).astype(np.int8)
        return read_idx_file(_mnist_file(name, "."), "images", 3)[:, None].astype(np.float32) / 255

    return {key: read(key, name) for key, name in _MNIST_FILES.items()}


def get_mnist_ubyte() -> None:
    """Make sure that the folder `data` has MNIST's four files, unzipped."""
    for name in _MNIST_FILES.values():
        if not (target := Path("data", name)).exists():
            source = _mnist_file(name, "data")
            target.parent.mkdir(exist_ok=True)
            with (gzip.open if source.suffix == ".gz" else open)(source, "rb") as file:
                _copy(file, target)


def get_mnist_iterator(
    batch_size: int, input_shape: tuple[int, ...], num_parts: int = 1, part_index: int = 0
) -> tuple[MNISTIter, MNISTIter]:
    """Iterators for training and validation. Images are flat unless `input_shape` has 3 axes."""
    images, labels, test_images, test_labels = (
        _mnist_file(n, "data") for n in _MNIST_FILES.values()
    )

    def iterator(image: Path, label: Path) -> MNISTIter:
        part = {"num_parts": num_parts, "part_index": part_index}
        flat = len(input_shape) != 3
        return MNISTIter(image=image, label=label, batch_size=batch_size, flat=flat, **part)  # type: ignore[arg-type]

    return iterator(images, labels), iterator(test_images, test_labels)


def get_mnist_pkl() -> None:
    """Make sure that `data/mnist.pkl.gz` is there."""
    download("http://deeplearning.net/data/mnist/mnist.pkl.gz", dirname="data")


def get_cifar10() -> None:
    """Make sure that `data/cifar` has `train.rec` and `test.rec`."""
    if not all(Path("data/cifar", name).exists() for name in ("train.rec", "test.rec")):
        _unzip(download(f"{_DATA_URL}cifar10.zip", dirname="data"), "data")


def get_zip_data(data_dir: StrPath, url: str, data_origin_name: str) -> None:
    """Unless the archive `data_origin_name` is in `data_dir`, fetch it and unpack it there."""
    if not (path := Path(data_dir, data_origin_name)).exists():
        _unzip(download(url, path), data_dir)


def get_bz2_data(data_dir: StrPath, data_name: str, url: str, data_origin_name: str) -> None:
    """Unless `data_name` is in `data_dir`, fetch `data_origin_name` and decompress it to that."""
    if not (target := Path(data_dir, data_name)).exists():
        with bz2.open(download(url, data_origin_name, data_dir)) as file:
            _copy(file, target)


def _mnist_file(name: str, folder: str) -> Path:
    """The first on disk, or else one that is fetched into `folder`."""
    folders = (folder, ".", "data", _download.home("datasets", "mnist"))
    paths = (Path(each, name + ending) for each in folders for ending in ("", ".gz"))
    url = _download.gluon_url(f"gluon/dataset/mnist/{name}.gz")
    return _download.on_disk(url, next(filter(Path.exists, paths), Path(folder, f"{name}.gz")))


def _copy(source: Any, target: Path) -> None:
    with atomic_write(target) as file:
        shutil.copyfileobj(source, file)


def _unzip(archive: StrPath, folder: StrPath) -> None:
    with zipfile.ZipFile(archive) as members:
        members.extractall(folder)
