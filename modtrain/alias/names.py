"""MXNet's modules and the names in them, and which of our modules stands for each."""

import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from .internals import internals_of

# Files whose names MXNet's packages hand on. Ours are laid out otherwise.
INNER_FILES = tuple(
    f"mxnet.{package}.{file}"
    for package, files in {
        "contrib.amp": "amp",
        "gluon": "block parameter trainer",
        "gluon.contrib.cnn": "conv_layers",
        "gluon.contrib.data": "sampler",
        "gluon.contrib.nn": "basic_layers",
        "gluon.data": "dataloader dataset sampler",
        "gluon.data.vision": "datasets",
        "gluon.model_zoo.vision": "densenet inception mobilenet resnet squeezenet vgg",
        "gluon.nn": "activations basic_layers conv_layers",
        "gluon.rnn": "rnn_cell rnn_layer",
        "image": "detection image",
        "io": "io",
        "kvstore": "base kvstore",
        "module": "base_module bucketing_module module python_module sequential_module",
        "ndarray": "ndarray op utils",
        "optimizer": "optimizer",
        "rnn": "io rnn rnn_cell",
        "symbol": "op symbol",
    }.items()
    for file in files.split()
)

_SECOND_NAMES = {"mxnet.error": "mxnet.base"}


@cache
def mxnet_names() -> dict[str, frozenset[str]]:
    """The names in each of MXNet's modules; none for a module that we lack as a whole."""
    text = Path(__file__).with_name("mxnet_names.txt").read_text()
    found: dict[str, frozenset[str]] = {}
    for line in text.replace("\n ", " ").splitlines():
        if not line.startswith("#"):
            paths, _, names = line.partition(":")
            found |= dict.fromkeys(paths.split(), frozenset(names.split()))
    return found | {path: found[parent_of(path)].union(found.get(path, ())) for path in INNER_FILES}


def counterpart(path: str) -> Any:
    """What we have for a path such as "mxnet.module.executor_group", or None."""
    if path == "mxnet":
        return sys.modules["modtrain"]
    parent, _, name = _SECOND_NAMES.get(path, path).rpartition(".")
    owner = counterpart(parent)
    names = getattr(owner, "__dict__", {})
    found = names[name] if name in names else internals_of(names.get("__name__", "")).get(name)
    if isinstance(found, ModuleType) and found.__name__ == path:
        return None  # A stand-in, which Python put there on importing it.
    return owner if found is None and path in INNER_FILES else found


def is_mxnet_module(path: str) -> bool:
    """Whether MXNet has such a module, or may have it inside one that we lack."""
    if path in mxnet_names():
        return True
    parent = parent_of(path)
    return bool(parent) and is_mxnet_module(parent) and counterpart(parent) is None


def parent_of(path: str) -> str:
    return path.rpartition(".")[0]
