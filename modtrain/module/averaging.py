"""An exponential moving average of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .executor_group import DataParallelExecutorGroup


class WeightAverage:
    """Each step's weights count `decay` times as much as the next step's.

    The initial weights do not count at all, so the average is of use from the first step on.
    """

    def __init__(self, weights: torch.Tensor) -> None:
        self.flat = weights.clone()
        self.mass = 0.0

    def add(self, weights: torch.Tensor, decay: float) -> None:
        self.mass = self.mass * decay + 1
        self.flat.lerp_(weights, 1 / self.mass)


@contextmanager
def swapped_in(average: WeightAverage | None, group: DataParallelExecutorGroup) -> Iterator[None]:
    """Within `with`, the devices hold the `average`, if there is one yet."""
    weights = group.replicas[0].params.flat

    def hold(values: torch.Tensor) -> None:
        group.engine.wait()
        weights.copy_(values)
        group.broadcast_params()

    group.engine.wait()
    trained = weights.clone()
    try:
        hold(average.flat if average else trained)
        yield
    finally:
        hold(trained)
