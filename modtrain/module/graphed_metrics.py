"""Built-in metrics as one CUDA graph for each device, beside those of its step."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..engine.base import Capture, Executor
from ..engine.transfer import fill
from ..metric.captured import RunningTotals, settings
from ..metric.composite import is_streaming
from ..metric.likelihood import Scored
from ..metric.shards import Leaf, leaves_of
from .spread import Spread


class _Graphed(NamedTuple):
    labels: dict[str, Tensor]
    totals: list[RunningTotals]
    replay: Callable[[], None]


def replay_metric(
    metric: object, spread: Spread, labels: Sequence[Mapping[str, Tensor]], handed_over: bool
) -> bool:
    """Update `metric` through graphs, if every device has one for it. Returns whether it did."""
    if any(spread.pads) or not all(executor.is_graphed for executor in spread.busy.values()):
        return False
    leaves = list(leaves_of(metric))
    if not all(is_streaming(leaf) for leaf, _ in leaves):
        return False
    metrics, graphs, pairs = settings(leaves), [], []
    for device, executor in spread.busy.items():
        given = labels[device]
        key = metrics, *((name, label.shape, label.dtype) for name, label in given.items())
        if graphed := executor.side_graph(key, partial(_capture, leaves, spread, executor, given)):
            graphs.append(graphed)
            pairs += [(graphed.labels[name], label) for name, label in given.items()]
    if len(graphs) < len(spread.busy):
        return False
    fill(pairs, handed_over=handed_over)
    for graphed in graphs:
        for totals in graphed.totals:
            totals.attach()
        graphed.replay()
    return True


def outputs_of(executor: Executor, results: Sequence[Tensor]) -> Mapping[str, Tensor]:
    """An executor's `results` as a metric takes them."""
    outputs, term = dict(zip(executor.engine.output_names, results, strict=True)), executor.term
    return Scored(outputs, term.value, term.weight()) if term else outputs


def _capture(
    leaves: Sequence[Leaf],
    spread: Spread,
    executor: Executor,
    like: Mapping[str, Tensor],
    capture: Capture,
) -> _Graphed | None:
    device = executor.replica.device
    labels = {name: torch.zeros_like(label, device=device) for name, label in like.items()}
    totals = [RunningTotals(leaf, spread.ignored, spread.engine.gives_logits) for leaf in leaves]

    def count() -> None:
        outputs = outputs_of(executor, executor.results)
        for each in totals:
            each.add(labels, outputs)

    replay = capture("a metric", count)
    return None if replay is None else _Graphed(labels, totals, replay)
