"""Updating all parameters at once, where they lie side by side in one flat buffer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._optional import is_mxnet
from ..context import Context
from ..ndarray import NDArray
from ..ndarray.interop import as_tensor
from .mxnet_bridge import MXNetParameters
from .rules import BUILT_IN, Rule, Step
from .runs import Run, Slot, find_runs
from .states import fitted, placed

__all__ = ["FlatUpdater", "Slot"]

# Replace one of these on a built-in optimizer, and it has to be called for each parameter.
_HOOKS = frozenset(
    {"create_state", "create_state_multi_precision", "update", "update_multi_precision"}
    | {"_get_lr", "_get_lrs", "_get_wd", "_get_wds", "_update_count"}
)
_RULE_UPDATE = Rule.update


class FlatUpdater:
    """Applies an optimizer to the parameters at `slots`, which come in order of offset.

    A built-in rule runs once for each run of adjacent slots with the same multipliers, so a layout
    that keeps the decaying parameters together is the fastest. It also runs over gaps of fewer than
    16 elements, which must hold zeros. Any other optimizer, ours or real MXNet's, is called once
    for each parameter.

    `states` maps each index to its live state, in MXNet's structure, from the first step on.
    """

    def __init__(self, optimizer: Any, slots: Sequence[Slot]) -> None:
        self.optimizer = optimizer
        self.slots = list(slots)
        self.states: dict[int, Any] = {}
        self._flat_states: list[Tensor] = []
        self._not_placed: set[int] = set()
        self._weights: Tensor | None = None
        self._grads: Tensor | None = None
        self._runs: list[Run] = []
        self._runs_hold_for: tuple[Any, ...] | None = None
        self._counts: dict[int, int] = {}
        self._arrays: list[tuple[int, NDArray, NDArray]] = []
        self._lent: MXNetParameters | None = None

    def step(self, weights: Tensor, grads: Tensor, context: Context) -> None:
        """Update the flat float32 `weights`, which lie on `context`, from the flat `grads`."""
        if self._prepare(weights, grads, context):
            self._step_runs()
        elif is_mxnet(self.optimizer, "optimizer.Optimizer"):
            if self._lent is None:
                self._lent = MXNetParameters(self._views(weights, grads))
            with self._lent as arrays:
                self._step_each(arrays)
        else:
            self._arrays = self._arrays or [
                (index, NDArray(weight, context), NDArray(grad, context))
                for index, weight, grad in self._views(weights, grads)
            ]
            self._step_each(self._arrays)

    def step_unless(self, skip: Tensor, weights: Tensor, grads: Tensor, context: Context) -> None:
        """`step`, but where the 0-d `skip` is true only the update counts advance.

        A built-in rule steps and then takes the step back, so that the host never reads `skip`.
        """
        if self._prepare(weights, grads, context):
            buffers = [weights, *self._flat_states]
            before = [buffer.clone() for buffer in buffers]
            self._step_runs()
            for old, new in zip(before, buffers, strict=True):
                torch.where(skip, old, new, out=new)
        elif skip.item():
            for slot in self.slots:
                self.optimizer._update_count(slot.index)
        else:
            self.step(weights, grads, context)

    def load_states(self, states: Mapping[int, Any]) -> None:
        """Replace all states by copies of these. A parameter without one starts afresh.

        They go to the weights' device at the next step. Update counts are the optimizer's, and
        stay as they are.
        """
        shapes = {slot.index: slot.shape for slot in self.slots}
        self.states = {
            index: fitted(state, self.optimizer, index, shapes.get(index))
            for index, state in states.items()
        }
        self._not_placed = set(states)
        self._flat_states, self._runs_hold_for = [], None

    def adopt_state(self, other: FlatUpdater) -> None:
        """Go on where `other` stopped. It has the same parameters and rule, and is not used again.

        Update counts carry over unless this optimizer was given a `begin_num_update`.
        """
        new, old = self.optimizer, other.optimizer
        is_stateless = type(new) in BUILT_IN and not new._num_states
        self.states = (
            {} if is_stateless else {i: s for i, s in other.states.items() if s is not None}
        )
        self._not_placed = other._not_placed & self.states.keys()
        self._flat_states, self._runs_hold_for = [], None
        if not new.begin_num_update:
            new.num_update = old.num_update
            new._index_update_count.update(old._index_update_count)

    def _prepare(self, weights: Tensor, grads: Tensor, context: Context) -> bool:
        """Get ready for a step, and tell whether it can be made in runs."""
        optimizer = self.optimizer
        if weights is not self._weights or grads is not self._grads:
            self._bind(weights, grads)
        if type(optimizer) not in BUILT_IN:
            return False
        if type(optimizer).update is _RULE_UPDATE and _HOOKS.isdisjoint(vars(optimizer)):
            self._plan_runs(weights, grads, context)
            return True
        # Replaced methods may create states outside the flat buffers.
        self._flat_states, self._runs_hold_for = [], None
        return False

    def _bind(self, weights: Tensor, grads: Tensor) -> None:
        if self._flat_states and self._flat_states[0].device != weights.device:
            self._flat_states = []
        self._weights, self._grads = weights, grads
        self._runs_hold_for, self._arrays, self._lent = None, [], None

    def _views(self, weights: Tensor, grads: Tensor) -> list[tuple[int, Tensor, Tensor]]:
        """Each parameter's index, weight and gradient. Optimizers may depend on MXNet's order."""
        return [(slot.index, slot.view(weights), slot.view(grads)) for slot in sorted(self.slots)]

    def _step_each(self, arrays: Sequence[tuple[int, Any, Any]]) -> None:
        optimizer, states = self.optimizer, self.states
        create_state = _most_derived(optimizer, "create_state")
        update = _most_derived(optimizer, "update")
        # Momentum that a script turns on needs a state where there was none.
        wants_state = isinstance(optimizer, Rule) and optimizer._num_states > 0
        for index, weight, grad in arrays:
            if index not in states or (wants_state and states[index] is None):
                states[index] = create_state(index, weight)
            elif index in self._not_placed:
                states[index] = placed(states[index], optimizer, weight)
            self._not_placed.discard(index)
            update(index, weight, grad, states[index])

    def _plan_runs(self, weights: Tensor, grads: Tensor, context: Context) -> None:
        optimizer = self.optimizer
        counts = optimizer._index_update_count
        # Scripts change these between steps, also in place, so only comparing them is safe.
        settings = (
            optimizer.lr_mult,
            optimizer.wd_mult,
            optimizer.idx2name,
            optimizer.wd == 0,
            optimizer._num_states,
        )
        if settings != self._runs_hold_for or counts != self._counts or optimizer.param_dict:
            self._flatten_states(weights, context)
            self._runs = find_runs(optimizer, self.slots, weights, grads, self._flat_states)
            self._runs_hold_for = tuple(dict(s) if isinstance(s, dict) else s for s in settings)

    def _step_runs(self) -> None:
        optimizer = self.optimizer
        counts = optimizer._index_update_count
        for indices, sizes, lr_mult, wd_mult, weight, grad, states in self._runs:
            early_rate = optimizer.learning_rate if optimizer._reads_rate_early else None
            t = counts.get(indices[0], optimizer.begin_num_update) + 1
            counts.update(dict.fromkeys(indices, t))
            if t > optimizer.num_update:
                optimizer.num_update = t
            rate = optimizer.learning_rate if early_rate is None else early_rate
            step = Step(rate * lr_mult, optimizer.wd * wd_mult, t, indices[0], sizes, weight.is_cpu)
            optimizer._apply(weight, grad, states, step)
        self._counts = counts.copy()

    def _flatten_states(self, weights: Tensor, context: Context) -> None:
        """Give the rule the flat buffers that it needs, and move any state there is into them."""
        rule = self.optimizer
        kept = {slot.index: rule._unpack(self.states.get(slot.index)) for slot in self.slots}
        width = max([rule._num_states, *map(len, kept.values())])
        if len(self._flat_states) == width and self.states.keys() >= kept.keys():
            return
        self._flat_states = rule._first_states(weights, width)
        for slot in self.slots:
            views = [slot.view(flat) for flat in self._flat_states]
            for view, values in zip(views, kept[slot.index], strict=False):
                view.copy_(as_tensor(values))
            self.states[slot.index] = rule._pack([NDArray(view, context) for view in views])
        self._not_placed -= kept.keys()


def _most_derived(optimizer: Any, name: str) -> Callable[..., Any]:
    """The method `name` or its multi-precision twin, whichever was defined last.

    On float32 the two mean the same, but a twin need not call `name`: those of MXNet's SGD and NAG
    would pass a subclass's `update` by.
    """
    for owner in (optimizer, *type(optimizer).__mro__):
        for candidate in (f"{name}_multi_precision", name):
            if candidate in vars(owner):
                return getattr(optimizer, candidate)
    raise TypeError(f"expected an optimizer, but {optimizer!r} has no {name} method")
