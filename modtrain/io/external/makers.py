"""The ways to make the batch at a given place. A maker is all that a worker is sent."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...batch.normalise import InputSpec
from .columns import Allocate, Columns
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
        columns = Columns(self.inputs, self.batch_size, allocate)
        try:
            self._fill(columns, info)
        except StopIteration:
            return Made(columns.filled(), is_last=True)
        return Made(columns.filled(), is_last=False)

    def _fill(self, columns: Columns, info: BatchInfo) -> None:
        """Raises StopIteration if the epoch ends before the batch is full."""
        raise NotImplementedError


class BySample(Maker):
    """Calls the source once for each row."""

    def _fill(self, columns: Columns, info: BatchInfo) -> None:
        first = info.iteration * self.batch_size
        for row in range(self.batch_size):
            sample = self.source(SampleInfo(first + row, row, *info))
            columns.add_sample(sample, f"sample {first + row} of epoch {info.epoch_idx}")


@dataclass
class ByBatch(Maker):
    """Calls the source once."""

    takes_info: bool

    def _fill(self, columns: Columns, info: BatchInfo) -> None:
        batch = self.source(info if self.takes_info else info.iteration)
        columns.add_batch(batch, f"batch {info.iteration} of epoch {info.epoch_idx}")
