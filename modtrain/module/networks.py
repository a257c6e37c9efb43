"""Keeping a PyTorch or Flax model, which holds weights of its own, in step with its module."""

import warnings
from collections.abc import Sequence
from typing import Any

from ..batch.normalise import as_descs
from ..engine.base import Engine
from ..engine.network import NetworkEngine
from ..errors import ModtrainWarning
from ..io import DataDesc
from .executor_group import DataParallelExecutorGroup
from .names import InputNames


def prepare(
    engine: NetworkEngine, names: InputNames, data_shapes: Any, label_shapes: Any
) -> InputNames:
    """Show the model its inputs, and return the names that it then has.

    A network takes its inputs by position, so an iterator's own names for them will do.
    """
    data, labels = as_descs(data_shapes), as_descs(label_shapes)
    data_names, label_names = _renamed(names.data, data), _renamed(names.labels, labels)
    engine.name_inputs(data_names, label_names)
    engine.prepare(*InputNames(engine.arg_names, data_names, label_names).match(data, labels, True))
    return InputNames(engine.arg_names, data_names, label_names)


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


def _renamed(names: list[str], descs: Sequence[DataDesc]) -> list[str]:
    given = [desc.name for desc in descs]
    return given if len(given) == len(names) and set(given).isdisjoint(names) else names
