"""A symbol bound to arrays: the user's, or new ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ..context import Context, as_context, torch_device
from ..errors import (
    DeviceError,
    ParameterError,
    ShapeError,
    UnsupportedError,
    lacking,
)
from ..ndarray import NDArray, zeros
from ..ndarray.interop import as_tensor
from ..ops.base import predicting
from .base import SymbolGraph
from .graph import substitute, walk
from .internals import Internals
from .lowering import Program, lower
from .outline import Outline, fixed_gammas

Arrays = dict[str, NDArray]


class Executor:
    """Runs a symbol on the arrays that it was bound to. `Symbol.bind` and `simple_bind` make one.

    The arrays are live: `forward` reads `arg_dict` and `aux_dict` and overwrites `outputs`, and
    `backward` writes or adds to `grad_dict`, which has None for an argument without a gradient.
    """

    def __init__(
        self,
        symbol: SymbolGraph,
        ctx: Context,
        args: Arrays,
        grads: Arrays,
        aux: Arrays,
        grad_req: Mapping[str, str],
    ) -> None:
        self._symbol, self._ctx = symbol, ctx
        self.arg_dict, self.aux_dict = args, aux
        self.grad_dict = {name: grads.get(name) for name in args}
        self._grad_req = {name: grad_req[name] for name in grads if grad_req[name] != "null"}
        variables = (args | aux).items()
        _, shapes, _ = symbol.infer_shape_partial(**{name: a.shape for name, a in variables})
        _, types, _ = symbol.infer_type_partial(**{name: a.dtype for name, a in variables})
        self.outputs = [zeros(s, ctx, dtype) for s, dtype in zip(shapes, types, strict=True)]
        self._programs: dict[bool, Program] = {}
        self._pass: Pass | None = None
        self._has_trained = False
        self._watched: Callable[..., Any] | None = None
        """What gives a monitor the layers' gradients for the last forward pass."""
        self._monitor: tuple[Callable[[str, NDArray], None], bool] | None = None

    @property
    def arg_arrays(self) -> list[NDArray]:
        """`arg_dict`'s arrays, in the symbol's order."""
        return list(self.arg_dict.values())

    @property
    def grad_arrays(self) -> list[NDArray | None]:
        """Their gradients, with None where there is none."""
        return list(self.grad_dict.values())

    @property
    def aux_arrays(self) -> list[NDArray]:
        """`aux_dict`'s arrays, in the symbol's order."""
        return list(self.aux_dict.values())

    @property
    def output_dict(self) -> Arrays:
        """The outputs, by name."""
        names = self._symbol.list_outputs()
        if len(set(names)) < len(names):
            raise ValueError(f"the outputs {names} do not all have their own name; use `outputs`")
        return dict(zip(names, self.outputs, strict=True))

    def forward(self, is_train: bool = False, **kwargs: Any) -> list[NDArray]:
        """Copy `kwargs` into the arguments of those names, and compute `outputs`."""
        if unknown := kwargs.keys() - self.arg_dict.keys():
            raise TypeError(f"'{min(unknown)}' is not among the arguments {list(self.arg_dict)}")
        _assign([(name, self.arg_dict[name], value) for name, value in kwargs.items()])
        is_train, self._pass, self._watched = bool(is_train), None, None
        for name in self._unit_args if is_train else ():
            self.arg_dict[name][:] = 1
        if is_train not in self._programs:
            self._programs[is_train] = lower(self._symbol, training=is_train)

        variables = self._variables()
        if self._monitor is not None:
            callback, with_inputs = self._monitor
            for name, value in self._internals.outputs(
                variables, is_train, with_inputs=with_inputs
            ):
                callback(name, NDArray(value, self._ctx))
            if is_train:
                self._watched = self._internals.gradients(variables, self._grad_req)
        self._pass = Pass(self._programs[is_train], variables, self._grad_req if is_train else ())
        self._has_trained = is_train
        for array, output in zip(self.outputs, self._pass.outputs, strict=True):
            if (array._tensor.shape, array._tensor.dtype) != (output.shape, output.dtype):
                array._tensor = array._tensor.new_empty(output.shape, dtype=output.dtype)
            array._tensor.copy_(output.detach())
        return self.outputs

    def backward(self, out_grads: Any = None, is_train: bool = True) -> None:
        """Compute gradients, in the mode of the last `forward`; before any, in that of inference.

        Outputs that are not losses need theirs in `out_grads`: an array, a list or a dict by name.
        """
        variables, done = self._variables(), self._pass
        if done is None or not self._has_trained:
            done = Pass(self._predicting, variables, self._grad_req)
        starts = self._starts(out_grads, done.program.needs_out_grad_for(self._grad_req))
        grads, watched, self._watched = done.gradients(starts), self._watched, None
        if watched is not None and self._monitor is not None:
            for name, value in watched(list(map(starts.get, range(len(self.outputs))))):
                self._monitor[0](name, NDArray(value, self._ctx))
        for name, req in self._grad_req.items():
            array: Any = self.grad_dict[name]
            if req == "write":
                array[:] = grads.get(name, 0)
            elif name in grads:
                array[:] = as_tensor(array) + grads[name]
        if is_train:
            done.move_states(variables)

    def copy_params_from(
        self,
        arg_params: Mapping[str, Any],
        aux_params: Mapping[str, Any] | None = None,
        allow_extra_params: bool = False,
    ) -> None:
        """Copy values into the bound arrays: all of them or, if one does not fit, none."""
        copies = []
        for given, held in ((arg_params, self.arg_dict), (aux_params or {}, self.aux_dict)):
            if (extra := given.keys() - held.keys()) and not allow_extra_params:
                raise ParameterError(
                    f"the executor has no array called '{min(extra)}'. "
                    "Pass allow_extra_params=True to ignore such."
                )
            copies += [(name, held[name], given[name]) for name in given if name in held]
        _assign(copies)

    def reshape(
        self, partial_shaping: bool = False, allow_up_sizing: bool = False, **kwargs: Any
    ) -> Executor:
        """An executor for inputs of these shapes, on the same memory wherever that is enough.

        Other arrays may change shape only with `partial_shaping`, and any may grow only with
        `allow_up_sizing`. One that grows starts from zeros.
        """
        kwargs = {name: kwargs[name] for name in self.arg_dict | self.aux_dict if name in kwargs}
        arg_shapes, _, aux_shapes = self._symbol.infer_shape_partial(**kwargs)
        shapes = dict(zip(self.arg_dict | self.aux_dict, arg_shapes + aux_shapes, strict=True))

        def resized(name: str, array: NDArray) -> NDArray:
            shape = shapes[name] if shapes[name] and all(shapes[name]) else array.shape
            if shape == array.shape:
                return array
            change = f"'{name}' would change from shape {array.shape} to {shape}"
            if name not in kwargs and not partial_shaping:
                raise ShapeError(f"{change}. Give its shape too, or pass partial_shaping=True.")
            if math.prod(shape) <= array.size:
                return array.reshape(-1)[: math.prod(shape)].reshape(shape)
            if not allow_up_sizing:
                raise ShapeError(f"{change}. Pass allow_up_sizing=True to allocate it anew.")
            return zeros(shape, self._ctx, array.dtype)

        args, grads, aux = (
            {name: resized(name, array) for name, array in arrays.items() if array is not None}
            for arrays in (self.arg_dict, self.grad_dict, self.aux_dict)
        )
        grad_req = dict.fromkeys(grads, "null") | self._grad_req
        other = Executor(self._symbol, self._ctx, args, grads, aux, grad_req)
        other._programs, other._monitor = self._programs, self._monitor
        other.outputs = [
            own.reshape(-1)[: new.size].reshape(new.shape) if 0 < new.size <= own.size else new
            for own, new in zip(self.outputs, other.outputs, strict=True)
        ]
        return other

    def set_monitor_callback(
        self, callback: Callable[[str, NDArray], None] | None, monitor_all: bool = False
    ) -> None:
        """Have `forward` call `callback(name, array)` with each layer's outputs; None ends that.

        With `monitor_all`, it gets the layers' inputs too.
        """
        self._monitor = None if callback is None else (callback, monitor_all)

    def debug_str(self) -> str:
        """The graph, and the memory of the bound arrays. Scripts read the last line but one."""
        arrays = (*self.arg_arrays, *self.grad_arrays, *self.aux_arrays, *self.outputs)
        size = sum(as_tensor(array).nbytes for array in arrays if array is not None)
        return (
            f"{self._symbol.debug_str()}Total {size >> 20} MB allocated\n"
            "Activations are not counted: PyTorch allocates them in each pass\n"
        )

    def _variables(self) -> dict[str, torch.Tensor]:
        return {name: as_tensor(array) for name, array in (self.arg_dict | self.aux_dict).items()}

    def _starts(self, out_grads: Any, needed: Sequence[bool]) -> dict[int, torch.Tensor]:
        names = self._symbol.list_outputs()
        if isinstance(out_grads, Mapping):
            out_grads = [out_grads.get(name) for name in names]
        elif not isinstance(out_grads, (list, tuple)):
            out_grads = [out_grads]
        if len(out_grads) > len(names) and any(needed):
            raise ShapeError(f"got {len(out_grads)} out_grads for the outputs {names}")
        starts = {}
        for output in (output for output, is_needed in enumerate(needed) if is_needed):
            if output >= len(out_grads) or out_grads[output] is None:
                raise ValueError(f"backward() needs out_grads, as '{names[output]}' is not a loss")
            what = f"the gradient for '{names[output]}'"
            starts[output] = _fitting(what, self.outputs[output], out_grads[output])
        return starts

    @cached_property
    def _internals(self) -> Internals:
        return Internals(self._symbol)

    @cached_property
    def _predicting(self) -> Program:
        return lower(predicting_layers(self._symbol), training=True)

    @cached_property
    def _unit_args(self) -> list[str]:
        return fixed_gammas(Outline(self._symbol))


def _fitting(what: str, array: NDArray, value: Any) -> torch.Tensor:
    if (tensor := as_tensor(value)).shape != array.shape:
        raise ShapeError(f"{what} has shape {tuple(tensor.shape)}, but should have {array.shape}")
    return tensor


def _assign(copies: Sequence[tuple[str, NDArray, Any]]) -> None:
    checked = [(array, _fitting(f"'{name}'", array, value)) for name, array, value in copies]
    for array, tensor in checked:
        array[:] = tensor


def bind(
    symbol: SymbolGraph,
    ctx: Any,
    args: Any,
    args_grad: Any,
    grad_req: Any,
    aux_states: Any,
    group2ctx: Any,
) -> Executor:
    """`Symbol.bind`."""
    if group2ctx:
        raise lacking("group2ctx is set, but modtrain runs a whole graph on one device")
    context, names = as_context(ctx), symbol.list_arguments()
    arrays = _by_name("args", args, names, context)
    grads = _by_name("args_grad", args_grad or {}, names, context, may_lack=True)
    aux = _by_name("aux_states", aux_states or {}, symbol.list_auxiliary_states(), context)
    for name, grad in grads.items():
        if grad.shape != arrays[name].shape:
            raise ShapeError(
                f"args_grad has shape {grad.shape} for '{name}', which has {arrays[name].shape}"
            )
    return Executor(symbol, context, arrays, grads, aux, _requests(grad_req, names))


def simple_bind(
    symbol: SymbolGraph,
    ctx: Any,
    shapes: Mapping[str, Any],
    grad_req: Any,
    type_dict: Mapping[str, Any] | None,
    stype_dict: Mapping[str, str] | None,
    group2ctx: Any,
    shared_arg_names: Sequence[str] | None,
    shared_exec: Executor | None,
    shared_buffer: MutableMapping[str, NDArray] | None,
) -> Executor:
    """`Symbol.simple_bind`."""
    if sparse := [name for name, stype in (stype_dict or {}).items() if stype != "default"]:
        raise lacking(f"stype_dict makes '{sparse[0]}' sparse, but all storage is dense")
    names, aux_names = symbol.list_arguments(), symbol.list_auxiliary_states()
    specs = _shapes_and_types(symbol, names + aux_names, shapes, type_dict or {})
    # On its own, `shared_exec` only offers working memory.
    shares = shared_arg_names or shared_buffer is not None
    shared = {*(shared_arg_names or ()), *aux_names} if shares else set()

    def allocate(name: str, theirs: Mapping[str, Any], key: str) -> NDArray:
        shape, dtype = specs[name]
        if name in shared and theirs.get(name) is not None:
            return theirs[name]
        if shared_buffer is None or name in aux_names or name in (shared_arg_names or ()):
            return zeros(shape, ctx, dtype)
        size, held = math.prod(shape), shared_buffer.get(key)
        if held is None or held.size < size or held.dtype != dtype:
            held = shared_buffer[key] = zeros(shape, ctx, dtype)
        return held.reshape(-1)[:size].reshape(shape)

    their_arrays = shared_exec.arg_dict | shared_exec.aux_dict if shared_exec else {}
    their_grads = shared_exec.grad_dict if shared_exec else {}
    requests = _requests(grad_req, names)
    args, aux = ({n: allocate(n, their_arrays, n) for n in each} for each in (names, aux_names))
    grads = {n: allocate(n, their_grads, f"grad of {n}") for n in names if requests[n] != "null"}
    return bind(symbol, ctx, args, grads, requests, aux, group2ctx)


def _shapes_and_types(
    symbol: SymbolGraph, names: Sequence[str], shapes: Mapping[str, Any], types: Mapping[str, Any]
) -> dict[str, tuple[Any, Any]]:
    """Each variable's shape and type. Names that the symbol lacks are passed over, as in MXNet."""
    shapes, types = ({n: given[n] for n in names if n in given} for given in (shapes, types))
    args, _, aux = symbol.infer_shape_partial(**shapes)
    found = dict(zip(names, args + aux, strict=True))
    if unknown := [name for name, shape in found.items() if not shape or not all(shape)]:
        raise ShapeError(
            f"the shapes of {unknown[:10]} do not follow from {shapes}. "
            "Give each input's shape by its name, as in simple_bind(ctx, data=(8, 3))."
        )
    args, _, aux = symbol.infer_type_partial(**types)
    dtypes = (dtype or np.float32 for dtype in args + aux)
    return dict(zip(names, zip(found.values(), dtypes, strict=True), strict=True))


def _by_name(
    role: str, given: Any, names: Sequence[str], context: Context, *, may_lack: bool = False
) -> Arrays:
    if isinstance(given, (list, tuple)):
        if len(given) != len(names):
            raise ValueError(f"{role} has {len(given)} arrays for the variables {list(names)}")
        given = dict(zip(names, given, strict=True))
    elif not isinstance(given, Mapping):
        raise TypeError(f"{role} must be a list or a dict of NDArrays, but is {given!r}")
    arrays = {name: given[name] for name in names if given.get(name) is not None}
    if not may_lack and (missing := [name for name in names if name not in arrays]):
        raise ValueError(f"{role} has no array for {missing}")
    for name, array in arrays.items():
        if not isinstance(array, NDArray):
            raise TypeError(f"{role} needs an NDArray for '{name}', not a {type(array).__name__}")
        if as_tensor(array).device != torch_device(context):
            raise DeviceError(f"{role} has '{name}' on {array.context}, but binds to {context}")
    return arrays


def _requests(given: Any, names: Sequence[str]) -> dict[str, str]:
    """What each argument's gradient is for. Those that a dict leaves out have none."""
    if isinstance(given, Mapping):
        given = [given.get(name, "null") for name in names]
    elif given is None or isinstance(given, str):
        given = [given or "null"] * len(names)
    elif len(given) != len(names):
        raise ValueError(f"grad_req has {len(given)} entries for the arguments {list(names)}")
    if invalid := set(given) - {"write", "add", "null"}:
        raise ValueError(f"grad_req must be 'write', 'add' or 'null', but has {invalid.pop()!r}")
    return dict(zip(names, given, strict=True))


class Pass:
    """Runs `program`, and keeps what it takes to differentiate by the variables in `wanted`."""

    def __init__(
        self, program: Program, variables: Mapping[str, torch.Tensor], wanted: Collection[str]
    ) -> None:
        self.program = program
        # `.data` has a version counter of its own, so arrays may be written before backward.
        aliases = {name: variables[name].data for name in program.inputs}
        self._leaves = {
            name: tensor.requires_grad_()
            for name, tensor in aliases.items()
            if name in wanted and tensor.is_floating_point()
        }
        with torch.set_grad_enabled(bool(self._leaves)):
            self.outputs, *self._losses, self._statistics = program.function(*aliases.values())

    def gradients(self, out_grads: Mapping[int, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The gradient of each variable that the losses, or these outputs, depend on."""
        seeds = [*zip(*self._losses, strict=True)]
        seeds += [(self.outputs[output], grad) for output, grad in out_grads.items()]
        seeds = [(root, grad.to(root)) for root, grad in seeds if root.requires_grad]
        if not seeds:
            return {}
        roots, starts = zip(*seeds, strict=True)
        leaves = list(self._leaves.values())
        grads = torch.autograd.grad(roots, leaves, starts, retain_graph=True, allow_unused=True)
        return {name: g for name, g in zip(self._leaves, grads, strict=True) if g is not None}

    def move_states(self, variables: Mapping[str, torch.Tensor]) -> None:
        """Move the running statistics towards this batch's, last layer first."""
        rates = self.program.rates(self._leaves)
        moves = list(zip(self.program.running, self._statistics, rates, strict=True))
        for (name, _), statistic, rate in reversed(moves):
            variables[name].lerp_(statistic.detach().to(variables[name]), rate)


def predicting_layers(symbol: SymbolGraph, *, strict: bool = True) -> SymbolGraph:
    """A copy whose training pass gives the outputs of `symbol` in inference.

    If `strict`, it must draw no random numbers, so that it repeats a pass that has been run.
    """
    heads = substitute(symbol._heads, {})
    for node in walk(heads):
        node.op = node.op and predicting(node.op)
        if node.op and node.op.is_random(True) and (strict or not node.op.is_random(False)):
            raise UnsupportedError(
                f"{node} draws random numbers, so backward() needs forward(is_train=True)"
            )
    return SymbolGraph(heads)
