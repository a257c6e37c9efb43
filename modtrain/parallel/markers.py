"""The values with which a batch says what does not count: -100, 255, a mask's zeros, NaN.

A loss that divides by the number of labels adds up over shards for as long as none is left out.
So a trial of it holds only for the kinds of marker in which the tried shards differed.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._trees import leaves_with_paths
from ..batch.normalise import InputSpec
from ..batch.tree import ArrayTree

Shard = Mapping[str, Any]


class Markers:
    """Keeps track of the kinds that have been tried. It reads only inputs that are on the host."""

    def __init__(self) -> None:
        self._tried: set[Hashable] = set()
        self._highest: dict[Hashable, int] = {}

    def untried(
        self, shards: Sequence[Shard], rows: Sequence[int], inputs: InputSpec
    ) -> Iterator[list[Tensor]]:
        """For each new kind in which the shards differ, its count in each of their rows."""
        by_key = [dict(_arrays(*pair, inputs)) for pair in zip(shards, rows, strict=True)]
        for key in [key for key in by_key[0] if all(key in own for own in by_key)]:
            arrays = [own[key] for own in by_key]
            for kind, is_marker in self._kinds(key, arrays):
                counts = [is_marker(array).reshape(len(array), -1).sum(1) for array in arrays]
                if len({count.sum().item() / len(count) for count in counts}) > 1:
                    self._tried.add(kind)
                    yield counts

    def _kinds(self, key: Hashable, arrays: Sequence[Tensor]) -> list[tuple[Hashable, Any]]:
        kinds: dict[Hashable, Any] = {(key, "zero"): lambda array: array == 0}
        if arrays[0].is_signed():
            kinds[key, "negative"] = lambda array: array < 0
        if arrays[0].is_floating_point():
            kinds[key, "NaN"] = torch.isnan
        elif (top := int(max(array.max() for array in arrays))) > self._highest.get(key, 1):
            kinds[key, top] = lambda array: array == top
            self._highest[key] = top
        return [(kind, test) for kind, test in kinds.items() if kind not in self._tried]


def _arrays(shard: Shard, rows: int, inputs: InputSpec) -> Iterator[tuple[Hashable, Tensor]]:
    """Those with a row for each sample, rows first. Images or sounds, which come first, are not."""
    has_passed_the_signal = False
    for name, value in shard.items():
        if isinstance(value, ArrayTree):
            leaves = list(leaves_with_paths(value.value))
        else:
            leaves = [((), value.movedim(axis, 0))] if (axis := inputs.axis(name)) >= 0 else []
        for path, leaf in leaves:
            if not isinstance(leaf, Tensor) or leaf.shape[:1] != (rows,) or not leaf.numel():
                continue
            if leaf.is_floating_point() and leaf.ndim > 2 and not has_passed_the_signal:
                has_passed_the_signal = True
            elif leaf.is_cpu and leaf.layout is torch.strided and not leaf.is_complex():
                yield (name, path), leaf
