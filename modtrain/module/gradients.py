"""What happens to the devices' summed gradient on its way to the optimizer."""

from collections.abc import Sequence

import torch

from .._cuda import to_device
from .._distributed import ProcessGroup

# How many steps without overflow double the scale, and the bounds that it stays within.
_GROWTH_INTERVAL = 2000
_LEAST_SCALE, _GREATEST_SCALE = 2.0**-10, 2.0**24


class GradientSum:
    """Adds up the gradients of several batches and all workers, leaving the devices' own alone."""

    def __init__(self) -> None:
        self.batches = 0
        self._own: torch.Tensor | None = None
        self._weight: float | torch.Tensor | None = None

    def add(self, gradients: torch.Tensor, weight: float | torch.Tensor | None) -> None:
        """Gradients that are a mean come with a `weight`, and the total is then their mean."""
        if self._own is None:
            self._own = torch.empty_like(gradients)
        if not self.batches:
            self._own.zero_()
            self._weight = None
        if isinstance(weight, torch.Tensor):
            self._own.addcmul_(gradients, weight.float())
        else:
            self._own.add_(gradients, alpha=1 if weight is None else weight)
        if weight is not None:
            self._weight = weight if self._weight is None else self._weight + weight
        self.batches += 1

    def take(self, workers: ProcessGroup) -> torch.Tensor:
        """The total, which is valid until the next `add`."""
        assert self._own is not None
        self.batches = 0
        workers.all_reduce(self._own)
        if self._weight is not None:
            weight = self._own.new_zeros(1, dtype=torch.float64).add_(self._weight)
            workers.all_reduce(weight)
            self._own.div_(weight.clamp(min=1).float())
        return self._own


def clip(flats: Sequence[torch.Tensor], arrays: Sequence[torch.Tensor], bound: float) -> None:
    """Shrink `flats` so that the norm over `arrays`, which are their parts, is at most `bound`."""
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(list(arrays))))
    factor = (bound / norm).clamp(max=1)
    for flat in flats:
        flat.mul_(factor.to(flat.device))


class LossScale:
    """The factor by which float16 gradients are kept from underflowing.

    It halves when they overflow, and doubles when they have not for long. All of that happens on
    the device, so no step waits to learn of it.
    """

    def __init__(self, initial: float) -> None:
        self.scale = torch.tensor(min(max(initial, 1.0), _GREATEST_SCALE))
        self.clean_steps = torch.tensor(0)

    def observe(self, flat: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Adapt to these gradients. Returns whether they overflowed, and if that is curable."""
        scale = to_device(self.scale, flat.device)
        clean_steps = to_device(self.clean_steps, flat.device) + 1
        overflowed = ~flat.isfinite().all()
        is_curable = overflowed & (scale > _LEAST_SCALE)
        grows = clean_steps >= _GROWTH_INTERVAL
        scale = torch.where(overflowed, scale / 2, torch.where(grows, scale * 2, scale))
        self.scale = scale.clamp(_LEAST_SCALE, _GREATEST_SCALE)
        self.clean_steps = clean_steps * ~(overflowed | grows)
        return overflowed, is_curable
