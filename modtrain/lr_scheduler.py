"""Learning-rate schedules: callables from the number of updates to a rate.

As in MXNet, a schedule has state: `base_lr` holds the rate that it has reached, and scripts may
write to it. Give each optimizer a schedule of its own.
"""

import logging
import math
from collections.abc import Iterable
from itertools import pairwise

__all__ = [
    "CosineScheduler",
    "ExponentialScheduler",
    "FactorScheduler",
    "LRScheduler",
    "MultiFactorScheduler",
    "PolyScheduler",
]

_log = logging.getLogger(__name__)


class LRScheduler:
    """The base of schedules. A subclass defines `__call__(num_update)`.

    While `num_update < warmup_steps` the rate climbs in a line from `warmup_begin_lr` to the
    `base_lr` given here, or stays at `warmup_begin_lr` if `warmup_mode` is "constant".
    """

    def __init__(
        self,
        base_lr: float = 0.01,
        warmup_steps: int = 0,
        warmup_begin_lr: float = 0,
        warmup_mode: str = "linear",
    ) -> None:
        if warmup_steps < 0:
            raise ValueError(f"warmup_steps must be 0 or more, but is {warmup_steps}")
        if warmup_begin_lr > base_lr:
            raise ValueError(
                f"warm-up raises the rate, but warmup_begin_lr={warmup_begin_lr} is above "
                f"base_lr={base_lr}"
            )
        if warmup_mode not in ("linear", "constant"):
            raise ValueError(f"warmup_mode must be 'linear' or 'constant', but is {warmup_mode!r}")
        self.base_lr = base_lr
        self.warmup_steps = warmup_steps
        self.warmup_begin_lr = warmup_begin_lr
        self.warmup_final_lr = base_lr
        self.warmup_mode = warmup_mode

    def get_warmup_lr(self, num_update: int) -> float:
        """The rate at an update within the warm-up."""
        if num_update >= self.warmup_steps:
            raise ValueError(f"update {num_update} is past the {self.warmup_steps} of the warm-up")
        if self.warmup_mode == "constant":
            return self.warmup_begin_lr
        climb = self.warmup_final_lr - self.warmup_begin_lr
        return self.warmup_begin_lr + climb * num_update / self.warmup_steps

    def __call__(self, num_update: int) -> float:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(num_update)")


class FactorScheduler(LRScheduler):
    """Multiplies the rate by `factor` after every `step` updates, down to `stop_factor_lr`.

    Example:
        >>> schedule = mx.lr_scheduler.FactorScheduler(step=10, factor=0.5, base_lr=1.0)
        >>> schedule(10), schedule(11)
        (1.0, 0.5)
    """

    def __init__(
        self,
        step: int,
        factor: float = 1,
        stop_factor_lr: float = 1e-8,
        base_lr: float = 0.01,
        warmup_steps: int = 0,
        warmup_begin_lr: float = 0,
        warmup_mode: str = "linear",
    ) -> None:
        super().__init__(base_lr, warmup_steps, warmup_begin_lr, warmup_mode)
        _check_step(step)
        _check_factor(factor)
        self.step = step
        self.factor = factor
        self.stop_factor_lr = stop_factor_lr
        self.count = 0

    def __call__(self, num_update: int) -> float:
        if num_update < self.warmup_steps:
            return self.get_warmup_lr(num_update)
        before = self.base_lr
        # A resumed run passes several drops in its first call.
        while num_update > self.count + self.step:
            self.count += self.step
            self.base_lr = max(self.base_lr * self.factor, self.stop_factor_lr)
        _log_change(num_update, before, self.base_lr)
        return self.base_lr


class MultiFactorScheduler(LRScheduler):
    """Multiplies the rate by `factor` after each of the update counts in `step`."""

    def __init__(
        self,
        step: Iterable[int],
        factor: float = 1,
        base_lr: float = 0.01,
        warmup_steps: int = 0,
        warmup_begin_lr: float = 0,
        warmup_mode: str = "linear",
    ) -> None:
        super().__init__(base_lr, warmup_steps, warmup_begin_lr, warmup_mode)
        if not isinstance(step, Iterable):
            raise TypeError(
                f"step must be a list of update counts, but is {step!r}; "
                "FactorScheduler drops the rate at a fixed interval"
            )
        self.step = list(step)
        if any(a >= b for a, b in pairwise([0, *self.step])):
            raise ValueError(f"step must hold rising update counts from 1 up, but is {self.step}")
        _check_factor(factor)
        self.factor = factor
        self.cur_step_ind = 0
        self.count = 0

    def __call__(self, num_update: int) -> float:
        if num_update < self.warmup_steps:
            return self.get_warmup_lr(num_update)
        before = self.base_lr
        while self.cur_step_ind < len(self.step) and num_update > self.step[self.cur_step_ind]:
            self.count = self.step[self.cur_step_ind]
            self.cur_step_ind += 1
            self.base_lr *= self.factor
        _log_change(num_update, before, self.base_lr)
        return self.base_lr


class ExponentialScheduler(LRScheduler):
    """`base_lr * factor ** ((n - start_step) / step)` at update n, but never under `min_lr`.

    Until `start_step` the rate is `base_lr`. With `staircase`, the exponent is rounded down.
    """

    def __init__(
        self,
        step: int,
        factor: float,
        base_lr: float = 0.01,
        *,
        start_step: int = 0,
        min_lr: float = 0,
        staircase: bool = False,
        warmup_steps: int = 0,
        warmup_begin_lr: float = 0,
        warmup_mode: str = "linear",
    ) -> None:
        super().__init__(base_lr, warmup_steps, warmup_begin_lr, warmup_mode)
        _check_step(step)
        if not 0 < factor <= 1:
            raise ValueError(f"factor must lie in (0, 1], but is {factor}")
        if start_step < 0 or min_lr < 0:
            raise ValueError(
                f"start_step and min_lr must be 0 or more, but are {start_step} and {min_lr}"
            )
        self.step = step
        self.factor = factor
        self.start_step = start_step
        self.min_lr = min_lr
        self.staircase = staircase

    def __call__(self, num_update: int) -> float:
        if num_update < self.warmup_steps:
            return self.get_warmup_lr(num_update)
        elapsed = max(num_update - self.start_step, 0)
        exponent = elapsed // self.step if self.staircase else elapsed / self.step
        return max(self.base_lr * self.factor**exponent, self.min_lr)


class _Decay(LRScheduler):
    """A curve from `base_lr` at the end of the warm-up to `final_lr` at `max_update`."""

    def __init__(
        self,
        max_update: int,
        base_lr: float = 0.01,
        final_lr: float = 0,
        warmup_steps: int = 0,
        warmup_begin_lr: float = 0,
        warmup_mode: str = "linear",
    ) -> None:
        super().__init__(base_lr, warmup_steps, warmup_begin_lr, warmup_mode)
        if max_update < 1:
            raise ValueError(f"max_update must be at least 1, but is {max_update}")
        self.base_lr_orig = base_lr
        self.final_lr = final_lr
        self.max_update = max_update
        self.max_steps = max_update - warmup_steps

    def __call__(self, num_update: int) -> float:
        if num_update < self.warmup_steps:
            return self.get_warmup_lr(num_update)
        if num_update <= self.max_update:
            progress = (num_update - self.warmup_steps) / self.max_steps if self.max_steps else 1
            height = self.base_lr_orig - self.final_lr
            self.base_lr = self.final_lr + height * self._share_left(progress)
        elif self.max_steps >= 0:
            # A run that starts past the end has never been told that the curve is over.
            self.base_lr = self.final_lr
        return self.base_lr

    def _share_left(self, progress: float) -> float:
        raise NotImplementedError


class PolyScheduler(_Decay):
    """`final_lr + (base_lr - final_lr) * (1 - x) ** pwr`, as x goes from 0 to 1.

    x is 0 at the end of the warm-up and 1 at `max_update`.
    """

    def __init__(
        self,
        max_update: int,
        base_lr: float = 0.01,
        pwr: float = 2,
        final_lr: float = 0,
        warmup_steps: int = 0,
        warmup_begin_lr: float = 0,
        warmup_mode: str = "linear",
    ) -> None:
        super().__init__(max_update, base_lr, final_lr, warmup_steps, warmup_begin_lr, warmup_mode)
        self.power = pwr

    def _share_left(self, progress: float) -> float:
        return (1 - progress) ** self.power


class CosineScheduler(_Decay):
    """`final_lr + (base_lr - final_lr) * (1 + cos(pi * x)) / 2`, as x goes from 0 to 1.

    x is 0 at the end of the warm-up and 1 at `max_update`.
    """

    def _share_left(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


def _check_step(step: int) -> None:
    if step < 1:
        raise ValueError(f"step must be at least 1 update, but is {step}")


def _check_factor(factor: float) -> None:
    if factor > 1:
        raise ValueError(f"factor must be at most 1, so that the rate falls, but is {factor}")


def _log_change(num_update: int, before: float, after: float) -> None:
    if after != before:
        _log.info("Update[%d]: Change learning rate to %0.5e", num_update, after)
