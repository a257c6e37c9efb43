"""What is particular to PyTorch's `DataLoader` and to torchdata's `StatefulDataLoader`.

Their order is decided by their generators, and by the epoch that their sampler is told: a
`DistributedSampler` repeats one shuffle unless its `set_epoch` is called.
"""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from ... import random
from ...errors import ModtrainWarning

# Wrappers often hand these on through properties.
_PARTS = ("batch_sampler", "sampler", "dataset")

# A longer list is data, not a few samplers or datasets.
_MOST_PARTS = 1000

# Kept on a listener, for those that have no `epoch` to read back.
_LAST_SET = "_modtrain_epoch"


def set_epoch(loader: Any, epoch: int) -> None:
    """Tell `loader`, or else the samplers and datasets within it, which epoch comes next."""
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
            with shortened(repeating_samplers(loader)):
                loader.state_dict()
        finally:
            loader.next_iter_state = None


def repeating_samplers(loader: Any) -> list[DistributedSampler[Any]]:
    """Those within `loader` that repeat some samples, to give each worker the same number."""
    found = _find(loader, lambda part: isinstance(part, DistributedSampler))
    return [sampler for sampler in found if _repeats(sampler) and _can_shorten(sampler)]


@contextmanager
def shortened(samplers: list[Any]) -> Iterator[None]:
    """Within `with`, these `repeating_samplers` give each sample to one worker only."""
    before = [(sampler.total_size, sampler.num_samples) for sampler in samplers]
    try:
        for sampler in samplers:
            sampler.total_size = len(sampler.dataset)
            sampler.num_samples = len(range(sampler.rank, sampler.total_size, sampler.num_replicas))
        yield
    finally:
        for sampler, sizes in zip(samplers, before, strict=True):
            sampler.total_size, sampler.num_samples = sizes


def _repeats(sampler: Any) -> bool:
    with suppress(AttributeError, TypeError):
        return 0 < sampler.total_size - len(sampler.dataset) < sampler.num_replicas
    return False


def _can_shorten(sampler: Any) -> bool:
    """A subclass may count in its own way, so a copy of it is tried."""
    if type(sampler).__iter__ is DistributedSampler.__iter__:
        return True
    drawn, trial = random.get_state(), copy.copy(sampler)
    try:
        with suppress(Exception), shortened([trial]):
            # One that has been resumed gives only the rest of its epoch.
            before, now = (sum(1 for _ in each) for each in (copy.copy(sampler), trial))
            if now == max(before - (sampler.num_samples - trial.num_samples), 0):
                return True
    finally:
        random.set_state(drawn)
    warnings.warn(
        f"the {type(sampler).__name__} may repeat samples to even out the workers, and those would "
        "count twice. Let it give each sample once: workers may have different numbers.",
        ModtrainWarning,
        stacklevel=2,
    )
    return False


def _is_torchdatas(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and hasattr(loader, "next_iter_state")


def _generators(loader: Any) -> list[torch.Generator]:
    batcher = getattr(loader, "batch_sampler", None)
    holders = loader, getattr(loader, "sampler", None), getattr(batcher, "sampler", None)
    found = (getattr(holder, "generator", None) for holder in holders)
    return list(dict.fromkeys(each for each in found if isinstance(each, torch.Generator)))


def _listeners(loader: Any) -> list[Any]:
    # One that has the method passes the call on.
    return _find(loader, lambda part: callable(_attribute(part, "set_epoch")))


def _find(loader: Any, is_wanted: Callable[[Any], bool]) -> list[Any]:
    """The outermost such objects among `loader` and the iterables that it holds, however deep."""
    found, seen, waiting = [], {}, [loader]
    while waiting:
        if id(holder := waiting.pop()) not in seen:
            seen[id(holder)] = holder
            if is_wanted(holder):
                found.append(holder)
            else:
                waiting += reversed(_parts(holder))
    return found


def _parts(holder: Any) -> list[Any]:
    # Our own wrappers read their sources through adapters, which see to all this.
    if type(holder).__module__.startswith("modtrain."):
        return []
    parts = [_attribute(holder, name) for name in _PARTS]
    for value in getattr(holder, "__dict__", {}).values():
        if type(value) in (list, tuple, dict):
            members = value.values() if isinstance(value, dict) else value
            parts += members if len(value) <= _MOST_PARTS else ()
        else:
            parts.append(value)
    return [part for part in parts if _may_hold_a_sampler(part)]


def _may_hold_a_sampler(value: Any) -> bool:
    is_iterable = any(hasattr(type(value), m) for m in ("__iter__", "__getitem__", "set_epoch"))
    is_other = isinstance(value, (torch.Tensor, torch.nn.Module, Mapping))
    return is_iterable and hasattr(value, "__dict__") and not is_other


def _attribute(holder: Any, name: str) -> Any:
    with suppress(Exception):  # A proxy may raise anything for a name that it lacks.
        return getattr(holder, name)


def _tell(listener: Any, epoch: int) -> None:
    listener.set_epoch(epoch)
    with suppress(AttributeError):
        setattr(listener, _LAST_SET, epoch)


def _epoch_of(listener: Any) -> int:
    with suppress(AttributeError, TypeError):
        return int(listener.epoch)
    return getattr(listener, _LAST_SET, 0)
