"""What autograd records beside PyTorch's own graph, and the backward pass over both.

An array's own tensor never requires a gradient. While recording, the array also has an `Entry`: a
tensor on the same memory that PyTorch differentiates, and a `Node`. The nodes tell what PyTorch's
graph cannot: which variables a result was made from, even where no gradient flows, and whether a
backward pass has turned it into a constant.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ContextDecorator
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import CallOrderError, ShapeError

GRAD_REQS = ("write", "add", "null")

_numbers = count()


class _Modes(threading.local):
    is_recording = False
    is_training = False


modes = _Modes()


class Scope(ContextDecorator):
    """Within `with`, this thread has these modes. None leaves one as it is."""

    def __init__(self, is_recording: bool | None, is_training: bool | None = None) -> None:
        self._wanted = is_recording, is_training
        self._before: list[tuple[bool, bool]] = []

    def __enter__(self) -> None:
        self._before.append(before := (modes.is_recording, modes.is_training))
        modes.is_recording, modes.is_training = (
            old if new is None else bool(new) for old, new in zip(before, self._wanted, strict=True)
        )

    def __exit__(self, *exception: object) -> None:
        modes.is_recording, modes.is_training = self._before.pop()


class Node:
    """One recorded call, with those of its inputs' nodes that lead to a variable."""

    __slots__ = ("after_backward", "inputs", "is_freed", "number")

    def __init__(
        self, inputs: Sequence[Node] = (), after_backward: Callable[[], None] | None = None
    ) -> None:
        self.inputs, self.after_backward = inputs, after_backward
        self.is_freed, self.number = False, next(_numbers)


class Variable(Node):
    """An array that has a gradient, which `grad` holds."""

    __slots__ = ("grad", "is_fresh", "leaf", "req")

    def __init__(self, tensor: Tensor, grad: Any, req: str) -> None:
        if req not in GRAD_REQS:
            raise ValueError(f"grad_req must be one of {GRAD_REQS}, but is {req!r}")
        super().__init__()
        # `.data` has a version counter of its own: as in MXNet, an update may precede a backward.
        self.leaf = tensor.data.requires_grad_(req != "null" and tensor.is_floating_point())
        self.grad, self.req = grad, req
        self.is_fresh = False
        """Whether a backward pass has reached it since the last update."""


# That of every result which no variable went into.
_CONSTANT = Node()


class Entry(NamedTuple):
    tensor: Tensor
    node: Node


def node_over(
    entries: Iterable[Entry | None], after_backward: Callable[[], None] | None = None
) -> Node:
    """The node of a call on arrays with these entries."""
    inputs = [entry.node for entry in entries if entry and entry.node is not _CONSTANT]
    return Node(inputs, after_backward) if inputs else _CONSTANT


def backward(
    heads: Sequence[Entry | None],
    head_grads: Sequence[Tensor | None],
    retain_graph: bool,
    train_mode: bool,
) -> None:
    """Write or add the gradient of `heads` to each variable that they were made from."""
    nodes = _reachable(heads)
    variables = [node for node in nodes if isinstance(node, Variable) and node.req != "null"]
    if not variables:
        raise CallOrderError(
            "nothing that this result was made from has a gradient: call attach_grad() on an "
            "array, or initialize a block, before autograd.record()"
        )
    grads = _differentiate(heads, head_grads, nodes, variables, retain_graph, False, train_mode)
    for variable, grad in zip(variables, grads, strict=True):
        target, variable.is_fresh = variable.grad._tensor, True
        if variable.req == "write":
            target.zero_() if grad is None else target.copy_(grad)
        elif grad is not None:
            target.add_(grad.to(target))


def gradients(
    heads: Sequence[Entry | None],
    head_grads: Sequence[Tensor | None],
    variables: Sequence[Variable],
    retain_graph: bool,
    create_graph: bool,
    train_mode: bool,
) -> list[Tensor]:
    """Those of `heads` by `variables`, as new tensors."""
    nodes = _reachable(heads)
    for position, variable in enumerate(variables):
        if variable not in nodes:
            raise CallOrderError(f"the heads were not made from variable {position}")
    options = retain_graph, create_graph, train_mode
    grads = _differentiate(heads, head_grads, nodes, variables, *options)
    return [
        torch.zeros_like(variable.leaf)
        if grad is None
        else grad.clone(memory_format=torch.contiguous_format)
        for variable, grad in zip(variables, grads, strict=True)
    ]


def _reachable(heads: Sequence[Entry | None]) -> dict[Node, None]:
    if not all(heads):
        raise CallOrderError(
            "this array was not computed within autograd.record(), or a backward pass has freed "
            "its graph. To go through a graph twice, pass retain_graph=True the first time."
        )
    nodes: dict[Node, None] = {}
    pending = [head.node for head in heads if head and head.node is not _CONSTANT]
    while pending:
        if (node := pending.pop()).is_freed:
            raise CallOrderError(
                "an earlier backward pass has freed a part of this graph. Pass retain_graph=True "
                "to that one, or give both heads to one autograd.backward()."
            )
        if node not in nodes:
            nodes[node] = None
            pending += node.inputs
    return nodes


def _differentiate(
    heads: Sequence[Entry | None],
    head_grads: Sequence[Tensor | None],
    nodes: Iterable[Node],
    variables: Sequence[Variable],
    retain_graph: bool,
    create_graph: bool,
    train_mode: bool,
) -> list[Tensor | None]:
    seeds = [
        (head.tensor, _seed(head.tensor, grad))
        for head, grad in zip(heads, head_grads, strict=True)
        if head and head.tensor.requires_grad
    ]
    leaves = [variable.leaf for variable in variables if variable.leaf.requires_grad]
    found: Sequence[Tensor | None] = [None] * len(leaves)
    if seeds and leaves:
        roots, starts = zip(*seeds, strict=True)
        try:
            with Scope(False, train_mode):
                found = torch.autograd.grad(
                    roots, leaves, starts, retain_graph, create_graph, allow_unused=True
                )
        except RuntimeError as error:
            if "modified by an inplace operation" not in str(error):
                raise
            raise CallOrderError(
                "an array that this backward pass needs was overwritten after it had been used. "
                "Write x = x + y for x += y, or write to a copy."
            ) from error

    calls = [node for node in nodes if not isinstance(node, Variable)]
    for node in sorted(calls, key=attrgetter("number"), reverse=True):
        if node.after_backward and train_mode:
            node.after_backward()
        if not retain_graph:
            node.inputs, node.after_backward, node.is_freed = (), None, True
    grads = iter(found)
    return [next(grads) if variable.leaf.requires_grad else None for variable in variables]


def _seed(head: Tensor, grad: Tensor | None) -> Tensor:
    if grad is None:
        return torch.ones_like(head)
    if grad.numel() != head.numel():
        raise ShapeError(
            f"a head has shape {tuple(head.shape)}, but its gradient has {tuple(grad.shape)}"
        )
    return grad.to(head).reshape(head.shape)
