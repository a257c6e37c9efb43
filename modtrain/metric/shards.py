"""Updating any metric from a batch that lies on several devices."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from ..ndarray import NDArray
from .base import overrides
from .composite import CompositeEvalMetric, create, is_streaming, update_any
from .labels import Ignored, about_model
from .streaming import Reading
from .torchmetrics import TorchMetric

__all__: list[str] = []

Shards = Sequence[Mapping[str, Tensor]]
Leaf = tuple[Any, tuple[CompositeEvalMetric, ...]]
"""A metric that does its own counting, with the composites that hold it."""
Merged = Callable[[], tuple[dict[str, NDArray], dict[str, NDArray]]]


def as_metric(spec: Any) -> Any:
    """The metric that an `eval_metric` argument stands for. Real MXNet's pass through."""
    return create(spec)


def has_fixed_names(metric: Any) -> bool:
    """Whether it can tell the names of its values before it has seen a batch."""
    return not any(isinstance(leaf, TorchMetric) for leaf, _ in leaves_of(metric))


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
        metric._commit(read_shards((metric, ()), labels, outputs, ignored, logits))
        return

    # Built-in metrics all measure before any counts, so a bad label changes none of them.
    measured, others = [], []
    for leaf in leaves_of(metric):
        if is_streaming(leaf[0]):
            measured.append((leaf[0], read_shards(leaf, labels, outputs, ignored, logits)))
        else:
            others.append(leaf)
    for built_in, readings in measured:
        built_in._commit(readings)

    if others:
        whole = merged()
        token = about_model.set((ignored, logits))
        try:
            for other, parents in others:
                update_any(other, *_seen_through(parents, *whole))
        finally:
            about_model.reset(token)


def read_shards(
    leaf: Leaf, labels: Shards, outputs: Shards, ignored: Ignored, logits: bool
) -> list[Reading]:
    """What a built-in metric measures on each device. Nothing is counted yet."""
    (metric, parents), readings = leaf, []
    for device, found in enumerate(outputs):
        if found:  # A device that skipped the batch may have no outputs at all.
            given = labels[device]
            if parents:
                given, found = _seen_through(parents, given, found)
            readings += metric._read_dicts(given, found, ignored, logits)
    return readings


def leaves_of(metric: Any, parents: tuple[CompositeEvalMetric, ...] = ()) -> Iterator[Leaf]:
    if isinstance(metric, CompositeEvalMetric) and not overrides(metric, "update", "update_dict"):
        for child in metric.metrics:
            yield from leaves_of(child, (*parents, metric))
    else:
        yield metric, parents


def _seen_through(
    parents: Sequence[CompositeEvalMetric], labels: Mapping[str, Any], outputs: Mapping[str, Any]
) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    for parent in parents:
        labels, outputs = parent._narrow(labels, outputs)
    return labels, outputs
