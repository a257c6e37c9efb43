"""A Sphinx extension that writes the reference: a page for each public module.

An argument is described by its docstring or a base class's, or else by `arguments.toml`, which has
those that recur. One that none describes is a warning, as a missing docstring is.
"""

import ast
import inspect
import re
import shutil
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import tomllib
from sphinx.application import Sphinx
from sphinx.util import logging

import modtrain

HERE = Path(__file__).parent
RECURRING = tomllib.loads((HERE / "arguments.toml").read_text())

_FIELD = re.compile(r":param (?:\\?\*)*(\w+):")
_LATER_SECTIONS = (":returns", ":raises", ".. rubric")

logger = logging.getLogger(__name__)


def setup(app: Sphinx) -> dict[str, Any]:
    app.connect("builder-inited", write_pages)
    app.connect("autodoc-process-docstring", complete, priority=600)  # After napoleon.
    app.connect("autodoc-process-signature", shorten_types)
    app.connect("build-finished", write_front_page)
    return {}


def public_modules(module: ModuleType, path: str) -> Iterator[tuple[str, ModuleType]]:
    yield path, module
    for name in module.__all__:
        inner = getattr(module, name)
        if inspect.ismodule(inner) and inner.__name__.endswith(f".{name}"):
            yield from public_modules(inner, f"{path}.{name}")


def write_pages(app: Sphinx) -> None:
    shutil.rmtree(folder := HERE / "reference", ignore_errors=True)
    folder.mkdir()
    for path, module in public_modules(modtrain, "modtrain"):
        title = path.replace("modtrain", "mx")
        lines = [title, "=" * len(title), "", f".. automodule:: {path}", "   :no-members:", ""]
        for name in module.__all__:
            lines += _entry(path, name, getattr(module, name))
        (folder / f"{path}.rst").write_text("\n".join(lines))


def _entry(path: str, name: str, value: Any) -> list[str]:
    if not (inspect.isclass(value) or inspect.isfunction(value)):
        return []
    if path.startswith("modtrain.symbol") and _is_generated(value):
        return []  # An operator, which has its entry under `ndarray`.
    if (home := _HOMES[value]) != f"{path}.{name}":
        return [f"``{name}`` is :py:obj:`{home}`.", ""]
    if not inspect.isclass(value):
        return [f".. autofunction:: {name}", ""]
    # A private base has no entry of its own, so its methods stand with each subclass.
    shown = [base.__name__ for base in value.__mro__[1:] if base in _HOMES or not _is_ours(base)]
    options = [f"   :inherited-members: {', '.join(shown)}"]
    options += ["   :show-inheritance:"] * (value.__base__ in _HOMES)
    members = inspect.getmembers(value, lambda m: inspect.isfunction(m) or isinstance(m, property))
    for member, method in members:
        function = getattr(method, "fget", method)
        if member[0] != "_" and _is_ours(function) and not _inherited_docstring(value, member):
            logger.warning(f"{path}.{name}.{member} has no docstring")
    return [f".. autoclass:: {name}", *options, ""]


def _inherited_docstring(owner: type, member: str) -> str | None:
    docstrings = (vars(base)[member].__doc__ for base in owner.__mro__ if member in vars(base))
    return next(filter(None, docstrings), None)


def complete(app: Sphinx, what: str, name: str, value: Any, options: Any, lines: list[str]) -> None:
    if what in ("class", "exception", "function") and _is_ours(value) and not any(lines):
        logger.warning(f"{name} has no docstring")
    if what in ("class", "function", "method") and _is_ours(value) and not _is_generated(value):
        text = "\n".join(lines)
        fields = [*(() if what == "method" else _arguments(name, value, text))]
        fields += _errors(value, lines)
        later = (n for n, line in enumerate(lines) if line.startswith(_LATER_SECTIONS))
        place = next(later, len(lines))
        lines[place:place] = ["", *fields, ""]
    # reStructuredText needs a break between code and a letter after it.
    lines[:] = [re.sub(r"(?<![\w`])(`[^` ][^`]*`)(?=\w)", r"\1\\ ", line) for line in lines]


def _arguments(name: str, value: Any, text: str) -> Iterator[str]:
    is_error = inspect.isclass(value) and issubclass(value, BaseException)
    if is_error or value is modtrain.callback.Run:  # A script makes neither.
        return
    described = set(_FIELD.findall(text))
    in_prose = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`]+`", text))))
    for argument in inspect.signature(value).parameters:
        if argument in (*described, "self", "cls") or argument[0] == "_":
            continue
        if description := _of_a_base(value, argument) or _recurring(name, argument):
            yield f":param {argument}: {description}"
        elif argument not in in_prose:
            logger.warning(f"{name} does not describe its argument {argument}")


def _of_a_base(value: Any, argument: str) -> str | None:
    entry = re.compile(rf"^    (?:\w+, )*{argument}(?:, \w+)*: (.*(?:\n {{8}}.*)*)", re.M)
    for base in getattr(value, "__mro__", ())[1:]:
        if found := entry.search(inspect.cleandoc(base.__doc__ or "").partition("Args:")[2]):
            return " ".join(found[1].split())
    return None


def _recurring(name: str, argument: str) -> str | None:
    """From the table of the name itself, or else of the nearest module above it."""
    parts = name.split(".")[1:]
    tables = (".".join(parts[:length]) or "all" for length in range(len(parts), -1, -1))
    entries = (pair for table in tables for pair in RECURRING.get(table, {}).items())
    return next((text for names, text in entries if argument in names.split()), None)


def _errors(value: Any, lines: list[str]) -> list[str]:
    """Those that its own code raises, unless its docstring has them."""
    function = vars(value).get("__init__") if inspect.isclass(value) else value
    if not _is_ours(function) or any(line.startswith(":raises") for line in lines):
        return []
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except OSError:  # A dataclass wrote it.
        return []
    raised = (node.exc for node in ast.walk(tree) if isinstance(node, ast.Raise))
    names = {ast.unparse(each.func) for each in raised if isinstance(each, ast.Call)}
    return [f":raises {name}:" for name in sorted(names) if name.endswith("Error")]


def shorten_types(*event: Any) -> tuple[str | None, str | None]:
    """`Any` says nothing."""
    signature, returned = event[-2:]
    signature = signature and re.sub(r": ~?(typing\.)?Any\b(?! \|)", "", signature)
    return signature, None if returned in ("Any", "~typing.Any") else returned


def write_front_page(app: Sphinx, error: Exception | None) -> None:
    page = '<!doctype html><meta http-equiv="refresh" content="0; url=docs/index.html">\n'
    Path(app.outdir, "index.html").write_text(page)


def _is_ours(value: Any) -> bool:
    return (getattr(value, "__module__", None) or "").startswith("modtrain")


def _is_generated(value: Any) -> bool:
    """Whether a table made it, as it does each operator's function."""
    return inspect.isfunction(value) and "<locals>" in inspect.unwrap(value).__code__.co_qualname


def _homes() -> dict[Any, str]:
    """For each class and function, the one of its public names under which it has its entry."""
    names = [
        (f"{path}.{name}", value)
        for path, module in public_modules(modtrain, "modtrain")
        for name in module.__all__
        if callable(value := getattr(module, name))
    ]

    def nearness(name: str, value: Any) -> tuple[bool, bool, int]:
        path, _, last = name.rpartition(".")
        is_within = f"{value.__module__}.".startswith(f"{path}.") and path != "modtrain"
        return is_within, last == value.__name__, -len(path)

    return {value: name for name, value in sorted(names, key=lambda pair: nearness(*pair))}


_HOMES = _homes()
