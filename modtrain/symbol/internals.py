"""Every layer's outputs and gradients, computed on the side, so that looking changes nothing."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property

import torch
from torch import Tensor

from .. import _cuda, random
from ..ops import Elementwise
from .base import SymbolGraph
from .graph import Entry, Node, substitute, walk
from .lowering import Program, lower

Named = Iterator[tuple[str, Tensor]]


class _Tap(Elementwise):
    """Stands on one edge of the graph, so that the gradient along that edge can be asked for."""

    name = "tap"

    def forward(self, data: Tensor) -> Tensor:
        return data.view_as(data)


class Internals:
    """Runs `symbol` once more, keeping what its layers give.

    No running statistic moves and no random number is used up, so the next pass on the same
    variables draws the same dropout masks.
    """

    def __init__(self, symbol: SymbolGraph) -> None:
        self._heads = symbol._heads
        self._internals = SymbolGraph(out for node in walk(symbol._heads) for out in node.outputs)
        self._nodes = [node for node in walk(symbol._heads) if node.op]
        self._programs: dict[bool, Program] = {}

    def outputs(
        self, variables: Mapping[str, Tensor], training: bool, *, with_inputs: bool = False
    ) -> Named:
        """Each operator's outputs by name; `with_inputs`, after its inputs, as `LAYER_INPUT`."""
        if training not in self._programs:
            self._programs[training] = lower(self._internals, training=training)
        program = self._programs[training]
        with torch.no_grad(), _on_the_side(program, variables) as tensors:
            values = dict(zip(self._internals._heads, program.function(*tensors)[0], strict=True))
        for node in self._nodes:
            for argument, entry in node.named_inputs().items() if with_inputs else ():
                yield f"{node.name}_{argument}", values[entry]
            for entry in node.outputs:
                yield entry.name, values[entry]

    def gradients(
        self, variables: Mapping[str, Tensor], wanted: Collection[str]
    ) -> Callable[[Sequence[Tensor | None]], Named]:
        """Run a training pass now. The result takes its outputs' gradients, and gives the layers'.

        Those are by each input that leads to a `wanted` variable, as `LAYER_backward_outputN`.
        """
        program, names = self._tapped
        with torch.enable_grad(), _on_the_side(program, variables) as tensors:
            leaves = [
                tensor.data.requires_grad_(name in wanted and tensor.is_floating_point())
                for name, tensor in zip(program.inputs, tensors, strict=True)
            ]
            outputs, losses, loss_grads, _ = program.function(*leaves)
        tapped = zip(names, outputs[len(self._heads) :], strict=True)
        taps = {name: tensor for name, tensor in tapped if tensor.requires_grad}

        def backward(out_grads: Sequence[Tensor | None]) -> Named:
            seeds = [*zip(losses, loss_grads, strict=True), *zip(outputs, out_grads, strict=False)]
            used = [(root, g.to(root)) for root, g in seeds if root.requires_grad and g is not None]
            if used and taps:
                roots, starts = zip(*used, strict=True)
                grads = torch.autograd.grad(roots, list(taps.values()), starts, allow_unused=True)
                yield from ((n, g) for n, g in zip(taps, grads, strict=True) if g is not None)

        return backward

    @cached_property
    def _tapped(self) -> tuple[Program, list[str]]:
        heads, taps = substitute(self._heads, {}), {}
        for node in reversed(walk(heads)):
            inputs = node.named_inputs()
            learned = [name for name in inputs if node.op and name not in node.op.states]
            for position, name in enumerate(learned):
                inputs[name] = Entry(Node("tap", {}, _Tap(), (inputs[name],)))
                taps[f"{node.name}_backward_output{position if learned[1:] else ''}"] = inputs[name]
            node.inputs = tuple(inputs.values())
        return lower(SymbolGraph([*heads, *taps.values()]), training=True), list(taps)


@contextmanager
def _on_the_side(program: Program, variables: Mapping[str, Tensor]) -> Iterator[list[Tensor]]:
    tensors = [variables[name] for name in program.inputs]
    with _cuda.fork_generators(*(tensor.device for tensor in tensors)), ExitStack() as stack:
        if program.runs_on_host:
            # A Custom operator writes to its states, and may draw from any generator.
            tensors = [tensor.clone() for tensor in tensors]
            stack.callback(random.set_state, random.get_state())
        yield tensors
