"""The engine of a `Module` that is given a hybrid block.

The block's graph is a PyTorch model on the memory of the block's own parameters, so whatever a
module does for a PyTorch model, it does for this.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ..engine.losses import LossSpec
from ..engine.symbolic import last_layer
from ..engine.torch.nn.engine import TorchNetworkEngine
from ..io import DataDesc
from ..ndarray.interop import as_tensor
from ..symbol.layers import summarise
from ..symbol.outline import Outline, Shape
from ..symbol.summary import Summary
from ..symbol.torch_module import SymbolModule
from .block import Block
from .hybrid_block import HybridBlock


class _BlockModel(SymbolModule):
    """It has the block's parameters once `take_parameters` has been called."""

    def __init__(self, block: HybridBlock, input_names: Sequence[str]) -> None:
        nn.Module.__init__(self)
        self.trace = block._trace((None,) * len(input_names), input_names)
        self.block, self.block_params = block, block._parameters_in(self.trace)
        self._symbol, self.data_names = self.trace.outputs, list(input_names)
        self._attributes = {}

    def forward(self, *inputs: Tensor) -> Any:  # type: ignore[override]
        return super().forward(*inputs)

    @property
    def has_values(self) -> bool:
        return all(param._data is not None for param in self.block_params.values())

    def initialize(self, shapes: Sequence[Shape | None]) -> None:
        """Have the block make the values that it lacks, for inputs of these shapes."""
        self.block._infer_shapes(self.trace, shapes)
        for param in self.block_params.values():
            if param._data is None and param._deferred_init is None:
                param.initialize()
            param._finish_deferred_init()

    def take_parameters(self) -> None:
        """Follow the block, whose parameters a script may have replaced, moved or frozen."""
        states = self._symbol.list_auxiliary_states()
        for name, param in self.block_params.items():
            tensor = as_tensor(param.list_data()[0]).data
            if name not in self._attributes:
                self._keep(name, tensor, is_state=name in states, is_trained=False)
            own = getattr(self, self._attributes[name])
            if own.data_ptr() != tensor.data_ptr():
                own.data = tensor
            own.requires_grad_(param.grad_req != "null" and name not in states)
        trained = [name for name, param in self.block_params.items() if param.grad_req != "null"]
        self._rates = self._programs[True].rates(trained)

    def give_parameters(self) -> None:
        """The block's first context has the new values already."""
        for param in self.block_params.values():
            for other in param.list_data()[1:]:
                as_tensor(other).copy_(as_tensor(param.list_data()[0]))


class _BlockLoss(nn.Module):
    """The mean over the rows of what a loss block gives for all outputs and labels."""

    def __init__(self, loss: HybridBlock, inputs: int) -> None:
        super().__init__()
        self.graph = _BlockModel(loss, [f"input{number}" for number in range(inputs)])

    def forward(self, outputs: Any, *labels: Tensor) -> Tensor:
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        values = self.graph(*outputs, *labels)
        return values.sum() / len(values)


class BlockEngine(TorchNetworkEngine):
    def __init__(
        self,
        block: Block,
        loss: LossSpec | None,
        data_names: Sequence[str],
        label_names: Sequence[str],
        compile: bool | str,
        precision: str,
    ) -> None:
        self._models = [model := _BlockModel(_hybrid(block), data_names)]
        self.symbol = model.trace.outputs
        if loss is not None and loss.is_models_own:
            raise ValueError("a block takes its loss beside it, such as gluon.loss.L2Loss()")
        if loss is not None and isinstance(loss.function, Block):
            function = _BlockLoss(_hybrid(loss.function), len(self.symbol) + len(label_names))
            function.graph.initialize([None] * len(function.graph.data_names))
            loss = replace(loss, function=function, weight=loss.weight or "rows")
            self._models.append(function.graph)
        self._depth = 0
        self._take_parameters()
        super().__init__(model, loss, compile, precision)
        self._outline = Outline(self.symbol)
        self.channels_last = any(node.op == "Convolution" for node in self._outline.nodes)

    @property
    def has_values(self) -> bool:
        return bool(self.model._attributes) or not self.model.block_params

    def prepare(self, data: Sequence[DataDesc], labels: Sequence[DataDesc]) -> None:
        if not self.has_values:
            shapes = {desc.name: desc.shape for desc in data}
            self.model.initialize([shapes[name] for name in self.objective.data_names])
            self.model.take_parameters()
            self.live_model.rescan()
        super().prepare(data, labels)

    @contextmanager
    def in_call(self, training: bool | None = None) -> Iterator[None]:
        if self._depth == 0 and not self.live_model.placement.is_away:
            self._take_parameters()
        self._depth += 1
        try:
            with super().in_call(training):
                yield
        finally:
            self._depth -= 1
            self.end_step()

    def end_step(self) -> None:
        super().end_step()
        for model in self._models if self._depth == 0 and self.has_values else ():
            model.give_parameters()

    def multipliers(self, kind: str) -> dict[str, float]:
        params = self.model.block_params.items()
        return {name: getattr(param, kind) for name, param in params if getattr(param, kind) != 1}

    def last_layer(self, param_names: Collection[str]) -> list[str]:
        return last_layer(self._outline, param_names, self.aux_names)

    def summarise(
        self, inputs: Mapping[str, Shape], param_names: Sequence[str], fixed: Collection[str]
    ) -> Summary:
        names = zip(self.model.data_names, self.objective.data_names, strict=True)
        shapes = {own: inputs[name] for own, name in names}
        return summarise(self.symbol, shapes, param_names, {*fixed, *self.frozen()})

    def _take_parameters(self) -> None:
        for model in self._models:
            if model.has_values:
                model.take_parameters()


def _hybrid(block: Block) -> HybridBlock:
    if not isinstance(block, HybridBlock):
        raise TypeError(
            f"a module runs a block's graph, and a {type(block).__name__} has none. Make it a "
            "HybridBlock, or train it with autograd and a gluon.Trainer."
        )
    return block
