"""The public surface as text, and the ways in which today's code falls short of such a text.

nd = ndarray                            another name for the same object
base.string_types                       a module or a constant
ndarray.abs symbol.abs(data=None)       functions that have this signature
class io.CSVIter(...) < io.DataIter     a class, which also has all that its bases list
    reset()                             a method, without `self`
    provide_data                        a property, a field or an operator
    DATA_TAG = 'data'                   a constant, and its value
$ modtrain check                        a command
    --idx default=None                  one of its arguments
"""

import argparse
import ast
import dataclasses
import enum
import functools
import inspect
import re
from unittest import mock

import numpy as np

import modtrain
from modtrain.cli import main

# Private in MXNet too, but subclasses call or override them, as the manual says.
UNDERSCORED = {
    "Initializer": ["_init_weight", "_init_bias", "_init_gamma", "_init_beta", "_init_default"],
    "Module": ["_sync_params_from_devices", "_reset_bind"],
    "Optimizer": ["_update_count", "_get_lr", "_get_wd"],
    "PythonModule": ["_compute_output_shapes"],
}
UNDERSCORED_FUNCTIONS = [
    "executor_manager._split_input_slice",
    "model._create_kvstore",
    "model._initialize_kvstore",
    "model._update_params",
    "model._update_params_on_kvstore",
]
DEFAULTS_TO_THE_CORES = "--workers"
OPERATORS = re.compile(
    r"__([ri]?(add|sub|mul|truediv|mod|pow|matmul)|neg|abs|eq|ne|lt|le|gt|ge|bool|int|float|index"
    r"|len|iter|next|[gs]etitem|contains|call|enter|exit|array|dlpack|dlpack_device)__"
)


def find(path):
    return functools.reduce(getattr, path.split("."), modtrain)


def public(module=modtrain, prefix=""):
    """Each public name and its value. An alias such as `nd` is not entered."""
    for name in sorted(module.__all__):
        value = getattr(module, name)
        yield prefix + name, value
        if inspect.ismodule(value) and value.__name__.endswith(f".{name}"):
            yield from public(value, f"{prefix}{name}.")


def is_ours(cls):
    return cls.__module__.partition(".")[0] == "modtrain"


def spell(value):
    """A default as an expression that is the same wherever its class is defined."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    for plain in (type(None), bool, int, float, str, bytes, tuple, list, dict):
        if isinstance(value, plain):
            return repr(value) if plain is int else plain.__repr__(value)  # A stand-in for False.
    if isinstance(value, np.dtype):
        return value.name
    if hasattr(value, "__name__"):
        return value.__name__.strip("<>")
    if isinstance(value, modtrain.init.Initializer):
        name, settings = ast.literal_eval(value.dumps())
        return f"{name}({', '.join(f'{key}={each!r}' for key, each in settings.items())})"
    return repr(value) if isinstance(value, modtrain.Context) else "..."


class Spelled(str):
    __repr__ = str.__str__


def signature(function, skip=0):
    parameters = [
        each.replace(
            annotation=each.empty,
            default=each.empty if each.default is each.empty else Spelled(spell(each.default)),
        )
        for each in inspect.signature(function).parameters.values()
    ]
    if parameters and parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL:
        del parameters[:skip]
    return str(inspect.Signature(parameters))


def constructor(cls):
    if issubclass(cls, (enum.Enum, BaseException)):
        return ""
    if cls.__init__ is not object.__init__:
        return signature(cls.__init__, skip=1)
    return "()" if cls.__new__ is object.__new__ else signature(cls.__new__, skip=1)


def member(cls, name):
    """What follows the name of a class's member: its signature, its value or nothing."""
    value = getattr(cls, name, None)
    if name.startswith("__") and name != "__call__":
        return ""
    if inspect.isroutine(value) and callable(value):
        is_static = isinstance(inspect.getattr_static(cls, name), staticmethod)
        return signature(value, skip=not (is_static or inspect.ismethod(value)))
    is_constant = name.isupper() and isinstance(value, (str, int, float, enum.Enum))
    return f" = {getattr(value, 'value', value)!r}" if is_constant else ""


def members(cls):
    if issubclass(cls, enum.Enum):
        return {name: member(cls, name) for name in cls.__members__}
    ours = list(filter(is_ours, cls.__mro__))
    names = {name for base in ours for name in vars(base)}
    names |= {*getattr(cls, "_fields", ()), *fields(cls)}
    documented = {name for base in ours for name in UNDERSCORED.get(base.__name__, ())}
    return {
        name: member(cls, name)
        for name in sorted(names)
        if not name.startswith("_") or name in documented or OPERATORS.fullmatch(name)
    }


def fields(cls):
    return [each.name for each in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []


def has_member(cls, name):
    """A property may have become an attribute that the constructor sets."""
    if name.startswith("__"):
        return any(vars(base).get(name) for base in cls.__mro__[:-1])
    codes = [getattr(base.__init__, "__code__", None) for base in cls.__mro__]
    is_set = any(name in code.co_names for code in codes if code)
    return hasattr(cls, name) or name in fields(cls) or is_set


def commands():
    """For each command, its arguments in order, and what each takes."""
    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True) as parse:
        parse.side_effect = SystemExit
        try:
            main([])
        except SystemExit:
            return dict(arguments("modtrain", parse.call_args.args[0]))


def arguments(command, parser):
    found = {}
    yield command, found
    for action in parser._actions:
        if action.nargs == argparse.PARSER:
            for name, inner in action.choices.items():
                yield from arguments(f"{command} {name}", inner)
        elif action.dest != "help":
            facts = ["required"] * action.required
            if action.nargs is not None:
                facts.append(f"nargs={action.nargs}")
            has_default = action.nargs != 0 and action.default is not None
            if has_default and DEFAULTS_TO_THE_CORES not in action.option_strings:
                facts.append(f"default={action.default!r}")
            facts += [f"choice={choice}" for choice in action.choices or ()]
            for name in action.option_strings or [f"<{sum(n[0] == '<' for n in found) + 1}>"]:
                found[name] = facts


def describe():
    """The text for the modtrain that is imported."""
    # An object's own name is the one in the package that defines it.
    named = sorted(public(), key=lambda item: (not is_at_home(*item), item[0]))
    named += [(path, find(path)) for path in UNDERSCORED_FUNCTIONS]
    homes, plain, functions, classes = {}, [], {}, []
    for path, value in named:
        is_shared = inspect.ismodule(value) or (inspect.isclass(value) and is_ours(value))
        if is_shared and homes.setdefault(value, path) != path:
            plain.append(f"{path} = {homes[value]}")
        elif inspect.isclass(value) and (is_ours(value) or issubclass(value, enum.Enum)):
            classes.append((path, value))
        elif inspect.isroutine(value):
            functions.setdefault((path.rpartition(".")[2], signature(value)), []).append(path)
        else:
            plain.append(path)
    lines = sorted(plain)
    lines += sorted(" ".join(sorted(paths)) + text for (_, text), paths in functions.items())
    for path, cls in sorted(classes):
        bases = [b for b in cls.__mro__[1:] if b in homes or issubclass(b, BaseException)]
        bases = [b for b in bases if not any(o is not b and issubclass(o, b) for o in bases)]
        names = [homes.get(base, base.__name__) for base in bases]
        lines.append(f"class {path}{constructor(cls)}" + "".join(f" < {name}" for name in names))
        inherited = {n: text for b in bases if b in homes for n, text in members(b).items()}
        lines += [f"    {n}{text}" for n, text in members(cls).items() if inherited.get(n) != text]
    for command, found in commands().items():
        lines.append(f"$ {command}")
        lines += [" ".join([f"    {name}", *facts]) for name, facts in found.items()]
    return "\n".join(lines) + "\n"


def is_at_home(path, value):
    if inspect.ismodule(value):
        return value.__name__ == f"modtrain.{path}"
    package = path.rpartition(".")[0]
    return f"{getattr(value, '__module__', '')}.".startswith(f"modtrain.{package}.")


def parse(text):
    """A signature's positional and keyword-only parameters, each with its default or None."""
    args = ast.parse(f"def f{text}: pass").body[0].args
    positional = args.posonlyargs + args.args
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults + args.kw_defaults
    pairs = [
        (each.arg, default and ast.unparse(default))
        for each, default in zip(positional + args.kwonlyargs, defaults, strict=True)
    ]
    return args, pairs[: len(positional)], pairs[len(positional) :]


def broken_calls(released, current):
    """How a call that fits the one signature may fail, or mean something else, with the other."""
    (old, old_positional, old_keywords), (new, positional, keywords) = map(
        parse, (released, current)
    )
    by_keyword = dict(positional[len(new.posonlyargs) :] + keywords)
    kept = {}
    for index, (name, _) in enumerate(old_positional):
        is_nameless = index < len(old.posonlyargs)
        if index < len(positional) and (
            is_nameless or (positional[index][0] == name and name in by_keyword)
        ):
            kept[name] = positional[index]
        else:
            yield f"'{name}' is no longer parameter {index + 1}"
    for name, _ in old_keywords:
        if name in by_keyword:
            kept[name] = name, by_keyword[name]
        else:
            yield f"'{name}' is gone"
    for name, default in old_positional + old_keywords:
        if name in kept and default not in (None, kept[name][1]):
            yield f"the default of '{name}' was {default} and is {kept[name][1] or 'gone'}"
    known = {name for name, _ in (*kept.values(), *old_positional)}
    for name, default in positional + keywords:
        if default is None and name not in known:
            yield f"'{name}' is new and has no default"
    # A catch-all that was only passed on may be spelled out.
    if old.vararg and bool(new.vararg) == (len(positional) > len(old_positional)):
        yield f"*{old.vararg.arg} no longer takes what it took"
    if old.kwarg and not new.kwarg and by_keyword.keys() <= known:
        yield f"**{old.kwarg.arg} is gone"


def broken_promises(text):
    """A line for each way in which the modtrain that is imported falls short of `text`."""
    blocks = [block.split("\n    ") for block in re.split(r"\n(?! )", text.strip())]
    classes, today = {}, commands()
    for head, *body in blocks:
        if head.startswith("class "):
            declared, *bases = head.removeprefix("class ").split(" < ")
            path, call = split(declared)
            classes[path] = call, bases, dict(map(split, body))
        elif head.startswith("$ "):
            yield from broken_command(head[2:], body, today.get(head[2:]))
        elif alias := re.fullmatch(r"(\S+) = (\S+)", head):
            if not all(map(exists, alias.groups())) or find(alias[1]) is not find(alias[2]):
                yield f"{alias[1]} is no longer {alias[2]}"
        else:
            paths, bracket, rest = head.partition("(")
            for path in paths.split():
                if not exists(path):
                    yield f"{path} is gone"
                elif bracket:
                    yield from about(path, broken_calls(bracket + rest, signature(find(path))))
    for path in classes:
        yield from broken_class(path, classes) if exists(path) else [f"{path} is gone"]


def broken_class(path, classes):
    def listed(path):
        _, bases, own = classes.get(path, ("", [], {}))
        return {name: text for base in bases for name, text in listed(base).items()} | own

    cls, (call, bases, _) = find(path), classes[path]
    if call:
        yield from about(path, broken_calls(call, constructor(cls)))
    for base in bases:
        if exists(base) and not issubclass(cls, find(base)):
            yield f"{path} is no longer a {base}"
        elif "." not in base and base not in [each.__name__ for each in cls.__mro__]:
            yield f"{path} no longer derives from {base}"
    for name, released in listed(path).items():
        if not has_member(cls, name):
            yield f"{path}.{name} is gone"
            continue
        current = member(cls, name)
        if released.startswith("(") and current.startswith("("):
            yield from about(f"{path}.{name}", broken_calls(released, current))
        elif released != current:
            was, now = (text.strip(" =") or "an attribute" for text in (released, current))
            yield f"{path}.{name} was {was} and is {now}"


def broken_command(command, lines, current):
    if current is None:
        yield f"{command} is gone"
        return
    released = {name: facts for name, *facts in map(str.split, lines)}
    for name, facts in released.items():
        if name not in current:
            yield f"{command} {name} is gone"
            continue
        now = " ".join(current[name]).split()
        lost = [fact for fact in facts if fact not in now and fact != "required"]
        gained = [f for f in now if f not in facts and f.startswith(("required", "nargs="))]
        if lost or gained:
            yield f"{command} {name} was {facts} and is {now}"
    for name, facts in current.items():
        if name not in released and "required" in facts:
            yield f"{command} {name} is new and required"


def split(line):
    return re.fullmatch(r"([\w.]+)(.*)", line).groups()


def exists(path):
    try:
        find(path)
    except AttributeError:
        return False
    return True


def about(path, complaints):
    return (f"{path}: {complaint}" for complaint in complaints)
