"""PyTorch's one-pass kernels, set up to compute MXNet's formulas.

An update is bound by memory, so one pass takes half the time of several. They serve flat runs on
the CPU: CUDA's round the settings to float32, which `1 + size` below does not survive.
"""

import math
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

__all__: list[str] = []

# The kernel gets a step size as 1 + size in float64, which keeps fewer digits of a smaller one.
LEAST_STEP_SIZE = 1e-8

# At this count there is no bias left to correct.
_LATE = [torch.tensor(math.inf, dtype=torch.float32, device="cpu")]


def scale_and_add(total: Tensor, factor: float, other: Tensor, weight: float) -> Tensor:
    """`total = factor * total + weight * other`: on a GPU's flat run, in one kernel."""
    if total.is_cuda and total.ndim == 1 and total.dtype is other.dtype is torch.float32:
        # The outer product with a single 1 is `other` itself.
        total[:, None].addr_(other, _one(total.device), beta=factor, alpha=weight)
        return total
    return total.mul_(factor).add_(other, alpha=weight)


@cache
def _one(device: torch.device) -> Tensor:
    return torch.ones(1, dtype=torch.float32, device=device)


def fused_momentum(
    weight: Tensor, grad: Tensor, velocity: Tensor, momentum: float, size: float, decay: float
) -> None:
    """`velocity = momentum * velocity - size * (grad + decay * weight); weight += velocity`.

    The kernel weighs the gradient by `1 - dampening`, and takes `lr * velocity` off the weight.
    """
    torch._fused_sgd_(
        [weight],
        [grad],
        [velocity],
        weight_decay=float(decay),
        momentum=float(momentum),
        lr=-1.0,
        dampening=1 + float(size),
        nesterov=False,
        maximize=False,
        is_first_step=False,
    )
    increment_version(weight)  # The kernels do not tell autograd of their writes.


def fused_adam(
    weight: Tensor,
    grad: Tensor,
    states: Sequence[Tensor],
    betas: tuple[float, float],
    epsilon: float,
    rate: float,
) -> None:
    """Move the two means, and then `weight -= rate * mean / (sqrt(var) + epsilon)`."""
    mean, var = states
    torch._fused_adam_(
        [weight],
        [grad],
        [mean],
        [var],
        [],
        _LATE,
        lr=float(rate),
        beta1=float(betas[0]),
        beta2=float(betas[1]),
        weight_decay=0.0,
        eps=float(epsilon),
        amsgrad=False,
        maximize=False,
    )
    increment_version(weight)
