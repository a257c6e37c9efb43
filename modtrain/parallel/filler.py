"""Rows for a worker that has none, when the others' passes wait for its own."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .._distributed import ProcessGroup
from ..batch.tree import ArrayTree

Shard = Mapping[str, Any]


class Filler:
    """A real shard of some worker's: on zeros a model may fail, or give NaN."""

    def __init__(self) -> None:
        self.shards: dict[bool, Shard] = {}
        """For training, and for inference."""

    def share(self, own: Shard | None, training: bool, workers: ProcessGroup) -> None:
        """All workers call it before each pass. Only the first of a kind communicates."""
        if training in self.shards:
            return
        giver = workers.all_gather_object(own is not None).index(True)
        given = _on_host(own) if own is not None and workers.rank == giver else None
        self.shards[training] = workers.all_gather_object(given)[giver] or {}


def _on_host(shard: Shard) -> Shard:
    def copy(tensor: Tensor) -> Tensor:
        return tensor.detach().to("cpu", copy=True)

    return {
        n: v.map_tensors(copy) if isinstance(v, ArrayTree) else copy(v) for n, v in shard.items()
    }
