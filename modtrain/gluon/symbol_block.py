"""A symbol as a block."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .. import symbol
from .._files import StrPath
from .._validation import as_list
from ..ndarray import NDArray
from ..ops.batch_norm import BatchNorm
from ..ops.dtypes import as_dtype
from ..symbol.graph import walk
from . import nesting
from .hybrid_block import HybridBlock, Trace
from .nesting import Structure
from .parameter_dict import ParameterDict


class SymbolBlock(HybridBlock):
    """Computes `outputs` from the variables `inputs`. All other variables are its parameters.

    `params` holds those that exist already, such as the `collect_params()` of the block that
    `outputs` came from. It is always hybridized.
    """

    def __init__(self, outputs: Any, inputs: Any, params: ParameterDict | None = None) -> None:
        super().__init__()
        self._prefix, self._params = "", ParameterDict("", params)
        variables, _ = nesting.flatten(inputs)
        if odd := [each for each in variables if each.get_children() is not None]:
            raise ValueError(f"a SymbolBlock's inputs must be variables, but one is {odd[0]}")
        is_alone = isinstance(outputs, (list, tuple)) and len(outputs) == 1
        heads, structure = nesting.flatten(outputs[0] if is_alone else outputs)
        self._graph = Trace(variables, symbol.Group(heads), structure)
        self._make_parameters()
        common = len(os.path.commonprefix(list(self._params)))  # noqa: RUF071 (no paths)
        self._reg_params = {name[common:]: param for name, param in self._params.items()}

    @staticmethod
    def imports(
        symbol_file: StrPath,
        input_names: str | Sequence[str],
        param_file: StrPath | None = None,
        ctx: Any = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
    ) -> SymbolBlock:
        """A block from the files of `export` or of a module. Values keep their saved types."""
        block = SymbolBlock(symbol.load(symbol_file), list(map(symbol.var, as_list(input_names))))
        if param_file is not None:
            options: dict[str, Any] = {"cast_dtype": True, "dtype_source": "saved"}
            block.collect_params().load(param_file, ctx, allow_missing, ignore_extra, **options)
        return block

    def forward(self, x: Any, *args: Any) -> Any:
        leaves, _ = nesting.flatten((x, *args))
        names, graph = self._graph.input_names, self._graph.outputs
        if len(leaves) != len(names):
            raise TypeError(f"the block takes the inputs {names}, but got {len(leaves)} array(s)")
        if isinstance(leaves[0], NDArray):
            with leaves[0].context:
                return self._call_cached_op(leaves)
        given = dict(zip(names, leaves, strict=True)) | {n: p.var() for n, p in self.params.items()}
        composed = graph(name=None, **{name: given[name] for name in graph.list_inputs()})
        return nesting.unflatten(list(composed), self._graph.structure)

    def cast(self, dtype: Any) -> None:
        super().cast(dtype)
        if as_dtype(dtype) is torch.float16:
            for node in walk(self._graph.outputs._heads):
                for entry in node.inputs[1:] if isinstance(node.op, BatchNorm) else ():
                    if entry.name in self.params:
                        self.params[entry.name].cast("float32")

    def reset_ctx(self, ctx: Any) -> None:
        """Move all parameters to this context, or to each of a list."""
        self.collect_params().reset_ctx(ctx)

    def __repr__(self) -> str:
        return f"SymbolBlock({', '.join(self._graph.input_names)} -> {self._graph.outputs})"

    def _trace(self, structure: Structure, names: Sequence[str] | None = None) -> Trace:
        if names is None:
            return self._graph
        inputs = [symbol.var(name) for name in names]
        outputs, nested = nesting.flatten(self.forward(*inputs))
        return Trace(inputs, symbol.Group(outputs), nested)

    def _make_parameters(self) -> None:
        graph, inputs = self._graph.outputs, self._graph.input_names
        states, attrs = graph.list_auxiliary_states(), graph.attr_dict()
        names = graph.list_arguments() + states
        shapes, types = (
            dict(zip(names, found[0] + found[2], strict=True))
            for found in (graph.infer_shape_partial(), graph.infer_type_partial())
        )
        shared: Any = self._params._shared or {}
        for name in (name for name in names if name not in inputs):
            init = attrs.get(name, {}).get("__init__")
            settings = {
                "grad_req": "null" if name in states else "write",
                "shape": shapes[name] or None,
                "dtype": types[name] or np.float32,
                # GluonCV gives operators an initializer object, of which only the repr is left.
                "init": None if str(init).startswith("<") else init,
                "allow_deferred_init": True,
            }
            self.params.get(name, **({} if name in shared else settings))
