"""Optimizers of other frameworks, which keep their own formulas and step all parameters at once."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from .base import Optimizer
from .flat import Slot


class ForeignOptimizer(Optimizer, ABC):
    """Gives one the face of an `Optimizer`: a rate, a count of updates, and `rescale_grad`."""

    @property
    @abstractmethod
    def rule(self) -> str:
        """A name that tells whose state a checkpoint holds."""

    @property
    def has_unmoved_schedule(self) -> bool:
        """Whether it has one of its own framework's, which stands at its first step."""
        return False

    def attach(self, weights: Any, slots: Mapping[str, Slot]) -> None:
        """These parts of flat `weights` are those that it trains from now on."""

    @abstractmethod
    def step_all(self, grads: Mapping[str, Tensor]) -> None:
        """Make update number `num_update` in place, leaving the gradients as they are."""

    def skip_step(self) -> None:
        """Update number `num_update` is left out, as its gradients have overflowed."""

    def check_metrics(self, keys: Sequence[str]) -> None:
        """Raise if `end_epoch` will need a key that is not among these."""

    def end_epoch(self, record: Mapping[str, Any]) -> None:
        """`fit` has ended an epoch, with these latest values; None for any not measured in it."""

    @abstractmethod
    def get_state(self) -> Any:
        """A tree of plain values and tensors, by parameter name."""

    @abstractmethod
    def set_state(self, state: Any) -> None:
        """Take up `get_state`, whose tensors are on the host."""


class ForeignUpdater:
    """What `FlatUpdater` is to our optimizers."""

    is_portable = False

    def __init__(self, optimizer: ForeignOptimizer) -> None:
        self.optimizer = optimizer
        self.states: dict[int, Any] = {}

    def step(self, grads: Mapping[str, Tensor], skip: Tensor | None) -> None:
        """Reading `skip` waits for the GPU, as PyTorch's own `GradScaler` does."""
        self.optimizer.num_update += 1
        if skip is not None and skip.item():
            self.optimizer.skip_step()
        else:
            self.optimizer.step_all(grads)

    def load_states(self, states: Mapping[int, Any]) -> None:
        """The optimizer holds its own."""

    def adopt_state(self, other: Any) -> None:
        if other.optimizer is not self.optimizer and other.optimizer.rule == self.optimizer.rule:
            self.optimizer.num_update = other.optimizer.num_update
            self.optimizer.set_state({**other.optimizer.get_state(), "rates": None})
