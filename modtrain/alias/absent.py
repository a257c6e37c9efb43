"""The parts of MXNet that we lack. A script may import them; using one is an error that says so."""

import opcode
import sys
from collections.abc import Callable
from functools import cache
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any, NoReturn

from ..errors import UnsupportedError
from .internals import attributes_of, internals_of
from .names import INNER_FILES, counterpart, is_mxnet_module, mxnet_names, parent_of


class AbsentError(UnsupportedError, AttributeError):
    """A name of MXNet's was used that modtrain lacks. `hasattr` takes this for a no."""


class _Unusable:
    """What the two kinds of stand-in share. `__name__` is the whole path."""

    __name__: str

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise _absent(f"{self.__name__}.{name}")
        return ours_or_stand_in(f"{self.__name__}.{name}")

    def __repr__(self) -> str:
        return f"<{self.__name__}, which modtrain lacks>"

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        # Not an AttributeError, which a property or `hasattr` further out would swallow.
        raise UnsupportedError(_absent(self.__name__))

    __call__ = __enter__ = __exit__ = __iter__ = __getitem__ = __float__ = __index__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = _refuse
    __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse


class StandIn(_Unusable, ModuleType):
    """A module or a function that can be imported and named, but not used."""

    def __init__(self, path: str) -> None:
        ModuleType.__init__(self, path)
        self.__path__ = []
        self.__spec__ = ModuleSpec(path, None, is_package=True)

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (_stand_in_class(self.__name__),)

    def __instancecheck__(self, value: object) -> bool:
        return False

    __subclasscheck__ = __instancecheck__


class _StandInClass(_Unusable, type):
    """A class without instances. It can be subclassed, and named in `isinstance` and `except`."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise UnsupportedError(_absent(self.lacking))  # A subclass has a name of its own.

    __call__ = _refuse


@cache
def _stand_in_class(path: str) -> type:
    return _StandInClass(path, (Exception,), {"lacking": path})


def is_stand_in(value: object) -> bool:
    return isinstance(value, _Unusable)


def ours_or_stand_in(path: str) -> Any:
    found = counterpart(path)
    return _stand_in(path) if found is None else found


def _stand_in(path: str) -> Any:
    return _stand_in_class(path) if _names_a_class(path) else StandIn(path)


def _names_a_class(path: str) -> bool:
    return path.rpartition(".")[2].lstrip("_")[:1].isupper()


def explain_absences() -> None:
    """Have each of our modules, `NDArray` and `Symbol` answer for the MXNet names that it lacks."""
    # A module of ours that stands for several answers as the first of them.
    owners = {counterpart(path): path for path in reversed(mxnet_names())}
    for owner, path in owners.items():
        if isinstance(owner, type):
            owner.__getattr__ = _method_lookup(path)  # type: ignore[attr-defined]
        elif isinstance(owner, ModuleType):
            vars(owner)["__getattr__"] = _module_lookup(path, owner)


def _module_lookup(path: str, module: ModuleType) -> Callable[[str], Any]:
    own_lookup = vars(module).get("__getattr__")

    def lookup(name: str) -> Any:
        if name in (internals := internals_of(module.__name__)):
            return internals[name]
        if is_mxnet_module(f"{path}.{name}"):
            return ours_or_stand_in(f"{path}.{name}")
        if name in mxnet_names()[path]:
            if path in INNER_FILES and (found := counterpart(f"{parent_of(path)}.{name}")):
                return found
            instruction = _instruction_of(sys._getframe(1))
            if instruction == "IMPORT_FROM" or (
                instruction == "LOAD_ATTR" and _names_a_class(name)
            ):
                return _stand_in(f"{path}.{name}")
            raise _absent(f"{path}.{name}")
        if own_lookup:
            return own_lookup(name)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    return lookup


def _method_lookup(path: str) -> Callable[[object, str], Any]:
    def lookup(self: object, name: str) -> Any:
        if name in (internals := attributes_of(self)):
            return internals[name]
        if name in mxnet_names()[path] and not hasattr(type(self), name):
            raise _absent(f"{path}.{name}")
        return object.__getattribute__(self, name)  # Raises Python's own error again.

    return lookup


def _instruction_of(frame: FrameType) -> str:
    """Nothing else tells `from module import Name` and `module.Name` from `hasattr`."""
    return opcode.opname[frame.f_code.co_code[frame.f_lasti]]


def _absent(path: str) -> AbsentError:
    return AbsentError(
        f"modtrain does not have {path}. Its docs/migrating.md lists what is absent, and what to "
        "use instead."
    )
