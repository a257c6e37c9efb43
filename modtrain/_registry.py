"""Classes by name, for optimizers, initializers and metrics."""

import json
import warnings
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from .errors import ModtrainWarning

T = TypeVar("T")
C = TypeVar("C", bound=type)

# By their base, so that `mx.registry` reaches the same ones.
_CLASSES: dict[type, dict[str, Any]] = {}


class Registry(Generic[T]):
    """The subclasses of `base` that can be asked for by name, in any case."""

    def __init__(self, base: type[T], kind: str) -> None:
        self._base = base
        self._kind = kind
        self.classes: dict[str, type[T]] = _CLASSES.setdefault(base, {})

    def register(self, klass: C, name: str | None = None) -> C:
        if self._base not in getattr(klass, "__mro__", ()):
            raise TypeError(f"expected a subclass of {self._base.__name__}, but got {klass!r}")
        name = (name or klass.__name__).lower()
        if (old := self.classes.get(name, klass)) is not klass:
            warnings.warn(
                f"the {self._kind} name {name!r} now means {klass.__module__}.{klass.__name__}, "
                f"no longer {old.__module__}.{old.__name__}",
                ModtrainWarning,
                stacklevel=3,
            )
        self.classes[name] = klass
        return klass

    def alias(self, *names: str) -> Callable[[C], C]:
        def register_names(klass: C) -> C:
            for name in names:
                self.register(klass, name)
            return klass

        return register_names

    def create(self, spec: Any, /, *args: Any, **kwargs: Any) -> T:
        """An instance, from itself, a name, `[name, kwargs]`, `{kind: name, ...}` or their JSON."""
        if isinstance(spec, self._base):
            if args or kwargs:
                raise TypeError(
                    f"arguments were given with a finished {self._kind}, {type(spec).__name__}: "
                    "pass them to its constructor, or give its name instead"
                )
            return spec
        name, stored = self.parse(spec)
        if name not in self.classes:
            raise ValueError(
                f"unknown {self._kind} {name!r}: use one of {', '.join(sorted(self.classes))}, "
                f"or register a subclass of {self._base.__name__}"
            )
        return self.classes[name](*args, **{**stored, **kwargs})

    def parse(self, spec: Any) -> tuple[str, dict[str, Any]]:
        """The lower-case name and the constructor's arguments that `spec` holds."""
        if isinstance(spec, str) and spec.startswith(("[", "{")):
            try:
                spec = json.loads(spec)
            except json.JSONDecodeError as error:
                raise ValueError(f"the {self._kind} {spec!r} is not valid JSON: {error}") from None
        match spec:
            case str():
                return spec.lower(), {}
            case [str(name), dict(arguments)]:
                return name.lower(), arguments
            case dict() if isinstance(spec.get(self._kind), str):
                arguments = dict(spec)
                return arguments.pop(self._kind).lower(), arguments
        raise TypeError(
            f"expected an instance of {self._base.__name__} or the name of one, but got {spec!r}"
        )
