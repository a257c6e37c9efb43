"""The pure functions that an executor runs, from flat buffers to flat buffers, and the losses."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ...ndarray.jax_views import Slices, pack, unpack
from ..losses import LossSpec, class_axis
from ..network import named_outputs
from .model import Arrays, FlaxModel


class StepSignature(NamedTuple):
    """What a step takes and gives."""

    data_names: Sequence[str]
    label_names: Sequence[str]
    num_outputs: int
    criterion: Callable[..., Any] | None
    scales_loss: bool


class StepInputs(NamedTuple):
    params: Any
    aux: Any
    inputs: dict[str, Any]
    seed: Any
    loss_scale: Any


class StepOutputs(NamedTuple):
    outputs: Sequence[Any] = ()
    loss: Any = None
    aux: Any = None
    gradients: Sequence[Any] = ()
    """One for each of `groups`, and then for each input that wants one."""


class StepFunctions:
    """`model` on buffers with these layouts, differentiated as `grad_req` says."""

    def __init__(
        self,
        model: FlaxModel,
        signature: StepSignature,
        params: Slices,
        aux: Slices,
        grad_req: Mapping[str, str],
        transform: Callable[[Callable[..., Any]], Callable[..., Any]],
    ) -> None:
        self._model, self._params, self._aux, self._wanted = model, params, aux, list(grad_req)
        self._data, self._labels, self._count, self._criterion, self._is_scaled = signature
        self.inputs = [name for name in grad_req if name not in params]
        self.groups: list[tuple[str, Slices]] = [
            (req, {name: params[name] for name in names})
            for req, names in groupby(params, grad_req.get)
            if req is not None
        ]
        """Neighbours whose gradients are all written, or all added."""
        self.infer, self.train = transform(self._infer), transform(self._train)
        self.pull_back = transform(self._pull_back)

    def _infer(self, given: StepInputs) -> StepOutputs:
        return self._run(given, self._arguments(given), training=False)

    def _train(self, given: StepInputs) -> StepOutputs:
        """With a loss it goes on to the gradients, as one executable is much faster than two."""
        if self._criterion is None or not self._wanted:
            return self._run(given, self._arguments(given), training=True)
        return self._differentiate(given, lambda result: result.loss)

    def _pull_back(self, given: StepInputs, out_grads: Sequence[Any]) -> StepOutputs:
        """The forward pass again, with the same random numbers, and back from `out_grads`."""

        def objective(result: StepOutputs) -> Any:
            pairs = zip(result.outputs, out_grads, strict=True)
            return sum(jnp.sum(output * grad.reshape(output.shape)) for output, grad in pairs)

        return StepOutputs(gradients=self._differentiate(given, objective).gradients)

    def _differentiate(
        self, given: StepInputs, objective: Callable[[StepOutputs], Any]
    ) -> StepOutputs:
        arguments = self._arguments(given)
        scale = given.loss_scale if self._is_scaled else 1.0

        def scaled(varied: Arrays) -> tuple[Any, StepOutputs]:
            result = self._run(given, {**arguments, **varied}, training=True)
            return objective(result) * scale, result

        varied = {n: arguments[n] for n in self._wanted if arguments[n].dtype == jnp.float32}
        found, result = jax.grad(scaled, has_aux=True)(varied)
        grads = {
            name: found[name] / scale if name in found else jnp.zeros(arguments[name].shape)
            for name in self._wanted
        }
        flats = [pack(grads, slices) for _, slices in self.groups]
        return result._replace(gradients=flats + [grads[name] for name in self.inputs])

    def _arguments(self, given: StepInputs) -> Arrays:
        return unpack(given.params, self._params) | given.inputs

    def _run(self, given: StepInputs, arguments: Arrays, training: bool) -> StepOutputs:
        key = jax.random.wrap_key_data(given.seed.astype(jnp.uint32), impl="threefry2x32")
        data, aux = [arguments[name] for name in self._data], unpack(given.aux, self._aux)
        returned, moved = self._model.apply(arguments, aux, key, data, training)
        # A model may put out more in training, such as an auxiliary head's scores.
        outputs = [output for _, output in named_outputs(returned)][: self._count]
        result = StepOutputs([jnp.atleast_1d(output).astype(jnp.float32) for output in outputs])
        if training and self._aux:
            result = result._replace(aux=pack(moved, self._aux))
        if self._criterion is not None:
            loss = self._criterion(widened(returned), *(arguments[n] for n in self._labels))
            result = result._replace(loss=jnp.asarray(loss, jnp.float32).reshape(()))
        return result


def widened(returned: Any) -> Any:
    """What a model returned, in float32 where it was in less. A dict keeps its order."""

    def widen(leaf: Any) -> Any:
        if type(leaf) is dict:
            return {key: widened(value) for key, value in leaf.items()}
        is_narrow = getattr(leaf, "dtype", None) in (jnp.bfloat16, jnp.float16)
        return leaf.astype(jnp.float32) if is_narrow else leaf

    return jax.tree.map(widen, returned, is_leaf=lambda node: type(node) is dict)


def loss_function(loss: LossSpec) -> Callable[..., Any]:
    """`loss` as a function of a model's outputs and the labels."""
    if callable(loss.function):
        return loss.function

    def named(outputs: Any, label: jax.Array) -> jax.Array:
        first = next(named_outputs(outputs))[1].astype(jnp.float32)
        if loss.function == "mse":
            return jnp.mean(jnp.square(first - label))
        return _cross_entropy(first, label, loss.ignore_label, loss.label_smoothing)

    return named


def _cross_entropy(
    logits: jax.Array, label: jax.Array, ignored: int | None, smoothing: float
) -> jax.Array:
    axis = class_axis(label.shape, logits.shape, -1)
    logs = jax.nn.log_softmax(logits, axis)
    if label.shape == logits.shape:
        losses, ignored = -(label * logs).sum(axis), None
    else:
        # Unlike a product with the one-hot label, this is not upset by a logit of minus infinity.
        chosen = jax.nn.one_hot(label, logits.shape[axis], dtype=bool, axis=axis)
        losses = -jnp.where(chosen, logs, 0).sum(axis)
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * logs.mean(axis)
    if ignored is None:
        return losses.mean()
    counts = label != ignored
    return jnp.where(counts, losses, 0).sum() / jnp.maximum(counts.sum(), 1)
