"""What the kernels ask of the calls that they replace: their types, with the channels last."""

import torch

from ..graph import OpCall, View, views

aten = torch.ops.aten


def is_supported_type(call: OpCall) -> bool:
    """Whether all of its arrays are float32 or bfloat16, and no operand is empty."""
    operands = list(views((call.args, call.kwargs)))
    types = {view.dtype for view in (*operands, *views(call.results))}
    return types <= {torch.float32, torch.bfloat16} and all(view.size for view in operands)


def channel_strides(data: View) -> tuple[int, ...]:
    """Those with which one value for each channel is broadcast over `data`."""
    return tuple(int(axis == 1) for axis in range(len(data.shape)))


def as_channels_last(view: View) -> tuple[list[OpCall], View]:
    """`view` or a copy of it, and the call that makes the copy."""
    if view.is_channels_last:
        return [], view
    return [copying(copy := View.fresh(view.shape, view.dtype), view)], copy


def filling_channels_last(result: View) -> tuple[list[OpCall], View]:
    """`result` or an array to stand in for it, and the call that then fills `result`."""
    if result.is_channels_last:
        return [], result
    return [copying(result, stand_in := View.fresh(result.shape, result.dtype))], stand_in


def with_channels_last(call: OpCall) -> list[OpCall]:
    """A kernel's `call`, between the copies that any array in another layout needs."""
    before, after, operands, results = [], [], dict(call.kwargs), list(call.results)
    for name, value in call.kwargs.items():
        if isinstance(value, View):
            copies, operands[name] = as_channels_last(value)
            before += copies
    for number, result in enumerate(call.results):
        if result:
            copies, results[number] = filling_channels_last(result)
            after += copies
    return [*before, OpCall(call.op, (), operands, tuple(results)), *after]


def copying(target: View, source: View) -> OpCall:
    return OpCall(aten.copy_.default, (target, source), results=(target,))
