"""One device's parameters, gradients and auxiliary states.

Where modtrain owns them, each kind lies in one flat buffer for each type, so that one add sums a
device's gradients, one copy sends its weights, and an optimizer steps in a few kernels.
"""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._cuda import Throttle
from ..context import Context
from ..symbol.outline import Shape
from .launches import Launches

# In elements: 64 bytes, as vector kernels want their operands aligned.
_ALIGNMENT = 16

A = TypeVar("A", bound="Arrays")

GradientSink = Callable[[str, Tensor], None]


class GradientSinks(NamedTuple):
    """Where a backward pass may send each gradient as soon as it is whole."""

    taking: GradientSink
    """For one that the replica then does not keep."""
    seeing: GradientSink | None
    """For one that it keeps."""


class Shards(NamedTuple):
    """For a replica that holds a part of each parameter."""

    total: Callable[[Tensor], Tensor]
    """From some sums over this worker's shards to those over the whole. All workers call it."""
    sizes: Mapping[str, int]
    """The elements of each whole parameter."""


class ParamSlice(NamedTuple):
    """Where one array lies in the flat buffer of its type."""

    offset: int
    shape: Shape
    strides: Shape
    dtype: torch.dtype = torch.float32


Layout = Mapping[str, ParamSlice]


def lay_out(
    shapes: Mapping[str, Shape],
    strides: Callable[[Shape], Shape],
    dtypes: Mapping[str, torch.dtype],
) -> Layout:
    """These arrays, one after another. They are float32 unless `dtypes` names them."""
    return _in_a_row({n: (s, strides(s), dtypes.get(n, torch.float32)) for n, s in shapes.items()})


def layout_of(tensors: Mapping[str, Tensor]) -> Layout:
    """Arrays like these, one after another."""
    metas = {name: torch.empty_like(tensor, device="meta") for name, tensor in tensors.items()}
    return _in_a_row({name: (tuple(t.shape), t.stride(), t.dtype) for name, t in metas.items()})


def _in_a_row(arrays: Mapping[str, tuple[Shape, Shape, torch.dtype]]) -> Layout:
    slices, ends = {}, Counter[torch.dtype]()
    for name, (shape, strides, dtype) in arrays.items():
        slices[name] = ParamSlice(ends[dtype], shape, strides, dtype)
        ends[dtype] += -(-math.prod(shape) // _ALIGNMENT) * _ALIGNMENT
    return slices


def in_memory_order(tensor: Tensor) -> Tensor:
    """A view with one axis of a tensor that has no gaps, such as a parameter in any layout."""
    return tensor.as_strided((tensor.numel(),), (1,))


class Arrays(dict[str, Tensor]):
    """Tensors by name, each with at least one axis."""

    @property
    def buffers(self) -> Sequence[Tensor]:
        """The fewest tensors that hold them all."""
        return list(self.values())

    def on_host(self) -> Mapping[str, Tensor]:
        """Those that are there already are not copied."""
        return {name: tensor.cpu() for name, tensor in self.items()}

    def only(self: A, names: Collection[str]) -> A:
        """Just these of its arrays. Flat ones stay in their buffers."""
        if not (others := self.keys() - names):
            return self
        fewer = copy.copy(self)
        for name in others:
            del fewer[name]
        return fewer


class FlatArrays(Arrays):
    """Views of `buffers`, of which there is one for each type: those given, or else zeros."""

    def __init__(
        self, slices: Layout, device: torch.device, buffers: Iterable[Tensor] | None = None
    ) -> None:
        if buffers is None:
            sizes = {torch.float32: 0}
            for offset, shape, _, dtype in slices.values():
                sizes[dtype] = max(sizes.get(dtype, 0), offset + math.prod(shape))
            buffers = [torch.zeros(size, dtype=t, device=device) for t, size in sizes.items()]
        self.slices, self._buffers = slices, list(buffers)
        self.flat = self._buffers[0]
        """The float32 buffer."""
        by_type = {buffer.dtype: buffer for buffer in self._buffers}
        for name, (offset, shape, strides, dtype) in slices.items():
            self[name] = by_type[dtype].as_strided(shape, strides, offset)

    @property
    def buffers(self) -> Sequence[Tensor]:
        return self._buffers

    def on_host(self) -> Mapping[str, Tensor]:
        # One transfer for each buffer, not one for each array.
        return FlatArrays(self.slices, torch.device("cpu"), [b.cpu() for b in self._buffers])


def mean_of(
    states: Sequence[Mapping[str, Tensor]], names: Iterable[str] | None = None
) -> dict[str, Tensor]:
    """That of several devices' states. Where they agree, rounding does not move the value."""

    def mean(first: Tensor, *others: Tensor) -> Tensor:
        if not others:
            return first.clone()
        stacked = torch.stack([first, *(each.to(first.device) for each in others)])
        mean = stacked.mean(0) if first.is_floating_point() else stacked.double().mean(0).round()
        return first.where((stacked == first).all(0), mean.to(first.dtype))

    return {n: mean(*(each[n] for each in states)) for n in (states[0] if names is None else names)}


class Replica(ABC):
    """The model's arrays on one device. The executors of all shapes share them."""

    skips_unused: ClassVar[bool] = False
    """Whether a parameter that a pass does not use has no gradient, and not one of zeros."""

    def __init__(self, context: Context, device: torch.device) -> None:
        self.context = context
        self.device = device
        self.throttle = Throttle(device) if device.type == "cuda" else None
        self.launches = Launches()
        self.carried: dict[tuple[str, Shape], Tensor] = {}
        """State inputs, by name and shape."""
        self.loss_scale = torch.ones((), device=device)
        """What a float16 backward pass multiplies its start by, and divides its gradients by."""
        self.loss_weight: float | Tensor | None = 0
        """On the first device: what the last gradients are a mean over. None if they are a sum."""
        self.has_gradients = False
        """Whether a backward pass, or a script that asked for the arrays, may have set them."""
        self.has_live_arrays = False
        """Whether a script has been given arrays through which it could watch a step."""
        self.sink: GradientSink | None = None
        """What is shown the gradients that the running backward pass stores here."""

    @property
    @abstractmethod
    def params(self) -> Arrays: ...

    @property
    @abstractmethod
    def aux(self) -> Arrays: ...

    @property
    @abstractmethod
    def grads(self) -> FlatArrays:
        """The last backward pass's, at places that stay. An unused parameter has zeros."""

    @property
    def gradient_layout(self) -> Layout:
        """That of `grads`."""
        return self.grads.slices

    @property
    def shards(self) -> Shards | None:
        return None

    def states(self) -> Mapping[str, Tensor]:
        """What a resumed run needs of this device, beside the parameters."""
        return self.aux

    def load_states(self, saved: Mapping[str, Tensor]) -> None:
        """Take up `states`, or some of them."""
        for name, state in self.aux.items():
            if name in saved:
                state.copy_(saved[name])

    def gradients(self, *, flat: bool = False) -> Arrays:
        """Those of the parameters that the last backward pass used: as `FlatArrays`, if asked."""
        return self.grads

    def start_backward(self) -> None:  # noqa: B027
        """Called on every device, before the loss or any executor computes a gradient."""

    def show_gradients(self, gradients: Arrays) -> None:  # noqa: B027
        """These are what an update is about to apply."""

    @contextmanager
    def sending_to(self, sinks: GradientSinks) -> Iterator[None]:
        """For a backward pass within `with`."""
        try:
            self.sink = sinks.seeing
            yield
        finally:
            self.sink = None

    @property
    def has_gradient_hooks(self) -> bool:
        return False

    def holding_back_hooks(self) -> AbstractContextManager[None]:
        """Within `with`, the gradient hooks of parameters do not run."""
        return nullcontext()

    def run_hooks(self, total: Arrays) -> None:  # noqa: B027
        """Run them on the sum of all devices' gradients, which they may change."""


class FlatReplica(Replica):
    """Only the float32 parameters are trained."""

    def __init__(self, context: Context, device: torch.device, params: Layout, aux: Layout) -> None:
        super().__init__(context, device)
        self._params, self._aux = FlatArrays(params, device), FlatArrays(aux, device)

    @property
    def params(self) -> FlatArrays:
        return self._params

    @property
    def aux(self) -> FlatArrays:
        return self._aux

    @cached_property
    def grads(self) -> FlatArrays:
        """Laid out as the parameters are. A module that only predicts has none."""
        slices = {n: at for n, at in self.params.slices.items() if at.dtype is torch.float32}
        return FlatArrays(slices, self.device)
