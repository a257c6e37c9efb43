"""Which of MXNet's names a script uses that we lack, found without running it."""

import ast
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

from .absent import is_stand_in
from .imports import FOREIGN_MODULES, module_for
from .names import mxnet_names


class Use(NamedTuple):
    line: int
    name: str


def absent_names(source: bytes, filename: str) -> list[Use]:
    """In the order of their lines. A name that is only imported is harmless, and does not count."""
    tree = ast.parse(source, filename)
    paths = dict(_imported(tree))
    # `hybrid_forward` is given mx.nd or mx.sym as its first argument.
    for node in ast.walk(tree):
        if (
            isinstance(node, ast.FunctionDef)
            and node.name == "hybrid_forward"
            and node.args.args[1:]
        ):
            paths.setdefault(node.args.args[1].arg, "mxnet.ndarray")
    for node in ast.walk(tree):
        match node:
            case ast.Assign([ast.Name(name)], value) if assigned := _path(value, paths):
                paths.setdefault(name, assigned)

    starred = [path for name, path in paths.items() if name.startswith("*")]
    own = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and not _is_read(node)}
    inner = {node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    uses = set()
    for node in ast.walk(tree):
        if isinstance(node, (ast.Name, ast.Attribute)) and _is_read(node) and node not in inner:
            if (used := _path(node, paths)) and (absent := _first_absent(used)):
                uses.add(Use(node.lineno, absent))
            elif not used and isinstance(node, ast.Name) and node.id not in own:
                uses |= {Use(node.lineno, n) for n in _starred_absent(node.id, starred)}
    return sorted(uses)


def _imported(tree: ast.AST) -> Iterator[tuple[str, str]]:
    """Each name that an import binds, with its whole path. A star's name is "*" and its module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                yield (alias.asname, alias.name) if alias.asname else (top, top)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            for alias in node.names:
                if alias.name == "*":
                    yield f"*{node.module}", node.module
                else:
                    yield alias.asname or alias.name, f"{node.module}.{alias.name}"


def _is_read(node: ast.Name | ast.Attribute) -> bool:
    return isinstance(node.ctx, ast.Load)


def _path(node: ast.AST, paths: dict[str, str]) -> str | None:
    if isinstance(node, ast.Attribute):
        return (owner := _path(node.value, paths)) and f"{owner}.{node.attr}"
    return paths.get(node.id) if isinstance(node, ast.Name) else None


def _first_absent(path: str) -> str | None:
    """`path`, if it leads from one of MXNet's modules to something that we do not have."""
    root = next(
        (each for each in ("mxnet", *FOREIGN_MODULES) if f"{path}.".startswith(f"{each}.")), None
    )
    if root is None:
        return None
    found: object = module_for(root)
    for name in path.removeprefix(root).split(".")[1:]:
        if not isinstance(found, ModuleType):
            return None
        if is_stand_in(found := getattr(found, name, ...)) or found is ...:
            return path
    return None


def _starred_absent(name: str, modules: list[str]) -> Iterator[str]:
    for module in modules:
        if name in mxnet_names().get(module, ()) and (path := _first_absent(f"{module}.{name}")):
            yield path
