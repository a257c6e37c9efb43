"""The engine of a `torch.nn.Module`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .... import _cuda, random
from ...._torch_private import (
    all_guards,
    autograd_grad,
    backward,
    compiled,
    has_plain_tables,
    uncompiled,
)
from ...._trees import map_arrays
from ....batch.tree import TreeType
from ....context import Context
from ....errors import UnsupportedError
from ....symbol.outline import Shape
from ...base import Broadcast, DeviceExecutor, Engine, Paused
from ...calling import Signature
from ...losses import LossSpec, LossTerm
from ...network import DryPass, LossProbe, NetworkEngine, ShapeProbe, Specs
from ...objective import Objective, ShardForm
from ...outputs import named_outputs
from ...replica import Replica
from ...shape_plan import ShapePlan
from ..runners.eager import autocast
from ..tuning import Backend, Tuning
from .dry_run import ConstantDraws, undone
from .executor import ModelExecutor
from .functional_call import in_threads
from .live import LiveModel
from .losses import WeightFinder, built_in_loss, is_pytorchs_own
from .runners import within_range
from .shape_probe import LossWatcher, SideStateFinder, listing_layers
from .state import tensors_of
from .sync_batch_norm import (
    attributes_kept,
    synchronised_layers,
    synchronising,
    without_pytorchs_collectives,
)

T = TypeVar("T")


class TorchNetworkEngine(NetworkEngine):
    name = "torch"

    def __init__(
        self, model: nn.Module, loss: LossSpec | None, compile: bool | str, precision: str
    ) -> None:
        if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
            raise TypeError(
                f"a Module spreads the work itself: pass the {type(model).__name__}'s .module, "
                "with context=[...] for devices and kvstore='dist_sync' for processes"
            )
        model = uncompiled(model)
        objective = Objective(_signature(model), loss, built_in_loss, 1, WeightFinder)
        super().__init__(model, objective)
        self.live_model = LiveModel(model, objective)
        self.channels_last = any(
            isinstance(layer, (nn.Conv2d, nn.ConvTranspose2d)) for layer in model.modules()
        )
        self.tuning = Tuning(compile, precision, self.compile_function)
        self.scales_loss = precision == "float16"
        self._synchronised: tuple[Any, dict[nn.Module, set[str]]] = None, {}

    def device(self, context: Context) -> torch.device:
        device = super().device(context)
        self.live_model.settle_on(device)
        return device

    def make_replicas(
        self,
        contexts: Sequence[Context],
        plan: ShapePlan,
        params: Sequence[str],
        fixed: Collection[str],
    ) -> list[Replica]:
        self.live_model.make_replicas(contexts, list(map(self.device, contexts)))
        self.optional_states = self.live_model.state.tables()
        return list(self.live_model.replicas)

    def share_with(self, other: Engine) -> None:
        if other is not self:
            if not isinstance(other, TorchNetworkEngine):
                raise TypeError("a PyTorch model can share parameters only with another")
            self.live_model.share(other.live_model)

    def bind(
        self, replica: Any, plan: ShapePlan, grad_req: Mapping[str, str], *, usual: bool
    ) -> DeviceExecutor:
        executor = ModelExecutor(self, replica, plan, grad_req, usual)
        replica.grad_req = executor.grad_req or replica.grad_req
        return executor

    def in_call(self, training: bool | None = None) -> AbstractContextManager[None]:
        return self.live_model.in_call(training)

    def stepping(self, training: bool | None = None) -> AbstractContextManager[None]:
        return self.live_model.stepping(training)

    def describe(self) -> dict[str, Any]:
        state = self.live_model.state
        refs = state.refs
        return {
            "state_dict": state.aliases(),
            "scalars": [name for name in state.params | state.aux if not refs[name][0].tensor.ndim],
            "constants": {name: refs[name][0].tensor for name in state.saved_constants()},
        }

    def end_step(self) -> None:
        self.live_model.end_step()

    def forwarding(
        self, broadcast: Broadcast, grad_req: Mapping[str, str] | None
    ) -> AbstractContextManager[None]:
        return self.live_model.forwarding(broadcast, grad_req)

    @property
    def syncs_batch_norm(self) -> bool:
        return bool(self._synchronised_layers())

    @property
    def synchronised_states(self) -> Collection[str]:
        layers, states = self._synchronised_layers(), self.live_model.state.aux
        return {name for name, (ref, *_) in states.items() if ref.key in layers.get(ref.owner, ())}

    def in_threads(self) -> AbstractContextManager[None]:
        return in_threads(self.live_model.state)

    @contextmanager
    def sharing_statistics(self, devices: int) -> Iterator[Paused]:
        modules = self.live_model.state.modules
        if devices > 1 and not all(map(has_plain_tables, modules)):
            raise UnsupportedError(
                "a model with TorchScript in it can synchronise BatchNorm over workers, but not "
                "over the devices of one process. Start a worker for each device."
            )
        with (
            synchronising(self._synchronised_layers()),
            self.in_threads() if devices > 1 else nullcontext(),
        ):
            yield partial(attributes_kept, modules if devices > 1 else ())

    def send_weights(self, broadcast: Broadcast) -> None:
        """The other devices get them before the next forward pass."""

    def follow_with(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self.live_model.placement.optimizers = optimizers
        self.live_model.placement.move_optimizer_states()

    def own_parameters(self) -> Mapping[str, Tensor]:
        return self.live_model.state.parameters

    def note_loaded_states(self) -> None:
        self.live_model.keep_differences()

    @property
    def has_values(self) -> bool:
        return not any(map(nn.parameter.is_lazy, [*self.model.parameters(), *self.model.buffers()]))

    def own_values(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        state = self.live_model.state
        with self.stepping():
            params, aux = (
                {name: torch.atleast_1d(tensor.data) for name, tensor in tensors_of(kind).items()}
                for kind in (state.params, state.aux)
            )
        self.optional_states = self.optional_states if self.replicas else state.tables()
        return params, aux

    def assign(self, values: Mapping[str, Tensor]) -> None:
        for own in self.own_values():
            for name in own.keys() & values.keys():
                own[name].copy_(values[name])

    def frozen(self) -> list[str]:
        return [name for name, param in self.own_parameters().items() if not param.requires_grad]

    def flattened(self, given: Mapping[Any, Any]) -> Mapping[str, Any]:
        """A file may have a tied parameter under any of its names."""
        aliases = self.live_model.state.aliases()
        return {aliases.get(name, name): value for name, value in given.items()} | {
            name: value for name, value in given.items() if aliases.get(name) == name
        }

    @property
    def loss_decomposes(self) -> bool:
        return super().loss_decomposes or is_pytorchs_own(self.loss and self.loss.function)

    def compile_function(self, training: bool, backend: Backend | str) -> Callable[..., Any]:
        objective = self.objective

        def run(*arguments: Any) -> Any:
            return objective(*arguments)

        # A code object of its own, as torch.compile allows each only a few specialisations.
        own = FunctionType(run.__code__.replace(), run.__globals__, closure=run.__closure__)
        traced = compiled(own, backend=backend)

        def guarded(*arguments: Any) -> Any:
            with all_guards():
                return traced(*arguments)

        return guarded

    def gathered_loss(
        self, returned: Any, labels: Mapping[str, Any], plan: ShapePlan, rows: int, training: bool
    ) -> tuple[LossTerm, Callable[[Any], None]]:
        first, live = self.replicas[0], self.live_model
        with (
            _cuda.current(first.device),
            torch.set_grad_enabled(training),
            autocast(first.device, self.tuning.dtype),
            first.in_model(live.state),  # type: ignore[attr-defined]
        ):
            form = ShardForm(rows, plan.reshapes_labels)
            term = self.objective.term(returned, within_range(labels, plan.checked_labels), form)
        assert term is not None

        def send_back(factor: Any, value: Tensor = term.value) -> None:
            seed = first.loss_scale if self.scales_loss else torch.ones_like(value)
            if value.requires_grad:
                backward([value], [(seed * factor).to(value.dtype)])

        return map_arrays(lambda array: torch.as_tensor(array).detach(), term), send_back

    def dry_pass(
        self, inputs: Mapping[str, Any], form: ShardForm, *, loss: bool, is_trial: bool = False
    ) -> DryPass:
        gradient = loss and is_trial

        def run() -> DryPass:
            drawn = random.get_state()
            with ConstantDraws(self.live_model.current_device) if is_trial else nullcontext():
                returned, term = self.objective(self.model, inputs, form, loss)
            vector = self._some_gradients(term.value) if term and gradient else None
            returned, term = map_arrays(lambda a: torch.as_tensor(a).detach(), (returned, term))
            return DryPass(returned, term, vector, random.get_state() != drawn)

        # A detector gives its loss only in training.
        with suppress(Exception), self._dry(False), torch.set_grad_enabled(gradient):
            if (found := run()).term is not None or not loss:
                return found
        modes = self.live_model.modes
        with self._dry(None), modes.without_batch_effects(), torch.set_grad_enabled(gradient):
            return run()

    def loss_reads_side_state(self, inputs: Mapping[str, Any], form: ShardForm) -> bool:
        finder = SideStateFinder()
        with suppress(Exception), self._dry(True), finder.watching():
            returned, _ = self.objective(self.model, inputs, form, False)
            finder.start_loss(returned)
            self.objective.term(returned, inputs, form)
        return finder.has_found

    def _synchronised_layers(self) -> dict[nn.Module, set[str]]:
        state = self.live_model.state
        if self._synchronised[0] != (key := (state.revision, self.syncs_every_batch_norm)):
            self._synchronised = key, synchronised_layers(state.modules, every_layer=key[1])
        return self._synchronised[1]

    def _some_gradients(self, loss: Tensor) -> Tensor | None:
        """Those of the biases and the norms' weights, which are small and found in every head."""
        trained = [param for param in self.own_parameters().values() if param.requires_grad]
        leaves = [param for param in trained if param.ndim < 2] or trained
        if not (leaves and loss.requires_grad):
            return None
        grads = autograd_grad((loss,), (torch.ones_like(loss),), tuple(leaves))
        pairs = zip(leaves, grads, strict=True)
        dense = [torch.zeros_like(leaf) if g is None else g.to_dense() for leaf, g in pairs]
        return torch.cat([grad.flatten().double() for grad in dense])

    def _float_types(self) -> list[torch.dtype]:
        own = self.live_model.dtype
        return [own, torch.float32] if own is torch.float64 else [torch.float32, own]

    def _start(self, data: Specs) -> None:
        if not self.has_values:
            inputs = map_arrays(Tensor.contiguous, self._filled(data, 0))
            with self.stepping(False), torch.no_grad():
                args, kwargs = self.objective.arguments(inputs)
                self.model(*args, **kwargs)
            self.live_model.rescan()

    def _probe_model(self, data: Specs) -> ShapeProbe:
        def run(inputs: Mapping[str, Any]) -> ShapeProbe:
            with listing_layers(self.model, self.live_model.state) as layers, torch.no_grad():
                args, kwargs = self.objective.arguments(inputs)
                outputs = dict(named_outputs(self.model(*args, **kwargs)))
            if not (outputs or callable(self.loss and self.loss.function)):
                raise TypeError("the model returned no tensor")
            shapes = {name: tuple(output.shape) or (1,) for name, output in outputs.items()}
            return ShapeProbe(shapes, layers)

        self._start(data)
        return self._probe(run, False, data)

    def _probe_loss(self, inputs: Specs, form: ShardForm) -> LossProbe:
        def run(inputs: Mapping[str, Any]) -> LossProbe:
            watcher = LossWatcher({name: inputs[name] for name in self.objective.label_names})
            with torch.enable_grad():
                returned, _ = self.objective(self.model, inputs, form, False)
                with watcher.watching():
                    self.objective.term(returned, inputs, form)
            return LossProbe(watcher.shapes, tuple(watcher.indices))

        return self._probe(run, True, inputs)

    def _probe(self, run: Callable[[Mapping[str, Any]], T], training: bool, inputs: Specs) -> T:
        """Until it is bound, first where the model came from: a bad index would cost a GPU."""
        live = self.live_model
        if not self.replicas and live.has_come_to_a_gpu:
            with suppress(Exception), _cuda.current(live.current_device), live.at_home():
                return self._probe_here(run, training, inputs)
        return self._probe_here(run, training, inputs)

    def _probe_here(
        self, run: Callable[[Mapping[str, Any]], T], training: bool, inputs: Specs
    ) -> T:
        """`run` on zeros, or else on ones, as the lengths of sequences have to be."""
        try:
            with self._dry(training):
                return run(self._filled(inputs, int(self.refuses_zeros)))
        except Exception as error:
            # `x.view(rows, -1)` takes only the plain layout.
            if self.channels_last and not self.replicas and "view size" in str(error):
                self.channels_last = False
                return self._probe_here(run, training, inputs)
            with suppress(Exception), self._dry(training):
                found, self.refuses_zeros = run(self._filled(inputs, 1)), True
                return found
            raise

    @contextmanager
    def _dry(self, training: bool | None) -> Iterator[None]:
        live = self.live_model
        with (
            self.stepping(),
            _cuda.current(live.current_device),
            torch.inference_mode(False),
            undone(live.state),
            without_pytorchs_collectives(live.state.modules),
            live.modes.held(training),
        ):
            yield

    def _filled(self, inputs: Specs, fill: int) -> dict[str, Any]:
        def array(shape: Shape, dtype: torch.dtype, strides: Shape | None = None) -> Tensor:
            strides = strides or torch.empty(shape, device="meta").stride()
            empty = torch.empty_strided(
                shape, strides, dtype=dtype, device=self.live_model.current_device
            )
            return empty.fill_(0 if dtype is torch.bool else fill)  # Or a mask would hide all.

        return {
            name: spec.example(array)
            if isinstance(spec, TreeType)
            else array(*spec, self.strides(spec.shape))
            for name, spec in inputs
        }


def _signature(model: nn.Module) -> Signature:
    """That of the model, or of the one in it to which a wrapper passes its arguments on."""
    signature, children = Signature(model.forward), list(model.children())
    if signature.only_passes_on and len(children) == 1:
        return _signature(children[0])
    return signature
