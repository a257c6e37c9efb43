"""Whether a model's Python does the same in every step, so that its kernels can be replayed.

A replay would silently freeze a `random.random()`, a step counter or a global that a script
changes. So the model's code is read, and anything that is not known to be harmless rules it out.
"""

import dis
import inspect
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from ...._torch_private import hook_tables, submodule_table
from ..runners.base import Ineligible

_TRUSTED = ("torch", "math", "operator", "_operator", "einops")
_BUILTINS = frozenset(
    {"abs", "enumerate", "isinstance", "len", "list", "max", "min", "range", "reversed", "round"}
    | {"sum", "super", "tuple", "zip", "int", "float", "dict", "AssertionError", "ValueError"}
)
_WRITES = frozenset({"STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "IMPORT_NAME"})
_ESCAPES = frozenset(
    # These take values out of a tensor, or put values into one, unseen by a tracer.
    {"item", "tolist", "numpy", "cpu", "from_numpy", "data_ptr", "checkpoint", "load", "save"}
    | {"tensor_split", "pack_padded_sequence", "pad_packed_sequence", "synchronize"}
    # These change the model, or what it draws from.
    | {"register_buffer", "add_module", "train", "eval", "__dict__", "__setattr__"}
    | {"seed", "manual_seed", "set_rng_state", "fork_rng", "Generator"}
)
_UNNAMED = "a closure or a callable object"
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)
_RUN_OUTSIDE_A_STEP = frozenset({"__init__", "extra_repr", "reset_parameters"})


class ModuleGuards:
    """What a replay relies on: a static model's layers, and attributes such as a dropout rate."""

    def __init__(self, modules: list[nn.Module]) -> None:
        tables = [table for each in modules for table in (vars(each), submodule_table(each))]
        self._places = [
            (table, name, value)
            for table in tables
            for name, value in table.items()
            if (_is_plain(value) or callable(value)) and name != "training"
        ]
        self._sizes = [(table, len(table)) for table in tables]
        self._hooks = hook_tables(modules)

    def have_changed(self) -> bool:
        return (
            any(table.get(name) is not value for table, name, value in self._places)
            or any(len(table) != size for table, size in self._sizes)
            or any(self._hooks)
        )


def make_guards(*code: Any) -> ModuleGuards:
    """What to watch, unless one of these modules and functions is `Ineligible`."""
    modules = [module for each in code if isinstance(each, nn.Module) for module in each.modules()]
    if any(hook_tables(modules)):
        raise Ineligible("the model has hooks, which a graph would not call")
    for module in filter(_is_opaque, modules):
        raise Ineligible(f"the model's {type(module).__name__} cannot be captured")
    entries = [entry for module in modules for entry in _entries(module)]
    entries += [each for each in code if callable(each) and not isinstance(each, nn.Module)]
    if not all(map((reader := _CodeReader(modules)).is_static, entries)):
        raise Ineligible(f"the model's code uses {reader.culprit}, which may differ between steps")
    return ModuleGuards(modules)


class _CodeReader:
    """Reads code. Any attribute that it names may be that of any of `modules`."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self.culprit = _UNNAMED
        self._seen: set[int] = set()
        self._attributes: dict[str, list[Any]] = defaultdict(list)
        for module in modules:
            for name, value in vars(module).items():
                if not _is_plain(value):
                    self._attributes[name].append(value)
        for cls in {cls for module in modules for cls in _own_classes(module)}:
            for name, value in vars(cls).items():
                self._attributes[name].append(_function(value))

    def is_static(self, value: Any) -> bool:
        """Whether using `value` gives the same in every step."""
        if id(value) in self._seen or _is_trusted(value):
            return True
        if not isinstance(value, FunctionType) or set(value.__code__.co_freevars) - {"__class__"}:
            return False
        self._seen.add(id(value))
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        for step in _instructions(value.__code__):
            if not self._is_static_step(step, value.__globals__):
                if self.culprit is _UNNAMED:
                    self.culprit = f"'{step.argval}' in {value.__qualname__}"
                return False
        return all(_is_plain(each) or self.is_static(each) for each in defaults)

    def _is_static_step(self, step: dis.Instruction, scope: dict[str, Any]) -> bool:
        name = step.argval
        if step.opname == "LOAD_GLOBAL":
            if name not in scope:
                return name in _BUILTINS
            return name not in _ESCAPES and self.is_static(scope[name])
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            return name not in _ESCAPES and all(map(self.is_static, self._attributes[name]))
        return step.opname not in _WRITES


def _entries(module: nn.Module) -> Iterator[Any]:
    """What PyTorch's own code may call: the functions that a layer was given, and its overrides."""
    yield from filter(callable, vars(module).values())
    theirs = [cls for cls in type(module).__mro__ if _is_trusted(cls)]
    for cls in _own_classes(module):
        for name in vars(cls).keys() - _RUN_OUTSIDE_A_STEP:
            member = _function(vars(cls)[name])
            if callable(member) and any(name in vars(base) for base in theirs):
                yield member


def _is_opaque(module: nn.Module) -> bool:
    if isinstance(module, (nn.RNNBase, torch.jit.ScriptModule, torch.fx.GraphModule)):
        return True
    # Without a momentum, BatchNorm reads its count of batches on the host.
    return getattr(module, "momentum", 0) is None


def _own_classes(module: nn.Module) -> list[type]:
    return [cls for cls in type(module).__mro__[:-1] if not _is_trusted(cls)]


def _function(member: Any) -> Any:
    """The function behind a property or a static method."""
    return getattr(member, "fget", None) or getattr(member, "__func__", member)


def _is_trusted(value: Any) -> bool:
    """A library's modules, classes and functions are. Its objects, such as a tensor, may change."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _TRUSTED
    is_code = inspect.isclass(value) or inspect.isroutine(value)
    origin = getattr(value, "__module__", None) or ""
    return is_code and not isinstance(value, MethodType) and origin.partition(".")[0] in _TRUSTED


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, _PLAIN)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
