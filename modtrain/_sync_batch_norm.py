"""BatchNorm over the rows of all devices and workers, for symbols and PyTorch models alike."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Sharing(NamedTuple):
    """How the running pass reaches those of the other devices."""

    all_sum: Callable[[Tensor], Tensor]
    """Waits until each has come as far, and gives the sum of their vectors."""
    every_layer: bool
    """Whether plain BatchNorm layers take part too."""
    is_filler: bool
    """Whether this pass's rows count for nothing."""


class Statistics(NamedTuple):
    mean: Tensor
    variance: Tensor
    """The biased one."""
    values: Tensor
    """How many each channel has."""


sharing: ContextVar[Sharing | None] = ContextVar("sharing", default=None)


def statistics(data: Tensor) -> Statistics:
    """Of each channel on axis 1, in float64. Autograd follows them to every device."""
    axes, count = [0, *range(2, data.ndim)], data.numel() // data.shape[1]
    wide = data.to(torch.promote_types(data.dtype, torch.float32))
    variance, mean = torch.var_mean(wide, axes, correction=0) if count else [wide.sum(axes)] * 2
    mean = mean.double()
    moments = torch.cat([mean, variance + mean.square(), mean.new_ones(1)])
    sums = _AllSum.apply(moments * count)
    mean, square = (sums[:-1] / sums[-1].detach().clamp(min=1)).chunk(2)
    return Statistics(mean, (square - mean.square()).clamp(min=0), sums[-1].detach())


def normalised(
    data: Tensor, of: Statistics, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """By PyTorch's fused kernel, which takes its statistics as constants.

    Their gradients go through the weight and the bias, by terms that are 1 and 0 in value.
    """
    mean, variance = of.mean.detach(), of.variance.detach()
    scale = (of.variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = (mean - of.mean) * scale + (0 if bias is None else bias)
    dtype = torch.promote_types(data.dtype, torch.float32)
    gamma, beta = (scale * (variance + eps).sqrt()).to(dtype), shift.to(dtype)
    return F.batch_norm(data, mean.to(dtype), variance.to(dtype), gamma, beta, eps=eps)


class _AllSum(torch.autograd.Function):
    """Each device's input reaches all, so its gradient is the sum of theirs."""

    @staticmethod
    def forward(ctx: Any, own: Tensor) -> Tensor:
        if (found := sharing.get()) is None:
            raise RuntimeError("a synchronised BatchNorm is differentiated by Module.backward only")
        ctx.is_filler = found.is_filler
        return found.all_sum(torch.zeros_like(own) if found.is_filler else own)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        total = _AllSum.apply(gradient)
        return torch.zeros_like(total) if ctx.is_filler else total
