"""Built-in metrics as kernels on fixed tensors, which a CUDA graph can launch with one call."""

import uuid
from collections.abc import Hashable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from .labels import Ignored, RangeCheck
from .shards import Leaf, read_shards
from .streaming import Stats, StreamingMetric

__all__: list[str] = []


def settings(leaves: Sequence[Leaf]) -> Hashable:
    """All that `RunningTotals` takes for granted: which metrics these are, and how they are set."""
    return tuple(
        (id(metric), str(metric.output_names), str(metric.label_names), *_options(metric))
        for leaf, parents in leaves
        for metric in (leaf, *parents)
    )


def _options(metric: Any) -> Iterator[Any]:
    return (value for value in vars(metric).values() if isinstance(value, Number | str | None))


class RunningTotals:
    """What one metric has counted on one GPU, in tensors that `add` updates in place.

    The metric holds them among its unread statistics, and lets go of them when it is read or
    reset. They then start from zero.
    """

    def __init__(self, leaf: Leaf, ignored: Ignored, logits: bool) -> None:
        self._leaf, self._about = leaf, (ignored, logits)
        self._metric: StreamingMetric = leaf[0]
        self._name = uuid.uuid4().hex
        self._stats: dict[Any, list[Tensor]] = {}
        self._extremes: dict[Any, tuple[Tensor, Tensor]] = {}

    def add(self, labels: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
        """Count a shard, with no effect on the metric's own state. The first call allocates."""
        metric = self._metric
        own_range, metric._range = metric._range, RangeCheck()
        try:
            readings = read_shards(self._leaf, [labels], [outputs], *self._about)
        finally:
            seen, metric._range = metric._range, own_range
        for position, ((output, device), stats) in enumerate(readings):
            if (key := (output, f"{self._name}/{position}")) not in self._stats:
                self._stats[key] = [_zeros_like(value, device) for value in stats]
            self._merge_into(self._stats[key], stats)
        for (_, *check), (low, high) in seen._extremes.items():
            if (own := (self._name, *check)) not in self._extremes:
                # 0 is in every range.
                self._extremes[own] = torch.zeros_like(low), torch.zeros_like(high)
            least, greatest = self._extremes[own]
            torch.minimum(least, low, out=least)
            torch.maximum(greatest, high, out=greatest)

    def attach(self) -> None:
        """Call before each `add` that is to count."""
        unread = self._metric._unread
        if not unread.keys() >= self._stats.keys():
            for tensors in (*self._stats.values(), *self._extremes.values()):
                for tensor in tensors:
                    tensor.zero_()
            unread |= self._stats
            self._metric._range._extremes |= self._extremes

    def _merge_into(self, totals: list[Tensor], stats: Stats) -> None:
        # A count that is a number in Python divides in float64 there.
        pairs = zip(totals, stats, strict=True)
        before = [total if isinstance(new, Tensor) else total.double() for total, new in pairs]
        for total, merged in zip(totals, self._metric._merge(before, stats), strict=True):
            total.copy_(merged)


def _zeros_like(value: Tensor | float, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return torch.zeros_like(value)
    return torch.zeros(
        (), dtype=torch.int64 if isinstance(value, int) else torch.float64, device=device
    )
