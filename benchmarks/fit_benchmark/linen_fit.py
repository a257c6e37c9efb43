"""The hand-written loop's own Flax model, in modtrain's `fit`."""

from typing import Any

import numpy as np
import optax

import modtrain as mx

from .flax_networks import NETWORKS, as_variables, as_weights
from .modtrain_fit import SymbolFit
from .workloads import MOMENTUM, Weights


class LinenFit(SymbolFit):
    def weights(self) -> Weights:
        return as_weights(self.module.get_variables()["params"], list(self.job.first_weights()))

    def _samples(self) -> tuple[np.ndarray, np.ndarray]:
        data, labels = self.job.samples()
        return np.moveaxis(data, 1, -1).copy(), labels

    def _create(self, **options: Any) -> Any:
        model = NETWORKS[self.workload.network](self.workload.precision)
        bound = model.bind(as_variables(self.job.first_weights()))
        return mx.mod.Module(bound, loss="cross_entropy", **options)

    def _initialise(self) -> None:
        """The model has its weights."""


class OptaxFit(LinenFit):
    def _optimizer(self) -> dict[str, Any]:
        return {"optimizer": optax.sgd(self.rate, MOMENTUM)}
