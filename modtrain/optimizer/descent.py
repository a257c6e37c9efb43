"""Optimizers that step along the gradient, with or without momentum."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .._torch_private import fused_optimizer
from .rules import MomentumRule, Rule, Step, built_in, complement, descend
from .tensor_list import as_list

__all__ = ["DCASGD", "NAG", "SGD", "SGLD", "Signum", "Test", "ccSGD"]

# The fused kernel gets a step size as 1 + size in float64, which keeps fewer digits of a lesser.
_LEAST_STEP_SIZE = 1e-8


@built_in
class SGD(MomentumRule):
    """Stochastic gradient descent, with the rate inside the momentum::

        g = clip(rescale_grad * grad) + wd * weight
        state = momentum * state - lr * g
        weight += state

    `lazy_update` concerns sparse gradients only. Other arguments are `Optimizer`'s.
    """

    _master_copy_last = _is_portable = True

    def __init__(self, momentum: float = 0.0, lazy_update: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.momentum = momentum
        self.lazy_update = lazy_update

    def _apply(self, weight: Tensor, grad: Tensor, states: Sequence[Tensor], step: Step) -> None:
        lr, wd = step.lr, step.wd
        grad, scale = self._rescaled(grad)
        may_fuse = step.may_fuse and self.momentum > 0 and lr * scale >= _LEAST_STEP_SIZE
        if not states:
            descend(weight, grad, lr * scale, lr * wd)
        elif may_fuse and (kernel := fused_optimizer("sgd")):
            # It weighs the gradient by `1 - dampening`, and takes `lr * velocity` off the weight.
            kernel(
                *map(as_list, (weight, grad, states[0])),
                weight_decay=float(wd / scale),
                momentum=float(self.momentum),
                lr=-1.0,
                dampening=1 + float(lr * scale),
                nesterov=False,
                maximize=False,
                is_first_step=False,
            )
            increment_version(as_list(weight))  # The kernel does not tell autograd of its write.
        else:
            velocity = _scale_and_add(states[0], self.momentum, grad, -lr * scale)
            if wd:
                velocity.add_(weight, alpha=-lr * wd)
            weight.add_(velocity)


@built_in
class NAG(MomentumRule):
    """Nesterov's accelerated gradient::

        g = clip(rescale_grad * grad)
        weight += momentum**2 * state - (1 + momentum) * lr * (g + wd * weight)
        state = momentum * state - lr * (g + wd * weight)

    As in MXNet, the last line sees the new weight. Other arguments are `Optimizer`'s.
    """

    _master_copy_last = _is_portable = True

    def __init__(self, momentum: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.momentum = momentum

    def _apply(self, weight: Tensor, grad: Tensor, states: Sequence[Tensor], step: Step) -> None:
        lr, wd = step.lr, step.wd
        grad, scale = self._rescaled(grad)
        if not states:
            descend(weight, grad, lr * scale, lr * wd)
            return
        velocity = _scale_and_add(states[0], self.momentum, grad, -lr * scale)
        descend(weight, grad, lr * scale, lr * wd * (1 + self.momentum))
        weight.add_(velocity, alpha=self.momentum)
        if wd:
            velocity.add_(weight, alpha=-lr * wd)


@built_in
class ccSGD(SGD):
    """An old name of `SGD`."""


@built_in
class Signum(MomentumRule):
    """Steps of one size, by the sign of the momentum::

        state = momentum * state - (1 - momentum) * (clip(rescale_grad * grad) + wd * weight)
        weight += lr * (sign(state) - wd_lh * weight)

    Without momentum, `weight -= lr * (sign(grad) + (wd + wd_lh) * weight)`. Other arguments are
    `Optimizer`'s.
    """

    def __init__(
        self, learning_rate: float = 0.01, momentum: float = 0.9, wd_lh: float = 0.0, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.momentum = momentum
        self.wd_lh = wd_lh

    def _apply(self, weight: Tensor, grad: Tensor, states: Sequence[Tensor], step: Step) -> None:
        if not states:
            descend(weight, grad.sign(), step.lr, step.lr * (step.wd + self.wd_lh))
            return
        scratch = self._gradient(grad, weight).add_(weight, alpha=step.wd)
        velocity = states[0].mul_(self.momentum).sub_(scratch, alpha=complement(self.momentum))
        descend(weight, torch.sign(velocity, out=scratch), -step.lr, step.lr * self.wd_lh)


@built_in
class DCASGD(Rule):
    """SGD that compensates for a gradient that is one step old::

        g = clip(rescale_grad * grad)
        d = g + wd * weight + lamda * g**2 * (weight - previous)
        velocity = momentum * velocity - lr * d
        previous = weight
        weight += velocity

    The state is `(velocity, previous)`, with None for the first if there is no momentum. Other
    arguments are `Optimizer`'s.
    """

    def __init__(self, momentum: float = 0.0, lamda: float = 0.04, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.momentum = momentum
        self.lamda = lamda

    @property
    def _num_states(self) -> int:
        return 2 if self.momentum else 1

    def _can_use(self, count: int) -> bool:
        return count in (1, 2)

    # The array that is always there comes first, so that momentum can be added to it.

    def _first_states(self, weight: Tensor, count: int) -> list[Tensor]:
        return [weight.clone(), *super()._first_states(weight, count - 1)]

    def _pack(self, arrays: Sequence[Any]) -> Any:
        return arrays[1] if len(arrays) > 1 else None, arrays[0]

    def _unpack(self, state: Any) -> list[Any]:
        return super()._unpack(state)[::-1]

    def _apply(self, weight: Tensor, grad: Tensor, states: Sequence[Tensor], step: Step) -> None:
        previous, grad = states[0], self._gradient(grad, weight)
        drift = torch.sub(weight, previous, out=previous).mul_(grad)
        change = grad.addcmul_(grad, drift, value=self.lamda).add_(weight, alpha=step.wd)
        change.mul_(-step.lr)
        previous.copy_(weight)
        weight.add_(states[1].mul_(self.momentum).add_(change) if len(states) > 1 else change)


@built_in
class SGLD(Rule):
    """Stochastic gradient Langevin dynamics::

        weight -= lr / 2 * (clip(rescale_grad * grad) + wd * weight) + normal(0, sqrt(lr))

    The arguments are `Optimizer`'s.
    """

    # Noise must stay out of the padding between parameters.
    _runs_alone = True
    _is_random = True

    @property
    def _num_states(self) -> int:
        return 0

    def _apply(self, weight: Tensor, grad: Tensor, states: Sequence[Tensor], step: Step) -> None:
        grad, scale = self._rescaled(grad)
        descend(weight, grad, step.lr / 2 * scale, step.lr / 2 * step.wd)
        weight.add_(torch.randn_like(weight), alpha=step.lr**0.5)


@built_in
class Test(Rule):
    """For testing a kvstore: `weight += rescale_grad * grad`, and the state is the new weight."""

    @property
    def _num_states(self) -> int:
        return 1

    def _apply(self, weight: Tensor, grad: Tensor, states: Sequence[Tensor], step: Step) -> None:
        states[0].copy_(weight.add_(grad, alpha=self.rescale_grad))


def _scale_and_add(total: Tensor, factor: float, other: Tensor, weight: float) -> Tensor:
    """`total = factor * total + weight * other`: on a GPU's flat buffer, in one kernel."""
    is_flat = isinstance(total, Tensor) and total.is_cuda and total.ndim == 1
    if is_flat and total.dtype is other.dtype is torch.float32:
        # The outer product with a single 1 is `other` itself.
        total[:, None].addr_(other, _one(total.device), beta=factor, alpha=weight)
        return total
    return total.mul_(factor).add_(other, alpha=weight)


@cache
def _one(device: torch.device) -> Tensor:
    return torch.ones(1, dtype=torch.float32, device=device)
