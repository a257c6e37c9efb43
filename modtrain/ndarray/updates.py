"""The update steps that scripts build their own optimizers from.

Each changes its states in place, and gives the new weight or writes it to `out`.
"""

import math
from collections.abc import Sequence
from typing import Any

from .array import NDArray, apply_operator


def sgd_update(weight: NDArray, grad: NDArray, lr: float, wd: float = 0, **options: Any) -> NDArray:
    """`weight - lr * (grad + wd * weight)`."""
    step = _Step(**options)
    return step.result(weight - lr * (step.limited(step.scaled(grad)) + wd * weight))


def sgd_mom_update(
    weight: NDArray,
    grad: NDArray,
    mom: NDArray,
    lr: float,
    momentum: float = 0,
    wd: float = 0,
    **options: Any,
) -> NDArray:
    """`mom = momentum * mom - lr * (grad + wd * weight)`, and then `weight + mom`."""
    step = _Step(**options)
    mom[:] = momentum * mom - lr * (step.limited(step.scaled(grad)) + wd * weight)
    return step.result(weight + mom)


def adam_update(
    weight: NDArray,
    grad: NDArray,
    mean: NDArray,
    var: NDArray,
    lr: float,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    wd: float = 0,
    **options: Any,
) -> NDArray:
    """Adam's step without its bias correction, which the caller puts into `lr`."""
    step = _Step(**options)
    _move_moments(mean, var, step.limited(step.scaled(grad) + wd * weight), beta1, beta2)
    return step.result(weight - lr * mean / (var**0.5 + epsilon))


def adamw_update(
    weight: NDArray,
    grad: NDArray,
    mean: NDArray,
    var: NDArray,
    rescale_grad: NDArray | float,
    lr: float,
    eta: float,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    wd: float = 0,
    **options: Any,
) -> NDArray:
    """`weight - eta * (lr * Adam's direction + wd * weight)`, without the bias correction.

    A `rescale_grad` of 0, infinity or NaN, as after an overflow, changes nothing.
    """
    scale = rescale_grad.asscalar() if isinstance(rescale_grad, NDArray) else rescale_grad
    step = _Step(float(scale), **options)
    if not (scale and math.isfinite(scale)):
        return step.result(weight.copy())
    _move_moments(mean, var, step.limited(step.scaled(grad)), beta1, beta2)
    return step.result(weight - eta * (lr * mean / (var**0.5 + epsilon) + wd * weight))


def multi_adamw_update(
    weights: Sequence[NDArray],
    grads: Sequence[NDArray],
    mean: Sequence[NDArray],
    var: Sequence[NDArray],
    rescale_grad: NDArray | float,
    lrs: Sequence[float],
    wds: Sequence[float],
    etas: Sequence[float],
    out: Sequence[NDArray | None] | None = None,
    size: int = 0,
    **options: Any,
) -> list[NDArray]:
    """`adamw_update` on several weights.

    Args:
        weights, grads, mean, var, lrs, wds, etas, out: lists with one entry for each.
        rescale_grad: one for all.
        size: has no effect.
    """
    each = zip(weights, grads, mean, var, lrs, etas, wds, out or [None] * len(weights), strict=True)
    return [
        adamw_update(weight, grad, first, second, rescale_grad, lr, eta, wd=wd, out=to, **options)
        for weight, grad, first, second, lr, eta, wd, to in each
    ]


def _move_moments(mean: NDArray, var: NDArray, grad: NDArray, beta1: float, beta2: float) -> None:
    mean[:] = beta1 * mean + (1 - beta1) * grad
    var[:] = beta2 * var + (1 - beta2) * grad * grad


class _Step:
    """The options that all updates take."""

    def __init__(
        self,
        rescale_grad: float = 1,
        clip_gradient: float = -1,
        lazy_update: bool = True,
        out: NDArray | None = None,
        name: str | None = None,
    ) -> None:
        self._scale, self._limit, self._out = rescale_grad, clip_gradient, out

    def scaled(self, grad: NDArray) -> NDArray:
        return grad * self._scale

    def limited(self, grad: NDArray) -> NDArray:
        return apply_operator("clip", grad, -self._limit, self._limit) if self._limit >= 0 else grad

    def result(self, weight: NDArray) -> NDArray:
        return weight if self._out is None else weight.copyto(self._out)
