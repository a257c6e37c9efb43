"""A `torch.nn.Module` on the tuned path."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ... import _cuda
from ...context import Context, torch_device
from ...symbol.outline import Shape
from ..base import Executor
from ..losses import Loss
from ..network import LossTrial, NetworkEngine, Spec, Trial, named_outputs
from ..plan import Plan
from ..replica import Replica
from .compiling import Backend
from .inventory import Inventory
from .loan import Loan
from .losses import IndexWatch, loss_function
from .modes import Modes
from .network_executor import NetworkExecutor
from .trial import check_reach, watched, without_trace
from .tuning import Tuning

T = TypeVar("T")


class TorchNetworkEngine(Tuning, NetworkEngine):
    name = "torch"
    usual_class_axis = 1

    def __init__(
        self,
        model: nn.Module,
        loss: Loss | None,
        contexts: Sequence[Context],
        compile: bool | str,
        precision: str,
    ) -> None:
        if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
            raise TypeError(
                f"a Module spreads the work itself: pass the {type(model).__name__}'s .module, "
                "with context=[...] for devices and kvstore='dist_sync' for processes"
            )
        NetworkEngine.__init__(self, getattr(model, "_orig_mod", model), loss)
        convolves = any(
            isinstance(layer, (nn.Conv2d, nn.ConvTranspose2d)) for layer in model.modules()
        )
        Tuning.__init__(self, compile, precision, channels_last=convolves)
        self.criterion = loss_function(loss) if loss else None
        self.modes = Modes(self.model)
        self.revision = 0
        """Counts the user's changes to the constants, of which a replay would hold old copies."""
        self._inventory: Inventory | None = None
        self._constants: dict[torch.device, dict[str, Tensor]] = {}
        self._is_bound, self._contexts = False, contexts

    @property
    def inventory(self) -> Inventory:
        assert self._inventory is not None
        return self._inventory

    def bind(
        self, replica: Replica, plan: Plan, grad_req: Mapping[str, str], *, usual: bool
    ) -> Executor:
        self._is_bound = True
        return NetworkExecutor(self, replica, plan, grad_req, usual)

    def own_values(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        params, aux = (
            {name: torch.atleast_1d(seats[0].tensor.detach()) for name, seats in kind.items()}
            for kind in (self.inventory.params, self.inventory.aux)
        )
        return params, aux

    def publish(self, params: Mapping[str, Tensor], aux: Mapping[str, Tensor]) -> None:
        self.edited()  # Or a constant that has changed would be stamped as known, unseen.
        for own, values in zip(self.own_values(), (params, aux), strict=True):
            for name, tensor in own.items():
                # Uncounted, so that another Module of this model takes equal values for no edit.
                tensor.data.copy_(values[name])
        self.inventory.stamp()

    def is_written(self) -> bool:
        return self.inventory.is_written()

    def edited(self) -> list[str]:
        self.inventory.check()
        self.modes.find_layers()
        edited = self.inventory.edited()
        if constants := [name for name in edited if name in self.inventory.constants]:
            self.revision += 1
            for device, held in self._constants.items():
                held |= {name: self._constant(name, device) for name in constants}
        return edited

    def frozen(self) -> list[str]:
        params = self.inventory.params.items()
        return [name for name, seats in params if not seats[0].tensor.requires_grad]

    def constants(self, device: torch.device) -> dict[str, Tensor]:
        if device not in self._constants:
            names = self.inventory.constants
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
        own = self.inventory.constants[name][0].tensor.detach()
        kinds = {seats[0].tensor.dtype for seats in self.inventory.params.values()}
        return own.to(device, torch.float32 if own.dtype in kinds else own.dtype, copy=True)

    def _try_model(self, data: tuple[Spec, ...]) -> Trial:
        if self._inventory is None:
            if any(map(nn.parameter.is_lazy, [*self.model.parameters(), *self.model.buffers()])):
                with torch.no_grad(), self.modes.switched(False):
                    self.model(*(torch.zeros(s, dtype=t, device=self._home()) for s, t in data))
            self._inventory = Inventory(self.model, self.loss and self.loss.function)
            self._inventory.warn_of_limits()

        def run(inputs: list[Tensor]) -> Trial:
            with watched(self.model, self.inventory) as layers:
                outputs = dict(named_outputs(self.model(*inputs)))
            if not outputs:
                raise TypeError("the model returned no tensor")
            return Trial({name: tuple(out.shape) or (1,) for name, out in outputs.items()}, layers)

        return self._try(run, False, data)

    def _try_loss(self, data: tuple[Spec, ...], labels: tuple[Spec, ...]) -> LossTrial:
        def run(inputs: list[Tensor]) -> tuple[Any, IndexWatch]:
            assert self.criterion is not None
            outputs, given = self.model(*inputs[: len(data)]), inputs[len(data) :]
            with IndexWatch(dict(zip(self.label_names, given, strict=True))) as watch:
                return self.criterion(outputs, *given), watch

        value, watch = self._try(run, True, data + labels)
        if not isinstance(value, Tensor):
            return LossTrial(None)
        check_reach(value, {name: s[0].tensor for name, s in self.inventory.params.items()})
        is_users = self.loss is not None and callable(self.loss.function)
        return LossTrial(tuple(value.shape), tuple(watch.found) if is_users else ())

    def _try(self, run: Callable[[list[Tensor]], T], training: bool, inputs: Sequence[Spec]) -> T:
        """`run` where the model lies; or on the module's GPU, if its own code asks for one."""
        try:
            return self._try_on(self._home(), run, training, inputs)
        except RuntimeError as error:
            if self._gpu in (None, self._home()) or "cuda" not in str(error):
                raise
        return self._try_on(self._gpu, run, training, inputs)

    def _try_on(
        self, device: Any, run: Callable[[list[Tensor]], T], training: bool, inputs: Sequence[Spec]
    ) -> T:
        """`run` on zeros, or else on ones, as the lengths of sequences have to be."""
        try:
            with self._on_trial(device, training, inputs, 0) as zeros:
                return run(zeros)
        except Exception as error:
            # `x.view(rows, -1)` takes only the plain layout.
            if self.channels_last and not self._is_bound and "view size" in str(error):
                self.channels_last = False
                return self._try_on(device, run, training, inputs)
            with suppress(Exception), self._on_trial(device, training, inputs, 1) as ones:
                return run(ones)
            raise

    @contextmanager
    def _on_trial(
        self, device: torch.device, training: bool, inputs: Sequence[Spec], fill: int
    ) -> Iterator[list[Tensor]]:
        """Tensors for `inputs`, while the model holds throwaway copies in the engine's layout."""
        params, aux = self.own_values()

        def empty(shape: Shape, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.empty_strided(shape, self.strides(shape), dtype=dtype, device=device)

        tensors = {name: empty((*own.shape,)).copy_(own) for name, own in (params | aux).items()}
        for name in params:
            tensors[name].requires_grad_(training)
        constants = {name: self._constant(name, device) for name in self.inventory.constants}
        with (
            _cuda.current(device if device.type == "cuda" else self._gpu or device),
            torch.set_grad_enabled(training),
            without_trace(self.model, self.criterion),
            Loan(self.inventory, tensors, constants),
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
