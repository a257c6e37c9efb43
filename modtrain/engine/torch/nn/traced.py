"""A `torch.nn.Module`'s step as a graph runs it: without the model's Python, on fixed tensors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from .... import _cuda
from ...._torch_private import autograd_grad, foreach, holders, observing_ops, versions, written_by
from ...network_executor import unwrapped
from ..runners.base import Ineligible, Tensors
from ..runners.eager import CapturableRunner, Gradients, autocast
from .guards import GuardedGraph
from .runners import Step, head_positions, seeded, within_range

T = TypeVar("T")

_AS_IT_IS = nullcontext()

# The namespaces whose operators run no Python.
_KNOWN_OPERATORS = ("aten", "prim", "profiler", "torchvision")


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
        self._copied = [at for at, tensor in enumerate(inputs) if id(tensor) in in_trees]
        self._has_moved: set[int] = set()
        self.written, self._saved = self._try_out(inputs)
        """The positions of the inputs that a step writes to, and of those that it saves."""
        self.bind(inputs)

    def inputs(self) -> list[Tensor] | None:
        """The tensors for a pass now, or None if the model's Python would do otherwise."""
        return self._as_in_a_pass(self.guarded.inputs, *self._call())

    def bind(self, inputs: Sequence[Tensor]) -> None:
        """Give `arguments` their memory, for a new graph."""
        device = self.step.replica.device
        self._addresses = self._addresses_of(inputs)
        self.note_saved(inputs)
        self.arguments = [tensor.data for tensor in inputs]
        for at in self._copied:
            self.arguments[at] = self.arguments[at].clone()
        # A GPU's kernel takes a number from the host as an argument, and a graph keeps that.
        self._from_host = {at: t.clone() for at, t in enumerate(inputs) if t.device != device}
        self.varied = self._varied(inputs)
        """The position of each tensor that gets a gradient, by name. Parameters come first."""

    def moved(self, inputs: Sequence[Tensor]) -> list[int]:
        """The positions of those that the graph would not find, or not with their values."""
        found = [at for at, values in self._from_host.items() if not values.equal(inputs[at])]
        if (addresses := self._addresses_of(inputs)) != self._addresses:
            pairs = enumerate(zip(addresses, self._addresses, strict=True))
            found += [at for at, (now, then) in pairs if now != then]
        if self._copied and self.written:  # A copy would miss a write to what it has a view of.
            copied = {inputs[at].untyped_storage() for at in self._copied}
            found += [at for at in self.written if inputs[at].untyped_storage() in copied]
        return found

    def follow(self, positions: Sequence[int]) -> bool:
        """Note that these have `moved`, and tell if a copy can serve. It does the second time."""
        if any(at in self.written or at in self._from_host for at in positions):
            return False
        self._copied += self._has_moved.intersection(positions)
        self._has_moved.update(positions)
        return True

    def load(self, inputs: Sequence[Tensor]) -> None:
        if copied := self._copied:
            foreach(
                "copy_", [self.arguments[at] for at in copied], [inputs[at].data for at in copied]
            )

    def note_saved(self, inputs: Sequence[Tensor]) -> None:
        """Before a forward pass on these."""
        self._pending = [inputs[at] for at in self._saved]
        self._versions = versions(self._pending)

    def check_saved(self) -> None:
        """Before the backward pass, raise where autograd would."""
        if (now := versions(self._pending)) and self._versions and now != self._versions:
            at = list(map(operator.eq, now, self._versions)).index(False)
            raise RuntimeError(
                f"a tensor of shape {tuple(self._pending[at].shape)} that backward() needs has "
                "been modified by an inplace operation since forward()"
            )

    def _varied(self, inputs: Sequence[Tensor]) -> dict[str, int]:
        step = self.step
        varied = {**step.replica.trained, **{n: step.inputs[n] for n in step.input_grads}}
        positions = {id(tensor): at for at, tensor in enumerate(inputs)} if step.training else {}
        return {name: positions[id(t)] for name, t in varied.items() if id(t) in positions}

    def _addresses_of(self, inputs: Sequence[Tensor]) -> list[int | None]:
        addresses: list[int | None] = list(map(Tensor.data_ptr, inputs))
        for at in self._copied:
            addresses[at] = None
        return addresses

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

    def _try_out(self, inputs: Sequence[Tensor]) -> tuple[list[int], list[int]]:
        """Those that a step writes to, and those that it saves for backward. It changes none."""
        if any(tensor.layout is not torch.strided for tensor in inputs):
            raise Ineligible("a step cannot be captured: a tensor is sparse")
        positions: dict[Any, list[int]] = {}
        for at, tensor in enumerate(inputs):
            positions.setdefault(tensor.untyped_storage(), []).append(at)
        copies, saved = dict[int, Tensor](), set[int]()

        def before(op: Any, args: Any, kwargs: Any) -> None:
            _check_operator(op)
            for tensor in written_by(op, args, kwargs):
                for at in set(positions.get(tensor.untyped_storage(), ())) - copies.keys():
                    copies[at] = inputs[at].detach().clone()

        def save(tensor: Tensor) -> Tensor:
            if tensor.layout is torch.strided:
                saved.update(positions.get(tensor.untyped_storage(), ()))
            return tensor.detach()

        aliases = [tensor.data for tensor in inputs]
        leaves = [aliases[at].requires_grad_() for at in self._varied(inputs).values()]
        try:
            with _cuda.fork_generators(self.step.replica.device), observing_ops(before=before):
                with saved_tensors_hooks(save, lambda tensor: tensor):
                    arrays = self._as_in_a_pass(self.guarded.graph, *aliases)
                roots = tuple(array for array in arrays if array.requires_grad)
                if roots and self.guarded.has_own_backward:
                    autograd_grad(roots, tuple(map(torch.ones_like, roots)), tuple(leaves))
        finally:
            for at, values in copies.items():
                inputs[at].data.copy_(values)
        if not all(map(Tensor.is_set_to, aliases, inputs)):
            raise Ineligible(
                "the model's code assigns to a tensor's .data, which a graph would not"
            )
        return list(copies), sorted(saved)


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


def _check_operator(op: Any) -> None:
    if op.namespace not in _KNOWN_OPERATORS:
        raise Ineligible(f"{op} is an operator on whose code PyTorch keeps no guard")
    if op.__name__.startswith("_linalg_check_errors"):
        raise Ineligible("torch.linalg may raise an error that the model's code catches")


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
