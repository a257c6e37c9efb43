"""What a pipeline is fed for one image: its file, and the native loader's draws as numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from random import Random

import numpy as np

from ...io.images.augment import ImageTransform
from ...io.images.decode import EncodedImage
from ...io.images.geometry import CropImage, PadImage, Size, Transform, WarpImage, cheapest_plan
from ...io.images.rand_augment import ADJUSTMENTS, FULL_MAGNITUDE, WARPS

Inputs = dict[str, np.ndarray]


@dataclass(frozen=True)
class SampleInputs:
    """Stands where the native loader has `transform`. With `verifies`, it also looks for damage."""

    transform: ImageTransform
    channels: int
    verifies: bool

    @property
    def size(self) -> Size:
        return self.transform.size

    @cached_property
    def has_canvas(self) -> bool:
        """Whether the whole image has to be changed, before a window of it is resized."""
        geometry = self.transform.geometry
        is_resized_again = geometry.draws_windows or geometry.max_crop_size != -1
        is_resized_again = is_resized_again or geometry.resize < max(self.size)
        return bool(geometry.warps or geometry.pad or (geometry.resize != -1 and is_resized_again))

    @cached_property
    def decodes_window(self) -> bool:
        return self.transform.geometry.draws_windows and not self.has_canvas

    def __call__(self, encoded: bytes, is_verified: bool, random: Random, out: np.ndarray) -> None:
        """Put the `Inputs` into `out`, which holds one object. It draws as `transform` does."""
        transform, source = self.transform, EncodedImage(encoded, self.channels)
        if not source.is_reducible or source.header.orientation != 1:
            # DALI's decoders differ over all but plain JPEGs, from each other and from Pillow.
            encoded = _uncompressed(source.pixels())
        elif self.verifies and not is_verified:
            source.pixels(reduction=8)
        steps = transform.geometry.steps(source.size, random)
        is_reduced = cheapest_plan(source.size, steps, transform.may_reduce(source)).reduction > 1
        inputs = {
            "file": np.frombuffer(encoded, np.uint8),
            "smooths": np.array(is_reduced),
            **self._geometry(source.size, steps),
            "mirror": np.array(transform.geometry.mirrors(random), np.int32),
        }
        if not transform.colour.is_neutral:
            inputs |= {k: _floats(v) for k, v in transform.colour.draw_jitters(random).items()}
        if transform.colour.pca_noise:
            inputs["noise"] = _floats(np.floor(transform.colour.draw_noise(random)))
        for number, operation in enumerate(transform.policy.draw(random)):
            name = "identity" if operation.name in WARPS else operation.name
            inputs[f"warp{number}"] = _floats(operation.inverse_warp(*self.size))
            inputs[f"adjustment{number}"] = np.array(ADJUSTMENTS.index(name), np.int32)
            inputs[f"bin{number}"] = np.array(FULL_MAGNITUDE + operation.magnitude, np.int32)
        out[0] = inputs

    def _geometry(self, size: Size, steps: list[Transform]) -> Inputs:
        inputs: Inputs = {}
        if self.has_canvas:
            if self.transform.geometry.resize != -1:
                size = steps.pop(0).size
                inputs["resized"] = _floats(size)
            if isinstance(warp := steps[0], WarpImage):
                size = steps.pop(0).size
                # OpenCV's pixels are centred on whole numbers, and DALI's on halves.
                linear, shift = warp.matrix[:, :2], warp.matrix[:, 2]
                inputs["warp"] = _floats(np.column_stack([linear, shift + 0.5 - linear.sum(1) / 2]))
                inputs["warped"] = _floats(size)
            if isinstance(steps[0], PadImage):
                size = steps.pop(0).size
                inputs["padded"] = np.array(size, np.int32)
        start, end = _window(size, steps)
        if self.decodes_window:
            corner, far = np.floor(start), np.minimum(np.ceil(end), size)
            inputs |= {"corner": corner.astype(np.int32), "extent": (far - corner).astype(np.int32)}
            start, end = start - corner, end - corner
        return inputs | {"start": _floats(start), "end": _floats(end)}


def _window(size: Size, steps: Sequence[Transform]) -> tuple[np.ndarray, np.ndarray]:
    """The corners of what these resizes and crops keep of an image, so that one resize does all."""
    start, extent = np.zeros(2), np.array(size, float)
    for step in steps:
        if isinstance(step, CropImage):
            scale = extent / size
            start, extent = start + scale * (step.top, step.left), scale * step.size
        size = step.size
    return start, start + extent


def _uncompressed(pixels: np.ndarray) -> bytes:
    """As a PGM or a PPM file."""
    rows, columns, channels = pixels.shape
    return b"P%d\n%d %d\n255\n" % (5 if channels == 1 else 6, columns, rows) + pixels.tobytes()


def _floats(values: object) -> np.ndarray:
    return np.array(values, np.float32)
