"""RandAugment (Cubuk et al., 2020): its draws, which both loaders share, and Pillow's operators."""

import math
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Any, NamedTuple

import numpy as np

from ..._validation import whole_number

WARPS = ("shear_x", "shear_y", "translate_x", "translate_y", "rotate")
ENHANCEMENTS = ("brightness", "contrast", "color", "sharpness")
ADJUSTMENTS = ("identity", *ENHANCEMENTS, "posterize", "solarize", "auto_contrast", "equalize")

FULL_MAGNITUDE = 30

# At the full magnitude: a slope, a share of the side, degrees, and a factor's distance from 1.
_SHEAR, _TRANSLATION, _ROTATION = 0.3, 0.45, 30
ENHANCEMENT = 0.9

FILL = 128


class Operation(NamedTuple):
    name: str
    magnitude: int
    """With a sign, where the operation has two directions."""

    def inverse_warp(self, rows: int, columns: int) -> np.ndarray:
        """The 2 x 3 matrix from a point of the result to one of the source. It is x, then y."""
        amount, linear, shift = self.magnitude / FULL_MAGNITUDE, np.eye(2), np.zeros(2)
        axis = int(self.name.endswith("_y"))
        if self.name.startswith("shear"):
            linear[axis, 1 - axis] = _SHEAR * amount
        elif self.name.startswith("translate"):
            shift[axis] = round(_TRANSLATION * amount * (columns, rows)[axis])
        elif self.name == "rotate":
            angle = math.radians(_ROTATION * amount)
            cos, sin = math.cos(angle), math.sin(angle)
            linear = np.array([[cos, -sin], [sin, cos]])
        centre = np.array([columns, rows]) / 2
        return np.column_stack([linear, centre + shift - linear @ centre])


@dataclass(frozen=True)
class RandAugment:
    """`rand_augment` is (the number of operations, their magnitude), or True for (2, 9)."""

    channels: int
    rand_augment: Any = False

    def __post_init__(self) -> None:
        if self.count and self.channels == 4:
            raise ValueError("data_shape has an alpha channel, so rand_augment cannot apply")

    @property
    def count(self) -> int:
        return self._settings[0]

    def draw(self, random: Random) -> list[Operation]:
        count, magnitude = self._settings
        names = random.choices(WARPS + ADJUSTMENTS, k=count)
        signs = [random.choice((-1, 1)) if name in WARPS + ENHANCEMENTS else 1 for name in names]
        return [Operation(name, sign * magnitude) for name, sign in zip(names, signs, strict=True)]

    def __call__(self, pixels: np.ndarray, random: Random) -> None:
        """Change an image of (rows, columns, channels) in place."""
        from PIL import Image

        image = Image.fromarray(pixels[:, :, 0] if self.channels == 1 else pixels)
        for operation in self.draw(random):
            image = _applied(operation, image)
        pixels[...] = np.atleast_3d(np.asarray(image))

    @cached_property
    def _settings(self) -> tuple[int, int]:
        match self.rand_augment:
            case False | 0:
                return 0, 0
            case True | 1:
                return 2, 9
            case (count, magnitude) if magnitude in range(FULL_MAGNITUDE + 1):
                return whole_number("rand_augment's number of operations", count, 0), int(magnitude)
        raise ValueError(
            f"rand_augment is True, or (the number of operations, a magnitude from 0 to "
            f"{FULL_MAGNITUDE}), not {self.rand_augment!r}"
        )


def _applied(operation: Operation, image: Any) -> Any:
    from PIL import Image, ImageEnhance, ImageOps

    name, amount = operation.name, operation.magnitude / FULL_MAGNITUDE
    if name in WARPS:
        matrix = operation.inverse_warp(image.height, image.width).ravel().tolist()
        fill = (FILL,) * len(image.mode)
        return image.transform(
            image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR, fillcolor=fill
        )
    if name in ENHANCEMENTS:
        return getattr(ImageEnhance, name.title())(image).enhance(1 + ENHANCEMENT * amount)
    if name == "posterize":
        return ImageOps.posterize(image, round(8 - 4 * amount))
    if name == "solarize":
        return ImageOps.solarize(image, math.ceil(256 * (1 - amount)))
    if name == "identity":
        return image
    return ImageOps.equalize(image) if name == "equalize" else ImageOps.autocontrast(image)
