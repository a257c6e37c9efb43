"""What is particular to PyTorch's `DataLoader` and to torchdata's `StatefulDataLoader`.

Their order is decided by their generators, and by the epoch that their sampler is told: a
`DistributedSampler` repeats one shuffle unless its `set_epoch` is called.
"""

from contextlib import suppress
from typing import Any

import torch

from ... import random

# A wrapper with the method passes the call on, so only the first on each path is called.
_PATHS = (("batch_sampler", "sampler"), ("sampler",), ("dataset",))

# Kept on a listener, for those that have no `epoch` to read back.
_LAST_SET = "_modtrain_epoch"


def set_epoch(loader: Any, epoch: int) -> None:
    """Tell `loader`, or else its sampler and its dataset, which epoch comes next."""
    for listener in _listeners(loader):
        _tell(listener, epoch)


def advance_epoch(loader: Any) -> None:
    """Move each of them on by one, from the epoch that we or the user's code last set."""
    for listener in _listeners(loader):
        _tell(listener, _epoch_of(listener) + 1)


def current_epoch(loader: Any, default: int) -> int:
    """The epoch that they were last told."""
    return next(map(_epoch_of, _listeners(loader)), default)


def generator_states(loader: Any) -> list[bytes]:
    """Of the generators that `loader` and its sampler were given, in place of the global one."""
    return [generator.get_state().numpy().tobytes() for generator in _generators(loader)]


def set_generator_states(loader: Any, states: list[bytes]) -> None:
    for generator, state in zip(_generators(loader), states, strict=False):
        generator.set_state(random.as_torch_state(state))


def state_dict(loader: Any) -> Any:
    """`loader.state_dict()`, for which torchdata would start its workers and draw their seed."""
    if _is_torchdatas(loader) and getattr(loader, "_iterator", True) is None:
        return loader.next_iter_state or {}
    return loader.state_dict()


def load_state_dict(loader: Any, state: Any) -> None:
    """`loader.load_state_dict(state)`, which torchdata would put off until the next `iter`."""
    loader.load_state_dict(state)
    if _is_torchdatas(loader) and state:
        try:
            loader.state_dict()
        finally:
            loader.next_iter_state = None


def _is_torchdatas(loader: Any) -> bool:
    return isinstance(loader, torch.utils.data.DataLoader) and hasattr(loader, "next_iter_state")


def _generators(loader: Any) -> list[torch.Generator]:
    batcher = getattr(loader, "batch_sampler", None)
    holders = loader, getattr(loader, "sampler", None), getattr(batcher, "sampler", None)
    found = (getattr(holder, "generator", None) for holder in holders)
    return list(dict.fromkeys(each for each in found if isinstance(each, torch.Generator)))


def _listeners(loader: Any) -> list[Any]:
    found = {}
    for path in _PATHS:
        holder = loader
        for name in path:
            if not hasattr(holder, "set_epoch"):
                holder = getattr(holder, name, None)
        if hasattr(holder, "set_epoch"):
            found[id(holder)] = holder
    return list(found.values())


def _tell(listener: Any, epoch: int) -> None:
    listener.set_epoch(epoch)
    with suppress(AttributeError):
        setattr(listener, _LAST_SET, epoch)


def _epoch_of(listener: Any) -> int:
    with suppress(AttributeError, TypeError):
        return int(listener.epoch)
    return getattr(listener, _LAST_SET, 0)
