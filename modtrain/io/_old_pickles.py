"""The modules in which pickles from the first release look for classes that have since moved."""

import sys
from types import ModuleType, SimpleNamespace

from ..batch.data_batch import DataBatch, DataDesc
from . import single_input, walks  # noqa: F401
from .iterator import HostBatch
from .wrappers.prefetching import Member

# A wrapper's `__setstate__` replaces the helpers that come back as a `SimpleNamespace`.
_MOVED: dict[str, dict[str, type]] = {
    "batch": {"DataBatch": DataBatch, "DataDesc": DataDesc},
    "single_input": {"HostBatch": HostBatch},
    "wrappers.merging": {"Member": Member},
    "wrappers.read_ahead": dict.fromkeys(["ReadAhead", "Pinning"], SimpleNamespace),
    "source": dict.fromkeys(["Source", "Relay"], SimpleNamespace),
    "walks": {"DirectWalk": SimpleNamespace},
    "replay": dict.fromkeys(["ReplayWalk", "History"], SimpleNamespace),
    "foreign": {"_RollOver": SimpleNamespace},
}

for _path, _classes in _MOVED.items():
    _name = f"{__package__}.{_path}"
    vars(sys.modules.setdefault(_name, ModuleType(_name))).update(_classes)
