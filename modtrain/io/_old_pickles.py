"""The modules in which pickles from the first release look for classes that have since moved."""

import sys
from types import ModuleType, SimpleNamespace

from .._distributed import ProcessGroup
from ..batch.data_batch import DataBatch, DataDesc
from ..batch.normalise import InputSpec
from .iterator import HostBatch
from .wrappers.prefetching import Member

# A wrapper's `__setstate__` replaces the helpers that come back as a `SimpleNamespace`.
_MOVED: dict[str, dict[str, type]] = {
    "_workers": {"Workers": ProcessGroup},
    "io.batch": {"DataBatch": DataBatch, "DataDesc": DataDesc},
    "io.normalise": {"Inputs": InputSpec},
    "io.single_input": {"HostBatch": HostBatch},
    "io.wrappers.merging": {"Member": Member},
    "io.wrappers.read_ahead": dict.fromkeys(["ReadAhead", "Pinning"], SimpleNamespace),
    "io.source": dict.fromkeys(["Source", "Relay"], SimpleNamespace),
    "io.walks": {"DirectWalk": SimpleNamespace},
    "io.replay": dict.fromkeys(["ReplayWalk", "History"], SimpleNamespace),
    "io.foreign": {"_RollOver": SimpleNamespace},
}

for _path, _classes in _MOVED.items():
    _name = f"modtrain.{_path}"
    vars(sys.modules.setdefault(_name, ModuleType(_name))).update(_classes)
