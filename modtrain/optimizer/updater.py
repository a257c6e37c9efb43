"""An optimizer together with its state, for loops that update one parameter at a time."""

import copy
from typing import Any

from .. import lr_scheduler
from ..errors import FormatError
from ..ndarray import NDArray
from ..ndarray.interop import as_tensor
from .base import Index, Optimizer
from .mxnet_states import SavedObject, decode_states, encode_states
from .rules import BUILT_IN, check_arrays, fitted, map_arrays, placed
from .separate import SeparateUpdater

__all__ = ["Updater", "get_updater"]


class Updater:
    """Calls an optimizer, and keeps each index's state in `states`."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.states: dict[Index, Any] = {}
        self._not_placed: set[Index] = set()

    def __call__(self, index: Any, grad: Any, weight: Any) -> None:
        """Update `weight` in place. The three arguments may also be lists of equal length."""
        if not isinstance(index, list | tuple):
            self._update(index, grad, weight)
        elif not self._update_together(parameters := list(zip(index, grad, weight, strict=True))):
            for one in parameters:
                self._update(*one)

    def get_states(self, dump_optimizer: bool = False) -> bytes:
        """The states in MXNet's format; with `dump_optimizer`, also the settings and counts."""
        if not dump_optimizer:
            return encode_states(self.states, None)
        attributes = {**vars(self.optimizer), "param_dict": {}}
        if (schedule := self.optimizer.lr_scheduler) is not None:
            if not hasattr(schedule, "base_lr"):
                raise TypeError(f"only an LRScheduler can be saved, but lr_scheduler is {schedule}")
            kind = type(schedule).__name__
            attributes["lr_scheduler"] = SavedObject("lr_scheduler", kind, vars(schedule))
        saved = SavedObject("optimizer", type(self.optimizer).__name__, attributes)
        return encode_states(self.states, saved)

    def set_states(self, states: bytes) -> None:
        """Go on from what `get_states` gave, here or in MXNet. No code in it is run."""
        decoded, saved = decode_states(states, "the argument of set_states")
        if saved is not None:
            self.optimizer = _rebuilt_optimizer(saved, self.optimizer)
        self.states, self._not_placed = decoded, set(decoded)

    def _update(self, index: Index, grad: NDArray, weight: NDArray) -> None:
        self.optimizer._set_current_context(weight.context.device_id)
        if index not in self.states:
            self.states[index] = self.optimizer.create_state_multi_precision(index, weight)
        elif index in self._not_placed:
            self.states[index] = self._beside(weight, index)
        self._not_placed.discard(index)
        self.optimizer.update_multi_precision(index, weight, grad, self.states[index])

    def _update_together(self, parameters: list[tuple[Any, NDArray, NDArray]]) -> bool:
        """In a few kernels, if the optimizer is a built-in rule that takes lists."""
        lists, indices = SeparateUpdater(self.optimizer, {}), {each[0] for each in parameters}
        contexts = {weight.context for _, _, weight in parameters}
        is_plain = len(contexts) == 1 and len(indices) == len(parameters)
        if not (lists.is_portable and is_plain and self._not_placed.isdisjoint(indices)):
            return False
        for index, grad, weight in parameters:
            check_arrays(self.optimizer, index, weight, grad)
        lists.states, context = self.states, contexts.pop()
        self.optimizer._set_current_context(context.device_id)
        lists.step_each([(i, as_tensor(w), as_tensor(g)) for i, g, w in parameters], context, None)
        return True

    def _beside(self, weight: NDArray, index: Index) -> Any:
        optimizer, state = self.optimizer, self.states[index]
        if optimizer._needs_master_copy(weight):
            return map_arrays(lambda array: array.as_in_context(weight.context), state)
        return placed(fitted(state, optimizer, index, weight.shape), optimizer, weight)


def get_updater(optimizer: Optimizer) -> Updater:
    """An `Updater` with no state yet."""
    return Updater(optimizer)


def _rebuilt_optimizer(saved: SavedObject, current: Optimizer) -> Optimizer:
    if saved.kind == type(current).__name__:
        optimizer = copy.copy(current)
    elif known := [klass for klass in BUILT_IN if klass.__name__ == saved.kind]:
        optimizer = known[0]()
    else:
        raise _unknown(saved)
    # Early versions of MXNet keep one table of counts for all devices.
    counts = {"_all_index_update_counts": {0: saved.attributes.get("_index_update_count", {})}}
    vars(optimizer).update({**counts, **saved.attributes, "param_dict": current.param_dict})
    optimizer._set_current_context(0)
    if isinstance(optimizer.lr_scheduler, SavedObject):
        optimizer.lr_scheduler = _rebuilt_schedule(optimizer.lr_scheduler, current.lr_scheduler)
    return optimizer


def _rebuilt_schedule(saved: SavedObject, current: Any) -> Any:
    if saved.kind == type(current).__name__:
        schedule = copy.copy(current)
    elif saved.kind in lr_scheduler.__all__:
        schedule = object.__new__(getattr(lr_scheduler, saved.kind))
        lr_scheduler.LRScheduler.__init__(schedule)
    else:
        raise _unknown(saved)
    vars(schedule).update(saved.attributes)
    return schedule


def _unknown(saved: SavedObject) -> FormatError:
    return FormatError(
        f"the states were saved with a {saved.kind}, which is not built in: "
        "give the updater's optimizer that class before calling set_states"
    )
