"""The engine of a `torch.nn.Module`, its executor and runner, and the named losses."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from types import FunctionType
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .... import _cuda
from ...._torch_private import uncompiled
from ....context import Context, torch_device
from ....symbol.labels import ClassLabel
from ....symbol.lowering import Program
from ....symbol.outline import Shape
from ...base import DeviceExecutor
from ...losses import LossSpec, class_axis
from ...network import LossProbe, NetworkEngine, ShapeProbe, TensorSpecs, named_outputs
from ...replica import Replica
from ...shape_plan import ShapePlan
from ..cpu_graph.graph import CpuGraph, trace
from ..executor import TorchExecutor
from ..runners.base import DependsOnValues, Ineligible, Tensors
from ..runners.eager import EagerRunner, Gradients
from ..runners.policy import Speedups
from ..tuning import Backend, Tuning
from .functional_call import FunctionalCall, LayerModes, lone_values_normalised
from .guards import ModuleGuards, make_guards
from .shape_probe import IndexFinder, check_reach, listing_layers, without_side_effects
from .state import ModuleState

T = TypeVar("T")


class TorchNetworkEngine(NetworkEngine):
    name = "torch"
    usual_class_axis = 1

    def __init__(
        self,
        model: nn.Module,
        loss: LossSpec | None,
        contexts: Sequence[Context],
        compile: bool | str,
        precision: str,
    ) -> None:
        if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
            raise TypeError(
                f"a Module spreads the work itself: pass the {type(model).__name__}'s .module, "
                "with context=[...] for devices and kvstore='dist_sync' for processes"
            )
        super().__init__(uncompiled(model), loss)
        self.channels_last = any(
            isinstance(layer, (nn.Conv2d, nn.ConvTranspose2d)) for layer in model.modules()
        )
        self.tuning = Tuning(compile, precision, self.compile_function)
        self.scales_loss = precision == "float16"
        self.criterion = _loss_function(loss) if loss else None
        self.modes = LayerModes(self.model)
        self.revision = 0
        """Counts the user's changes to the constants, of which a replay would hold old copies."""
        self._state: ModuleState | None = None
        self._constants: dict[torch.device, dict[str, Tensor]] = {}
        self._is_bound, self._contexts = False, contexts

    @property
    def state(self) -> ModuleState:
        assert self._state is not None
        return self._state

    def bind(
        self, replica: Replica, plan: ShapePlan, grad_req: Mapping[str, str], *, usual: bool
    ) -> DeviceExecutor:
        self._is_bound = True
        return NetworkExecutor(self, self.tuning, replica, plan, grad_req, usual)

    def own_values(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        params, aux = (
            {name: torch.atleast_1d(refs[0].tensor.detach()) for name, refs in kind.items()}
            for kind in (self.state.params, self.state.aux)
        )
        return params, aux

    def publish(self, params: Mapping[str, Tensor], aux: Mapping[str, Tensor]) -> None:
        self.edited()  # Or a constant that has changed would be stamped as known, unseen.
        for own, values in zip(self.own_values(), (params, aux), strict=True):
            for name, tensor in own.items():
                # Uncounted, so that another Module of this model takes equal values for no edit.
                tensor.data.copy_(values[name])
        self.state.stamp()

    def is_written(self) -> bool:
        return self.state.is_written()

    def edited(self) -> list[str]:
        self.state.check()
        self.modes.find_layers()
        edited = self.state.edited()
        if constants := [name for name in edited if name in self.state.constants]:
            self.revision += 1
            for device, held in self._constants.items():
                held |= {name: self._constant(name, device) for name in constants}
        return edited

    def frozen(self) -> list[str]:
        params = self.state.params.items()
        return [name for name, refs in params if not refs[0].tensor.requires_grad]

    def constants(self, device: torch.device) -> dict[str, Tensor]:
        if device not in self._constants:
            names = self.state.constants
            self._constants[device] = {name: self._constant(name, device) for name in names}
        return self._constants[device]

    def function(self, with_loss: bool) -> Callable[..., Any]:
        """From the data and the labels to the flat outputs, and after them any loss."""
        model, criterion, inputs = self.model, self.criterion, len(self.data_names)
        names = tuple(self.output_names)

        def run(*tensors: Tensor) -> list[Tensor]:
            returned = model(*tensors[:inputs])
            if isinstance(returned, Tensor):
                outputs = [returned]
            else:
                # A model may put out more in training, such as an auxiliary head's scores.
                found = dict(named_outputs(returned))
                keys = names if all(name in found for name in names) else list(found)[: len(names)]
                outputs = [found[key] for key in keys]
            outputs = [output if output.ndim else output[None] for output in outputs]
            if with_loss and criterion is not None:
                outputs.append(criterion(returned, *tensors[inputs:]).reshape(()))
            return outputs

        return run

    def compile_function(
        self, training: bool, with_loss: bool, backend: Backend | str
    ) -> Callable[..., Any]:
        run: Any = self.function(with_loss)
        # A code object of its own, as torch.compile allows each only a few specialisations.
        own = FunctionType(run.__code__.replace(), run.__globals__, closure=run.__closure__)
        return torch.compile(own, backend=backend, dynamic=False)

    def _constant(self, name: str, device: torch.device) -> Tensor:
        """A copy, which follows the weights to float32 if it has their type."""
        own = self.state.constants[name][0].tensor.detach()
        kinds = {refs[0].tensor.dtype for refs in self.state.params.values()}
        return own.to(device, torch.float32 if own.dtype in kinds else own.dtype, copy=True)

    def _probe_model(self, data: TensorSpecs) -> ShapeProbe:
        if self._state is None:
            if any(map(nn.parameter.is_lazy, [*self.model.parameters(), *self.model.buffers()])):
                with torch.no_grad(), self.modes.switched(False):
                    self.model(*(torch.zeros(s, dtype=t, device=self._home()) for s, t in data))
            self._state = ModuleState(self.model, self.loss and self.loss.function)
            self._state.warn_of_limits()

        def run(inputs: list[Tensor]) -> ShapeProbe:
            with listing_layers(self.model, self.state) as layers:
                outputs = dict(named_outputs(self.model(*inputs)))
            if not outputs:
                raise TypeError("the model returned no tensor")
            shapes = {name: tuple(output.shape) or (1,) for name, output in outputs.items()}
            return ShapeProbe(shapes, layers)

        return self._probe(run, False, data)

    def _probe_loss(self, data: TensorSpecs, labels: TensorSpecs) -> LossProbe:
        def run(inputs: list[Tensor]) -> tuple[Any, IndexFinder]:
            assert self.criterion is not None
            outputs, given = self.model(*inputs[: len(data)]), inputs[len(data) :]
            finder = IndexFinder(dict(zip(self.label_names, given, strict=True)))
            with finder.watching():
                return self.criterion(outputs, *given), finder

        value, finder = self._probe(run, True, data + labels)
        if not isinstance(value, Tensor):
            return LossProbe(None)
        check_reach(value, {name: s[0].tensor for name, s in self.state.params.items()})
        is_users = self.loss is not None and callable(self.loss.function)
        return LossProbe(tuple(value.shape), tuple(finder.found) if is_users else ())

    def _probe(self, run: Callable[[list[Tensor]], T], training: bool, inputs: TensorSpecs) -> T:
        """`run` where the model lies; or on the module's GPU, if its own code asks for one."""
        try:
            return self._probe_on(self._home(), run, training, inputs)
        except RuntimeError as error:
            if self._gpu in (None, self._home()) or "cuda" not in str(error):
                raise
        return self._probe_on(self._gpu, run, training, inputs)

    def _probe_on(
        self, device: Any, run: Callable[[list[Tensor]], T], training: bool, inputs: TensorSpecs
    ) -> T:
        """`run` on zeros, or else on ones, as the lengths of sequences have to be."""
        try:
            with self._probing(device, training, inputs, 0) as zeros:
                return run(zeros)
        except Exception as error:
            # `x.view(rows, -1)` takes only the plain layout.
            if self.channels_last and not self._is_bound and "view size" in str(error):
                self.channels_last = False
                return self._probe_on(device, run, training, inputs)
            with suppress(Exception), self._probing(device, training, inputs, 1) as ones:
                return run(ones)
            raise

    @contextmanager
    def _probing(
        self, device: torch.device, training: bool, inputs: TensorSpecs, fill: int
    ) -> Iterator[list[Tensor]]:
        """Tensors for `inputs`, while the model holds throwaway copies in the engine's layout."""
        params, aux = self.own_values()

        def empty(shape: Shape, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.empty_strided(shape, self.strides(shape), dtype=dtype, device=device)

        tensors = {name: empty((*own.shape,)).copy_(own) for name, own in (params | aux).items()}
        for name in params:
            tensors[name].requires_grad_(training)
        constants = {name: self._constant(name, device) for name in self.state.constants}
        with (
            _cuda.current(device if device.type == "cuda" else self._gpu or device),
            torch.set_grad_enabled(training),
            without_side_effects(self.model, self.criterion),
            FunctionalCall(self.state, tensors, constants),
            self.modes.switched(training),
        ):
            # A mask that hid every position would give NaN.
            yield [empty(s, t).fill_(0 if t is torch.bool else fill) for s, t in inputs]

    @property
    def _gpu(self) -> torch.device | None:
        """The module's first."""
        return next((torch_device(c) for c in self._contexts if c.device_type == "gpu"), None)

    def _home(self) -> torch.device:
        return next((param.device for param in self.model.parameters()), torch.device("cpu"))


class NetworkExecutor(TorchExecutor):
    engine: TorchNetworkEngine
    _guards: ModuleGuards | None = None
    _captured_at: tuple[Any, ...] = ()

    def forward(self, is_train: bool = False) -> None:
        if self._guards is not None and (
            self._guards.have_changed() or self._captured_at != self._model_state()
        ):
            self._guards = None
            for phase in self.phases.values():
                phase.runner = phase.uncaptured
                phase.policy.invalidate()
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

    def _eager(self, training: bool, function: Callable[..., Any]) -> EagerRunner:
        return NetworkRunner(self, training, function, *self._runner_arguments(training))

    def _check_capturable(self) -> None:
        model, loss = self.engine.model, self.engine.loss
        self._guards = self._guards or make_guards(model, loss and loss.function)
        self._captured_at = self._model_state()

    def _trace(self, eager: EagerRunner) -> CpuGraph:
        try:
            return trace(eager, strict=True)
        except DependsOnValues as error:
            raise Ineligible(f"a step cannot be captured: {error}") from None

    def _model_state(self) -> tuple[Any, ...]:
        return self.engine.revision, self.engine.modes.eval_layers()

    def _set_up(self, speedups: Speedups, training: bool) -> None:
        with _undone(self.engine, self.replica, self.inputs):
            super()._set_up(speedups, training)


class NetworkRunner(EagerRunner):
    """During its passes the model holds the executor's tensors."""

    def __init__(
        self, executor: NetworkExecutor, training: bool, function: Callable[..., Any], *others: Any
    ) -> None:
        engine, term, inputs = executor.engine, executor.term, len(executor.inputs)
        names = list(executor.inputs)
        guarded = [(names.index(label.name), label) for label in executor.plan.loss_indices]

        def call(*tensors: Tensor) -> tuple[Tensors, Tensors, Tensors, Tensors]:
            given = list(tensors[:inputs])
            for position, label in guarded:
                given[position] = _in_range(given[position], label)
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
        self._functional_call = FunctionalCall(engine.state, tensors, engine.constants(self.device))
        self._has_one_row = training and executor.plan.batch_rows == 1

    def forward(self) -> list[Tensor]:
        with self._functional_call, self._engine.modes.switched(self._training):
            if not self._has_one_row:
                return super().forward()
            with lone_values_normalised(self._engine.model):
                return super().forward()

    def differentiate(self, out_grads: Tensors) -> tuple[Gradients, Tensors]:
        # Activation checkpointing runs parts of the model again.
        with self._functional_call, self._engine.modes.switched(self._training):
            grads, statistics = super().differentiate(out_grads)
        return [g.to_dense() if g is not None and g.is_sparse else g for g in grads], statistics

    @contextmanager
    def dry_run(self) -> Iterator[None]:
        with _undone(self._engine, self._replica, self._inputs), super().dry_run():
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
        with without_side_effects(engine.model, engine.criterion):
            yield
    finally:
        constants.update(held)
        for tensor, values in zip(tensors, before, strict=True):
            tensor.copy_(values)


def _loss_function(loss: LossSpec) -> Callable[..., Any]:
    """`loss` as a function of a model's outputs and the labels."""
    if callable(loss.function):
        return loss.function

    def named(outputs: Any, label: Tensor) -> Tensor:
        first = outputs if isinstance(outputs, Tensor) else next(named_outputs(outputs))[1]
        if loss.function == "mse":
            return F.mse_loss(first.float(), label)
        return _cross_entropy(first.float(), label, loss.ignore_label, loss.label_smoothing)

    return named


def _in_range(values: Tensor, label: ClassLabel) -> Tensor:
    """`values`, with some class for each that is out of range. `LabelCheck` reports those."""
    classes = values.clamp(0, label.classes - 1)
    return classes if label.ignored is None else values.where(values == label.ignored, classes)


def _cross_entropy(logits: Tensor, label: Tensor, ignored: int | None, smoothing: float) -> Tensor:
    if (axis := class_axis(tuple(label.shape), tuple(logits.shape), 1)) != 1:
        logits = logits.movedim(axis, 1)
    if label.is_floating_point():
        return F.cross_entropy(logits, label, label_smoothing=smoothing)
    # A class out of range is reported by name elsewhere. Here it would bring a GPU down.
    classes = label.clamp(0, logits.shape[1] - 1)
    if ignored is None:
        return F.cross_entropy(logits, classes, label_smoothing=smoothing)
    counts = label != ignored
    classes = torch.where(counts, classes, -1)
    total = F.cross_entropy(
        logits, classes, ignore_index=-1, reduction="sum", label_smoothing=smoothing
    )
    return total / counts.sum().clamp(min=1)
