"""Layer normalisation through layer_norm.cpp."""

from typing import Any

import torch

from ..graph import OpCall, View
from .build import CppKernel, Source


def forward(call: OpCall) -> list[OpCall] | None:
    given, (output, *statistics) = call.arguments(), call.results
    data, gamma, beta = given["input"], given["weight"], given["bias"]
    if not _suit([data, output], [gamma, beta, *statistics]):
        return None
    operands = _extent(data, gamma) | {"data": data, "gamma": gamma, "beta": beta}
    kernel = CppKernel(Source.of("layer_norm", data.dtype), "forward", {0: "data"})
    return [OpCall(kernel, (), operands | {"eps": float(given["eps"])}, call.results)]


def backward(call: OpCall) -> list[OpCall] | None:
    given, (data_grad, *weight_grads) = call.arguments(), call.results
    grad, data, gamma = given["grad_out"], given["input"], given["weight"]
    others = {"mean": given["mean"], "inverse_std": given["rstd"], "gamma": gamma}
    if not _suit([data, grad, data_grad or data], [*others.values(), *filter(None, weight_grads)]):
        return None
    operands = _extent(data, gamma) | {"grad": grad, "data": data, **others}
    kernel = CppKernel(Source.of("layer_norm", data.dtype), "backward", {0: "grad"})
    return [OpCall(kernel, (), operands, call.results)]


def _suit(rows: list[Any], others: list[Any]) -> bool:
    """Whether all are there and contiguous, the `rows` of one type, and the others float32."""
    return (
        all(view and view.is_contiguous for view in (*rows, *others))
        and all(view.dtype is rows[0].dtype for view in rows)
        and all(view.dtype is torch.float32 for view in others)
    )


def _extent(data: View, gamma: View) -> dict[str, Any]:
    return {"rows": data.size // gamma.size, "columns": gamma.size}
