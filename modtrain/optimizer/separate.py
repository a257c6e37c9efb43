"""Updating parameters wherever they lie: in lists if the rule takes those, and else one by one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _cuda
from .._optional import import_mxnet, is_mxnet
from ..context import Context
from ..ndarray import NDArray
from ..ndarray.interop import as_tensor, mxnet_view
from .recording import GroupUpdate
from .rules import BUILT_IN, Rule, Step, fitted, placed
from .tensor_list import TensorList

Parameters = Sequence[tuple[int, Any, Any]]
"""The index, the weight and the gradient of each, in the order of the indices."""

# Replace one of these on a built-in optimizer, and it has to be called for each parameter.
_HOOKS = frozenset(
    {"create_state", "create_state_multi_precision", "update", "update_multi_precision"}
    | {"_get_lr", "_get_lrs", "_get_wd", "_get_wds", "_update_count"}
)
_RULE_UPDATE = Rule.update

# How many elements a `TensorList` may have, as a rule makes scratch arrays of its size. On a CPU,
# those should stay in the cache.
_MOST_IN_A_LIST = {"cpu": 2**19, "cuda": 2**24}

Apply = Callable[[Rule, list[GroupUpdate]], None]
"""Makes a portable rule's updates in another way than by calling it."""


class ParamGroup(NamedTuple):
    """Parameters that the optimizer treats alike: as one range of each flat buffer, or as lists."""

    indices: list[int]
    sizes: list[int] | None
    lr_mult: float
    wd_mult: float
    weight: Any
    grad: Any
    states: list[Any]


def treatment(rule: Rule, index: int) -> tuple[float, float, int, Hashable]:
    """What the parameters of a group have in common. The multipliers come first."""
    return (
        rule._multiplier(index, "lr_mult"),
        rule._multiplier(index, "wd_mult") if rule.wd else 0.0,
        rule._index_update_count.get(index, rule.begin_num_update),
        rule._kind_of(index),
    )


class SeparateUpdater:
    """Applies an optimizer, ours or real MXNet's, to parameters with these `shapes` by index.

    `states` maps each index to its live state, in MXNet's structure, from its first step on.
    """

    def __init__(self, optimizer: Any, shapes: Mapping[int, tuple[int, ...]]) -> None:
        self.optimizer = optimizer
        self.states: dict[Any, Any] = {}
        self._shapes = shapes
        self._not_placed: set[int] = set()
        self._groups: list[ParamGroup] = []
        self._groups_hold_for: tuple[Any, ...] | None = None
        self._counts: dict[int, int] = {}
        self._listed: list[int] = []

    @property
    def is_portable(self) -> bool:
        """Whether a step can be given an `apply`."""
        rule = self.optimizer
        return self._has_plain_rule() and rule._is_portable and not rule.multi_precision

    def step_each(
        self,
        parameters: Parameters,
        context: Context,
        skip: Tensor | None,
        apply: Apply | None = None,
    ) -> None:
        """Where the 0-d `skip` is true, only the update counts advance.

        A built-in rule steps and then takes the step back, so that the host never reads `skip`.
        """
        optimizer = self.optimizer
        if self.is_portable and skip is None:
            self._step_lists(parameters, context, apply)
            return
        self._groups_hold_for = None
        if self._has_plain_rule() and not optimizer.multi_precision:
            for index, weight, grad in parameters:
                self._apply_rule(index, NDArray(weight, context), grad, skip)
        elif skip is not None and skip.item():
            for index, _, _ in parameters:
                optimizer._update_count(index)
        elif is_mxnet(optimizer, "optimizer.Optimizer"):
            with MXNetParameters(parameters) as arrays:
                self._step_each(arrays)
        else:
            self._step_each(
                [(i, NDArray(w, context), NDArray(g, context)) for i, w, g in parameters]
            )

    def load_states(self, states: Mapping[int, Any]) -> None:
        """Replace all states by copies of these. A parameter without one starts afresh.

        They go to the weights' device at the next step. Update counts are the optimizer's, and
        stay as they are.
        """
        self.states = {
            index: fitted(state, self.optimizer, index, self._shapes.get(index))
            for index, state in states.items()
        }
        self._not_placed, self._groups_hold_for = set(states), None

    def adopt_state(self, other: Any) -> None:
        """Go on where `other` stopped. It has the same parameters and rule, and is not used again.

        Update counts carry over unless this optimizer was given a `begin_num_update`.
        """
        new, old = self.optimizer, other.optimizer
        is_stateless = type(new) in BUILT_IN and not new._num_states
        self.states = (
            {} if is_stateless else {i: s for i, s in other.states.items() if s is not None}
        )
        self._not_placed, self._groups_hold_for = other._not_placed & self.states.keys(), None
        if not new.begin_num_update:
            new.num_update = old.num_update
            new._index_update_count.update(old._index_update_count)

    def _has_plain_rule(self) -> bool:
        """Whether it is a built-in optimizer, with none of its methods replaced."""
        kind = type(self.optimizer)
        is_own = kind in BUILT_IN and getattr(kind, "update") is _RULE_UPDATE  # noqa: B009
        return is_own and _HOOKS.isdisjoint(vars(self.optimizer))

    def _needs_new_groups(self) -> bool:
        """Scripts change the settings between steps, also in place, so only comparing is safe."""
        rule = self.optimizer
        settings = rule.lr_mult, rule.wd_mult, rule.idx2name, rule.wd == 0, rule._num_states
        is_current = settings == self._groups_hold_for and rule._index_update_count == self._counts
        if is_current and not rule.param_dict:
            return False
        self._groups_hold_for = tuple(dict(s) if isinstance(s, dict) else s for s in settings)
        return True

    def _step_lists(self, parameters: Parameters, context: Context, apply: Apply | None) -> None:
        listed = [id(weight) for _, weight, _ in parameters]  # The groups keep these alive.
        if self._needs_new_groups() or listed != self._listed:
            self._groups, self._listed = self._in_lists(parameters, context), listed
        grads = {index: grad for index, _, grad in parameters}
        own = [g._replace(grad=TensorList(map(grads.__getitem__, g.indices))) for g in self._groups]
        self._step_groups(own, apply)

    def _in_lists(self, parameters: Parameters, context: Context) -> list[ParamGroup]:
        rule, groups = self.optimizer, list[ParamGroup]()
        filling: dict[Hashable, tuple[ParamGroup, int]] = {}
        for index, weight, _ in parameters:
            states = list(
                map(as_tensor, rule._unpack(self._state(index, NDArray(weight, context))))
            )
            lr_mult, wd_mult, *_ = kind = (*treatment(rule, index), weight.dtype, len(states))
            group, size = filling.get(kind, (None, 0))
            if group is None or size + weight.numel() > _MOST_IN_A_LIST[weight.device.type]:
                lists = TensorList(), None, [TensorList() for _ in states]
                groups.append(group := ParamGroup([], None, lr_mult, wd_mult, *lists))
                size = 0
            filling[kind] = group, size + weight.numel()
            group.indices.append(index)
            for own, new in zip((group.weight, *group.states), (weight, *states), strict=True):
                own.append(new)
        return groups

    def _step_groups(self, groups: list[ParamGroup], apply: Apply | None = None) -> None:
        updates = self._next_updates(groups)
        if apply is not None:
            apply(self.optimizer, list(updates))
            return
        for update in updates:
            self.optimizer._apply(*update)

    def _next_updates(self, groups: list[ParamGroup]) -> Iterator[GroupUpdate]:
        optimizer = self.optimizer
        counts = optimizer._index_update_count
        for group in groups:
            indices, sizes, lr_mult, wd_mult, *arrays = group
            early_rate = optimizer.learning_rate if optimizer._reads_rate_early else None
            t = counts.get(indices[0], optimizer.begin_num_update) + 1
            counts.update(dict.fromkeys(indices, t))
            if t > optimizer.num_update:
                optimizer.num_update = t
            rate = optimizer.learning_rate if early_rate is None else early_rate
            rate, wd = rate * lr_mult, optimizer.wd * wd_mult
            yield GroupUpdate._make(
                (*arrays, Step(rate, wd, t, indices[0], sizes, _may_fuse(group)))
            )
        self._counts = counts.copy()

    def _apply_rule(self, index: int, array: NDArray, grad: Tensor, skip: Tensor | None) -> None:
        rule, weight = self.optimizer, as_tensor(array)
        states = [as_tensor(each) for each in rule._unpack(self._state(index, array))]
        before = [] if skip is None else [each.clone() for each in (weight, *states)]
        step = rule._next_step(index)
        if weight.is_cpu and weight.dtype is torch.float32 and weight.is_contiguous():
            step = step._replace(may_fuse=grad.is_contiguous())
        rule._apply(weight, grad, states, step)
        for old, new in zip(before, (weight, *states), strict=False):
            torch.where(skip, old, new, out=new)  # type: ignore[arg-type]

    def _step_each(self, arrays: Parameters) -> None:
        update = _most_derived(self.optimizer, "update")
        for index, weight, grad in arrays:
            update(index, weight, grad, self._state(index, weight))

    def _state(self, index: int, weight: Any) -> Any:
        optimizer, states = self.optimizer, self.states
        # Momentum that a script turns on needs a state where there was none.
        lacks_one = states.get(index) is None and isinstance(optimizer, Rule)
        if index not in states or (lacks_one and optimizer._num_states > 0):
            states[index] = _most_derived(optimizer, "create_state")(index, weight)
        elif index in self._not_placed:
            states[index] = placed(states[index], optimizer, weight)
        self._not_placed.discard(index)
        return states[index]


def _may_fuse(group: ParamGroup) -> bool:
    """The one-pass kernels go through their tensors in the order of memory."""
    if isinstance(weights := group.weight, Tensor):
        return weights.is_cpu
    if not (weights[0].is_cpu and weights[0].dtype is torch.float32):
        return False
    layout = list(map(Tensor.stride, weights))
    return all(list(map(Tensor.stride, others)) == layout for others in (group.grad, *group.states))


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


class MXNetParameters:
    """Within `with`, gives (index, weight, grad) as MXNet arrays; writes to the weights count.

    MXNet works on torch's own memory where it can. It gets a copy of what is channels-last, and of
    what lies on a GPU that its build cannot drive.
    """

    def __init__(self, parameters: Sequence[tuple[int, Tensor, Tensor]]) -> None:
        self._mxnet = import_mxnet()
        self._weight_copies: list[tuple[Tensor, Tensor]] = []
        self._grad_copies: list[tuple[Tensor, Tensor]] = []
        self._gpus = {weight.device for _, weight, _ in parameters if weight.is_cuda}
        self._arrays = [
            (index, self._view(weight, self._weight_copies), self._view(grad, self._grad_copies))
            for index, weight, grad in parameters
        ]

    def _view(self, tensor: Tensor, copies: list[tuple[Tensor, Tensor]]) -> Any:
        within_reach = not tensor.is_cuda or self._mxnet.context.num_gpus() > 0
        if within_reach and tensor.is_contiguous():
            return mxnet_view(tensor)
        device = tensor.device if within_reach else "cpu"
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        copies.append((tensor, copy))
        return mxnet_view(copy)

    def __enter__(self) -> list[tuple[int, Any, Any]]:
        for tensor, copy in self._weight_copies + self._grad_copies:
            copy.copy_(tensor)
        for device in self._gpus:
            _cuda.wait_for_stream(device)
        return self._arrays

    def __exit__(self, *exception: object) -> None:
        self._mxnet.nd.waitall()
        for tensor, copy in self._weight_copies:
            tensor.copy_(copy)
