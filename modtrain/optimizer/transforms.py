"""What surrounds an optimizer's step: loss scaling, clipping, and the average of the weights."""

from collections.abc import Sequence
from typing import Any

import torch

from .._cuda import to_device
from .._torch_private import norms

# How many steps without overflow double the scale, and the bounds that it stays within.
_GROWTH_INTERVAL = 2000
_LEAST_SCALE, _GREATEST_SCALE = 2.0**-10, 2.0**24


class DynamicLossScale:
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

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "clean_steps": self.clean_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale, self.clean_steps = state["scale"], state["clean_steps"]


def clip_by_global_norm(
    flats: Sequence[torch.Tensor], arrays: Sequence[torch.Tensor], bound: float
) -> None:
    """Shrink `flats` so that the norm over `arrays`, which are their parts, is at most `bound`."""
    norm = torch.linalg.vector_norm(torch.stack(list(norms(arrays, 2))))
    factor = (bound / norm).clamp(max=1)
    for flat in flats:
        flat.mul_(factor.to(flat.device))


class EMA:
    """An exponential moving average: a step's weights count `decay` times the next step's.

    The initial weights do not count at all, so the average is of use from the first step on.
    """

    def __init__(self, weights: torch.Tensor) -> None:
        self.flat = weights.clone()
        self.mass = 0.0

    def add(self, weights: torch.Tensor, decay: float) -> None:
        self.mass = self.mass * decay + 1
        self.flat.lerp_(weights, 1 / self.mass)
