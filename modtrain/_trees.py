"""Walking nested dicts, lists, tuples and dataclasses, whichever library's arrays they hold."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from typing import Any

Path = tuple[Any, ...]
IsLeaf = Callable[[Path, Any], bool]


def branches(node: Any) -> dict[Any, Any] | None:
    """The children of `node` by key, position or field. None for a leaf."""
    if isinstance(node, Mapping):
        return dict(node.items())
    if isinstance(node, (list, tuple)):
        return dict(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    if is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in fields(node)}
    return None


def leaves_with_paths(
    tree: Any, is_leaf: IsLeaf | None = None, path: Path = ()
) -> Iterator[tuple[Path, Any]]:
    if (is_leaf and is_leaf(path, tree)) or (children := branches(tree)) is None:
        yield path, tree
    else:
        for key, child in children.items():
            yield from leaves_with_paths(child, is_leaf, (*path, key))


def map_with_paths(
    function: Callable[[Path, Any], Any], tree: Any, is_leaf: IsLeaf | None = None, path: Path = ()
) -> Any:
    """A tree of the same classes, with `function(path, leaf)` for each leaf."""
    if (is_leaf and is_leaf(path, tree)) or (children := branches(tree)) is None:
        return function(path, tree)
    items = children.items()
    return _rebuilt(tree, {k: map_with_paths(function, v, is_leaf, (*path, k)) for k, v in items})


def map_arrays(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same for the leaves that have a shape. Others stay as they are."""
    return map_with_paths(lambda _, leaf: function(leaf) if hasattr(leaf, "shape") else leaf, tree)


def _rebuilt(node: Any, children: dict[Any, Any]) -> Any:
    if isinstance(node, (list, tuple)):
        return getattr(node, "_make", type(node))(list(children.values()))
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return children
    rebuilt = copy.copy(node)
    for key, child in children.items():
        if isinstance(rebuilt, MutableMapping):
            rebuilt[key] = child
        else:
            object.__setattr__(rebuilt, key, child)  # A dataclass may be frozen.
    return rebuilt
