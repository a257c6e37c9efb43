"""Objects in an image, and the windows that a detector is trained on.

An object is a row of (class, left, top, right, bottom, ...). It and a window, which is (left, top,
right, bottom), are in shares of the image's sides.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from random import Random
from typing import NamedTuple

import numpy as np

from ...errors import LabelError

Window = np.ndarray
PerSampler = float | Sequence[float]


def objects_of(label: np.ndarray) -> np.ndarray:
    """A view of those in a stored label: its header's width, an object's, and so on."""
    header, width = map(int, label[:2]) if len(label) > 1 else (0, 0)
    if not 2 <= header <= len(label) or width < 5 or (len(label) - header) % width:
        raise LabelError(
            f"a label of {len(label)} value(s) that starts with {label[:2].tolist()} is not one "
            "for detection. That has its header's width (2 or more), an object's width (5 or "
            "more), the rest of the header, and the objects."
        )
    return label[header:].reshape(-1, width)


def seen_from(objects: np.ndarray, window: Window) -> np.ndarray:
    """`objects` in the image that `window` cuts out, or pads it to."""
    moved = objects.copy()
    moved[:, 1:5] = (objects[:, 1:5] - np.tile(window[:2], 2)) / np.tile(window[2:] - window[:2], 2)
    moved[:, 1:5] = moved[:, 1:5].clip(0, 1)
    return moved


class _Sampler(NamedTuple):
    scales: Sequence[float]
    aspect_ratios: Sequence[float]
    overlaps: Sequence[float]
    sample_coverages: Sequence[float]
    object_coverages: Sequence[float]
    trials: int


@dataclass(frozen=True)
class RandomCrop:
    """SSD's crops, with MXNet's arguments. Each of the samplers has its own ranges, or all one.

    A window is taken if for some object, their overlap over their union, over the window, and over
    the object are all within range. It keeps the objects whose centre it holds; or with "overlap",
    those of which it holds more than `emit_overlap_thresh`.
    """

    rand_crop_prob: float = 0
    num_crop_sampler: int = 1
    min_crop_scales: PerSampler = 0
    max_crop_scales: PerSampler = 1
    min_crop_aspect_ratios: PerSampler = 1
    max_crop_aspect_ratios: PerSampler = 1
    min_crop_overlaps: PerSampler = 0
    max_crop_overlaps: PerSampler = 1
    min_crop_sample_coverages: PerSampler = 0
    max_crop_sample_coverages: PerSampler = 1
    min_crop_object_coverages: PerSampler = 0
    max_crop_object_coverages: PerSampler = 1
    max_crop_trials: PerSampler = 25
    crop_emit_mode: str = "center"
    emit_overlap_thresh: float = 0.3

    def __post_init__(self) -> None:
        if self.crop_emit_mode not in ("center", "overlap"):
            raise ValueError(
                f"crop_emit_mode is 'center' or 'overlap', not {self.crop_emit_mode!r}"
            )
        for field in fields(self):
            if field.type is PerSampler and np.size(getattr(self, field.name)) not in (
                1,
                self.num_crop_sampler,
            ):
                raise ValueError(
                    f"{field.name} needs one value, or one for each of the {self.num_crop_sampler} "
                    "that num_crop_sampler asks for"
                )

    def __call__(
        self, objects: np.ndarray, aspect_ratio: float, random: Random
    ) -> tuple[Window, np.ndarray] | None:
        """A window for an image of this width over height, and the objects that are left."""
        if random.random() >= self.rand_crop_prob:
            return None
        for sampler in map(
            self._sampler, random.sample(range(self.num_crop_sampler), self.num_crop_sampler)
        ):
            for _ in range(sampler.trials):
                window = _window(sampler, aspect_ratio, random)
                if (
                    not len(objects)
                    or (is_kept := self._kept(sampler, objects[:, 1:5], window)).any()
                ):
                    return window, seen_from(objects[is_kept] if len(objects) else objects, window)
        return None

    def _sampler(self, number: int) -> _Sampler:
        def own(name: str) -> float:
            return np.broadcast_to(getattr(self, name), self.num_crop_sampler)[number]

        ranges = [
            (own(f"min_crop_{name}"), own(f"max_crop_{name}")) for name in _Sampler._fields[:-1]
        ]
        return _Sampler._make([*ranges, int(own("max_crop_trials"))])

    def _kept(self, sampler: _Sampler, boxes: np.ndarray, window: Window) -> np.ndarray:
        shared = _areas(boxes.clip(np.tile(window[:2], 2), np.tile(window[2:], 2)))
        own, whole = _areas(boxes).clip(1e-12), _areas(window).clip(1e-12)
        measures = (shared / (own + whole - shared), shared / whole, shared / own)
        ranges = zip(measures, sampler[2:5], strict=True)
        fits = [(least <= each) & (each.clip(max=1) <= most) for each, (least, most) in ranges]
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        if self.crop_emit_mode == "center":
            is_kept = ((window[:2] <= centres) & (centres < window[2:])).all(1)
        else:
            is_kept = measures[2] > self.emit_overlap_thresh
        return is_kept & np.all(fits, 0).any()


def _window(sampler: _Sampler, aspect_ratio: float, random: Random) -> Window:
    scale = max(random.uniform(*sampler.scales), 1e-3)
    least, most = (ratio / aspect_ratio for ratio in sampler.aspect_ratios)
    stretch = math.sqrt(random.uniform(max(least, scale**2), min(most, scale**-2)))
    size = np.minimum([scale * stretch, scale / stretch], 1)
    corner = (1 - size) * (random.random(), random.random())
    return np.concatenate([corner, corner + size])


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).clip(0).prod(-1)
