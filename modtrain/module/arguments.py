"""Checking the arguments that modules and executor groups share."""

import math
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from .._distributed import local_rank
from .._validation import as_list, whole_number
from ..batch.data_batch import DataDesc
from ..batch.normalise import as_descs
from ..context import Context, as_context, cpu, gpu, num_gpus
from ..errors import ModtrainWarning, ParameterError, ShapeError, lacking
from ..ndarray.interop import as_tensor

_UNSUPPORTED = {
    "group2ctxs": "placing parts of one graph on different devices",
    "compression_params": "gradient compression",
    "sparse_row_id_fn": "sparse storage",
}


def refuse(**given: Any) -> None:
    """Raise for any of these MXNet arguments that is set."""
    for name, value in given.items():
        if value:
            raise lacking(f"{name} is set, but modtrain does not support {_UNSUPPORTED[name]}")


def check_length(num_epoch: int | None, max_steps: int | None) -> None:
    """Refuse a run that has no end."""
    if max_steps is not None:
        whole_number("max_steps", max_steps, 0)
    elif num_epoch is None:
        raise ValueError("fit needs num_epoch, the epoch before which it stops, or max_steps")


def as_names(names: Any) -> list[str]:
    """One name, None or any collection of them, such as a dict's keys, as a list."""
    return [] if names is None else [names] if isinstance(names, str) else list(names)


def contexts(context: Any) -> list[Context]:
    """One context or several, as a list of ours. "auto" is all GPUs, or else the CPU.

    Under torchrun it is this worker's GPU.
    """
    if isinstance(context, str) and context == "auto":
        gpus = [gpu(index) for index in range(num_gpus())]
        if gpus and (rank := local_rank()) is not None:
            return [gpus[rank % len(gpus)]]  # A scheduler may show each worker its own GPU alone.
        return gpus or [cpu()]
    if not (found := [as_context(each) for each in as_list(context)]):
        raise ValueError("a module needs at least one context, such as cpu(0) or gpu(0)")
    return found


def workload(loads: Sequence[float] | None, devices: Sequence[Context]) -> tuple[float, ...]:
    """Each device's share of a batch; equal by default."""
    if loads is None:
        return (1,) * len(devices)
    if len(loads) != len(devices):
        raise ValueError(f"work_load_list has {len(loads)} entries for {len(devices)} device(s)")
    if min(loads) < 0 or not 0 < sum(loads) < math.inf:
        raise ValueError(f"work_load_list needs shares of 0 or more, not all 0, but is {loads}")
    return tuple(loads)


def check_names(names: Collection[str], arg_names: Sequence[str], role: str) -> None:
    """Refuse a name that is not an argument of the symbol."""
    if unknown := [name for name in names if name not in arg_names]:
        likely = [n for n in arg_names if not n.endswith(("_weight", "_bias", "_gamma", "_beta"))]
        raise ValueError(
            f"{role} lists {unknown}, which the symbol does not have. "
            f"Its arguments are {list(arg_names) if 'param' in role else likely}."
        )


def select(given: Mapping[str, Any] | None, names: Sequence[str]) -> dict[str, torch.Tensor]:
    """Those of `names` that `given` has, as tensors."""
    found = {name: given[name] for name in names if given and name in given}
    return {name: torch.atleast_1d(as_tensor(value)) for name, value in found.items()}


def check_known(given: Mapping[str, Any] | None, names: Collection[str], kind: str) -> None:
    """Refuse a name that the model lacks."""
    if extra := [name for name in given or () if name not in names]:
        raise ParameterError(
            f"the model has no {kind} called {listed(extra)}. Pass allow_extra=True to ignore such."
        )


def listed(names: Sequence[str]) -> str:
    some = ", ".join(f"'{name}'" for name in names[:6])
    return some if len(names) <= 6 else f"{some} and {len(names) - 6} more"


def grad_req(
    given: str | Sequence[str] | Mapping[str, str],
    arg_names: Sequence[str],
    trained: Collection[str],
    data: Collection[str],
) -> dict[str, str]:
    """What each argument's gradient is for: "write", "add" or "null".

    Only `trained` parameters and the inputs in `data` can have one.
    """
    if isinstance(given, str):
        wanted = dict.fromkeys(arg_names, given)
    elif isinstance(given, Mapping):
        if unknown := [name for name in given if name not in arg_names]:
            message = f"grad_req names {listed(unknown)}, which the model does not have"
            warnings.warn(message, ModtrainWarning, stacklevel=4)
        wanted = {name: given.get(name, "write") for name in arg_names}
    elif len(given) == len(arg_names):
        wanted = dict(zip(arg_names, given, strict=True))
    else:
        raise ValueError(f"grad_req has {len(given)} entries for the arguments {list(arg_names)}")
    if invalid := set(wanted.values()) - {"write", "add", "null"}:
        raise ValueError(f"grad_req must be 'write', 'add' or 'null', but has {invalid.pop()!r}")
    return {n: req if n in trained or n in data else "null" for n, req in wanted.items()}


class InputNames:
    """`data`, `labels` and `states` as the user named them, and the remaining `params`.

    A label need not be in the graph: it may serve metrics alone. And an argument whose name ends
    in "label" is never a parameter, so that `label_names=None` works for prediction.
    """

    def __init__(
        self, arg_names: Sequence[str], data: Any, labels: Any, states: Any = None
    ) -> None:
        self.data: list[str] = as_names(data)
        self.labels: list[str] = as_names(labels)
        if not self.data:
            raise ValueError("data_names must name at least one input")
        check_names(self.data, arg_names, "data_names")
        self.states: list[str] = as_names(states)
        check_names(self.states, arg_names, "state_names")
        others = [name for name in arg_names if name not in self.data + self.states]
        self._graph_labels = [n for n in others if n in self.labels or n.endswith("label")]
        self.params = [name for name in others if name not in self._graph_labels]

        unknown = [name for name in self.labels if name not in arg_names]
        if unknown and set(self._graph_labels) - set(self.labels):
            warnings.warn(
                f"label_names lists {unknown}, but the symbol's labels are {self._graph_labels}",
                ModtrainWarning,
                stacklevel=3,
            )

    def match(
        self, data_shapes: Any, label_shapes: Any, for_training: bool
    ) -> tuple[list[DataDesc], list[DataDesc]]:
        """The shapes as descriptions, once their names are known to be the module's."""
        data, labels = as_descs(data_shapes), as_descs(label_shapes)
        if sorted(desc.name for desc in data) != sorted(self.data):
            raise ShapeError(
                f"the data is named {[desc.name for desc in data]}, but the module's data_names "
                f"are {self.data}"
            )
        given = [desc.name for desc in labels]
        needed = [name for name in self._graph_labels if for_training or name in self.labels]
        if labels and set(needed) - set(given):
            raise ShapeError(
                f"the labels are named {given}, but the symbol reads {needed}. Use those names in "
                "the iterator and in the module's label_names."
            )
        for desc in data:
            if desc.dtype in (np.float64, "float64"):
                message = f"input '{desc.name}' is described as float64, but is read as float32"
                warnings.warn(message, ModtrainWarning, stacklevel=3)
        return data, labels


def check_input_names(symbol: Any, names: Sequence[str], typename: str, throw: bool) -> None:
    """Without `throw` the names are labels, which may serve metrics alone."""
    if throw:
        check_names(names, symbol.list_arguments(), f"{typename}_names")


def parse_data_desc(
    data_names: Sequence[str], label_names: Sequence[str], data_shapes: Any, label_shapes: Any
) -> tuple[list[DataDesc], list[DataDesc] | None]:
    """The shapes as descriptions, once the data is known to have those names."""
    data, _ = InputNames(data_names, data_names, None).match(data_shapes, None, False)
    return data, None if label_shapes is None else as_descs(label_shapes)
