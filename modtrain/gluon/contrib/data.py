"""A further sampler: `mx.gluon.contrib.data`."""

from collections.abc import Iterator
from itertools import chain

from ..._validation import whole_number
from ..data.sampler import Sampler

__all__ = ["IntervalSampler"]


class IntervalSampler(Sampler):
    """Every `interval`-th position below `length`, which lays a text out in a batch's rows.

    Args:
        rollover: whether it then goes on from 1, from 2 and so on, and so gives every position.
    """

    def __init__(self, length: int, interval: int, rollover: bool = True) -> None:
        starts = range(whole_number("interval", interval, 1) if rollover else 1)
        self._runs = [range(start, length, interval) for start in starts]

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self._runs)

    def __len__(self) -> int:
        return sum(map(len, self._runs))
