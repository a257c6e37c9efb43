"""One device's copy of a model's arrays, each kind in one flat buffer.

Every engine computes on these, so one add sums a device's gradients, one copy sends its weights,
and an optimizer steps through all parameters in a few kernels.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

import torch

from .._cuda import Throttle
from ..context import Context
from ..symbol.outline import Shape

# In elements: 64 bytes, as vector kernels want their operands aligned.
_ALIGNMENT = 16


class Place(NamedTuple):
    """Where one array lies in a flat buffer."""

    offset: int
    shape: Shape
    strides: Shape


def lay_out(shapes: Mapping[str, Shape], strides: Callable[[Shape], Shape]) -> dict[str, Place]:
    """Places for these arrays, one after another."""
    places, offset = {}, 0
    for name, shape in shapes.items():
        places[name] = Place(offset, shape, strides(shape))
        offset += -(-math.prod(shape) // _ALIGNMENT) * _ALIGNMENT
    return places


class FlatArrays(dict[str, torch.Tensor]):
    """Named float32 tensors that are views of the one buffer `flat`."""

    def __init__(self, places: Mapping[str, Place], device: torch.device) -> None:
        size = max((place.offset + math.prod(place.shape) for place in places.values()), default=0)
        self.places = places
        self.flat = torch.zeros(size, dtype=torch.float32, device=device)
        self.update(self.views(self.flat))

    def views(self, flat: torch.Tensor) -> dict[str, torch.Tensor]:
        """The arrays in any buffer with this layout."""
        places = self.places.items()
        return {
            name: flat.as_strided(shape, step, offset) for name, (offset, shape, step) in places
        }

    def copies(self, flat: torch.Tensor, names: Iterable[str]) -> dict[str, torch.Tensor]:
        """Contiguous copies of the named arrays in such a buffer."""
        views = self.views(flat)
        return {name: views[name].clone(memory_format=torch.contiguous_format) for name in names}


class Replica:
    """The parameters, gradients and auxiliary states on one device. Executors share them."""

    def __init__(
        self,
        context: Context,
        device: torch.device,
        params: Mapping[str, Place],
        aux: Mapping[str, Place],
    ) -> None:
        self.context = context
        self.device = device
        self.throttle = Throttle(device) if device.type == "cuda" else None
        self.params = FlatArrays(params, device)
        self.aux = FlatArrays(aux, device)
        self.carried: dict[tuple[str, Shape], torch.Tensor] = {}
        """State inputs, by name and shape."""
        self.loss_scale = torch.ones((), device=device)
        """What a float16 backward pass multiplies its start by, and divides its gradients by."""
        self.loss_weight: float | torch.Tensor = 0
        """On the first device: over how many rows or labels the last gradients are a mean."""
        self.has_gradients = False
        """Whether a backward pass, or a script that asked for the arrays, may have set them."""

    @cached_property
    def grads(self) -> FlatArrays:
        """Laid out as the parameters are. A module that only predicts never allocates them."""
        return FlatArrays(self.params.places, self.device)
