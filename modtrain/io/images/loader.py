"""An epoch as a series of batches on the host."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import Any, NamedTuple

import numpy as np
import torch

from ...batch.rows import split_rows
from ...errors import FormatError, LabelError, ModtrainWarning
from ..iterator import batch_at
from .datasets import SAMPLE_ERRORS, ImageDataset, locate_errors
from .normaliser import Normaliser
from .prefetch import Task

_PARTITION, _SHUFFLE = range(2)

# A task cannot be interrupted, so this bounds how long a reset or an exit waits.
_MAX_TASK_PIXELS = 2**18


@dataclass(frozen=True)
class EpochSampler:
    """The order of each epoch, for one `part` of `count` samples."""

    count: int
    part: slice
    shuffle: bool
    seed: int

    def of_epoch(self, epoch: int) -> np.ndarray:
        """The positions of the part's samples."""
        positions = np.arange(self.count)
        if not self.shuffle:
            return positions[self.part]
        if self.part != slice(0, self.count):
            # Unseeded, since processes that share no seed must agree on the partition.
            np.random.default_rng([_PARTITION, epoch]).shuffle(positions)
            positions = positions[self.part].copy()
        np.random.default_rng([_SHUFFLE, epoch, self.part.start, self.seed]).shuffle(positions)
        return positions


class HostBuffers(NamedTuple):
    """A batch's memory on the host. `images` is NHWC, and uint8 if a device is to normalise it.

    For DALI, it is an array with an object for each image.
    """

    images: Any
    labels: torch.Tensor
    lighting: torch.Tensor


@dataclass
class StagedBatch:
    """A batch on the host. `failures` holds the error of each row that was skipped."""

    buffers: HostBuffers
    ids: np.ndarray
    positions: np.ndarray
    pad: int
    failures: dict[int, str] = field(default_factory=dict)

    @property
    def good_rows(self) -> np.ndarray:
        """The rows that are neither padding nor skipped."""
        rows = range(len(self.ids) - self.pad)
        return np.array([row for row in rows if row not in self.failures], int)

    def balanced(self, sizes: Sequence[int]) -> tuple[np.ndarray | slice, list[int]]:
        """The rows that split the good ones evenly over shards of these sizes, and each one's pad.

        Each device then trains on the rows that a module would have cut for it from a whole batch.
        """
        good = self.good_rows
        counts = np.array(split_rows(len(good), (1,) * len(sizes)))
        rows: np.ndarray | slice = slice(None)
        if self.failures or (self.pad and len(sizes) > 1):
            shards = zip(counts.cumsum() - counts, sizes, strict=True)
            rows = np.concatenate([batch_at(good, start, size)[0] for start, size in shards])
        return rows, (np.array(sizes) - counts).tolist()

    def rebalance(self, sizes: Sequence[int]) -> list[int]:
        """Put the rows in that order, and return the pads."""
        rows, pads = self.balanced(sizes)
        if not isinstance(rows, slice):
            for array in (*self.arrays(), self.ids, self.positions):
                array[...] = array[rows]
        return pads

    def arrays(self) -> list[np.ndarray]:
        return [each if isinstance(each, np.ndarray) else each.numpy() for each in self.buffers]


@dataclass(frozen=True, kw_only=True)
class BatchLoader:
    """Cuts each batch of an epoch into tasks that threads can share.

    A sample's random draws depend on the seed, the epoch and its position alone, so the batches
    are the same however the work is spread.
    """

    dataset: ImageDataset
    sampler: EpochSampler
    augment: Any
    """An `ImageTransform`, or its like."""
    normaliser: Normaliser
    allocate: Callable[[], HostBuffers]
    batch_size: int
    seed: int
    threads: int
    skips_errors: bool
    is_verified: np.ndarray
    """For each sample, whether it has been decoded without an error."""

    def jobs(self, epoch: int, first: int) -> Iterator[tuple[StagedBatch, list[Task]]]:
        """An epoch's batches from number `first` on, still empty, with the tasks that fill them."""
        order, size = self.sampler.of_epoch(epoch), self.batch_size
        pixels = math.prod(self.augment.size)
        chunk = min(math.ceil(size / self.threads), math.ceil(_MAX_TASK_PIXELS / pixels))
        chunks = [slice(row, row + chunk) for row in range(0, size, chunk)]
        for start in range(first * size, len(order), size):
            positions, pad = batch_at(order, start, size)
            batch = StagedBatch(self.allocate(), np.empty(size, np.uint64), positions, pad)
            yield batch, [partial(self._fill, batch, rows, epoch) for rows in chunks]

    def _fill(self, batch: StagedBatch, rows: slice, epoch: int) -> None:
        images, labels, lighting = (array[rows] for array in batch.arrays())
        ids, labels = batch.ids[rows], labels if labels.ndim > 1 else labels[:, np.newaxis]
        normalises = images.dtype.kind == "f" and not getattr(self.augment, "gives_floats", False)
        scratch = np.empty(images.shape[1:], np.uint8) if normalises else None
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
        sample = self.dataset.read(position)
        with locate_errors(self.dataset, position):
            found, width = len(sample.labels), len(labels)
            if found < width or (found > width and not self.dataset.is_faces):
                raise LabelError(f"the sample has {found} label(s), but label_width is {width}")
            self.augment(sample.encoded, self.is_verified[position], random, pixels)
        self.is_verified[position] = True
        labels[:] = sample.labels[:width]
        return sample.id


@dataclass
class SkippedSamples:
    """The positions that `on_error="skip"` has ever left out, and how many in this epoch."""

    positions: set[int] = field(default_factory=set)
    in_epoch: int = 0
    unreported: str | None = None

    def add(self, batch: StagedBatch, total: int) -> None:
        """Count a batch's failures, its padding aside. It is an error if all `total` fail."""
        for row, error in sorted(batch.failures.items()):
            if row >= len(batch.ids) - batch.pad:
                break
            if (position := int(batch.positions[row])) not in self.positions:
                self.positions.add(position)
                self.unreported = self.unreported or error
            self.in_epoch += 1
            if self.in_epoch == total:
                raise FormatError(f"every sample was skipped. The last was {error}")

    def report(self, owner: str) -> None:
        """Warn, if a sample has been skipped for the first time since the last warning."""
        error, self.unreported = self.unreported, None
        if error is not None:
            warnings.warn(
                f"{owner} has skipped {len(self.positions)} bad sample(s), among them {error}",
                ModtrainWarning,
                stacklevel=3,
            )

    def state_dict(self) -> dict[str, Any]:
        return {**vars(self), "positions": sorted(self.positions)}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> SkippedSamples:
        return cls(set(state["positions"]), state["in_epoch"], state["unreported"])
