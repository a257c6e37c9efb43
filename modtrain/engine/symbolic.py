"""What the engines that run a symbol share."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from .._optional import is_mxnet
from ..batch.normalise import InputSpec
from ..context import Context
from ..ndarray.interop import to_mxnet
from ..symbol.layers import summarise
from ..symbol.outline import Outline, Shape, fixed_gammas
from ..symbol.summary import Summary
from .base import Engine
from .plan import Plan, make_plan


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
    ) -> Plan:
        return make_plan(self.outline, given, usual, described, input_names)

    def last_layer(self, param_names: Collection[str]) -> list[str]:
        nodes = self.outline.nodes
        for node in reversed(nodes):
            read = [nodes[source].name for source, _ in node.inputs if nodes[source].op == "null"]
            if any(name in param_names for name in read):
                return [name for name in read if name in param_names or name in self.aux_names]
        return []

    def summarise(
        self, inputs: Mapping[str, Shape], param_names: Sequence[str], fixed: Collection[str]
    ) -> Summary:
        return summarise(self.model, inputs, param_names, fixed)

    def result(self, tensor: torch.Tensor, context: Context) -> Any:
        array = super().result(tensor, context)
        return to_mxnet(array) if self._speaks_mxnet else array
