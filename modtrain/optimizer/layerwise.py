"""Optimizers for large batches, which can scale each parameter's step by its own norm."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch_private import foreach, norms
from .adam import AdamFamilyRule
from .base import Index
from .rules import MomentumRule, Step, built_in, complement

__all__ = ["LAMB", "LARS", "LBSGD"]


@built_in
class LARS(MomentumRule):
    """SGD with layer-wise adaptive rate scaling::

        trust = eta * |weight| / (rescale_grad * |grad| + wd * |weight| + eps)
        state = momentum * state - trust * lr * (clip(rescale_grad * grad) + wd * weight)
        weight += state

    `trust` is 1 where a norm is 0, and for names that end in `gamma`, `beta` or `bias`. With
    `momentum_correction`, a change of the rate scales the state too. With `param_idx2name`, only
    names that end in `_weight` decay. Other arguments are `Optimizer`'s.
    """

    _is_elementwise = False
    _master_copy_last = True

    def __init__(
        self,
        momentum: float = 0.0,
        lazy_update: bool = True,
        eta: float = 0.001,
        eps: float = 0,
        momentum_correction: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.momentum = momentum
        self.lazy_update = lazy_update
        self.eta = eta
        self.eps = eps
        self.momentum_correction = momentum_correction
        self.last_lr: float | None = None
        self.cur_lr: float | None = None
        self._cur_lr_update: int | None = None

    def set_wd_mult(self, args_wd_mult: Mapping[Any, float]) -> None:
        super().set_wd_mult(args_wd_mult)
        gammas = (name for name in self.idx2name.values() if name.endswith("_gamma"))
        self.wd_mult = {**dict.fromkeys(gammas, 0.0), **self.wd_mult}

    def _kind_of(self, index: Index) -> bool:
        """Whether the parameter's rate is scaled."""
        return not str(self.idx2name.get(index, index)).endswith(("gamma", "beta", "bias"))

    def _apply(self, weight: Tensor, grad: Tensor, states: Sequence[Tensor], step: Step) -> None:
        direction = self._gradient(grad, weight)
        if step.wd:
            direction.add_(weight, alpha=step.wd)
        if self._kind_of(step.index):
            size, slope = _norms(weight, step), _norms(grad, step)
            trust = self.eta * size / (self.rescale_grad * slope + step.wd * size + self.eps)
            _scale_each(direction, trust.where((size > 0) & (slope > 0), 1.0), step)
        _move(weight, direction, step.lr, states, self.momentum * self._correction())

    def _correction(self) -> float:
        """This update's rate over the last one's, the same for every parameter."""
        rate = self.learning_rate
        if self._cur_lr_update != self.num_update:
            self.last_lr = rate if self.cur_lr is None else self.cur_lr
            self.cur_lr, self._cur_lr_update = rate, self.num_update
        return rate / self.last_lr if self.momentum_correction and self.last_lr else 1.0


@built_in
class LAMB(AdamFamilyRule):
    """Adam's direction, with each parameter's step in proportion to its norm::

        g = clip(rescale_grad * grad)
        mean = beta1 * mean + (1 - beta1) * g
        var = beta2 * var + (1 - beta2) * g**2
        d = mean / (1 - beta1**t) / (sqrt(var / (1 - beta2**t)) + epsilon) + wd * weight
        weight -= lr * clamp(|weight|, lower_bound, upper_bound) / |d| * d

    The ratio is 1 where either of its parts is 0. Without `bias_correction`, `mean` and `var` are
    not divided. The state is `(mean, var)`. Other arguments are `Optimizer`'s.
    """

    _is_elementwise = False
    _default_lr = 0.001

    def __init__(
        self,
        learning_rate: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-6,
        lower_bound: float | None = None,
        upper_bound: float | None = None,
        bias_correction: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(beta1, beta2, learning_rate=learning_rate, **kwargs)
        self.epsilon = epsilon
        self.lower_bound = lower_bound
        self.upper_bound = upper_bound
        self.bias_correction = bias_correction

    def _apply(self, weight: Tensor, grad: Tensor, states: Sequence[Tensor], step: Step) -> None:
        mean, var = states
        scratch = self._gradient(grad, weight)
        mean.lerp_(scratch, complement(self.beta1))
        var.lerp_(scratch.mul_(scratch), complement(self.beta2))
        mean_share, var_share = (
            1 - (1 - complement(beta)) ** step.t if self.bias_correction else 1.0
            for beta in (self.beta1, self.beta2)
        )
        root = torch.div(var, var_share, out=scratch).sqrt_().add_(self.epsilon).mul_(mean_share)
        direction = torch.div(mean, root, out=scratch)
        if step.wd:
            direction.add_(weight, alpha=step.wd)

        size, length = _norms(weight, step), _norms(direction, step)
        if self.lower_bound and self.lower_bound > 0:
            size.clamp_(min=self.lower_bound)
        if self.upper_bound and self.upper_bound > 0:
            size.clamp_(max=self.upper_bound)
        _scale_each(direction, (size / length).where((size > 0) & (length > 0), 1.0), step)
        weight.add_(direction, alpha=-step.lr)


@built_in
class LBSGD(MomentumRule):
    """SGD on the mean gradient of every `batch_scale` updates, with a scaled rate.

    Over `warmup_epochs` of `updates_per_epoch`, the rate's factor climbs from 1 to `batch_scale`,
    along the `warmup_strategy` "linear", "power2" or "sqrt". Under "lars" it is, at all times,
    `sqrt(|weight|**2 / (|grad|**2 + wd * |weight|**2))`, held within 0.01 and 100.

    With a `batch_scale` above 1, the state is `(velocity, sum of gradients)`. Other arguments are
    `Optimizer`'s.
    """

    _is_elementwise = False
    _reads_rate_early = True
    _runs_alone = True

    def __init__(
        self,
        momentum: float = 0.0,
        multi_precision: bool = False,
        warmup_strategy: str = "linear",
        warmup_epochs: float = 5,
        batch_scale: int = 1,
        updates_per_epoch: int = 32,
        begin_epoch: int = 0,
        num_epochs: int = 60,
        **kwargs: Any,
    ) -> None:
        if batch_scale < 1:
            raise ValueError(f"batch_scale must be at least 1, but is {batch_scale}")
        super().__init__(multi_precision=multi_precision, **kwargs)
        self.momentum = momentum
        self.warmup_strategy = warmup_strategy
        self.warmup_epochs = warmup_epochs
        self.batch_scale = batch_scale
        self.updates_per_epoch = updates_per_epoch
        self.init_updates = begin_epoch * updates_per_epoch
        self.num_epochs = num_epochs

    @property
    def _num_states(self) -> int:
        return 2 if self.batch_scale > 1 else super()._num_states

    def _can_use(self, count: int) -> bool:
        return count <= max(self._num_states, 1)

    def _apply(self, weight: Tensor, grad: Tensor, states: Sequence[Tensor], step: Step) -> None:
        seen = self.init_updates + step.t - self.begin_num_update
        if self.batch_scale > 1:
            total = states[1].add_(grad)
            if seen % self.batch_scale:
                return
            grad = total / self.batch_scale
            total.zero_()
        direction = self._gradient(grad, weight).add_(weight, alpha=step.wd)
        rate = step.lr
        if self.warmup_strategy == "lars":
            size, slope = _norms(weight, step).square_(), _norms(grad, step).square_()
            trust = (size / (slope + step.wd * size + 1e-18)).sqrt_().clamp_(0.01, 100)
            _scale_each(direction, trust, step)
        else:
            rate *= self._warm_up_factor(seen)
        _move(weight, direction, rate, states, self.momentum)

    def _warm_up_factor(self, seen: int) -> float:
        length = self.warmup_epochs * self.updates_per_epoch
        if seen >= length:
            return self.batch_scale
        # As in MXNet, any other strategy stays at 1 until the warm-up ends.
        power = {"linear": 1, "power2": 2, "sqrt": 0.5}.get(self.warmup_strategy)
        return 1 + (self.batch_scale - 1) * (seen / length) ** power if power else 1


def _move(
    weight: Tensor, direction: Tensor, rate: float, states: Sequence[Tensor], momentum: float
) -> None:
    if states:
        weight.add_(states[0].mul_(momentum).add_(direction, alpha=-rate))
    else:
        weight.add_(direction, alpha=-rate)


def _parameters(values: Tensor, step: Step) -> tuple[Tensor, ...]:
    return (values,) if step.sizes is None else values.split_with_sizes(step.sizes)


def _norms(values: Tensor, step: Step) -> Tensor:
    """The Euclidean norm of each parameter's share of `values`."""
    # In float32, the CPU's norm of millions of values is off in the third or fourth digit.
    dtype = torch.float64 if values.is_cpu else torch.float32
    return torch.stack(list(norms(_parameters(values, step), 2, dtype))).float()


def _scale_each(values: Tensor, factors: Tensor, step: Step) -> None:
    foreach("mul_", _parameters(values, step), factors.unbind())
