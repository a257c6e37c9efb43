"""Updating all parameters at once, where they lie side by side in one flat buffer."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._optional import is_mxnet
from ..context import Context
from ..ndarray import NDArray
from ..ndarray.interop import as_tensor
from .rules import Rule
from .separate import Apply, MXNetParameters, ParamGroup, SeparateUpdater, treatment

# A shorter gap between slots is padding; a longer one may hold a parameter that is not trained.
_ALIGNMENT = 16


class Slot(NamedTuple):
    """Where one parameter lies in a flat buffer. `index` is its index for the optimizer."""

    index: int  # type: ignore[assignment]
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape)

    def view(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.strides, flat.storage_offset() + self.offset)


class Piece(NamedTuple):
    """A range of the flat buffers from `start` on, as some device holds it."""

    start: int
    weight: Tensor
    grad: Tensor


def param_groups(
    rule: Rule, slots: Sequence[Slot], weights: Tensor, grads: Tensor, states: Sequence[Tensor]
) -> list[ParamGroup]:
    """The fewest groups that cover `slots`, in the order in which MXNet reaches them."""

    groups = []
    for (lr_mult, wd_mult, *_), alike in groupby(slots, lambda slot: treatment(rule, slot.index)):
        for members in adjacent(list(alike)):
            edges = [*(slot.offset for slot in members), members[-1].end]
            sizes = [stop - start for start, stop in pairwise(edges)]
            weight, grad, *kept = (flat[edges[0] : edges[-1]] for flat in (weights, grads, *states))
            indices = [slot.index for slot in members]
            groups.append(ParamGroup(indices, sizes, lr_mult, wd_mult, weight, grad, kept))
    return sorted(groups, key=lambda group: group.indices[0])


def adjacent(slots: list[Slot]) -> Iterator[list[Slot]]:
    """`slots`, cut wherever more than padding lies between two."""
    start = 0
    for stop in range(1, len(slots) + 1):
        if stop == len(slots) or slots[stop].offset - slots[stop - 1].end >= _ALIGNMENT:
            yield slots[start:stop]
            start = stop


__all__ = ["FlatUpdater", "Slot"]


class FlatUpdater(SeparateUpdater):
    """Applies an optimizer to the parameters at `slots`, which come in order of offset.

    A built-in rule runs once for each `ParamGroup`, so a layout that keeps the decaying parameters
    together is the fastest. It also runs over gaps of fewer than 16 elements, which must hold
    zeros. Any other optimizer, ours or real MXNet's, is called once for each parameter.
    """

    def __init__(self, optimizer: Any, slots: Sequence[Slot]) -> None:
        self._lent: dict[int, list[Tensor]] = {}
        """The states of the pieces that other GPUs step, by their starts. Ours are out of date."""
        super().__init__(optimizer, {slot.index: slot.shape for slot in slots})
        self.slots = list(slots)
        self._flat_states: list[Tensor] = []
        self._weights: Tensor | None = None
        self._grads: Tensor | None = None
        self._arrays: list[tuple[int, NDArray, NDArray]] = []
        self._mxnet_views: MXNetParameters | None = None

    @property
    def states(self) -> dict[int, Any]:
        self._take_back_states()
        return self._states

    @states.setter
    def states(self, states: dict[int, Any]) -> None:
        self._states, self._lent = states, {}

    @property
    def can_step_in_pieces(self) -> bool:
        rule = self.optimizer
        return self._has_plain_rule() and rule._is_elementwise and not rule._runs_alone

    def steps_in_pieces(
        self, weights: Tensor, grads: Tensor, context: Context, pieces: Sequence[Piece]
    ) -> list[Callable[[], None]]:
        """`step`, as a call for each of `pieces`, which cover the slots. They may run at once."""
        self._prepare(weights, grads, context)
        updates = self._next_updates(self._groups)
        steps = [(weight.storage_offset(), len(weight), step) for weight, _, _, step in updates]

        def step_piece(piece: Piece, states: list[Tensor]) -> None:
            for start, length, step in steps:
                own = slice(max(start - piece.start, 0), max(start + length - piece.start, 0))
                if len(weight := piece.weight[own]):
                    self.optimizer._apply(weight, piece.grad[own], [s[own] for s in states], step)

        return [partial(step_piece, piece, self._states_of(piece)) for piece in pieces]

    def step(
        self, weights: Tensor, grads: Tensor, context: Context, apply: Apply | None = None
    ) -> None:
        """Update the flat float32 `weights`, which lie on `context`, from the flat `grads`."""
        self._take_back_states()
        if self._prepare(weights, grads, context):
            self._step_groups(self._groups, apply)
        elif is_mxnet(self.optimizer, "optimizer.Optimizer"):
            if self._mxnet_views is None:
                self._mxnet_views = MXNetParameters(self._views(weights, grads))
            with self._mxnet_views as arrays:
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
        self._take_back_states()
        if self._prepare(weights, grads, context):
            buffers = [weights, *self._flat_states]
            before = [buffer.clone() for buffer in buffers]
            self._step_groups(self._groups)
            for old, new in zip(before, buffers, strict=True):
                torch.where(skip, old, new, out=new)
        elif skip.item():
            for slot in self.slots:
                self.optimizer._update_count(slot.index)
        else:
            self.step(weights, grads, context)

    def states_at(self, slot: Slot) -> list[Tensor]:
        """Those of one parameter, once a built-in rule has stepped."""
        return list(map(slot.view, self._flat_states))

    def load_states(self, states: Mapping[int, Any]) -> None:
        super().load_states(states)
        self._flat_states = []

    def adopt_state(self, other: Any) -> None:
        super().adopt_state(other)
        self._flat_states = []

    def _prepare(self, weights: Tensor, grads: Tensor, context: Context) -> bool:
        """Get ready for a step, and tell whether it can be made by parameter groups."""
        if weights is not self._weights or grads is not self._grads:
            self._bind(weights, grads)
        if self._has_plain_rule():
            if self._needs_new_groups():
                self._flatten_states(weights, context)
                flat = weights, grads, self._flat_states
                self._groups = param_groups(self.optimizer, self.slots, *flat)
            return True
        # Replaced methods may create states outside the flat buffers.
        self._flat_states, self._groups_hold_for = [], None
        return False

    def _bind(self, weights: Tensor, grads: Tensor) -> None:
        self._take_back_states()
        if self._flat_states and self._flat_states[0].device != weights.device:
            self._flat_states = []
        self._weights, self._grads = weights, grads
        self._groups_hold_for, self._arrays, self._mxnet_views = None, [], None

    def _views(self, weights: Tensor, grads: Tensor) -> list[tuple[int, Tensor, Tensor]]:
        """Each parameter's index, weight and gradient. Optimizers may depend on MXNet's order."""
        return [(slot.index, slot.view(weights), slot.view(grads)) for slot in sorted(self.slots)]

    def _states_of(self, piece: Piece) -> list[Tensor]:
        ours = [flat[piece.start : piece.start + len(piece.weight)] for flat in self._flat_states]
        if not ours or ours[0].device == piece.weight.device:
            return ours
        if piece.start not in self._lent:
            self._lent[piece.start] = [state.to(piece.weight.device) for state in ours]
        return self._lent[piece.start]

    def _take_back_states(self) -> None:
        for start, states in self._lent.items():
            for flat, state in zip(self._flat_states, states, strict=True):
                flat[start : start + len(state)].copy_(state)
        self._lent = {}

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
