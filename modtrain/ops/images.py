"""Operators on an image of (height, width, channels), or on a batch: `mx.nd.image`.

Those that change colours take RGB. A uint8 result is clipped to its range, and rounded down.
"""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from ..errors import ShapeError
from .attributes import Floats
from .base import Operator, Types
from .dtypes import constants, full_precision
from .shapes import Shape, check_rank, replaced
from .table import register, register_variant

_LUMA = (0.299, 0.587, 0.114)

# ImageNet's principal colours, as columns, and their eigenvalues.
EIGENVECTORS = ((-0.5675, 0.7192, 0.4009), (-0.5808, -0.0045, -0.8140), (-0.5836, -0.6948, 0.4203))
EIGENVALUES = (55.46, 4.794, 1.148)


class _OfImages(Operator):
    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        check_rank(data, 3, 4)
        return data


@register("_image_to_tensor")
class ImageToTensor(Operator):
    """HWC images of 0 to 255 as float32 CHW ones of 0 to 1."""

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        check_rank(data, 3, 4)
        return replaced(data[:-1], -2, data[-1], data[-3])

    def output_types(self, common: torch.dtype | None) -> Types:
        return [torch.float32]

    def forward(self, data: Tensor) -> Tensor:
        return data.movedim(-1, -3).float() / 255


@register("_image_normalize")
class ImageNormalize(Operator):
    """`(data - mean) / std` for CHW images, with one value of each, or one for each channel."""

    mean: Floats = (0.0,)
    std: Floats = (1.0,)

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        check_rank(data, 3, 4)
        if any(len(values) not in (1, data[-3]) for values in (self.mean, self.std)):
            raise ShapeError(f"mean {self.mean} and std {self.std} do not fit shape {data}")
        return data

    def forward(self, data: Tensor) -> Tensor:
        mean, std = (constants(each, data).reshape(-1, 1, 1) for each in (self.mean, self.std))
        return (data - mean) / std


@register("_image_crop")
class ImageCrop(Operator):
    """The window of `width` by `height` whose top left is at `x`, `y`."""

    x: int
    y: int
    width: int
    height: int

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        check_rank(data, 3, 4)
        for start, length, size in (
            (self.y, self.height, data[-3]),
            (self.x, self.width, data[-2]),
        ):
            if start < 0 or length < 1 or 0 < size < start + length:
                window = self.x, self.y, self.width, self.height
                raise ShapeError(f"the window {window} does not lie within shape {data}")
        return (*data[:-3], self.height, self.width, data[-1])

    def forward(self, data: Tensor) -> Tensor:
        return data.narrow(-3, self.y, self.height).narrow(-2, self.x, self.width)


@register("_image_resize")
class ImageResize(Operator):
    """OpenCV's resize, to a square or (width, height); with `keep_ratio`, of the shorter side."""

    size: Shape = ()
    keep_ratio: bool = False
    interp: int = 1

    differentiable = False

    def __post_init__(self) -> None:
        self.require(
            len(self.size) in (1, 2) and min(self.size) > 0, "size", "1 or 2 sizes above 0"
        )
        self.require(0 <= self.interp <= 4, "interp", "from 0 to 4")

    @property
    def runs_on_host(self) -> bool:
        return True

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        check_rank(data, 3, 4)
        sides = (self.size[-1], self.size[0])
        if self.keep_ratio and len(self.size) == 1:
            sides = tuple(side * self.size[0] // (min(data[-3:-1]) or 1) for side in data[-3:-1])  # type: ignore[assignment]
        return (*data[:-3], *sides, data[-1])

    def forward(self, data: Tensor) -> Tensor:
        import cv2

        *_, height, width, _ = shape = self.output_shape(tuple(data.shape))
        images = data.detach().reshape(-1, *data.shape[-3:]).cpu().contiguous().numpy()
        resized = [cv2.resize(each, (width, height), interpolation=self.interp) for each in images]
        return torch.from_numpy(np.stack(resized)).reshape(shape).to(data.device)


class _Flip(_OfImages):
    """Swaps left and right, or top and bottom. The random ones do so half of the time."""

    axis: ClassVar[int]
    at_random: ClassVar[bool] = False
    differentiable = False

    def is_random(self, training: bool) -> bool:
        return self.at_random

    def forward(self, data: Tensor) -> Tensor:
        flipped = data.flip(self.axis)
        return flipped.where(_uniform(0, 1, data) < 0.5, data) if self.at_random else flipped


for _name, _axis in (("flip_left_right", -2), ("flip_top_bottom", -3)):
    register_variant(_Flip, f"_image_{_name}", axis=_axis)
    register_variant(_Flip, f"_image_random_{_name}", axis=_axis, at_random=True)


def _uniform(low: float, high: float, like: Tensor) -> Tensor:
    return torch.rand((), device=like.device) * (high - low) + low


def _grey(pixels: Tensor) -> Tensor:
    return pixels if pixels.shape[-1] == 1 else (pixels * constants(_LUMA, pixels)).sum(-1, True)


def _brightness(pixels: Tensor, factor: Tensor) -> Tensor:
    return pixels * factor


def _contrast(pixels: Tensor, factor: Tensor) -> Tensor:
    return pixels * factor + _grey(pixels).mean((-3, -2), True) * (1 - factor)


def _saturation(pixels: Tensor, factor: Tensor) -> Tensor:
    return pixels * factor + _grey(pixels) * (1 - factor)


def _hue(pixels: Tensor, turns: Tensor) -> Tensor:
    """Each pixel keeps its largest and its smallest value, as lightness and saturation do."""
    if pixels.shape[-1] == 1:
        return pixels
    (high, top), low = pixels.max(-1, True), pixels.amin(-1, True)
    after, before = (pixels.gather(-1, (top + step) % 3) for step in (1, 2))
    sixths = 2 * top + (after - before) / (high - low).clamp(min=1e-12) + 6 * turns
    phase = (sixths + constants((5, 3, 1), pixels)) % 6
    return high - (high - low) * torch.minimum(phase, 4 - phase).clamp(0, 1)


def _like(data: Tensor, pixels: Tensor) -> Tensor:
    return (pixels.clamp(0, 255) if data.dtype is torch.uint8 else pixels).to(data.dtype)


class _Colours(_OfImages):
    differentiable = False

    def is_random(self, training: bool) -> bool:
        return True

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        if super().output_shape(data)[-1] not in (0, 1, 3):
            raise ShapeError(f"shape {data} does not end in 1 channel or 3")
        return data


class _Jitter(_Colours):
    """Changes this property of the colours by a factor drawn from the range; the hue by turns."""

    min_factor: float
    max_factor: float

    function: ClassVar

    def forward(self, data: Tensor) -> Tensor:
        factor = _uniform(self.min_factor, self.max_factor, data)
        return _like(data, self.function(full_precision(data), factor))


_JITTERS = {
    "brightness": _brightness,
    "contrast": _contrast,
    "saturation": _saturation,
    "hue": _hue,
}
for _name, _function in _JITTERS.items():
    register_variant(_Jitter, f"_image_random_{_name}", function=_function)


@register("_image_random_color_jitter")
class ColourJitter(_Colours):
    """Those four changes, each by up to this much either way, in random order."""

    brightness: float
    contrast: float
    saturation: float
    hue: float

    @property
    def runs_on_host(self) -> bool:
        return True

    def forward(self, data: Tensor) -> Tensor:
        names = list(_JITTERS)
        for name in (names[position] for position in torch.randperm(len(names)).tolist()):
            if (limit := getattr(self, name)) > 0:
                factor = _uniform(1 - limit, 1 + limit, data)
                data = _like(data, _JITTERS[name](full_precision(data), factor))
        return data


def _lit(data: Tensor, amounts: Tensor) -> Tensor:
    if data.shape[-1] == 1:
        return data
    colours = torch.stack([constants(row, amounts) for row in EIGENVECTORS])
    return _like(data, data + (colours * (amounts * constants(EIGENVALUES, amounts))).sum(1))


@register("_image_adjust_lighting")
class AdjustLighting(_Colours):
    """Adds `alpha` of each of ImageNet's three principal colours."""

    alpha: Floats

    def __post_init__(self) -> None:
        self.require(len(self.alpha) == 3, "alpha", "3 numbers")

    def is_random(self, training: bool) -> bool:
        return False

    def forward(self, data: Tensor) -> Tensor:
        return _lit(data, constants(self.alpha, data.new_empty((), dtype=torch.float32)))


@register("_image_random_lighting")
class RandomLighting(_Colours):
    """`adjust_lighting` by normal amounts."""

    alpha_std: float = 0.05

    def forward(self, data: Tensor) -> Tensor:
        return _lit(data, torch.randn(3, device=data.device) * self.alpha_std)
