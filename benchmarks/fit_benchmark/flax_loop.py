"""The jitted loop that one would write in Flax and Optax."""

from typing import Any

import jax
import numpy as np
import optax

from .flax_networks import NETWORKS, as_variables, as_weights
from .trainer import Trainer, going_round
from .workloads import MOMENTUM, Job, Weights


class FlaxLoop(Trainer):
    """One executable a step, with its buffers donated, and no wait before the stretch ends."""

    def __init__(self, job: Job, rate: float | None = None) -> None:
        super().__init__(job, rate)
        self._device = jax.devices("gpu" if job.gpu else "cpu")[0]
        self._model = NETWORKS[self.workload.network](self.workload.precision)
        self._optimizer = optax.sgd(self.rate, MOMENTUM)
        data, labels = job.samples()
        pieces = (np.split(a, self.workload.batches) for a in (np.moveaxis(data, 1, -1), labels))
        self._batches = jax.device_put(list(zip(*pieces, strict=True)), self._device)
        statistics = as_variables(job.first_weights())
        params = statistics.pop("params")
        moments = jax.jit(self._optimizer.init)(params)
        self._state = jax.device_put((params, statistics, moments), self._device)
        self._jitted_step = jax.jit(self._step, donate_argnums=0)

    def train(self, steps: int) -> float:
        correct = jax.device_put(np.int32(0), self._device)
        for x, y in going_round(self._batches, steps):
            self._state, correct = self._jitted_step(self._state, correct, x, y)
        return int(correct) / (steps * self.workload.batch_size)

    def weights(self) -> Weights:
        return as_weights(self._state[0], list(self.job.first_weights()))

    def _step(self, state: Any, correct: jax.Array, x: jax.Array, y: jax.Array) -> Any:
        params, statistics, moments = state

        def loss(params: Any) -> Any:
            variables = {"params": params, **statistics}
            scores, moved = self._model.apply(variables, x, mutable=list(statistics))
            losses = optax.softmax_cross_entropy_with_integer_labels(scores.astype("float32"), y)
            return losses.mean(), (scores, moved)

        grads, (scores, moved) = jax.grad(loss, has_aux=True)(params)
        updates, moments = self._optimizer.update(grads, moments, params)
        state = optax.apply_updates(params, updates), moved, moments
        return state, correct + (scores.argmax(1) == y).sum()
