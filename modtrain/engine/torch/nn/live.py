"""The user's `torch.nn.Module` while a module works on it."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import nn

from ....context import Context
from ...base import Broadcast
from ...objective import Objective
from ...replica import mean_of
from .mirrors import Mirrors
from .modes import LayerModes
from .placement import HALVES, Placement
from .python_watch import PythonWatch
from .replica import MirrorReplica, ModelReplica
from .state import ModuleState

_AS_IT_IS = nullcontext()


class LiveModel:
    """It is the first device's replica. Within a call it lies there, in the mode of that call."""

    def __init__(self, model: nn.Module, objective: Objective) -> None:
        self.model, self.objective = model, objective
        self.state = ModuleState(model, objective.loss and objective.loss.function)
        self.modes = LayerModes(model)
        self.placement = Placement(self.state)
        self.device: torch.device | None = None
        """The module's first, from when it is about to be bound."""
        self.has_come_to_a_gpu = False
        self.replicas: Sequence[ModelReplica] = ()
        self.backward_watch = PythonWatch()
        self._mirrors: Mirrors | None = None
        self._shared: LiveModel | None = None
        self._widens: bool | None = None
        self._is_taken = self._is_back = self._has_advised = False
        self._calls = 0

    @property
    def dtype(self) -> torch.dtype:
        """That of its first parameter."""
        return next((param.dtype for param in self.state.parameters.values()), torch.float32)

    def settle_on(self, device: torch.device) -> None:
        """The first that it is told of is the one that it works on."""
        if self.device is None:
            self.has_come_to_a_gpu = device.type == "cuda" and self._where().type == "cpu"
            self.device, self._is_taken = device, False

    @contextmanager
    def at_home(self) -> Iterator[None]:
        """Within `with`, it lies on its own device again."""
        device, self.device, self._is_taken = self.device, None, False
        self.placement.move_back()
        try:
            yield
        finally:
            self.device, self._is_taken = device, False

    def make_replicas(self, contexts: Sequence[Context], devices: Sequence[torch.device]) -> None:
        self._widens = self._would_widen()
        with self.stepping():
            self.state.fix_names()
            first, *others = zip(contexts, devices, strict=True)
            mirrors = [MirrorReplica(*place, self.state) for place in others]
            self.replicas = [self._first_replica(*first), *mirrors]
            self._mirrors = Mirrors(self.state, mirrors) if mirrors else None
            if self._mirrors:
                self._mirrors.copy_all()

    def share(self, other: "LiveModel") -> None:
        """Compute with the weights of `other`, as `shared_module` asks."""
        self._shared = other._shared or other
        self._widens = other._widens

    @contextmanager
    def in_call(self, training: bool | None) -> Iterator[None]:
        if self._calls == 0 and training is not None:
            self._is_taken = False  # Anything may have been done to it since the last step.
        self._calls += 1
        try:
            with (
                self._shared.in_call(None) if self._shared else _AS_IT_IS,
                _AS_IT_IS if training is None else self.stepping(training),
            ):
                yield
        finally:
            self._calls -= 1
            if training and self.replicas:
                self.replicas[0].set_gradients_aside()
            if self._calls == 0 and self._is_taken:
                self._give_back()

    def stepping(self, training: bool | None = None) -> AbstractContextManager[None]:
        if not self._is_taken:
            self._take()
        elif self._is_back:
            self._move()
        return self.modes.held(training)

    def end_step(self) -> None:
        """Outside a call, move it back; unless a script holds arrays on the device's memory."""
        if self._calls or not self.placement.is_away or self._has_live_arrays():
            return
        if not self._has_advised and self.device is not None and self.device.type == "cuda":
            self._has_advised = True
            logging.getLogger("modtrain").warning(
                "the model is copied to %s and back in each step. Move it there first, with "
                "model.to(...), or train it with fit().",
                self.device,
            )
        self.placement.move_back()
        self._is_back = True

    def _has_live_arrays(self) -> bool:
        return any(replica.has_live_arrays for replica in (self._shared or self).replicas)

    def forwarding(
        self, broadcast: Broadcast, grad_req: Mapping[str, str] | None
    ) -> AbstractContextManager[None]:
        """See `Engine.forwarding`."""
        if self._refresh():
            self._move()
        if self._shared is not None:
            self._shared.stepping()
            return self._shared.forwarding(broadcast, grad_req)
        if grad_req is not None:
            self.modes.warn_of_eval_layers()
            for replica in self.replicas:
                replica.start_training_pass(grad_req)
        return self._mirrors.forwarding(broadcast) if self._mirrors else _AS_IT_IS

    def rescan(self) -> None:
        """Lazy layers have made their parameters."""
        self.state.scan()
        self._move()

    def keep_differences(self) -> None:
        if self._mirrors:
            self._mirrors.keep_differences()

    def _first_replica(self, context: Context, device: torch.device) -> ModelReplica:
        return ModelReplica(context, device, self.state)

    def _refresh(self) -> bool:
        if is_changed := self.state.refresh():
            self.modes.find_layers()
        return is_changed

    def _take(self) -> None:
        self._refresh()
        self._move()
        if self._shared is not None:
            self._shared.stepping()
        elif self._mirrors:
            self._mirrors.copy_all()
        self._is_taken = True

    def _move(self) -> None:
        widens = self._would_widen() if self._widens is None else self._widens
        self.placement.move_to(self.current_device, widen=widens)
        self._is_back = False

    @property
    def current_device(self) -> torch.device:
        """The one that it is bound to, or else the one that it lies on."""
        return self.device or self._where()

    def _where(self) -> torch.device:
        return next((param.device for param in self.model.parameters()), torch.device("cpu"))

    def _would_widen(self) -> bool:
        """A small step would be lost on weights in half precision. Frozen ones take no steps."""
        params = self.state.parameters.values()
        return all(param.requires_grad for param in params if param.dtype in HALVES)

    def _give_back(self) -> None:
        self._is_taken = False
        first = (self._shared or self).replicas[:1]
        if self._shared is not None and self._shared.model is not self.model:
            values = {**first[0].params, **first[0].aux}
            for name, refs in (self.state.params | self.state.aux).items():
                refs[0].tensor.data.copy_(values[name].view_as(refs[0].tensor))
        elif self._mirrors:
            mean = mean_of([replica.aux for replica in self.replicas], self._mirrors.own_buffers)
            first[0].load_states(mean)
        self.placement.move_back()
