"""A torchmetrics object as one of our metrics."""

import math
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._trees import leaves_with_paths, map_arrays
from ..ndarray.interop import as_tensor
from .base import EvalMetric, as_list
from .labels import Labels, about_model, paired_outputs

__all__: list[str] = []


def is_torchmetric(metric: Any) -> bool:
    library: Any = sys.modules.get("torchmetrics")
    return library is not None and isinstance(metric, (library.Metric, library.MetricCollection))


class TorchMetric(EvalMetric):
    """Calls `metric.update(output, label)`, with all rows of all workers and no padding."""

    def __init__(self, metric: Any) -> None:
        self._whole, self._recent = metric, None
        self._class_axes: dict[Any, int] = {}
        words = re.sub(r"(?<=[a-z0-9])(?=[A-Z][a-z]|[A-Z]\d|[A-Z]+$)", "_", type(metric).__name__)
        super().__init__(words.lower(), has_global_stats=True)

    def update(self, labels: Any, preds: Any) -> None:
        pairs = zip(as_list(preds), as_list(labels), strict=False)
        arguments = [each for pair in pairs for each in self._matched(*map(_as_tensors, pair))]
        arguments = arguments or list(map(_as_tensors, as_list(preds)[:1]))
        arrays = (leaf for _, leaf in leaves_with_paths(arguments) if isinstance(leaf, Tensor))
        device = next((array.device for array in arrays), "cpu")
        arguments = map_arrays(lambda array: array.to(device), arguments)
        for metric in self._metrics():
            metric.to(device).update(*arguments)

    def update_dict(self, label: Mapping[str, Any], pred: Mapping[str, Any]) -> None:
        outputs = paired_outputs(pred, len(label)) if about_model.get()[1] else list(pred.values())
        self.update(list(label.values()), outputs)

    def reset(self) -> None:
        self._whole.reset()
        self._recent = None

    def reset_local(self) -> None:
        self._recent = self._whole.clone() if self._recent is None else self._recent
        self._recent.reset()

    def get(self) -> tuple[Any, Any]:
        return self._computed(self._metrics()[-1])

    def get_global(self) -> tuple[Any, Any]:
        return self._computed(self._whole)

    def state_dict(self) -> dict[str, Any]:
        return {"members": [[_state_of(each) for each in _members(m)] for m in self._metrics()]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.reset()
        if len(state["members"]) > 1:
            self.reset_local()
        for metric, saved in zip(self._metrics(), state["members"], strict=True):
            for member, own in zip(_members(metric), saved, strict=False):
                for name, value in own.items():
                    setattr(member, name, map_arrays(lambda a, m=member: a.to(m.device), value))  # type: ignore[misc]

    def _metrics(self) -> list[Any]:
        return [self._whole] if self._recent is None else [self._whole, self._recent]

    def _matched(self, pred: Any, label: Any) -> tuple[Any, Any]:
        if not (isinstance(pred, Tensor) and isinstance(label, Tensor)):
            return pred, label
        if pred.shape == (*label.shape, 1) or label.shape == (*pred.shape, 1):
            label = label.reshape(pred.shape)
        # MXNet's iterators give classes as floats, and BCE needs them so.
        homes = [type(member).__module__ for member in _members(self._whole)]
        takes_classes = all(home.startswith("torchmetrics.classification") for home in homes)
        if takes_classes and pred.ndim == label.ndim + 1:
            axis = Labels(label, "", self.name, (), True, self._class_axes).class_axis(pred, 1)
            pred = pred.movedim(axis, 1) if pred.ndim > 1 else pred
        return pred, label.round().long() if takes_classes and label.is_floating_point() else label

    def _computed(self, metric: Any) -> tuple[list[str], list[float]]:
        is_collection = hasattr(metric, "keys")
        if not any(member.update_called for member in _members(metric)):
            names = list(metric.keys()) if is_collection else [self.name]
            return names, [math.nan] * len(names)
        with _on_its_own(metric):
            result = metric.compute()
        values: dict[str, float] = {}
        for path, leaf in leaves_with_paths(result):
            name = "_".join(map(str, path if isinstance(result, Mapping) else (self.name, *path)))
            numbers = torch.as_tensor(leaf).double().flatten().tolist()
            values |= {
                name if len(numbers) == 1 else f"{name}_{i}": n for i, n in enumerate(numbers)
            }
        return list(values), list(values.values())


def _members(metric: Any) -> list[Any]:
    """The metrics in a collection or a wrapper, or the one itself."""
    if hasattr(metric, "keys"):
        # Members that keep the same counts are given them only when they are asked for.
        return [member for each in metric.values(copy_state=False) for member in _members(each)]
    return [member for member in metric.modules() if hasattr(member, "metric_state")]


def _state_of(member: Any) -> dict[str, Any]:
    return {**member.metric_state, "_update_count": member.update_count}


@contextmanager
def _on_its_own(metric: Any) -> Iterator[None]:
    """It has seen every worker's rows, and would otherwise add those up once more."""
    members = _members(metric)
    before = [member.distributed_available_fn for member in members]
    try:
        for member in members:
            member.distributed_available_fn = lambda: False
        yield
    finally:
        for member, own in zip(members, before, strict=True):
            member.distributed_available_fn = own


def _as_tensors(value: Any) -> Any:
    """Copies, as a metric may keep what it is given."""
    return map_arrays(lambda array: as_tensor(array).clone(), value)
