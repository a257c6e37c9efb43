"""One shape on one device, which moves to a faster runner when its policy says so."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch

from ... import _cuda
from ..._sync_batch_norm import sharing
from ...errors import CallOrderError
from ...symbol.lowering import Program
from ..base import Capture, DeviceExecutor, Engine, ExecutionMode, needs_out_grads
from ..replica import Replica
from ..shape_plan import ShapePlan
from .cpu_graph.graph import CpuGraph, trace
from .cpu_graph.kernels.build import is_supported
from .cpu_graph.kernels.fusion import share_of_kernels, with_kernels
from .cpu_graph.runner import CpuGraphRunner
from .runners.base import Ineligible, Runner
from .runners.cuda_graph import CudaGraphRunner, graph_bytes
from .runners.eager import CapturableRunner, EagerRunner
from .runners.policy import BUCKET_ACTIVATIONS, Policy, Speedups, is_worth_replaying
from .tuning import Tuning

T = TypeVar("T")


@dataclass
class Phase:
    """How an executor runs in training, or how in inference."""

    policy: Policy
    runner: Runner
    uncaptured: CapturableRunner
    compiled: Callable[..., Any] | None = None
    obstacles: list[str] = field(default_factory=list)
    """Why `runner` lacks some of the speed-ups that the policy chose."""


class TorchExecutor(DeviceExecutor):
    """Whatever is kept for each phase is keyed by whether that is training."""

    def __init__(
        self,
        engine: Engine,
        tuning: Tuning,
        replica: Replica,
        plan: ShapePlan,
        grad_req: Mapping[str, str],
        usual: bool,
    ) -> None:
        super().__init__(engine, replica, plan, grad_req)
        self._tuning, self._device_type = tuning, replica.device.type
        self.autotunes = usual  # For each new size of image, it would cost more than it gains.
        self._on_gpu = replica.device.type == "cuda"
        self.programs = {training: self._program(training) for training in (False, True)}
        # Buckets get no kernels, which round differently: a resumed run may capture other buckets.
        has_kernels = (
            engine.bucket_budget is None and tuning.dtype is torch.float32 and is_supported()
        )
        has_kernels &= engine.channels_last or is_worth_replaying(plan.activations)
        self.phases: dict[bool, Phase] = {}
        for training, program in self.programs.items():
            compile = not program.runs_on_host and tuning.compile
            policy = Policy(compile, self._on_gpu, plan.activations, usual, has_kernels)
            eager = self._eager(training, program.function)
            self.phases[training] = Phase(policy, eager, eager)
        self._latest: Runner | None = None
        self._was_training: bool | None = None
        self._in_autocast = self._is_synced = self._has_activations = self._is_chosen = False

    @abstractmethod
    def _program(self, training: bool) -> Program: ...

    def forward(self, is_train: bool = False) -> None:
        with _cuda.running(self.replica.device, autotune=self.autotunes):
            if not self._is_chosen:
                self._choose_runner(is_train)
            assert self._latest is not None
            self._is_chosen = False
            self._take(self._latest.forward(), is_train)
        self._has_activations = is_train

    def forward_is_self_contained(self, is_train: bool) -> bool:
        self._choose_runner(is_train)
        self._is_chosen = True
        if isinstance(self._latest, CpuGraphRunner):
            return not self._latest.is_random
        program, is_compiled = self.programs[is_train], self.phases[is_train].compiled is not None
        return not (program.is_random or program.runs_on_host or is_compiled)

    def backward_is_self_contained(self) -> bool:
        if isinstance(self._latest, CpuGraphRunner):
            return self._has_activations and not self._latest.is_random
        is_plain = not self.programs[True].runs_on_host and self.phases[True].compiled is None
        return self._has_activations and is_plain

    def check_backward(self, has_out_grads: bool) -> None:
        program = self.programs[True]
        if not has_out_grads and any(program.needs_out_grad):
            raise needs_out_grads(self.engine)
        if not self._has_activations and program.is_random:
            raise CallOrderError(
                "this model may draw random numbers, so each backward() needs its own forward()"
            )

    def backward(self, out_grads: Sequence[torch.Tensor] | None = None) -> None:
        self.check_backward(bool(out_grads))
        with _cuda.running(self.replica.device, autotune=self.autotunes):
            if not self._has_activations:
                # A backward pass frees the activations as it goes, so a second recomputes them.
                phase = self.phases[True]
                self._switch_to(runner := phase.uncaptured if self._is_synced else phase.runner)
                self._was_training = True
                runner.forward()
            assert self._latest is not None
            self._has_activations = False
            self._latest.backward(out_grads or (), self.replica.sink)

    @property
    def execution_mode(self) -> ExecutionMode:
        training = self._was_training is None or self._was_training
        phase = self.phases[training]
        policy, runner = copy(phase.policy), phase.runner
        used = Speedups(
            compiled=phase.compiled is not None and not isinstance(runner, CpuGraphRunner),
            captured=runner is not phase.uncaptured,
            with_kernels=isinstance(runner, CpuGraphRunner) and runner.has_kernels,
        )
        if self._was_training is None:
            used = policy.count_step() or used
        if self.engine.shard_workers is not None:
            reason = "the model is sharded: compile its layers before fully_shard"
        elif self._tuning.compile is False:
            reason = "the module has compile=False"
        elif self.programs[training].runs_on_host:
            reason = "an operator runs Python"
        elif self._in_autocast:
            used = Speedups(compiled=phase.compiled is not None)
            reason = "the step runs within the caller's torch.autocast"
        elif self._is_synced:
            used, reason = Speedups(), "the devices meet at each synchronised BatchNorm"
        else:
            reason = "; ".join(filter(None, [*phase.obstacles, policy.explain(used)]))
        name = "compiled" if used.compiled else "eager"
        if used.captured:
            name = "cuda_graph" if self._on_gpu else "cpu_graph"
        return ExecutionMode(name, reason, used.compiled, used.with_kernels)

    @property
    def is_graphed(self) -> bool:
        return isinstance(self._latest, CudaGraphRunner)

    def side_graph(self, key: Hashable, make: Callable[[Capture], T]) -> T | None:
        assert isinstance(self._latest, CudaGraphRunner)
        return self._latest.side_graph(key, make)

    def free_activations(self) -> None:
        self._switch_to(None)
        for phase in self.phases.values():
            phase.policy.interrupt()

    def release(self) -> None:
        super().release()
        self._switch_to(None)

    def state_dict(self) -> Any:
        # A faster mode may round differently, so a resumed run has to enter it at the same step.
        return [phase.policy.state_dict() for phase in self.phases.values()]

    def load_state_dict(self, state: Any) -> None:
        for phase, own in zip(self.phases.values(), state, strict=True):
            phase.policy.load_state_dict(*own)

    def _choose_runner(self, training: bool) -> None:
        """Count a step, and make the runner for it the `_latest`."""
        phase = self.phases[training]
        # A graph has the types that it was captured with, and meets no other device on its way.
        self._in_autocast = torch.is_autocast_enabled(self._device_type)
        self._is_synced = sharing.get() is not None
        is_plain = self._in_autocast or self._is_synced
        if not is_plain and (speedups := phase.policy.count_step()):
            self._switch_to(None)
            # Or what is made here could not be written to outside the caller's mode.
            with torch.inference_mode(False):
                self._set_up(speedups, training)
        if self._is_synced and phase.compiled is not None:
            phase.compiled = None
            phase.uncaptured = self._eager(training, self.programs[training].function)
        runner = phase.uncaptured if is_plain else phase.runner
        if runner is not self._latest:
            self._switch_to(runner)
            self._was_training = training

    def _switch_to(self, runner: Runner | None) -> None:
        if self._latest is not None:
            self._latest.release()
        self._latest, self._has_activations, self._is_chosen = runner, False, False

    def _take(self, arrays: Sequence[torch.Tensor], training: bool) -> None:
        """What a runner's `forward` gave."""
        self.results = arrays

    def _capturable(self, training: bool, function: Callable[..., Any]) -> CapturableRunner:
        """A new runner for a graph to be made of."""
        return self._eager(training, function)

    def _eager(self, training: bool, function: Callable[..., Any]) -> CapturableRunner:
        return EagerRunner(
            self.programs[training],
            function,
            {**self.arguments, **self.replica.aux},
            self.gradients if training else {},
            self.grad_req,
            self.replica.device,
            self._tuning.dtype,
            self.replica.loss_scale if self.engine.scales_loss else None,
        )

    def _set_up(self, speedups: Speedups, training: bool) -> None:
        """Go on with as many of `speedups` as can be had."""
        phase, graph = self.phases[training], None
        phase.runner, phase.obstacles = phase.uncaptured, []
        attempt = partial(self._tuning.attempt, note=phase.obstacles.append)
        # A CPU graph that is worth replaying beats what the compiler makes.
        if speedups.captured and not self._on_gpu:
            graph = attempt("CPU graphs", lambda: self._cpu_graph(training, speedups, attempt))
        if speedups.compiled and graph is None and phase.compiled is None:
            attempt("torch.compile", lambda: self._compile(training))
        if speedups.captured and self._on_gpu:
            graph = attempt("CUDA graphs", lambda: self._cuda_graph(training))
        phase.runner = graph or phase.uncaptured

    def _cpu_graph(self, training: bool, speedups: Speedups, attempt: Callable[..., Any]) -> Runner:
        budget = self.engine.bucket_budget
        if budget and not budget.may_capture(self, training, BUCKET_ACTIVATIONS):
            raise Ineligible("the graphs of other buckets have used up the memory budget")
        self._check_capturable()
        graph = self._trace(eager := self._capturable(training, self.programs[training].function))
        if speedups.with_kernels:
            graph = attempt("its own CPU kernels", partial(with_kernels, graph)) or graph
        if not is_worth_replaying(self.plan.activations, share_of_kernels(graph)):
            raise Ineligible("the step is too large to gain from a CPU graph without the kernels")
        return CpuGraphRunner(eager, graph)

    def _cuda_graph(self, training: bool) -> Runner:
        self._check_capturable()
        function = self.programs[training].function
        # New runners, whose leaves autograd has not yet seen on another stream.
        captured = self._capturable(training, self.phases[training].compiled or function)
        with (plain := self._capturable(training, function)).dry_run():
            size = graph_bytes("a step", plain.run_once, plain.device)
        return CudaGraphRunner(captured, size, self._tuning.attempt)

    def _compile(self, training: bool) -> None:
        engine, tuning, device = self.engine, self._tuning, self.replica.device
        devices = {replica.device for replica in engine.replicas if replica.device.type == "cuda"}
        gpus = len(devices) if self._on_gpu else 0
        tuning.check_compilable(gpus)
        if engine.bucket_budget and not engine.bucket_budget.may_compile(engine.bucket):
            raise Ineligible("only the first few buckets are compiled")
        shapes = tuple(self.plan.inputs.items()), tuple(self.grad_req)
        with tuning.compiling(training, shapes, device, gpus) as function:
            (runner := self._eager(training, function)).warm_up()
        self.phases[training].uncaptured, self.phases[training].compiled = runner, function

    def _check_capturable(self) -> None:
        """Raise `Ineligible` if the model's Python may do otherwise in another step."""

    def _trace(self, eager: CapturableRunner) -> CpuGraph:
        return trace(eager)
