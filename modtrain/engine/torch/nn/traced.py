"""A `torch.nn.Module`'s step as a graph runs it: without the model's Python, on fixed tensors."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from .... import _cuda
from ...._torch_private import autograd_grad, foreach, holders, observing_ops, written_by
from ...network_executor import unwrapped
from ..runners.base import Ineligible, Tensors
from ..runners.eager import CapturableRunner, Gradients, autocast
from .guards import GuardedGraph
from .runners import Step, head_positions, seeded, within_range

T = TypeVar("T")

_AS_IT_IS = nullcontext()


class TracedStep:
    """A `GuardedGraph` of a step, and the tensors on which any graph of that computes.

    Those are the model's own memory. Only for a tensor that the script keeps replacing, such as one
    of a batch that is a tree, is it a copy that each step refreshes.
    """

    def __init__(self, step: Step) -> None:
        self.step = step
        self.guarded = self._as_in_a_pass(GuardedGraph, _objective, *self._call())
        if (inputs := self.inputs()) is None:
            raise Ineligible("what the model's code reads changes from one call to the next")
        own = set(map(id, step.replica.parameters.values()))
        if step.training and any(t.requires_grad and id(t) not in own for t in inputs):
            raise Ineligible("a tensor that is none of the model's parameters requires a gradient")
        in_trees = set(map(id, step.tree_tensors()))
        self._moves = Counter({at: 2 for at, t in enumerate(inputs) if id(t) in in_trees})
        self.written = self._find_written(inputs)
        """The positions of the inputs that a pass writes to."""
        self.bind(inputs)

    def inputs(self) -> list[Tensor] | None:
        """The tensors for a pass now, or None if the model's Python would do otherwise."""
        return self._as_in_a_pass(self.guarded.inputs, *self._call())

    def bind(self, inputs: Sequence[Tensor]) -> None:
        """Give `arguments` their memory, for a new graph."""
        step, device = self.step, self.step.replica.device
        self._copied = [at for at, moves in self._moves.items() if moves > 1]
        self._addresses = [
            None if self._moves[at] > 1 else t.data_ptr() for at, t in enumerate(inputs)
        ]
        self.arguments = [
            t.data if self._moves[at] < 2 else t.detach().clone() for at, t in enumerate(inputs)
        ]
        # A GPU's kernel takes a number from the host as an argument, and a graph keeps that.
        self._from_host = {at: t.clone() for at, t in enumerate(inputs) if t.device != device}
        varied = {**step.replica.trained, **{n: step.inputs[n] for n in step.input_grads}}
        positions = {id(tensor): at for at, tensor in enumerate(inputs)} if step.training else {}
        self.varied = {n: positions[id(t)] for n, t in varied.items() if id(t) in positions}
        """The position of each tensor that gets a gradient, by name. Parameters come first."""

    def moved(self, inputs: Sequence[Tensor]) -> list[int]:
        """The positions of those that the graph would not find, or not with their values."""
        addresses: list[int | None] = list(map(Tensor.data_ptr, inputs))
        for at in self._copied:
            addresses[at] = None
        found = [at for at, values in self._from_host.items() if not values.equal(inputs[at])]
        if addresses != self._addresses:
            pairs = enumerate(zip(addresses, self._addresses, strict=True))
            found += [at for at, (now, then) in pairs if now != then]
        return found

    def follow(self, positions: Sequence[int]) -> bool:
        """Note that these have `moved`, and tell if a copy could serve, should they do so again."""
        if is_possible := not any(at in self.written or at in self._from_host for at in positions):
            self._moves.update(positions)
        return is_possible

    def load(self, inputs: Sequence[Tensor]) -> None:
        if copied := self._copied:
            foreach(
                "copy_", [self.arguments[at] for at in copied], [inputs[at].data for at in copied]
            )

    def _call(self) -> tuple[Any, ...]:
        step = self.step
        live, inputs = step.live, unwrapped(step.inputs)
        return (
            live.objective,
            live.model,
            inputs,
            step.plan.checked_labels,
            step.form,
            step.with_loss,
        )

    def _as_in_a_pass(self, function: Callable[..., T], *args: Any) -> T:
        step = self.step
        with (
            step.replica.in_model(step.live.state),
            torch.inference_mode(False) if torch.is_inference_mode_enabled() else _AS_IT_IS,
            torch.set_grad_enabled(step.training),
            autocast(step.replica.device, step.dtype),
        ):
            return function(*args)

    def _find_written(self, inputs: Sequence[Tensor]) -> list[int]:
        """From one pass, whose writes are taken back."""
        unseen: dict[Any, list[int]] = {}
        for at, tensor in enumerate(inputs):
            if tensor.layout is not torch.strided:
                raise Ineligible("a step cannot be captured: a tensor is sparse")
            unseen.setdefault(tensor.untyped_storage(), []).append(at)
        copies: dict[int, Tensor] = {}

        def before(op: Any, args: Any, kwargs: Any) -> None:
            for tensor in written_by(op, args, kwargs):
                for at in unseen.pop(tensor.untyped_storage(), ()):
                    copies[at] = inputs[at].detach().clone()

        try:
            with (
                _cuda.fork_generators(self.step.replica.device),
                observing_ops(lambda *_: None, before),
            ):
                self._as_in_a_pass(self.guarded.graph, *(tensor.data for tensor in inputs))
        finally:
            for at, values in copies.items():
                inputs[at].data.copy_(values)
        return list(copies)


class TracedRunner(CapturableRunner):
    """Runs `function`, which is the graph of `traced` or that compiled, to be captured.

    The parameters' gradients stay where the graph computes them, on memory that the activations
    of its next forward pass may take, as they would in a hand-written loop.
    """

    def __init__(self, traced: TracedStep, function: Callable[..., Any]) -> None:
        step = self._step = traced.step
        super().__init__(step.replica.device, trains=step.training)
        self._function, self._heads = function, head_positions(*traced.guarded.skeleton)
        self._has_loss = traced.guarded.skeleton[1] is not None
        # New leaves, which autograd has not yet seen on another stream.
        self._arguments = [tensor.data for tensor in traced.arguments]
        self._leaves = {n: self._arguments[at].requires_grad_() for n, at in traced.varied.items()}
        self._written = [traced.arguments[at] for at in traced.written]
        self.names = [name for name in self._leaves if name not in step.input_grads]
        self.gradients = GraphGradients({})
        self._roots: Tensors = ()

    def forward(self) -> list[Tensor]:
        self.release()
        with torch.set_grad_enabled(self.trains), autocast(self.device, self._step.dtype):
            arrays = self._function(*self._arguments)
        self._roots = [arrays[position] for position in self._heads]
        return [array.detach() for array in arrays]

    def release(self) -> None:
        self._roots = ()

    def out_grad_buffers(self, outputs: Tensors) -> list[Tensor]:
        if self.trains and self._has_loss and (share := self._step.unscaled_share) is not None:
            return [share]
        return [torch.zeros_like(outputs[position]) for position in self._heads if self.trains]

    def differentiate(self, out_grads: Tensors) -> tuple[Gradients, Tensors]:
        (roots, seeds), leaves = seeded(self._roots, out_grads), self._leaves
        self.release()
        found: dict[str, Tensor | None] = {}
        if roots and leaves:
            grads = autograd_grad(tuple(roots), tuple(seeds), tuple(leaves.values()))
            found = dict(zip(leaves, grads, strict=True))
        taken = {seed.untyped_storage() for seed in seeds}
        of_params = [_as_grad_of(leaves[name], found.get(name), taken) for name in self.names]
        return [*of_params, *map(found.get, self._step.input_grads)], ()

    def commits(self, grads: Gradients, statistics: Tensors) -> Iterator[Callable[[], Any]]:
        if not self.gradients:  # A later capture copies its own to these.
            pairs = zip(self.names, grads, strict=False)
            self.gradients.update((name, grad) for name, grad in pairs if grad is not None)
        return super().commits(grads, statistics)

    @contextmanager
    def dry_run(self) -> Iterator[None]:
        copies = [tensor.clone() for tensor in self._written]
        try:
            with super().dry_run():
                yield
        finally:
            if copies:
                foreach("copy_", self._written, copies)

    def _targets(self) -> list[tuple[Tensor | None, str]]:
        step = self._step
        of_inputs = [(grad, step.grad_req[name]) for name, grad in step.input_grads.items()]
        return [*((self.gradients.get(name), "write") for name in self.names), *of_inputs]


class GraphGradients(dict[str, Tensor]):
    """The tensors that a graph's backward pass fills, by the names of their parameters."""

    _usual_holders: Sequence[int] = ()

    def note_holders(self) -> None:
        """Whoever holds them now is a part of the graph."""
        self._usual_holders = holders(self.values())

    @property
    def are_held(self) -> bool:
        """Whether a script has kept one, or a view of one, which the next pass would overwrite."""
        return any(map(operator.gt, holders(self.values()), self._usual_holders))


def _objective(objective: Any, model: Any, inputs: Any, labels: Any, *how: Any) -> Any:
    return objective(model, within_range(inputs, labels), *how)


def _as_grad_of(leaf: Tensor, grad: Tensor | None, taken: set[Any]) -> Tensor | None:
    """`grad` as autograd would store it: in the layout of `leaf`, and in memory of its own."""
    if grad is None:
        return None
    grad = grad.to_dense() if grad.is_sparse else grad
    storage, axes = (
        grad.untyped_storage(),
        zip(leaf.shape, leaf.stride(), grad.stride(), strict=True),
    )
    if (
        storage in taken
        or storage.nbytes() != leaf.nbytes
        or any(n > 1 and a != b for n, a, b in axes)
    ):
        return torch.empty_like(leaf).copy_(grad)
    taken.add(storage)
    return grad.as_strided(leaf.shape, leaf.stride())
