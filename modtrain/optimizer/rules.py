"""What the built-in optimizers share: each is a rule on tensors, and can take in a saved state."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._optional import is_mxnet
from ..errors import ParameterError, ShapeError
from ..ndarray import NDArray
from ..ndarray.interop import as_tensor, to_mxnet
from .base import C, Index, Optimizer, register

BUILT_IN: set[type] = set()


def built_in(klass: C) -> C:
    """Register a rule as one whose exact instances may run on flat buffers."""
    BUILT_IN.add(klass)
    return register(klass)


class Step(NamedTuple):
    """Update number `t` of the parameter at `index`, and of the rest of its parameter group.

    `lr` and `wd` include the schedule and the parameter's multipliers.
    `sizes` cuts a group into its parameters. It is None for one parameter in its own shape.
    """

    lr: float
    wd: float
    t: int
    index: Index  # type: ignore[assignment]
    sizes: list[int] | None = None
    may_fuse: bool = False
    """Whether PyTorch's one-pass kernels may serve, which halve the time. They need float32 in one
    layout, on the CPU: CUDA's round the settings to float32, which MXNet's formulas cannot bear."""


class Rule(Optimizer):
    """An optimizer whose state is some arrays of the weight's shape."""

    # Whether the schedule is read before the update is counted.
    _reads_rate_early: ClassVar[bool] = False
    # Whether each parameter needs a call of its own, in the order of the indices.
    _runs_alone: ClassVar[bool] = False
    # Whether a part of a parameter can be stepped by itself, as it cannot if its norm counts.
    _is_elementwise: ClassVar[bool] = True
    # Whether `_apply` also runs on a `TensorList`, and can be recorded: see `recording`.
    _is_portable: ClassVar[bool] = False

    @property
    def _num_states(self) -> int:
        """How many tensors of the weight's shape it keeps."""
        raise NotImplementedError

    def _apply(self, weight: Tensor, grad: Tensor, states: Sequence[Tensor], step: Step) -> None:
        """Make one update in place, leaving `grad` as it is and zero padding zero.

        Rescaling, clipping and weight decay are yet to be done: see `_gradient`.
        """
        raise NotImplementedError

    def _kind_of(self, index: Index) -> Hashable:
        """Only parameters of one kind may share a call of `_apply`."""
        return index if self._runs_alone else None

    def _first_states(self, weight: Tensor, count: int) -> list[Tensor]:
        return [torch.zeros_like(weight) for _ in range(count)]

    def _can_use(self, count: int) -> bool:
        """Whether a state of `count` arrays can be this rule's."""
        return count == self._num_states

    def _pack(self, arrays: Sequence[Any]) -> Any:
        """The arrays of a state in MXNet's structure."""
        return tuple(arrays) if len(arrays) > 1 else next(iter(arrays), None)

    def _unpack(self, state: Any) -> list[Any]:
        """The inverse of `_pack`."""
        parts = state if isinstance(state, list | tuple) else (state,)
        return [part for part in parts if part is not None]

    def create_state(self, index: Index, weight: NDArray) -> Any:
        tensors = self._first_states(as_tensor(weight), self._num_states)
        return self._pack([NDArray(tensor, weight.context) for tensor in tensors])

    def update(self, index: Index, weight: NDArray, grad: NDArray, state: Any) -> None:
        check_arrays(self, index, weight, grad)
        states = [as_tensor(array) for array in self._unpack(state)]
        self._apply(as_tensor(weight), as_tensor(grad), states, self._next_step(index))

    def _next_step(self, index: Index) -> Step:
        """Count one more update of a parameter."""
        early_rate = self._get_lr(index) if self._reads_rate_early else None
        self._update_count(index)
        rate = self._get_lr(index) if early_rate is None else early_rate
        return Step(rate, self._get_wd(index), self._index_update_count[index], index)

    @property
    def _clip(self) -> float:
        """The bound on the gradient, or 0 for none."""
        return max(self.clip_gradient or 0, 0)

    def _gradient(self, grad: Tensor, weight: Tensor, wd: float = 0.0) -> Tensor:
        """`clip(rescale_grad * grad + wd * weight)`, in new memory."""
        result = grad.mul(self.rescale_grad)
        if wd:
            result.add_(weight, alpha=wd)
        return result.clamp_(-self._clip, self._clip) if self._clip else result

    def _rescaled(self, grad: Tensor) -> tuple[Tensor, float]:
        """The rescaled, clipped gradient as a product, whose factor can ride on a later pass."""
        if clip := self._clip:
            return grad.mul(self.rescale_grad).clamp_(-clip, clip), 1.0
        return grad, self.rescale_grad


class MomentumRule(Rule):
    """A rule with a state only if it has momentum, which a script may turn on or off midway."""

    momentum: float

    @property
    def _num_states(self) -> int:
        return 1 if self.momentum else 0

    def _can_use(self, count: int) -> bool:
        return count <= 1


def check_arrays(optimizer: Optimizer, index: Index, weight: NDArray, grad: NDArray) -> None:
    if is_mxnet(weight, "ndarray.NDArray"):
        raise TypeError(
            f"modtrain's {type(optimizer).__name__} cannot update real MXNet's arrays in place: "
            "give it modtrain's arrays, or use MXNet's optimizer"
        )
    if weight.shape != grad.shape:
        raise ShapeError(
            f"parameter {optimizer.idx2name.get(index, index)!r} has shape {weight.shape}, "
            f"but its gradient has {grad.shape}"
        )


def descend(weight: Tensor, grad: Tensor, rate: float, decay: float) -> None:
    """`weight -= rate * grad + decay * weight`."""
    if decay:
        # 1 - decay would round a small decay away in float32.
        weight.add_(weight, alpha=-decay)
    weight.add_(grad, alpha=-rate)


def complement(decay: float) -> float:
    """`1 - decay` as MXNet's kernels have it: float32 moves 1 - 0.999 in its fifth digit."""
    return 1 - float(np.float32(decay))


def map_arrays(function: Callable[[Any], Any], state: Any) -> Any:
    """`state` with `function` applied to each of its arrays."""
    if isinstance(state, dict):
        return {key: map_arrays(function, part) for key, part in state.items()}
    if isinstance(state, list | tuple):
        parts = [map_arrays(function, part) for part in state]
        return parts if isinstance(state, list) else tuple(parts)
    return function(state) if isinstance(state, NDArray) else state


def fitted(state: Any, optimizer: Any, index: Index, shape: tuple[int, ...] | None) -> Any:
    """A copy of `state` for a weight of `shape`. A rule's own kind of state is checked."""
    if shape is not None and _has_rule_state(optimizer):
        state = _without_master_copy(state, optimizer)
        _check(state, optimizer, index, shape)
        state = optimizer._pack(optimizer._unpack(state))
    return map_arrays(NDArray.copy, state)


def _check(state: Any, rule: Rule, index: Index, shape: tuple[int, ...]) -> None:
    name, kind = rule.idx2name.get(index, index), type(rule).__name__
    if not _fits(state, rule):
        expected = _outline(rule._pack([NDArray(torch.empty(0))] * rule._num_states))
        raise ParameterError(
            f"the saved optimizer state of {name!r} is {_outline(state)}, but this {kind} keeps "
            f"{expected}. It was saved by another optimizer, or with other settings, such as "
            "multi_precision."
        )
    for array in rule._unpack(state):
        if array.shape != shape:
            raise ShapeError(
                f"the saved optimizer state of {name!r} has shape {array.shape}, "
                f"but the parameter has {shape}"
            )


def placed(state: Any, optimizer: Any, weight: Any) -> Any:
    """`state` beside `weight`, in the kind of array that the optimizer would have made itself."""
    if is_mxnet(weight, "ndarray.NDArray"):
        return map_arrays(lambda array: to_mxnet(array).as_in_context(weight.context), state)
    if not _has_rule_state(optimizer):
        return map_arrays(lambda array: array.as_in_context(weight.context), state)

    # The rule's own arrays have the weight's order in memory, which decides how sums are rounded.
    arrays = optimizer._unpack(state)
    tensors = optimizer._first_states(as_tensor(weight), max(len(arrays), optimizer._num_states))
    for tensor, array in zip(tensors, arrays, strict=False):
        tensor.copy_(as_tensor(array))
    return optimizer._pack([NDArray(tensor, weight.context) for tensor in tensors])


def _has_rule_state(optimizer: Any) -> bool:
    """Whether the optimizer's states are made by a built-in rule's own code."""
    return all(
        getattr(getattr(optimizer, name), "__func__", None) is getattr(Rule, name)
        for name in ("create_state", "create_state_multi_precision")
    )


def _without_master_copy(state: Any, rule: Rule) -> Any:
    """Drop the float32 copy that MXNet keeps of a float16 weight."""
    if _fits(state, rule) or not isinstance(state, list | tuple) or len(state) != 2:
        return state
    master, inner = reversed(state) if rule._master_copy_last else state
    # Without the setting, two arrays are more likely another optimizer's.
    is_certain = rule.multi_precision or isinstance(inner, list | tuple)
    return inner if is_certain and isinstance(master, NDArray) and _fits(inner, rule) else state


def _fits(state: Any, rule: Rule) -> bool:
    arrays = rule._unpack(state)
    return (
        all(isinstance(array, NDArray) for array in arrays)
        and rule._can_use(len(arrays))
        and _outline(state) == _outline(rule._pack(arrays))
    )


def _outline(state: Any) -> str:
    if isinstance(state, list | tuple):
        return f"({', '.join(map(_outline, state))})"
    return "None" if state is None else type(state).__name__
