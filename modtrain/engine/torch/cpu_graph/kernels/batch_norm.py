"""Batch normalisation through batch_norm.cpp, with the sums and ReLUs that it can take in."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ..graph import OpCall, View
from .build import CppKernel
from .layout import is_plain, is_relu, relu_gradient, with_channels_last

aten = torch.ops.aten

_STATISTICS = CppKernel("batch_norm", "statistics")
_NORMALISE = CppKernel("batch_norm", "normalise", overwrites={0: "data"})
_GRADIENTS = CppKernel("batch_norm", "gradients", overwrites={0: "data", 3: "grad"})


def forward(call: OpCall) -> list[OpCall] | None:
    given = call.arguments()
    data, running = given["input"], (given["running_mean"], given["running_var"])
    if not all(view.is_channels_last for view in (data, *running) if view):
        return None
    extent = _extent(data)
    output, mean, inverse_std = call.results
    if given["training"]:
        rates = {"eps": float(given["eps"]), "momentum": float(given["momentum"])}
        operands = {"extent": extent, "data": data, **rates}
        calls = [OpCall(_STATISTICS, (), operands, (mean, inverse_std, *running))]
    else:
        mean, inverse_std = running[0], View.fresh(running[1].shape)
        calls = [
            OpCall(aten.add.Tensor, (running[1], given["eps"]), results=(inverse_std,)),
            OpCall(aten.rsqrt_.default, (inverse_std,), results=(inverse_std,)),
        ]
    operands = {"extent": extent, "data": data, "mean": mean, "inverse_std": inverse_std}
    operands |= {"gamma": given["weight"], "beta": given["bias"], "addend": None, "rectify": False}
    return [*calls, *with_channels_last(OpCall(_NORMALISE, (), operands, (output,)))]


def backward(call: OpCall) -> list[OpCall] | None:
    given = call.arguments()
    if not (given["train"] and (data := given["input"]).is_channels_last):
        return None
    operands = {"extent": _extent(data), "grad": given["grad_out"]}
    operands |= {"addend": None, "rectified": None, "data": data}
    operands |= {"mean": given["save_mean"], "inverse_std": given["save_invstd"]}
    operands |= {"gamma": given["weight"]}
    return with_channels_last(OpCall(_GRADIENTS, (), operands, (*call.results, None)))


def fused(first: OpCall, second: OpCall, is_needed: Callable[[], bool]) -> OpCall | None:
    """One call for both, if there is one. `second` is the next to touch the result of `first`.

    `is_needed` says whether anything after `second` reads that result.
    """
    link = first.results[0]
    if first.op is _NORMALISE and not first.kwargs["rectify"]:
        if is_relu(second) and second.args[0] == link:
            return None if is_needed() else _also(first, second, rectify=True)
        if first.kwargs["addend"] is None and (addend := _added_to(link, second)):
            return None if is_needed() else _also(first, second, addend=addend)
    if second.op is not _GRADIENTS or second.kwargs["grad"] != link:
        return None
    if second.kwargs["rectified"] is None:
        if (rectified := relu_gradient(first)) and is_plain(first):
            operands = second.kwargs | {"grad": first.args[0], "rectified": rectified}
            return OpCall(_GRADIENTS, (), operands, (*second.results[:3], link))
    elif second.kwargs["addend"] is None and _is_sum(first) and not is_needed():
        grad, addend = first.args
        return replace(second, kwargs=second.kwargs | {"grad": grad, "addend": addend})
    return None


def _also(normalise: OpCall, then: OpCall, **more: Any) -> OpCall | None:
    if not is_plain(then) or normalise.kwargs["data"].block in then.written:
        return None
    return OpCall(_NORMALISE, (), normalise.kwargs | more, then.results)


def _added_to(term: View | None, call: OpCall) -> View | None:
    """The other term, if `call` adds a separate array to `term`."""
    if term is None or not _is_sum(call) or term not in call.args:
        return None
    other = call.args[call.args[0] == term]
    return None if other.block is term.block else other


def _is_sum(call: OpCall) -> bool:
    return (
        call.op in (aten.add.Tensor, aten.add_.Tensor)
        and all(isinstance(term, View) for term in call.args)
        and call.arguments()["alpha"] == 1
        and is_plain(call)
    )


def _extent(data: View) -> tuple[int, int]:
    return data.size // data.shape[1], data.shape[1]
