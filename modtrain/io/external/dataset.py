"""Batches from anything that has a length and can be indexed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from ..._validation import part_of, whole_number
from ..adapters.base import known_length
from .collate import Collator
from .info import BatchInfo
from .iterator import MakerIter, Names, chosen_seed, named
from .makers import Maker


class DatasetIter(MakerIter):
    """Batches from an indexable dataset: PyTorch's, Hugging Face's, Gluon's, or a list.

    A sample is a tuple of its data and labels, or a dict of them by name, whose other keys are
    left out. A short last batch is kept, and a batch's `index` holds its dataset indices.

    Args:
        dataset: Anything with `len(dataset)` and `dataset[i]`.
        batch_size: The samples in a batch, over all devices.
        shuffle: Whether each epoch has an order of its own, drawn from `seed`.
        transform: Takes one sample as the dataset gives it, and returns the one to use.
        num_parts: Cut each epoch into this many parts, which together have each sample once
            if their `seed` is the same.
        part_index: The part to read.

    The other arguments are those of `ExternalSourceIter`.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        shuffle: bool = False,
        transform: Callable[[Any], Any] | None = None,
        *,
        num_workers: int = 0,
        prefetch: int = 2,
        context: Any = None,
        data_names: Names = ("data",),
        label_names: Names = ("softmax_label",),
        num_parts: int = 1,
        part_index: int = 0,
        seed: int | None = None,
        start_method: str | None = None,
    ) -> None:
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be callable, but is a {type(transform).__name__}")
        if shuffle and num_parts > 1 and seed is None:
            seed = 0  # Processes are often seeded by rank, but their parts need one order.
        count, seed = _length_of(dataset), chosen_seed(seed)
        batch_size = whole_number("batch_size", batch_size, 1)
        part = part_of(count, num_parts, part_index)
        self._order = _Order(count, part, batch_size, seed if shuffle else None)
        inputs = named(data_names, label_names)
        maker = _ByIndex(transform or _unchanged, inputs, batch_size, dataset, self._order)
        # Parts share their order, but not their augmentations.
        seed += int(part_index) << 64
        super().__init__(maker, seed, num_workers, prefetch, start_method, context)
        self._setup |= {
            "number of samples": count,
            "number of parts": int(num_parts),
            "shuffle": bool(shuffle),
        }

    def __len__(self) -> int:
        """The batches in an epoch."""
        return -(-(self._order.part.stop - self._order.part.start) // self.batch_size)

    def _reseed(self, seed: int) -> None:
        part_index, shared = self._seed >> 64, seed % 2**64
        if self._order.seed is not None:
            self._order.seed = shared
        super()._reseed(shared + (part_index << 64))

    def _ids(self, info: BatchInfo) -> np.ndarray:
        return self._order.of_batch(info)


@dataclass
class _Order:
    """Which samples are in which batch. Each process works it out for itself."""

    count: int
    part: slice
    batch_size: int
    seed: int | None
    _shuffled: tuple[list[int], np.ndarray] | None = field(default=None, repr=False)

    def of_batch(self, info: BatchInfo) -> np.ndarray:
        start = self.part.start + info.iteration * self.batch_size
        positions = np.arange(start, min(start + self.batch_size, self.part.stop))
        if self.seed is None:
            return positions
        entropy = [self.seed, info.epoch_idx]
        if self._shuffled is None or self._shuffled[0] != entropy:
            self._shuffled = entropy, np.random.default_rng(entropy).permutation(self.count)
        return self._shuffled[1][positions]


@dataclass
class _ByIndex(Maker):
    """Its `source` is the transform."""

    dataset: Any
    order: _Order

    def _fill(self, collator: Collator, info: BatchInfo) -> None:
        indices = self.order.of_batch(info).tolist()
        if not indices:
            raise StopIteration
        try:
            for index, sample in zip(indices, self._samples(indices), strict=True):
                collator.add_sample(self.source(sample), f"dataset[{index}]")
        except StopIteration as error:  # It would end the epoch early, and unnoticed.
            raise RuntimeError(
                f"the dataset or its transform raised StopIteration on one of the samples {indices}"
            ) from error

    def _samples(self, indices: list[int]) -> Iterable[Any]:
        # One call for a batch, which makes Hugging Face's datasets several times as fast.
        if fetch_many := getattr(self.dataset, "__getitems__", None):
            samples = fetch_many(indices)
            if isinstance(samples, list) and len(samples) == len(indices):
                return samples
        return (self.dataset[index] for index in indices)


def _unchanged(sample: Any) -> Any:
    return sample


def _length_of(dataset: Any) -> int:
    kind, count = type(dataset).__name__, known_length(dataset)
    if isinstance(dataset, Mapping) and dataset and 0 not in dataset:
        raise TypeError(
            f"the {kind} has the keys {list(dataset)[:8]}, but a dataset is indexed by number. "
            "Pass one of its splits or, for a dict of arrays, use NDArrayIter."
        )
    if count is None or not hasattr(dataset, "__getitem__") or isinstance(dataset, IterableDataset):
        raise TypeError(
            f"DatasetIter needs len(dataset) and dataset[i], which a {kind} does not offer. "
            "Batch a stream with a DataLoader, and pass that to fit."
        )
    if count == 0:
        raise ValueError(f"the {kind} is empty, so there would be no batches")
    return count
