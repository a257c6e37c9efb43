"""Running one operator on tensors at once, in the modes that autograd has set."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from .. import _mixed_precision
from ..errors import ModtrainWarning, ShapeError
from ..ops import OPERATORS, LossHead, Operator, Source
from ..ops.base import predicting
from ..ops.batch_norm import BatchNorm
from ..ops.casts import Cast
from ..ops.custom import Custom
from .tape import Scope, modes


def parsed(operator: str, attrs: Mapping[str, str]) -> Operator:
    # A user may register a name again, and expects a fresh instance for each call.
    return Custom.parse(attrs) if operator == "Custom" else _parsed(operator, tuple(attrs.items()))


@lru_cache(maxsize=1024)
def _parsed(operator: str, attrs: tuple[tuple[str, str], ...]) -> Operator:
    return OPERATORS[operator].parse(dict(attrs))


def run(
    op: Operator, tensors: Sequence[Tensor], device: torch.device
) -> tuple[list[Tensor], Callable[[], None] | None]:
    """The outputs, contiguous and on memory of their own; and what moves its running statistics."""
    tensors = [tensor if tensor.ndim else tensor.unsqueeze(0) for tensor in tensors]
    try:
        _, shapes = op.infer([tuple(tensor.shape) for tensor in tensors])
    except ShapeError as error:
        raise ShapeError(f"in {op.name}: {error}") from error.__cause__

    if isinstance(op, BatchNorm) and op.is_synchronised and op.running and modes.is_training:
        warn_of_own_statistics()

    if isinstance(op, Source):
        results = op.forward(shapes[0] or (1,), device)
    elif isinstance(op, Custom):
        with Scope(False):
            results = _method(op)(torch.empty(1, device=device), *tensors)
    elif isinstance(op, LossHead):
        results = _StartOfBackward.apply(op, *tensors)
    elif not op.differentiable:
        results = _method(op)(*map(Tensor.detach, tensors))
    elif op.running and not tensors[0].numel():
        # A shard without rows has no statistics, and PyTorch's backward pass would divide by 0.
        results = op.forward(*map(Tensor.detach, tensors))
    elif isinstance(op, Cast):
        results = op.forward(*tensors)
    else:
        results = _mixed_precision.call(_method(op), tensors)

    results = results if isinstance(results, tuple) else (results,)
    outputs = [unshared(each, *tensors).contiguous() for each in results[: len(op.outputs)]]
    if not ((statistics := results[len(outputs) :]) and outputs[0].requires_grad):
        return outputs, None
    states = [tensors[op.inputs.index(name)] for name in op.running]
    return outputs, partial(_move_statistics, states, statistics, list(op.running.values()))


def warn_of_own_statistics() -> None:
    """MXNet's call would return at once, and its result wait for the other devices' calls."""
    warnings.warn(
        "a SyncBatchNorm that is called on arrays normalises by their rows alone, and not by those "
        "of the other devices. To pool them, train with Module(block, loss=..., context=[...]).",
        ModtrainWarning,
        stacklevel=1,  # One place, so that Python shows it once.
    )


def _move_statistics(
    states: Sequence[Tensor], statistics: Sequence[Tensor], momenta: Sequence[float]
) -> None:
    for state, statistic, momentum in zip(states, statistics, momenta, strict=True):
        state.data.lerp_(statistic.detach().to(state), 1 - momentum)


def _method(op: Operator) -> Callable[..., Any]:
    if modes.is_training:
        return op.forward_training or op.forward
    if modes.is_recording and op.forward_training and not isinstance(op, Custom):
        # Some operators have MXNet's gradient only in their training pass.
        op = predicting(op)
        return op.forward if op.is_random(True) else op.forward_training or op.forward
    return op.forward


class _StartOfBackward(torch.autograd.Function):
    """A loss head, which gives its own gradient whatever one reaches it."""

    @staticmethod
    def forward(ctx: Any, head: LossHead, data: Tensor, *others: Tensor) -> Tensor:
        output = _method(head)(data)
        ctx.kept = head, output.detach(), others
        return output.to(data.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        head, output, others = ctx.kept
        return None, head.gradient(output, *others).to(grad.dtype), *[None] * len(others)


def copied(tensor: Tensor, device: Any = None, dtype: torch.dtype | None = None) -> Tensor:
    return tensor.to(device=device, dtype=dtype, copy=True, memory_format=torch.contiguous_format)


def unshared(tensor: Tensor, *others: Tensor) -> Tensor:
    """`tensor`, or a copy if it may share memory with any of `others`."""
    storage = tensor.untyped_storage()
    start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    for other in (other.untyped_storage() for other in others):
        if start < other.data_ptr() + other.nbytes() and other.data_ptr() < end:
            return copied(tensor)
    return tensor
