"""An NNX module, which holds its own variables."""

import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ...errors import ModtrainWarning, ParameterError
from ..calling import Arguments
from .model import MODE_FLAGS, Arrays, FlaxModel, LayerTrace, Leaves

_NOT_STATES = (nnx.Param, nnx.RngState, nnx.Intermediate)


def _is_state(path: Any, value: Any) -> bool:
    return isinstance(value, nnx.Variable) and not isinstance(value, _NOT_STATES)


def _split(module: nnx.Module) -> Any:
    """Its graph, parameters, auxiliary states, random keys, and what stays as it is."""
    return nnx.split(module, nnx.Param, _is_state, nnx.RngKey, ...)


class NNXModel(FlaxModel):
    is_started = holds_variables = True

    def __init__(self, module: nnx.Module, dtype: Any) -> None:
        super().__init__(module, dtype)
        self._graph, params, aux, self._keys, self._rest = _split(module)
        self.params, self.aux = Leaves(params), Leaves(aux)
        self._eval_flags: set[tuple[Any, str]] = set()
        self._find_members()

    def apply(
        self,
        params: Arrays,
        aux: Arrays,
        key: jax.Array,
        arguments: Arguments,
        training: bool,
        trace: LayerTrace | None = None,
    ) -> tuple[Any, Arrays]:
        states = self.params.tree(params), self.aux.tree(aux), _renewed(self._keys, key), self._rest
        module = nnx.merge(self._graph, *states, copy=True)
        self._configure(module, training)
        flags = self._mode_arguments(training)
        if "rngs" in self._arguments:
            flags["rngs"] = nnx.Rngs(jax.random.fold_in(key, 0))
        counts = jax.tree.leaves(nnx.state(module, nnx.RngCount))
        given = self.params.named(nnx.state(module, nnx.Param))
        with _traced(module, trace):
            outputs = module(*arguments[0], **arguments[1], **flags)
        moved, now = nnx.state(module, _is_state, nnx.RngCount, ...)[:2]
        if not training:
            pairs = zip(counts, jax.tree.leaves(now), strict=False)
            self.draws_in_inference |= any(before is not after for before, after in pairs)
            self.draws_in_inference |= "rngs" in flags
        # As by `nnx.WeightNorm`. Values that stay keep the digits that their own type lacks.
        after = self.params.named(nnx.state(module, nnx.Param))
        written = {
            name: jnp.where(new == old, params[name].reshape(old.shape), new)
            for name, old in given.items()
            if (new := after.get(name, old)) is not old and jnp.shape(new) == old.shape
        }
        return outputs, self.aux.named(moved) | written

    def held(self) -> tuple[Arrays, Arrays]:
        params, aux, _ = nnx.state(self.module, nnx.Param, _is_state, ...)
        return self.params.named(params), self.aux.named(aux)

    def hold(self, params: Arrays, aux: Arrays) -> None:
        arrays = {**params, **aux}
        if arrays.keys() <= self._variables.keys():
            for name, array in arrays.items():
                self._variables[name].set_raw_value(array)
        else:  # A variable holds a tree.
            nnx.update(self.module, nnx.merge_state(self.params.tree(params), self.aux.tree(aux)))
        self._known, self._seen = arrays, self._members()

    def note_held(self) -> None:
        self.edited()

    def warn_of_eval_layers(self, fixed: Collection[str]) -> None:
        for path in sorted(
            path for path, name in self._eval_flags if name == "use_running_average"
        ):
            layer = ".".join(map(str, path))
            if any(n.startswith(f"{layer}.") and n not in fixed for n in self.params.paths):
                warnings.warn(
                    f"'{layer}' has trainable weights, but stays in eval mode, since other layers "
                    "of the model are in training mode. If that is not meant, call model.train().",
                    ModtrainWarning,
                    stacklevel=2,
                )
                return

    def edited(self) -> Arrays:
        if list(map(id, self._members())) == list(map(id, self._seen)):
            return {}
        graph, params, aux, keys, rest = _split(self.module)
        held = self.params.named(params) | self.aux.named(aux)
        shapes = {name: jnp.shape(leaf) for name, leaf in held.items()}
        bound = {name: spec.shape for name, spec in (self.params.specs | self.aux.specs).items()}
        if changed := shapes.items() ^ bound.items():
            raise ParameterError(
                f"'{min(changed)[0]}' has been added to the model, removed or reshaped since its "
                "Module was made: make a new Module"
            )
        if graph != self._graph:
            # An attribute, such as a dropout rate, is part of the compiled step.
            self._graph, self._keys, self._rest = graph, keys, rest
            self.revision += 1
        known = self._known
        self._find_members()
        return {name: leaf for name, leaf in held.items() if known[name] is not leaf}

    def variables(self, params: Arrays, aux: Arrays) -> Any:
        return jax.device_put(nnx.merge_state(self.params.tree(params), self.aux.tree(aux)))

    def flattened(self, given: Mapping[Any, Any]) -> dict[str, Any]:
        unused = super().flattened(self._keys) | super().flattened(self._rest)
        return {n: leaf for n, leaf in super().flattened(given).items() if n not in unused}

    def optax_tree(self, params: Arrays) -> Any:
        def is_box(node: Any) -> bool:
            return isinstance(node, nnx.Variable)

        # As `nnx.Optimizer` gives it.
        boxed = super().optax_tree(params)
        return jax.tree.map(lambda box: box.get_raw_value(), boxed, is_leaf=is_box)

    def _find_members(self) -> None:
        nodes = list(nnx.iter_graph(self.module))
        self._layers = [node for _, node in nodes if isinstance(node, nnx.Module)]
        self._variables = {
            ".".join(map(str, path)): node
            for path, node in nodes
            if isinstance(node, nnx.Variable) and not isinstance(node, nnx.RngState)
        }
        params, aux = self.held()
        self._known, self._seen = {**params, **aux}, self._members()
        # Layers that the user has put in eval mode within a training model stay so.
        layers = nnx.iter_modules(self.module)
        flags = [(path, name, value) for path, layer in layers for name, value in _flags(layer)]
        if any(value is MODE_FLAGS[name] for _, name, value in flags):
            self._eval_flags = {
                (p, n) for p, n, value in flags if p and value is (not MODE_FLAGS[n])
            }

    def _members(self) -> list[Any]:
        """The layers' attributes and the variables' arrays. An edit replaces one of them."""
        attributes = [value for layer in self._layers for value in vars(layer).values()]
        return attributes + [variable.get_raw_value() for variable in self._variables.values()]

    def _configure(self, module: nnx.Module, training: bool) -> None:
        for path, layer in nnx.iter_modules(module):
            for name, _ in _flags(layer):
                trains = training and (path, name) not in self._eval_flags
                setattr(layer, name, MODE_FLAGS[name] == trains)
            # BatchNorm would round its running statistics to that type.
            takes_type = vars(layer).get("dtype", ...) is None
            if self.dtype is not None and takes_type and not isinstance(layer, nnx.BatchNorm):
                setattr(layer, "dtype", self.dtype)  # noqa: B010
                self.is_lowered = True


def _flags(layer: nnx.Module) -> list[tuple[str, bool | None]]:
    found = ((name, vars(layer).get(name, ...)) for name in MODE_FLAGS)
    return [(name, value) for name, value in found if isinstance(value, bool | None)]


def _renewed(keys: Any, key: jax.Array) -> Any:
    """Keys in the shapes of `keys`, each drawn from `key`."""
    leaves, structure = jax.tree.flatten(keys)
    drawn = (
        jax.random.split(jax.random.fold_in(key, number), leaf.shape)
        for number, leaf in enumerate(leaves, 1)
    )
    return jax.tree.unflatten(structure, drawn)


@contextmanager
def _traced(module: nnx.Module, trace: LayerTrace | None) -> Iterator[None]:
    """NNX has no hooks, so the layers' classes are wrapped for the while, as `tabulate` does."""
    if trace is None:
        yield
        return
    layers = [(path, layer) for path, layer in nnx.iter_modules(module) if callable(layer)]
    paths = {id(layer): tuple(map(str, path)) for path, layer in layers}

    def wrapped(cls: type, call: Any) -> Any:
        def traced_call(layer: Any, *args: Any, **kwargs: Any) -> Any:
            if type(layer) is not cls or id(layer) not in paths:
                return call(layer, *args, **kwargs)
            with trace.calling(paths[id(layer)], layer) as returned:
                returned.append(call(layer, *args, **kwargs))
            return returned[0]

        return traced_call

    with ExitStack() as stack:
        for cls, call in {type(layer): type(layer).__call__ for _, layer in layers}.items():
            if "__call__" in vars(cls):
                stack.callback(setattr, cls, "__call__", vars(cls)["__call__"])
            else:
                stack.callback(delattr, cls, "__call__")
            cls.__call__ = wrapped(cls, call)  # type: ignore[method-assign]
        yield
