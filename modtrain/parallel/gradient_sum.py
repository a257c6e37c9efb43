"""A weighted sum of gradients, in a flat buffer on one device."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .._cuda import to_device
from .._torch_private import foreach
from ..engine.replica import FlatArrays, Replica

Weight = float | Tensor | None
"""What some gradients are a mean over, or None if they are a sum."""


class GradientSum:
    """It is never cleared: a step's first gradient of each parameter is written over the old."""

    def __init__(self) -> None:
        self.arrays: FlatArrays
        self.is_started = False
        self.used: set[str] = set()
        """The parameters that it has gradients for."""
        self._stale: set[str] = set()

    def start(self, replica: Replica) -> None:
        """Begin a step unless that has been done, and follow what is frozen or thawed within it."""
        before = getattr(self, "arrays", None)
        self.arrays = fitted(before, replica)
        if not self.is_started:
            self.is_started, self.used, self._stale = True, set(), set(self.arrays)
        elif before is not None and self.arrays is not before:
            self.used &= self.arrays.keys()
            self._stale = self.arrays.keys() - self.used
            for name in self.used:
                self.arrays[name].copy_(before[name])

    def add(self, gradients: Mapping[str, Tensor], weight: Weight) -> None:
        """They stay as they are."""
        total, factor = self.arrays, 1 if weight is None else weight
        if isinstance(gradients, FlatArrays) and gradients.slices == total.slices:
            is_first = len(self._stale) == len(total)
            for target, source in zip(
                (total if is_first else self.whole()).buffers, gradients.buffers, strict=True
            ):
                _add(target, source, factor, is_first)
            self._stale = set()
        else:
            for name, source in gradients.items():
                _add(total[name], source, factor, name in self._stale)
                self._stale.discard(name)
        self.used.update(gradients)

    def scale(self, factor: float | Tensor) -> None:
        for buffer in self.arrays.buffers if self.used else ():
            buffer.mul_(factor.to(buffer.dtype) if isinstance(factor, Tensor) else factor)

    def whole(self) -> FlatArrays:
        """Its arrays, with zeros for the parameters that it has no gradient for."""
        if self._stale:
            foreach("zero_", [self.arrays[name] for name in self._stale])
            self._stale = set()
        return self.arrays


def fitted(arrays: FlatArrays | None, replica: Replica) -> FlatArrays:
    """`arrays`, or new ones if the replica's gradients are laid out otherwise."""
    layout = replica.gradient_layout
    if arrays is None or arrays.flat.device != replica.device:
        return FlatArrays(layout, replica.device)
    is_the_same = arrays.slices is layout or arrays.slices == layout
    return arrays if is_the_same else FlatArrays(layout, replica.device)


def reciprocal(weight: float | Tensor) -> float | Tensor:
    """That of a sum's weight, which makes it a mean. A sum of nothing stays."""
    return 1 / (weight.where(weight > 0, 1).double() if isinstance(weight, Tensor) else weight or 1)


def _add(target: Tensor, source: Tensor, factor: float | Tensor, is_first: bool) -> None:
    if isinstance(factor, Tensor):
        factor = to_device(factor, target.device).to(target.dtype)
    if is_first:
        torch.mul(source, factor, out=target)
    elif isinstance(factor, Tensor):
        target.addcmul_(source, factor)
    else:
        target.add_(source, alpha=factor)
