"""What the kernels ask of the calls that they replace: float32, with the channels last."""

import torch

from ..graph import OpCall, View, views

aten = torch.ops.aten


def is_float32(call: OpCall) -> bool:
    """Whether all of its operands are, and none is empty."""
    return all(view.dtype is torch.float32 and view.size for view in views(call.args))


def is_plain(call: OpCall) -> bool:
    """Whether an element-wise call's arrays all have one shape, and the kernels' layout."""
    arrays = list(views((call.args, call.results)))
    alike = all(each.is_channels_last and each.shape == arrays[0].shape for each in arrays)
    return alike and is_float32(call)


def is_relu(call: OpCall) -> bool:
    return call.op in (aten.relu.default, aten.relu_.default)


def relu_gradient(call: OpCall) -> View | None:
    """The ReLU's output, if `call` takes a gradient back through one."""
    is_one = call.op is aten.threshold_backward.default and call.args[2] == 0
    return call.args[1] if is_one else None


def as_channels_last(view: View) -> tuple[list[OpCall], View]:
    """`view` or a copy of it, and the call that makes the copy."""
    if view.is_channels_last:
        return [], view
    return [_copy(copy := View.fresh(view.shape), view)], copy


def with_channels_last(call: OpCall) -> list[OpCall]:
    """A kernel's `call`, between the copies that any array in another layout needs."""
    before, after, operands, results = [], [], dict(call.kwargs), list(call.results)
    for name, value in call.kwargs.items():
        if isinstance(value, View):
            copies, operands[name] = as_channels_last(value)
            before += copies
    for number, result in enumerate(call.results):
        if result and not result.is_channels_last:
            results[number] = stand_in = View.fresh(result.shape)
            after.append(_copy(result, stand_in))
    return [*before, OpCall(call.op, (), operands, tuple(results)), *after]


def _copy(target: View, source: View) -> OpCall:
    return OpCall(aten.copy_.default, (target, source), results=(target,))
