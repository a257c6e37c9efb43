"""Attention over short sequences, through attention.cpp. PyTorch's is made for long ones."""

from typing import Any

from ..graph import OpCall, View
from .build import CppKernel, Source

# With more, the scores of a head leave a core's cache.
_MOST_TOKENS = 256

# With fewer, laying out the keys takes longer than multiplying by them.
_FEWEST_QUERIES = 8


def forward(call: OpCall) -> list[OpCall] | None:
    if not (operands := _operands(call.arguments(), *call.results)):
        return None
    return [OpCall(_kernel(operands, "forward"), (), operands, call.results)]


def backward(call: OpCall) -> list[OpCall] | None:
    given = call.arguments()
    grads: tuple[Any, ...] = given["grad_out"], *call.results
    if not (operands := _operands(given, given["out"], given["logsumexp"])):
        return None
    if any(grad is None or grad.strides[3] != 1 for grad in grads):
        return None
    strides = tuple(step for grad in grads for step in grad.strides[:3])
    first = {"problem": operands["problem"], "strides": strides, "grad": grads[0]}
    operands = first | operands | {"log_sums": given["logsumexp"]}
    return [OpCall(_kernel(operands, "backward"), (), operands, call.results)]


def _operands(given: dict[str, Any], *results: Any) -> dict[str, Any] | None:
    """Those that both passes start with. The first is `Problem` in csrc/attention.cpp."""
    query, key, value, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
    (batch, heads, queries, features), keys = query.shape, key.shape[2]
    output, log_sums = results
    by_token = query, key, value, mask or query, output  # Without a mask, its strides are not read.
    if (
        given["dropout_p"]
        or queries < _FEWEST_QUERIES
        or max(queries, keys) > _MOST_TOKENS
        or not key.shape == value.shape == (batch, heads, keys, features)
        or any(array.strides[-1] != 1 or array.dtype is not query.dtype for array in by_token)
        or (mask and (len(mask.shape), mask.shape[-1]) != (4, keys))
    ):
        return None
    strides = (step for array in (*by_token, log_sums) for step in _broadcast_strides(array))
    problem = batch, heads, queries, keys, features, int(given["is_causal"]), *strides
    scale = features**-0.5 if given["scale"] is None else float(given["scale"])
    named = {"query": query, "key": key, "value": value, "mask": mask}
    return {"problem": problem, **named, "scale": scale}


def _broadcast_strides(array: View) -> list[int]:
    return [step * (size > 1) for size, step in zip(array.shape[:3], array.strides, strict=False)]


def _kernel(operands: dict[str, Any], function: str) -> CppKernel:
    return CppKernel(Source.of("attention", operands["query"].dtype), function)
