"""Handing a step's labels and outputs to a metric, without the padding.

Where the step is a CUDA graph, built-in metrics become one more graph for each device.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..batch.tree import ArrayTree
from ..engine.base import Capture, DeviceExecutor
from ..engine.losses import LossTerm
from ..engine.transfer import fill
from ..metric.captured import RunningTotals, settings
from ..metric.composite import is_streaming
from ..metric.deferred import DeferredBatch, defer
from ..metric.likelihood import Loss, Scored
from ..metric.shards import Leaf, leaves_of, update_from_shards
from ..ndarray import NDArray
from ..symbol.rows import RowAxis
from .label_check import LabelCheck
from .scatter_gather import BatchSplit, Tensors, gather


def update_metric(
    metric: Any,
    split: BatchSplit,
    labels: Sequence[Tensors],
    terms: Mapping[int, LossTerm | None],
    check: LabelCheck | None,
    handed_over: bool,
) -> None:
    """Update `metric` with each device's `labels`, its loss and the results of its executor."""
    executors, rows, label_shards, output_shards = [], [], [], []
    for device, executor in split.executors.items():
        real, given, results = split.rows[device], labels[device], executor.results
        # Where no output can be matched to rows, the padding stays in labels and outputs alike.
        if split.pads[device] and any(executor.output_axes):
            if not (real := real - split.pads[device]):
                continue
            given, results = _first_rows(split, device, real, given, results)
        if check is not None:
            check.watch(check.check(executor, given), given, executor.replica.context)
        executors.append(executor)
        rows.append(real)
        label_shards.append(given)
        output_shards.append(_outputs_of(executor, results, terms.get(device)))
    if not rows:
        return
    if split.has_gpus:
        has_own_terms = all(
            terms.get(d) is executor.term for d, executor in split.executors.items()
        )
        if has_own_terms and _replay(metric, split, labels, handed_over):
            return
        split.first.replica.launches.flush()
        label_shards = _beside_outputs(label_shards, executors, handed_over)
    merged = partial(_gathered, split, rows, label_shards, output_shards)
    logits = split.engine.gives_logits
    update_from_shards(metric, label_shards, output_shards, merged, split.ignored, logits=logits)


def defer_update(metric: Any, split: BatchSplit, labels: Sequence[Tensors]) -> bool:
    """Have `metric` count a step that is still running when it is next read, if it can."""
    if (unfinished := split.first.unfinished) is None or any(split.pads):
        return False
    given, (outputs, term) = labels[0].items(), unfinished
    if not all(
        type(t) is Tensor and t.is_cpu and split.inputs.axis(name) == 0 for name, t in given
    ):
        return False
    own = {name: label.clone() for name, label in given}
    return defer(metric, DeferredBatch(own, outputs, term.value, term.weight, split.ignored))


def reads_loss(metric: Any) -> bool:
    return any(isinstance(leaf, Loss) for leaf, _ in leaves_of(metric))


def _first_rows(
    split: BatchSplit, device: int, count: int, labels: Tensors, results: Sequence[Tensor]
) -> tuple[Tensors, list[Tensor]]:
    def first(tensor: Any, axis: RowAxis | None) -> Any:
        if isinstance(tensor, ArrayTree):
            return tensor.take(range(count))
        return axis.take(tensor, split.rows[device], slice(count)) if axis else tensor

    return (
        {name: first(label, _axis(split, name)) for name, label in labels.items()},
        list(map(first, results, split.executors[device].output_axes)),
    )


def _beside_outputs(
    shards: Sequence[Tensors], executors: Sequence[DeviceExecutor], handed_over: bool
) -> list[Tensors]:
    moved, pairs = [dict(shard) for shard in shards], []
    for shard, executor in zip(moved, executors, strict=True):
        for name, label in shard.items():
            # One that is there already may be on memory that its owner is about to free.
            if isinstance(label, ArrayTree):
                continue
            if (device := executor.replica.device).type == "cuda" or label.is_cuda:
                shard[name] = torch.empty_like(label, device=device)
                pairs.append((shard[name], label))
    fill(pairs, handed_over=handed_over)
    return moved


def _gathered(
    split: BatchSplit,
    rows: Sequence[int],
    labels: Sequence[Tensors],
    outputs: Sequence[Mapping[str, Tensor]],
) -> tuple[dict[str, NDArray], dict[str, NDArray]]:
    def merge(shards: Sequence[Mapping[str, Tensor]], name: str, axis: RowAxis | None) -> Any:
        merged = gather([shard[name] for shard in shards], rows, axis)
        return merged.value if isinstance(merged, ArrayTree) else NDArray(merged.contiguous())

    whole = {
        name: merge(labels, name, axis) if (axis := _axis(split, name)) else NDArray(label)
        for name, label in labels[0].items()
    }
    axes = zip(outputs[0], split.first.output_axes, strict=True)
    return whole, {name: merge(outputs, name, axis) for name, axis in axes}


def _axis(split: BatchSplit, label: str) -> RowAxis | None:
    return RowAxis(axis) if (axis := split.inputs.axis(label)) >= 0 else None


def _outputs_of(
    executor: DeviceExecutor, results: Sequence[Tensor], term: LossTerm | None
) -> Mapping[str, Tensor]:
    """An executor's `results` as a metric takes them."""
    outputs = dict(zip(executor.output_names, results, strict=True))
    return Scored(outputs, term.value, term.weight) if term else outputs


class _Graphed(NamedTuple):
    labels: dict[str, Tensor]
    totals: list[RunningTotals]
    replay: Callable[[], None]


def _replay(
    metric: object, split: BatchSplit, labels: Sequence[Mapping[str, Tensor]], handed_over: bool
) -> bool:
    """Update `metric` through graphs, if every device has one for it. Returns whether it did."""
    if any(split.pads) or not all(executor.is_graphed for executor in split.executors.values()):
        return False
    arrays = [*split.first.results, *(label for shard in labels for label in shard.values())]
    if any(isinstance(array, ArrayTree) for array in arrays):
        return False
    leaves = list(leaves_of(metric))
    if not all(is_streaming(leaf) for leaf, _ in leaves):
        return False
    metrics, graphs, pairs = settings(leaves), [], []
    for device, executor in split.executors.items():
        given = labels[device]
        labelled = ((name, label.shape, label.dtype) for name, label in given.items())
        key = metrics, *labelled, *(result.data_ptr() for result in executor.results)
        if graphed := executor.side_graph(key, partial(_capture, leaves, split, executor, given)):
            graphs.append(graphed)
            pairs += [(graphed.labels[name], label) for name, label in given.items()]
    if len(graphs) < len(split.executors):
        return False
    fill(pairs, handed_over=handed_over)
    for graphed in graphs:
        for totals in graphed.totals:
            totals.attach()
        graphed.replay()
    return True


def _capture(
    leaves: Sequence[Leaf],
    split: BatchSplit,
    executor: DeviceExecutor,
    like: Mapping[str, Tensor],
    capture: Capture,
) -> _Graphed | None:
    device = executor.replica.device
    labels = {name: torch.zeros_like(label, device=device) for name, label in like.items()}
    totals = [RunningTotals(leaf, split.ignored, split.engine.gives_logits) for leaf in leaves]

    def count() -> None:
        outputs = _outputs_of(executor, executor.results, executor.term)
        for each in totals:
            each.add(labels, outputs)

    replay = capture("a metric", count)
    return None if replay is None else _Graphed(labels, totals, replay)
