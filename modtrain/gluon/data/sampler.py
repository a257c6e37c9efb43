"""Which samples are read, and in what order."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ... import random
from ..._validation import whole_number

_LAST_BATCHES = ("keep", "discard", "rollover")


class Sampler:
    """Positions in a dataset. A subclass defines `__iter__` and `__len__`."""

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError

    def __len__(self) -> int:
        raise NotImplementedError


class SequentialSampler(Sampler):
    """`length` positions in order, from `start`."""

    def __init__(self, length: int, start: int = 0) -> None:
        self._positions = range(start, start + length)

    def __iter__(self) -> Iterator[int]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)


class RandomSampler(Sampler):
    """The positions below `length`, in a new order each time. It is seeded as `NDArrayIter` is."""

    def __init__(self, length: int) -> None:
        self._length = length

    def __iter__(self) -> Iterator[int]:
        random.shuffle(positions := np.arange(self._length))
        return iter(positions.tolist())

    def __len__(self) -> int:
        return self._length


class FilterSampler(Sampler):
    """The positions of the samples of `dataset` for which `fn` holds."""

    def __init__(self, fn: Callable[[Any], Any], dataset: Any) -> None:
        self._positions = [position for position in range(len(dataset)) if fn(dataset[position])]

    def __iter__(self) -> Iterator[int]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)


class BatchSampler(Sampler):
    """Lists of `batch_size` of `sampler`'s positions.

    `last_batch` says what becomes of a shorter last one: "keep" it, "discard" it, or "rollover"
    into the next epoch.
    """

    def __init__(self, sampler: Iterable[Any], batch_size: int, last_batch: str = "keep") -> None:
        if last_batch not in _LAST_BATCHES:
            raise ValueError(f"last_batch must be one of {_LAST_BATCHES}, but is {last_batch!r}")
        self._sampler: Any = sampler
        self._batch_size, self._last_batch = whole_number("batch_size", batch_size, 1), last_batch
        self._carried: list[Any] = []

    def __iter__(self) -> Iterator[list[Any]]:
        batch, self._carried = self._carried, []
        for position in self._sampler:
            batch.append(position)
            if len(batch) == self._batch_size:
                yield batch
                batch = []
        if self._last_batch == "rollover":
            self._carried = batch
        elif self._last_batch == "keep" and batch:
            yield batch

    def __len__(self) -> int:
        whole, rest = divmod(len(self._carried) + len(self._sampler), self._batch_size)
        return whole + (self._last_batch == "keep" and rest > 0)
