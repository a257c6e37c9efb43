"""Finding out whether a backward pass runs Python, as hooks and activation checkpointing do."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

# Our own call of autograd, and what the garbage collector may call into at any time.
_HARMLESS = ("modtrain.", "weakref", "_weakrefset", "jax.")


class PythonWatch:
    """Watches every call from when it is first asked, until it has seen Python in one."""

    def __init__(self) -> None:
        self._is_asked = self._has_watched = self._has_seen = False

    def has_seen_none(self) -> bool:
        self._is_asked = True
        return self._has_watched and not self._has_seen

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        if not self._is_asked or self._has_seen or sys.getprofile() is not None:
            return function(*args)
        sys.setprofile(self._note)
        try:
            return function(*args)
        finally:
            sys.setprofile(None)
            self._has_watched = True

    def _note(self, frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and not frame.f_globals.get("__name__", "").startswith(_HARMLESS):
            self._has_seen = True
