"""Making a family of classes by their names, as initializers and metrics are: `mx.registry`."""

from collections.abc import Callable
from typing import Any

from ._registry import Registry

__all__ = ["get_alias_func", "get_create_func", "get_register_func", "get_registry"]


def get_registry(base_class: type) -> dict[str, type]:
    """The registered subclasses of `base_class`, by their names in lower case."""
    return dict(Registry(base_class, base_class.__name__).classes)


def get_register_func(base_class: type, nickname: str) -> Callable[..., Any]:
    """A decorator that registers a subclass of `base_class`. Errors call one a `nickname`."""
    return Registry(base_class, nickname).register


def get_alias_func(base_class: type, nickname: str) -> Callable[..., Any]:
    """As `get_register_func`, for a decorator that is first given the names."""
    return Registry(base_class, nickname).alias


def get_create_func(base_class: type, nickname: str) -> Callable[..., Any]:
    """A function that makes a registered subclass of `base_class` from a name and arguments.

    It takes the name first, or as the keyword `nickname`.
    """
    registry = Registry[Any](base_class, nickname)

    def create(*args: Any, **kwargs: Any) -> Any:
        return registry.create(*args or [kwargs.pop(nickname, None)], **kwargs)

    return create
