"""An epoch as a series of batches, each cut into steps that threads can share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import NamedTuple

import numpy as np
import torch

from ...batch.split import split_rows
from ...errors import LabelError
from ..prefetch import Step
from ..single_input import batch_at
from .augment import Augmenter
from .normaliser import Normaliser
from .order import Order
from .samples import SAMPLE_ERRORS, Samples, naming

# A step cannot be interrupted, so this bounds how long a reset or an exit waits.
_MAX_STEP_PIXELS = 2**18


class Buffers(NamedTuple):
    """A batch's memory on the host. `images` is NHWC, and uint8 if a device is to normalise it."""

    images: torch.Tensor
    labels: torch.Tensor
    lighting: torch.Tensor


@dataclass
class Staged:
    """A batch on the host. `failures` holds the error of each row that was skipped."""

    buffers: Buffers
    ids: np.ndarray
    positions: np.ndarray
    pad: int
    failures: dict[int, str] = field(default_factory=dict)

    @property
    def good_rows(self) -> np.ndarray:
        """The rows that are neither filler nor skipped."""
        rows = range(len(self.ids) - self.pad)
        return np.array([row for row in rows if row not in self.failures], int)

    def deal(self, sizes: Sequence[int]) -> list[int]:
        """Share the good rows evenly among consecutive shards of these sizes; return their pads.

        Each device then trains on the rows that a module would have cut for it from a whole batch.
        """
        good = self.good_rows
        counts = np.array(split_rows(len(good), (1,) * len(sizes)))
        if self.failures or (self.pad and len(sizes) > 1):
            shards = zip(counts.cumsum() - counts, sizes, strict=True)
            rows = np.concatenate([batch_at(good, start, size)[0] for start, size in shards])
            for array in (*(buffer.numpy() for buffer in self.buffers), self.ids):
                array[...] = array[rows]
        return (np.array(sizes) - counts).tolist()


@dataclass(frozen=True, kw_only=True)
class Batcher:
    """Plans the batches of `samples`.

    A sample's random draws depend on the seed, the epoch and its position alone, so the batches
    are the same however the work is spread.
    """

    samples: Samples
    order: Order
    augment: Augmenter
    normaliser: Normaliser
    allocate: Callable[[], Buffers]
    batch_size: int
    seed: int
    threads: int
    skips_errors: bool
    is_sound: np.ndarray
    """For each sample, whether it has been decoded without an error."""

    def jobs(self, epoch: int, first: int) -> Iterator[tuple[Staged, list[Step]]]:
        """An epoch's batches from number `first` on, still empty, with the steps that fill it."""
        order, size = self.order.of_epoch(epoch), self.batch_size
        pixels = math.prod(self.augment.geometry.size)
        share = min(math.ceil(size / self.threads), math.ceil(_MAX_STEP_PIXELS / pixels))
        shares = [slice(row, row + share) for row in range(0, size, share)]
        for start in range(first * size, len(order), size):
            positions, pad = batch_at(order, start, size)
            batch = Staged(self.allocate(), np.empty(size, np.uint64), positions, pad)
            yield batch, [partial(self._fill, batch, rows, epoch) for rows in shares]

    def _fill(self, batch: Staged, rows: slice, epoch: int) -> None:
        images, labels, lighting = (buffer.numpy()[rows] for buffer in batch.buffers)
        ids, labels = batch.ids[rows], labels.reshape(len(labels), -1)
        scratch = None if images.dtype == np.uint8 else np.empty(images.shape[1:], np.uint8)
        for row, position in enumerate(batch.positions[rows].tolist()):
            random = Random(self.seed << 128 | epoch << 64 | position)
            if self.normaliser.has_lighting:
                lighting[row] = self.normaliser.draw_lighting(random)
            pixels = images[row] if scratch is None else scratch
            try:
                ids[row] = self._load(position, random, pixels, labels[row])
            except SAMPLE_ERRORS as error:
                if not self.skips_errors:
                    raise
                batch.failures[rows.start + row] = str(error)
                continue
            if scratch is not None:
                self.normaliser.on_host(scratch, lighting[row], out=images[row])

    def _load(self, position: int, random: Random, pixels: np.ndarray, labels: np.ndarray) -> int:
        sample = self.samples.read(position)
        with naming(self.samples, position):
            found, width = len(sample.labels), len(labels)
            if found < width or (found > width and not self.samples.is_faces):
                raise LabelError(f"the sample has {found} label(s), but label_width is {width}")
            self.augment(sample.encoded, self.is_sound[position], random, pixels)
        self.is_sound[position] = True
        labels[:] = sample.labels[:width]
        return sample.id
