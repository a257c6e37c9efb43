"""Stopping a run whose gradients have gone wrong."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._cuda import Download
from .._torch_private import norms
from ..errors import GradientError
from .base import Callback, Gradients, Run


class _Reading(NamedTuple):
    """One step's sums of absolute gradients, and last, whether loss scaling skips that step."""

    step: int
    names: Sequence[str]
    sizes: Sequence[int]
    rescale: float
    values: Download


class GradientGuard(Callback):
    """Raises `GradientError` when the mean absolute gradient is NaN or leaves these bounds.

    The mean is over all trained parameters, after `rescale_grad` and before clipping. On the CPU
    the error comes before the update. A GPU is never waited for, so there it comes a few steps
    later, and always before anything is saved.
    """

    def __init__(self, min_mean: float = 1e-9, max_mean: float = 1e9) -> None:
        if not 0 <= min_mean < max_mean:
            raise ValueError(f"need 0 <= min_mean < max_mean, but got {min_mean} and {max_mean}")
        self.min_mean, self.max_mean = min_mean, max_mean
        self._unread: deque[_Reading] = deque()
        self._unbounded: set[str] = set()

    def reset(self, run: Run) -> None:
        self._unread.clear()

    def on_start(self, run: Run) -> None:
        # An attention mask, for one, holds infinities by design.
        states = run.module._named_arrays()[1].items()
        self._unbounded = {name for name, state in states if state.isinf().any()}

    def _inspect(self, run: Run, gradients: Gradients) -> None:
        shards = gradients.shards
        if gradients.arrays[0].is_cpu and not shards and self._is_well_within_bounds(gradients):
            return
        sums = _absolute_sums(gradients.arrays)
        sizes = [array.numel() for array in gradients.arrays]
        if shards:
            sums = shards.total(torch.stack(list(sums))).unbind()
            sizes = [shards.sizes[name] for name in gradients.names]
        excused = (
            torch.zeros_like(sums[0]) if gradients.is_excused is None else gradients.is_excused
        )
        values = Download(torch.stack([*sums, excused]))
        self._unread.append(
            _Reading(run.step + 1, gradients.names, sizes, gradients.rescale, values)
        )
        while self._unread and self._unread[0].values.has_arrived():
            self._judge(self._unread.popleft())

    def _is_well_within_bounds(self, gradients: Gradients) -> bool:
        """The 2-norm is quicker. The 1-norm is between it and `sqrt(count)` times as much."""
        arrays, rescale = gradients.arrays, gradients.rescale
        norm = abs(rescale) * math.sqrt(sum([array.dot(array).item() for array in arrays]))
        count = sum(map(torch.numel, arrays))
        return 2 * self.min_mean * count < norm < self.max_mean * math.sqrt(count) / 2

    def _verify(self, run: Run) -> None:
        while self._unread:
            self._judge(self._unread.popleft())
        # Sound gradients can still overflow a weight, and BatchNorm's statistics have none.
        for arrays in run.module._named_arrays():
            for name, values in arrays.items():
                if (values.isnan() if name in self._unbounded else ~values.isfinite()).any():
                    raise GradientError(f"after step {run.step}, '{name}' holds NaN or infinity")

    def _judge(self, reading: _Reading) -> None:
        _, names, sizes, rescale, values = reading
        *sums, is_excused = values.wait().tolist()
        mean = abs(rescale) * sum(sums) / sum(sizes)
        if is_excused or self.min_mean <= mean <= self.max_mean:
            return

        means = {n: abs(rescale) * s / size for n, s, size in zip(names, sums, sizes, strict=True)}
        if math.isnan(mean):
            worst = next(name for name, value in means.items() if math.isnan(value))
            fault = "became NaN"
        elif mean > self.max_mean:
            worst = max(means, key=means.__getitem__)
            fault = f"exploded (mean magnitude {mean:.3g}, above max_mean={self.max_mean:g})"
        else:
            worst = min(means, key=means.__getitem__)
            fault = f"vanished (mean magnitude {mean:.3g}, below min_mean={self.min_mean:g})"
        raise GradientError(
            f"the gradients {fault} at step {reading.step}. "
            f"The worst parameter is '{worst}', at {means[worst]:.3g}."
        )


def _absolute_sums(arrays: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    if arrays[0].is_cuda:
        return norms(list(arrays), 1)
    # The CPU's 1-norm is not vectorised.
    return [array.abs().sum() for array in arrays]
