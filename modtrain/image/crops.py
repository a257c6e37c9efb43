"""Choosing a window of an image, and a size for it. Sizes are (width, height).

The draws from Python's `random` are MXNet's, so that a seeded script sees the same windows.
"""

import math
import random
from collections.abc import Iterable, Sequence
from typing import Any

from ..errors import ShapeError
from ..ndarray import NDArray
from .opencv import imresize, size_of

Size = Sequence[int]
Cropped = tuple[NDArray, tuple[int, int, int, int]]

_LINEAR, _CUBIC, _AREA, _LANCZOS, _BY_DIRECTION, _AT_RANDOM = 1, 2, 3, 4, 9, 10
_TRIES = 10


def resize_to(src: NDArray, size: Size, interp: int) -> NDArray:
    """As `imresize`, where `interp` may also be 9, by the direction, or 10, at random."""
    return imresize(src, size[0], size[1], interpolation(interp, size_of(src), size))


def interpolation(interp: int, before: Size, after: Size) -> int:
    """OpenCV's method that `interp` stands for, between these sizes."""
    if interp == _AT_RANDOM:
        return random.randint(0, _LANCZOS)
    if interp == _BY_DIRECTION:
        growth = [new - old for new, old in zip(after, before, strict=True)]
        return _CUBIC if min(growth) > 0 else _AREA if max(growth) < 0 else _LINEAR
    if interp not in range(_LANCZOS + 1):
        raise ValueError(f"interp must be from 0 to 4, or 9 or 10, but is {interp!r}")
    return interp


def resize_short(src: NDArray, size: int, interp: int = 2) -> NDArray:
    """`src` in its own proportions, with `size` pixels along its shorter side."""
    sides = size_of(src)
    return resize_to(src, [side * size // min(sides) for side in sides], interp)


def scale_down(src_size: Size, size: Size) -> tuple[int, int]:
    """`size`, shrunk in proportion as far as it takes to fit into `src_size`."""
    fitted: list[float] = list(size)
    for axis in (1, 0):
        if fitted[axis] > src_size[axis]:
            fitted[1 - axis] = fitted[1 - axis] * src_size[axis] / fitted[axis]
            fitted[axis] = src_size[axis]
    return int(fitted[0]), int(fitted[1])


def fixed_crop(
    src: NDArray, x0: int, y0: int, w: int, h: int, size: Size | None = None, interp: int = 2
) -> NDArray:
    """The window of `w` by `h` whose top left is at `x0`, `y0`, resized to `size` if given."""
    window = src[y0 : y0 + h, x0 : x0 + w]
    if 0 in window.shape:
        raise ShapeError(f"the window {x0, y0, w, h} has no pixel of an image of shape {src.shape}")
    return window if size is None or size == (w, h) else resize_to(window, size, interp)


def center_crop(src: NDArray, size: Size, interp: int = 2) -> Cropped:
    """The middle of `src`, enlarged if it is smaller than `size`; and its (x0, y0, w, h)."""
    width, height = size_of(src)
    w, h = scale_down((width, height), size)
    window = (width - w) // 2, (height - h) // 2, w, h
    return fixed_crop(src, *window, size, interp), window


def random_crop(src: NDArray, size: Size, interp: int = 2) -> Cropped:
    """As `center_crop`, from anywhere in the image."""
    return _anywhere(src, *scale_down(size_of(src), size), size, interp)


def random_size_crop(
    src: NDArray,
    size: Size,
    area: Any = None,
    ratio: Sequence[float] = (3 / 4, 4 / 3),
    interp: int = 2,
    *,
    min_area: float | None = None,
) -> Cropped:
    """A window of random area and proportions, resized to `size`; and its (x0, y0, w, h).

    `area` is the least and the most share of the image, or the least alone, as `min_area` is.
    `ratio` bounds width over height. If ten windows do not fit, the middle is taken.
    """
    area = area if min_area is None else min_area
    if area is None:
        raise TypeError("random_size_crop needs the window's area, as in area=(0.08, 1.0)")
    least, most = area if isinstance(area, Iterable) else (area, 1.0)
    width, height = size_of(src)
    for _ in range(_TRIES):
        pixels = random.uniform(least, most) * (width * height)
        aspect = math.exp(random.uniform(*map(math.log, ratio)))
        w, h = round(math.sqrt(pixels * aspect)), round(math.sqrt(pixels / aspect))
        if 0 < w <= width and 0 < h <= height:
            return _anywhere(src, w, h, size, interp)
    return center_crop(src, size, interp)


def _anywhere(src: NDArray, w: int, h: int, size: Size, interp: int) -> Cropped:
    width, height = size_of(src)
    window = random.randint(0, width - w), random.randint(0, height - h), w, h
    return fixed_crop(src, *window, size, interp), window
