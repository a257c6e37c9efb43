"""What a runner does, and what keeps a step from being captured."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol, TypeVar

import torch

from ...replica import GradientSink

T = TypeVar("T")

Tensors = Sequence[torch.Tensor]


class Runner(Protocol):
    """Runs the passes of one step. Its variables and gradients never move."""

    def forward(self) -> list[torch.Tensor]:
        """The outputs, in float32."""

    def backward(self, out_grads: Tensors, sink: GradientSink | None = None) -> None:
        """Store the gradients of the last `forward`, and move the running statistics.

        It may show `sink` each gradient as soon as that is whole.
        """

    def release(self) -> None:
        """Free the activations of a `forward` that no `backward` will follow."""


class Ineligible(Exception):
    """A speed-up does not suit this step, for the reason given. That is no failure."""


class DependsOnValues(RuntimeError):
    """The step's Python, or the shape of some result, follows the values in a tensor."""


def check_values(op: Any, args: Any, result: Any) -> None:
    """Refuse a call whose result goes to Python, or has a shape that a replay cannot count on."""
    if not all(each is None or isinstance(each, torch.Tensor) for each in as_tuple(result)):
        raise DependsOnValues(f"{op} reads a value out of a tensor")
    if op is torch.ops.aten.index.Tensor:
        varies = any(index is not None and index.dtype == torch.bool for index in args[1])
    else:
        varies = torch.Tag.dynamic_output_shape in op.tags
    if varies:
        raise DependsOnValues(f"the shape that {op} gives depends on values")


def as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, (list, tuple)) else (result,)


def leaves(kind: type[T], tree: Any) -> Iterator[T]:
    """All of this kind in nested tuples, lists and dicts."""
    if isinstance(tree, kind):
        yield tree
    elif isinstance(tree, (tuple, list, dict)):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(kind, branch)
