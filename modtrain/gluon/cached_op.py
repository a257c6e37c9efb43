"""Running a hybridized block's graph on its parameters' own arrays.

A call is first the lowered function under autograd. Once a call with the same shapes has come a
few times, it gets an executor of the torch engine, and with that CPU graphs or CUDA graphs.
"""

from __future__ import annotations

import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .. import _mixed_precision
from ..context import Context
from ..engine.base import ExecutionMode
from ..ndarray import NDArray
from ..ndarray.array import operand, recorded
from ..ndarray.running import unshared, warn_of_own_statistics
from ..ndarray.tape import Scope, modes
from ..symbol import Symbol
from ..symbol.executor import predicting_layers
from ..symbol.graph import walk
from ..symbol.inference import infer_shapes, infer_types
from ..symbol.lowering import Program, lower
from .parameter import Parameter
from .tuned_pass import BoundGraph, TunedPass

Tensors = Mapping[str, Tensor]

# Calls of one kind run plainly this many times, so that an epoch's last batch is never bound.
_PLAIN_CALLS = 2

# Below this many values in a pass, an executor's copies cost what its graph would save.
_FEWEST_ACTIVATIONS = 2e4

# For each context: the kinds of call that are remembered, and the passes of one kind that may
# await their backward pass on executors, as a discriminator's real and fake batches do.
_MOST_KINDS, _MOST_EXECUTORS = 6, 2


@dataclass
class _Kind:
    """Calls in one mode, with the same shapes, types, parameters and wanted gradients."""

    activations: int
    """How many values a pass computes, or 0 if it cannot run on an executor."""
    is_training: bool
    parameters: list[NDArray]
    """Kept alive, as the kind is known by their ids."""
    calls: int = 0
    bound: list[BoundGraph] = field(default_factory=list)


class CachedOp:
    """`graph`, whose variables are the inputs of these names and `params`."""

    def __init__(
        self, graph: Symbol, input_names: Sequence[str], params: Mapping[str, Parameter]
    ) -> None:
        self.graph, self.input_names, self.params = graph, input_names, params
        self.execution_mode = ExecutionMode("eager", "the block has not been called")
        self._programs: dict[tuple[bool, bool], Program] = {}
        self._engines: dict[str, Any] = {}
        self._kinds: dict[Context, OrderedDict[Any, _Kind]] = defaultdict(OrderedDict)

    def __call__(self, inputs: Sequence[NDArray], context: Context) -> list[NDArray]:
        if modes.is_training and not inputs[0].size:
            with Scope(None, False):  # A shard without rows has no statistics.
                return self(inputs, context)
        program, given = self._program(), dict(zip(self.input_names, inputs, strict=True))
        arrays = {
            n: given[n] if n in given else self.params[n].data(context) for n in program.inputs
        }
        if not modes.is_recording:
            tensors = {name: array._tensor for name, array in arrays.items()}
            outputs, _ = self._run(program, arrays, tensors, context)
            return [NDArray(output, context) for output in outputs]
        tensors = {name: operand(array) for name, array in arrays.items()}
        # Without rows, the backward pass of PyTorch's BatchNorm would divide by 0.
        with torch.set_grad_enabled(inputs[0].size > 0):
            outputs, after_backward = self._run(program, arrays, tensors, context)
        return recorded(outputs, list(arrays.values()), context, after_backward)

    def _program(self) -> Program:
        key = modes.is_training, modes.is_recording and not modes.is_training
        if key not in self._programs:
            graph = predicting_layers(self.graph, strict=False) if key[1] else self.graph
            self._programs[key] = lower(graph, training=any(key))
            if modes.is_training and self._programs[key].synchronised_states():
                warn_of_own_statistics()
        return self._programs[key]

    def _run(
        self, program: Program, arrays: Mapping[str, NDArray], tensors: Tensors, context: Context
    ) -> tuple[Sequence[Tensor], Callable[[], None] | None]:
        kind = self._kind_of(program, arrays, tensors, context)
        if (bound := self._free_executor(kind, tensors, context)) is None:
            self.execution_mode = ExecutionMode("eager", "the call is small, or of a new shape")
            return run_plainly(program, tensors)
        with Scope(False):
            if kind.is_training:
                outputs = TunedPass.apply(bound, run_plainly, list(tensors), *tensors.values())
            else:
                outputs = bound.forward(tensors, training=False)
        self.execution_mode = bound.executor.execution_mode
        return outputs, None

    def _kind_of(
        self, program: Program, arrays: Mapping[str, NDArray], tensors: Tensors, context: Context
    ) -> _Kind:
        kinds, fed = self._kinds[context], self.input_names
        parameters = [array for name, array in arrays.items() if name not in fed]
        key = (
            (modes.is_training, modes.is_recording, _mixed_precision.precision),
            tuple((t.shape, t.dtype, t.requires_grad) for n, t in tensors.items() if n in fed),
            tuple(map(id, parameters)),
        )
        if key not in kinds:
            trains = modes.is_training and any(each.requires_grad for each in tensors.values())
            suits = not program.runs_on_host and (trains or not any(key[0][:2]))
            kinds[key] = _Kind(self._activations(tensors) * suits, trains, parameters)
            if len(kinds) > _MOST_KINDS:
                kinds.popitem(last=False)
        kinds.move_to_end(key)
        kinds[key].calls += 1
        return kinds[key]

    def _activations(self, tensors: Tensors) -> int:
        """It also checks the shapes. An executor gives float32 alone, so other types count as 0."""
        nodes = walk(self.graph._heads)
        shapes = infer_shapes(nodes, {name: tuple(each.shape) for name, each in tensors.items()})
        types = infer_types(nodes, {name: each.dtype for name, each in tensors.items()})
        floats = {each.dtype for each in tensors.values() if each.is_floating_point()}
        has_all = len(tensors) == sum(node.op is None for node in nodes)
        if not has_all or {*floats, *map(types.get, self.graph._heads)} != {torch.float32}:
            return 0
        return sum(math.prod(shape or ()) for entry, shape in shapes.items() if entry.node.op)

    def _free_executor(self, kind: _Kind, tensors: Tensors, context: Context) -> BoundGraph | None:
        if kind.calls <= _PLAIN_CALLS or kind.activations < _FEWEST_ACTIVATIONS:
            return None
        others = [each for each in self._kinds[context].values() if each is not kind]
        for other in others:
            for bound in other.bound if other.is_training != kind.is_training else ():
                bound.rest()
        free = next((bound for bound in kind.bound if not bound.is_busy), None)
        if free is None and len(kind.bound) < _MOST_EXECUTORS:
            is_usual = not any(e.bound and e.is_training == kind.is_training for e in others)
            engine = self._engine()
            free = BoundGraph(
                engine, self.input_names, tensors, context, kind.activations, is_usual
            )
            kind.bound.append(free)
            kinds = [each for own in self._kinds.values() for each in own.values()]
            engine.replicas = [bound.executor.replica for each in kinds for bound in each.bound]
        return free

    def _engine(self) -> Any:
        from ..engine.torch.symbol import TorchEngine

        if (precision := _mixed_precision.precision) not in self._engines:
            self._engines[precision] = TorchEngine(self.graph, "auto", precision)
        return self._engines[precision]


def run_plainly(
    program: Program, tensors: Tensors
) -> tuple[Sequence[Tensor], Callable[[], None] | None]:
    """The outputs under autograd, and what moves the running statistics."""
    given = [tensors[name] for name in program.inputs]
    with Scope(False):
        outputs, losses, loss_grads, statistics = _mixed_precision.call(program.function, given)
    outputs = [unshared(each, *given, *outputs[:n]).contiguous() for n, each in enumerate(outputs)]
    if any(loss.requires_grad for loss in losses):
        outputs = _WithLossHeads.apply(loss_grads, *losses, *outputs)
    wanted = [name for name, tensor in tensors.items() if tensor.requires_grad]
    if not (statistics and wanted):
        return outputs, None

    def move_statistics() -> None:
        moves = zip(program.running, statistics, program.rates(wanted), strict=True)
        for (name, _), statistic, rate in reversed(list(moves)):
            tensors[name].data.lerp_(statistic.detach().to(tensors[name]), rate)

    return outputs, move_statistics


class _WithLossHeads(torch.autograd.Function):
    """Passes the outputs on. A backward pass through any also starts from each loss head."""

    @staticmethod
    def forward(ctx: Any, loss_grads: Sequence[Tensor], *tensors: Tensor) -> Any:
        losses, outputs = tensors[: len(loss_grads)], tensors[len(loss_grads) :]
        ctx.starts = [grad.detach().to(loss) for loss, grad in zip(losses, loss_grads, strict=True)]
        return tuple(output.clone() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, *ctx.starts, *grads
