"""Giving JAX, DALI and MXNet simulated GPUs as they are imported, if they ever are."""

import importlib
import sys

_PATCHES = {"jax": "for_jax", "nvidia.dali": "for_dali", "mxnet": "for_mxnet"}
_applied = []


def install():
    for name in _PATCHES.keys() & sys.modules.keys():
        _apply(name)
    sys.meta_path.insert(0, _AfterImport())


def forget():
    for patches in _applied:
        getattr(patches, "forget", lambda: None)()


def _apply(name):
    _applied.append(importlib.import_module(f".{_PATCHES[name]}", __package__))
    _applied[-1].install()


class _AfterImport:
    def find_spec(self, name, path=None, target=None):
        if name not in _PATCHES:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec is not None and spec.origin is not None:  # `modtrain run` has an MXNet without.
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), _apply(name))
        return spec
