"""Batches from files in the format of MNIST."""

from __future__ import annotations

import gzip
import logging
import math
import os
import struct
import zlib
from typing import Any

import numpy as np

from .._files import StrPath, open_to_read
from .._validation import part_of, whole_number
from ..batch.data_batch import DataDesc
from ..errors import FormatError
from .arguments import parsing_strings
from .iterator import HostBatch, SingleInputIter, StateDict, batch_at, output_type

_GZIP_MAGIC = b"\x1f\x8b"
_UNSIGNED_BYTES = b"\0\0\x08"
_PIXEL_SCALE = np.float32(1 / 256)  # MXNet's, though the brightest pixel is 255.


class MNISTIter(SingleInputIter):
    """Batches from an image file and a label file in MNIST's format, plain or gzipped.

    Pixels are divided by 256. `shuffle` draws one order from `seed` and keeps it for every epoch.
    The last batch is filled up, with the filler counted in `pad`. `prefetch_buffer`, `ctx`,
    `data_shape` and `input_shape` are accepted from MXNet scripts and have no effect.
    """

    @parsing_strings
    def __init__(
        self,
        *,
        image: StrPath = "./train-images-idx3-ubyte",
        label: StrPath = "./train-labels-idx1-ubyte",
        batch_size: int = 128,
        shuffle: bool = True,
        flat: bool = False,
        seed: int = 0,
        silent: bool = False,
        num_parts: int = 1,
        part_index: int = 0,
        dtype: Any = None,
        data_name: str = "data",
        label_name: str = "softmax_label",
        prefetch_buffer: int = 4,
        ctx: str = "gpu",
        data_shape: Any = None,
        input_shape: Any = None,
    ) -> None:
        batch_size = whole_number("batch_size", batch_size, 1)
        self._dtype = output_type(dtype, ("float32", "float16", "float64"))
        images, labels = read_idx_file(image, "images", 3), read_idx_file(label, "labels", 1)
        if len(images) != len(labels):
            raise FormatError(
                f"'{os.fspath(image)}' has {len(images)} images, but '{os.fspath(label)}' has "
                f"{len(labels)} labels. Are they from the same set?"
            )
        self._images = images.reshape(len(images), -1) if flat else images[:, np.newaxis]
        self._labels = labels.astype(np.float32)
        self._part = part_of(len(images), num_parts, part_index)
        self._draw_order(int(seed) % 2**32 if shuffle else None)
        shape = (batch_size, *self._images.shape[1:])
        super().__init__(
            DataDesc(data_name, shape, self._dtype),
            DataDesc(label_name, (batch_size,)),
            len(self._order),
        )
        self._setup |= {
            "number of samples": len(images),
            "number of parts": int(num_parts),
            "shuffle": bool(shuffle),
        }
        if not silent:
            logging.getLogger(__name__).info(
                "MNISTIter: %d images from %s, in batches of %s", len(self._order), image, shape
            )

    def _get_state(self) -> StateDict:
        return {**super()._get_state(), "seed": self._seed}

    def _set_state(self, state: StateDict) -> bool:
        if fits := super()._set_state(state):
            self._draw_order(state["seed"])
        return fits

    def _draw_order(self, seed: int | None) -> None:
        self._seed = seed
        self._order = np.arange(self._part.start, self._part.stop)
        if seed is not None:
            np.random.RandomState(seed).shuffle(self._order)

    def _read(self, start: int) -> HostBatch:
        rows, pad = batch_at(self._order, start, self.batch_size)
        data = np.multiply(self._images.take(rows, 0), _PIXEL_SCALE, dtype=self._dtype)
        return HostBatch(data, self._labels.take(rows), rows.astype(np.uint64), pad)


def read_idx_file(path: StrPath, role: str, ndim: int) -> np.ndarray:
    name = os.fspath(path)
    content = _read_bytes(name)
    magic, header_size = _UNSIGNED_BYTES + bytes([ndim]), 4 + 4 * ndim
    if len(content) < header_size or not content.startswith(magic):
        raise FormatError(
            f"'{name}' is not an MNIST file of {role}: expected a header of {header_size} bytes "
            f"that starts with {magic.hex(' ')}, but its {len(content)} bytes start with "
            f"{content[:4].hex(' ') or 'nothing'}"
        )
    shape = struct.unpack_from(f">{ndim}I", content, len(magic))
    claimed, found = math.prod(shape), len(content) - header_size
    if found != claimed:
        raise FormatError(
            f"'{name}' is {'truncated' if found < claimed else 'damaged'}: {role} of shape {shape} "
            f"take {claimed} bytes, but {found} follow the header. Download it again."
        )
    if claimed == 0:
        raise FormatError(f"'{name}' holds no {role}: its header gives the shape {shape}")
    return np.frombuffer(content, np.uint8, offset=header_size).reshape(shape)


def _read_bytes(name: str) -> bytes:
    with open_to_read(name) as file:
        content = file.read()
    if not content.startswith(_GZIP_MAGIC):
        return content
    try:
        return gzip.decompress(content)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise FormatError(
            f"'{name}' is a truncated or damaged gzip file ({error}). Download it again."
        ) from error
