"""Batches for detection from a RecordIO file, on the native loader's threads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from random import Random
from typing import Any, ClassVar

import numpy as np

from ..._files import StrPath
from ...errors import LabelError
from ..arguments import parsing_strings
from . import options
from .boxes import RandomCrop, objects_of, seen_from
from .datasets import SAMPLE_ERRORS, ImageDataset, locate_errors, open_records
from .decode import EncodedImage
from .iterators import ImagePipeline
from .loader import BatchLoader
from .normaliser import Normaliser

# A batch's label starts with the image's channels, rows and columns, and the label's own length.
_PREFIX = 4

# A canvas that is larger by less is not worth making.
_LEAST_PADDING = 1.05

_HLS_LIMITS = (180, 255, 255)


@dataclass(frozen=True)
class DetectionTransform:
    """From an encoded image and its objects to pixels of `size`, and the objects that are left.

    The fields after `crop` are MXNet's arguments, in the order in which they apply.
    """

    size: tuple[int, int]
    crop: RandomCrop
    resize: int = -1
    random_hue_prob: float = 0
    max_random_hue: float = 0
    random_illumination_prob: float = 0
    max_random_illumination: float = 0
    random_saturation_prob: float = 0
    max_random_saturation: float = 0
    random_contrast_prob: float = 0
    max_random_contrast: float = 0
    rand_mirror_prob: float = 0
    rand_pad_prob: float = 0
    max_pad_scale: float = 1
    fill_value: int = 127
    resize_mode: str = "force"
    inter_method: int = 1
    label_pad_value: float = -1

    def __post_init__(self) -> None:
        if self.resize_mode not in ("force", "shrink", "fit"):
            raise ValueError(f"resize_mode is 'force', 'shrink' or 'fit', not {self.resize_mode!r}")
        if self.inter_method not in (*range(5), 9, 10):
            raise ValueError(f"inter_method must be 0 to 4, 9 or 10, but is {self.inter_method}")

    def __call__(
        self, encoded: bytes, objects: np.ndarray, random: Random, channels: int
    ) -> tuple[np.ndarray, np.ndarray]:
        image = EncodedImage(encoded, channels).pixels()
        if self.resize > 0:
            sides = image.shape[:2]
            image = self._resized(
                image, [side * self.resize // min(sides) for side in sides], random
            )
        image = self._recoloured(image, random)
        if random.random() < self.rand_mirror_prob:
            image, objects = image[:, ::-1], objects.copy()
            objects[:, [1, 3]] = 1 - objects[:, [3, 1]]
        if random.random() < self.rand_pad_prob:
            image, objects = self._padded(image, objects, random)
        rows, columns = image.shape[:2]
        if cropped := self.crop(objects, columns / rows, random):
            window, objects = cropped
            left, top, right, bottom = (window * ((columns, rows) * 2)).astype(int)
            image = image[top : max(bottom, top + 1), left : max(right, left + 1)]
        return self._resized(image, self._final_size(image.shape[:2]), random), objects

    def _final_size(self, sides: Sequence[int]) -> Sequence[int]:
        if self.resize_mode == "force":
            return self.size
        lengths = np.array(sides, np.float32)  # Which decides where MXNet's sizes are rounded down.
        scale = (np.array(self.size, np.float32) / lengths).min()
        scaled = lengths if self.resize_mode == "shrink" and scale > 1 else lengths * scale
        return [max(int(length), 1) for length in scaled]

    def _resized(self, image: np.ndarray, size: Sequence[int], random: Random) -> np.ndarray:
        import cv2

        method, growth = self.inter_method, np.subtract(size, image.shape[:2])
        if method == 10:
            method = random.randrange(5)
        elif method == 9:
            method = (
                cv2.INTER_CUBIC if min(growth) > 0 else cv2.INTER_AREA if max(growth) < 0 else 1
            )
        return np.atleast_3d(cv2.resize(image, (size[1], size[0]), interpolation=method))

    def _recoloured(self, image: np.ndarray, random: Random) -> np.ndarray:
        import cv2

        def change(name: str) -> float:
            limit = getattr(self, f"max_random_{name}")
            applies = random.random() < getattr(self, f"random_{name}_prob")
            return random.uniform(-limit, limit) * applies

        shifts = [int(change(name)) for name in ("hue", "illumination", "saturation")]
        if any(shifts) and image.shape[2] == 3:
            hls = cv2.cvtColor(image, cv2.COLOR_RGB2HLS) + np.array(shifts, np.int16)
            image = cv2.cvtColor(hls.clip(0, _HLS_LIMITS).astype(np.uint8), cv2.COLOR_HLS2RGB)
        if contrast := change("contrast"):
            image = np.rint(image * np.float32(1 + contrast)).clip(0, 255).astype(np.uint8)
        return image

    def _padded(
        self, image: np.ndarray, objects: np.ndarray, random: Random
    ) -> tuple[np.ndarray, np.ndarray]:
        if (scale := random.uniform(1, self.max_pad_scale)) < _LEAST_PADDING:
            return image, objects
        sides = np.array(image.shape[:2])
        extra = (sides * (scale - 1)).astype(int)
        before = (extra * (random.random(), random.random())).astype(int)
        widths = [*zip(before, extra - before, strict=True), (0, 0)]
        window = np.concatenate([-before / sides, (sides + extra - before) / sides])[[1, 0, 3, 2]]
        return np.pad(image, widths, constant_values=self.fill_value), seen_from(objects, window)


class _DetectionLoader(BatchLoader):
    def _load(self, position: int, random: Random, pixels: np.ndarray, labels: np.ndarray) -> int:
        transform: Any = self.augment
        sample = self.dataset.read(position)
        with locate_errors(self.dataset, position):
            objects = objects_of(stored := np.asarray(sample.labels, np.float32))
            image, objects_left = transform(sample.encoded, objects, random, pixels.shape[2])
        rows, columns, channels = image.shape
        pixels[rows:], pixels[:, columns:], pixels[:rows, :columns] = 0, 0, image
        own = np.concatenate([stored[: len(stored) - objects.size], objects_left.ravel()])
        labels[:] = transform.label_pad_value
        labels[: _PREFIX + len(own)] = channels, rows, columns, len(own), *own
        return sample.id


class ImageDetRecordIter(ImagePipeline):
    """Batches of images with their objects, from a .rec file. See docs/images.md for `settings`.

    A label is the image's channels, rows and columns, the stored label's length, that label with
    the objects that are left, and then `label_pad_value`. There is room for the file's longest
    label, or for `label_pad_width` values. Batches, parts, `context` and `on_error` are as in
    `ImageRecordIter`.
    """

    _loader_type: ClassVar = _DetectionLoader

    @parsing_strings
    def __init__(
        self,
        *,
        path_imgrec: StrPath,
        data_shape: Sequence[int],
        batch_size: int,
        path_imgidx: StrPath | None = None,
        path_imglist: StrPath | None = None,
        label_width: int = -1,
        label_pad_width: int = 0,
        label_name: str = "softmax_label",
        **settings: Any,
    ) -> None:
        skips_errors = options.skips_errors(settings.get("on_error", "raise"))
        if "transform" in settings:
            raise TypeError("ImageDetRecordIter has no argument 'transform'")
        dataset = open_records(path_imgrec, path_imgidx, path_imglist, past_damage=skips_errors)
        lengths = _label_lengths(dataset, skips_errors)
        if label_width > 0 and lengths != {label_width}:
            raise LabelError(
                f"label_width is {label_width}, but labels have {sorted(lengths)} values"
            )
        if 0 < label_pad_width < max(lengths):
            raise LabelError(
                f"label_pad_width is {label_pad_width}, but a label has {max(lengths)}"
            )
        settings |= {
            "label_width": _PREFIX + max(label_pad_width, *lengths),
            "label_name": label_name,
        }
        super().__init__(lambda _: dataset, data_shape, batch_size, **settings)

    def _transforms(
        self, channels: int, size: tuple[int, int], _: bool | None, settings: Mapping[str, Any]
    ) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        if settings.get("aug_seq") == "det_aug_default":
            settings = {**settings, "aug_seq": None}
        own, crop, normalisation = options.split_arguments(
            type(self).__name__, settings, DetectionTransform, RandomCrop, Normaliser
        )
        # Here a standard deviation of 0 stands for none.
        kept = {k: v for k, v in normalisation.items() if k not in own and (v or "std" not in k)}
        return DetectionTransform(size, RandomCrop(**crop), **own), kept, {}


def _label_lengths(dataset: ImageDataset, skips_errors: bool) -> set[int]:
    lengths = set()
    for position in range(len(dataset)):
        with suppress(*SAMPLE_ERRORS if skips_errors else ()):
            lengths.add(len(dataset.read(position).labels))
    return lengths or {0}
