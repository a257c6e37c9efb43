"""Augmenters for detection, which take an image and its objects.

An object is a row of (class, left, top, right, bottom, ...), in shares of the image's sides. The
draws from Python's `random` are MXNet's, so that a seeded script sees the same windows.
"""

import json
import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..ndarray import NDArray
from ..ndarray.interop import as_tensor
from .augmenters import Augmenter, ForceResizeAug, ResizeAug
from .crops import fixed_crop
from .opencv import copyMakeBorder, size_of
from .recipe import CreateAugmenter

Range = float | Sequence[float]
"""The least and the most, or one number for both."""

Labelled = tuple[NDArray, np.ndarray]

_ASPECT_RATIOS = (0.75, 1.33)

# Just under a half, to find the last size that still rounds to a limit.
_ALMOST_HALF = 0.4999999


class DetAugmenter:
    """A function from an image and its objects to others. A subclass passes its settings on."""

    def __init__(self, **kwargs: Any) -> None:
        self._kwargs = kwargs

    def __call__(self, src: NDArray, label: np.ndarray) -> Labelled:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(image, objects)")

    def dumps(self) -> Any:
        """The class's name and the settings, as JSON."""
        description = [type(self).__name__.lower(), self._kwargs]
        return json.dumps(description, default=lambda array: np.asarray(array).tolist())


class DetBorrowAug(DetAugmenter):
    """Applies an `Augmenter` that moves no object, such as one of colours."""

    def __init__(self, augmenter: Augmenter) -> None:
        if not isinstance(augmenter, Augmenter):
            raise TypeError(f"DetBorrowAug takes an Augmenter, but got {augmenter!r}")
        super().__init__()
        self.augmenter = augmenter

    def __call__(self, src: NDArray, label: np.ndarray) -> Labelled:
        return self.augmenter(src), label

    def dumps(self) -> Any:
        return [type(self).__name__.lower(), self.augmenter.dumps()]


class DetRandomSelectAug(DetAugmenter):
    """Applies one of `aug_list` at random, or with probability `skip_prob`, none."""

    def __init__(self, aug_list: Any, skip_prob: float = 0) -> None:
        super().__init__()
        self.aug_list = list(aug_list) if isinstance(aug_list, (list, tuple)) else [aug_list]
        if odd := [each for each in self.aug_list if not isinstance(each, DetAugmenter)]:
            raise ValueError(f"aug_list takes DetAugmenters, but holds {odd[0]!r}")
        self.skip_prob = skip_prob if self.aug_list else 1

    def __call__(self, src: NDArray, label: np.ndarray) -> Labelled:
        if random.random() < self.skip_prob:
            return src, label
        random.shuffle(self.aug_list)
        return self.aug_list[0](src, label)

    def dumps(self) -> Any:
        return [type(self).__name__.lower(), [each.dumps() for each in self.aug_list]]


class DetHorizontalFlipAug(DetAugmenter):
    """Swaps left and right, with probability `p`."""

    def __init__(self, p: float) -> None:
        super().__init__(p=p)
        self.p = p

    def __call__(self, src: NDArray, label: np.ndarray) -> Labelled:
        if random.random() >= self.p:
            return src, label
        label = label.copy()
        label[:, [1, 3]] = 1 - label[:, [3, 1]]
        return NDArray(as_tensor(src).flip(1)), label


class _RandomWindow(DetAugmenter):
    """Tries windows whose width over height, and share of the image's area, are within ranges."""

    def __init__(
        self, aspect_ratio_range: Range, area_range: Range, max_attempts: int, **others: Any
    ) -> None:
        self.aspect_ratio_range = _range("aspect_ratio_range", aspect_ratio_range)
        self.area_range, self.max_attempts = _range("area_range", area_range), max_attempts
        vars(self).update(others)
        super().__init__(**vars(self))

    def _heights(self, pixels: int, ratio: float) -> tuple[int, int]:
        least, most = (round(math.sqrt(share * pixels / ratio)) for share in self.area_range)
        return least, most


class DetRandomCropAug(_RandomWindow):
    """Crops to a window that covers more than `min_object_covered` of each object that it touches.

    An object of which no more than `min_eject_coverage` is left is dropped. If `max_attempts`
    windows fail, the image stays whole.
    """

    min_object_covered: float
    min_eject_coverage: float

    def __init__(
        self,
        min_object_covered: float = 0.1,
        aspect_ratio_range: Range = _ASPECT_RATIOS,
        area_range: Range = (0.05, 1.0),
        min_eject_coverage: float = 0.3,
        max_attempts: int = 50,
    ) -> None:
        coverages = {
            "min_object_covered": min_object_covered,
            "min_eject_coverage": min_eject_coverage,
        }
        super().__init__(aspect_ratio_range, area_range, max_attempts, **coverages)

    def __call__(self, src: NDArray, label: np.ndarray) -> Labelled:
        width, height = size_of(src)
        for _ in range(self.max_attempts):
            if (size := self._size(width, height)) is None:
                continue
            w, h = size
            y, x = random.randint(0, height - h), random.randint(0, width - w)
            window = np.array([x, y, x + w, y + h]) / (width, height, width, height)
            boxes = label[:, 1:5]
            inside = np.clip(boxes, window[[0, 1, 0, 1]], window[[2, 3, 2, 3]])
            with np.errstate(invalid="ignore", divide="ignore"):
                covered = _areas(inside) / _areas(boxes)
            touched = covered[(_areas(boxes) * width * height > 2) & (covered > 0)]
            is_kept = covered > max(self.min_eject_coverage, 0)
            if (
                w * h > 1
                and len(touched)
                and touched.min() > self.min_object_covered
                and is_kept.any()
            ):
                kept = label[is_kept]
                corner, extent = _pairs(kept, window[:2], (w / width, h / height))
                kept[:, 1:5] = ((kept[:, 1:5] - corner) / extent).clip(0, 1)
                return fixed_crop(src, x, y, w, h), kept
        return src, label

    def _size(self, width: int, height: int) -> tuple[int, int] | None:
        ratio = random.uniform(*self.aspect_ratio_range)
        least, most = self._heights(width * height, ratio)
        if round(most * ratio) > width:
            most = int((width + _ALMOST_HALF) / ratio)
        h = _between(least, min(most, height))
        smallest, largest = (share * width * height for share in self.area_range)
        h += round(h * ratio) * h < smallest
        h -= round(h * ratio) * h > largest
        w = round(h * ratio)
        return (w, h) if smallest <= w * h <= largest and w <= width and h <= height else None


class DetRandomPadAug(_RandomWindow):
    """Puts the image anywhere on a larger canvas of the colour `pad_val`."""

    pad_val: tuple[float, ...]

    def __init__(
        self,
        aspect_ratio_range: Range = _ASPECT_RATIOS,
        area_range: Range = (1.0, 3.0),
        max_attempts: int = 50,
        pad_val: Range = (128, 128, 128),
    ) -> None:
        colour = tuple(np.broadcast_to(pad_val, 3).tolist())
        super().__init__(aspect_ratio_range, area_range, max_attempts, pad_val=colour)

    def __call__(self, src: NDArray, label: np.ndarray) -> Labelled:
        width, height = size_of(src)
        for _ in range(self.max_attempts if self.area_range[1] > 1 else 0):
            ratio = random.uniform(*self.aspect_ratio_range)
            least, most = self._heights(width * height, ratio)
            if round(least * ratio) < width:
                least = int((width + _ALMOST_HALF) / ratio)
            h = _between(max(least, height), most)
            if (w := round(h * ratio)) - width < 2 or h - height < 2:
                continue
            y, x = random.randint(0, h - height), random.randint(0, w - width)
            label = label.copy()
            size, corner, canvas = _pairs(label, (width, height), (x, y), (w, h))
            label[:, 1:5] = (label[:, 1:5] * size + corner) / canvas
            sides = y, h - y - height, x, w - x - width
            return copyMakeBorder(src, *sides, values=self.pad_val), label
        return src, label


def _pairs(label: np.ndarray, *pairs: Any) -> np.ndarray:
    """Each (x, y) for both corners of a box, in the label's type.

    Anchors often overlap two objects equally, and then the last bit decides which they are given.
    """
    return np.tile(np.array(pairs, np.result_type(label, np.float32)), 2)


def CreateMultiRandCropAugmenter(
    min_object_covered: Any = 0.1,
    aspect_ratio_range: Any = _ASPECT_RATIOS,
    area_range: Any = (0.05, 1.0),
    min_eject_coverage: Any = 0.3,
    max_attempts: Any = 50,
    skip_prob: float = 0,
) -> DetRandomSelectAug:
    """A choice among `DetRandomCropAug`s. An argument that is a list has a value for each."""
    given = (min_object_covered, aspect_ratio_range, area_range, min_eject_coverage, max_attempts)
    columns = [each if isinstance(each, list) else [each] for each in given]
    count = max(map(len, columns))
    if any(len(column) not in (1, count) for column in columns):
        raise ValueError(f"the lists must have one length, but have {list(map(len, columns))}")
    rows = zip(*(column * (count // len(column)) for column in columns), strict=True)
    return DetRandomSelectAug([DetRandomCropAug(*row) for row in rows], skip_prob)


def CreateDetAugmenter(
    data_shape: Sequence[int],
    resize: int = 0,
    rand_crop: float = 0,
    rand_pad: float = 0,
    rand_gray: float = 0,
    rand_mirror: bool = False,
    mean: Any = None,
    std: Any = None,
    brightness: float = 0,
    contrast: float = 0,
    saturation: float = 0,
    pca_noise: float = 0,
    hue: float = 0,
    inter_method: int = 2,
    min_object_covered: Any = 0.1,
    aspect_ratio_range: Any = _ASPECT_RATIOS,
    area_range: Any = (0.05, 3.0),
    min_eject_coverage: Any = 0.3,
    max_attempts: Any = 50,
    pad_val: Range = (127, 127, 127),
) -> list[DetAugmenter]:
    """Augmenters that end in a float32 image for `data_shape`, which is (channels, height, width).

    `rand_crop` and `rand_pad` are probabilities. The colours' arguments are `CreateAugmenter`'s.
    """
    steps: list[DetAugmenter] = (
        [DetBorrowAug(ResizeAug(resize, inter_method))] if resize > 0 else []
    )
    if rand_crop > 0:
        windows = min_object_covered, aspect_ratio_range, area_range, min_eject_coverage
        steps.append(CreateMultiRandCropAugmenter(*windows, max_attempts, 1 - rand_crop))
    if rand_mirror:
        steps.append(DetHorizontalFlipAug(0.5))
    if rand_pad > 0:
        pad = DetRandomPadAug(aspect_ratio_range, (1, max(area_range[1], 1)), max_attempts, pad_val)
        steps.append(DetRandomSelectAug([pad], 1 - rand_pad))
    colours = mean, std, brightness, contrast, saturation, hue, pca_noise, rand_gray
    _crop, *of_colours = CreateAugmenter(data_shape, 0, False, False, False, *colours)
    to_size = ForceResizeAug((data_shape[2], data_shape[1]), inter_method)
    return [*steps, *map(DetBorrowAug, (to_size, *of_colours))]


def _range(name: str, given: Range) -> tuple[float, float]:
    least, most = np.broadcast_to(given, 2).tolist()
    if not (0 <= least <= most and most > 0) or (name == "aspect_ratio_range" and not least):
        raise ValueError(f"{name} must be a range above 0, in ascending order, but is {given}")
    return least, most


def _between(least: int, most: int) -> int:
    return random.randint(least, most) if least < most else most


def _areas(boxes: np.ndarray) -> np.ndarray:
    return np.prod(np.maximum(boxes[:, 2:] - boxes[:, :2], 0), axis=1)
