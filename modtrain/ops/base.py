"""What an operator is.

A subclass's annotated fields are its attributes, in MXNet's positional order. Its methods give its
shape rule and its function of plain tensors. That function must not change its inputs, read a
value back from the device or copy one to it: it is compiled, and captured in CUDA and CPU
graphs. An operator that cannot keep to this says so, with `runs_on_host`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, Field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..errors import ArgumentError, ShapeError, UnsupportedError
from .attributes import from_text
from .shapes import Shape, agree, is_known, merge

Shapes = list[Shape | None]
Types = list[torch.dtype | None]

# The most inputs or outputs of one node. It keeps a damaged file from taking the memory.
MOST_ENTRIES = 2**16


def is_note(key: str) -> bool:
    """Whether `key` annotates a node, as `__lr_mult__` does, and is not its operator's."""
    return key.startswith("__") and key.endswith("__")


def numbered(stem: str, count: int) -> tuple[str, ...]:
    return tuple(f"{stem}{position}" for position in range(count))


class Operator:
    """An operator with its attributes set. It is never changed afterwards."""

    name: ClassVar[str]
    fields: ClassVar[dict[str, Field[Any]]]

    # Every input that it can take. Some attributes drop the last ones: see `inputs`.
    arguments: ClassVar[tuple[str, ...]] = ("data",)
    # Those that are auxiliary states, not learned by gradient.
    states: ClassVar[tuple[str, ...]] = ()
    # Those whose type need not be the others', such as indices.
    own_type: ClassVar[tuple[str, ...]] = ()
    # The `__init__` attribute that a variable gets by being given as one of these inputs.
    initializers: ClassVar[Mapping[str, str]] = {}
    differentiable: ClassVar[bool] = True
    # Whether inference may take all the sizes that its inputs leave open to be one size.
    open_sizes_are_equal: ClassVar[bool] = False

    # A tensor for each input in; a tensor out, or a tuple if there are several outputs.
    forward: Callable[..., Any]
    # Takes its place in training, if set. It gives the `running` statistics after the outputs.
    forward_training: Callable[..., Any] | None = None

    @classmethod
    def parse(cls, attrs: Mapping[str, str]) -> "Operator":
        """The operator that MXNet's attribute strings describe."""
        values = {}
        for key, text in attrs.items():
            # As in MXNet, anything given to an operator without attributes is only a note.
            if is_note(key) or not cls.fields:
                continue
            if key not in cls.fields:
                raise UnsupportedError(
                    f"{cls.name} has no attribute '{key}'; it has {', '.join(cls.fields)}"
                )
            try:
                values[key] = from_text(text, cls.fields[key].type)
            except ValueError as error:
                raise ArgumentError(f"{cls.name}'s attribute '{key}' {error}") from None
        for key, field in cls.fields.items():
            if field.default is MISSING and key not in values:
                raise ArgumentError(f"{cls.name} needs the attribute '{key}'")
        return cls(**values)

    def require(self, holds: object, attribute: str, expected: str) -> None:
        """Refuse a value of an attribute that its type alone allows."""
        if not holds:
            raise ArgumentError(
                f"{self.name}'s attribute '{attribute}' must be {expected}, "
                f"but is {getattr(self, attribute)!r}"
            )

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.arguments

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("output",)

    @property
    def running(self) -> Mapping[str, float]:
        """The states that follow a batch statistic in training, each with its momentum."""
        return {}

    @property
    def runs_on_host(self) -> bool:
        """Whether it runs Python that depends on values, so that a recording would be wrong."""
        return False

    def is_random(self, training: bool) -> bool:
        return False

    def expected_shapes(self, data: Shape) -> Mapping[str, Shape]:
        """The shapes of the other inputs, as far as they follow from the first's."""
        return {}

    def also_takes(self, shape: Shape, data: Shape) -> bool:
        """Whether another input may have `shape`, though that is not the expected one."""
        return False

    def output_shape(self, data: Shape, /, *others: Any) -> Shape:
        return data

    def data_shape(self, output: Shape) -> Shape | None:
        """The first input's shape where the output's tells it, even if its rank is unknown."""
        return None

    def output_shapes(self, *shapes: Shape) -> list[Shape]:
        return [self.output_shape(*shapes)] * len(self.outputs)

    def infer(self, shapes: Sequence[Shape | None]) -> tuple[Shapes, Shapes]:
        """The shapes of the inputs and of the outputs, from those of the inputs known so far."""
        inputs = self._complete(list(shapes))
        given = [shape for shape in inputs if shape is not None]
        if len(given) == len(inputs):
            try:
                return inputs, list(self.output_shapes(*given))
            except ShapeError:
                if all(map(is_known, given)):
                    raise
        return inputs, [None] * len(self.outputs)

    @property
    def usual_type(self) -> torch.dtype | None:
        """The inputs' common type where nothing else tells it."""
        return None

    def output_types(self, common: torch.dtype | None) -> Types:
        """The outputs' types, from the inputs' common one. An attribute `dtype` overrides it."""
        return [getattr(self, "dtype", None) or common] * len(self.outputs)

    def input_type(self, name: str, common: torch.dtype) -> torch.dtype:
        """The type of an input that was given none."""
        return common

    def _complete(self, shapes: Shapes) -> Shapes:
        if not shapes or (data := shapes[0]) is None:
            return shapes
        expected = self.expected_shapes(data)
        for position, name in enumerate(self.inputs):
            found = shapes[position]
            if agree(found, expected.get(name)):
                shapes[position] = merge(found, expected.get(name))
            elif found is not None and not self.also_takes(found, data):
                raise ShapeError(
                    f"input '{name}' has shape {found}, but {expected[name]} is expected "
                    f"when '{self.inputs[0]}' has shape {data}"
                )
        return shapes


class Elementwise(Operator):
    """An operator whose inputs and output all have one shape, so that any tells the others'."""

    def expected_shapes(self, data: Shape) -> Mapping[str, Shape]:
        return dict.fromkeys(self.inputs, data)


class Variadic(Operator):
    """An operator that takes any number of inputs."""

    arguments = ()
    num_args: int

    def __post_init__(self) -> None:
        self.require(0 < self.num_args <= MOST_ENTRIES, "num_args", f"from 1 to {MOST_ENTRIES}")

    @property
    def inputs(self) -> tuple[str, ...]:
        return numbered("arg", self.num_args)


class Source(Operator):
    """An operator without inputs. A size of 0 in its shape is left to the rest of the graph.

    `forward` takes the shape, with every size known, and the device.
    """

    arguments = ()
    differentiable = False

    def declared_shape(self) -> Shape | None:
        raise NotImplementedError

    def infer(self, shapes: Sequence[Shape | None]) -> tuple[Shapes, Shapes]:
        return [], [self.declared_shape()]


class LossHead(Operator):
    """An operator where backward starts: it ignores any gradient that reaches its output.

    `forward` takes the data alone, so that prediction needs no label.
    """

    differentiable = False

    # The gradient for the data, from the output and the other inputs.
    gradient: ClassVar[Callable[..., Tensor]]


def predicting(op: Operator) -> Operator:
    """An operator whose training pass computes what `op` does in inference, where there is one."""
    if "use_global_stats" in op.fields:
        return replace(op, use_global_stats=True)  # type: ignore[type-var]
    if "p" in op.fields and op.is_random(True) and not op.is_random(False):
        return replace(op, p=0.0)  # type: ignore[type-var]
    return op
