"""All-reducing gradients in buckets, each as soon as the backward pass has filled it."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from .._distributed import ProcessGroup, Wait
from ..engine.replica import FlatArrays

# The last bucket leaves after the backward pass, and so is small if there are this many.
_WANTED = 8

# In bytes. A smaller one costs more in latency than it saves, and a larger one fills a link anyway.
_SMALLEST, _LARGEST = 384 << 10, 25 << 20


class Bucket(NamedTuple):
    names: frozenset[str]
    values: Tensor
    """The part of a flat buffer that holds them."""


class GradientBuckets:
    """The `trained` ones of `arrays`, which has them in the order of the model's parameters.

    All workers send the buckets in one order, last layers first, whenever each gets to it. So one
    with a parameter that this pass does not use holds up the others until `finish`.
    """

    def __init__(
        self, arrays: FlatArrays, trained: Sequence[str], process_group: ProcessGroup
    ) -> None:
        self.arrays, self.trained, self._process_group = arrays, trained, process_group
        position = {name: number for number, name in enumerate(trained)}
        self._buckets = sorted(
            _cut(arrays, position), key=lambda bucket: -min(map(position.__getitem__, bucket.names))
        )
        self._ready: set[str] = set()
        self._waits: list[Wait] = []

    def note_ready(self, name: str) -> None:
        """This gradient is whole."""
        self._ready.add(name)
        while (sent := len(self._waits)) < len(self._buckets):
            if not self._buckets[sent].names <= self._ready:
                break
            self._waits.append(self._process_group.all_reduce(self._buckets[sent].values))

    def has_left(self, name: str) -> bool:
        """Whether its bucket is on its way, and so must not be written to."""
        if name not in self._ready:
            return False
        return any(name in bucket.names for bucket in self._buckets[: len(self._waits)])

    def finish(self) -> list[Wait]:
        """Send the rest, and be ready for another step."""
        rest = self._buckets[len(self._waits) :]
        waits = self._waits + [self._process_group.all_reduce(bucket.values) for bucket in rest]
        self._ready, self._waits = set(), []
        return waits


def _cut(arrays: FlatArrays, trained: Collection[str]) -> Iterator[Bucket]:
    whole = sum(arrays[name].nbytes for name in trained)
    size = min(max(whole // _WANTED, _SMALLEST), _LARGEST)

    def bucket(names: list[str], buffer: Tensor) -> Bucket:
        start, last = arrays.slices[names[0]].offset, names[-1]
        return Bucket(
            frozenset(names), buffer[start : arrays.slices[last].offset + arrays[last].numel()]
        )

    for buffer in arrays.buffers:
        own = [name for name, at in arrays.slices.items() if at.dtype is buffer.dtype]
        names, filled = list[str](), 0
        for name in sorted(own, key=lambda name: arrays.slices[name].offset):
            if names and (name not in trained or filled + arrays[name].nbytes / 2 > size):
                yield bucket(names, buffer)
                names, filled = [], 0
            if name in trained:
                names.append(name)
                filled += arrays[name].nbytes
        if names:
            yield bucket(names, buffer)
