"""Batches that a built-in metric counts later, as their outputs are still being computed.

JAX on a CPU works beside the loop only for as long as nobody reads its results. So they wait in the
metric until it is read, or until there are enough of them to count in one go.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .composite import is_streaming
from .labels import Ignored
from .likelihood import Scored
from .shards import leaves_of, read_shards
from .streaming import Reading

__all__: list[str] = []

# How many batches may wait, and how many values in their outputs.
_MOST_BATCHES, _MOST_VALUES = 32, 2**20


class DeferredBatch(NamedTuple):
    """Its arrays have their rows first. All that it holds is its own."""

    labels: Mapping[str, Tensor]
    outputs: Mapping[str, Any]
    loss: Any
    weight: Any
    ignored: Ignored
    parents: tuple[Any, ...] = ()

    @staticmethod
    def read(metric: Any, batches: Sequence["DeferredBatch"]) -> list[Reading]:
        """What `metric` measures on these, which are alike, as one batch of logits."""
        first = batches[0]
        labels = {name: torch.cat([each.labels[name] for each in batches]) for name in first.labels}
        outputs = {
            name: torch.from_numpy(np.concatenate([each.outputs[name] for each in batches])).float()
            for name in first.outputs
        }
        losses, weights = np.array([(float(each.loss), float(each.weight)) for each in batches]).T
        mean = losses @ weights / (weights.sum() or 1)
        scored = Scored(outputs, torch.tensor(mean, device="cpu"), float(weights.sum()))
        return read_shards((metric, first.parents), [labels], [scored], first.ignored, True)


def defer(metric: Any, batch: DeferredBatch) -> bool:
    """Leave `batch` with `metric`, and tell whether that takes it: a built-in one does."""
    leaves = list(leaves_of(metric))
    if not all(is_streaming(leaf) for leaf, _ in leaves):
        return False
    form, size = _form(batch), sum(output.size for output in batch.outputs.values())
    for leaf, parents in leaves:
        if waiting := leaf._deferred:
            is_full = len(waiting) >= _MOST_BATCHES or len(waiting) * size >= _MOST_VALUES
            if is_full or _form(waiting[0]) != form:
                leaf._count_deferred()
        leaf._deferred = (*leaf._deferred, batch._replace(parents=parents))
    return True


def _form(batch: DeferredBatch) -> list[Any]:
    arrays = (*batch.labels.items(), *batch.outputs.items())
    return [batch.ignored, *((name, array.shape) for name, array in arrays)]
