"""What surrounds an optimizer's step: loss scaling, clipping, and the average of the weights."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .._cuda import to_device
from .._torch_private import foreach, foreach_kernel, norms

# How many steps without overflow double the scale, and the bounds that it stays within.
_GROWTH_INTERVAL = 2000
_LEAST_SCALE, _GREATEST_SCALE = 2.0**-10, 2.0**24

Total = Callable[[torch.Tensor], torch.Tensor] | None
"""Where the gradients are shards, what adds a number up over the workers."""


class DynamicLossScale:
    """The factor by which float16 gradients are kept from underflowing.

    It halves when they overflow, and doubles when they have not for long. All of that happens on
    the device, so no step waits to learn of it.
    """

    def __init__(self, initial: float) -> None:
        self.scale = torch.tensor(min(max(initial, 1.0), _GREATEST_SCALE))
        self.clean_steps = torch.tensor(0)

    def observe(
        self, grads: Sequence[torch.Tensor], total: Total = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Adapt to these gradients. Returns whether they overflowed, and if that is curable."""
        largest = norms([grad for grad in grads if grad.numel()], math.inf)
        overflowed = ~torch.stack(list(largest)).isfinite().all()
        overflowed = overflowed if total is None else total(overflowed.float()) > 0
        scale = to_device(self.scale, overflowed.device)
        clean_steps = to_device(self.clean_steps, overflowed.device) + 1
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
    buffers: Sequence[Sequence[torch.Tensor]],
    arrays: Sequence[torch.Tensor],
    bound: float,
    total: Total = None,
) -> None:
    """Shrink each device's `buffers` until the norm of `arrays`, their parts, is within `bound`."""
    norm = torch.linalg.vector_norm(torch.stack(list(norms(arrays, 2))))
    norm = norm if total is None else total(norm.square()).sqrt()
    factor = (bound / norm).clamp(max=1)
    for own in filter(None, buffers):
        foreach_kernel("mul_")(list(own), factor.to(own[0].device))


class EMA:
    """An exponential moving average: a step's values count `decay` times the next step's.

    The initial ones do not count at all, so the average is of use from the first step on.
    """

    def __init__(self) -> None:
        self.arrays: dict[str, torch.Tensor] = {}
        self.mass = 0.0

    def track(self, values: Mapping[str, torch.Tensor]) -> None:
        """Average these too. Those that are new to it have been as they are so far."""
        for name, value in values.items():
            known = self.arrays.get(name)
            if value.is_floating_point() and (known is None or known.shape != value.shape):
                self.arrays[name] = value.to(
                    torch.promote_types(value.dtype, torch.float32), copy=True
                )

    def add(self, values: Mapping[str, torch.Tensor], decay: float) -> None:
        self.mass = self.mass * decay + 1
        if means := list(self.arrays.values()):
            latest = [values[name].to(mean.dtype) for name, mean in self.arrays.items()]
            foreach("lerp_", means, latest, [1 / self.mass] * len(means))

    def load(
        self, values: Mapping[str, torch.Tensor], saved: Mapping[str, Any], mass: float
    ) -> None:
        """Go on from the `saved` averages of some of `values`."""
        self.arrays, self.mass = {}, mass
        self.track({n: v for n, v in values.items() if n in saved and saved[n].shape == v.shape})
        for name, mean in self.arrays.items():
            mean.copy_(saved[name])
