"""A Linen module, whose variables lie outside it."""

import dataclasses
import re
import zlib
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import torch
from flax import core, errors, linen

from ..calling import Arguments
from .model import MODE_FLAGS, Arrays, FlaxModel, LayerTrace, Leaves, Path, name_in_collections


class LinenModel(FlaxModel):
    def __init__(self, module: linen.Module, dtype: Any) -> None:
        module, variables = module.unbind() if module.scope is not None else (module, None)
        super().__init__(module, dtype)
        self._streams: dict[bool, list[str]] = {True: ["dropout"], False: []}
        if variables:
            self._adopt(variables)

    def start(self, example: Callable[[], Arguments], jit: bool) -> None:
        def init(training: bool, key: jax.Array) -> Any:
            module, flags = self._in_mode(training)
            args, kwargs = example()
            return module.init({"params": key, "dropout": key}, *args, **kwargs, **flags)

        # Some layers run only in training; but a pass in training may count as a step.
        key = jax.random.key(0)
        if jit:
            trees = [jax.eval_shape(partial(init, mode), key) for mode in (False, True)]
        else:
            trees = [init(mode, key) for mode in (False, True)]
        training = len(jax.tree.leaves(trees[1])) > len(jax.tree.leaves(trees[0]))
        key = jax.random.key(int(torch.randint(2**31, ())))
        # It runs once, and optimising it takes several times as long as the rest of `bind`.
        plain = {"xla_backend_optimization_level": 0}
        jitted = jax.jit(init, static_argnums=0, compiler_options=plain)
        self._adopt((jitted if jit else init)(training, key))

    def apply(
        self,
        params: Arrays,
        aux: Arrays,
        key: jax.Array,
        arguments: Arguments,
        training: bool,
        trace: LayerTrace | None = None,
    ) -> tuple[Any, Arrays]:
        module, flags = self._in_mode(training)
        states, streams = self.aux.tree(aux), self._streams[training]
        variables = {"params": self.params.tree(params), **states}
        # A module tells which random streams it uses only by missing them.
        while True:
            rngs = {name: jax.random.fold_in(key, zlib.crc32(name.encode())) for name in streams}
            try:
                with self._intercepted(trace):
                    outputs, moved = module.apply(
                        variables,
                        *arguments[0],
                        **arguments[1],
                        **flags,
                        rngs=rngs,
                        mutable=list(states),
                    )
                return outputs, self.aux.named(moved)
            except errors.InvalidRngError as error:
                missing = re.search(r'needs PRNG for "(.*?)"', str(error))
                if missing is None or missing[1] in streams:
                    raise
                streams.append(missing[1])
                self.draws_in_inference |= not training
                if trace is not None:
                    trace.calls.clear()

    def held(self) -> tuple[Arrays, Arrays]:
        return self._first

    def variables(self, params: Arrays, aux: Arrays) -> Any:
        return jax.device_put({"params": self.params.tree(params), **self.aux.tree(aux)})

    def _adopt(self, variables: Any) -> None:
        collections = dict(core.unfreeze(variables))
        params = collections.pop("params", {})
        states = {name: tree for name, tree in collections.items() if _is_state(name, tree)}
        self.params, self.aux = Leaves(params), Leaves(states, name_in_collections)
        if twice := self.params.paths.keys() & self.aux.paths.keys():
            raise ValueError(f"the model has two variables that would be called '{min(twice)}'")
        self._first = self.params.named(params), self.aux.named(states)
        self.is_started = True

    def _place(self, leaves: Leaves, name: str) -> Path:
        return leaves.paths[name][1 if leaves is self.aux else 0 : -1]

    def _in_mode(self, training: bool) -> tuple[linen.Module, dict[str, Any]]:
        """The module with its attributes set for this mode, and the arguments to call it with."""
        arguments, attributes = self._mode_arguments(training), {}
        for name in MODE_FLAGS.keys() & {field.name for field in dataclasses.fields(self.module)}:
            if name in arguments and getattr(self.module, name) is None:
                continue
            attributes[name] = MODE_FLAGS[name] == training
            # Flax's `merge_param` refuses to be given both.
            if name in arguments and self._arguments[name].default is None:
                del arguments[name]
        return self.module.clone(**attributes), arguments

    def _intercepted(self, trace: LayerTrace | None) -> Any:
        def intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            layer = context.module
            if self.dtype is not None and vars(layer).get("dtype", ...) is None:
                # This is `apply`'s own copy of the layer.
                object.__setattr__(layer, "dtype", self.dtype)
                self.is_lowered = True
            if trace is None or context.method_name != "__call__" or layer.scope is None:
                return method(*args, **kwargs)
            with trace.calling(layer.path, layer) as returned:
                returned.append(method(*args, **kwargs))
            return returned[0]

        is_needed = trace is not None or self.dtype is not None
        return linen.intercept_methods(intercept) if is_needed else nullcontext()


def _is_state(collection: str, tree: Any) -> bool:
    """What `sow` and `perturb` leave belongs to one pass."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: type(node) is tuple)
    is_sown = all(type(leaf) is tuple for leaf in leaves)
    return collection not in ("intermediates", "perturbations") and not is_sown
