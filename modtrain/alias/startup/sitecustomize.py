"""Run by each Python process that is started under the alias, which puts this on PYTHONPATH.

It imports modtrain only once MXNet is asked for, since most such processes never do that.
"""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_HERE = os.path.dirname(__file__)


class _AliasOnFirstUse:
    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        wanted = name in ("mxnet", "nvidia.dali.plugin.mxnet", "horovod.mxnet")
        wanted = wanted or (name == "horovod" and PathFinder.find_spec(name) is None)
        return ModuleSpec(name, self) if wanted else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, blank: ModuleType) -> None:
        del sys.modules[blank.__name__]
        if importlib.util.find_spec("modtrain") is None:  # It was run from a checkout.
            sys.path.append(os.path.normpath(os.path.join(_HERE, "..", "..", "..")))
        imports = importlib.import_module("modtrain.alias.imports")
        imports.alias_mxnet()
        sys.modules[blank.__name__] = imports.module_for(blank.__name__)


def _run_the_one_we_hide() -> None:
    # Only from later folders, or two copies of modtrain on the path would run each other for ever.
    last = max((i for i, folder in enumerate(sys.path) if folder == _HERE), default=-1)
    spec = PathFinder.find_spec(__name__, sys.path[last + 1 :])
    if spec and spec.loader:
        sys.modules[__name__] = hidden = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(hidden)


if __name__ == "sitecustomize":
    # Another installation of Python keeps its own MXNet.
    if os.environ.get("MODTRAIN_ALIAS") == sys.prefix:
        sys.meta_path.insert(0, _AliasOnFirstUse())  # type: ignore[arg-type]
        importlib.import_module("_modtrain_removed_names").install()
    _run_the_one_we_hide()
