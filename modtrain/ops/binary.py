"""Arithmetic and comparisons, each in up to four forms: between inputs of one shape, with
broadcasting, with a scalar on the right, and with a scalar on the left.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .attributes import Hint
from .base import Elementwise, Operator, Variadic
from .shapes import Shape, broadcast
from .table import register, register_variant


class _SameShape(Elementwise):
    """Combines two inputs of one shape, value by value."""

    arguments = ("lhs", "rhs")


class _Broadcast(Operator):
    """Combines two inputs value by value, repeating either along its axes of size 1."""

    arguments = ("lhs", "rhs")

    def output_shape(self, lhs: Shape, rhs: Shape, *_: Shape) -> Shape:
        return broadcast(lhs, rhs)


class _Scalar(Elementwise):
    """Combines each value with `scalar`, which takes the data's type."""

    scalar: float = 1.0
    is_int: Hint = None

    function: ClassVar[Callable[..., Tensor]]
    scalar_first: ClassVar[bool] = False

    def forward(self, data: Tensor) -> Tensor:
        scalar = self.scalar if data.is_floating_point() else int(self.scalar)
        return self.function(scalar, data) if self.scalar_first else self.function(data, scalar)


def _tensors(lhs: Any, rhs: Any) -> tuple[Tensor, Tensor]:
    if not isinstance(lhs, Tensor):
        return rhs.new_full((), lhs), rhs
    return lhs, rhs if isinstance(rhs, Tensor) else lhs.new_full((), rhs)


def _divide(lhs: Any, rhs: Any) -> Tensor:
    if any(isinstance(side, Tensor) and side.is_floating_point() for side in (lhs, rhs)):
        return lhs / rhs
    return torch.div(*_tensors(lhs, rhs), rounding_mode="trunc")


def _modulo(lhs: Any, rhs: Any) -> Tensor:
    """MXNet's remainder by 0 is 0."""
    lhs, rhs = _tensors(lhs, rhs)
    return torch.remainder(lhs, rhs + (rhs == 0)).masked_fill(rhs == 0, 0)


def _hypot(lhs: Any, rhs: Any) -> Tensor:
    lhs, rhs = _tensors(lhs, rhs)
    if lhs.is_floating_point():
        return torch.hypot(lhs, rhs)
    return torch.hypot(lhs.float(), rhs.float()).to(lhs.dtype)


def _truth(test: Callable[[Tensor, Any], Tensor]) -> Callable[[Tensor, Any], Tensor]:
    def compare(lhs: Tensor, rhs: Any) -> Tensor:
        return test(lhs, rhs).to(lhs.dtype)

    return compare


class Forms(NamedTuple):
    """The names of one function's operators. Python's signs call each by its last alias."""

    function: Callable[[Any, Any], Tensor]
    same_shape: str
    broadcast: str
    scalar: str
    scalar_first: str = ""


ARITHMETIC = {
    "add": Forms(
        lambda lhs, rhs: lhs + rhs,
        "elemwise_add _add _plus _Plus",
        "broadcast_add broadcast_plus",
        "_plus_scalar _PlusScalar",
    ),
    "subtract": Forms(
        lambda lhs, rhs: lhs - rhs,
        "elemwise_sub _sub _minus _Minus",
        "broadcast_sub broadcast_minus",
        "_minus_scalar _MinusScalar",
        "_rminus_scalar _RMinusScalar",
    ),
    "multiply": Forms(
        lambda lhs, rhs: lhs * rhs,
        "elemwise_mul _mul _Mul",
        "broadcast_mul",
        "_mul_scalar _MulScalar",
    ),
    "divide": Forms(
        _divide,
        "elemwise_div _div _Div",
        "broadcast_div",
        "_div_scalar _DivScalar",
        "_rdiv_scalar _RDivScalar",
    ),
    "modulo": Forms(
        _modulo, "_mod _Mod", "broadcast_mod", "_mod_scalar _ModScalar", "_rmod_scalar _RModScalar"
    ),
    "power": Forms(
        lambda lhs, rhs: lhs**rhs,
        "_power _Power",
        "broadcast_power",
        "_power_scalar _PowerScalar",
        "_rpower_scalar _RPowerScalar",
    ),
    # In a tie MXNet sends the whole gradient left, where torch.maximum would split it. A NaN on
    # either side stays.
    "maximum": Forms(
        lambda lhs, rhs: torch.where((lhs >= rhs) | (lhs != lhs), lhs, rhs),
        "_maximum _Maximum",
        "broadcast_maximum",
        "_maximum_scalar _MaximumScalar",
    ),
    "minimum": Forms(
        lambda lhs, rhs: torch.where((lhs <= rhs) | (lhs != lhs), lhs, rhs),
        "_minimum _Minimum",
        "broadcast_minimum",
        "_minimum_scalar _MinimumScalar",
    ),
    "hypot": Forms(
        _hypot,
        "_hypot _Hypot",
        "broadcast_hypot",
        "_hypot_scalar _HypotScalar",
    ),
}

_TESTS: dict[str, Callable[[Tensor, Any], Tensor]] = {
    "equal": torch.eq,
    "not_equal": torch.ne,
    "greater": torch.gt,
    "greater_equal": torch.ge,
    "lesser": torch.lt,
    "lesser_equal": torch.le,
    "logical_and": lambda lhs, rhs: (lhs != 0) & (rhs != 0),
    "logical_or": lambda lhs, rhs: (lhs != 0) | (rhs != 0),
    "logical_xor": lambda lhs, rhs: (lhs != 0) ^ (rhs != 0),
}


def _comparison(name: str) -> Forms:
    old = name.title()
    scalar = f"_{name}_scalar _{old.replace('_', '')}Scalar _{name}_scalar"
    return Forms(_truth(_TESTS[name]), f"_{name} _{old} _{name}", f"broadcast_{name}", scalar)


COMPARISONS = {name: _comparison(name) for name in _TESTS}


def _register_forms(forms: Forms, differentiable: bool) -> None:
    function = forms.function
    register_variant(_SameShape, forms.same_shape, forward=function, differentiable=differentiable)
    register_variant(_Broadcast, forms.broadcast, forward=function, differentiable=differentiable)
    register_variant(_Scalar, forms.scalar, function=function, differentiable=differentiable)
    if forms.scalar_first:
        register_variant(_Scalar, forms.scalar_first, function=function, scalar_first=True)


FORMS = ARITHMETIC | COMPARISONS
for _name, _forms in FORMS.items():
    _register_forms(_forms, differentiable=_name in ARITHMETIC)


@register("add_n", "ElementWiseSum")
class AddN(Variadic, Elementwise):
    """The sum of any number of inputs of one shape."""

    def forward(self, total: Tensor, *others: Tensor) -> Tensor:
        for other in others:
            total = total + other
        return total
