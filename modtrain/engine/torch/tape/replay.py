"""Running a tape.

Autograd, views and allocation cost a small model as much as its arithmetic does. A replay calls
kernels on fixed buffers and nothing else, with gradients written where they belong.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

from ..step import Step, Tensors
from .calls import Call, Kernel, Tape, View, blocks, mapped
from .memory import Arena

Named = tuple[str, Callable[[], Any]]

# What a function that is given its result's tensor need not be told.
_TAKEN_FROM_OUT = ("dtype", "layout", "device", "pin_memory")

# Beside the element-wise ones, these are known to write only their result into a given tensor.
# Others, such as the losses, first resize it to use as scratch space.
_WITH_GRADIENTS = (
    *("max_pool2d_with_indices", "avg_pool2d", "upsample_nearest2d"),
    *("hardtanh", "leaky_relu", "elu", "gelu", "silu", "hardswish", "threshold"),
)
_WRITE_IN_PLACE = frozenset(
    {"mm", "addmm", "bmm", "baddbmm", "cat", "sum", "mean", "arange", "index_select", "gather"}
    | {"_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"}
    | {name + part for name in _WITH_GRADIENTS for part in ("", "_backward")}
)


class ReplayedStep:
    """Does what `step` did for `tape`. Its variables and gradients never move."""

    def __init__(self, step: Step, tape: Tape) -> None:
        self._arena = Arena(tape, step.written)
        self._is_resident = False
        self._outputs, self._out_grads = _tensors((tape.outputs, tape.out_grads))
        commits = step.commits(*_tensors((tape.grads, tape.statistics)))
        self.forward_calls = [_named(call) for call in tape.forward]
        self.backward_calls = [_named(call) for call in tape.backward]
        self.backward_calls += [("commit", commit) for commit in commits]

    def forward(self) -> list[torch.Tensor]:
        self._is_resident = True
        for _, call in self.forward_calls:
            call()
        return self._outputs

    def backward(self, out_grads: Tensors) -> None:
        for buffer, grad in zip(self._out_grads, out_grads, strict=False):
            buffer.copy_(grad)
        for _, call in self.backward_calls:
            call()

    def release(self) -> None:
        if self._is_resident:
            self._is_resident = False
            self._arena.release()


def _tensors(tree: Any) -> Any:
    return mapped(View, View.tensor, tree)


def _named(call: Call) -> Named:
    op = call.op
    args, kwargs, results = _tensors((call.args, call.kwargs, call.results))
    if isinstance(op, Kernel):
        return op.name, op.bind([*kwargs.values(), *results])
    if call.operands >= blocks(call.results):
        return str(op), partial(op._op, *args, **kwargs)
    if op in (torch.ops.aten.clone.default, torch.ops.aten._to_copy.default):
        return str(op), partial(results[0].copy_, args[0])
    if variant := _out_variant(op):
        formals = variant._schema.arguments
        outs = dict(zip((each.name for each in formals if each.is_out), results, strict=True))
        kept = {each.name: kwargs[each.name] for each in formals if each.name in kwargs}
        return str(op), partial(variant._op, *args, **kept, **outs)
    return str(op), partial(_call_and_copy, partial(op._op, *args, **kwargs), results)


def _call_and_copy(function: Callable[[], Any], results: Sequence[torch.Tensor | None]) -> None:
    fresh = function()
    fresh = fresh if isinstance(fresh, (list, tuple)) else [fresh]
    for result, values in zip(results, fresh, strict=True):
        if result is not None:
            result.copy_(values)


@cache
def _out_variant(op: Any) -> Any:
    """The overload of `op` that writes its results into given tensors, if that is safe to use."""

    def operands(overload: Any) -> list[str]:
        arguments = (each for each in overload._schema.arguments if not each.is_out)
        return [str(each.type) for each in arguments if each.name not in _TAKEN_FROM_OUT]

    if torch.Tag.pointwise not in op.tags and op.overloadpacket.__name__ not in _WRITE_IN_PLACE:
        return None
    for name in op.overloadpacket.overloads():
        variant = getattr(op.overloadpacket, name)
        outs = [str(each.type) for each in variant._schema.arguments if each.is_out]
        if outs == ["Tensor"] * len(op._schema.returns) and operands(variant) == operands(op):
            return variant
    return None
