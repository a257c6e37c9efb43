"""Batches from a Python callback."""

from __future__ import annotations

import multiprocessing
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ..._validation import whole_number
from ...batch.data_batch import DataDesc
from ...batch.normalise import InputSpec
from ..iterator import StateDict, WholeBatchIter
from .collate import allocate_private
from .delivery import Delivery
from .info import BatchInfo
from .makers import ByBatch, BySample, Made, Maker, seeded
from .workers import WorkerPool

Names = str | Sequence[str] | None


class MakerIter(WholeBatchIter):
    """Iterates over a maker's batches. Its seed, epoch and iteration are all its state."""

    def __init__(
        self,
        maker: Maker,
        seed: int,
        num_workers: int,
        prefetch: int,
        start_method: str | None,
        context: Any,
    ) -> None:
        super().__init__(maker.batch_size)
        if start_method not in (None, *(methods := multiprocessing.get_all_start_methods())):
            raise ValueError(f"start_method must be one of {methods}, but is {start_method!r}")
        self._maker, self._seed = maker, seed
        self._num_workers = whole_number("num_workers", num_workers, 0)
        self._prefetch = whole_number("prefetch", prefetch, 0)
        self._start_method = start_method
        self._delivery = Delivery(context, maker.inputs)
        self._home_thread = threading.get_ident()
        self._coming = BatchInfo(iteration=0, epoch_idx=0)
        self._setup: StateDict = {"batch size": self.batch_size}
        self._is_over = False
        self._peeked: Made | None = None
        self._descriptions: list[list[DataDesc]] | None = None
        self._pool: WorkerPool | None = None
        if self._num_workers:
            self._open_pool()  # A fork is safest early, before training has started its threads.

    @property
    def provide_data(self) -> list[DataDesc]:
        """The data arrays of a full batch like the first, over all devices."""
        return self._describe()[0]

    @property
    def provide_label(self) -> list[DataDesc]:
        """The label arrays of a full batch like the first, over all devices."""
        return self._describe()[1]

    def reset(self) -> None:
        """Begin the next epoch, unless nothing has been read of this one."""
        if self._coming.iteration or self._is_over:
            self._seek_epoch(self._coming.epoch_idx + 1)

    def close(self) -> None:
        """End the workers now. They start again if another batch is asked for."""
        if self._pool is not None:
            self._pool.close()

    def __enter__(self) -> MakerIter:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _seek_epoch(self, epoch: int, iteration: int = 0) -> None:
        """Make the next batch number `iteration` of `epoch`."""
        if (position := BatchInfo(iteration, int(epoch))) != self._coming:
            self._coming, self._peeked = position, None
        self._is_over = False
        if self._peeked is None and self._pool is not None and self._pool.is_open():
            self._pool.prefetch_from(position)

    def _get_state(self) -> StateDict:
        return {
            "setup": self._setup,
            "seed": self._seed,
            "epoch": self._coming.epoch_idx,
            "iteration": self._coming.iteration,
            "is_over": self._is_over,
        }

    def _set_state(self, state: StateDict) -> bool:
        if state["setup"] != self._setup:
            self._seek_epoch(state["epoch"])
            return False
        if state["seed"] != self._seed:
            self._reseed(state["seed"])
        self._seek_epoch(state["epoch"], state["iteration"])
        self._is_over = state["is_over"]
        return True

    def _reseed(self, seed: int) -> None:
        self._seed, self._peeked = seed, None
        self.close()  # The workers were started with the old seed.
        if self._num_workers:
            self._open_pool()

    def _ids(self, info: BatchInfo) -> np.ndarray | None:
        """The `index` of a batch."""
        return None

    def _fetch(self) -> Any:
        if self._is_over:
            return None
        info = self._coming
        (arrays, self._is_over), self._peeked = self._peeked or self._make(info), None
        if not arrays:
            return None
        self._coming = info._replace(iteration=info.iteration + 1)
        return self._delivery.deliver(arrays, self._ids(info))

    def _make(self, info: BatchInfo) -> Made:
        if self._num_workers:
            made = self._open_pool().get(info)
        elif threading.get_ident() == self._home_thread:
            with seeded(self._seed, info):
                made = self._maker.make(info, allocate_private)
        else:  # The thread that trains is drawing from the global generators meanwhile.
            made = self._maker.make(info, allocate_private)
        if made.arrays and self._descriptions is None:
            self._descriptions = self._delivery.describe(made.arrays, self.batch_size)
        return made

    def _describe(self) -> list[list[DataDesc]]:
        if self._descriptions is None and not self._is_over:
            self._peeked = self._peeked or self._make(self._coming)
        if self._descriptions is None and self._coming.iteration:  # Resumed at an epoch's end.
            self._make(self._coming._replace(iteration=0))
        if self._descriptions is None:
            raise ValueError(
                f"the source raised StopIteration at the start of epoch {self._coming.epoch_idx}, "
                "so the shapes of its batches are unknown"
            )
        return self._descriptions

    def _open_pool(self) -> WorkerPool:
        if self._pool is None or not self._pool.is_open():
            self._pool = WorkerPool(
                self._maker, self._seed, self._num_workers, self._prefetch, self._start_method
            )
        return self._pool


class ExternalSourceIter(MakerIter):
    """Batches from a callback, which is told what to make and may run in worker processes.

    The callback returns a tuple of its data and label arrays, or a dict of them by name, and
    raises StopIteration to end the epoch. A short last batch is kept. If it depends only on its
    argument and the global random generators, the batches are the same with any workers.

    Args:
        source: Called with a `SampleInfo` for each sample.
        batch_size: The samples in a batch, over all devices.
        batch: Call `source` once for each batch instead, with its number in the epoch.
        batch_info: With `batch`, pass a `BatchInfo` in place of that number.
        num_workers: The processes that call `source`. With 0, this one does.
        prefetch: The batches that each worker makes ahead.
        context: The device to put batches on. For a list, each batch is a list of shards.
        data_names: A name for each data array.
        label_names: A name for each label array.
        seed: Decides what `source` draws from `np.random`, `random` and torch. By default, it is
            the last that was given to `mx.random.seed`.
        start_method: "fork", "spawn" or "forkserver". By default, the one that `multiprocessing`
            was set to, else "fork" on Linux and "spawn" elsewhere.
    """

    def __init__(
        self,
        source: Callable[[Any], Any],
        batch_size: int,
        *,
        batch: bool = False,
        batch_info: bool = False,
        num_workers: int = 0,
        prefetch: int = 2,
        context: Any = None,
        data_names: Names = ("data",),
        label_names: Names = ("softmax_label",),
        seed: int | None = None,
        start_method: str | None = None,
    ) -> None:
        if not callable(source):
            raise TypeError(
                f"source must be callable, but is a {type(source).__name__}. For an indexable "
                "dataset use DatasetIter; an iterable of batches goes straight into fit."
            )
        if batch_info and not batch:
            raise ValueError("batch_info=True needs batch=True: per sample, source gets SampleInfo")
        common = source, named(data_names, label_names), whole_number("batch_size", batch_size, 1)
        maker = ByBatch(*common, batch_info) if batch else BySample(*common)
        super().__init__(maker, chosen_seed(seed), num_workers, prefetch, start_method, context)


def named(data_names: Names, label_names: Names) -> InputSpec:
    """The inputs of these names, of which there may be one, several or, for labels, None."""
    data, labels = (
        (names,) if isinstance(names, str) else tuple(names or ())
        for names in (data_names, label_names)
    )
    if not data or len({*data, *labels}) < len(data + labels):
        raise ValueError(
            "data_names needs at least one name, and all names must differ, but they are "
            f"{list(data)} and {list(labels)}"
        )
    return InputSpec(data, labels)


def chosen_seed(seed: int | None) -> int:
    """`seed` as an unsigned number; for None, the one that `mx.random.seed` last set."""
    return (torch.initial_seed() if seed is None else operator.index(seed)) % 2**64
