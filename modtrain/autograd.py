"""Gradients of imperative code: `mx.autograd`. PyTorch's autograd computes them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ._validation import as_list
from .errors import CallOrderError, ShapeError, UnsupportedError
from .ndarray import NDArray, tape
from .ndarray.array import operand, operand_or_none, recorded
from .ndarray.running import copied
from .ndarray.tape import Scope, modes

__all__ = [
    "Function",
    "backward",
    "grad",
    "is_recording",
    "is_training",
    "mark_variables",
    "pause",
    "predict_mode",
    "record",
    "set_recording",
    "set_training",
    "train_mode",
]

Arrays = NDArray | Sequence[NDArray]


def record(train_mode: bool = True) -> AbstractContextManager[None]:
    """Within `with`, operators are recorded for `backward`, and by default run as in training.

    Example:
        >>> x = mx.nd.array([1, 2])
        >>> x.attach_grad()
        >>> with mx.autograd.record():
        ...     y = x * x
        >>> y.backward()
        >>> x.grad.asnumpy().tolist()
        [2.0, 4.0]
    """
    return Scope(True, train_mode)


def pause(train_mode: bool = False) -> AbstractContextManager[None]:
    """Within `with`, nothing is recorded, and by default operators run as in inference."""
    return Scope(False, train_mode)


def train_mode() -> AbstractContextManager[None]:
    """Within `with`, dropout drops and BatchNorm takes the batch's statistics."""
    return Scope(None, True)


def predict_mode() -> AbstractContextManager[None]:
    """Within `with`, operators run as in inference."""
    return Scope(None, False)


def is_recording() -> bool:
    """Whether this thread's operators are being recorded."""
    return modes.is_recording


def is_training() -> bool:
    """Whether this thread's operators run as in training."""
    return modes.is_training


def set_recording(is_recording: bool) -> bool:
    """Start or stop recording, and return whether it was on."""
    before, modes.is_recording = modes.is_recording, bool(is_recording)
    return before


def set_training(train_mode: bool) -> bool:
    """Choose between training and inference, and return whether it was training."""
    before, modes.is_training = modes.is_training, bool(train_mode)
    return before


def mark_variables(variables: Arrays, gradients: Arrays, grad_reqs: Any = "write") -> None:
    """`attach_grad`, with arrays of your own for the gradients."""
    variables, gradients = as_list(variables), as_list(gradients)
    reqs = [grad_reqs] * len(variables) if isinstance(grad_reqs, str) else list(grad_reqs)
    if not len(variables) == len(gradients) == len(reqs):
        raise ValueError(
            f"got {len(variables)} variable(s), {len(gradients)} gradient(s) and "
            f"{len(reqs)} grad_reqs"
        )
    for variable, gradient, req in zip(variables, gradients, reqs, strict=True):
        variable._mark_variable(gradient, req)


def backward(
    heads: Arrays, head_grads: Any = None, retain_graph: bool = False, train_mode: bool = True
) -> None:
    """Put the gradient of the sum of `heads` into the `grad` of each variable under them.

    Args:
        heads: results that were recorded.
        head_grads: what to weigh each head's values by. None stands for ones.
        retain_graph: whether another backward pass may go through the same graph.
        train_mode: whether BatchNorm's running statistics move.
    """
    arrays, seeds = _paired(heads, head_grads)
    entries = [head._live_entry for head in arrays]
    tape.backward(entries, list(map(operand_or_none, seeds)), retain_graph, train_mode)


def grad(
    heads: Arrays,
    variables: Arrays,
    head_grads: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    train_mode: bool = True,
) -> list[NDArray]:
    """A list with the gradient of `heads` by each of `variables`, whose `grad` stays as it is.

    With `create_graph`, the gradients are recorded results themselves, for a higher order. The
    graph is then retained by default. Other arguments are as in `backward`.
    """
    (arrays, seeds), variables = _paired(heads, head_grads), as_list(variables)
    marked = [each._variable for each in variables]
    if unmarked := [n for n, each in enumerate(marked) if each is None or each.req == "null"]:
        raise CallOrderError(f"call attach_grad() on variable {unmarked[0]} before recording")
    with torch.enable_grad():
        tensors = tape.gradients(
            [head._live_entry for head in arrays],
            list(map(operand_or_none, seeds)),
            marked,
            create_graph if retain_graph is None else retain_graph,
            create_graph,
            train_mode,
        )
    pairs = list(zip(tensors, variables, strict=True))
    if not create_graph:
        return [NDArray(tensor, variable._context) for tensor, variable in pairs]
    sources = [*arrays, *(seed for seed in seeds if isinstance(seed, NDArray))]
    return [recorded([tensor], sources, variable._context)[0] for tensor, variable in pairs]


class Function:
    """A function with a gradient of your own. A subclass defines `forward` and `backward`.

    Neither is recorded. An instance serves one recorded call.
    """

    saved_tensors: tuple[Any, ...] = ()
    _is_recorded = False

    def forward(self, *inputs: NDArray) -> Any:
        """An array, or a tuple of them."""
        raise NotImplementedError(f"{type(self).__name__} must define forward()")

    def backward(self, *output_grads: NDArray) -> Any:
        """From a gradient for each output, one for each input."""
        raise NotImplementedError(f"{type(self).__name__} must define backward()")

    def save_for_backward(self, *args: Any) -> None:
        """Keep these as `saved_tensors`."""
        self.saved_tensors = args

    def __call__(self, *inputs: NDArray) -> Any:
        if modes.is_recording and self._is_recorded:
            raise CallOrderError(
                f"this {type(self).__name__} holds what its last call saved: make one for each call"
            )
        with Scope(False):
            returned = self.forward(*inputs)
        if not modes.is_recording:
            return returned
        self._is_recorded, outputs = True, as_list(returned)
        with torch.enable_grad():
            tensors = _UsersGradient.apply(self, inputs, outputs, *map(operand, inputs))
        arrays = recorded(tensors, inputs, outputs[0]._context)
        return arrays[0] if isinstance(returned, NDArray) else type(returned)(arrays)


class _UsersGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, function: Function, inputs: Sequence[NDArray], outputs: list[NDArray], *_: Tensor
    ) -> Any:
        ctx.kept = function, [each.shape for each in inputs], outputs[0]._context
        return tuple(copied(output._tensor) for output in outputs)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> Any:
        function, shapes, context = ctx.kept
        name = type(function).__name__
        if torch.is_grad_enabled():
            raise UnsupportedError(f"{name}.backward is not recorded, so create_graph cannot be")
        grads = as_list(function.backward(*(NDArray(copied(g), context) for g in output_grads)))
        if (found := [getattr(each, "shape", None) for each in grads]) != shapes:
            raise ShapeError(f"{name}'s inputs have the shapes {shapes}, but its gradients {found}")
        return None, None, None, *(each._tensor for each in grads)


def _paired(heads: Arrays, head_grads: Any) -> tuple[list[NDArray], list[Any]]:
    arrays = as_list(heads)
    seeds = [None] * len(arrays) if head_grads is None else as_list(head_grads)
    if len(seeds) != len(arrays):
        raise ValueError(f"got {len(seeds)} head_grads for {len(arrays)} head(s)")
    return arrays, seeds
