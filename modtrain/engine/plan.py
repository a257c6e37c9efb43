"""Everything that follows from the shapes of one device's inputs."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch

from ..batch.normalise import InputSpec
from ..batch.split import count_rows
from ..errors import ShapeError
from ..symbol.labels import ClassLabel, class_labels
from ..symbol.outline import Outline, Shape, Value
from ..symbol.rows import RowFlow, follow_rows, with_rows


@dataclass(frozen=True)
class Plan:
    inputs: dict[str, Shape]
    """Data and labels as the graph takes them, labels that no batch gave included."""
    states: dict[str, Shape]
    """Parameters and auxiliary states."""
    outputs: tuple[Shape, ...]
    rows: RowFlow
    class_labels: tuple[ClassLabel, ...]
    activations: int
    """How many elements a forward pass computes."""
    batch_rows: int
    carried: tuple[str, ...] = ()
    """The inputs that keep their values from batch to batch."""
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    """The inputs that are not read as float32, and the parameters that are not kept so."""
    loss_indices: tuple[ClassLabel, ...] = ()
    """The labels that a loss of the user's own reads as class indices."""

    @cached_property
    def checked_labels(self) -> tuple[ClassLabel, ...]:
        """Those that have a range to keep to."""
        return self.class_labels + self.loss_indices


def make_plan(
    outline: Outline,
    given: Mapping[str, Shape],
    usual: Mapping[str, Shape],
    described: InputSpec,
    input_names: Collection[str],
) -> Plan:
    """The plan for the `given` inputs. Variables that are not among `input_names` are states.

    The `usual` shapes say what a label should look like where the graph does not.
    """
    data = {name: given[name] for name in described.data}
    rows = count_rows(data, described)
    deduced = outline.infer(data)
    labels = {}
    for name in (name for name in input_names if name not in data):
        wanted = deduced.get(outline.variables[name])
        if wanted is None and name in usual:
            wanted = with_rows(usual[name], described.axis(name), rows)
        if name in given:
            shape = given[name]
            labels[name] = wanted if wanted and differ_by_unit_axes(shape, wanted) else shape
        elif wanted and outline.variables[name] not in deduced:
            labels[name] = wanted

    shapes = _infer(outline, data, labels)
    if unknown := [name for name, value in outline.variables.items() if value not in shapes]:
        raise ShapeError(
            f"the shapes of {unknown} do not follow from the inputs {data | labels}. "
            "Name each input in data_names or label_names and give its shape, and give any other "
            "such variable a shape= of its own."
        )
    variables = {name: shapes[value] for name, value in outline.variables.items()}
    inputs = {name: variables[name] for name in (*data, *input_names)}
    followed = {name: inputs[name] for name in (*data, *labels)}
    return Plan(
        inputs=inputs,
        states={name: shape for name, shape in variables.items() if name not in inputs},
        outputs=tuple(shapes[value] for value in outline.outputs),
        rows=follow_rows(outline, followed, described.axes, inputs.keys() - followed.keys()),
        class_labels=tuple(c for c in class_labels(outline, shapes) if c.name in inputs),
        batch_rows=rows,
        activations=sum(
            math.prod(shape)
            for (node, _), shape in shapes.items()
            if outline.nodes[node].op != "null"
        ),
    )


def differ_by_unit_axes(first: Shape, second: Shape) -> bool:
    """Whether the shapes are the same but for axes of size one, as (N,) and (N, 1) are."""
    return [size for size in first if size != 1] == [size for size in second if size != 1]


def _infer(
    outline: Outline, data: Mapping[str, Shape], labels: Mapping[str, Shape]
) -> dict[Value, Shape]:
    """Infer all shapes. Labels shaped (N, 1) that do not fit get a second try as (N,)."""
    try:
        return outline.infer({**data, **labels})
    except ShapeError:
        squeezed = {n: s[:-1] if s[1:] and s[-1] == 1 else s for n, s in labels.items()}
        if squeezed == labels:
            raise
        return outline.infer({**data, **squeezed})
