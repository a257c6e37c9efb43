"""Blocks that prepare and augment an image: `mx.gluon.data.vision.transforms`.

They take (height, width, channels), until `ToTensor` puts the channels first.
"""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from .... import image
from ...block import Block
from ...hybrid_block import HybridBlock
from ...nn import Sequential

__all__ = [
    "Cast",
    "CenterCrop",
    "Compose",
    "CropResize",
    "Normalize",
    "RandomApply",
    "RandomBrightness",
    "RandomColorJitter",
    "RandomContrast",
    "RandomFlipLeftRight",
    "RandomFlipTopBottom",
    "RandomHue",
    "RandomLighting",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomSaturation",
    "Resize",
    "Rotate",
    "ToTensor",
]

Size = int | Sequence[int]
"""One side of a square, or (width, height)."""


class Compose(Sequential):
    """Applies `transforms` in order."""

    def __init__(self, transforms: Sequence[Block]) -> None:
        super().__init__()
        self.add(*transforms)


class RandomApply(Sequential):
    """Applies the block `transforms` with probability `p`."""

    def __init__(self, transforms: Block, p: float = 0.5) -> None:
        super().__init__()
        self.transforms, self.p = transforms, p

    def forward(self, x: Any) -> Any:
        return x if self.p < random.random() else self.transforms(x)


class Cast(HybridBlock):
    """Converts the values to `dtype`."""

    def __init__(self, dtype: Any = "float32") -> None:
        super().__init__()
        self._dtype = dtype

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return F.cast(x, self._dtype)


class _ImageOperator(HybridBlock):
    """Calls the function of this name in `F.image`."""

    def __init__(self, operator: str, *attributes: Any) -> None:
        super().__init__()
        self._operator, self._args = operator, attributes

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return getattr(F.image, self._operator)(x, *self._args)


class ToTensor(_ImageOperator):
    """From pixels of 0 to 255, to float32 of 0 to 1 with the channels first."""

    def __init__(self) -> None:
        super().__init__("to_tensor")


class Normalize(_ImageOperator):
    """`(x - mean) / std` after `ToTensor`, with one value of each, or one for each channel."""

    def __init__(self, mean: Any = 0.0, std: Any = 1.0) -> None:
        super().__init__("normalize", np.ravel(mean), np.ravel(std))


class Resize(_ImageOperator):
    """Resizes as `image.imresize` does. With `keep_ratio`, one `size` is the shorter side's."""

    def __init__(self, size: Size, keep_ratio: bool = False, interpolation: int = 1) -> None:
        super().__init__("resize", size, keep_ratio, interpolation)


class CropResize(HybridBlock):
    """The window of `width` by `height` whose top left is at `x`, `y`, resized to any `size`."""

    def __init__(
        self,
        x: int,
        y: int,
        width: int,
        height: int,
        size: Size | None = None,
        interpolation: int | None = None,
    ) -> None:
        super().__init__()
        self._window, self._size, self._interpolation = (x, y, width, height), size, interpolation

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        window = F.image.crop(x, *self._window)
        return (
            F.image.resize(window, self._size, False, self._interpolation) if self._size else window
        )


class CenterCrop(Block):
    """`image.center_crop`."""

    def __init__(self, size: Size, interpolation: int = 1) -> None:
        super().__init__()
        self._args = _both_sides(size), interpolation

    def forward(self, x: Any) -> Any:
        return image.center_crop(x, *self._args)[0]


class RandomResizedCrop(Block):
    """`image.random_size_crop`, where `scale` bounds the window's share of the area."""

    def __init__(
        self,
        size: Size,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: int = 1,
    ) -> None:
        super().__init__()
        self._args = _both_sides(size), scale, ratio, interpolation

    def forward(self, x: Any) -> Any:
        return image.random_size_crop(x, *self._args)[0]


class Rotate(Block):
    """`image.imrotate`, after `ToTensor`."""

    def __init__(
        self, rotation_degrees: float, zoom_in: bool = False, zoom_out: bool = False
    ) -> None:
        super().__init__()
        self._args = rotation_degrees, zoom_in, zoom_out

    def forward(self, x: Any) -> Any:
        return image.imrotate(x, *self._args)


class RandomRotation(Block):
    """`image.random_rotate`, after `ToTensor`, with probability `rotate_with_proba`."""

    def __init__(
        self,
        angle_limits: Sequence[float],
        zoom_in: bool = False,
        zoom_out: bool = False,
        rotate_with_proba: float = 1.0,
    ) -> None:
        super().__init__()
        if not angle_limits[0] < angle_limits[1]:
            raise ValueError(f"angle_limits must be in ascending order, but are {angle_limits}")
        if not 0 <= rotate_with_proba <= 1:
            raise ValueError(f"rotate_with_proba must be from 0 to 1, but is {rotate_with_proba}")
        self._args, self._probability = (angle_limits, zoom_in, zoom_out), rotate_with_proba

    def forward(self, x: Any) -> Any:
        return x if np.random.random() > self._probability else image.random_rotate(x, *self._args)


class RandomFlipLeftRight(_ImageOperator):
    """Swaps left and right, half of the time."""

    def __init__(self) -> None:
        super().__init__("random_flip_left_right")


class RandomFlipTopBottom(_ImageOperator):
    """Swaps top and bottom, half of the time."""

    def __init__(self) -> None:
        super().__init__("random_flip_top_bottom")


class RandomBrightness(_ImageOperator):
    """Scales the distance from black by `1 ± brightness`."""

    def __init__(self, brightness: float) -> None:
        super().__init__("random_brightness", *_around_one(brightness))


class RandomContrast(_ImageOperator):
    """Scales the distance from the image's mean grey by `1 ± contrast`."""

    def __init__(self, contrast: float) -> None:
        super().__init__("random_contrast", *_around_one(contrast))


class RandomSaturation(_ImageOperator):
    """Scales each pixel's distance from its own grey by `1 ± saturation`."""

    def __init__(self, saturation: float) -> None:
        super().__init__("random_saturation", *_around_one(saturation))


class RandomHue(_ImageOperator):
    """Turns the hue by up to `hue` of a full turn either way."""

    def __init__(self, hue: float) -> None:
        super().__init__("random_hue", *_around_one(hue))


class RandomColorJitter(_ImageOperator):
    """Those four changes of colour, in random order."""

    def __init__(
        self, brightness: float = 0, contrast: float = 0, saturation: float = 0, hue: float = 0
    ) -> None:
        super().__init__("random_color_jitter", brightness, contrast, saturation, hue)


class RandomLighting(_ImageOperator):
    """Adds noise along ImageNet's principal colours, with a standard deviation of `alpha`."""

    def __init__(self, alpha: float) -> None:
        super().__init__("random_lighting", alpha)


def _both_sides(size: Size) -> tuple[int, ...]:
    return tuple(np.broadcast_to(size, 2).tolist())


def _around_one(limit: float) -> tuple[float, float]:
    return max(1 - limit, 0), 1 + limit
