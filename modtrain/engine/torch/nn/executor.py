"""A `torch.nn.Module` on one device, at one shape."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...._sync_batch_norm import sharing
from ...._torch_private import has_gradient_hooks, has_plain_tables
from ....symbol.lowering import Program
from ...network import NetworkEngine
from ...network_executor import NetworkExecutor
from ...outputs import named_outputs, with_arrays
from ...shape_plan import ShapePlan
from ..cpu_graph.graph import CpuGraph, trace
from ..executor import TorchExecutor
from ..runners.base import DependsOnValues, Ineligible, Runner, Tensors
from ..runners.eager import CapturableRunner
from ..runners.policy import Speedups, is_worth_its_memory
from .guards import ModuleGuards, make_guards
from .live import LiveModel
from .replica import ModelReplica
from .runners import AliasedRunner, ModelRunner, Step


class ModelExecutor(TorchExecutor, NetworkExecutor):
    engine: NetworkEngine
    replica: ModelReplica

    def __init__(
        self,
        engine: Any,
        replica: ModelReplica,
        plan: ShapePlan,
        grad_req: Mapping[str, str],
        usual: bool,
    ) -> None:
        self._model: LiveModel = engine.live_model
        self._steps: dict[bool, Step] = {}
        self._guards: ModuleGuards | None = None
        self._captured_at: dict[bool, tuple[Any, ...]] = {}
        self._arrays: Tensors = ()
        super().__init__(engine, engine.tuning, replica, plan, grad_req, usual)

    @property
    def work(self) -> int:
        return self.plan.activations or sum(p.numel() for p in self.replica.parameters.values())

    def backward_is_self_contained(self) -> bool:
        live = self._model
        if self._latest is self.phases[True].uncaptured and not live.backward_watch.has_seen_none():
            return False
        return super().backward_is_self_contained() and all(
            map(has_plain_tables, live.state.modules)
        )

    def forward_is_self_contained(self, is_train: bool) -> bool:
        is_self_contained = super().forward_is_self_contained(is_train)
        return is_self_contained and all(map(has_plain_tables, self._model.state.modules))

    def backward(self, out_grads: Sequence[Tensor] | None = None) -> None:
        self.check_backward(bool(out_grads))
        if self.term is not None:
            seeds: list[Tensor | None] = [self.loss_share]
        else:
            by_name = dict(zip(self.output_names, out_grads or (), strict=True))
            names = [name for name, _ in named_outputs(self.returned)]
            is_named = by_name.keys() <= set(names)
            seeds = [by_name.get(name) for name in names] if is_named else [*by_name.values()]
        if self.engine.scales_loss:
            seeds = [None if seed is None else seed * self.replica.loss_scale for seed in seeds]
        self.backward_through(seeds)

    def backward_through(self, grads: Sequence[Tensor | None]) -> None:
        super().backward(grads)  # type: ignore[arg-type]
        if self._latest is not self.phases[True].uncaptured:
            self.replica.take_flat_gradients(self._steps[True].used)
        self._end_backward(self.input_grads)

    def skip_backward(self) -> None:
        self._end_backward({})

    def _end_backward(self, input_grads: Mapping[str, Tensor]) -> None:
        scale = self.replica.loss_scale if self.engine.scales_loss else None
        self.replica.end_backward(scale)
        if scale is not None:
            for grad in input_grads.values():
                grad.div_(scale)

    def _choose_runner(self, training: bool) -> None:
        if self._guards is not None and sharing.get() is None and self._has_changed(training):
            self._guards, self._captured_at = None, {}
            for phase in self.phases.values():
                phase.runner = phase.uncaptured
                phase.policy.invalidate()
        for step in self._steps.values():
            step.with_loss = self.computes_loss
        super()._choose_runner(training)

    def _take(self, arrays: Tensors, training: bool) -> None:
        if arrays is self._arrays and self.results:  # A graph's never move.
            self._refresh_results()
        else:
            self._arrays = arrays
            returned, term = with_arrays(self._steps[training].skeleton, arrays)
            self._take_results(returned, term, training)

    def _dtype_for(self, given: torch.dtype) -> torch.dtype:
        return given if self._model.dtype is torch.float64 else super()._dtype_for(given)

    def _program(self, training: bool) -> Program:
        self._steps[training] = Step(self, self._model, training, self._tuning.dtype)
        function: Any = self.engine.objective.__call__
        return Program((), function, (), (not self.has_labels,), is_random=True, runs_on_host=False)

    def _eager(self, training: bool, function: Callable[..., Any]) -> CapturableRunner:
        return ModelRunner(self._steps[training], function)

    def _capturable(self, training: bool, function: Callable[..., Any]) -> CapturableRunner:
        return AliasedRunner(self._steps[training], function)

    def _cpu_graph(self, training: bool, speedups: Speedups, attempt: Callable[..., Any]) -> Runner:
        activations = self.plan.activations * self._tuning.dtype.itemsize
        gradients = sum(param.nbytes for param in self.replica.trained.values())
        if training and not is_worth_its_memory(activations, gradients):
            raise Ineligible("a CPU graph would take too much more memory")
        return super()._cpu_graph(training, speedups, attempt)

    def _check_capturable(self) -> None:
        engine, loss = self.engine, self.engine.loss
        if self.plan.trees or not engine.is_probed:
            raise Ineligible("the model takes or gives a tree of arrays")
        if self.replica.has_gradient_hooks:
            raise Ineligible("a parameter has a gradient hook, which a graph would not call")
        # A graph would give gradients to the layers behind an output that the loss leaves out.
        if engine.gathers_loss and self.has_labels and len(engine.output_names) > 1:
            raise Ineligible("the loss gathers several outputs, as it has no loss_weight")
        functions = [loss.function, loss.weight] if loss and self.computes_loss else []
        self._guards = self._guards or make_guards(engine.model, *functions)

    def _trace(self, eager: CapturableRunner) -> CpuGraph:
        try:
            return trace(eager, strict=True)
        except DependsOnValues as error:
            raise Ineligible(f"a step cannot be captured: {error}") from None

    def _set_up(self, speedups: Speedups, training: bool) -> None:
        super()._set_up(speedups, training)
        self._captured_at[training] = self._model_state(training)

    def _has_changed(self, training: bool) -> bool:
        assert self._guards is not None
        then = self._captured_at.get(training)
        return self._guards.have_changed() or (bool(then) and then != self._model_state(training))

    def _model_state(self, training: bool) -> tuple[Any, ...]:
        """What a graph takes for granted, beside its guards."""
        live, replica = self._model, self.replica
        parameters = replica.parameters.values()
        addresses = [tensor.data_ptr() for tensor in (*parameters, *replica.buffers.values())]
        state = live.state.revision, addresses, live.modes.flags(), self.computes_loss
        if not training:
            return state
        trained = [(param.requires_grad, has_gradient_hooks(param)) for param in parameters]
        return *state, trained, replica.flat_revision
