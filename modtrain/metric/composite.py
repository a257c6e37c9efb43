"""Several metrics as one, and making metrics from what scripts give."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from .._optional import is_mxnet
from ..ndarray.interop import to_mxnet
from .base import EvalMetric, Names, as_list, as_pairs, overrides, registry
from .custom import CustomMetric
from .labels import about_model
from .streaming import StreamingMetric
from .torchmetrics import TorchMetric, is_torchmetric

__all__ = ["CompositeEvalMetric", "alias", "create", "register"]

C = TypeVar("C", bound=type)


@registry.register
@registry.alias("composite")
class CompositeEvalMetric(EvalMetric):
    """Updates each of `metrics`, which may be anything that `create` takes."""

    def __init__(
        self,
        metrics: Iterable[Any] | None = None,
        name: str = "composite",
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        self.metrics: list[Any] = []
        super().__init__(name, output_names, label_names, has_global_stats=True)
        self.metrics = [create(metric) for metric in metrics or ()]

    def add(self, metric: Any) -> None:
        """Take one more: a metric, or anything that `create` takes."""
        self.metrics.append(create(metric))

    def get_metric(self, index: int) -> Any:
        """The one at this position."""
        if not -len(self.metrics) <= index < len(self.metrics):
            raise ValueError(f"there is no metric {index}: {self.name!r} has {len(self.metrics)}")
        return self.metrics[index]

    def update(self, labels: Any, preds: Any) -> None:
        # Built-in children all measure before any counts, so a bad label changes none of them.
        readings = [(m, m._read_lists(labels, preds)) for m in self.metrics if is_streaming(m)]
        for metric, reading in readings:
            metric._commit(reading)
        for metric in self.metrics:
            if is_mxnet_metric(metric):
                metric.update(*([to_mxnet(a) for a in as_list(side)] for side in (labels, preds)))
            elif not is_streaming(metric):
                metric.update(labels, preds)

    def update_dict(self, labels: Mapping[str, Any], preds: Mapping[str, Any]) -> None:
        labels, preds = self._narrow(labels, preds)
        about = about_model.get()
        streaming = [metric for metric in self.metrics if is_streaming(metric)]
        for metric, reading in [(m, m._read_dicts(labels, preds, *about)) for m in streaming]:
            metric._commit(reading)
        for metric in self.metrics:
            if not is_streaming(metric):
                update_any(metric, labels, preds)

    def _narrow(
        self, labels: Mapping[str, Any], preds: Mapping[str, Any]
    ) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        """What the children get to see, in the model's order."""
        if self.label_names is not None:
            labels = {name: a for name, a in labels.items() if name in self.label_names}
        if self.output_names is not None:
            preds = {name: a for name, a in preds.items() if name in self.output_names}
        return labels, preds

    def reset(self) -> None:
        for metric in self.metrics:
            metric.reset()

    def reset_local(self) -> None:
        for metric in self.metrics:
            metric.reset_local()

    def get(self) -> tuple[list[str], list[Any]]:
        """The children's names, and their values."""
        return _joined(metric.get() for metric in self.metrics)

    def get_global(self) -> tuple[list[str], list[Any]]:
        return _joined(metric.get_global() for metric in self.metrics)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "metrics": [m.get_config() for m in self.metrics]}


def _joined(results: Iterable[tuple[Any, Any]]) -> tuple[list[str], list[Any]]:
    pairs = [pair for result in results for pair in as_pairs(*result)]
    return [name for name, _ in pairs], [value for _, value in pairs]


def register(klass: C) -> C:
    """A class decorator: lets `create` and `fit` find a metric by its class's name."""
    return registry.register(klass)


def alias(*names: str) -> Callable[[C], C]:
    """A class decorator: registers a metric under these names."""
    return registry.alias(*names)


def create(metric: Any, *args: Any, **kwargs: Any) -> Any:
    """A metric from a name, a config, a function of (label, pred), a torchmetrics one, or a list.

    A finished metric, ours or real MXNet's, is returned as it is.
    """
    if is_mxnet_metric(metric):
        return metric
    if is_torchmetric(metric):
        return TorchMetric(metric)
    if isinstance(metric, list | tuple):
        return CompositeEvalMetric([create(child, *args, **kwargs) for child in metric])
    if isinstance(metric, type):
        raise TypeError(f"expected a metric, but got a class: write {metric.__name__}()")
    if callable(metric) and not isinstance(metric, EvalMetric):
        return CustomMetric(metric, *args, **kwargs)
    return registry.create(metric, *args, **kwargs)


def is_streaming(metric: Any) -> bool:
    """Whether nobody could tell if `metric` took a batch shard by shard."""
    return isinstance(metric, StreamingMetric) and not overrides(metric, "update", "update_dict")


def is_mxnet_metric(metric: Any) -> bool:
    return is_mxnet(metric, "metric.EvalMetric")


def update_any(metric: Any, labels: Mapping[str, Any], preds: Mapping[str, Any]) -> None:
    """Call `update_dict`, on real MXNet's arrays if the metric is real MXNet's."""
    if is_mxnet_metric(metric):
        labels = {name: to_mxnet(array) for name, array in labels.items()}
        preds = {name: to_mxnet(array) for name, array in preds.items()}
    metric.update_dict(labels, preds)
