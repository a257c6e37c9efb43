"""One shape on one device, which moves to a faster step once it has earned one."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch

from ... import _cuda
from ...errors import CallOrderError
from ...symbol.lowering import Program
from ..base import Capture, Executor, needs_out_grads
from ..plan import Plan
from ..replica import Replica
from .cuda_graph import GraphedStep, graphed
from .kernels.rewrite import share_of_kernels, with_kernels
from .policy import RECORDED_IN_ALL, Form, Policy, Work, is_worth_replaying
from .step import Step
from .tape.calls import Tape
from .tape.recording import record
from .tape.replay import ReplayedStep

T = TypeVar("T")

AnyStep = Step | GraphedStep | ReplayedStep


class TorchExecutor(Executor):
    engine: Any
    """An `Engine` with `Tuning`."""

    def __init__(
        self, engine: Any, replica: Replica, plan: Plan, grad_req: Mapping[str, str], usual: bool
    ) -> None:
        super().__init__(engine, replica, plan, grad_req)
        self.programs = {mode: self._program(mode) for mode in (False, True)}
        # A resumed run may give its tapes to other buckets, so theirs must not round differently.
        has_kernels = engine.allowance is None and engine.has_kernels(plan.activations)
        work = Work(replica.device, plan.activations, usual, has_kernels)
        self._policies = {
            mode: Policy(not program.runs_on_host and engine.compile, work)
            for mode, program in self.programs.items()
        }
        self._device_type, self._is_usual = replica.device.type, usual
        self._compiled: dict[bool, Callable[..., Any]] = {}
        self._uncaptured = {mode: self._plain_step(mode) for mode in self.programs}
        self._steps: dict[bool, AnyStep] = dict(self._uncaptured)
        self._latest: AnyStep | None = None
        self._has_activations = False

    @abstractmethod
    def _program(self, training: bool) -> Program: ...

    def forward(self, is_train: bool = False) -> None:
        # Tuning for each new size of image would cost more than it gains.
        with _cuda.running(self.replica.device, autotune=self._is_usual):
            self._forward(is_train)

    def backward(self, out_grads: Sequence[torch.Tensor] | None = None) -> None:
        with _cuda.running(self.replica.device, autotune=self._is_usual):
            self._backward(out_grads)

    @property
    def is_graphed(self) -> bool:
        return isinstance(self._latest, GraphedStep)

    def side_graph(self, key: Hashable, make: Callable[[Capture], T]) -> T | None:
        assert isinstance(self._latest, GraphedStep)
        return self._latest.side_graph(key, make)

    def free_activations(self) -> None:
        self._let_go()
        for policy in self._policies.values():
            policy.interrupt()

    def release(self) -> None:
        super().release()
        self._let_go()

    def state_dict(self) -> Any:
        # A faster form may round differently, so a resumed run has to take it at the same step.
        return [policy.progress() for policy in self._policies.values()]

    def load_state_dict(self, state: Any) -> None:
        for policy, own in zip(self._policies.values(), state, strict=True):
            policy.resume(*own)

    def _forward(self, is_train: bool) -> None:
        if torch.is_autocast_enabled(self._device_type):
            # A captured step has the types that it was captured with.
            step: AnyStep = self._uncaptured[is_train]
        else:
            if form := self._policies[is_train].count_step():
                self._let_go()
                # Or what is made here could not be written to outside the caller's mode.
                with torch.inference_mode(False):
                    self._take(form, is_train)
            step = self._steps[is_train]
        if step is not self._latest:
            self._let_go()
            self._latest = step
        self.results = step.forward()
        self._has_activations = is_train

    def _backward(self, out_grads: Sequence[torch.Tensor] | None) -> None:
        program = self.programs[True]
        if not out_grads and any(program.needs_out_grad):
            raise needs_out_grads(self.engine)
        if not self._has_activations:
            # A backward pass frees the activations as it goes, so a second has to recompute them.
            if program.is_random:
                raise CallOrderError(
                    "this model may draw random numbers, so each backward() needs its own forward()"
                )
            self._let_go()
            self._latest = self._steps[True]
            self._latest.forward()
        assert self._latest is not None
        self._has_activations = False
        self._latest.backward(out_grads or ())

    def _step(self, training: bool, function: Callable[..., Any]) -> Step:
        return Step(self.programs[training], function, *self._step_arguments(training))

    def _step_arguments(self, training: bool) -> tuple[Any, ...]:
        return (
            {**self.arguments, **self.replica.aux},
            self.gradients if training else {},
            self.grad_req,
            self.replica.device,
            self.engine.dtype,
            self.replica.loss_scale if self.engine.scales_loss else None,
        )

    def _plain_step(self, training: bool) -> Step:
        return self._step(training, self.programs[training].function)

    def _may_capture(self, training: bool) -> bool:
        # On a GPU, all graphs share one budget of memory, whatever their bucket.
        allowance = self.engine.allowance if self._device_type == "cpu" else None
        return allowance is None or allowance.may_capture(self, training, RECORDED_IN_ALL)

    def _record(self, step: Step) -> Tape | None:
        """None for a step that a replay would get wrong."""
        return record(step)

    def _let_go(self) -> None:
        if self._latest is not None:
            self._latest.release()
        self._latest, self._has_activations = None, False

    def _take(self, form: Form, training: bool) -> None:
        """Go on in the fastest form that `form` allows, and that can be set up."""
        self._steps[training] = self._uncaptured[training]
        attempt, captures = self.engine.attempt, form.captured and self._may_capture(training)
        on_gpu, step = self._device_type == "cuda", None
        # A tape that is worth replaying beats what the compiler makes.
        if captures and not on_gpu:
            step = attempt("recorded steps", lambda: self._replayed(training, form.with_kernels))
        if step is None and form.compiled and self._may_compile():
            attempt("torch.compile", lambda: self._compile(training))
        if captures and on_gpu:
            step = attempt("CUDA graphs", lambda: self._graphed(training))
        self._steps[training] = step or self._uncaptured[training]

    def _graphed(self, training: bool) -> GraphedStep | None:
        # A new step, whose leaves autograd has not yet seen on another stream.
        function = self._compiled.get(training, self.programs[training].function)
        step, plain = self._step(training, function), self._plain_step(training)
        return graphed(step, plain, self.engine.attempt)

    def _replayed(self, training: bool, kernels: bool) -> ReplayedStep | None:
        step = self._plain_step(training)
        if (tape := self._record(step)) is None:
            return None
        if kernels:
            tape = self.engine.attempt("its own CPU kernels", partial(with_kernels, tape)) or tape
        is_worth_it = is_worth_replaying(self.plan.activations, share_of_kernels(tape))
        return ReplayedStep(step, tape) if is_worth_it else None

    def _may_compile(self) -> bool:
        if self._device_type == "cuda" and not self.engine.may_compile_for_gpus():
            return False
        allowance = self.engine.allowance
        return allowance is None or allowance.may_compile(self.engine.bucket)

    def _compile(self, training: bool) -> None:
        if training not in self._compiled:
            key = tuple(self.plan.inputs.values()), tuple(self.grad_req)
            has_loss = self.term is not None
            with self.engine.compiling(training, has_loss, key, self.replica.device) as function:
                (step := self._step(training, function)).rehearse()
            self._uncaptured[training] = step
            self._compiled[training] = function
