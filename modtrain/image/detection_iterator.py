"""Batches of images with their objects, read and augmented one by one in Python."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from .._files import StrPath
from ..batch.rows import split_rows
from ..context import as_context
from ..errors import LabelError, ModtrainWarning, ShapeError
from ..io import DataBatch, DataDesc
from ..io.images.boxes import objects_of
from ..ndarray import NDArray
from .detection import CreateDetAugmenter, DetAugmenter, DetBorrowAug
from .iterator import ImageIter, Row

_GREEN = (0, 255, 0)


class ImageDetIter(ImageIter):
    """An `ImageIter` whose labels are (objects, values), with rows of -1 after an image's own.

    A stored label is its header's width, an object's width, the header's rest, and the objects.
    An image without a valid object is passed over, with a warning. `aug_list` holds
    `DetAugmenter`s, by default `CreateDetAugmenter(data_shape, **kwargs)`. With a list as
    `context`, each step yields a list with a `DataBatch` for each device.
    """

    auglist: list[Any]

    def __init__(
        self,
        batch_size: int,
        data_shape: Sequence[int],
        path_imgrec: StrPath | None = None,
        path_imglist: StrPath | None = None,
        path_root: StrPath | None = None,
        path_imgidx: StrPath | None = None,
        shuffle: bool = False,
        part_index: int = 0,
        num_parts: int = 1,
        aug_list: list[DetAugmenter] | None = None,
        imglist: list[Any] | None = None,
        data_name: str = "data",
        label_name: str = "label",
        last_batch_handle: str = "pad",
        *,
        context: Any = None,
        **kwargs: Any,
    ) -> None:
        if aug_list is None:
            aug_list, kwargs = CreateDetAugmenter(data_shape, **kwargs), {}
        sources = path_imgrec, path_imglist, path_root, path_imgidx, shuffle, part_index, num_parts
        names = data_name, label_name, "float32", last_batch_handle
        super().__init__(batch_size, data_shape, 1, *sources, aug_list, imglist, *names, **kwargs)  # type: ignore[arg-type]
        self._context = context
        self.label_shape = self._estimate_label_shape()
        self.provide_label = [DataDesc(label_name, (batch_size, *self.label_shape))]

    def next(self) -> Any:
        batch = super().next()
        if not isinstance(self._context, (list, tuple)):
            return (
                batch if self._context is None else _part(batch, 0, self.batch_size, self._context)
            )
        ends = accumulate(split_rows(self.batch_size, (1,) * len(self._context)), initial=0)
        return [
            _part(batch, *rows, c) for rows, c in zip(pairwise(ends), self._context, strict=True)
        ]

    def augmentation_transform(self, data: NDArray, label: np.ndarray) -> Any:  # type: ignore[override]
        for augmenter in self.auglist:
            data, label = augmenter(data, label)
        return data, label

    def reshape(self, data_shape: Any = None, label_shape: Any = None) -> None:
        """Give batches of another (channels, height, width), or with room for more objects."""
        if data_shape is not None:
            self.check_data_shape(data_shape)
            for step in self.auglist:
                resizer: Any = step.augmenter if isinstance(step, DetBorrowAug) else None
                if getattr(resizer, "size", None) == self.data_shape[:0:-1]:
                    resizer.size = tuple(data_shape[:0:-1])
            self.data_shape = tuple(data_shape)
            self.provide_data = [DataDesc(self.provide_data[0][0], (self.batch_size, *data_shape))]
        if label_shape is not None:
            self.check_label_shape(label_shape)
            self.label_shape = tuple(label_shape)
            self.provide_label = [
                DataDesc(self.provide_label[0][0], (self.batch_size, *label_shape))
            ]

    def check_label_shape(self, label_shape: Sequence[int]) -> None:
        """Refuse a shape that has no room for the labels."""
        objects, width = self.label_shape
        if len(label_shape) != 2 or label_shape[0] < objects or label_shape[1] != width:
            raise ShapeError(f"labels of shape {self.label_shape} do not fit into {label_shape}")

    def sync_label_shape(self, it: ImageDetIter, verbose: bool = False) -> ImageDetIter:
        """Give this iterator and `it` room for the same number of objects, and return `it`."""
        shape = (max(self.label_shape[0], it.label_shape[0]), self.label_shape[1])
        for each in (it, self):
            each.reshape(label_shape=shape)
        if verbose:
            logging.info("Both iterators now have labels of shape %s", shape)
        return it

    def draw_next(
        self,
        color: Sequence[int] | None = None,
        thickness: int = 2,
        mean: Any = None,
        std: Any = None,
        clip: bool = True,
        waitKey: int | None = None,
        window_name: str = "draw_next",
        id2labels: dict[int, str] | None = None,
    ) -> Iterator[np.ndarray]:
        """The epoch's remaining images, augmented and with their boxes drawn in, as BGR uint8.

        `mean` and `std` undo a normalisation. With `waitKey`, each is also shown for that many ms.
        """
        import cv2

        restore = CreateDetAugmenter(self.data_shape, mean=mean, std=std)[-1].augmenter  # type: ignore[attr-defined]
        while rows := self._filled([], 1):
            (image, objects), sides = rows[0], self.data_shape[:0:-1] * 2
            pixels = image.asnumpy().transpose(1, 2, 0)
            pixels = pixels if std is None else pixels * restore.std.asnumpy()
            pixels = pixels if mean is None else pixels + restore.mean.asnumpy()
            canvas = (pixels.clip(0, 255) if clip else pixels)[..., ::-1].astype(
                np.uint8, order="C"
            )
            for kind, *box in objects[objects[:, 0] >= 0, :5]:
                left, top, right, bottom = (np.array(box) * sides).astype(int).tolist()
                cv2.rectangle(canvas, (left, top), (right, bottom), color or _GREEN, thickness)
                if text := (id2labels or {}).get(int(kind)):
                    cv2.putText(canvas, text, (left + 4, top + 14), 0, 0.45, color or _GREEN)
            if waitKey is not None:
                cv2.imshow(window_name, canvas)
                cv2.waitKey(waitKey)
            yield canvas

    def _prepared(self, image: NDArray, label: Any) -> Row | None:
        if not len(objects := self._parse_label(label)):
            return None
        image, objects = self.augmentation_transform(image, objects)
        if len(objects) > self.label_shape[0]:
            raise LabelError(
                f"{self._sample_name} has {len(objects)} objects, but the labels have room for "
                f"{self.label_shape[0]}: call reshape(label_shape=...)"
            )
        padded = np.full(self.label_shape, -1, np.float32)
        padded[: len(objects)] = objects
        return self._row(self.postprocess_data(image), padded)

    def _parse_label(self, label: Any) -> np.ndarray:
        """The objects whose boxes have an area."""
        try:
            objects = objects_of(np.array(label, np.float32).ravel())
        except LabelError as error:
            raise LabelError(f"{self._sample_name}: {error}") from None
        return objects[(objects[:, 3:5] > objects[:, 1:3]).all(1)]

    def _estimate_label_shape(self) -> tuple[int, ...]:
        shapes = []
        self.reset()  # As in MXNet, so that a seeded shuffle is the same.
        while sample := self._next_or_none():
            shapes.append(self._parse_label(sample[0]).shape)
        self.reset()
        counts, widths = zip(*shapes, strict=True) if shapes else ((0,), ())
        if not max(counts) or len(set(widths)) > 1:
            raise LabelError(
                f"the images need valid objects of one width, but have {sum(counts)}, of the "
                f"widths {sorted(set(widths))}"
            )
        if 0 in counts:
            message = f"{counts.count(0)} image(s) have no valid object, and are passed over"
            warnings.warn(message, ModtrainWarning, stacklevel=3)
        return max(counts), widths[0]


def _part(batch: Any, start: int, end: int, context: Any) -> DataBatch:
    data, label = (
        each[0][start:end].copyto(as_context(context)) for each in (batch.data, batch.label)
    )
    real = len(batch.data[0]) - (batch.pad or 0)
    return DataBatch([data], [label], pad=end - min(max(real, start), end))
