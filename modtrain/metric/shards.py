"""Updating any metric from a batch that lies on several devices."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from ..ndarray import NDArray
from .base import overrides
from .composite import CompositeEvalMetric, create, is_streaming, update_any
from .labels import Ignored, about_model
from .streaming import Reading, StreamingMetric

__all__: list[str] = []

Shards = Sequence[Mapping[str, Tensor]]
Merged = Callable[[], tuple[dict[str, NDArray], dict[str, NDArray]]]


def as_metric(spec: Any) -> Any:
    """The metric that an `eval_metric` argument stands for. Real MXNet's pass through."""
    return create(spec)


def update_from_shards(
    metric: Any,
    labels: Shards,
    outputs: Shards,
    merged: Merged,
    ignored: Ignored = (),
    *,
    logits: bool = False,
) -> None:
    """Count one batch, given as one dict of labels and one of outputs for each device.

    Built-in metrics read each shard where it lies. Any other gets the whole batch from `merged`,
    which is called at most once. `ignored` holds the label values that the model ignores,
    in all its labels or as a dict by label name. With `logits`, built-in metrics that need
    probabilities take the softmax themselves.
    """
    if is_streaming(metric):
        metric._commit(_read(metric, labels, outputs, ignored, logits))
        return

    # Built-in metrics all measure before any counts, so a bad label changes none of them.
    measured, others = [], []
    for leaf, parents in _leaves(metric, ()):
        if is_streaming(leaf):
            measured.append((leaf, _read(leaf, labels, outputs, ignored, logits, parents)))
        else:
            others.append((leaf, parents))
    for leaf, readings in measured:
        leaf._commit(readings)

    if others:
        whole = merged()
        token = about_model.set((ignored, logits))
        try:
            for leaf, parents in others:
                update_any(leaf, *_seen_through(parents, *whole))
        finally:
            about_model.reset(token)


def _read(
    metric: StreamingMetric,
    labels: Shards,
    outputs: Shards,
    ignored: Ignored,
    logits: bool,
    parents: Sequence[CompositeEvalMetric] = (),
) -> list[Reading]:
    readings = []
    for device, found in enumerate(outputs):
        if found:  # A device that sat the step out may have no outputs at all.
            given = labels[device]
            if parents:
                given, found = _seen_through(parents, given, found)
            readings += metric._read_dicts(given, found, ignored, logits)
    return readings


def _leaves(
    metric: Any, parents: tuple[CompositeEvalMetric, ...]
) -> Iterator[tuple[Any, tuple[CompositeEvalMetric, ...]]]:
    """Each metric that does its own counting, with the composites that hold it."""
    if isinstance(metric, CompositeEvalMetric) and not overrides(metric, "update", "update_dict"):
        for child in metric.metrics:
            yield from _leaves(child, (*parents, metric))
    else:
        yield metric, parents


def _seen_through(
    parents: Sequence[CompositeEvalMetric], labels: Mapping[str, Any], outputs: Mapping[str, Any]
) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    for parent in parents:
        labels, outputs = parent._narrow(labels, outputs)
    return labels, outputs
