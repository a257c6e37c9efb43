"""One device's copy of a model's arrays, each kind in one flat buffer for each type.

Every engine computes on these, so one add sums a device's gradients, one copy sends its weights,
and an optimizer steps through all parameters in a few kernels.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

import torch

from .._cuda import Throttle
from ..context import Context
from ..symbol.outline import Shape

# In elements: 64 bytes, as vector kernels want their operands aligned.
_ALIGNMENT = 16


class ParamSlice(NamedTuple):
    """Where one array lies in the flat buffer of its type."""

    offset: int
    shape: Shape
    strides: Shape
    dtype: torch.dtype = torch.float32


def lay_out(
    shapes: Mapping[str, Shape],
    strides: Callable[[Shape], Shape],
    dtypes: Mapping[str, torch.dtype],
) -> dict[str, ParamSlice]:
    """These arrays, one after another. They are float32 unless `dtypes` names them."""
    slices, ends = {}, Counter[torch.dtype]()
    for name, shape in shapes.items():
        dtype = dtypes.get(name, torch.float32)
        slices[name] = ParamSlice(ends[dtype], shape, strides(shape), dtype)
        ends[dtype] += -(-math.prod(shape) // _ALIGNMENT) * _ALIGNMENT
    return slices


class FlatArrays(dict[str, torch.Tensor]):
    """Named tensors that are views of `buffers`, of which there is one for each type."""

    def __init__(self, slices: Mapping[str, ParamSlice], device: torch.device) -> None:
        sizes = {torch.float32: 0}
        for offset, shape, _, dtype in slices.values():
            sizes[dtype] = max(sizes.get(dtype, 0), offset + math.prod(shape))
        self.slices = slices
        self.buffers = [torch.zeros(size, dtype=t, device=device) for t, size in sizes.items()]
        self.flat = self.buffers[0]
        """The float32 buffer. Of the parameters, it has all that are trained."""
        self.update(self.views(*self.buffers))

    def views(self, *buffers: torch.Tensor) -> dict[str, torch.Tensor]:
        """The arrays in any buffers with this layout."""
        by_type = {buffer.dtype: buffer for buffer in buffers}
        return {
            name: by_type[dtype].as_strided(shape, strides, offset)
            for name, (offset, shape, strides, dtype) in self.slices.items()
            if dtype in by_type
        }

    def copies(
        self, buffers: Iterable[torch.Tensor], names: Iterable[str]
    ) -> dict[str, torch.Tensor]:
        """Contiguous copies of the named arrays in such buffers."""
        views = self.views(*buffers)
        return {name: views[name].clone(memory_format=torch.contiguous_format) for name in names}


class Replica:
    """The parameters, gradients and auxiliary states on one device. Executors share them."""

    def __init__(
        self,
        context: Context,
        device: torch.device,
        params: Mapping[str, ParamSlice],
        aux: Mapping[str, ParamSlice],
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
        self.has_live_arrays = False
        """Whether a script has been given arrays through which it could watch a step."""

    @cached_property
    def grads(self) -> FlatArrays:
        """Laid out as the float32 parameters are. A module that only predicts has none."""
        slices = {n: at for n, at in self.params.slices.items() if at.dtype is torch.float32}
        return FlatArrays(slices, self.device)
