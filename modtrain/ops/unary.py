"""Functions of each value of one input."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .attributes import Hint
from .base import Elementwise
from .dtypes import in_type_of
from .table import register, register_variant


class _Unary(Elementwise):
    """Applies the function of this name to each value. For integers, the result is cut to one."""

    function: ClassVar[Callable[..., Tensor]]

    def forward(self, data: Tensor) -> Tensor:
        return in_type_of(data, self.function(data))


def _round(data: Tensor) -> Tensor:
    """Halves go away from zero, where torch's go to the even neighbour."""
    whole = data.trunc()
    return whole + ((data - whole) * 2).trunc().nan_to_num()  # An infinity stays one.


def _rint(data: Tensor) -> Tensor:
    """Halves go down."""
    floor = data.floor()
    return floor + (data - floor > 0.5)


def _cbrt(data: Tensor) -> Tensor:
    return data.sign() * data.abs().pow(1 / 3)


def _gamma(data: Tensor) -> Tensor:
    is_negative = (data < 0) & (data.floor() % 2 == 1)
    return data.lgamma().exp() * (1 - 2 * is_negative.to(data.dtype))


class _StraightThrough(torch.autograd.Function):
    """`function` forward, and the gradient times `factor` backward."""

    @staticmethod
    def forward(
        ctx: Any, data: Tensor, function: Callable[[Tensor], Tensor], factor: float
    ) -> Tensor:
        ctx.factor = factor
        return function(data)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad * ctx.factor, None, None


_DIFFERENTIABLE: dict[str, Callable[[Tensor], Tensor]] = {
    "_contrib_div_sqrt_dim": lambda data: data / data.shape[-1] ** 0.5,
    "_contrib_round_ste": lambda data: _StraightThrough.apply(data, _round, 1.0),
    "_contrib_sign_ste": lambda data: _StraightThrough.apply(data, torch.sign, 1.0),
    "_copy identity": lambda data: data,
    "abs": torch.abs,
    "arccos": torch.acos,
    "arccosh": torch.acosh,
    "arcsin": torch.asin,
    "arcsinh": torch.asinh,
    "arctan": torch.atan,
    "arctanh": torch.atanh,
    "cbrt": _cbrt,
    "cos": torch.cos,
    "cosh": torch.cosh,
    "degrees": torch.rad2deg,
    "erf": torch.erf,
    "erfinv": torch.erfinv,
    "exp": torch.exp,
    "expm1": torch.expm1,
    "gamma": _gamma,
    "gammaln": torch.lgamma,
    "log": torch.log,
    "log10": torch.log10,
    "log1p": torch.log1p,
    "log2": torch.log2,
    "negative": torch.neg,
    "radians": torch.deg2rad,
    "rcbrt": lambda data: _cbrt(data).reciprocal(),
    "reciprocal": torch.reciprocal,
    "relu": torch.relu,
    "rsqrt": torch.rsqrt,
    "sigmoid": torch.sigmoid,
    "sign": torch.sign,
    "sin": torch.sin,
    "sinh": torch.sinh,
    "softsign": F.softsign,
    "sqrt": torch.sqrt,
    "square": torch.square,
    "tan": torch.tan,
    "tanh": torch.tanh,
}
for _names, _function in _DIFFERENTIABLE.items():
    register_variant(_Unary, _names, function=_function)


class _Stepwise(Elementwise):
    """Applies the function of this name to each value. No gradient passes."""

    differentiable = False
    function: ClassVar[Callable[..., Tensor]]

    def forward(self, data: Tensor) -> Tensor:
        return self.function(data.detach())


_STEPWISE: dict[str, Callable[[Tensor], Tensor]] = {
    "ceil": torch.ceil,
    "fix": torch.trunc,
    "floor": torch.floor,
    "logical_not": lambda data: (data == 0).to(data.dtype),
    "ones_like": torch.ones_like,
    "rint": _rint,
    "round": _round,
    "trunc": torch.trunc,
    "zeros_like": torch.zeros_like,
}
for _names, _function in _STEPWISE.items():
    register_variant(_Stepwise, _names, function=_function)


@register("clip")
class Clip(Elementwise):
    """Limits each value to the range from `a_min` to `a_max`."""

    a_min: float
    a_max: float

    def forward(self, data: Tensor) -> Tensor:
        return data.clamp(self.a_min, self.a_max).to(data.dtype)


@register("hard_sigmoid")
class HardSigmoid(Elementwise):
    """`alpha * data + beta`, limited to the range from 0 to 1."""

    alpha: float = 0.2
    beta: float = 0.5

    def forward(self, data: Tensor) -> Tensor:
        return F.hardtanh(data * self.alpha + self.beta, 0, 1)


@register("smooth_l1")
class SmoothL1(Elementwise):
    """`(scalar * x) ** 2 / 2` within `1 / scalar ** 2` of zero, and of slope 1 beyond."""

    scalar: float = 1.0

    def __post_init__(self) -> None:
        self.require(1e-18 < abs(self.scalar) < 1e18, "scalar", "finite and other than 0")

    def forward(self, data: Tensor) -> Tensor:
        knee = self.scalar**-2
        inner = data.clamp(-knee, knee).square() / (2 * knee)
        return in_type_of(data, torch.where(data.abs() > knee, data.abs() - knee / 2, inner))


@register("_contrib_gradientmultiplier")
class GradientMultiplier(Elementwise):
    """Passes its data on, and the gradient back times `scalar`."""

    scalar: float = 1.0
    is_int: Hint = None

    def forward(self, data: Tensor) -> Tensor:
        return _StraightThrough.apply(data, torch.clone, self.scalar)


@register("_contrib_quadratic")
class Quadratic(Elementwise):
    """`a * data ** 2 + b * data + c`."""

    a: float = 0.0
    b: float = 0.0
    c: float = 0.0

    def forward(self, data: Tensor) -> Tensor:
        return ((data * self.a + self.b) * data + self.c).to(data.dtype)
