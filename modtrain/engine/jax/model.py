"""What Flax's two kinds of module have in common."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey

from ...errors import UnsupportedError
from ...symbol.outline import Shape
from ...symbol.summary import Layer, Role, Weight
from ..calling import Arguments
from ..outputs import named_outputs

Path = tuple[str, ...]
Arrays = Mapping[str, Any]

# The least whole number after which float32 has gaps.
_EXACT = 2**24


class Leaves:
    """The structure of a `tree`, whose leaves `name` calls by their paths."""

    def __init__(self, tree: Any, name: Callable[[Path], str] = ".".join) -> None:
        self._name = name
        self._structure = jax.tree.structure(tree)
        self.paths: dict[str, Path] = {}
        self.specs: dict[str, jax.ShapeDtypeStruct] = {}
        for path, leaf in leaves_by_path(tree):
            if (own := name(path)) in self.paths:
                raise ValueError(f"the model has two variables that would be called '{own}'")
            _check_storable(own, leaf := jnp.asarray(leaf))
            self.paths[own], self.specs[own] = path, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)

    def named(self, tree: Any) -> dict[str, Any]:
        """The leaves of a tree like the first."""
        return {self._name(path): leaf for path, leaf in leaves_by_path(tree)}

    def as_given(self, arrays: Arrays, dtype: Any = None) -> dict[str, Any]:
        """`arrays`, each in its leaf's shape, and in `dtype` or else its leaf's."""
        leaves = {}
        for name, spec in self.specs.items():
            array, wanted = arrays[name].reshape(spec.shape), dtype or spec.dtype
            if not jnp.issubdtype(wanted, jnp.floating):
                array = array.round()  # A count may have been averaged over the devices.
            leaves[name] = array.astype(wanted)
        return leaves

    def tree(self, arrays: Arrays, dtype: Any = None) -> Any:
        """The tree of `as_given`."""
        return jax.tree.unflatten(self._structure, self.as_given(arrays, dtype).values())


def leaves_by_path(tree: Any) -> Iterator[tuple[Path, Any]]:
    """The box that Flax may keep around an array adds nothing to its path."""
    for keys, leaf in jax.tree.leaves_with_path(tree):
        keys = keys[:-1] if keys[-1:] == (GetAttrKey("value"),) else keys
        yield tuple(jax.tree_util.keystr((key,), simple=True) for key in keys), leaf


def name_in_collections(path: Path) -> str:
    """In Linen's variables, only the unusual collections are part of a name."""
    return ".".join(path[1:] if path[0] in ("params", "batch_stats") and path[1:] else path)


def _check_storable(name: str, leaf: jax.Array) -> None:
    if jnp.issubdtype(leaf.dtype, jnp.floating) or leaf.dtype == bool:
        return
    if not jnp.issubdtype(leaf.dtype, jnp.integer) or (np.abs(np.asarray(leaf)) > _EXACT).any():
        raise UnsupportedError(
            f"a Module keeps variables in float32, which cannot hold '{name}' of type {leaf.dtype}"
        )


MODE_FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}
"""The names by which models are told their mode, and the value of each in training."""


@dataclass
class LayerCall:
    path: Path
    type: str
    shapes: tuple[Shape, ...] = ()
    has_calls: bool = False


class LayerTrace:
    """Notes the layers that run, in the order in which they start."""

    def __init__(self) -> None:
        self.calls: list[LayerCall] = []

    @contextmanager
    def calling(self, path: Path, layer: Any) -> Iterator[list[Any]]:
        """Put what the layer returns into the list."""
        self.calls.append(call := LayerCall(path, type(layer).__name__))
        returned: list[Any] = []
        yield returned
        call.shapes = tuple(tuple(output.shape) for _, output in named_outputs(returned))
        call.has_calls = self.calls[-1] is not call


class FlaxModel(ABC):
    """A module as a pure function of named arrays. Its layers compute in `dtype`, if given."""

    params: Leaves
    aux: Leaves
    is_started = False
    """Whether it has its variables."""
    holds_variables = False
    """Whether the module has them in itself, where a script reads and writes them."""
    draws_in_inference = False
    """Known once it has been applied, as is `is_lowered`."""
    is_lowered = False
    """Whether any layer has taken up `dtype`."""
    revision = 0
    """Grows when `apply` has become another function."""

    def __init__(self, module: Any, dtype: Any) -> None:
        if not callable(module):
            raise TypeError(f"{type(module).__name__} needs a __call__ that takes the data")
        self.module, self.dtype = module, dtype
        self._arguments = inspect.signature(type(module).__call__).parameters

    def start(self, example: Callable[[], Arguments], jit: bool) -> None:  # noqa: B027
        """Make the variables, for inputs like those that `example` makes."""

    @abstractmethod
    def apply(
        self,
        params: Arrays,
        aux: Arrays,
        key: jax.Array,
        arguments: Arguments,
        training: bool,
        trace: LayerTrace | None = None,
    ) -> tuple[Any, Arrays]:
        """What the module returns, and its auxiliary states after that."""

    @abstractmethod
    def held(self) -> tuple[Arrays, Arrays]:
        """The parameters and auxiliary states that the module came with, or holds now."""

    def hold(self, params: Arrays, aux: Arrays) -> None:  # noqa: B027
        """Give these to a module that `holds_variables`. They are `as_given`."""

    def note_held(self) -> None:  # noqa: B027
        """Take its variables as they are now for known."""

    def edited(self) -> Arrays:
        """The variables that a script has changed since they were known. It suits every step."""
        return {}

    def warn_of_eval_layers(self, fixed: Collection[str]) -> None:  # noqa: B027
        """Say if a layer that is trained will keep its statistics."""

    @abstractmethod
    def variables(self, params: Arrays, aux: Arrays) -> Any:
        """NumPy's arrays as the tree that Flax's own functions take."""

    def flattened(self, given: Mapping[Any, Any]) -> dict[str, Any]:
        """The arrays of such a tree, or of one of its collections, by name."""
        known = self.params.paths.keys() | self.aux.paths.keys()

        def name_of(path: Path) -> str:
            # Without a target, Orbax restores the box around an array as a dict.
            paths = [path, path[:-1]] if path[1:] and path[-1] == "value" else [path]
            names = [name for p in paths for name in (".".join(p), name_in_collections(p))]
            return next((name for name in names if name in known), names[-1])

        return {name_of(path): leaf for path, leaf in leaves_by_path(dict(given))}

    def optax_tree(self, params: Arrays) -> Any:
        """The parameters as a hand-written loop shows them to Optax, in float32."""
        return self.params.tree(params, jax.numpy.float32)

    def layers(self, trace: LayerTrace) -> list[Layer]:
        """Those that have variables or call no others. One that never ran leaves its to another."""
        called = {call.path for call in trace.calls}
        weights: dict[Path, list[Weight]] = {}
        kinds: list[tuple[Role, Leaves]] = [("trained", self.params), ("auxiliary", self.aux)]
        for role, leaves in kinds:
            for name, spec in leaves.specs.items():
                owner = self._place(leaves, name)
                while owner and owner not in called:
                    owner = owner[:-1]
                weights.setdefault(owner, []).append(Weight(name, spec.shape, role))
        return [
            Layer(".".join(c.path) or "model", c.type, c.shapes, tuple(weights.get(c.path, ())))
            for c in trace.calls
            if c.path in weights or not c.has_calls
        ]

    def _place(self, leaves: Leaves, name: str) -> Path:
        """The path of the layer that has this variable."""
        return leaves.paths[name][:-1]

    def _mode_arguments(self, training: bool) -> dict[str, Any]:
        return {n: value == training for n, value in MODE_FLAGS.items() if n in self._arguments}
