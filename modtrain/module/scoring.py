"""Handing a step's labels and outputs to a metric, without the padding."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from ..batch.split import Tensors
from ..engine.base import Executor
from ..engine.transfer import fill
from ..metric.shards import update_from_shards
from ..ndarray import NDArray
from ..symbol.rows import RowAxis
from .graphed_metrics import outputs_of, replay_metric
from .label_check import LabelCheck
from .spread import Spread, join


def feed_metric(
    metric: Any,
    spread: Spread,
    labels: Sequence[Tensors],
    check: LabelCheck | None,
    handed_over: bool,
) -> None:
    """Update `metric` with each device's `labels` and the results of its executor."""
    executors, rows, label_shards, result_shards = [], [], [], []
    for device, executor in spread.busy.items():
        real, given, results = spread.rows[device], labels[device], executor.results
        # Where no output can be matched to rows, the padding stays in labels and outputs alike.
        if spread.pads[device] and any(spread.plan.rows.outputs):
            if not (real := real - spread.pads[device]):
                continue
            given, results = _first_rows(spread, device, real, given, results)
        if check is not None:
            check.watch(check.check(executor, given), given, executor.replica.context)
        executors.append(executor)
        rows.append(real)
        label_shards.append(given)
        result_shards.append(results)
    if not rows:
        return
    if spread.has_gpus:
        if replay_metric(metric, spread, labels, handed_over):
            return
        label_shards = _beside_outputs(label_shards, executors, handed_over)
    output_shards = list(map(outputs_of, executors, result_shards))
    merged = partial(_merged, spread, rows, label_shards, output_shards)
    logits = spread.engine.gives_logits
    update_from_shards(metric, label_shards, output_shards, merged, spread.ignored, logits=logits)


def _first_rows(
    spread: Spread, device: int, count: int, labels: Tensors, results: Sequence[torch.Tensor]
) -> tuple[Tensors, list[torch.Tensor]]:
    def first(tensor: torch.Tensor, axis: RowAxis | None) -> torch.Tensor:
        return axis.take(tensor, spread.rows[device], slice(count)) if axis else tensor

    return (
        {name: first(label, _axis(spread, name)) for name, label in labels.items()},
        list(map(first, results, spread.plan.rows.outputs)),
    )


def _beside_outputs(
    shards: Sequence[Tensors], executors: Sequence[Executor], handed_over: bool
) -> list[Tensors]:
    moved, pairs = [dict(shard) for shard in shards], []
    for shard, executor in zip(moved, executors, strict=True):
        for name, label in shard.items():
            # One that is there already may be on memory that its owner is about to free.
            if (device := executor.replica.device).type == "cuda" or label.is_cuda:
                shard[name] = torch.empty_like(label, device=device)
                pairs.append((shard[name], label))
    fill(pairs, handed_over=handed_over)
    return moved


def _merged(
    spread: Spread,
    rows: Sequence[int],
    labels: Sequence[Tensors],
    outputs: Sequence[Mapping[str, torch.Tensor]],
) -> tuple[dict[str, NDArray], dict[str, NDArray]]:
    def merge(
        shards: Sequence[Mapping[str, torch.Tensor]], name: str, axis: RowAxis | None
    ) -> NDArray:
        return NDArray(join([shard[name] for shard in shards], rows, axis).contiguous())

    whole = {
        name: merge(labels, name, axis) if (axis := _axis(spread, name)) else NDArray(label)
        for name, label in labels[0].items()
    }
    axes = zip(outputs[0], spread.plan.rows.outputs, strict=True)
    return whole, {name: merge(outputs, name, axis) for name, axis in axes}


def _axis(spread: Spread, label: str) -> RowAxis | None:
    return RowAxis(axis) if (axis := spread.sharding.inputs.axis(label)) >= 0 else None
