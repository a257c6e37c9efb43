"""The passes of a `torch.nn.Module` on one device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ...symbol.lowering import Program
from ..plan import Plan
from ..replica import Replica
from .executor import TorchExecutor
from .loan import Loan
from .losses import in_range
from .modes import lone_values_normalised
from .policy import Form
from .static import Settings, static_settings
from .step import Gradients, Step, Tensors
from .tape.calls import Tape
from .tape.recording import DependsOnValues, record
from .trial import without_trace

if TYPE_CHECKING:
    from .network import TorchNetworkEngine


class NetworkExecutor(TorchExecutor):
    engine: TorchNetworkEngine

    def __init__(
        self,
        engine: TorchNetworkEngine,
        replica: Replica,
        plan: Plan,
        grad_req: Mapping[str, str],
        usual: bool,
    ) -> None:
        self._settings: Settings | None = None
        self._captured_at: tuple[Any, ...] = ()
        super().__init__(engine, replica, plan, grad_req, usual)

    def forward(self, is_train: bool = False) -> None:
        if self._settings is not None and (
            self._settings.have_changed() or self._captured_at != self._model_state()
        ):
            self._settings = None
            self._steps = dict(self._uncaptured)
            for policy in self._policies.values():
                policy.outdate()
        super().forward(is_train)
        if self.term is not None:
            *self.results, self.term.value = self.results

    def _program(self, training: bool) -> Program:
        engine = self.engine
        self.term = self.term or engine.loss_term(self.plan, self.inputs)
        count, term = len(engine.output_names), self.term
        return Program(
            inputs=(*self.inputs, *self.replica.params),
            function=engine.function(with_loss=term is not None),
            running=(),
            needs_out_grad=(term is None,) * count,
            is_random=True,
            runs_on_host=False,
        )

    def _step(self, training: bool, function: Callable[..., Any]) -> Step:
        return NetworkStep(self, training, function, *self._step_arguments(training))

    def _may_capture(self, training: bool) -> bool:
        if not super()._may_capture(training):
            return False
        model, loss = self.engine.model, self.engine.loss
        self._settings = self._settings or static_settings(model, loss and loss.function)
        self._captured_at = self._model_state()
        return self._settings is not None

    def _record(self, step: Step) -> Tape | None:
        try:
            return record(step, wary=True)
        except DependsOnValues:
            return None

    def _model_state(self) -> tuple[Any, ...]:
        return self.engine.revision, self.engine.modes.resting()

    def _take(self, form: Form, training: bool) -> None:
        with _undone(self.engine, self.replica, self.inputs):
            super()._take(form, training)


class NetworkStep(Step):
    """A step during which the model holds the executor's tensors."""

    def __init__(
        self, executor: NetworkExecutor, training: bool, function: Callable[..., Any], *others: Any
    ) -> None:
        engine, term, inputs = executor.engine, executor.term, len(executor.inputs)
        names = list(executor.inputs)
        guarded = [(names.index(label.name), label) for label in executor.plan.loss_indices]

        def call(*tensors: Tensor) -> tuple[Tensors, Tensors, Tensors, Tensors]:
            given = list(tensors[:inputs])
            for position, label in guarded:
                given[position] = in_range(given[position], label)
            outputs = function(*given)
            if term is None or not training:
                return outputs, (), (), ()
            return outputs, outputs[-1:], (term.share,), ()

        program = executor.programs[training]
        super().__init__(program, call, *others)
        self._engine, self._training = engine, training
        self._replica, self._inputs = executor.replica, executor.inputs
        tensors = dict(zip(program.inputs, self._arguments, strict=True))
        tensors |= {name: state.data for name, state in executor.replica.aux.items()}
        self._loan = Loan(engine.inventory, tensors, engine.constants(self.device))
        self._has_one_row = training and executor.plan.batch_rows == 1

    def forward(self) -> list[Tensor]:
        with self._loan, self._engine.modes.switched(self._training):
            if not self._has_one_row:
                return super().forward()
            with lone_values_normalised(self._engine.model):
                return super().forward()

    def differentiate(self, out_grads: Tensors) -> tuple[Gradients, Tensors]:
        # Activation checkpointing runs parts of the model again.
        with self._loan, self._engine.modes.switched(self._training):
            grads, statistics = super().differentiate(out_grads)
        return [g.to_dense() if g is not None and g.is_sparse else g for g in grads], statistics

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        with _undone(self._engine, self._replica, self._inputs), super().leaving_no_trace():
            yield


@contextmanager
def _undone(
    engine: TorchNetworkEngine, replica: Replica, inputs: Mapping[str, Tensor]
) -> Iterator[None]:
    """Take back what passes do within `with`. A model may write to any tensor that it is given."""
    constants = engine.constants(replica.device)
    held = dict(constants)
    tensors = [replica.params.flat, replica.aux.flat, *inputs.values(), *held.values()]
    before = [tensor.clone() for tensor in tensors]
    try:
        with without_trace(engine.model, engine.criterion):
            yield
    finally:
        constants.update(held)
        for tensor, values in zip(tensors, before, strict=True):
            tensor.copy_(values)
