"""What can be asked of a graph's outputs: their variables, shapes and types."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ..errors import ModtrainWarning, ShapeError
from ..ops import Shape
from ..ops.dtypes import as_dtype, numpy_type
from ..ops.shapes import is_known
from .graph import Entry, Node, variables_of, walk
from .inference import infer_shapes, infer_types

Inferred = tuple[list[Any], list[Any], list[Any]]


class SymbolGraph:
    """The read-only part of a `Symbol`, and all that lowering and executors need."""

    __slots__ = ("_heads",)

    def __init__(self, heads: Iterable[Entry]) -> None:
        self._heads = tuple(heads)

    def list_inputs(self) -> list[str]:
        """The names of all variables: arguments and auxiliary states."""
        return [node.name for node in walk(self._heads) if node.op is None]

    def list_arguments(self) -> list[str]:
        """The names of the data, the labels and the learned parameters."""
        return [node.name for node in variables_of(walk(self._heads))[0]]

    def list_auxiliary_states(self) -> list[str]:
        """The names of the states that are not learned by gradient, such as running means."""
        return [node.name for node in variables_of(walk(self._heads))[1]]

    def list_outputs(self) -> list[str]:
        """The names of the outputs, in order."""
        return [head.name for head in self._heads]

    def debug_str(self) -> str:
        """A line for each node: its operator, name, inputs and attributes."""
        return "".join(
            f"{node}({', '.join(entry.name for entry in node.inputs)}) {node.attrs or ''}\n"
            for node in walk(self._heads)
        )

    def infer_shape(self, /, *args: Any, **kwargs: Any) -> Inferred | tuple[None, None, None]:
        """The shapes of the arguments, the outputs and the auxiliary states, as three lists.

        Give the known shapes by name, or in the order of `list_arguments`. If they leave any shape
        open, a warning names it and the result is three Nones.
        """
        shapes = self.infer_shape_partial(*args, **kwargs)
        if all(shape and is_known(shape) for group in shapes for shape in group):
            return shapes
        self._warn_open("shape", [bool(shape) and is_known(shape) for shape in shapes[0]])
        return None, None, None

    def infer_shape_partial(self, /, *args: Any, **kwargs: Any) -> Inferred:
        """As `infer_shape`, with () for a shape left open and 0 for a size left open."""
        nodes, given = self._given("shape", args, kwargs)
        known = infer_shapes(nodes, {name: as_shape(name, shape) for name, shape in given.items()})
        return self._three_lists(nodes, lambda entry: known[entry] or ())

    def infer_type(self, /, *args: Any, **kwargs: Any) -> Inferred | tuple[None, None, None]:
        """As `infer_shape`, for NumPy's types."""
        types = self.infer_type_partial(*args, **kwargs)
        if not any(None in group for group in types):
            return types
        self._warn_open("type", types[0])
        return None, None, None

    def infer_type_partial(self, /, *args: Any, **kwargs: Any) -> Inferred:
        """As `infer_type`, with None for a type left open."""
        nodes, given = self._given("type", args, kwargs)
        known = infer_types(nodes, {name: as_dtype(dtype) for name, dtype in given.items()})
        return self._three_lists(nodes, lambda entry: (dtype := known[entry]) and numpy_type(dtype))

    def _given(
        self, what: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[Node], dict[str, Any]]:
        """The graph's nodes, and the shapes or types that were given, by variable."""
        if args and kwargs:
            raise ValueError(f"give the known {what}s either by position or by name, not both")
        nodes = walk(self._heads)
        arguments, states = variables_of(nodes)
        if len(args) > len(arguments):
            raise ValueError(f"got {len(args)} {what}s for {len(arguments)} arguments")
        names = [node.name for node in arguments + states]
        if unknown := kwargs.keys() - set(names):
            raise ShapeError(
                f"a {what} was given for '{min(unknown)}', but the symbol's variables are "
                f"{', '.join(names)}"
            )
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        return nodes, {name: value for name, value in given.items() if value is not None}

    def _three_lists(self, nodes: list[Node], value: Callable[[Entry], Any]) -> Inferred:
        arguments, states = (
            [value(Entry(node)) for node in group] for group in variables_of(nodes)
        )
        return arguments, list(map(value, self._heads)), states

    def _warn_open(self, what: str, is_settled: Sequence[object]) -> None:
        arguments = zip(variables_of(walk(self._heads))[0], is_settled, strict=True)
        names = [node.name for node, settled in arguments if not settled]
        names = names or [head.name for head in self._heads]
        warnings.warn(
            f"the {what}s of {', '.join(names[:10])}{', ...' * (len(names) > 10)} do not follow "
            f"from those given; pass them to infer_{what}",
            ModtrainWarning,
            stacklevel=3,
        )


def as_shape(name: str, sizes: Sequence[int]) -> Shape:
    try:
        shape = tuple(map(operator.index, sizes))
    except TypeError:
        raise TypeError(f"the shape of '{name}' must be a tuple of integers: {sizes!r}") from None
    if any(size < 0 for size in shape):
        raise ShapeError(f"the shape of '{name}' has a negative size: {shape}")
    return shape
