"""What the loops ask of a module: its public steps, and a few things that MXNet's API lacks."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from .._distributed import ProcessGroup
from ..batch.data_batch import DataDesc
from ..batch.normalise import Batch
from ..parallel.data_parallel import DataParallel
from ..parallel.update import ParameterUpdate


class ModelPart(NamedTuple):
    """Parameters that train together. A `Module` has one such part, and a chain has several."""

    model: DataParallel
    update: ParameterUpdate
    averaged: Callable[[], AbstractContextManager[None]]
    """Its module's method of that name."""


class TrainableModule(Protocol):
    """`BaseModule` documents these. The private ones are no part of a module's public face."""

    logger: Any

    @property
    def symbol(self) -> Any: ...
    def prepare(self, data_batch: Any) -> None: ...
    def forward(self, data_batch: Any, is_train: bool | None = None) -> None: ...
    def forward_backward(self, data_batch: Any) -> None: ...
    def update(self) -> None: ...
    def update_metric(self, eval_metric: Any, labels: Any, pre_sliced: bool = False) -> None: ...
    def get_params(self) -> tuple[dict[str, Any], dict[str, Any]]: ...
    def set_params(self, arg_params: Any, aux_params: Any) -> None: ...

    @property
    def _workers(self) -> ProcessGroup: ...
    def _describe(self, source: Any, first: Any) -> tuple[list[DataDesc], list[DataDesc]]: ...
    def _read(self, source: Any, *, labels_optional: bool = True) -> Batch: ...
    def _rows_to_run(self, batch: Batch) -> Batch: ...
    def _sole_reader(self) -> DataParallel | None: ...
    def _fused_train_step(self, data_batch: Any) -> bool: ...
    def _model_parts(self) -> list[ModelPart]: ...
    def _publish_params(self) -> None: ...
    def _buckets_state_dict(self) -> Any: ...
    def _load_buckets_state_dict(self, state: Any) -> None: ...


def update_metric(module: TrainableModule, metric: Any, batch: Batch) -> None:
    """`pre_sliced` is passed for lists alone, as an override may not take it."""
    if batch.pre_sliced:
        module.update_metric(metric, batch.labels, pre_sliced=True)
    else:
        module.update_metric(metric, batch.labels)


def are_built_in(*functions: Any) -> bool:
    """Whether these are all modtrain's own code, and so neither write to a batch nor look on."""

    def home(function: Any) -> str:
        # Not `__module__`, which `functools.wraps` lends to a script's wrapper.
        own = function if hasattr(function, "__globals__") else type(function).__call__
        return getattr(own, "__globals__", {}).get("__name__", "")

    return all(home(function).startswith("modtrain.") for function in functions)
