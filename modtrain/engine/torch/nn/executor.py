"""A `torch.nn.Module` on one device, at one shape."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from .... import random
from ...._torch_private import has_plain_tables, has_saved_tensors_hooks
from ....symbol.lowering import Program
from ...network import NetworkEngine
from ...network_executor import NetworkExecutor
from ...outputs import named_outputs, with_arrays
from ...shape_plan import ShapePlan
from ..executor import TorchExecutor
from ..runners.base import Ineligible, Tensors
from ..runners.eager import CapturableRunner
from ..runners.policy import STREAK, Speedups
from .guards import ChangesPython
from .live import LiveModel
from .replica import ModelReplica
from .runners import ModelRunner, Step
from .traced import GraphGradients, TracedRunner, TracedStep


class ModelExecutor(TorchExecutor, NetworkExecutor):
    """A graph of the model is replayed only in a step for which PyTorch's guards hold."""

    engine: NetworkEngine
    replica: ModelReplica
    runs_users_code = True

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
        self._traced: dict[bool, TracedStep] = {}
        self._arrays: Tensors = ()
        self._tree_streaks: dict[bool, tuple[list[list[int]], int]] = {
            False: ([], 0),
            True: ([], 0),
        }
        self._lends_gradients = True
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
        if self._has_activations and self._latest is not self.phases[True].uncaptured:
            self._traced[True].check_saved()
        super().backward(grads)  # type: ignore[arg-type]
        if self._latest is not self.phases[True].uncaptured:
            own: Mapping[str, Tensor] = self._graph_gradients()
            if not self._lends_gradients:
                self.replica.launches.flush()
                own = {name: grad.clone() for name, grad in own.items()}
            self.replica.take_gradients(own)
        self._end_backward(self.input_grads)

    def skip_backward(self) -> None:
        self._end_backward({})

    def _end_backward(self, input_grads: Mapping[str, Tensor]) -> None:
        scale = self.replica.loss_scale if self.engine.scales_loss else None
        self.replica.end_backward(scale)
        if scale is not None:
            for grad in input_grads.values():
                grad.div_(scale)

    def state_dict(self) -> Any:
        state = super().state_dict()
        return [*state, *self._tree_streaks.values()] if self.plan.trees else state

    def load_state_dict(self, state: Any) -> None:
        super().load_state_dict(state[:2])
        for training, (shapes, streak) in zip(self.phases, state[2:], strict=False):
            self._tree_streaks[training] = list(map(list, shapes)), streak

    def _choose_runner(self, training: bool) -> None:
        for step in self._steps.values():
            step.with_loss = self.computes_loss
        super()._choose_runner(training)

    def _find_detour(self, training: bool) -> str:
        if training and has_saved_tensors_hooks():
            return "the step runs within the caller's saved_tensors_hooks"
        if (detour := super()._find_detour(training)) or not self.plan.trees:
            return detour
        shapes = [list(tensor.shape) for tensor in self._steps[training].tree_tensors()]
        before, streak = self._tree_streaks[training]
        self._tree_streaks[training] = shapes, (streak := streak + 1 if shapes == before else 1)
        if streak < STREAK and self._tuning.compile == "auto":
            return f"the batch's arrays have not had the same shapes {STREAK} times in a row"
        return ""

    def _load_graph(self, training: bool) -> bool:
        traced, policy = self._traced[training], self.phases[training].policy
        inputs = None if training and self.replica.has_gradient_hooks else traced.inputs()
        if inputs is None or ((moved := traced.moved(inputs)) and not traced.follow(moved)):
            del self._traced[training]
            policy.invalidate()
            return False
        if training and self._lends_gradients:
            self.replica.keep_gradients(gradients := self._graph_gradients())
            self._lends_gradients = not gradients.are_held
            if not self._lends_gradients:
                return False  # The script keeps this graph's memory, and the next lends none.
        if not moved:
            traced.load(inputs)
            traced.note_saved(inputs)
        return not moved

    def _graph_gradients(self) -> GraphGradients:
        return self.phases[True].runner.source.gradients  # type: ignore[attr-defined]

    def _take(self, arrays: Tensors, training: bool) -> None:
        if arrays is self._arrays and self.results:  # A graph's never move.
            if self._converted and self.is_graphed:
                self.launch(tuple(t.data_ptr() for t, _ in self._converted), self._refresh_results)
            else:
                self._refresh_results()
        else:
            self.replica.launches.flush()
            self._arrays = arrays
            is_plain = self._latest is self.phases[training].uncaptured
            source = self._steps[training] if is_plain else self._traced[training].guarded
            returned, term = with_arrays(source.skeleton, arrays)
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
        return TracedRunner(self._traced[training], function)

    def _compiled_graph(self, training: bool) -> AbstractContextManager[Callable[..., Any]]:
        return self._compiling(training, self._traced[training].guarded.graph.forward)

    def _graph(self, training: bool, speedups: Speedups, attempt: Callable[..., Any]) -> Any:
        graph = super()._graph(training, speedups, attempt)
        graph.source.gradients.note_holders()
        return graph

    def _compile(self, training: bool) -> None:
        # Code that breaks the graph, or has effects on Python, is seldom faster for it.
        if self._tuning.compile is True or training in self._traced:
            super()._compile(training)

    def _graph_function(self, training: bool) -> Callable[..., Any]:
        policy, known = self.phases[training].policy, self._traced.pop(training, None)
        try:
            self._check_gradients(training)
            if known is not None and (inputs := known.inputs()) is not None:
                known.bind(inputs)
            else:
                known = self._trace(training)
        except Ineligible as error:
            policy.refuse(str(error))
            raise Ineligible from None  # The policy tells why, for as long as it holds.
        if not policy.note_graph(known.guarded.fingerprint):
            raise Ineligible
        self._traced[training] = known
        return known.guarded.graph

    def _check_gradients(self, training: bool) -> None:
        if training and self.replica.has_gradient_hooks:
            raise Ineligible("a parameter has a gradient hook, which a graph would not call")
        # A graph would give gradients to the layers behind an output that the loss leaves out.
        engine = self.engine
        if training and engine.gathers_loss and self.has_labels and len(engine.output_names) > 1:
            raise Ineligible("the loss gathers several outputs, as it has no loss_weight")

    def _trace(self, training: bool) -> TracedStep:
        step, phase = self._steps[training], self.phases[training]
        try:
            return TracedStep(step)
        except ChangesPython:
            if not phase.policy.had_graph:
                raise
        # The run that this one resumes had filled the model's caches, in its eager steps.
        buffers = [(buffer, buffer.clone()) for buffer in self.replica.buffers.values()]
        drawn = random.get_state()
        self._eager(training, self.programs[training].function).forward()
        random.set_state(drawn)
        for buffer, values in buffers:
            buffer.data.copy_(values)
        return TracedStep(step)
