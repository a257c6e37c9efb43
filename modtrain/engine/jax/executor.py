"""A Flax model on one device, at one shape."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import torch

from ... import _cuda
from ...errors import CallOrderError
from ...ndarray.lending import Loan, stretch
from ...symbol.outline import Shape
from ..base import Executor, needs_out_grads
from ..plan import Plan
from ..replica import Replica
from .devices import jax_device
from .passes import Operands, Outcome

if TYPE_CHECKING:
    from .engine import JaxEngine


class JaxExecutor(Executor):
    """A pass is only launched here, so that devices work at once. `engine.wait` takes it in."""

    engine: JaxEngine

    def __init__(
        self, engine: JaxEngine, replica: Replica, plan: Plan, grad_req: Mapping[str, str]
    ) -> None:
        super().__init__(engine, replica, plan, grad_req)
        self.term = engine.loss_term(plan, self.inputs)
        self._device = jax_device(replica.context)
        self._seed = torch.zeros(2, dtype=torch.int32, device=replica.device)
        lend = partial(Loan, device=self._device)
        self._loans = Operands(
            lend(replica.params.flat),
            lend(replica.aux.flat),
            {name: lend(tensor) for name, tensor in self.inputs.items()},
            lend(self._seed),
            lend(replica.loss_scale),
        )
        self._trained: Outcome | None = None
        self._take_passes()

    def forward(self, is_train: bool = False) -> None:
        if self._revision != self.engine.flax.revision:
            self._take_passes()
        if is_train or self.engine.flax.draws_in_inference:
            self._seed.random_()
        self._trained = None

        def take(outcome: Outcome) -> None:
            self.results, self._trained = outcome.outputs, outcome if is_train else None
            if self.term is not None:
                self.term.value = outcome.loss

        self._launch(self._passes.train if is_train else self._passes.infer, take)

    def backward(self, out_grads: Sequence[torch.Tensor] | None = None) -> None:
        if self.term is None and not out_grads:
            raise needs_out_grads(self.engine)
        if self._trained is None:
            self.engine.wait()
        if (trained := self._trained) is None:
            raise CallOrderError("call forward(batch, is_train=True) before backward()")

        def take(outcome: Outcome) -> None:
            self._store(outcome.gradients)
            if trained.aux is not None:
                self.replica.aux.flat.copy_(trained.aux)

        if self.term is None and self._targets:
            lent = [Loan(grad.float().contiguous(), self._device)() for grad in out_grads or ()]
            self._launch(self._passes.pull_back, take, lent)
        else:
            take(trained)

    def free_activations(self) -> None:
        self._trained = None

    def release(self) -> None:
        super().release()
        self.free_activations()

    @property
    def outputs(self) -> list[Any]:
        self.engine.wait()
        return super().outputs

    def _take_passes(self) -> None:
        self._passes, self._revision = self.engine.passes(self), self.engine.flax.revision
        passes, replica = self._passes, self.replica
        self._targets = [(req, stretch(replica.grads.flat, at)) for req, at in passes.stretches]
        self._targets += [(self.grad_req[name], self.gradients[name]) for name in passes.inputs]

    def _launch(
        self, function: Callable[..., Outcome], take: Callable[[Outcome], None], *others: Any
    ) -> None:
        params, aux, inputs, seed, scale = self._loans
        arrays = {name: loan() for name, loan in inputs.items()}
        outcome = function(Operands(params(), aux(), arrays, seed(), scale()), *others)
        self.engine.launched.append(lambda: take(jax.tree.map(_cuda.from_dlpack, outcome)))

    def _store(self, gradients: Sequence[torch.Tensor]) -> None:
        share = 1 if self.term is None else self.term.share
        for (req, target), gradient in zip(self._targets, gradients, strict=True):
            if req == "write":
                torch.mul(gradient, share, out=target)
            else:
                target.add_(gradient * share)

    def _zeros(self, shape: Shape, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return super()._zeros(shape, narrowed(dtype))


def narrowed(dtype: torch.dtype) -> torch.dtype:
    """The type in which JAX computes on `dtype`."""
    is_narrowed = dtype is torch.int64 and not jax.config.values["jax_enable_x64"]
    return torch.int32 if is_narrowed else dtype
