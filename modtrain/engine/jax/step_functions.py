"""The pure functions that an executor runs, from flat buffers to flat buffers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..._trees import map_arrays
from ...batch.tree import NamedArrays
from ...ndarray.jax_views import Slices, pack, unpack
from ..losses import LossTerm
from ..objective import Objective, ShardForm
from ..outputs import named_outputs, with_arrays, without_arrays
from .model import Arrays, FlaxModel


def _taken_apart(arrays: NamedArrays) -> tuple[list[Any], Any]:
    return list(arrays.values()), tuple(arrays)


jax.tree_util.register_pytree_node(
    NamedArrays,
    _taken_apart,
    lambda names, values: NamedArrays(zip(names, values, strict=True)),
)


@jax.tree_util.register_static
@dataclass(eq=False)
class Skeleton:
    """Carries a tree's form through `jit`, which would sort its keys and refuse its strings."""

    tree: Any


class PackedTree(NamedTuple):
    skeleton: Skeleton
    arrays: Sequence[Any]

    @staticmethod
    def of(tree: Any) -> PackedTree:
        return PackedTree(Skeleton(without_arrays(tree)), [a for _, a in named_outputs(tree)])

    def unpacked(self) -> Any:
        return with_arrays(self.skeleton.tree, self.arrays)


class StepInputs(NamedTuple):
    params: Sequence[Any]
    """A flat buffer for each type."""
    aux: Any
    inputs: dict[str, Any]
    seed: Any
    loss_scale: Any


class StepOutputs(NamedTuple):
    results: PackedTree | None = None
    """What the model returned, and its `LossTerm` or None."""
    aux: Any = None
    gradients: Sequence[Any] = ()
    """One for each of `groups`, and then for each input that wants one."""
    written: Arrays | None = None
    """The parameters that the model has assigned to."""


class StepSignature(NamedTuple):
    """What a step computes."""

    form: ShardForm
    with_loss: bool
    scales_loss: bool


class StepFunctions:
    """`model` on buffers with these layouts, differentiated as `grad_req` says."""

    def __init__(
        self,
        model: FlaxModel,
        objective: Objective,
        signature: StepSignature,
        params: Slices,
        aux: Slices,
        grad_req: Mapping[str, str],
        transform: Callable[..., Callable[..., Any]],
    ) -> None:
        self._model, self._objective, self._signature = model, objective, signature
        self._params, self._aux, self._wanted = params, aux, list(grad_req)
        self.inputs = [name for name in grad_req if name not in params]
        self.groups: list[tuple[str, Slices]] = [
            (req, {name: params[name] for name in names})
            for req, names in groupby(params, grad_req.get)
            if req is not None
        ]
        """Neighbours whose gradients are all written, or all added."""
        self.trained = [name for name in grad_req if name in params]
        self.transform = transform
        self.infer, self.train = transform(self._infer), transform(self._train)
        self.pull_back = transform(self._pull_back)

    def gradients(self, params: Arrays, aux: Arrays, inputs: Arrays, seed: Any) -> tuple[Any, ...]:
        """On separate arrays: the gradients, the new parameters and states, and the results."""

        def loss(varied: Arrays) -> tuple[Any, Any]:
            results, moved = self._apply({**params, **inputs, **varied}, aux, seed, training=True)
            term = results.unpacked()[1]
            return jnp.float32(0 if term is None else term.value), (results, moved)

        grads, (results, moved) = jax.grad(loss, has_aux=True)({n: params[n] for n in self.trained})
        return grads, {name: moved.get(name, params[name]) for name in params}, moved, results

    def _infer(self, given: StepInputs) -> StepOutputs:
        return self._run(given, self._arguments(given), training=False)

    def _train(self, given: StepInputs) -> StepOutputs:
        """With a loss it goes on to the gradients, as one executable is much faster than two."""
        if not (self._signature.with_loss and self._wanted):
            return self._run(given, self._arguments(given), training=True)
        return self._differentiate(given, lambda _, term: 0.0 if term is None else term.value)

    def _pull_back(self, given: StepInputs, out_grads: Sequence[Any]) -> StepOutputs:
        """The forward pass again, with the same random numbers, and back from `out_grads`."""

        def objective(returned: Any, _: Any) -> Any:
            pairs = zip(named_outputs(returned), out_grads, strict=False)
            seeded = [(output, grad) for (_, output), grad in pairs if grad is not None]
            return sum(jnp.sum(output * grad.reshape(output.shape)) for output, grad in seeded)

        return StepOutputs(gradients=self._differentiate(given, objective).gradients)

    def _differentiate(
        self, given: StepInputs, objective: Callable[[Any, LossTerm | None], Any]
    ) -> StepOutputs:
        arguments = self._arguments(given)
        scale = given.loss_scale if self._signature.scales_loss else 1.0

        def scaled(varied: Arrays) -> tuple[Any, StepOutputs]:
            result = self._run(given, {**arguments, **varied}, training=True)
            assert result.results is not None
            return jnp.float32(objective(*result.results.unpacked())) * scale, result

        varied = {n: arguments[n] for n in self._wanted if arguments[n].dtype == jnp.float32}
        found, result = jax.grad(scaled, has_aux=True)(varied)
        grads = {
            name: found[name] / scale if name in found else jnp.zeros(arguments[name].shape)
            for name in self._wanted
        }
        flats = [pack(grads, slices) for _, slices in self.groups]
        return result._replace(gradients=flats + [grads[name] for name in self.inputs])

    def _arguments(self, given: StepInputs) -> Arrays:
        return unpack_all(given.params, self._params) | given.inputs

    def _run(self, given: StepInputs, arguments: Arrays, training: bool) -> StepOutputs:
        results, moved = self._apply(arguments, unpack(given.aux, self._aux), given.seed, training)
        if not training:
            return StepOutputs(results)
        written = {name: array for name, array in moved.items() if name in self._params}
        return StepOutputs(results, pack(moved, self._aux) if self._aux else None, (), written)

    def _apply(
        self, arguments: Arrays, aux: Arrays, seed: Any, training: bool
    ) -> tuple[PackedTree, Arrays]:
        key = jax.random.wrap_key_data(seed.astype(jnp.uint32), impl="threefry2x32")
        model = BoundModel(self._model, arguments, aux, key, training)
        form, with_loss, _ = self._signature
        return PackedTree.of(self._objective(model, arguments, form, with_loss)), model.aux


@dataclass
class BoundModel:
    """A model with its variables, as an `Objective` calls it.

    A call moves its `aux` states, and adds to them any parameters that it has written.
    """

    model: FlaxModel
    params: Arrays
    aux: Arrays
    key: jax.Array
    training: bool

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        variables = self.params, self.aux, self.key
        returned, self.aux = self.model.apply(*variables, (args, kwargs), self.training)
        return map_arrays(_widened, returned)


def unpack_all(buffers: Sequence[jax.Array], slices: Slices) -> dict[str, jax.Array]:
    """The arrays in a flat buffer for each type."""
    arrays: dict[str, jax.Array] = {}
    for buffer in buffers:
        own = {n: at for n, at in slices.items() if str(at.dtype) == f"torch.{buffer.dtype}"}
        arrays |= unpack(buffer, own)
    return arrays


def _widened(array: Any) -> Any:
    return array.astype(jnp.float32) if array.dtype in (jnp.bfloat16, jnp.float16) else array
