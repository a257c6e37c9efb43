"""From uint8 pixels to the numbers that a network takes, on the device where they are needed."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from random import Random

import numpy as np
import torch

from ...errors import UnsupportedError
from .options import not_negative

_LEVELS = np.arange(256, dtype=np.uint8).reshape(256, 1, 1)


@dataclass(frozen=True)
class Normaliser:
    """Computes `((pixel - mean) * contrast + illumination) * scale / std` on NHWC batches.

    The fields after `dtype` are MXNet's arguments. Contrast and illumination are drawn for each
    image, and travel beside the pixels as `lighting`, of shape (images, 2).
    """

    channels: int
    dtype: type[np.generic]
    mean_r: float = 0
    mean_g: float = 0
    mean_b: float = 0
    mean_a: float = 0
    std_r: float = 1
    std_g: float = 1
    std_b: float = 1
    std_a: float = 1
    scale: float = 1
    max_random_contrast: float = 0
    max_random_illumination: float = 0

    def __post_init__(self) -> None:
        not_negative(self, "max_random_contrast", "max_random_illumination")
        if not all(stds := (self.std_r, self.std_g, self.std_b, self.std_a)):
            raise ValueError(f"std_r, std_g, std_b and std_a may not be 0, but are {stds}")
        if self.dtype is np.uint8 and not self._is_neutral:
            raise UnsupportedError(
                "dtype='uint8' cannot hold pixels after mean_r/g/b, std_r/g/b, scale, "
                "max_random_contrast or max_random_illumination: leave those out, or use "
                "dtype='float32'"
            )

    @cached_property
    def constants(self) -> np.ndarray:
        """Each channel's mean, and below it its factor."""
        means = np.array([self.mean_r, self.mean_g, self.mean_b, self.mean_a], np.float32)
        stds = np.array([self.std_r, self.std_g, self.std_b, self.std_a], np.float32)
        return np.stack([means, np.float32(self.scale) / stds])[:, : self.channels].copy()

    @cached_property
    def has_lighting(self) -> bool:
        return bool(self.max_random_contrast or self.max_random_illumination)

    def refuse_floats(self) -> None:
        """A script's transform gives final values, which leave nothing to do here."""
        if self.dtype is np.uint8 or not self._is_neutral:
            raise ValueError(
                "transform gives floats, which are taken as they are: leave out mean_r/g/b, "
                "std_r/g/b, scale and dtype='uint8', or have it give uint8 pixels"
            )

    def draw_lighting(self, random: Random) -> tuple[float, float]:
        contrast, illumination = self.max_random_contrast, self.max_random_illumination
        return 1 + random.uniform(-contrast, contrast), random.uniform(-illumination, illumination)

    def on_host(self, pixels: np.ndarray, lighting: np.ndarray, out: np.ndarray) -> None:
        """Write one image's result into `out`, in a single pass through a table."""
        import cv2

        if self._is_neutral:
            np.copyto(out, pixels)
            return
        table = self._table(*lighting) if self.has_lighting else self._plain_table
        if self.dtype is np.float16:  # OpenCV 4 lacks it, but only has to move the bits.
            table, out = table.view(np.uint16), out.view(np.uint16)
        cv2.LUT(pixels, table, dst=out)

    def on_device(
        self, pixels: torch.Tensor, lighting: torch.Tensor, constants: torch.Tensor
    ) -> torch.Tensor:
        """The result, from tensors that all lie on one device."""
        dtype = getattr(torch, np.dtype(self.dtype).name)
        if self._is_neutral:
            return pixels.to(dtype)
        mean, factor = constants.to(torch.promote_types(dtype, torch.float32))
        values = pixels - mean
        if self.has_lighting:
            values.mul_(lighting[:, :1, None, None]).add_(lighting[:, 1:, None, None])
        return values.mul_(factor).to(dtype)

    def _table(self, contrast: float, illumination: float) -> np.ndarray:
        """The result for each of the 256 levels of each channel. float16 is rounded only once."""
        mean, factor = self.constants.astype(np.promote_types(self.dtype, np.float32))
        return (((_LEVELS - mean) * contrast + illumination) * factor).astype(self.dtype)

    @cached_property
    def _plain_table(self) -> np.ndarray:
        return self._table(1, 0)

    @cached_property
    def _is_neutral(self) -> bool:
        mean, factor = self.constants
        return not (mean.any() or (factor != 1).any() or self.has_lighting)
