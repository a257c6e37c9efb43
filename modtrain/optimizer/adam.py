"""Adam and its kin, which keep moving means of the gradient and of its size."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .._torch_private import fused_optimizer
from .rules import Rule, Step, built_in, complement
from .tensor_list import as_list

__all__ = ["FTML", "Adam", "AdamW", "Adamax", "Nadam"]

# At this count the fused kernel has no bias left to correct.
_LATE = [torch.tensor(math.inf, dtype=torch.float32, device="cpu")]


class AdamFamilyRule(Rule):
    """A rule with a moving mean of the gradient and one of its size."""

    def __init__(self, beta1: float, beta2: float, **kwargs: Any) -> None:
        if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
            raise ValueError(f"beta1 and beta2 must lie in [0, 1), but are {beta1} and {beta2}")
        super().__init__(**kwargs)
        self.beta1 = beta1
        self.beta2 = beta2

    @property
    def _num_states(self) -> int:
        return 2


@built_in
class Adam(AdamFamilyRule):
    """Adam, with weight decay in the gradient and bias correction in the rate::

        g = clip(rescale_grad * grad + wd * weight)
        mean = beta1 * mean + (1 - beta1) * g
        var = beta2 * var + (1 - beta2) * g**2
        weight -= lr * sqrt(1 - beta2**t) / (1 - beta1**t) * mean / (sqrt(var) + epsilon)

    The state is `(mean, var)`. `lazy_update` concerns sparse gradients only. Other arguments are
    `Optimizer`'s.
    """

    _default_lr = 0.001
    _is_portable = True

    def __init__(
        self,
        learning_rate: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        lazy_update: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(beta1, beta2, learning_rate=learning_rate, **kwargs)
        self.epsilon = epsilon
        self.lazy_update = lazy_update

    def _apply(self, weight: Tensor, grad: Tensor, states: Sequence[Tensor], step: Step) -> None:
        rate = step.lr * (1 - self.beta2**step.t) ** 0.5 / (1 - self.beta1**step.t)
        betas = self.beta1, float(np.float32(self.beta2))  # As MXNet's kernel has it.
        scratch = self._gradient(grad, weight, step.wd)
        _move(weight, scratch, states, betas, self.epsilon, rate, step.may_fuse)


@built_in
class AdamW(AdamFamilyRule):
    """Adam with decoupled weight decay, as `torch.optim.AdamW` has it::

        g = clip(rescale_grad * grad)
        mean = beta1 * mean + (1 - beta1) * g
        var = beta2 * var + (1 - beta2) * g**2
        weight *= 1 - lr * wd
        weight -= lr * mean / (1 - beta1**t) / (sqrt(var / (1 - beta2**t)) + epsilon)

    The state is `(mean, var)`. Without a schedule, the rate is 0.001 by default. Other arguments
    are `Optimizer`'s.
    """

    _default_lr = 0.001
    _is_portable = True

    def __init__(
        self,
        learning_rate: float | None = None,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        **kwargs: Any,
    ) -> None:
        super().__init__(beta1, beta2, learning_rate=learning_rate, **kwargs)
        self.epsilon = epsilon

    def _apply(self, weight: Tensor, grad: Tensor, states: Sequence[Tensor], step: Step) -> None:
        if step.wd:
            weight.mul_(1 - step.lr * step.wd)
        correction = (1 - self.beta2**step.t) ** 0.5
        rate = step.lr * correction / (1 - self.beta1**step.t)
        betas, epsilon = (self.beta1, self.beta2), self.epsilon * correction
        _move(weight, self._gradient(grad, weight), states, betas, epsilon, rate, step.may_fuse)


@built_in
class Adamax(AdamFamilyRule):
    """Adam with a fading maximum in place of the root mean square::

        g = clip(rescale_grad * grad + wd * weight)
        mean = beta1 * mean + (1 - beta1) * g
        peak = max(beta2 * peak, abs(g))
        weight -= lr / (1 - beta1**t) * mean / peak

    The state is `(mean, peak)`. An element that has had no gradient stays as it is. Other
    arguments are `Optimizer`'s.
    """

    _default_lr = 0.002

    def __init__(
        self, learning_rate: float = 0.002, beta1: float = 0.9, beta2: float = 0.999, **kwargs: Any
    ) -> None:
        super().__init__(beta1, beta2, learning_rate=learning_rate, **kwargs)

    def _apply(self, weight: Tensor, grad: Tensor, states: Sequence[Tensor], step: Step) -> None:
        mean, peak = states
        scratch = self._gradient(grad, weight, step.wd)
        mean.lerp_(scratch, 1 - self.beta1)
        torch.maximum(peak.mul_(self.beta2), scratch.abs_(), out=peak)
        divisor = torch.clamp(peak, min=torch.finfo(peak.dtype).tiny, out=scratch)
        weight.addcdiv_(mean, divisor, value=-step.lr / (1 - self.beta1**step.t))


@built_in
class Nadam(AdamFamilyRule):
    """Adam with Nesterov's momentum, `mu(t) = beta1 * (1 - 0.96**(t * schedule_decay) / 2)`::

        g = clip(rescale_grad * grad + wd * weight)
        mean = beta1 * mean + (1 - beta1) * g
        var = beta2 * var + (1 - beta2) * g**2
        m_schedule *= mu(t)
        d = (1 - mu(t)) * g / (1 - m_schedule) + mu(t + 1) * mean / (1 - m_schedule * mu(t + 1))
        weight -= lr * d / (sqrt(var / (1 - beta2**t)) + epsilon)

    As in MXNet, there is one `m_schedule`, and every parameter's update multiplies it. The state
    is `(mean, var)`. Other arguments are `Optimizer`'s.
    """

    _default_lr = 0.001
    _runs_alone = True

    def __init__(
        self,
        learning_rate: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        schedule_decay: float = 0.004,
        **kwargs: Any,
    ) -> None:
        super().__init__(beta1, beta2, learning_rate=learning_rate, **kwargs)
        self.epsilon = epsilon
        self.schedule_decay = schedule_decay
        self.m_schedule = 1.0

    def _apply(self, weight: Tensor, grad: Tensor, states: Sequence[Tensor], step: Step) -> None:
        now, later = (
            self.beta1 * (1 - 0.96 ** (t * self.schedule_decay) / 2) for t in (step.t, step.t + 1)
        )
        self.m_schedule *= now
        mean, var = states
        grad = self._gradient(grad, weight, step.wd)
        mean.lerp_(grad, 1 - self.beta1)
        var.mul_(self.beta2).addcmul_(grad, grad, value=1 - self.beta2)
        direction = grad.mul_((1 - now) / (1 - self.m_schedule))
        direction.add_(mean, alpha=later / (1 - self.m_schedule * later))
        root = var.div(1 - self.beta2**step.t).sqrt_().add_(self.epsilon)
        weight.addcdiv_(direction, root, value=-step.lr)


@built_in
class FTML(AdamFamilyRule):
    """Follow the moving leader::

        g = clip(rescale_grad * grad + wd * weight)
        v = beta2 * v + (1 - beta2) * g**2
        new_d = (1 - beta1**t) / lr * (sqrt(v / (1 - beta2**t)) + epsilon)
        z = beta1 * z + (1 - beta1) * g - (new_d - beta1 * d) * weight
        d = new_d
        weight = -z / d

    The state is `(d, v, z)`. A rate of 0 changes nothing. Other arguments are `Optimizer`'s.
    """

    def __init__(
        self, beta1: float = 0.6, beta2: float = 0.999, epsilon: float = 1e-8, **kwargs: Any
    ) -> None:
        super().__init__(beta1, beta2, **kwargs)
        self.epsilon = epsilon

    @property
    def _num_states(self) -> int:
        return 3

    def _apply(self, weight: Tensor, grad: Tensor, states: Sequence[Tensor], step: Step) -> None:
        if not step.lr:
            return
        d, v, z = states
        scratch, share = self._gradient(grad, weight, step.wd), complement(self.beta2)
        z.lerp_(scratch, 1 - self.beta1).addcmul_(d, weight, value=self.beta1)
        v.lerp_(scratch.mul_(scratch), share)
        torch.div(v, 1 - (1 - share) ** step.t, out=d).sqrt_().add_(self.epsilon)
        d.mul_((1 - self.beta1**step.t) / step.lr)
        torch.div(z.addcmul_(d, weight, value=-1), d, out=weight).neg_()


def _move(
    weight: Tensor,
    scratch: Tensor,
    states: Sequence[Tensor],
    betas: tuple[float, float],
    epsilon: float,
    rate: float,
    may_fuse: bool,
) -> None:
    """Move the means by the gradient in `scratch`, and the weight by their ratio."""
    mean, var = states
    # At a beta of 1, the kernel's correction of the bias divides by zero.
    if may_fuse and max(betas) < 1 and (kernel := fused_optimizer("adam")):
        kernel(
            *map(as_list, (weight, scratch, mean, var)),
            *([], _LATE * len(as_list(weight))),
            lr=float(rate),
            beta1=float(betas[0]),
            beta2=float(betas[1]),
            weight_decay=0.0,
            eps=float(epsilon),
            amsgrad=False,
            maximize=False,
        )
        increment_version(as_list(weight))  # The kernel does not tell autograd of its write.
        return
    mean.lerp_(scratch, 1 - betas[0])
    var.lerp_(scratch.mul_(scratch), 1 - betas[1])
    weight.addcdiv_(mean, var.sqrt().add_(epsilon), value=-rate)
