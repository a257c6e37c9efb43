"""What the engines that run a symbol share."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from .._optional import is_mxnet
from ..batch.normalise import InputSpec
from ..batch.rows import count_rows
from ..context import Context
from ..errors import ShapeError
from ..ndarray.interop import to_mxnet
from ..symbol.labels import class_labels
from ..symbol.layers import summarise
from ..symbol.outline import Outline, Shape, Value, fixed_gammas
from ..symbol.rows import follow_rows, with_rows
from ..symbol.summary import Summary
from .base import Engine
from .shape_plan import ShapePlan, differ_by_unit_axes


class SymbolEngine(Engine):
    """`model` is the symbol as the user holds it, and `symbol` the same in the engine's library."""

    def __init__(self, model: Any, symbol: Any) -> None:
        self.model = self.graph = model
        self.symbol = symbol
        self.outline = Outline(symbol)
        self.arg_names = symbol.list_arguments()
        self.aux_names = symbol.list_auxiliary_states()
        self.output_names = model.list_outputs()
        self.unit_params = fixed_gammas(self.outline)
        self._speaks_mxnet = is_mxnet(model, "symbol.Symbol")

    def plan(
        self,
        given: Mapping[str, Shape],
        usual: Mapping[str, Shape],
        described: InputSpec,
        input_names: Collection[str],
    ) -> ShapePlan:
        outline = self.outline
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
                "Name each input in data_names or label_names and give its shape, and give any "
                "other such variable a shape= of its own."
            )
        variables = {name: shapes[value] for name, value in outline.variables.items()}
        inputs = {name: variables[name] for name in (*data, *input_names)}
        followed = {name: inputs[name] for name in (*data, *labels)}
        return ShapePlan(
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

    def last_layer(self, param_names: Collection[str]) -> list[str]:
        return last_layer(self.outline, param_names, self.aux_names)

    def summarise(
        self, inputs: Mapping[str, Shape], param_names: Sequence[str], fixed: Collection[str]
    ) -> Summary:
        return summarise(self.model, inputs, param_names, fixed)

    def result(self, tensor: torch.Tensor, context: Context) -> Any:
        array = super().result(tensor, context)
        return to_mxnet(array) if self._speaks_mxnet else array


def last_layer(outline: Outline, params: Collection[str], states: Collection[str]) -> list[str]:
    """The parameters and states of a graph's last node that reads any of `params`."""
    nodes = outline.nodes
    for node in reversed(nodes):
        read = [nodes[source].name for source, _ in node.inputs if nodes[source].op == "null"]
        if any(name in params for name in read):
            return [name for name in read if name in params or name in states]
    return []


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
