"""An executor of the torch engine, on a block's arrays and as one node of autograd's graph."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from .. import _cuda
from ..context import Context
from ..engine.base import Engine
from ..engine.replica import Arrays, FlatArrays, Layout, Replica, lay_out
from ..engine.shape_plan import ShapePlan
from ..ndarray.running import copied
from ..symbol.rows import RowFlow

Tensors = Mapping[str, Tensor]


class _BlockReplica(Replica):
    """The parameters' own memory, and gradients in the layout that the kernels write."""

    def __init__(
        self, context: Context, device: torch.device, params: Arrays, aux: Arrays, grads: Layout
    ) -> None:
        super().__init__(context, device)
        self._params, self._aux, self._layout = params, aux, grads

    @property
    def params(self) -> Arrays:
        return self._params

    @property
    def aux(self) -> Arrays:
        return self._aux

    @cached_property
    def grads(self) -> FlatArrays:
        return FlatArrays(self._layout, self.device)


class BoundGraph:
    """An executor for calls like the one on `tensors`. It holds one pass at a time."""

    def __init__(
        self,
        engine: Engine,
        input_names: Collection[str],
        tensors: Tensors,
        context: Context,
        activations: int,
        is_usual: bool,
    ) -> None:
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        inputs = {name: shapes.pop(name) for name in input_names if name in shapes}
        aux = Arrays({name: tensors[name].data for name in engine.aux_names})
        params = Arrays({name: tensors[name].data for name in shapes if name not in aux})
        wanted = [name for name, each in tensors.items() if each.requires_grad and name not in aux]
        layout = lay_out({n: shapes[n] for n in wanted if n in params}, engine.strides, {})
        replica = _BlockReplica(context, next(iter(tensors.values())).device, params, aux, layout)
        dtypes = {name: tensors[name].dtype for name in inputs}
        plan = ShapePlan(inputs, shapes, (), RowFlow(()), (), activations, 0, dtypes=dtypes)
        self.executor: Any = engine.bind(
            replica, plan, dict.fromkeys(wanted, "write"), usual=is_usual
        )
        self._awaited_by: Callable[[], Any] = _nobody

    @property
    def is_busy(self) -> bool:
        """Whether a backward pass may yet come for the activations that it holds."""
        return self._awaited_by() is not None

    def rest(self) -> None:
        """Give back the memory of its activations, if nobody needs them."""
        if not self.is_busy:
            self.executor.release()

    def forward(self, tensors: Tensors, *, training: bool, node: Any = None) -> list[Tensor]:
        for name, buffer in self.executor.inputs.items():
            buffer.copy_(tensors[name].detach())
        self.executor.forward(training)
        self._awaited_by = _nobody if node is None else weakref.ref(node)
        return [copied(result) for result in self.executor.results]

    def backward(self, node: Any, out_grads: Sequence[Tensor]) -> Tensors | None:
        """The gradients, valid until its next pass; or None if `node`'s activations are gone."""
        if self._awaited_by() is not node:
            return None
        self._awaited_by = _nobody
        self.executor.backward(out_grads)
        return self.executor.gradients

    def replay(self, run: Callable[..., Any], tensors: Tensors) -> Any:
        """`run` its program under autograd, in its own layout: dropout draws in memory's order."""
        buffers = self.executor.inputs.items()
        inputs = {name: torch.empty_like(each).copy_(tensors[name]) for name, each in buffers}
        return run(self.executor.programs[True], {**tensors, **inputs})


class TunedPass(torch.autograd.Function):
    """An executor serves one backward pass. A second, or a higher order, runs the graph `again`."""

    @staticmethod
    def forward(
        ctx: Any, bound: BoundGraph, again: Callable[..., Any], names: list[str], *tensors: Tensor
    ) -> Any:
        ctx.kept = bound, again, names
        is_random = bound.executor.programs[True].is_random
        ctx.draws = (torch.get_rng_state(), _cuda.generator_states()) if is_random else None
        ctx.save_for_backward(*tensors)
        return tuple(bound.forward(dict(zip(names, tensors, strict=True)), training=True, node=ctx))

    @staticmethod
    def backward(ctx: Any, *out_grads: Tensor) -> Any:
        bound, again, names = ctx.kept
        grads = None if torch.is_grad_enabled() else bound.backward(ctx, out_grads)
        if grads is None:
            tensors = dict(zip(names, ctx.saved_tensors, strict=True))
            grads = _recomputed(partial(bound.replay, again), tensors, out_grads, ctx.draws)
        return None, None, None, *map(grads.get, names)


def _recomputed(
    again: Callable[..., Any], tensors: Tensors, out_grads: Sequence[Tensor], draws: Any
) -> Tensors:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), _cuda.fork_generators(*(each.device for each in out_grads)):
        if draws is not None:
            torch.set_rng_state(draws[0])
            _cuda.set_generator_states(draws[1])
        # Views, so that an array that is given twice gets each use's gradient once.
        leaves = {name: each.view_as(each) for name, each in tensors.items() if each.requires_grad}
        outputs, move_statistics = again({**tensors, **leaves})
    roots, starts = zip(
        *(pair for pair in zip(outputs, out_grads, strict=True) if pair[0].requires_grad),
        strict=True,
    )
    grads = torch.autograd.grad(
        roots, list(leaves.values()), starts, create_graph=create_graph, allow_unused=True
    )
    if move_statistics is not None:
        move_statistics()
    return dict(zip(leaves, grads, strict=True))


def _nobody() -> None:
    return None
