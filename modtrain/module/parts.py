"""What a long run needs of a module beyond its public steps."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch

from .._distributed import ProcessGroup
from ..callback.base import Gradients
from ..errors import ModtrainWarning, UnsupportedError
from . import optimizer_state, parameters
from .optimizer_choice import rule_of
from .updating import together

if TYPE_CHECKING:
    from .base_module import BaseModule


class Parts:
    """The `Module`s that hold a module's parameters: itself, or those that it is made of."""

    def __init__(self, module: BaseModule, workers: ProcessGroup) -> None:
        self._name = type(module).__name__
        self._modules = module._parts()
        self._workers = workers
        self.optimizers = list({id(p._optimizer): p._optimizer for p in self._modules}.values())
        self.accumulate = max((p._optimizing.options.accumulate for p in self._modules), default=1)

    def require(self, feature: str) -> None:
        if not self._modules:
            raise UnsupportedError(
                f"{feature} needs a Module, or a module made of them, but got a {self._name}"
            )

    @property
    def is_accumulating(self) -> bool:
        return self.accumulate > 1 and self._modules[0]._optimizing.is_accumulating

    def start(self) -> None:
        """Begin a run from the same parameters on all workers, and from no gradients."""
        for part in self._modules:
            part._optimizing.forget_gradients()
            part._optimizing.align_workers(part._exec_group)

    def publish(self) -> None:
        """Leave the weights in the models that hold their own."""
        for part in self._modules:
            part._publish()

    def sit_out(self) -> None:
        """Leave the gradients of a batch without rows."""
        for part in self._modules:
            part._exec_group.sit_out()

    def flush(self) -> None:
        with together([part._optimizing for part in self._modules]):
            for part in self._modules:
                part._optimizing.flush(part._exec_group)

    @contextmanager
    def inspected(self, inspector: Callable[[Gradients], None]) -> Iterator[None]:
        """Within `with`, `inspector` sees the gradients of each update."""
        lists = [part._optimizing.inspectors for part in self._modules]
        for inspectors in lists:
            inspectors.append(inspector)
        try:
            yield
        finally:
            for inspectors in lists:
                inspectors.remove(inspector)

    def pool_statistics(self) -> None:
        """Give every device of every worker the mean of their auxiliary states."""
        for part, own in zip(self._modules, self._statistics(), strict=True):
            mean = parameters.mean(
                [flat for each in self._workers.all_gather_object(own) for flat in each]
            )
            for replica in part._exec_group.replicas:
                replica.aux.flat.copy_(mean)

    @contextmanager
    def statistics_pooled(self) -> Iterator[None]:
        """`pool_statistics`, and afterwards each device has its own again."""
        own = self._statistics()
        try:
            self.pool_statistics()
            yield
        finally:
            self._set_statistics(own)

    @contextmanager
    def as_validated(self) -> Iterator[None]:
        """Within `with`, the model is the one to measure. Training goes on untouched by that."""
        with self.statistics_pooled(), ExitStack() as stack:
            for part in self._modules:
                if part._optimizing.options.ema:
                    stack.enter_context(part.averaged())
            yield

    def optimizer_states(self) -> list[dict[str, Any]]:
        """The same on all workers."""
        return [optimizer_state.capture(p._optimizing, p._exec_group) for p in self._modules]

    def restore_optimizers(self, saved: list[dict[str, Any]]) -> None:
        for part, state in zip(self._modules, saved, strict=True):
            if (rule := rule_of(part._optimizer)) != state["rule"]:
                message = f"the checkpoint has {state['rule']}'s state, so {rule} starts without"
                warnings.warn(message, ModtrainWarning, stacklevel=2)
                state = {key: state[key] for key in state.keys() - {"origin", "foreign"}}
                state |= {"rule": rule, "states": {}}
            optimizer_state.restore(part._optimizing, part._exec_group, state)

    def device_states(self) -> list[dict[str, Any]]:
        """What differs between this worker's devices."""
        pairs = zip(self._modules, self._statistics(), strict=True)
        return [
            {
                "aux": aux,
                "executors": part._exec_group.progress(),
                "carried": [replica.carried for replica in part._exec_group.replicas],
            }
            for part, aux in pairs
        ]

    def restore_devices(self, saved: list[dict[str, Any]]) -> None:
        """Take up `device_states`, if they are of as many devices. Else the mean has to do."""
        pairs = list(zip(self._modules, saved, strict=True))
        if all(len(part._exec_group.replicas) == len(state["aux"]) for part, state in pairs):
            self._set_statistics([state["aux"] for state in saved])
            for part, state in pairs:
                part._exec_group.resume(state["executors"])
                for replica, carried in zip(
                    part._exec_group.replicas, state["carried"], strict=True
                ):
                    for key, value in carried.items():
                        replica.carried.setdefault(key, value.to(replica.device)).copy_(value)

    def _statistics(self) -> list[list[torch.Tensor]]:
        for part in self._modules:
            part._engine.wait()
        groups = (part._exec_group for part in self._modules)
        return [[r.aux.flat.to("cpu", copy=True) for r in group.replicas] for group in groups]

    def _set_statistics(self, statistics: list[list[torch.Tensor]]) -> None:
        for part, flats in zip(self._modules, statistics, strict=True):
            for replica, flat in zip(part._exec_group.replicas, flats, strict=True):
                replica.aux.flat.copy_(flat)
