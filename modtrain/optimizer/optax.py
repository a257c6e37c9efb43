"""An Optax transformation on a module's flat buffers."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from torch import Tensor

from .. import _cuda
from ..errors import ParameterError, UnsupportedError
from ..ndarray.jax_views import JaxView, flat_range, pack, unpack
from .flat import Slot, adjacent
from .foreign import ForeignOptimizer

_RATE = "learning_rate"

Arrays = Mapping[str, Any]


@runtime_checkable
class ParamTree(Protocol):
    """Turns parameters by name into the tree that Optax is shown, and back."""

    def param_tree(self, arrays: Mapping[str, Any]) -> Any: ...
    def param_arrays(self, tree: Any) -> Mapping[str, Any]: ...


class OptaxOptimizer(ForeignOptimizer):
    """Runs `transformation` on the parameter tree of `model`, in one executable.

    Its rate is known where `optax.inject_hyperparams` has put it into the state. Of several, the
    first is reported, and the others are set in proportion.
    """

    def __init__(
        self,
        transformation: Any,
        model: object,
        *,
        rescale_grad: float,
        lr_scheduler: Any = None,
        **settings: Any,
    ) -> None:
        if not isinstance(model, ParamTree):
            raise TypeError("an Optax transformation needs a Flax model")
        if settings:
            raise ValueError(
                f"the transformation is already made, and cannot take {list(settings)}"
            )
        super().__init__(rescale_grad=rescale_grad, lr_scheduler=lr_scheduler)
        self._optax = _OptaxState(transformation, model)
        if lr_scheduler is not None:
            self._require_settable_rate()

    @property
    def rule(self) -> str:
        return self._optax.rule

    @property
    def learning_rate(self) -> float:
        """Under a schedule of Optax's, that of the last update. NaN if the state has none."""
        if self.lr_scheduler is not None:
            return self.lr_scheduler(self.num_update)
        return next((float(own.hyperparams[_RATE]) for own in _rated(self._optax.state)), math.nan)

    def set_learning_rate(self, lr: float) -> None:
        self._require_settable_rate()
        super().set_learning_rate(lr)
        self._set_rate(lr)

    def attach(self, weights: Any, slots: Mapping[str, Slot]) -> None:
        self._optax.attach(weights.flat, slots)

    def step_all(self, grads: Any) -> None:
        if self.lr_scheduler is not None:
            self._set_rate(self.learning_rate)
        self._optax.step(grads.flat if self.rescale_grad == 1 else grads.flat * self.rescale_grad)

    def step_within(self, run: Callable[[Any, Any, list[float]], Any]) -> None:
        """`step_all` in the caller's executable. `run(update, state, numbers)` gives a state."""
        if self.lr_scheduler is not None:
            self._set_rate(self.learning_rate)
        self._optax.state = run(self._optax.update_arrays, self._optax.state, [self.rescale_grad])

    def get_state(self) -> Any:
        leaves = {name: _stored(leaf) for name, leaf in _named(self._optax.state).items()}
        return {"states": leaves, "rates": self._optax.first_settings}

    def set_state(self, state: Any) -> None:
        held = self._optax
        own, saved = _named(held.state), state["states"]
        for name, leaf in own.items():
            if (wanted := _stored(leaf).shape) != saved[name].shape:
                raise ParameterError(
                    f"the optimizer state '{name}' has shape {saved[name].shape}, but the model "
                    f"needs {wanted}"
                )
        # Settings that the script now gives otherwise apply as given.
        before = state["rates"] or {}
        given = {name for name, value in held.first_settings.items() if before.get(name) != value}
        leaves = (leaf if n in given else _restored(saved[n], leaf) for n, leaf in own.items())
        tree = jax.tree.unflatten(jax.tree.structure(held.state), leaves)
        held.state = jax.device_put(tree, held.device)

    def _require_settable_rate(self) -> None:
        rated = list(_rated(self._optax.outline))
        if not rated or any(_RATE in getattr(own, "hyperparams_states", ()) for own in rated):
            raise UnsupportedError(
                "the rate of this Optax transformation cannot be set. Give it a constant one "
                "through inject_hyperparams, as in optax.inject_hyperparams(optax.adam)(1e-3)."
            )

    def _set_rate(self, rate: float) -> None:
        held = self._optax
        for own, first in zip(_rated(held.state), held.first_rates, strict=True):
            scaled = rate * (first / held.first_rates[0] if held.first_rates[0] else 1)
            value = np.asarray(scaled, own.hyperparams[_RATE].dtype)
            own.hyperparams[_RATE] = jax.device_put(value, held.device)


class _OptaxState:
    """A transformation with its state. Parameters that are not trained are shown to it as zeros."""

    def __init__(self, transformation: Any, model: ParamTree) -> None:
        self._transformation, self._model = transformation, model
        self._state: Any = None
        self._slots: Mapping[str, Slot] | None = None
        self._grads: tuple[Tensor, JaxView] | None = None
        self.first_settings: dict[str, Any] = {}
        self.first_rates: list[float] = []
        self.outline = jax.eval_shape(lambda: transformation.init(model.param_tree({})))
        kinds = ", ".join(dict.fromkeys(type(node).__name__ for node in _nodes(self.outline)))
        layout = zlib.crc32(" ".join(_named(self.outline)).encode())
        self.rule = f"optax({kinds}, layout {layout:08x})"

    @property
    def state(self) -> Any:
        """Made on first use, when the workers have agreed on the weights that it may copy."""
        if self._state is None:
            start = jax.jit(lambda flat: self._transformation.init(self._unpacked(flat)))
            self._state = state = jax.device_put(start(self._weights()), self.device)
            settings = [getattr(node, "hyperparams", {}).values() for node in _nodes(state)]
            given = {id(value) for values in settings for value in values}
            self.first_settings = {
                n: v.tolist() for n, v in _named(state).items() if id(v) in given
            }
            self.first_rates = [float(own.hyperparams[_RATE]) for own in _rated(state)]
        return self._state

    @state.setter
    def state(self, state: Any) -> None:
        self._state = state

    def attach(self, weights: Tensor, slots: Mapping[str, Slot]) -> None:
        backend = "gpu" if weights.is_cuda else "cpu"
        devices, index = jax.local_devices(backend=backend), weights.device.index or 0
        self.device = next((d for d in devices if d.local_hardware_id == index), devices[0])
        self._weights = JaxView(weights, self.device)
        names = {slot: name for name, slot in slots.items()}
        groups = [{names[slot]: slot for slot in each} for each in adjacent(list(names))]
        self._targets = [flat_range(weights, group) for group in groups]
        if slots == self._slots:
            return

        def update(flat: jax.Array, flat_grads: jax.Array, state: Any) -> Any:
            params, grads = unpack(flat, slots), unpack(flat_grads, slots)
            stepped, state = self.update_arrays(params, grads, state, [1.0])
            return [pack(stepped, group) for group in groups], state

        self._slots, self._update = slots, jax.jit(update, donate_argnums=2)

    def update_arrays(self, params: Arrays, grads: Arrays, state: Any, numbers: Any) -> Any:
        """The trained `params` and the state after a step. The one number rescales `grads`."""
        trained, as_tree = list(self._slots or ()), self._model.param_tree
        before = as_tree({name: params[name] for name in trained})
        scaled = as_tree({name: grads[name] * numbers[0] for name in trained})
        updates, state = self._transformation.update(scaled, state, before)
        stepped = self._model.param_arrays(optax.apply_updates(before, updates))
        return {name: stepped[name] for name in trained}, state

    def step(self, grads: Tensor) -> None:
        if self._grads is None or self._grads[0] is not grads:
            self._grads = grads, JaxView(grads, self.device)
        stepped, self._state = self._update(self._weights(), self._grads[1](), self.state)
        for target, flat in zip(self._targets, stepped, strict=True):
            target.copy_(_cuda.from_dlpack(flat))

    def _unpacked(self, flat: jax.Array) -> Any:
        return self._model.param_tree(unpack(flat, self._slots or {}))


def _nodes(state: Any) -> Iterator[Any]:
    """The named tuples in `state`, which are what Optax makes it of."""
    if hasattr(state, "_fields"):
        yield state
    if isinstance(state, (tuple, list, dict)):
        for inner in state.values() if isinstance(state, dict) else state:
            yield from _nodes(inner)


def _rated(state: Any) -> Iterator[Any]:
    return (node for node in _nodes(state) if _RATE in getattr(node, "hyperparams", ()))


def _named(state: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _stored(leaf: Any) -> np.ndarray:
    array = np.array(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
    return array if array.dtype.kind in "biuf" else array.astype(np.float32)


def _restored(array: np.ndarray, like: Any) -> Any:
    if _is_key(like):
        return jax.random.wrap_key_data(jnp.array(array), impl=jax.random.key_impl(like))
    return jnp.array(array.astype(like.dtype))
