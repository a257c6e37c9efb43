"""Horovod's wrapper, which makes an optimizer step on the mean of all workers' gradients."""

from typing import Any

from .._distributed import current_group
from .._validation import as_list
from ..ndarray.interop import as_tensor
from .base import Index, Optimizer


class DistributedOptimizer(Optimizer):
    """`optimizer`, whose `rescale_grad` it divides by the number of workers.

    A module unwraps it, and trains as with `kvstore="dist_sync"`. Elsewhere, each `update` sums its
    gradient over the workers. Horovod's further arguments tune that sum, and have no effect.
    """

    def __init__(self, optimizer: Optimizer, *hints: Any, **named_hints: Any) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"expected an Optimizer, as from mx.optimizer.create, not {optimizer!r}"
            )
        vars(self)["_optimizer"] = optimizer
        optimizer.rescale_grad /= current_group().size

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_optimizer"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._optimizer, name, value)

    def create_state(self, index: Index, weight: Any) -> Any:
        return self._optimizer.create_state(index, weight)

    def create_state_multi_precision(self, index: Index, weight: Any) -> Any:
        return self._optimizer.create_state_multi_precision(index, weight)

    def update(self, index: Index, weight: Any, grad: Any, state: Any) -> None:
        self._optimizer.update(index, weight, _summed(grad), state)

    def update_multi_precision(self, index: Index, weight: Any, grad: Any, state: Any) -> None:
        self._optimizer.update_multi_precision(index, weight, _summed(grad), state)


def unwrapped(kvstore: Any, optimizer: Any) -> tuple[Any, Any]:
    """A module's `kvstore` and `optimizer`, with a `DistributedOptimizer` put in its terms."""
    if not isinstance(optimizer, DistributedOptimizer):
        return kvstore, optimizer
    return "dist_sync" if current_group().size > 1 else kvstore, optimizer._optimizer


def _summed(grad: Any) -> Any:
    for tensor in map(as_tensor, as_list(grad)):
        current_group().all_reduce(total := tensor.contiguous())()
        tensor.copy_(total)
    return grad
