"""Optimizers of other frameworks, which keep their own formulas and step all parameters at once."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..context import Context
from .base import Optimizer
from .flat import Slot


class ForeignOptimizer(Optimizer, ABC):
    """Gives one the face of an `Optimizer`: a rate, a count of updates, and `rescale_grad`."""

    @property
    @abstractmethod
    def rule(self) -> str:
        """A name that tells whose state a checkpoint holds."""

    @abstractmethod
    def attach(self, weights: Tensor, grads: Tensor, slots: Mapping[str, Slot]) -> None:
        """Work on these parts of the flat buffers from now on, keeping any state."""

    @abstractmethod
    def step_all(self) -> None:
        """Make update number `num_update` in place, leaving the gradients as they are."""

    @abstractmethod
    def get_state(self) -> Any:
        """A tree of plain values and tensors, by parameter name."""

    @abstractmethod
    def set_state(self, state: Any) -> None:
        """Take up `get_state`, whose tensors are on the host."""


class ForeignUpdater:
    """What `FlatUpdater` is to our optimizers."""

    def __init__(self, optimizer: ForeignOptimizer, slots: Sequence[Slot], weights: Tensor) -> None:
        self.optimizer = optimizer
        self.slots = list(slots)
        self.states: dict[int, Any] = {}
        self._grads: Tensor | None = None
        self._own_grads: Tensor | None = None
        self._attach(weights, torch.zeros_like(weights))

    def step(self, weights: Tensor, grads: Tensor, context: Context) -> None:
        if (rescale := self.optimizer.rescale_grad) != 1:
            own = grads.clone() if self._own_grads is None else self._own_grads.copy_(grads)
            grads = self._own_grads = own.mul_(rescale)
        if grads is not self._grads:
            self._attach(weights, grads)
        self.optimizer.num_update += 1
        self.optimizer.step_all()

    def step_unless(self, skip: Tensor, weights: Tensor, grads: Tensor, context: Context) -> None:
        """Reading `skip` waits for the GPU, as PyTorch's own `GradScaler` does."""
        if skip.item():
            self.optimizer.num_update += 1
        else:
            self.step(weights, grads, context)

    def load_states(self, states: Mapping[int, Any]) -> None:
        """The optimizer holds its own."""

    def adopt_state(self, other: Any) -> None:
        if other.optimizer is not self.optimizer and other.optimizer.rule == self.optimizer.rule:
            self.optimizer.num_update = other.optimizer.num_update
            self.optimizer.set_state({**other.optimizer.get_state(), "rates": None})

    def _attach(self, weights: Tensor, grads: Tensor) -> None:
        names = self.optimizer.idx2name
        self.optimizer.attach(weights, grads, {names[slot.index]: slot for slot in self.slots})
        self._grads = grads
