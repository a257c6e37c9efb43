"""`import mxnet`, resolved to us."""

import os
import sys
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from .._optional import ALIAS_MARK, is_mxnet_loaded
from ..errors import CallOrderError
from .absent import ours_or_stand_in
from .names import counterpart, is_mxnet_module, mxnet_names, parent_of

_MXNET_VERSION = "1.9.1"

# Other packages' modules for MXNet, and the paths that ours have under the alias.
FOREIGN_MODULES = {"nvidia.dali.plugin.mxnet": "mxnet.dali", "horovod.mxnet": "mxnet.horovod"}


def alias_mxnet() -> None:
    """Make `import mxnet` give modtrain, here and in every Python process started from here.

    `nvidia.dali.plugin.mxnet` gives `modtrain.dali`, and `horovod.mxnet` `modtrain.horovod`.
    Calling it again changes nothing.
    """
    if is_mxnet_loaded():
        raise CallOrderError(
            "real MXNet has been imported already: call alias_mxnet() before the first "
            "`import mxnet`, or start the script with `modtrain run`"
        )
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
        if hasattr(os, "register_at_fork"):
            # As in MXNet. OpenMP would wait for ever for threads that a forked child lacks.
            os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    sys.modules["mxnet"] = _top_level()
    # Python looks for no submodule under a plain file, which some of these packages are here.
    for package in {counterpart(parent_of(path)) for path in mxnet_names() if "." in path}:
        if package is not None:
            vars(package).setdefault("__path__", [])
    _pass_on_to_children()


class _Finder:
    """Finds and loads MXNet's modules, ahead of any real MXNet on the path."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_foreign = name in FOREIGN_MODULES or (
            name == "horovod" and not PathFinder.find_spec(name)
        )
        if not is_foreign and name.partition(".")[0] != "mxnet":
            return None
        if is_foreign or is_mxnet_module(name) or _is_our_module(name):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        if path:
            # That is a folder of ours, where the next finder could load a file a second time.
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, blank: ModuleType) -> None:
        # Returned from `create_module` instead, our module would have its `__spec__` overwritten.
        sys.modules[blank.__name__] = module_for(blank.__name__)


_FINDER = _Finder()


def module_for(name: str) -> ModuleType:
    if name == "mxnet":
        return _top_level()
    if name == "horovod":  # It is not installed, and only has to hold `horovod.mxnet`.
        package = ModuleType(name)
        vars(package).update(__path__=[], __spec__=_FINDER.find_spec(name))
        return package
    return ours_or_stand_in(FOREIGN_MODULES.get(name, name))


def _is_our_module(name: str) -> bool:
    return isinstance(counterpart(name), ModuleType)


@cache
def _top_level() -> ModuleType:
    """modtrain's names under MXNet's version, since scripts check that."""
    ours, module = counterpart("mxnet"), ModuleType("mxnet")
    shared = (*ours.__all__, "__all__", "__doc__", "__file__", "__getattr__")
    vars(module).update(
        {name: getattr(ours, name) for name in shared} | {ALIAS_MARK: ours.__version__},
        __version__=_MXNET_VERSION,
        __path__=[],
        __package__="mxnet",
        __spec__=_FINDER.find_spec("mxnet"),
    )
    return module


def _pass_on_to_children() -> None:
    """A spawned worker imports the script before any code of ours, but after `sitecustomize`."""
    startup = str(Path(__file__).with_name("startup"))
    others = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    folders = [startup, *(folder for folder in others if folder and folder != startup)]
    os.environ.update(PYTHONPATH=os.pathsep.join(folders), MODTRAIN_ALIAS=sys.prefix)
