"""Giving a kernel its arrays as it wants them: float32, with the channels last."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ..tape.calls import Call, View, views

_COPY = torch.ops.aten.copy_.default


def is_float32(call: Call) -> bool:
    """Whether all of its operands are, and none is empty."""
    return all(view.dtype is torch.float32 and view.size for view in views(call.args))


def with_channels_last(call: Call) -> Iterator[Call]:
    """A kernel's `call`, between the copies that any array in another layout needs."""
    arrays = dict.fromkeys(views((call.kwargs, call.results)))
    stand_ins = {view: View.fresh(view.shape) for view in arrays if not view.is_channels_last}
    for view in views(call.kwargs):
        if view in stand_ins:
            yield _copy(stand_ins[view], view)
    yield replace(
        call,
        kwargs={name: stand_ins.get(value, value) for name, value in call.kwargs.items()},
        results=tuple(result and stand_ins.get(result, result) for result in call.results),
    )
    for view in views(call.results):
        if view in stand_ins:
            yield _copy(view, stand_ins[view])


def _copy(target: View, source: View) -> Call:
    return Call(_COPY, (target, source), results=(target,))
