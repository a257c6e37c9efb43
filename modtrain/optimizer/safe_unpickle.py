"""Reading a pickle as plain data. Nothing that it names is imported, and nothing is called.

`pickle.Unpickler` is no use here even with `find_class` replaced: a few bytes can still make it
take gigabytes, or overflow the stack as it hashes a deep key.
"""

import pickletools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_LITERALS = frozenset(
    {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "FLOAT", "BINFLOAT"}
    | {"STRING", "BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8"}
    | {"UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BYTEARRAY8"}
)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


@dataclass(frozen=True)
class Name:
    """A class or function that the pickle refers to, by its dotted path."""

    path: str


@dataclass(eq=False, repr=False)
class PickledCall:
    """An object that the pickle would have built as `path(*args)`, and then given `state`."""

    path: str
    args: tuple[Any, ...]
    state: Any = None


def read_pickle(data: bytes, is_allowed: Callable[[str], Any]) -> Any:
    """What `data` describes, with a `PickledCall` for each object. Else raises ValueError."""
    machine = _Machine(is_allowed)
    try:
        for opcode, argument, _ in pickletools.genops(data):
            machine.run(opcode.name, argument)
        (result,) = machine.stack
    except (LookupError, TypeError, AttributeError, OverflowError):
        raise ValueError("its instructions do not fit together") from None
    return result


class _Machine:
    def __init__(self, is_allowed: Callable[[str], Any]) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._is_allowed = is_allowed

    def run(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self._marks.append(len(stack))
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                self._memo[argument % 2**32] = stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = stack[-1]
            case "APPEND" | "APPENDS":
                items = self._take(1 if opcode == "APPEND" else None)
                list.extend(stack[-1], items)
            case "SETITEM" | "SETITEMS":
                entries = _as_dict(self._take(2 if opcode == "SETITEM" else None))
                dict.update(stack[-1], entries)
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case _:
                stack.append(self._value(opcode, argument))

    def _value(self, opcode: str, argument: Any) -> Any:
        match opcode:
            case _ if opcode in _LITERALS:
                return argument
            case _ if opcode in _CONSTANTS:
                return _CONSTANTS[opcode]
            case "GET" | "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._take(int(opcode[-1])))
            case "TUPLE":
                return tuple(self._take())
            case "LIST" | "EMPTY_LIST":
                return self._take() if opcode == "LIST" else []
            case "DICT" | "EMPTY_DICT":
                return _as_dict(self._take()) if opcode == "DICT" else {}
            case "GLOBAL" | "STACK_GLOBAL":
                path = ".".join(argument.split(" ") if opcode == "GLOBAL" else self._take(2))
                if not self._is_allowed(path):
                    raise ValueError(f"it refers to {path[:200]!r}, which is not allowed")
                return Name(path)
            case "REDUCE" | "NEWOBJ":
                match self._take(2):
                    case [Name("copy_reg._reconstructor"), (Name(path), *_)]:
                        return PickledCall(path, ())
                    case [Name("collections.OrderedDict"), ()]:
                        return {}
                    case [Name(path), tuple(args)]:
                        return PickledCall(path, args)
        raise ValueError(f"it uses the instruction {opcode} in a way that is not allowed")

    def _take(self, count: int | None = None) -> list[Any]:
        """Pop `count` values, or all since the last mark."""
        start = self._marks.pop() if count is None else len(self.stack) - count
        if not 0 <= start <= len(self.stack):
            raise IndexError(start)
        values = self.stack[start:]
        del self.stack[start:]
        return values


def _as_dict(values: list[Any]) -> dict[Any, Any]:
    keys = values[::2]
    if not all(isinstance(key, str | bytes | int) for key in keys):
        raise ValueError("it has a key that is neither a name nor an index")
    return dict(zip(keys, values[1::2], strict=True))
