"""A `torch.nn.Module`'s passes: as its own loop runs them, and in a form that can be captured."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ...._torch_private import autograd_grad, backward
from ...._trees import map_arrays
from ...network_executor import NetworkExecutor, unwrapped
from ...outputs import named_outputs, without_arrays
from ...shape_plan import ShapePlan
from ..runners.base import Tensors
from ..runners.eager import CapturableRunner, Gradients, autocast
from .dry_run import undone
from .functional_call import swapped_in
from .live import LiveModel
from .losses import in_range
from .modes import lone_values_normalised
from .replica import ModelReplica

_AS_IT_IS = nullcontext()


class Step:
    """What the runners of one executor share in training, or in inference."""

    def __init__(
        self, executor: NetworkExecutor, live: LiveModel, training: bool, dtype: torch.dtype
    ) -> None:
        assert isinstance(executor.replica, ModelReplica)
        self.replica, self.live, self.training, self.dtype = executor.replica, live, training, dtype
        self.inputs, self.plan, self.form = executor.inputs, executor.plan, executor.form
        self.input_grads = executor.input_grads if training else {}
        self.grad_req, self.with_loss = executor.grad_req, executor.computes_loss
        self.skeleton: Any = None
        """The outputs and the loss, without the arrays, which a runner gives as a list."""
        self.used: Collection[str] = ()
        """The parameters that a graph has gradients for."""


class ModelRunner(CapturableRunner):
    """Calls the model on the replica's own parameters, whose `.grad` a backward pass adds to.

    It takes a gradient for the loss if the step has one, and else one for each output.
    """

    def __init__(self, step: Step, function: Callable[..., Any]) -> None:
        super().__init__(step.replica.device, trains=step.training)
        self._step, self._function = step, function
        self._roots: Tensors = ()
        self._heads = range(0)
        self._input_leaves: dict[str, Tensor] = {}
        self._written: Collection[str] | None = None

    def forward(self) -> list[Tensor]:
        self.release()
        step, model = self._step, self._step.live.model
        # New tensors on the same memory, as a model may set their `requires_grad`.
        inputs = {n: v.data if isinstance(v, Tensor) else v for n, v in step.inputs.items()}
        self._input_leaves = {name: inputs[name].requires_grad_() for name in step.input_grads}
        has_one_row = step.training and step.form.rows == 1
        with (
            self._in_model(),
            torch.set_grad_enabled(step.training),
            autocast(self.device, step.dtype),
            lone_values_normalised(model) if has_one_row else _AS_IT_IS,
        ):
            returned, term = self._function(
                model, guarded(unwrapped(inputs), step.plan), step.form, step.with_loss
            )
        arrays = [torch.as_tensor(array) for _, array in named_outputs((returned, term))]
        count = len(arrays) - sum(1 for _ in named_outputs(term))
        self._heads = range(count) if term is None else range(count, count + 1)
        self._roots = [arrays[position] for position in self._heads]
        step.skeleton = without_arrays((returned, term))
        return [array.detach() for array in arrays]

    def backward(self, out_grads: Sequence[Tensor | None], sink: Any = None) -> None:
        step = self._step
        with self._in_model():  # Activation checkpointing runs parts of the model again.
            step.live.backward_watch.call(backward, *self._seeded(out_grads))
        for name, leaf in self._input_leaves.items():
            if step.grad_req[name] == "write":
                step.input_grads[name].zero_()
            if leaf.grad is not None:
                step.input_grads[name].add_(leaf.grad)

    def release(self) -> None:
        self._roots = ()

    def out_grad_buffers(self, outputs: Tensors) -> list[Tensor]:
        return [torch.zeros_like(outputs[position]) for position in self._heads if self.trains]

    def differentiate(self, out_grads: Tensors) -> tuple[Gradients, Tensors]:
        leaves = self._leaves() | self._input_leaves if self.trains else {}
        roots, seeds = self._seeded(out_grads)
        if not (roots and leaves):
            return [None] * len(leaves), ()
        with self._in_model():
            grads = autograd_grad(tuple(roots), tuple(seeds), tuple(leaves.values()))
        return [g.to_dense() if g is not None and g.is_sparse else g for g in grads], ()

    @contextmanager
    def dry_run(self) -> Iterator[None]:
        step, inputs = self._step, list[Tensor]()
        map_arrays(inputs.append, unwrapped(step.inputs))
        with step.replica.in_model(step.live.state):
            if self._written is None:
                # The compiler passes over a model whose calls are watched.
                with undone(step.live.state, inputs) as self._written:
                    ModelRunner(step, step.live.objective).forward()
            with undone(step.live.state, inputs, self._written):
                yield

    def _leaves(self) -> dict[str, Tensor]:
        return self._step.replica.trained

    def _seeded(self, out_grads: Sequence[Tensor | None]) -> tuple[list[Tensor], list[Tensor]]:
        pairs = zip(self._roots, out_grads, strict=False)
        seeded = [(root, grad) for root, grad in pairs if grad is not None and root.requires_grad]
        self.release()
        return [r for r, _ in seeded], [grad.to(r.dtype).reshape(r.shape) for r, grad in seeded]

    @contextmanager
    def _in_model(self) -> Iterator[None]:
        replica = self._step.replica
        with replica.in_model(self._step.live.state), replica.fixing(self.trains):
            yield


class AliasedRunner(ModelRunner):
    """Stores its gradients in the replica's flat buffer, as a graph of it will.

    Its leaves are new tensors on the parameters' memory, which autograd has not yet seen on another
    stream.
    """

    def __init__(self, step: Step, function: Callable[..., Any]) -> None:
        super().__init__(step, function)
        trained = step.replica.trained if step.training else {}
        self._aliases = {name: param.data.requires_grad_() for name, param in trained.items()}
        self.names = list(trained)

    def backward(self, out_grads: Any, sink: Any = None) -> None:
        CapturableRunner.backward(self, out_grads)

    def differentiate(self, out_grads: Tensors) -> tuple[Gradients, Tensors]:
        grads, statistics = super().differentiate(out_grads)
        pairs = zip(self._aliases, grads, strict=False)
        self._step.used = [name for name, grad in pairs if grad is not None]
        return grads, statistics

    def _targets(self) -> list[tuple[Tensor, str]]:
        step = self._step
        flat = step.replica.flat_gradients() if self._aliases else {}
        of_params = [
            (flat[n].view_as(a) if not a.ndim else flat[n], "write")
            for n, a in self._aliases.items()
        ]
        return of_params + [(grad, step.grad_req[name]) for name, grad in step.input_grads.items()]

    def _leaves(self) -> dict[str, Tensor]:
        return self._aliases

    @contextmanager
    def _in_model(self) -> Iterator[None]:
        with super()._in_model(), swapped_in(self._step.live.state, self._aliases):
            yield


def guarded(inputs: Mapping[str, Any], plan: ShapePlan) -> Mapping[str, Any]:
    """`inputs`, with the labels that the loss reads as classes held within their range."""
    labels = [label for label in plan.checked_labels if label.name in inputs]
    return {**inputs, **{label.name: in_range(inputs[label.name], label) for label in labels}}
