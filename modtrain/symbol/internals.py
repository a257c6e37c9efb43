"""The outputs of every layer, computed on the side, so that looking changes nothing."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack

import torch

from .. import _cuda, random
from .base import SymbolGraph
from .graph import Entry, walk
from .lowering import Program, lower


class Internals:
    """Runs `symbol` once more, keeping what its layers give.

    No running statistic moves and no random number is used up, so the next pass on the same
    variables draws the same dropout masks.
    """

    def __init__(self, symbol: SymbolGraph) -> None:
        self._internals = SymbolGraph(out for node in walk(symbol._heads) for out in node.outputs)
        self._nodes = [node for node in walk(symbol._heads) if node.op]
        self._programs: dict[bool, Program] = {}

    def outputs(
        self, variables: Mapping[str, torch.Tensor], training: bool, *, with_inputs: bool = False
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Each operator's outputs by name; `with_inputs`, after its inputs, as `LAYER_INPUT`."""
        values = self._run(variables, training)
        for node in self._nodes:
            for argument, entry in node.named_inputs().items() if with_inputs else ():
                yield f"{node.name}_{argument}", values[entry]
            for entry in node.outputs:
                yield entry.name, values[entry]

    def _run(
        self, variables: Mapping[str, torch.Tensor], training: bool
    ) -> dict[Entry, torch.Tensor]:
        if training not in self._programs:
            self._programs[training] = lower(self._internals, training=training)
        program = self._programs[training]
        tensors = [variables[name] for name in program.inputs]
        devices = (tensor.device for tensor in tensors)
        with torch.no_grad(), _cuda.fork_generators(*devices), ExitStack() as stack:
            if program.runs_on_host:
                # A Custom operator writes to its states, and may draw from any generator.
                tensors = [tensor.clone() for tensor in tensors]
                stack.callback(random.set_state, random.get_state())
            outputs = program.function(*tensors)[0]
        return dict(zip(self._internals._heads, outputs, strict=True))
