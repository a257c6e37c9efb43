"""Handing a step's labels and outputs to a metric, without the padding."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ..engine.transfer import to_device
from ..io.shards import Tensors
from ..metric.likelihood import Scored
from ..metric.shards import update_from_shards
from ..ndarray import NDArray
from ..symbol.rows import RowAxis
from .label_check import LabelCheck
from .spread import Spread, join


def feed_metric(
    metric: Any, spread: Spread, labels: Sequence[Tensors], check: LabelCheck | None
) -> None:
    """Update `metric` with each device's `labels` and the results of its executor."""
    engine, plan = spread.engine, spread.plan
    rows, label_shards, output_shards = [], [], []
    for device, executor in spread.busy.items():
        real, given, results = spread.rows[device], labels[device], executor.results
        # Where no output can be matched to rows, the padding stays in labels and outputs alike.
        if spread.pads[device] and any(plan.rows.outputs):
            if not (real := real - spread.pads[device]):
                continue
            given, results = _first_rows(spread, device, real, given, results)
        if check is not None:
            check.check(plan.class_labels, given, executor.replica.context)
        if results[0].is_cuda:
            given = _moved(given, executor.replica.device)
        outputs = dict(zip(engine.output_names, results, strict=True))
        rows.append(real)
        label_shards.append(given)
        term = executor.term
        output_shards.append(Scored(outputs, term.value, term.weight()) if term else outputs)
    if rows:
        merged = partial(_merged, spread, rows, label_shards, output_shards)
        update_from_shards(
            metric, label_shards, output_shards, merged, spread.ignored, logits=engine.gives_logits
        )


def _first_rows(
    spread: Spread, device: int, count: int, labels: Tensors, results: Sequence[torch.Tensor]
) -> tuple[Tensors, list[torch.Tensor]]:
    def first(tensor: torch.Tensor, axis: RowAxis | None) -> torch.Tensor:
        return axis.take(tensor, spread.rows[device], slice(count)) if axis else tensor

    return (
        {name: first(label, _axis(spread, name)) for name, label in labels.items()},
        list(map(first, results, spread.plan.rows.outputs)),
    )


def _moved(labels: Tensors, device: torch.device) -> Tensors:
    return {name: to_device(label, device) for name, label in labels.items()}


def _merged(
    spread: Spread, rows: Sequence[int], labels: Sequence[Tensors], outputs: Sequence[Tensors]
) -> tuple[dict[str, NDArray], dict[str, NDArray]]:
    def merge(shards: Sequence[Tensors], name: str, axis: RowAxis | None) -> NDArray:
        return NDArray(join([shard[name] for shard in shards], rows, axis).contiguous())

    whole = {
        name: merge(labels, name, axis) if (axis := _axis(spread, name)) else NDArray(label)
        for name, label in labels[0].items()
    }
    axes = zip(outputs[0], spread.plan.rows.outputs, strict=True)
    return whole, {name: merge(outputs, name, axis) for name, axis in axes}


def _axis(spread: Spread, label: str) -> RowAxis | None:
    return RowAxis(axis) if (axis := spread.sharding.inputs.axis(label)) >= 0 else None
