"""Where a module's parameters get their values: from a dict, an initializer, or the model."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from ..engine.base import Engine
from ..engine.network import NetworkEngine
from ..errors import ModtrainWarning, ParameterError, UnsupportedError
from ..initializer import Uniform, initialize
from ..ndarray import NDArray
from ..parallel.scatter_gather import Tensors
from ..parallel.weights import check_shapes
from .arguments import listed, select
from .executor_group import DataParallelExecutorGroup

DEFAULT_INITIALIZER = Uniform(0.01)

Given = Mapping[str, Any] | None


def assign(
    group: DataParallelExecutorGroup, initializer: Any, args: Given, aux: Given, allow_missing: bool
) -> None:
    """Set every parameter and state from `args` and `aux`, or in their absence by `initializer`."""
    group.engine.wait()
    may_start = initializer is not None
    if group.engine.graph is None:
        # A `state_dict` has both kinds, and a network has values of its own.
        aux, may_start = aux or (args if select(args, group.aux_names) else None), True
        initializer = None if initializer is DEFAULT_INITIALIZER else initializer
    values = []
    for names, given in ((group.param_names, args), (group.aux_names, aux)):
        found = select(given, names)
        missing = sorted(name for name in names if name not in found)
        if not allow_missing and (given is not None or not may_start):
            _require_all([name for name in missing if name not in group.engine.optional_states])
        values.append(found | _drawn(group, missing, initializer))
    group.set_params(values[0], values[1])


def warn_of_extras(known: Collection[str], args: Given, drops_last_layer: bool) -> None:
    """A deeper network's checkpoint has a value for every name of a shallower one."""
    extras = [name for name in args or () if name not in known]
    if len({name.rpartition(".")[0] for name in extras}) > drops_last_layer:
        message = f"the model has no use for {listed(extras)}. Are these another model's weights?"
        warnings.warn(message, ModtrainWarning, stacklevel=3)


def assign_some(
    group: DataParallelExecutorGroup, args: Given, aux: Given, allow_extra: bool
) -> None:
    """Set just these."""
    args, aux = dict(args or {}), dict(aux or {})
    if group.engine.graph is None:
        aux = {name: args.pop(name) for name in group.aux_names if name in args} | aux
        aux = {name: value for name, value in aux.items() if name not in args}
    group.set_params(args, aux, allow_extra)


def without_last_layer(
    group: DataParallelExecutorGroup, initializer: Any, args: Given, aux: Given
) -> tuple[Given, Given]:
    """`args` and `aux` with new values for the last layer: drawn, or else those that it has."""
    names = group.engine.last_layer(group.param_names)
    if group.engine.graph is None and initializer is DEFAULT_INITIALIZER:
        initializer = None
    held = {name: value for kind in group.named_arrays() for name, value in kind.items()}
    fresh = {name: held[name].clone() for name in names} | _drawn(group, names, initializer)
    if group.engine.graph is None and not aux and select(args, group.aux_names):
        aux = args
    args, aux = (
        None if given is None else {**given, **select(fresh, own)}
        for given, own in ((args, group.param_names), (aux, group.aux_names))
    )
    return args, aux


def give_to_model(engine: NetworkEngine, args: Given, aux: Given, drop_last_layer: bool) -> bool:
    """Load a file's values into a model that is not bound. Returns whether that is all done.

    Only a probe tells which layer is the last, unless the shapes of one layer do not fit.
    """
    held = {name: value for kind in engine.own_values() for name, value in kind.items()}
    given = {**engine.flattened(args or {}), **engine.flattened(aux or {})}
    values = select(given, list(held))
    if drop_last_layer:
        layers = {
            n.rpartition(".")[0] for n, value in values.items() if value.shape != held[n].shape
        }
        if len(layers) == 1:
            engine.assign({n: v for n, v in values.items() if n.rpartition(".")[0] not in layers})
        return False
    _require_all([name for name in held if name not in (*values, *engine.optional_states)])
    check_shapes(values, held)
    warn_of_extras(held, given, False)
    engine.assign(values)
    return True


def by_name(engine: Engine, args: Any, aux: Any) -> tuple[Any, Any]:
    """`arg_params` and `aux_params` by name. For a Flax model they may have come as trees."""
    if isinstance(engine, NetworkEngine):
        args, aux = (given and engine.flattened(given) for given in (args, aux))
    return args, aux


def _require_all(missing: Sequence[str]) -> None:
    if missing:
        raise ParameterError(
            f"no value was given for {listed(missing)}. Pass allow_missing=True to go on "
            "without, and an initializer to start such afresh."
        )


def _drawn(group: DataParallelExecutorGroup, names: Sequence[str], initializer: Any) -> Tensors:
    if initializer is None or not names:
        return {}
    engine, first = group.engine, group.replicas[0]
    if first.shards:
        raise UnsupportedError("an initializer needs whole parameters: apply it before fully_shard")
    held = {**first.params, **first.aux}
    attrs = {} if engine.graph is None else engine.graph.attr_dict()

    def draw(name: str, like: torch.Tensor) -> torch.Tensor:
        value = like.to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)
        initialize(initializer, name, attrs.get(name, {}), NDArray(value))
        return value

    if not isinstance(engine, NetworkEngine):
        return {name: draw(name, held[name]) for name in names}
    # An initializer goes by MXNet's names, and expects a weight's outputs on its first axis.
    values = {name: draw(name, held[name]) for name in names if name.endswith("bias")}
    axes = ((0, 1), (0, 1)) if engine.objective.usual_class_axis == 1 else ((-1, -2), (0, 1))
    for name in names:
        if name in first.params and held[name].ndim > 1 and name not in values:
            values[name] = draw(f"{name}_weight", held[name].movedim(*axes)).movedim(*axes[::-1])
    return values
