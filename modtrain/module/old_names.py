"""Names that are private in MXNet's modules, and that scripts use all the same."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..batch.normalise import as_descs
from ..engine.base import Engine
from ..io import DataDesc
from .arguments import check_names
from .executor_group import DataParallelExecutorGroup
from .names import InputNames
from .optimizing import Optimizing


class _Derived:
    """Unlike a property, it gives way when a subclass assigns the name."""

    def __init__(self, read: Callable[[Any], Any]) -> None:
        self._read = read

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        return self if module is None else self._read(module)


class OldNames:
    """`Module`'s, worked out from these attributes of its own."""

    binded: bool
    optimizer_initialized: bool
    _engine: Engine
    _exec_group: DataParallelExecutorGroup
    _names: InputNames
    _optimizing: Optimizing
    _unbound_params: list[Mapping[str, Any] | None]

    _data_names = _Derived(lambda module: module.data_names)
    _label_names = _Derived(lambda module: module.label_names)
    _output_names = _Derived(lambda module: module.output_names)
    _state_names = _Derived(lambda module: module._names.states)
    _data_shapes = _Derived(lambda module: module.data_shapes if module.binded else None)
    _label_shapes = _Derived(lambda module: module.label_shapes if module.binded else None)

    _params_dirty = False

    @property
    def _param_names(self) -> list[str]:
        return self._names.params

    @property
    def _aux_names(self) -> list[str]:
        return self._engine.aux_names

    @property
    def _optimizer(self) -> Any:
        return self._optimizing.optimizer if self.optimizer_initialized else None

    @property
    def _arg_params(self) -> Mapping[str, Any] | None:
        if not self.binded:
            return self._unbound_params[0]
        arrays = self._exec_group.execs[0].arg_dict
        return {name: arrays[name] for name in self._param_names}

    @_arg_params.setter
    def _arg_params(self, values: Mapping[str, Any]) -> None:
        if self.binded:
            self._exec_group.set_params(values, None, allow_extra=True)
        else:
            self._unbound_params[0] = values

    @property
    def _aux_params(self) -> Mapping[str, Any] | None:
        return self._exec_group.execs[0].aux_dict if self.binded else self._unbound_params[1]

    @_aux_params.setter
    def _aux_params(self, values: Mapping[str, Any]) -> None:
        if self.binded:
            self._exec_group.set_params({}, values, allow_extra=True)
        else:
            self._unbound_params[1] = values

    def _sync_params_from_devices(self) -> None:
        """There is nothing to fetch, as `_arg_params` and `_aux_params` are live."""

    def _reset_bind(self) -> None:
        self.binded = False


def check_input_names(symbol: Any, names: Sequence[str], typename: str, throw: bool) -> None:
    """Without `throw` the names are labels, which may serve metrics alone."""
    if throw:
        check_names(names, symbol.list_arguments(), f"{typename}_names")


def parse_data_desc(
    data_names: Sequence[str], label_names: Sequence[str], data_shapes: Any, label_shapes: Any
) -> tuple[list[DataDesc], list[DataDesc] | None]:
    """The shapes as descriptions, once the data is known to have those names."""
    data, _ = InputNames(data_names, data_names, None).match(data_shapes, None, False)
    return data, None if label_shapes is None else as_descs(label_shapes)
