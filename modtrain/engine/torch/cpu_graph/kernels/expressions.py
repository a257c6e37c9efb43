"""Element-wise ATen calls, and sums over axes, as expressions in C."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from numbers import Real
from string import Formatter
from typing import Any, NamedTuple

import torch

from ..graph import OpCall, View
from .layout import is_supported_type


@dataclass(frozen=True, eq=False)
class Expression:
    """`code` has the names of its `operands` in braces."""

    code: str
    operands: dict[str, Term]


Term = Expression | View | float


class Assignment(NamedTuple):
    """A `result` that is broadcast over some axes gets the sum of `value` over those."""

    result: View
    value: Term


def expression(code: str, **operands: Term) -> Expression:
    return Expression(code, operands)


# By the name of the operator, in place or not. The functions are in csrc/functions.h.
_CODE = {
    "clone": "{self}",
    "copy": "{src}",
    "_to_copy": "{self}",
    "neg": "-{self}",
    "add": "{self} + {alpha} * {other}",
    "sub": "{self} - {alpha} * {other}",
    "rsub": "{other} - {alpha} * {self}",
    "mul": "rounded({self} * {other})",
    "addcmul": "{self} + {value} * {tensor1} * {tensor2}",
    "div": "{self} / {other}",
    "pow 1": "{self}",
    "pow 2": "rounded({self} * {self})",
    "pow 3": "rounded({self} * {self} * {self})",
    "sqrt": "square_root({self})",
    "rsqrt": "1 / square_root({self})",
    "exp": "exponential({self})",
    "relu": "at_least({self}, all(0))",
    "threshold_backward": "{self} <= {threshold} ? 0 : {grad_output}",
    "leaky_relu": "{self} > 0 ? {self} : {self} * {negative_slope}",
    "leaky_relu_backward": "{self} > 0 ? {grad_output} : {grad_output} * {negative_slope}",
    "hardtanh": "within({self}, {min_val}, {max_val})",
    "hardtanh_backward": "({self} > {min_val}) & ({self} < {max_val}) ? {grad_output} : 0",
    "hardsigmoid": "within({self} + 3, 0, 6) * (1.f / 6)",
    "hardsigmoid_backward": "({self} > -3) & ({self} < 3) ? {grad_output} * (1.f / 6) : 0",
    "hardswish": "{self} * within({self} + 3, 0, 6) * (1.f / 6)",
    "sigmoid": "sigmoid({self})",
    "sigmoid_backward": "{grad_output} * (1 - {output}) * {output}",
    "tanh": "hyperbolic_tangent({self})",
    "tanh_backward": "{grad_output} * (1 - {output} * {output})",
    "silu": "{self} * sigmoid({self})",
    "silu_backward": "{grad_output} * silu_slope({self})",
    "gelu none": "{self} * normal_below({self})",
    "gelu_backward none": "{grad_output} * gelu_slope({self})",
    "gelu tanh": "{self} * tanh_gate({self})",
    "gelu_backward tanh": "{grad_output} * tanh_gelu_slope({self})",
}
_SUMS = (torch.ops.aten.sum.dim_IntList, torch.ops.aten.mean.dim)


def as_assignment(call: OpCall) -> Assignment | None:
    """What `call` computes, if a loop can. All its arrays are broadcast to one shape."""
    if len(call.results) != 1 or (result := call.results[0]) is None:
        return None
    if getattr(call.op, "namespace", None) != "aten" or not is_supported_type(call):
        return None
    name, given = call.op.overloadpacket.__name__.removesuffix("_"), call.arguments()
    if call.op in _SUMS:
        return _total(given["self"], given["dim"], result, is_mean=name == "mean")
    if isinstance(variant := given.get("approximate", given.get("exponent")), Real):
        variant = f"{variant:.17g}"
    code = _CODE.get(name if variant is None else f"{name} {variant}")
    if code is None or given.get("rounding_mode") or "out" in given:
        return None
    operands = {key: given[key] for _, key, _, _ in Formatter().parse(code) if key}
    if not all(isinstance(each, (View, Real)) for each in operands.values()):
        return None
    if name in ("copy", "_to_copy") and result.dtype is torch.bfloat16:
        code = f"as_bfloat16({code})"  # A model may cast there and back, for the rounding.
    terms = {key: _term(each, result) for key, each in operands.items()}
    return Assignment(result, Expression(code, terms))


def views_in(terms: Iterable[Term]) -> list[View]:
    """Each once, in the order in which they are met."""
    found: dict[View, None] = {}
    replaced(terms, lambda view: found.setdefault(view) or view)
    return list(found)


def replaced(terms: Iterable[Term], function: Callable[[View], Term]) -> list[Term]:
    """`terms`, with `function` of each view. What they share, they go on sharing."""
    done: dict[Expression, Expression] = {}

    def new(term: Term) -> Term:
        if not isinstance(term, Expression):
            return function(term) if isinstance(term, View) else term
        if term not in done:
            done[term] = Expression(term.code, {k: new(v) for k, v in term.operands.items()})
        return done[term]

    return list(map(new, terms))


def _term(operand: Any, result: View) -> Term:
    if not isinstance(operand, View):
        return float(operand)
    strides = [
        0 if size == 1 else step for size, step in zip(operand.shape, operand.strides, strict=True)
    ]
    missing = len(result.shape) - len(strides)
    return replace(operand, shape=result.shape, strides=(*[0] * missing, *strides))


def _total(data: View, axes: Any, result: View, *, is_mean: bool) -> Assignment | None:
    if not axes or not data.shape:
        return None
    summed = {axis % len(data.shape) for axis in axes}
    own = iter(result.strides)
    has_all_axes = len(result.shape) == len(data.shape)
    strides = [
        (next(own) if has_all_axes or axis not in summed else 0) * (axis not in summed)
        for axis in range(len(data.shape))
    ]
    value = expression("{x} * {share}", x=data, share=result.size / data.size) if is_mean else data
    return Assignment(replace(result, shape=data.shape, strides=tuple(strides)), value)
