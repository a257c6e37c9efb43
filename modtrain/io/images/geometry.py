"""Geometric transforms, drawn before an image is decoded so that less of it need be."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import NamedTuple

import numpy as np

from ..._validation import whole_number
from ...errors import ShapeError
from ...recordio.headers import MAX_PIXELS
from .options import check_range, not_negative

Size = tuple[int, int]
"""Rows and columns."""

NEAREST, LINEAR, CUBIC, AREA, LANCZOS = range(5)

# Lanczos, the widest kernel, reads this far past the pixel that it computes.
_KERNEL_REACH = 4
_REDUCTIONS = (8, 4, 2)
# In a tiny image, the part of a block that hangs over the edge is too much of the whole.
_MIN_REDUCED_SIDE = 16

BY_DIRECTION, AT_RANDOM = 9, 10
_CROP_ATTEMPTS = 10
_NO_LIMIT = 1e10


class ResizeImage(NamedTuple):
    size: Size
    method: int

    def __call__(self, image: np.ndarray) -> np.ndarray:
        import cv2

        if image.shape[:2] == self.size:
            return image
        # Intel's cubic kernel rounds otherwise than OpenCV's own, which MXNet uses. The switch
        # holds for this thread alone.
        cv2.ipp.setUseIPP(self.method != CUBIC)
        return cv2.resize(image, self.size[::-1], interpolation=self.method)


class WarpImage(NamedTuple):
    size: Size
    method: int
    matrix: np.ndarray
    fill: int

    def __call__(self, image: np.ndarray) -> np.ndarray:
        import cv2

        # OpenCV does not warp by area: version 4 takes it for linear, and so do we for version 5.
        method = LINEAR if self.method == AREA else self.method
        fill = (self.fill,) * 3
        return cv2.warpAffine(image, self.matrix, self.size[::-1], flags=method, borderValue=fill)


class PadImage(NamedTuple):
    size: Size
    margin: int
    fill: int

    def __call__(self, image: np.ndarray) -> np.ndarray:
        import cv2

        margins, fill = (self.margin,) * 4, (self.fill,) * 3
        return cv2.copyMakeBorder(image, *margins, cv2.BORDER_CONSTANT, value=fill)


class CropImage(NamedTuple):
    size: Size
    top: int
    left: int

    def __call__(self, image: np.ndarray) -> np.ndarray:
        return image[self.top : self.top + self.size[0], self.left : self.left + self.size[1]]

    def reduced(self, by: int) -> CropImage:
        """The same part, to the nearest pixel, of an image that is `by` times smaller."""
        edges = self.top, self.left, self.top + self.size[0], self.left + self.size[1]
        top, left, bottom, right = ((edge + by // 2) // by for edge in edges)
        return CropImage((bottom - top, right - left), top, left)


Transform = ResizeImage | WarpImage | PadImage | CropImage
"""Each gives an image of its `size`, and never writes to the one that it is given."""


class DecodePlan(NamedTuple):
    """How to decode an image, and the steps that follow."""

    reduction: int
    rows: int | None
    """How many rows of the decoded image reach the result, counted from the top; None for all."""
    steps: list[Transform]


def cheapest_plan(size: Size, steps: list[Transform], may_reduce: bool) -> DecodePlan:
    """The least of an image of `size` that `steps` can work from without enlarging more of it."""
    reduction, rows = 1, None
    match steps:
        case [CropImage() as crop, ResizeImage() as resize, *rest] if may_reduce:
            reduction = _reduction(crop.size, resize.size)
            crop = crop.reduced(reduction)
            steps, rows = [crop, resize, *rest], crop.top + crop.size[0]
        case [CropImage() as crop, *_]:
            rows = crop.top + crop.size[0]
        case [ResizeImage() as resize, *rest]:
            reduction = _reduction(size, resize.size) if may_reduce else 1
            if rest and isinstance(kept := rest[0], CropImage):
                share = (kept.top + kept.size[0] + 1) / resize.size[0]
                rows = math.ceil(share * math.ceil(size[0] / reduction)) + _KERNEL_REACH
    return DecodePlan(reduction, rows, steps)


def _reduction(source: Size, target: Size) -> int:
    room = min(
        source[0] // max(target[0], _MIN_REDUCED_SIDE),
        source[1] // max(target[1], _MIN_REDUCED_SIDE),
    )
    return next((reduction for reduction in _REDUCTIONS if reduction <= room), 1)


@dataclass(frozen=True)
class GeometryAugmenter:
    """Resizes, warps, pads, crops to `size` and mirrors. The other fields are MXNet's arguments."""

    size: Size
    resize: int = -1
    max_rotate_angle: float = 0
    rotate: float = -1
    max_shear_ratio: float = 0
    min_random_scale: float = 1
    max_random_scale: float = 1
    min_aspect_ratio: float | None = None
    max_aspect_ratio: float = 0
    min_img_size: float = 0
    max_img_size: float = _NO_LIMIT
    pad: int = 0
    fill_value: int = 255
    rand_crop: bool = False
    min_crop_size: int = -1
    max_crop_size: int = -1
    random_resized_crop: bool = False
    min_random_area: float = 1
    max_random_area: float = 1
    mirror: bool = False
    rand_mirror: bool = False
    inter_method: int = LINEAR

    def __post_init__(self) -> None:
        if self.resize != -1:
            whole_number("resize", self.resize, 1)
        whole_number("pad", self.pad, 0)
        not_negative(self, "max_rotate_angle", "max_shear_ratio", "min_img_size")
        if self.rotate < 0 and self.rotate != -1:
            raise ValueError(f"rotate may not be negative: write {self.rotate % 360} instead")
        if not 0 <= self.fill_value <= 255:
            raise ValueError(f"fill_value must be from 0 to 255, but is {self.fill_value}")
        if self.inter_method not in (*range(5), BY_DIRECTION, AT_RANDOM):
            raise ValueError(f"inter_method must be 0 to 4, 9 or 10, but is {self.inter_method!r}")
        check_range("random_scale", self.min_random_scale, self.max_random_scale)
        check_range("img_size", max(self.min_img_size, 1), self.max_img_size)
        if self.min_aspect_ratio is not None or self.max_aspect_ratio != 1:
            check_range("aspect_ratio", *self._aspects)
        if self._crops_a_square:
            low = whole_number("min_crop_size", self.min_crop_size, 1)
            check_range("crop_size", low, whole_number("max_crop_size", self.max_crop_size, 1))
        if self.random_resized_crop:
            check_range("random_area", self.min_random_area, self.max_random_area)
            if self._crops_a_square or self._scales:
                raise ValueError(
                    "random_resized_crop chooses the scale itself: leave out min_random_scale, "
                    "max_random_scale, min_crop_size and max_crop_size"
                )

    def steps(self, size: Size, random: Random) -> list[Transform]:
        """The steps for one image of `size`. Mirroring is apart: see `mirrors`."""
        steps: list[Transform] = []

        def add(step: Transform) -> None:
            nonlocal size
            if math.prod(step.size) > MAX_PIXELS:
                raise ShapeError(
                    f"{size[1]} x {size[0]} pixels would be enlarged to {step.size[1]} x "
                    f"{step.size[0]}, but an image may have at most {MAX_PIXELS:,}"
                )
            steps.append(step)
            size = step.size

        if self.resize != -1:
            target = self.resize * size[0] // min(size), self.resize * size[1] // min(size)
            add(ResizeImage(target, self._method(size, target, random)))
        if self.warps:
            add(self._warp(size, random))
        if self.pad:
            add(
                PadImage(
                    (size[0] + 2 * self.pad, size[1] + 2 * self.pad), self.pad, self.fill_value
                )
            )
        if window := self._window(size, random):
            add(window)
            add(ResizeImage(self.size, self._method(size, self.size, random)))
            return steps
        if size[0] < self.size[0] or size[1] < self.size[1]:
            method = self._method(size, self.size, random)
            if size[0] < self.size[0]:
                add(
                    ResizeImage(
                        (self.size[0], _in_proportion(size[1], self.size[0], size[0])), method
                    )
                )
            if size[1] < self.size[1]:
                add(
                    ResizeImage(
                        (_in_proportion(size[0], self.size[1], size[1]), self.size[1]), method
                    )
                )
        add(_crop(size, self.size, random if self.rand_crop else None))
        return steps

    def mirrors(self, random: Random) -> bool:
        """Whether to flip one image left to right."""
        return bool(self.mirror or (self.rand_mirror and random.random() < 0.5))

    @cached_property
    def draws_windows(self) -> bool:
        """Whether a window of random area or aspect is resized to `size`."""
        areas = self.min_random_area, self.max_random_area
        return bool(self.random_resized_crop) and not areas == self._aspects == (1, 1)

    @cached_property
    def _aspects(self) -> tuple[float, float]:
        if self.min_aspect_ratio is None:
            return 1 - self.max_aspect_ratio, 1 + self.max_aspect_ratio
        return self.min_aspect_ratio, self.max_aspect_ratio

    @cached_property
    def _scales(self) -> bool:
        return (self.min_random_scale, self.max_random_scale) != (1, 1)

    @cached_property
    def _crops_a_square(self) -> bool:
        return (self.min_crop_size, self.max_crop_size) != (-1, -1)

    @cached_property
    def warps(self) -> bool:
        return (
            max(self.max_rotate_angle, self.rotate, self.max_shear_ratio) > 0
            or self._scales
            or (self._aspects != (1, 1) and not self.random_resized_crop)
            or (self.min_img_size, self.max_img_size) != (0, _NO_LIMIT)
        )

    def _warp(self, size: Size, random: Random) -> WarpImage:
        """Rotation, then a change of scale and aspect, then shear, all about the centre."""
        limit = int(self.max_rotate_angle)
        angle = math.radians(self.rotate if self.rotate > 0 else random.randint(-limit, limit))
        shear = random.uniform(-self.max_shear_ratio, self.max_shear_ratio)
        scale = random.uniform(self.min_random_scale, self.max_random_scale)
        aspect = 1 if self.random_resized_crop else random.uniform(*self._aspects)

        cos, sin = math.cos(angle), math.sin(angle)
        stretch = np.diag([1, aspect]) * (2 * scale / (1 + aspect))
        linear = np.array([[1, shear], [0, 1]]) @ stretch @ np.array([[cos, sin], [-sin, cos]])
        extent = np.array(size[::-1], np.float32)
        canvas = np.clip(np.float32(scale) * extent, max(self.min_img_size, 1), self.max_img_size)
        matrix = np.column_stack([linear, (canvas - linear @ extent) / 2])
        target = int(canvas[1]), int(canvas[0])
        return WarpImage(target, self._method(size, target, random), matrix, self.fill_value)

    def _window(self, size: Size, random: Random) -> CropImage | None:
        """The part of the image to be resized to the batch's size, if one is asked for and fits."""
        if self._crops_a_square:
            largest = min(*size, self.max_crop_size)
            side = random.randint(min(self.min_crop_size, largest), largest)
            return _crop(size, (side, side), random if self.rand_crop else None)
        for _ in range(_CROP_ATTEMPTS if self.draws_windows else 0):
            area = size[0] * size[1] * random.uniform(self.min_random_area, self.max_random_area)
            aspect = random.uniform(*self._aspects) or 1
            rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if random.random() < 0.5:
                rows, columns = columns, rows
            if 0 < rows <= size[0] and 0 < columns <= size[1]:
                return _crop(size, (rows, columns), random)
        return None

    def _method(self, source: Size, target: Size, random: Random) -> int:
        if self.inter_method == AT_RANDOM:
            return random.randint(NEAREST, LANCZOS)
        if self.inter_method != BY_DIRECTION:
            return self.inter_method
        if target[0] > source[0] and target[1] > source[1]:
            return CUBIC
        if target[0] < source[0] and target[1] < source[1]:
            return AREA
        return LINEAR


def _crop(source: Size, size: Size, random: Random | None) -> CropImage:
    """A crop from anywhere, or without `random` from the centre."""
    spare_rows, spare_columns = source[0] - size[0], source[1] - size[1]
    if random is None:
        return CropImage(size, spare_rows // 2, spare_columns // 2)
    return CropImage(size, random.randint(0, spare_rows), random.randint(0, spare_columns))


def _in_proportion(length: int, new: int, old: int) -> int:
    # In float32, as in MXNet: exact arithmetic would differ from it by a pixel now and then.
    return int(np.float32(new) / np.float32(old) * np.float32(length))
