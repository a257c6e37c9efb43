"""Optional packages: importing them on first use, and recognising their objects without that."""

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from ._mxnet_libraries import load_cuda_libraries
from .errors import MissingDependencyError, UnsupportedError

ALIAS_MARK = "__modtrain_version__"
"""The attribute by which the `mxnet` of `alias_mxnet` is told from real MXNet."""


class _MXNetLoader(SourceFileLoader):
    """Gives real MXNet what it needs, just before its `__init__.py` runs."""

    def exec_module(self, module: ModuleType) -> None:
        # MXNet 1.9.1 reads this alias as it is imported; NumPy 1.24 to 1.26 lack it.
        vars(np).setdefault("bool", bool)
        # PyTorch has come in with modtrain, so a library that both link is PyTorch's copy.
        load_cuda_libraries(Path(self.path).with_name("libmxnet.so"))
        super().exec_module(module)


class _MXNetFinder:
    """Puts that loader under every `import mxnet`, a script's or DALI's as well as ours."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "mxnet":
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                if type(spec.loader) is SourceFileLoader:
                    spec.loader = _MXNetLoader(name, spec.loader.path)
                return spec
        return None


# Behind the finders that put themselves first, such as that of `alias_mxnet`.
sys.meta_path.insert(sys.meta_path.index(PathFinder), _MXNetFinder())


def import_mxnet() -> ModuleType:
    """Real MXNet, or an error that says what to install."""
    if is_mxnet_loaded():
        return sys.modules["mxnet"]
    advice = (
        "Install modtrain's 'mxnet' extra (CPU) or its 'cu112' extra (GPU), as in "
        "pip install '.[mxnet]'. Both hold NumPy below 2, as MXNet needs."
    )
    try:
        mxnet = importlib.import_module("mxnet")
    except MissingDependencyError:
        raise
    except (ImportError, OSError, AttributeError) as error:
        raise MissingDependencyError(f"MXNet cannot be imported ({error}). {advice}") from error
    if not is_mxnet_loaded():
        raise UnsupportedError(
            "this needs real MXNet, but under `modtrain run` or alias_mxnet(), `mxnet` is modtrain "
            "itself. Use engine='torch', or `import modtrain as mx` without the alias."
        )
    return mxnet


def import_dali() -> ModuleType:
    """`nvidia.dali`, or an error that says what to install."""
    try:
        return importlib.import_module("nvidia.dali")
    except (ImportError, OSError) as error:
        raise MissingDependencyError(
            f"NVIDIA DALI cannot be imported ({error}). Install modtrain's 'dali' extra, as in "
            "pip install '.[dali]', or its 'cu112' extra to use DALI beside MXNet on a GPU."
        ) from error


def import_extra(module: str, extra: str) -> ModuleType:
    """`module`, or an error that names the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingDependencyError(
            f"{module.partition('.')[0]} cannot be imported ({error}). Install modtrain's "
            f"'{extra}' extra, as in pip install '.[{extra}]'."
        ) from error


def is_mxnet_loaded() -> bool:
    """Whether anyone in this process has imported real MXNet."""
    mxnet = sys.modules.get("mxnet")
    return mxnet is not None and ALIAS_MARK not in vars(mxnet)


def is_mxnet(value: object, path: str) -> bool:
    """Whether `value` is an instance of real MXNet's class at `path`, such as "symbol.Symbol"."""
    if not is_mxnet_loaded():
        return False
    module, _, name = path.rpartition(".")
    cls = getattr(sys.modules.get(f"mxnet.{module}"), name, None)
    return cls is not None and isinstance(value, cls)
