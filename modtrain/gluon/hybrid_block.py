"""A block that can be traced into a symbol."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from .. import ndarray, symbol
from .._files import StrPath
from ..errors import DeviceError, ParameterError, UnsupportedError
from ..ndarray import NDArray
from ..ops.shapes import Shape
from ..symbol import Symbol
from . import nesting
from .block import Block
from .cached_op import CachedOp
from .nesting import Structure
from .parameter import DeferredInitializationError, Parameter
from .parameter_dict import ParameterDict

_ONE_INPUT = (None,)


class Trace(NamedTuple):
    """What a block made of variables in the place of its inputs."""

    inputs: list[Symbol]
    outputs: Symbol
    structure: Structure
    """How the outputs are nested."""

    @property
    def input_names(self) -> list[str]:
        return [str(each.name) for each in self.inputs]


class HybridBlock(Block):
    """A block whose subclass defines `hybrid_forward(F, x, ..., **params)`.

    Called on arrays, `F` is `mx.nd` and `params` are the arrays of its own parameters. Called on
    symbols, `F` is `mx.sym`, they are variables, and it gives a symbol.
    """

    def __init__(self, prefix: str | None = None, params: ParameterDict | None = None) -> None:
        super().__init__(prefix, params)
        self._active = False
        self._input_structure: Structure = _ONE_INPUT
        self._clear_cached_op()

    def hybrid_forward(self, F: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        """What a call computes, with the operators of `F`. A subclass defines it."""
        raise NotImplementedError(f"{type(self).__name__} must define hybrid_forward()")

    def forward(self, x: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        leaves, structure = nesting.flatten((x, *args))
        kinds = {isinstance(each, NDArray) for each in leaves}
        if len(kinds) != 1:
            found = "both" if kinds else f"a {type(x).__module__}.{type(x).__name__}"
            raise TypeError(f"{type(self).__name__} takes NDArrays or Symbols, but got {found}")
        if not kinds.pop():
            with self.name_scope():
                variables = {name: param.var() for name, param in self._reg_params.items()}
                return self.hybrid_forward(symbol, x, *args, **kwargs, **variables)

        self._input_structure = structure
        with (context := leaves[0].context):
            if self._active and not kwargs:
                return self._call_cached_op(leaves)
            try:
                arrays = {name: param.data(context) for name, param in self._reg_params.items()}
            except DeferredInitializationError:
                self.infer_shape(x, *args)
                for param in self._reg_params.values():
                    param._finish_deferred_init()
                arrays = {name: param.data(context) for name, param in self._reg_params.items()}
            return self.hybrid_forward(ndarray, x, *args, **kwargs, **arrays)

    def hybridize(self, active: bool = True, backend: str | None = None, **kwargs: Any) -> None:
        """From the next call on, trace it once and run the graph as a module runs a symbol.

        As in MXNet, `hybrid_forward` is then not called again until `hybridize` or `cast` is.
        `kwargs`, such as `static_alloc`, tune MXNet's executor and have no effect.
        """
        if backend is not None:
            raise UnsupportedError(f"modtrain has no backend {backend!r} to partition a graph for")
        self._active = bool(active)
        self._clear_cached_op()
        super().hybridize(active, **kwargs)

    def register_child(self, block: Block, name: str | None = None) -> None:
        if not isinstance(block, HybridBlock):
            raise ValueError(
                "a HybridBlock's children must be HybridBlocks, but one is a "
                f"{type(block).__name__}. For a Sequential, use HybridSequential."
            )
        super().register_child(block, name)
        self._clear_cached_op()

    def cast(self, dtype: Any) -> None:
        self._clear_cached_op()
        super().cast(dtype)

    def infer_shape(self, *args: Any) -> None:
        """Complete the shapes of all parameters from these inputs."""
        leaves, self._input_structure = nesting.flatten(args)
        self._infer_shapes(self._cached_graph, [each.shape for each in leaves])

    def infer_type(self, *args: Any) -> None:
        """Give each parameter the type that these inputs call for."""
        leaves, self._input_structure = nesting.flatten(args)
        for param, dtype in self._inferred(
            "type", self._cached_graph, [each.dtype for each in leaves]
        ):
            param.cast(dtype)

    def export(self, path: StrPath, epoch: int = 0, remove_amp_cast: bool = True) -> None:
        """Write `path-symbol.json` and `path-NNNN.params`, for `SymbolBlock.imports` or a module.

        The input is called "data", or if its last call had several, "data0", "data1" and so on.
        """
        graph, args, aux = self._as_checkpoint()
        graph.save(f"{path}-symbol.json", remove_amp_cast)
        values = {f"arg:{n}": a for n, a in args.items()} | {f"aux:{n}": a for n, a in aux.items()}
        ndarray.save(f"{path}-{epoch:04d}.params", values)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_traces": {}, "_cached_ops": {}}

    def _clear_cached_op(self) -> None:
        self._traces: dict[Structure, Trace] = {}
        self._cached_ops: dict[Structure, CachedOp] = {}

    @property
    def _cached_graph(self) -> Trace:
        """The trace for inputs that are nested as the last ones were."""
        if (structure := self._input_structure) not in self._traces:
            self._traces[structure] = self._trace(structure)
        return self._traces[structure]

    def _trace(self, structure: Structure, names: Sequence[str] | None = None) -> Trace:
        if names is None:
            count = nesting.count(structure)
            names = ["data"] if count == 1 else [f"data{number}" for number in range(count)]
        inputs = [symbol.var(name) for name in names]
        variables = {name: param.var() for name, param in self._reg_params.items()}
        with self.name_scope():
            result = self.hybrid_forward(symbol, *nesting.unflatten(inputs, structure), **variables)
        outputs, nested = nesting.flatten(result)
        if not outputs or not all(isinstance(each, Symbol) for each in outputs):
            raise TypeError(
                f"{type(self).__name__}.hybrid_forward must return symbols when it is given some. "
                "Compute with F, and not with mx.nd."
            )
        return Trace(inputs, symbol.Group(outputs), nested)

    def _parameters_in(self, trace: Trace) -> dict[str, Parameter]:
        params, inputs = self.collect_params(), trace.input_names
        names = [name for name in trace.outputs.list_inputs() if name not in inputs]
        if unknown := [name for name in names if name not in params]:
            raise ParameterError(
                f"the graph of {type(self).__name__} reads '{unknown[0]}', which is neither an "
                "input nor among collect_params(). Is it of a block that was not made a child?"
            )
        return {name: params[name] for name in names}

    def _inferred(
        self, what: str, trace: Trace, of_inputs: Sequence[Any]
    ) -> Iterator[tuple[Parameter, Any]]:
        graph, params = trace.outputs, self._parameters_in(trace)
        names = graph.list_arguments() + graph.list_auxiliary_states()
        given = {
            n: each for n, each in zip(trace.input_names, of_inputs, strict=True) if n in names
        }
        if what == "shape":
            given |= {name: param.shape for name, param in params.items()}
        args, _, aux = getattr(graph, f"infer_{what}_partial")(**given)
        for name, found in zip(names, args + aux, strict=True):
            if found and name in params:
                yield params[name], found

    def _infer_shapes(self, trace: Trace, of_inputs: Sequence[Shape | None]) -> None:
        for param, shape in self._inferred("shape", trace, of_inputs):
            param.shape = shape

    def _call_cached_op(self, inputs: list[NDArray]) -> Any:
        context, trace = inputs[0].context, self._cached_graph
        if elsewhere := [each.context for each in inputs if each.context != context]:
            raise DeviceError(f"a hybridized block got inputs on {context} and on {elsewhere[0]}")
        if (op := self._cached_ops.get(self._input_structure)) is None:
            op = CachedOp(trace.outputs, trace.input_names, self._parameters_in(trace))
            self._cached_ops[self._input_structure] = op
        if pending := [param for param in op.params.values() if param._deferred_init]:
            self._infer_shapes(trace, [each.shape for each in inputs])
            for param in pending:
                param._finish_deferred_init()
        return nesting.unflatten(op(inputs, context), trace.structure)

    def _as_checkpoint(
        self, input_names: Sequence[str] | None = None
    ) -> tuple[Symbol, dict[str, NDArray], dict[str, NDArray]]:
        """Its graph, and copies of the arguments and of the auxiliary states."""
        flat = (None,) * len(input_names or ())
        trace = self._trace(flat, input_names) if input_names else self._cached_graph
        values = {name: param._reduce() for name, param in self._parameters_in(trace).items()}
        aux = {name: values.pop(name) for name in trace.outputs.list_auxiliary_states()}
        return trace.outputs, values, aux

    @contextmanager
    def _unhybridized(self) -> Iterator[None]:
        active, self._active = self._active, False
        try:
            yield
        finally:
            self._active = active
