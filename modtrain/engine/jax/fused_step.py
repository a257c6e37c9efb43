"""Forward, backward and the update as one executable, on arrays of JAX's own that it donates."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from torch import Tensor

from ... import _cuda
from ...ndarray.jax_views import JaxView
from ...optimizer.flat import FlatUpdater
from ...optimizer.recording import GroupUpdate, count_numbers, record, replay
from ...optimizer.rules import Rule
from ..replica import FlatReplica
from .devices import jax_device
from .executor import JaxExecutor
from .model import Arrays
from .step_functions import StepFunctions

# One for each shape of a batch, and for each grouping of the parameters.
_KEPT_STEPS = 16

Update = Callable[[Arrays, Arrays, Any, Any], tuple[Arrays, Any]]
"""From parameters, gradients, an optimizer's state and its numbers, to new ones of those."""


class Variables(NamedTuple):
    params: dict[str, Any]
    aux: dict[str, Any]
    states: dict[str, list[Any]]
    """Those of a built-in rule."""
    grads: dict[str, Any]
    """The last step's, which a script may yet ask for."""


class FusedStep:
    """Trains `replica`, whose buffers are out of date from a step until `write_back`.

    A model that holds its variables shows them to the script, so then they are not `donated`.
    """

    def __init__(self, replica: FlatReplica, updater: Any, *, donated: bool) -> None:
        self.replica, self.updater, self._donated = replica, updater, donated
        self.variables: Variables | None = None
        self._homes = Variables({}, {}, {}, {})
        self._steps: dict[Hashable, Callable[..., Any]] = {}
        self._numbers: tuple[list[float], Any] = [], None

    def __call__(self, executor: JaxExecutor) -> None:
        replica, updater = self.replica, self.updater
        if isinstance(updater, FlatUpdater):

            def apply(rule: Rule, updates: list[GroupUpdate]) -> None:
                self._step_by_rule(executor, rule, updates)

            updater.step(replica.params.flat, replica.grads.flat, replica.context, apply)
        else:
            optimizer = updater.optimizer
            optimizer.num_update += 1
            optimizer.step_within(partial(self._step, executor, ()))

    def write_back(self) -> None:
        if (variables := self.variables) is not None:
            jax.tree.map(lambda t, array: t.copy_(_cuda.from_dlpack(array)), self._homes, variables)
            self.variables = None

    def _step_by_rule(self, executor: JaxExecutor, rule: Rule, updates: list[GroupUpdate]) -> None:
        programs, numbers = record(rule, updates)
        ranges = tuple((each.weight.storage_offset(), len(each.weight)) for each in updates)
        if any(
            len(own) != len(updates[0].states) for own in islice(self._homes.states.values(), 1)
        ):
            self.write_back()  # Momentum has been turned on.

        def update(params: Arrays, grads: Arrays, states: Any, numbers: Any) -> tuple[Arrays, Any]:
            stepped, new_states, each_number = {}, {}, map(_InPlace, numbers)
            for program, (start, length) in zip(programs, ranges, strict=True):
                own = list(islice(each_number, count_numbers(program)))
                for name in self._names_within(start, length):
                    arrays = [_InPlace(each) for each in (params[name], grads[name], *states[name])]
                    replay(program, arrays, iter(own))
                    stepped[name], _, *new_states[name] = (each.value for each in arrays)
            return stepped, new_states

        self._step(executor, (programs, ranges), update, None, numbers)

    def _names_within(self, start: int, length: int) -> list[str]:
        slices = self.replica.grads.slices.items()
        return [name for name, at in slices if start <= at.offset < start + length]

    def _step(
        self,
        executor: JaxExecutor,
        key: Hashable,
        update: Update,
        state: Any,
        numbers: list[float],
    ) -> Any:
        """Run a step, and give the new `state` of an optimizer that holds its own."""
        functions, inputs, seed = executor.start_fused_step()
        if (step := self._steps.get(key := (functions, key))) is None:
            if len(self._steps) >= _KEPT_STEPS:
                del self._steps[next(iter(self._steps))]
            step = self._steps[key] = self._jitted(functions, update)
        if self._numbers[0] != numbers:
            self._numbers = numbers, self._on_device(np.array(numbers, np.float32))
        variables = self.variables or self._read(functions.trained)
        self.variables, state, results = step(variables, state, inputs, seed, self._numbers[1])
        executor.take_fused_results(results)
        return state

    def _jitted(self, functions: StepFunctions, update: Update) -> Callable[..., Any]:
        def step(held: Variables, state: Any, inputs: Arrays, seed: Any, numbers: Any) -> Any:
            grads, params, aux, results = functions.gradients(held.params, held.aux, inputs, seed)
            if state is None:
                stepped, states = update(params, grads, held.states, numbers)
            else:
                (stepped, state), states = update(params, grads, state, numbers), held.states
            params = _like(held.params, {**params, **stepped})
            return Variables(params, _like(held.aux, aux), states, grads), state, results

        return functions.transform(step, donate_argnums=(0, 1) if self._donated else 1)

    def _read(self, trained: Sequence[str]) -> Variables:
        replica, states = self.replica, dict[str, list[Tensor]]()
        if isinstance(self.updater, FlatUpdater):
            by_offset = {slot.offset: slot for slot in self.updater.slots}
            slots = {name: by_offset[replica.params.slices[name].offset] for name in trained}
            states = {name: self.updater.states_at(slot) for name, slot in slots.items()}
        grads = {name: replica.grads[name] for name in trained}
        self._homes = Variables(dict(replica.params), dict(replica.aux), states, grads)
        device = jax_device(replica.context)
        return jax.block_until_ready(
            _copied(jax.tree.map(lambda t: JaxView(t, device)(), self._homes))
        )

    def _on_device(self, values: np.ndarray) -> Any:
        return jax.device_put(values, jax_device(self.replica.context))


@jax.jit
def _copied(tree: Any) -> Any:
    return jax.tree.map(jnp.copy, tree)


def _like(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    return {name: new[name].reshape(array.shape).astype(array.dtype) for name, array in old.items()}


class _InPlace:
    """An array of JAX's, with the methods of a tensor that a recorded rule calls."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __getattr__(self, method: str) -> Callable[..., _InPlace]:
        def call(*operands: _InPlace) -> _InPlace:
            result = self if method.endswith("_") else _InPlace(None)
            result.value = _FUNCTIONS[method.rstrip("_")](self.value, *(o.value for o in operands))
            return result

        return call


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.divide,
    "sqrt": jnp.sqrt,
    "clamp": jnp.clip,
    "addcmul": lambda total, first, second: total + first * second,
}
