"""The usual chain of augmenters, from keywords."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import ShapeError
from ..ops.images import EIGENVALUES, EIGENVECTORS
from . import augmenters, colour

# ImageNet's colours: their principal components, means and standard deviations.
_EIGENVALUES, _EIGENVECTORS = np.array(EIGENVALUES), np.array(EIGENVECTORS)
_MEAN, _STD = (123.68, 116.28, 103.53), (58.395, 57.12, 57.375)


def CreateAugmenter(
    data_shape: Sequence[int],
    resize: int = 0,
    rand_crop: bool = False,
    rand_resize: bool = False,
    rand_mirror: bool = False,
    mean: Any = None,
    std: Any = None,
    brightness: float = 0,
    contrast: float = 0,
    saturation: float = 0,
    hue: float = 0,
    pca_noise: float = 0,
    rand_gray: float = 0,
    inter_method: int = 2,
) -> list[augmenters.Augmenter]:
    """Augmenters that end in a float32 image for `data_shape`, which is (channels, height, width).

    `mean` and `std` are a value for each channel, or True for ImageNet's.
    """
    if rand_resize and not rand_crop:
        raise ValueError("rand_resize is a kind of random crop: pass rand_crop=True as well")
    size = data_shape[2], data_shape[1]
    crop = augmenters.RandomCropAug if rand_crop else augmenters.CenterCropAug
    mean, std = _per_channel("mean", mean, _MEAN), _per_channel("std", std, _STD)
    steps = [
        resize > 0 and augmenters.ResizeAug(resize, inter_method),
        rand_resize and augmenters.RandomSizedCropAug(size, 0.08, interp=inter_method),
        not rand_resize and crop(size, inter_method),
        rand_mirror and augmenters.HorizontalFlipAug(0.5),
        augmenters.CastAug(),
        any((brightness, contrast, saturation))
        and colour.ColorJitterAug(brightness, contrast, saturation),
        hue and colour.HueJitterAug(hue),
        pca_noise > 0 and colour.LightingAug(pca_noise, _EIGENVALUES, _EIGENVECTORS),
        rand_gray > 0 and colour.RandomGrayAug(rand_gray),
        (mean is not None or std is not None) and colour.ColorNormalizeAug(mean, std),
    ]
    return [step for step in steps if isinstance(step, augmenters.Augmenter)]


def _per_channel(name: str, values: Any, of_imagenet: Sequence[float]) -> Any:
    if values is None or values is False:
        return None
    values = np.array(of_imagenet, np.float32) if values is True else np.atleast_1d(values)
    if len(values) not in (1, 3):
        raise ShapeError(f"{name} needs 1 value or 3, but has shape {values.shape}")
    return values
