"""The moving average of a model's weights, and of each device's BatchNorm statistics."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from ..engine.replica import mean_of
from ..optimizer.transforms import EMA
from .data_parallel import DataParallel


class ModelAverage:
    """Statistics that are not averaged along with the weights would not fit them."""

    def __init__(self) -> None:
        self._params = EMA()
        self._aux: list[EMA] = []

    def __bool__(self) -> bool:
        return self._params.mass > 0

    def track(self, model: DataParallel, names: Sequence[str]) -> None:
        """These parameters are about to take a step."""
        if not self._params.arrays.keys() >= set(names):
            self._params.track(model.replicas[0].params.only(names))

    def add(self, model: DataParallel, decay: float) -> None:
        self._params.add(model.replicas[0].params, decay)
        for average, replica in zip(self._of_devices(model), model.replicas, strict=False):
            average.track(aux := replica.aux)
            average.add(aux, decay)

    @contextmanager
    def applied(self, model: DataParallel) -> Iterator[None]:
        """Within `with`, the devices hold the averages."""
        averages = [self._params.arrays, *(each.arrays for each in self._aux)]
        with model.engine.in_call(), model.engine.stepping():
            model.engine.wait()
            held = zip(self._held(model), averages, strict=False)
            trained = [{name: own[name].clone() for name in names} for own, names in held]
            self._write(model, list(map(_usable, averages, trained)))
        try:
            yield
        finally:
            with model.engine.in_call(), model.engine.stepping():
                model.engine.wait()
                self._write(model, trained)

    def state_dict(self, model: DataParallel) -> dict[str, Any]:
        """By parameter name, so that it fits any devices."""
        aux = mean_of([each.arrays for each in self._aux]) if self._aux else {}
        return {
            "mass": self._params.mass,
            "params": {n: model.engine.as_stored(n, a) for n, a in self._params.arrays.items()},
            "aux": _usable(aux, model.replicas[0].aux),
            "aux_mass": self._aux[0].mass if self._aux else 0.0,
        }

    def load_state_dict(self, model: DataParallel, state: Mapping[str, Any]) -> None:
        params = {name: model.engine.as_held(name, a) for name, a in state["params"].items()}
        self._params.load(model.replicas[0].params, params, state["mass"])
        # Version 1 of the format has no statistics.
        aux, mass = state.get("aux", {}), state.get("aux_mass", 0.0)
        for average, replica in zip(self._of_devices(model), model.replicas, strict=False):
            average.load(replica.aux, aux, mass)

    def devices_state_dict(self) -> list[dict[str, Tensor]]:
        """Each device's own average of its statistics."""
        return [each.arrays for each in self._aux]

    def load_devices_state_dict(self, model: DataParallel, state: Sequence[Any]) -> None:
        for average, replica, own in zip(self._aux, model.replicas, state, strict=False):
            average.load(replica.aux, own, average.mass)

    def _of_devices(self, model: DataParallel) -> list[EMA]:
        self._aux += [EMA() for _ in model.replicas[len(self._aux) :]]
        return self._aux

    def _held(self, model: DataParallel) -> list[Mapping[str, Tensor]]:
        return [model.replicas[0].params, *(replica.aux for replica in model.replicas)]

    def _write(self, model: DataParallel, values: Sequence[Mapping[str, Tensor]]) -> None:
        for held, given in zip(self._held(model), values, strict=False):
            for name, value in given.items():
                held[name].copy_(value)
        model.weights.broadcast()


def _usable(averages: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """An attention mask holds infinities, which have no average."""
    return {name: mean.where(~own[name].isinf(), own[name]) for name, mean in averages.items()}
