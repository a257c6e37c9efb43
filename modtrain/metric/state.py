"""A built-in metric's statistics as plain values: to save them, and to add other processes'."""

from collections.abc import Sequence
from typing import Any

from .streaming import StreamingMetric, _Tally

__all__: list[str] = []

Tallies = list[dict[str, Any]]


def tallies(metric: StreamingMetric) -> Tallies:
    """The statistics behind `get`, and those behind `get_global`. It waits for the GPU."""
    metric._totals(metric._local)
    both = (metric._local, metric._global)
    return [{"outputs": dict(each.outputs), "written": list(each.written)} for each in both]


def set_tallies(metric: StreamingMetric, saved: Tallies) -> None:
    """Replace what `metric` has counted."""
    metric._unread, metric._deferred = {}, ()
    metric._local, metric._global = (_Tally(**each) for each in saved)


def merged(metric: StreamingMetric, shares: Sequence[Tallies]) -> Tallies:
    """The tallies of one metric that had seen the batches of all `shares`."""

    def merge(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
        outputs: dict[int, Any] = {}
        for part in parts:
            for key, stats in part["outputs"].items():
                outputs[key] = metric._merge(outputs[key], stats) if key in outputs else stats
        written = zip(*(part["written"] for part in parts), strict=True)
        return {"outputs": outputs, "written": [sum(values) for values in written]}

    return [merge(parts) for parts in zip(*shares, strict=True)]
