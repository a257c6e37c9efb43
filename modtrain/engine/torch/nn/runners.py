"""A `torch.nn.Module`'s passes, as its own loop runs them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ...._torch_private import autograd_grad, backward
from ...._trees import map_arrays
from ....symbol.labels import ClassLabel
from ...losses import LossTerm
from ...network_executor import NetworkExecutor, unwrapped
from ...outputs import named_outputs, without_arrays
from ..runners.base import Tensors
from ..runners.eager import CapturableRunner, Gradients, autocast
from .dry_run import undone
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
        self.unscaled_share = None if executor.engine.scales_loss else executor.loss_share
        """What the loss's backward pass starts from, if that is always the same tensor."""
        self.skeleton: Any = None
        """The outputs and the loss, without the arrays, which a runner gives as a list."""

    def tree_tensors(self) -> list[Tensor]:
        """Those of the inputs that are trees, which are new in each step."""
        found: list[Tensor] = []
        map_arrays(found.append, [self.inputs[name].value for name in self.plan.trees])
        return found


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
            given = within_range(unwrapped(inputs), step.plan.checked_labels)
            returned, term = self._function(model, given, step.form, step.with_loss)
        arrays = [torch.as_tensor(array) for _, array in named_outputs((returned, term))]
        self._heads = head_positions(returned, term)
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
        leaves = self._step.replica.trained | self._input_leaves if self.trains else {}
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

    def _seeded(self, out_grads: Gradients) -> tuple[list[Tensor], list[Tensor]]:
        roots, self._roots = self._roots, ()
        return seeded(roots, out_grads)

    @contextmanager
    def _in_model(self) -> Iterator[None]:
        replica = self._step.replica
        with replica.in_model(self._step.live.state), replica.fixing(self.trains):
            yield


def head_positions(returned: Any, term: LossTerm | None) -> range:
    """Among a pass's arrays, those that a backward pass starts from."""
    count = sum(1 for _ in named_outputs(returned))
    return range(count) if term is None else range(count, count + 1)


def seeded(roots: Tensors, out_grads: Gradients) -> tuple[list[Tensor], list[Tensor]]:
    """The roots that a gradient can flow back from, and their gradients."""
    pairs = zip(roots, out_grads, strict=False)
    kept = [(root, grad) for root, grad in pairs if grad is not None and root.requires_grad]
    return [root for root, _ in kept], [grad.to(r.dtype).reshape(r.shape) for r, grad in kept]


def within_range(inputs: Mapping[str, Any], labels: Sequence[ClassLabel]) -> Mapping[str, Any]:
    """`inputs`, with the `labels` that the loss reads as classes held within their range."""
    held = {each.name: in_range(inputs[each.name], each) for each in labels if each.name in inputs}
    return {**inputs, **held}
