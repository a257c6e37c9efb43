"""Where a module's parameters get their values: from a dict, an initializer, or the model.

A PyTorch or Flax model holds weights of its own, which are kept in step with the module's.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..engine.base import Engine
from ..engine.network import NetworkEngine
from ..errors import ModtrainWarning, ParameterError
from ..initializer import Uniform, initialize
from ..ndarray import NDArray
from ..parallel.scatter_gather import Tensors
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
        if missing and not allow_missing and (given is not None or not may_start):
            raise ParameterError(
                f"no value was given for {listed(missing)}. Pass allow_missing=True to go on "
                "without, and an initializer to start such afresh."
            )
        values.append(found | _drawn(group, missing, initializer))
    group.set_params(values[0], values[1])


def warn_of_extras(group: DataParallelExecutorGroup, args: Given, drops_last_layer: bool) -> None:
    """A deeper network's checkpoint has a value for every name of a shallower one."""
    model = group.engine.model
    if group.engine.graph is not None or not args:
        return
    # A tied parameter has further names.
    aliases = model.state_dict() if isinstance(model, torch.nn.Module) else ()
    known = {*group.param_names, *group.aux_names, *aliases}
    extras = [name for name in args if name not in known]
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
    held = {name: value for kind in group.read_params() for name, value in kind.items()}
    fresh = {name: held[name] for name in names} | _drawn(group, names, initializer)
    if group.engine.graph is None and not aux and select(args, group.aux_names):
        aux = args
    args, aux = (
        None if given is None else {**given, **select(fresh, own)}
        for given, own in ((args, group.param_names), (aux, group.aux_names))
    )
    return args, aux


def take_from_model(group: DataParallelExecutorGroup, *, only_edits: bool) -> None:
    """Give the devices the model's values: all, or those that the user has changed in it."""
    engine = group.engine
    if isinstance(engine, NetworkEngine) and ((edited := engine.edited()) or not only_edits):
        params, aux = (
            {name: value for name, value in kind.items() if name in edited or not only_edits}
            for kind in engine.own_values()
        )
        if params and only_edits and engine.is_behind:
            warnings.warn(
                f"'{next(iter(params))}' was changed in the model, which lacked the latest "
                "updates, and now replaces the trained values. To edit those, call get_params() "
                "first, which gives them to the model.",
                ModtrainWarning,
                stacklevel=4,
            )
        group.set_params(params, aux)
        give_to_model(group)


def give_to_model(group: DataParallelExecutorGroup, values: Sequence[Any] = ()) -> None:
    """Give the model the devices' values, which a caller that has read them passes on."""
    if isinstance(group.engine, NetworkEngine):
        group.engine.publish(*(values or group.read_params()))
        group.engine.is_behind = False


def by_name(engine: Engine, args: Any, aux: Any) -> tuple[Any, Any]:
    """`arg_params` and `aux_params` by name. For a Flax model they may have come as trees."""
    if isinstance(engine, NetworkEngine):
        args, aux = (given and engine.flattened(given) for given in (args, aux))
    return args, aux


def _drawn(group: DataParallelExecutorGroup, names: Sequence[str], initializer: Any) -> Tensors:
    if initializer is None or not names:
        return {}
    engine, first = group.engine, group.replicas[0]
    held = {**first.params, **first.aux}
    attrs = {} if engine.graph is None else engine.graph.attr_dict()

    def draw(name: str, like: torch.Tensor) -> torch.Tensor:
        value = like.to("cpu", copy=True, memory_format=torch.contiguous_format)
        initialize(initializer, name, attrs.get(name, {}), NDArray(value))
        return value

    if not isinstance(engine, NetworkEngine):
        return {name: draw(name, held[name]) for name in names}
    # An initializer goes by MXNet's names, and expects a weight's outputs on its first axis.
    values = {name: draw(name, held[name]) for name in names if name.endswith("bias")}
    axes = ((0, 1), (0, 1)) if engine.usual_class_axis == 1 else ((-1, -2), (0, 1))
    for name in names:
        if name in first.params and held[name].ndim > 1 and name not in values:
            values[name] = draw(f"{name}_weight", held[name].movedim(*axes)).movedim(*axes[::-1])
    return values
