"""Batches of images that are read and augmented one by one, in Python."""

import copy
import logging
import os
import random
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from .. import ndarray, recordio
from .._files import StrPath
from .._validation import part_of, whole_number
from ..errors import FormatError, LabelError, ModtrainWarning, ShapeError
from ..io import DataBatch, DataDesc, DataIter
from ..io.iterator import StateDict, check_kind, check_setup
from ..ndarray import NDArray
from ..recordio.listing import read_listing
from .augmenters import Augmenter
from .opencv import imdecode
from .recipe import CreateAugmenter

_ENDINGS = ("pad", "discard", "roll_over")
_LABEL_TYPES = ("float32", "float64", "int32", "int64")

Row = tuple[NDArray, Any]


class ImageIter(DataIter):
    """Batches from a .rec, a .lst, or an `imglist` of `[label(s), path]`.

    Each image goes through `aug_list`, or else `CreateAugmenter(data_shape, **kwargs)`. A subclass
    may replace any of the steps from `next_sample` to `postprocess_data`.
    """

    _sample_name = "the image"

    def __init__(
        self,
        batch_size: int,
        data_shape: Sequence[int],
        label_width: int = 1,
        path_imgrec: StrPath | None = None,
        path_imglist: StrPath | None = None,
        path_root: StrPath | None = None,
        path_imgidx: StrPath | None = None,
        shuffle: bool = False,
        part_index: int = 0,
        num_parts: int = 1,
        aug_list: list[Augmenter] | None = None,
        imglist: list[Any] | None = None,
        data_name: str = "data",
        label_name: str = "softmax_label",
        dtype: str = "float32",
        last_batch_handle: str = "pad",
        **kwargs: Any,
    ) -> None:
        super().__init__(whole_number("batch_size", batch_size, 1))
        self.check_data_shape(data_shape)
        if last_batch_handle not in _ENDINGS:
            raise ValueError(f"last_batch_handle must be one of {_ENDINGS}: {last_batch_handle!r}")
        if dtype not in _LABEL_TYPES:
            raise ValueError(f"dtype must be one of {_LABEL_TYPES}, but is {dtype!r}")
        if aug_list is not None and kwargs:
            message = f"{', '.join(kwargs)} have no effect, since aug_list is given"
            warnings.warn(message, ModtrainWarning, stacklevel=2)
        self.auglist = CreateAugmenter(data_shape, **kwargs) if aug_list is None else aug_list
        self.data_shape, self.label_width = tuple(data_shape), label_width
        self.shuffle, self.last_batch_handle, self.path_root = shuffle, last_batch_handle, path_root
        self.provide_data = [DataDesc(data_name, (batch_size, *data_shape))]
        label_shape = (batch_size, label_width) if label_width > 1 else (batch_size,)
        self.provide_label = [DataDesc(label_name, label_shape)]

        self.imglist: Any = _listed(path_imglist, imglist, dtype)
        self.imgrec: Any = None
        self.imgidx: Any = None
        if path_imgrec and path_imgidx:
            self.imgrec = recordio.MXIndexedRecordIO(path_imgidx, path_imgrec, "r")
            self.imgidx = list(self.imgrec.keys)
        elif path_imgrec and (shuffle or num_parts > 1):
            raise ValueError("shuffle and num_parts need path_imgidx; ImageRecordIter does not")
        elif path_imgrec:
            self.imgrec = recordio.MXRecordIO(path_imgrec, "r")
        elif self.imglist is None:
            raise ValueError("ImageIter needs path_imgrec, path_imglist or imglist")
        self.seq: Any = self.imgidx if path_imgrec else list(self.imglist)
        if self.seq is not None:
            self.seq = self.seq[part_of(len(self.seq), num_parts, part_index)]
        self.num_image = None if self.seq is None else len(self.seq)

        self._carried: list[Row] = []
        self.reset()

    def reset(self) -> None:
        """Begin the next epoch, with any rows that were rolled over."""
        if self.shuffle:
            random.shuffle(self.seq)
        self._rewind()
        self._is_over = False

    def hard_reset(self) -> None:
        """Begin an epoch, without rows that were rolled over."""
        self._carried = []
        self.reset()

    def next(self) -> DataBatch:
        if self._is_over:
            raise StopIteration
        rows, self._carried = self._filled(self._carried), []
        pad = self.batch_size - len(rows)
        self._is_over = pad > 0
        if pad and self.last_batch_handle == "roll_over":
            self._carried = rows
        if pad and (not rows or self.last_batch_handle != "pad"):
            raise StopIteration
        if pad:
            self._rewind()
            rows = self._filled(rows)

        data, label = (ndarray.empty(d[0][1]) for d in (self.provide_data, self.provide_label))
        for row in range(self.batch_size):
            data[row], label[row] = rows[row % len(rows)]
        return DataBatch([data], [label], pad=pad)

    def state_dict(self) -> StateDict:
        """The epoch's order and the position in it. Augmenters draw from the global generators."""
        return {
            "kind": "ImageIter",
            "setup": self._state_setup(),
            "order": self._seq_ranks.copy() if self.shuffle else None,
            "cur": self.cur,
            "is_over": self._is_over,
            "carried": copy.deepcopy(self._carried),
        }

    def load_state_dict(self, state: StateDict) -> None:
        check_kind(self, state, "ImageIter")
        check_setup(self, state["setup"], self._state_setup())
        self._rewind()
        if self.seq is None:
            for _ in range(state["cur"]):  # A record file without an index cannot seek.
                self.imgrec.read()
        elif self.shuffle:
            self.seq = np.sort(self.seq)[state["order"]].tolist()
        self.cur, self._is_over = state["cur"], state["is_over"]
        self._carried = copy.deepcopy(state["carried"])

    def next_sample(self) -> tuple[Any, bytes]:
        """The next image's label and encoded bytes. Raises `StopIteration` after the last."""
        if self.seq is not None and self.cur >= len(self.seq):
            raise StopIteration
        key = self.cur if self.seq is None else self.seq[self.cur]
        self.cur += 1
        if self.imgrec is None:
            label, name = self.imglist[key]
            self._sample_name = f"'{name}'"
            return label, self.read_image(name)
        record = self.imgrec.read() if self.seq is None else self.imgrec.read_idx(key)
        if record is None:
            raise StopIteration
        self._sample_name = f"'{self.imgrec.uri}', record {key}"
        header, encoded = recordio.unpack(record)
        if self.imglist is None:
            return header.label, encoded
        if (listed := self.imglist.get(header.id if self.seq is None else key)) is None:
            raise LabelError(f"{self._sample_name}: the list of images has no line for it")
        return listed[0], encoded

    def read_image(self, fname: str) -> bytes:
        """The bytes of a listed file."""
        with open(os.path.join(self.path_root or "", fname), "rb") as file:
            return file.read()

    def imdecode(self, s: bytes) -> NDArray:
        """The pixels in a file's bytes."""
        try:
            return imdecode(s)
        except FormatError as error:
            raise FormatError(f"{self._sample_name}: {error}") from None

    def check_valid_image(self, data: NDArray) -> None:
        """A subclass raises a `RuntimeError` here to have a decoded image passed over."""

    def augmentation_transform(self, data: NDArray) -> NDArray:
        """An image after all augmenters."""
        for augmenter in self.auglist:
            data = augmenter(data)
        return data

    def postprocess_data(self, datum: NDArray) -> NDArray:
        """From (height, width, channels) to (channels, height, width)."""
        return ndarray.moveaxis(datum, 2, 0)

    def check_data_shape(self, data_shape: Sequence[int]) -> None:
        """Refuse a shape that is not (channels, height, width)."""
        if len(data_shape) != 3 or data_shape[0] != 3:
            raise ShapeError(f"data_shape must be (3, height, width), but is {data_shape}")

    def _state_setup(self) -> StateDict:
        return {
            "number of samples": self.seq and len(self.seq),
            "batch size": self.batch_size,
            "shuffle": bool(self.shuffle),
            "last_batch_handle": self.last_batch_handle,
        }

    @cached_property
    def _seq_ranks(self) -> np.ndarray:
        """The rank of each key in `seq`. `PrefetchingIter` asks for it after every batch."""
        return np.argsort(np.argsort(self.seq))

    def _rewind(self) -> None:
        vars(self).pop("_seq_ranks", None)
        self.cur = 0
        if self.imgrec is not None and self.seq is None:
            self.imgrec.reset()

    def _filled(self, rows: list[Row], count: int | None = None) -> list[Row]:
        """`rows` and the next ones, up to a batch or `count`, or to the end of the epoch."""
        while len(rows) < (count or self.batch_size) and (sample := self._next_or_none()):
            image = self.imdecode(sample[1])
            try:
                self.check_valid_image(image)
            except RuntimeError as error:
                logging.debug("Passing over %s: %s", self._sample_name, error)
                continue
            if row := self._prepared(image, sample[0]):
                rows.append(row)
        return rows

    def _next_or_none(self) -> tuple[Any, bytes] | None:
        try:
            return self.next_sample()
        except StopIteration:
            return None

    def _prepared(self, image: NDArray, label: Any) -> Row | None:
        """None passes the image over."""
        return self._row(self.postprocess_data(self.augmentation_transform(image)), label)

    def _row(self, image: NDArray, label: Any) -> Row:
        if image.shape != (expected := tuple(self.provide_data[0][1][1:])):
            raise ShapeError(
                f"{self._sample_name}: the augmenters give shape {image.shape}, but {expected} is "
                "expected. End them with a crop or a resize."
            )
        if (count := np.size(label)) != np.prod(self.provide_label[0][1][1:]):
            raise LabelError(
                f"{self._sample_name} has {count} label(s), but label_width is {self.label_width}"
            )
        return image, label


def _listed(path: StrPath | None, entries: list[Any] | None, dtype: str) -> dict[Any, Any] | None:
    """Each image's labels and file name, under the key that MXNet gives it."""
    if path:
        listing = read_listing(path)
        lines = [(key, listing.labels(n), listing.path(n)) for n, key in enumerate(listing.ids)]
    elif entries is not None:
        lines = [(str(n), labels, name) for n, (*labels, name) in enumerate(entries, 1)]  # type: ignore[misc]
    else:
        return None
    return {key: (ndarray.array(np.ravel(label), dtype=dtype), name) for key, label, name in lines}
