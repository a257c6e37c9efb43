"""Random erasing, mixup and CutMix: a few of PyTorch's operators, on the device with the batch."""

import math
from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor

from ... import _cuda
from ..._validation import whole_number
from .options import not_negative

# Those of Zhong et al., 2020, as torchvision has them: a share of the image, and an aspect ratio.
_ERASED_AREA, _ERASED_ASPECT = (0.02, 0.33), (0.3, 3.3)
_ERASING_ATTEMPTS = 10

Box = tuple[int, int, int, int]
"""Top, bottom, left and right."""


@dataclass(frozen=True)
class BatchMixer:
    """`random_erasing` is a probability. `mixup` and `cutmix` are a beta distribution's alpha."""

    random_erasing: float = 0
    mixup: float = 0
    cutmix: float = 0
    num_classes: int | None = None

    def __post_init__(self) -> None:
        not_negative(self, "random_erasing", "mixup", "cutmix")
        if self.random_erasing > 1:
            raise ValueError(f"random_erasing is a probability, but is {self.random_erasing}")
        if self.num_classes is not None:
            whole_number("num_classes", self.num_classes, 1)

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)

    def __call__(self, images: Tensor, labels: Tensor, samples: int, random: Random) -> Tensor:
        """Change NCHW `images` in place, and return their labels. Rows past `samples` are filler.

        With mixing, the labels are a probability for each class.
        """
        if self.random_erasing and samples:
            self._erase(images[:samples], random)
        if not self.mixes:
            return labels
        classes = torch.arange(self.num_classes or 0, device=labels.device)
        shares = (labels.unsqueeze(1) == classes).float()
        if samples > 1:
            other_share = self._mix(images[:samples], random)
            shares[:samples].lerp_(shares[:samples].roll(1, 0), other_share)
        return shares

    def _erase(self, images: Tensor, random: Random) -> None:
        count, _, rows, columns = images.shape
        boxes = torch.tensor([self._erased_box(rows, columns, random) for _ in range(count)])
        top, bottom, left, right = _cuda.to_device(boxes, images.device).T[..., None, None, None]
        y, x = (torch.arange(side, device=images.device) for side in (rows, columns))
        images.masked_fill_(
            ((top <= y[:, None]) & (y[:, None] < bottom)) & ((left <= x) & (x < right)), 0
        )

    def _erased_box(self, rows: int, columns: int, random: Random) -> Box:
        for _ in range(_ERASING_ATTEMPTS if random.random() < self.random_erasing else 0):
            area = rows * columns * random.uniform(*_ERASED_AREA)
            aspect = math.exp(random.uniform(*map(math.log, _ERASED_ASPECT)))
            height, width = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if height < rows and width < columns:
                top, left = random.randint(0, rows - height), random.randint(0, columns - width)
                return top, top + height, left, left + width
        return 0, 0, 0, 0

    def _mix(self, images: Tensor, random: Random) -> float:
        """Mix each image with the one before it, and return that one's share."""
        cuts = not self.mixup or (self.cutmix and random.random() < 0.5)
        alpha = self.cutmix if cuts else self.mixup
        share = random.betavariate(alpha, alpha)
        if not cuts:
            images.lerp_(images.roll(1, 0), share)
            return share
        patch = images
        for axis in (2, 3):
            side = images.shape[axis]
            centre, half = random.randrange(side), int(side * math.sqrt(share) / 2)
            start = max(centre - half, 0)
            patch = patch.narrow(axis, start, min(centre + half, side) - start)
        patch.copy_(patch.roll(1, 0))
        return patch.numel() / images.numel()
