"""Making any batch of any epoch, seeded by its position. A maker is all that a worker is sent."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from ...batch.normalise import InputSpec
from .collate import Allocate, Collator
from .info import BatchInfo, SampleInfo


class Made(NamedTuple):
    """A batch's data and label arrays, or none if its epoch had ended."""

    arrays: list[np.ndarray]
    is_last: bool


@dataclass
class Maker:
    """Makes any batch of any epoch, in any order."""

    source: Callable[[Any], Any]
    inputs: InputSpec
    batch_size: int

    def make(self, info: BatchInfo, allocate: Allocate) -> Made:
        collator = Collator(self.inputs, self.batch_size, allocate)
        try:
            self._fill(collator, info)
        except StopIteration:
            return Made(collator.filled(), is_last=True)
        return Made(collator.filled(), is_last=False)

    def _fill(self, collator: Collator, info: BatchInfo) -> None:
        """Raises StopIteration if the epoch ends before the batch is full."""
        raise NotImplementedError


class BySample(Maker):
    """Calls the source once for each sample."""

    def _fill(self, collator: Collator, info: BatchInfo) -> None:
        first = info.iteration * self.batch_size
        for row in range(self.batch_size):
            sample = self.source(SampleInfo(first + row, row, *info))
            collator.add_sample(sample, f"sample {first + row} of epoch {info.epoch_idx}")


@dataclass
class ByBatch(Maker):
    """Calls the source once."""

    takes_info: bool

    def _fill(self, collator: Collator, info: BatchInfo) -> None:
        batch = self.source(info if self.takes_info else info.iteration)
        collator.add_batch(batch, f"batch {info.iteration} of epoch {info.epoch_idx}")


@contextmanager
def seeded(seed: int, info: BatchInfo) -> Iterator[None]:
    """Seed the global generators of NumPy, Python and torch for a block, and then restore them.

    Were they not restored, a source would disturb dropout, and workers would change a run.
    """
    entropy = np.random.SeedSequence(seed, spawn_key=info)
    for_numpy, for_python, for_torch = entropy.generate_state(3, np.uint64).tolist()
    before = np.random.mtrand.get_bit_generator(), random.getstate(), torch.get_rng_state()
    try:
        np.random.mtrand.set_bit_generator(_scratch_generator(before[0]))
        np.random.seed(divmod(for_numpy, 2**32))
        random.seed(for_python)
        torch.default_generator.manual_seed(for_torch)
        yield
    finally:
        np.random.mtrand.set_bit_generator(before[0])
        random.setstate(before[1])
        torch.set_rng_state(before[2])


@lru_cache(maxsize=8)
def _scratch_generator(original: np.random.BitGenerator) -> np.random.MT19937:
    """Seeding `original` would pass for the user's `np.random.seed`, and a new one is slow."""
    return np.random.MT19937()
