"""From a graph to one straight-line Python function of tensors."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops import LossHead, Operator, Source
from ..ops.batch_norm import BatchNorm
from ..ops.custom import Custom
from .base import SymbolGraph
from .graph import Entry, Node, walk
from .open_shapes import OpenShapes, is_open
from .rewrites import pool_before_activation

Tensors = tuple[Tensor, ...]

_program_numbers = count()


@dataclass(frozen=True)
class Program:
    """A graph as a function that changes none of its inputs.

    `function` takes a tensor for each name in `inputs`, and returns four tuples:

    - the symbol's outputs, which may be views of the inputs;
    - the input of each loss head;
    - the gradient that each head gives its input, in float32 at least. Backward starts from these,
      and from the outputs for which `needs_out_grad` holds;
    - batch statistics. `running` gives the auxiliary state that follows each, and its momentum.

    In inference the last three are empty, and `inputs` leaves out what only labels are made from.

    A program that `runs_on_host` runs Python that depends on values, and has to be called as it is
    each time: not compiled, captured or replayed. A `Custom` operator writes to its own states.
    """

    inputs: tuple[str, ...]
    function: Callable[..., tuple[Tensors, Tensors, Tensors, Tensors]]
    running: tuple[tuple[str, float], ...]
    needs_out_grad: tuple[bool, ...]
    is_random: bool
    runs_on_host: bool
    nodes: Sequence[Node] = ()
    heads: Sequence[Entry] = ()

    def needs_out_grad_for(self, wanted: Collection[str]) -> list[bool]:
        """`needs_out_grad` in a backward pass towards the `wanted` variables alone."""
        visited = _differentiable(self.nodes, wanted)
        return [head.node in visited for head in self.heads]

    def rates(self, wanted: Collection[str]) -> list[float]:
        """How far each of `running` moves in a backward pass towards the `wanted` variables.

        As in MXNet, a layer that backward has no need to visit keeps its statistics.
        """
        visited = _differentiable(self.nodes, wanted)
        moves = [node in visited for node in self.nodes if node.op for _ in node.op.running]
        rates = [1 - momentum for _, momentum in self.running]
        return [rate * move for rate, move in zip(rates, moves, strict=True)] if moves else rates

    def synchronised_states(self, *, every_layer: bool = False) -> set[str]:
        """The running statistics of the BatchNorm layers that pool the rows of all devices."""
        return {
            node.named_inputs()[key].name
            for node in self.nodes
            if isinstance(node.op, BatchNorm) and (every_layer or node.op.is_synchronised)
            for key in node.op.running
        }


def lower(symbol: SymbolGraph, *, training: bool) -> Program:
    """The program that computes `symbol`, in training or in inference."""
    heads = pool_before_activation(symbol._heads)
    open_shapes = OpenShapes(heads)
    if not training:
        _drop_labels(heads)
    nodes = walk(heads)
    variables = [node for node in nodes if node.op is None]
    _check_distinct(variables)

    writer = _Writer(variables)
    writer.infer(open_shapes, nodes)
    for node in nodes:
        if node.op is not None:
            writer.add(node, node.op, training)
    differentiable = _differentiable(nodes, {node.name for node in variables})
    return Program(
        inputs=tuple(node.name for node in variables),
        function=writer.finish(heads),
        running=tuple(writer.running),
        needs_out_grad=tuple(head.node in differentiable for head in heads),
        is_random=any(node.op.is_random(training) for node in nodes if node.op),
        runs_on_host=any(node.op.runs_on_host for node in nodes if node.op),
        nodes=nodes if training else (),
        heads=heads if training else (),
    )


def _drop_labels(heads: Sequence[Entry]) -> None:
    """Cut the loss heads of our private copy of the graph off from all but their data."""
    for node in walk(heads):
        if isinstance(node.op, LossHead):
            node.inputs = node.inputs[:1]


def _check_distinct(variables: list[Node]) -> None:
    if repeated := [name for name, n in Counter(v.name for v in variables).items() if n > 1]:
        raise ValueError(
            f"the graph has several variables called {', '.join(map(repr, repeated))}. Give each "
            "layer its own name; to share a variable, pass the same symbol to each of its readers."
        )


def _differentiable(nodes: Sequence[Node], wanted: Collection[str]) -> set[Node]:
    """The nodes from which a gradient can reach one of the `wanted` variables."""
    found = {node for node in nodes if node.op is None and node.name in wanted}
    for node in nodes:
        if node.op and node.op.differentiable and any(e.node in found for e in node.inputs):
            found.add(node)
    return found


class _Statement(NamedTuple):
    results: list[str]
    function: str
    arguments: list[str]


class _Writer:
    """Writes the function's source. Every name in it is made up here; none comes from the graph."""

    def __init__(self, variables: list[Node]) -> None:
        self._numbers = count()
        self._parameters = self._fresh(len(variables))
        self._names = dict(zip(map(Entry, variables), self._parameters, strict=True))
        self._functions: dict[str, Any] = {}
        self._shapes: dict[Node, str] = {}
        self._calls: list[_Statement] = []
        self._losses: list[str] = []
        self._loss_grads: list[str] = []
        self._statistics: list[str] = []
        self.running: list[tuple[str, float]] = []

    def infer(self, open_shapes: OpenShapes, nodes: list[Node]) -> None:
        """Start with the shapes that the graph leaves open, from those of the arguments."""
        if sources := [node for node in nodes if is_open(node)]:
            names = [node.name for node in nodes if node.op is None]
            results = self._call(
                open_shapes.function(names, sources), self._parameters, len(sources)
            )
            self._shapes = dict(zip(sources, results, strict=True))

    def add(self, node: Node, op: Operator, training: bool) -> None:
        inputs = [self._names[entry] for entry in node.inputs]
        size = len(op.outputs)
        if isinstance(op, Custom):
            inputs = [*self._anchor(), *inputs]
        if isinstance(op, Source):
            shape = self._shapes.get(node) or self._constant(op.declared_shape())
            outputs = self._call(op.forward, [shape, *self._call(_device, self._anchor())])
        elif not training:
            outputs = self._call(op.forward, inputs, size)
        elif isinstance(op, LossHead):
            outputs = self._call(op.forward_training or op.forward, self._call(_detach, inputs[:1]))
            self._losses.append(inputs[0])
            self._loss_grads += self._call(op.gradient, outputs + inputs[1:])
        else:
            results = self._call(op.forward_training or op.forward, inputs, size + len(op.running))
            outputs = results[:size]
            self._statistics += results[size:]
            self.running += [(node.named_inputs()[key].name, m) for key, m in op.running.items()]
            if isinstance(op, Custom) and not op.differentiable:
                # It is a loss, and makes its own gradient once backward reaches it.
                self._losses.append(outputs[0])
                self._loss_grads += self._call(torch.zeros_like, outputs[:1])
        self._names.update(zip(node.outputs, outputs, strict=True))

    def finish(self, heads: Sequence[Entry]) -> Callable[..., Any]:
        outputs = [self._names[head] for head in heads]
        groups = (outputs, self._losses, self._loss_grads, self._statistics)
        lines = [f"return {_tuple(map(_tuple, groups))}"]
        # Going backwards, the first mention of a value is its last use.
        needed = {*self._parameters, *(name for group in groups for name in group)}
        for results, function, arguments in reversed(self._calls):
            if spent := [name for name in dict.fromkeys(arguments + results) if name not in needed]:
                lines.append(f"del {', '.join(spent)}")
                needed.update(spent)
            lines.append(f"{', '.join(results)} = {function}({', '.join(arguments)})")
        lines.append(f"def program({', '.join(self._parameters)}):")

        # torch.compile keeps what it learns by code object and by file name.
        filename = f"<modtrain program {next(_program_numbers)}>"
        namespace = dict(self._functions)
        exec(compile("\n    ".join(reversed(lines)), filename, "exec"), namespace)
        return namespace["program"]

    def _call(self, function: Any, arguments: list[str], size: int = 1) -> list[str]:
        name = f"f{len(self._calls)}"
        self._functions[name] = function
        self._calls.append(_Statement(self._fresh(size), name, arguments))
        return self._calls[-1].results

    def _anchor(self) -> list[str]:
        """A tensor that tells the device, and one executor from another."""
        return self._parameters[:1] or self._call(_placeholder, [])

    def _constant(self, value: Any) -> str:
        return self._call(lambda: value, [])[0]

    def _fresh(self, size: int) -> list[str]:
        return [f"v{next(self._numbers)}" for _ in range(size)]


def _detach(tensor: Tensor) -> Tensor:
    return tensor.detach()


def _device(tensor: Tensor) -> torch.device:
    return tensor.device


def _placeholder() -> Tensor:
    return torch.empty(1)


def _tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"
