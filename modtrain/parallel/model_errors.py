"""Saying, of an error in a user's model, on which device it came and for which shard."""

from functools import cache
from typing import Any

from ..batch.tree import ArrayTree
from ..engine.base import DeviceExecutor
from ..errors import ModtrainError

_LIBRARIES = ("builtins", "torch", "jax", "flax")


class on_device:
    """An error within `with` keeps its class. One of a library's becomes a `ModtrainError` too."""

    def __init__(self, executor: DeviceExecutor) -> None:
        self._executor = executor

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, _: Any) -> None:
        executor = self._executor
        if not isinstance(error, Exception) or isinstance(error, ModtrainError):
            return
        if executor.engine.graph is not None:
            return
        inputs = " and ".join(
            f"'{name}' with {value.describe()}"
            if isinstance(value, ArrayTree)
            else f"'{name}' of shape {tuple(value.shape)}"
            for name, value in executor.inputs.items()
        )
        place = f"This was on {executor.replica.context}, whose shard has {inputs}."
        if kind.__module__.partition(".")[0] not in _LIBRARIES:
            # A script's own is left as it is, since it may be how that script leaves `fit`.
            error.__notes__ = [*getattr(error, "__notes__", ()), place]
            return
        located = _located(kind).__new__(_located(kind))
        vars(located).update(vars(error), _original=error, _message=f"{error}\n{place}")
        located.args = error.args
        raise located.with_traceback(error.__traceback__) from None


@cache
def _located(kind: type[Exception]) -> Any:
    members = {
        "__module__": kind.__module__,
        "__str__": lambda error: error._message,
        "__reduce__": lambda error: error._original.__reduce__(),
    }
    bases = (ModtrainError,) if issubclass(ModtrainError, kind) else (kind, ModtrainError)
    return type(kind.__name__, bases, members)
