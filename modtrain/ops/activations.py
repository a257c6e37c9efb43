"""Activations, the softmax family, and dropout."""

from types import MappingProxyType
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from .attributes import Hint
from .base import Elementwise, Operator
from .dtypes import in_type_of_data
from .shapes import Shape, axis_of, replaced
from .table import register

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772

_ACTIVATIONS = {
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "softrelu": F.softplus,
    "softsign": F.softsign,
}


@register("Activation")
class Activation(Elementwise):
    """Applies the function that `act_type` names to each value."""

    act_type: Literal["relu", "sigmoid", "tanh", "softrelu", "softsign"]

    def __post_init__(self) -> None:
        self.forward = _ACTIVATIONS[self.act_type]


@register("LeakyReLU")
class LeakyReLU(Operator):
    """The activations that let negative values through.

    `prelu` learns a slope for each channel. `rrelu` draws slopes, which are its second output.
    """

    act_type: Literal["leaky", "prelu", "rrelu", "elu", "selu", "gelu"] = "leaky"
    slope: float = 0.25
    lower_bound: float = 0.125
    upper_bound: float = 0.334

    arguments = ("data", "gamma")
    initializers = MappingProxyType({"gamma": '["Constant", {"value": 0.25}]'})

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.arguments if self.act_type == "prelu" else self.arguments[:1]

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("output", "mask") if self.act_type == "rrelu" else ("output",)

    def is_random(self, training: bool) -> bool:
        return training and self.act_type == "rrelu"

    def expected_shapes(self, data: Shape) -> dict[str, Shape]:
        return {"gamma": data[1:2] or (1,)}

    def also_takes(self, shape: Shape, data: Shape) -> bool:
        fits = all(a in (1, b) for a, b in zip(shape, data, strict=False))
        return shape == (1,) or (len(shape) in (2, len(data)) and len(shape) <= len(data) and fits)

    def forward(self, data: Tensor, gamma: Tensor | None = None) -> Any:
        if gamma is not None:
            if data.dtype is not gamma.dtype:
                data, gamma, _ = in_type_of_data(data, gamma)
            if gamma.ndim == 1 and data.ndim > 1:
                return F.prelu(data, gamma)
            return _leaky(data, gamma.reshape(gamma.shape + (1,) * (data.ndim - gamma.ndim)))
        if self.act_type == "leaky":
            return F.leaky_relu(data, self.slope)
        if self.act_type == "rrelu":
            slopes = torch.full_like(data, (self.lower_bound + self.upper_bound) / 2)
            return _leaky(data, slopes), slopes
        if self.act_type == "elu":
            return F.elu(data, self.slope)
        return F.selu(data) if self.act_type == "selu" else F.gelu(data)

    def forward_training(self, data: Tensor, gamma: Tensor | None = None) -> Any:
        if self.act_type == "rrelu":
            slopes = torch.empty_like(data).uniform_(self.lower_bound, self.upper_bound)
            return _leaky(data, slopes), slopes
        return _selu_as_trained(data) if self.act_type == "selu" else self.forward(data, gamma)


def _leaky(data: Tensor, slopes: Tensor) -> Tensor:
    return torch.where(data > 0, data, data * slopes)


def _selu_as_trained(data: Tensor) -> Tensor:
    """SELU with MXNet's gradient below zero: `scale * (alpha + output)`.

    The derivative is `scale * alpha + output`. A term that is worth zero makes up the difference.
    """
    below = data.clamp(max=0)
    skew = (_SELU_SCALE - 1) * (F.selu(below) - _SELU_SCALE * _SELU_ALPHA * below)
    return F.selu(data) + (skew - skew.detach())


class _AlongAxis(Operator):
    axis: int = -1
    temperature: float | None = None
    dtype: torch.dtype | None = None
    use_length: bool | None = False

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        axis_of(data, self.axis)
        return data

    def logits(self, data: Tensor) -> Tensor:
        data = data if self.dtype is None else data.to(self.dtype)
        return data if self.temperature is None else data / self.temperature


@register("softmax")
class Softmax(_AlongAxis):
    """Softmax along `axis`; with `use_length`, over the first `length` values, the rest being 0."""

    arguments = ("data", "length")
    own_type = ("length",)

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.arguments if self.use_length else self.arguments[:1]

    def expected_shapes(self, data: Shape) -> dict[str, Shape]:
        return {"length": replaced(data, self.axis) or (1,)}

    def forward(self, data: Tensor, length: Tensor | None = None) -> Tensor:
        if length is None:
            return self.logits(data).softmax(self.axis)
        logits = self.logits(data).movedim(self.axis, -1)
        positions = torch.arange(logits.shape[-1], device=data.device)
        beyond = positions >= length.reshape((*logits.shape[:-1], 1))
        output = logits.masked_fill(beyond, torch.finfo(logits.dtype).min).softmax(-1)
        return output.masked_fill(beyond, 0).movedim(-1, self.axis)


@register("log_softmax")
class LogSoftmax(_AlongAxis):
    """The logarithm of the softmax along `axis`."""

    def __post_init__(self) -> None:
        self.require(not self.use_length, "use_length", "False")

    def forward(self, data: Tensor) -> Tensor:
        return self.logits(data).log_softmax(self.axis)


@register("softmin")
class Softmin(LogSoftmax):
    """The softmax of the negated data along `axis`."""

    def forward(self, data: Tensor) -> Tensor:
        return self.logits(-data).softmax(self.axis)


@register("SoftmaxActivation")
class SoftmaxActivation(Elementwise):
    """Softmax along the last axis, or with `channel`, along axis 1."""

    mode: Literal["instance", "channel"] = "instance"

    def forward(self, data: Tensor) -> Tensor:
        return data.softmax(1 if self.mode == "channel" else -1)


@register("Dropout")
class Dropout(Elementwise):
    """Zeroes a share `p` of the values and scales up the rest. One draw is shared along `axes`."""

    p: float = 0.5
    mode: Literal["training", "always"] = "training"
    axes: Shape = ()
    cudnn_off: Hint = None

    def __post_init__(self) -> None:
        self.require(0 <= self.p <= 1, "p", "between 0 and 1")

    def is_random(self, training: bool) -> bool:
        return self.p > 0 and (training or self.mode == "always")

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        for axis in self.axes:
            axis_of(data, axis)
        return data

    def forward(self, data: Tensor) -> Tensor:
        return self.forward_training(data) if self.mode == "always" else data

    def forward_training(self, data: Tensor) -> Tensor:
        if not self.axes:
            return F.dropout(data, self.p)
        shape = list(data.shape)
        for axis in self.axes:
            shape[axis] = 1
        return data * F.dropout(data.new_ones(shape), self.p)
