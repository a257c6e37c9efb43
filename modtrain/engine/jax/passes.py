"""The pure functions that an executor runs, from flat buffers to flat buffers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from ...ndarray.lending import Places, pack, unpack
from ..network import named_outputs
from .pooling import with_quick_pooling
from .trees import Arrays

if TYPE_CHECKING:
    from .engine import JaxEngine


class Operands(NamedTuple):
    params: Any
    aux: Any
    inputs: dict[str, Any]
    seed: Any
    loss_scale: Any


class Outcome(NamedTuple):
    outputs: Sequence[Any] = ()
    loss: Any = None
    aux: Any = None
    gradients: Sequence[Any] = ()
    """One for each of `stretches`, and then for each input that wants one."""


class Passes:
    """A model with this layout and these wishes for gradients, with its loss if `has_loss`."""

    def __init__(
        self,
        engine: JaxEngine,
        params: Places,
        aux: Places,
        grad_req: Mapping[str, str],
        has_loss: bool,
        on_cpu: bool,
    ) -> None:
        self._model, self._criterion = engine.flax, engine.criterion if has_loss else None
        self._data, self._labels = engine.data_names, engine.label_names
        self._count, self._is_scaled = len(engine.output_names), engine.scales_loss
        self._params, self._aux, self._wanted = params, aux, list(grad_req)
        self.inputs = [name for name in grad_req if name not in params]
        self.stretches: list[tuple[str, Places]] = [
            (req, {name: params[name] for name in names})
            for req, names in groupby(params, grad_req.get)
            if req is not None
        ]
        """Neighbours whose gradients are all written, or all added."""

        def built(function: Callable[..., Outcome]) -> Callable[..., Outcome]:
            if not engine.compile:
                return function
            return jax.jit(with_quick_pooling(function) if on_cpu else function)

        self.infer, self.train = built(self._infer), built(self._train)
        self.pull_back = built(self._pull_back)

    def _infer(self, operands: Operands) -> Outcome:
        return self._run(operands, self._arguments(operands), training=False)

    def _train(self, operands: Operands) -> Outcome:
        """With a loss it goes on to the gradients, as one executable is much faster than two."""
        if self._criterion is None or not self._wanted:
            return self._run(operands, self._arguments(operands), training=True)
        return self._differentiate(operands, lambda outcome: outcome.loss)

    def _pull_back(self, operands: Operands, out_grads: Sequence[Any]) -> Outcome:
        """The forward pass again, with the same random numbers, and back from `out_grads`."""

        def objective(outcome: Outcome) -> Any:
            pairs = zip(outcome.outputs, out_grads, strict=True)
            return sum(jnp.sum(output * grad.reshape(output.shape)) for output, grad in pairs)

        return Outcome(gradients=self._differentiate(operands, objective).gradients)

    def _differentiate(self, operands: Operands, objective: Callable[[Outcome], Any]) -> Outcome:
        arguments = self._arguments(operands)
        scale = operands.loss_scale if self._is_scaled else 1.0

        def scaled(varied: Arrays) -> tuple[Any, Outcome]:
            outcome = self._run(operands, {**arguments, **varied}, training=True)
            return objective(outcome) * scale, outcome

        varied = {n: arguments[n] for n in self._wanted if arguments[n].dtype == jnp.float32}
        found, outcome = jax.grad(scaled, has_aux=True)(varied)
        grads = {
            name: found[name] / scale if name in found else jnp.zeros(arguments[name].shape)
            for name in self._wanted
        }
        flats = [pack(grads, places) for _, places in self.stretches]
        return outcome._replace(gradients=flats + [grads[name] for name in self.inputs])

    def _arguments(self, operands: Operands) -> Arrays:
        return unpack(operands.params, self._params) | operands.inputs

    def _run(self, operands: Operands, arguments: Arrays, training: bool) -> Outcome:
        key = jax.random.wrap_key_data(operands.seed.astype(jnp.uint32), impl="threefry2x32")
        data, aux = [arguments[name] for name in self._data], unpack(operands.aux, self._aux)
        returned, moved = self._model.apply(arguments, aux, key, data, training)
        # A model may put out more in training, such as an auxiliary head's scores.
        outputs = [output for _, output in named_outputs(returned)][: self._count]
        outcome = Outcome([jnp.atleast_1d(output).astype(jnp.float32) for output in outputs])
        if training and self._aux:
            outcome = outcome._replace(aux=pack(moved, self._aux))
        if self._criterion is not None:
            loss = self._criterion(widened(returned), *(arguments[n] for n in self._labels))
            outcome = outcome._replace(loss=jnp.asarray(loss, jnp.float32).reshape(()))
        return outcome


def widened(returned: Any) -> Any:
    """What a model returned, in float32 where it was in less. A dict keeps its order."""

    def widen(leaf: Any) -> Any:
        if type(leaf) is dict:
            return {key: widened(value) for key, value in leaf.items()}
        is_narrow = getattr(leaf, "dtype", None) in (jnp.bfloat16, jnp.float16)
        return leaf.astype(jnp.float32) if is_narrow else leaf

    return jax.tree.map(widen, returned, is_leaf=lambda node: type(node) is dict)
