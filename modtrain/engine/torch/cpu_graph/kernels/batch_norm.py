"""Batch normalisation as loops, which take in the sums and the activations around them."""

from dataclasses import replace
from typing import Any

import torch

from ..graph import OpCall, View
from .build import CppKernel, Source
from .expressions import Assignment, Term, expression
from .layout import as_channels_last, channel_strides, filling_channels_last
from .loops import Loop

aten = torch.ops.aten


def forward(call: OpCall) -> list[OpCall | Loop] | None:
    given = call.arguments()
    data, running = given["input"], (given["running_mean"], given["running_var"])
    output, mean, inverse_std = call.results
    if not _suits(data, *running, given["weight"], given["bias"]) or output is None:
        return None
    scale, shift = (View.fresh(data.shape[1:2]) for _ in range(2))
    gamma, beta, eps = given["weight"] or 1.0, given["bias"] or 0.0, float(given["eps"])
    after, output = filling_channels_last(output)
    if not given["training"]:
        # In the form that a convolution can take in.
        factor = expression(
            "{gamma} / square_root({var} + {eps})", gamma=gamma, var=running[1], eps=eps
        )
        rest = expression("{beta} - {mean} * {factor}", beta=beta, mean=running[0], factor=factor)
        own = _by_channel(data, shift=shift, scale=scale)
        scaling = OpCall(
            aten.addcmul.default, (own["shift"], data, own["scale"]), results=(output,)
        )
        return [Loop(scale.size, {scale: factor, shift: rest}), scaling, *after]

    if not (mean and inverse_std) or any(
        v and v.dtype is not scale.dtype for v in (mean, *running)
    ):
        return None
    operands = {"extent": (data.size // scale.size, scale.size), "data": data}
    operands |= {"eps": eps, "momentum": float(given["momentum"])}
    kernel = CppKernel(Source.of("batch_norm", data.dtype), "statistics")
    statistics = OpCall(kernel, (), operands, (mean, inverse_std, *running))
    factor = expression("{inverse_std} * {gamma}", inverse_std=inverse_std, gamma=gamma)
    # Beta is copied, as the backward pass may compute the output again, whatever has become of it.
    for_channels = Loop(scale.size, {scale: factor, shift: beta})
    own = _by_channel(data, mean=mean, scale=scale, shift=shift)
    value = expression("({x} - {mean}) * {scale} + {shift}", x=data, **own)
    return [statistics, for_channels, _loop(output, value), *after]


def backward(call: OpCall) -> list[OpCall | Loop] | None:
    given = call.arguments()
    data, inverse_std = given["input"], given["save_invstd"]
    if not (given["train"] and _suits(data, given["weight"])):
        return None
    data_grad, gamma_grad, beta_grad = call.results
    before, grad = as_channels_last(given["grad_out"])
    total, product, scale, offset, slope = (View.fresh(data.shape[1:2]) for _ in range(5))
    own = _by_channel(data, mean=given["save_mean"], total=total, product=product)
    own |= _by_channel(data, scale=scale, offset=offset, slope=slope)
    centred = expression("{x} - {mean}", x=data, mean=own["mean"])
    sums = (
        _loop(own["total"], grad),
        _loop(own["product"], expression("{g} * {x}", g=grad, x=centred)),
    )

    terms: dict[str, Any] = {"inverse_std": inverse_std, "share": total.size / data.size}
    of_gamma = expression("{product} * {inverse_std}", product=product, inverse_std=inverse_std)
    for_channels: dict[View | None, Any] = {
        gamma_grad: of_gamma,
        beta_grad: total,
        scale: expression(
            "{inverse_std} * {gamma}", inverse_std=inverse_std, gamma=given["weight"] or 1.0
        ),
        offset: expression("{total} * {share}", total=total, share=terms["share"]),
        slope: expression("{of_gamma} * {inverse_std} * {share}", of_gamma=of_gamma, **terms),
    }
    calls: list[OpCall | Loop] = [
        *before,
        *sums,
        Loop(total.size, {v: t for v, t in for_channels.items() if v}),
    ]
    if data_grad is None:
        return calls
    after, data_grad = filling_channels_last(data_grad)
    factors = {name: own[name] for name in ("scale", "offset", "slope")}
    value = expression("({g} - {offset} - {x} * {slope}) * {scale}", g=grad, x=centred, **factors)
    return [*calls, _loop(data_grad, value), *after]


def _suits(data: View, *for_channels: View | None) -> bool:
    has_rows = 1 < data.shape[1] < data.size and data.is_channels_last
    return has_rows and all(
        view.shape == data.shape[1:2] and view.is_contiguous for view in for_channels if view
    )


def _by_channel(data: View, **arrays: View) -> dict[str, View]:
    strides = channel_strides(data)
    return {name: replace(view, shape=data.shape, strides=strides) for name, view in arrays.items()}


def _loop(result: View, value: Term) -> Loop:
    loop = Loop.of(Assignment(result, value))
    assert loop is not None
    return loop
