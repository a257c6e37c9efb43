"""One image's way from its file to its row of a batch: decode, geometry, then colour."""

from __future__ import annotations

from dataclasses import dataclass, fields
from functools import cached_property
from random import Random

import numpy as np

from .decode import EncodedImage
from .geometry import GeometryAugmenter, cheapest_plan
from .options import not_negative
from .rand_augment import RandAugment

_LARGE_PIXELS = 2**20

# The principal components of ImageNet's RGB values as columns, each times its spread in levels.
_COMPONENTS = np.array(
    [[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]]
) * [55.46, 4.794, 1.148]

_LEVELS = np.arange(256).reshape(256, 1, 1)
_HLS_LIMITS = (180, 255, 255)
_NEED_COLOUR = ("saturation", "random_h", "random_s", "pca_noise")


@dataclass(frozen=True)
class ImageTransform:
    """Decodes, then applies `geometry`, `colour` and `policy`, in uint8 throughout."""

    geometry: GeometryAugmenter
    colour: ColourAugmenter
    policy: RandAugment
    reduced_decode: bool | None

    @property
    def size(self) -> tuple[int, int]:
        return self.geometry.size

    @property
    def is_neutral(self) -> bool:
        """Whether nothing has been asked for, so that it only crops the centre."""
        is_plain = self.geometry == GeometryAugmenter(self.size)
        return is_plain and self.colour.is_neutral and not self.policy.count

    def __call__(self, encoded: bytes, is_verified: bool, random: Random, out: np.ndarray) -> None:
        """Fill `out`, of (rows, columns, channels).

        `is_verified` says that the image has been decoded whole before, so that no damage can hide
        in a part that is passed over. It does not change the result.
        """
        import cv2

        source = EncodedImage(encoded, channels=out.shape[2])
        steps = self.geometry.steps(source.size, random)
        plan = cheapest_plan(source.size, steps, self.may_reduce(source))
        image = source.pixels(plan.reduction, plan.rows if is_verified else None)
        for step in plan.steps:
            image = step(image)
        if self.geometry.mirrors(random):
            cv2.flip(image, 1, dst=out)
        else:
            out[...] = image.reshape(out.shape)
        if self._changes_colour:
            self.colour(out, random)
        if self.policy.count:
            self.policy(out, random)

    def may_reduce(self, source: EncodedImage) -> bool:
        if not source.is_reducible:
            return False
        if self.reduced_decode is not None:
            return self.reduced_decode
        # A reduced image is smoother than MXNet's. That is left for where nobody can compare the
        # pixels, or where decoding all of them would starve the devices.
        return self.geometry.draws_windows or source.size[0] * source.size[1] > _LARGE_PIXELS

    @cached_property
    def _changes_colour(self) -> bool:
        return not self.colour.is_neutral


@dataclass(frozen=True)
class ColourAugmenter:
    """Jitter in random order, a shift in HSL, then PCA noise. The fields are MXNet's arguments."""

    channels: int
    brightness: float = 0
    contrast: float = 0
    saturation: float = 0
    random_h: float = 0
    random_s: float = 0
    random_l: float = 0
    pca_noise: float = 0

    def __post_init__(self) -> None:
        not_negative(self, *(field.name for field in fields(self)))
        if self.channels == 1 and (asked := [n for n in _NEED_COLOUR if getattr(self, n)]):
            raise ValueError(f"data_shape has one channel, so {', '.join(asked)} cannot apply")

    @property
    def is_neutral(self) -> bool:
        return self == ColourAugmenter(self.channels)

    def __call__(self, image: np.ndarray, random: Random) -> None:
        """Change an image of (rows, columns, channels) in place. Alpha stays as it is."""
        pixels = np.ascontiguousarray(image[:, :, :3])
        for name, factor in self.draw_jitters(random).items():
            pixels = _JITTERS[name](pixels, factor)
        if self.random_h or self.random_l or self.random_s:
            pixels = self._shift_hls(pixels, random)
        if self.pca_noise:
            pixels = _mapped(pixels, np.floor(_LEVELS + self.draw_noise(random)))
        image[:, :, :3] = np.atleast_3d(pixels)

    def draw_jitters(self, random: Random) -> dict[str, float]:
        """The factor of each that is asked for, in the order in which they apply."""
        random.shuffle(names := list(_JITTERS))
        limits = {name: getattr(self, name) for name in names}
        return {name: 1 + random.uniform(-limit, limit) for name, limit in limits.items() if limit}

    def draw_noise(self, random: Random) -> np.ndarray:
        """What to add to red, green and blue."""
        return _COMPONENTS @ [random.gauss(0, self.pca_noise) for _ in range(3)]

    def _shift_hls(self, pixels: np.ndarray, random: Random) -> np.ndarray:
        import cv2

        # MXNet's draw: uniform in the middle of the range, and tapering off towards its ends.
        shifts = [
            int(limit * (2 * (random.random() + 4 * random.random()) / 5 - 1))
            for limit in (self.random_h, self.random_l, self.random_s)
        ]
        if self.channels == 1:
            return _mapped(pixels, _LEVELS + shifts[1])
        table = np.minimum(_LEVELS + shifts, _HLS_LIMITS)
        hls = _mapped(cv2.cvtColor(pixels, cv2.COLOR_RGB2HLS), table)
        return cv2.cvtColor(hls, cv2.COLOR_HLS2RGB)


def _brighten(pixels: np.ndarray, factor: float) -> np.ndarray:
    return _mapped(pixels, np.rint(_LEVELS * factor))


def _contrast(pixels: np.ndarray, factor: float) -> np.ndarray:
    import cv2

    mean = cv2.mean(_grey(pixels))[0]
    return _mapped(pixels, np.rint(_LEVELS * factor + (1 - factor) * mean))


def _saturate(pixels: np.ndarray, factor: float) -> np.ndarray:
    import cv2

    grey = cv2.cvtColor(_grey(pixels), cv2.COLOR_GRAY2RGB)
    return cv2.addWeighted(pixels, factor, grey, 1 - factor, 0)


_JITTERS = {"brightness": _brighten, "contrast": _contrast, "saturation": _saturate}


def _grey(pixels: np.ndarray) -> np.ndarray:
    import cv2

    # BGR, though the pixels are RGB: MXNet gives red the weight of blue here, and blue that of red.
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY) if pixels.shape[2:] == (3,) else pixels


def _mapped(pixels: np.ndarray, table: np.ndarray) -> np.ndarray:
    import cv2

    return cv2.LUT(pixels, table.clip(0, 255).astype(np.uint8))
