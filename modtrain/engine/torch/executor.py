"""One shape on one device, which moves to a faster runner when its policy says so."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch

from ... import _cuda
from ..._sync_batch_norm import sharing
from ...errors import CallOrderError
from ...symbol.lowering import Program
from ..base import Capture, DeviceExecutor, Engine, ExecutionMode, needs_out_grads
from ..replica import Replica
from ..shape_plan import ShapePlan
from .cpu_graph.graph import trace
from .cpu_graph.kernels.build import is_supported
from .cpu_graph.kernels.fusion import with_kernels
from .cpu_graph.runner import CpuGraphRunner
from .runners.base import DependsOnValues, Ineligible, Runner
from .runners.cuda_graph import CudaGraphRunner, graph_bytes
from .runners.eager import CapturableRunner, EagerRunner
from .runners.policy import BUCKET_ACTIVATIONS, Policy, Speedups
from .tuning import Tuning

T = TypeVar("T")

_SYNCED = "the devices meet at each synchronised BatchNorm"


@dataclass
class Phase:
    """How an executor runs in training, or how in inference."""

    policy: Policy
    runner: Runner
    uncaptured: CapturableRunner
    compiled: Callable[..., Any] | None = None
    """What `uncaptured` runs, if that is `torch.compile`'s."""
    is_graph_compiled: bool = False
    obstacles: list[str] = field(default_factory=list)
    """Why `runner` lacks some of the speed-ups that the policy chose."""


class TorchExecutor(DeviceExecutor):
    """Whatever is kept for each phase is keyed by whether that is training."""

    runs_users_code: ClassVar[bool] = False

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
            engine.bucket_budget is None and tuning.dtype is not torch.float16 and is_supported()
        )
        self.phases: dict[bool, Phase] = {}
        for training, program in self.programs.items():
            compile = not program.runs_on_host and tuning.compile
            policy = Policy(
                compile, self._on_gpu, self.work, usual, has_kernels, self.runs_users_code
            )
            eager = self._eager(training, program.function)
            self.phases[training] = Phase(policy, eager, eager)
        self._latest: Runner | None = None
        self._was_training: bool | None = None
        self._detour = ""
        """Why the last pass took no graph, whatever its policy had chosen."""
        self._has_activations = self._is_chosen = False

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
        if not has_out_grads and any(self.needs_out_grad or program.needs_out_grad):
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
                self._switch_to(runner := self._runner_of(True))
                self._was_training = True
                runner.forward()
            assert self._latest is not None
            self._has_activations = False
            self._latest.backward(out_grads or (), self.replica.sink)

    @property
    def execution_mode(self) -> ExecutionMode:
        training = self._was_training is None or self._was_training
        phase = self.phases[training]
        policy, runner = copy(phase.policy), self._runner_of(training)
        is_captured = runner is not phase.uncaptured
        used = Speedups(
            compiled=phase.is_graph_compiled if is_captured else phase.compiled is not None,
            captured=is_captured,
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
        elif self._detour:
            reason = self._detour
        else:
            reason = "; ".join(filter(None, [*phase.obstacles, policy.explain(used)]))
        name = "compiled" if used.compiled else "eager"
        if used.captured:
            name = "cuda_graph" if self._on_gpu else "cpu_graph"
        return ExecutionMode(name, reason, used.compiled, used.with_kernels)

    @property
    def is_graphed(self) -> bool:
        return isinstance(self._latest, CudaGraphRunner)

    @property
    def is_short(self) -> bool:
        return isinstance(self._latest, CudaGraphRunner) and self._latest.is_short

    def launch(self, key: Hashable, work: Callable[[], Any]) -> None:
        assert isinstance(self._latest, CudaGraphRunner)
        self._latest.launch(key, work)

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
        policy, self._detour = phase.policy, self._find_detour(training)
        if not self._detour:
            is_new = policy.count_step() is not None
            has_graph = phase.runner is not phase.uncaptured
            if (has_graph and not self._load_graph(training)) or is_new:
                self._switch_to(None)
                # Or what is made here could not be written to outside the caller's mode.
                with torch.inference_mode(False):
                    self._set_up(policy.chosen, training)
        elif self._detour is _SYNCED and phase.compiled is not None:
            phase.compiled = None
            phase.runner = phase.uncaptured = self._eager(
                training, self.programs[training].function
            )
        if (runner := self._runner_of(training)) is not self._latest:
            self._switch_to(runner)
            self._was_training = training

    def _find_detour(self, training: bool) -> str:
        """A graph has the types that it was captured with, and meets no other device on its way."""
        if sharing.get() is not None:
            return _SYNCED
        if torch.is_autocast_enabled(self._device_type):
            return "the step runs within the caller's torch.autocast"
        return "PyTorch's anomaly detection is on" if torch.is_anomaly_enabled() else ""

    def _runner_of(self, training: bool) -> Runner:
        phase = self.phases[training]
        return phase.uncaptured if self._detour else phase.runner

    def _load_graph(self, training: bool) -> bool:
        """Get the graph ready for a pass, and tell whether it still holds."""
        return True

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
        phase.runner, phase.obstacles, phase.is_graph_compiled = phase.uncaptured, [], False
        attempt = partial(self._tuning.attempt, note=phase.obstacles.append)
        if speedups.captured:
            kind = "CUDA graphs" if self._on_gpu else "CPU graphs"
            graph = attempt(kind, lambda: self._graph(training, speedups, attempt))
        if speedups.compiled and graph is None and phase.compiled is None:
            attempt("torch.compile", lambda: self._compile(training))
        phase.runner = graph or phase.uncaptured

    def _graph(self, training: bool, speedups: Speedups, attempt: Callable[..., Any]) -> Any:
        return (self._cuda_graph if self._on_gpu else self._cpu_graph)(training, speedups, attempt)

    def _cpu_graph(self, training: bool, speedups: Speedups, attempt: Callable[..., Any]) -> Runner:
        budget = self.engine.bucket_budget
        if budget and not budget.may_capture(self, training, BUCKET_ACTIVATIONS):
            raise Ineligible("the graphs of other buckets have used up the memory budget")
        eager = self._capturable(training, self._graph_function(training))
        try:
            graph = trace(eager)
        except DependsOnValues as error:
            raise Ineligible(f"a step cannot be captured: {error}") from None
        if speedups.with_kernels:
            graph = attempt("its own CPU kernels", partial(with_kernels, graph)) or graph
        return CpuGraphRunner(eager, graph)

    def _cuda_graph(
        self, training: bool, speedups: Speedups, attempt: Callable[..., Any]
    ) -> Runner:
        def compile() -> Callable[..., Any]:
            with self._compiled_graph(training) as compiled:
                self._capturable(training, compiled).warm_up()
            return compiled

        function = self._graph_function(training)
        with (plain := self._capturable(training, function)).dry_run():
            size = graph_bytes("a step", plain.run_once, plain.device)
        if speedups.compiled and (compiled := attempt("torch.compile", compile)):
            function, self.phases[training].is_graph_compiled = compiled, True
        # A new runner, whose leaves autograd has not yet seen on another stream.
        captured = self._capturable(training, function)
        return CudaGraphRunner(captured, size, self.replica.launches, self._tuning.attempt)

    def _graph_function(self, training: bool) -> Callable[..., Any]:
        """What a graph is to be made of, unless the model is `Ineligible`."""
        return self.programs[training].function

    def _compiled_graph(self, training: bool) -> AbstractContextManager[Callable[..., Any]]:
        """That compiled, to be called first within `with`."""
        return self._compiling(training)

    def _compile(self, training: bool) -> None:
        with self._compiling(training) as function:
            (runner := self._eager(training, function)).warm_up()
        self.phases[training].uncaptured, self.phases[training].compiled = runner, function

    def _compiling(
        self, training: bool, graph: Callable[..., Any] | None = None
    ) -> AbstractContextManager[Callable[..., Any]]:
        engine, tuning = self.engine, self._tuning
        devices = {replica.device for replica in engine.replicas if replica.device.type == "cuda"}
        gpus = len(devices) if self._on_gpu else 0
        tuning.check_compilable(gpus)
        if engine.bucket_budget and not engine.bucket_budget.may_compile(engine.bucket):
            raise Ineligible("only the first few buckets are compiled")
        shapes = tuple(self.plan.inputs.items()), tuple(self.grad_req)
        return tuning.compiling(training, shapes, self.replica.device, gpus, graph)
