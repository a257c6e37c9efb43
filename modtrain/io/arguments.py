"""MXNet's compiled iterators take every argument as a string, and scripts pass them so."""

import ast
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., None])

# What an argument's name holds if its value is text.
_TEXTUAL = ("path", "root", "csv", "name", "delimiter", "decimal")


def parsing_strings(constructor: F) -> F:
    """Have it get 32 for "32", (3, 8, 8) for "(3, 8, 8)" and False for "false"."""

    @wraps(constructor)
    def parsing(self: Any, *args: Any, **settings: Any) -> None:
        constructor(self, *args, **{name: _parsed(name, each) for name, each in settings.items()})

    return cast(F, parsing)


def _parsed(name: str, value: Any) -> Any:
    if not isinstance(value, str) or name in ("image", "label") or any(s in name for s in _TEXTUAL):
        return value
    try:
        return ast.literal_eval(value.strip().capitalize())
    except (ValueError, SyntaxError):
        return value
