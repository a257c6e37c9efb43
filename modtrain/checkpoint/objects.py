"""The running state of objects that were not written to be saved: metrics, schedules, optimizers.

It is whatever their attributes hold that a checkpoint can.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from ..metric.state import set_tallies, tallies
from ..metric.streaming import StreamingMetric
from ..metric.torchmetrics import TorchMetric
from .tree import freeze


def attributes(value: Any, skip: Collection[str] = ()) -> dict[str, Any]:
    """The attributes of `value` that can be stored."""
    return {name: vars(value)[name] for name in fingerprints(value, skip)}


def fingerprints(value: Any, skip: Collection[str] = ()) -> dict[str, str]:
    """A checksum of each of `attributes`, to tell later whether two objects began alike."""
    found = {}
    for name, attribute in getattr(value, "__dict__", {}).items():
        if name not in skip:
            with suppress(TypeError, RecursionError):
                found[name] = freeze(attribute).checksum()
    return found


def assign(value: Any, saved: Mapping[str, Any]) -> None:
    """Set attributes. A dict keeps its class, which may be a `defaultdict`."""
    for name, attribute in saved.items():
        if isinstance(held := vars(value).get(name), dict) and isinstance(attribute, dict):
            attribute = dict(attribute)  # It may be `held` itself.
            held.clear()
            held.update(attribute)
        else:
            vars(value)[name] = attribute


def schedules(schedule: Any) -> Iterator[Any]:
    """`schedule`, and those that it wraps, as a script's own warm-up does."""
    if schedule is not None:
        yield schedule
        for member in getattr(schedule, "__dict__", {}).values():
            for inner in member if isinstance(member, (list, tuple)) else [member]:
                if callable(inner) and hasattr(inner, "base_lr"):
                    yield from schedules(inner)


def metric_state_dict(metric: Any) -> list[dict[str, Any]]:
    """What `metric` has counted so far."""
    return [
        {
            "kind": _kind(member),
            "tallies": tallies(member) if isinstance(member, StreamingMetric) else None,
            "attributes": attributes(member, skip=["_unread", "_deferred"]),
            **({"state": member.state_dict()} if isinstance(member, TorchMetric) else {}),
        }
        for member in _metrics(metric)
    ]


def load_metric_state_dict(metric: Any, saved: list[dict[str, Any]]) -> None:
    """Go on counting from `metric_state_dict`. A metric that was not there then starts at zero."""
    unused = list(saved)
    for member in _metrics(metric):
        kinds = [state["kind"] for state in unused]
        if _kind(member) in kinds:
            state = unused.pop(kinds.index(_kind(member)))
            assign(member, state["attributes"])
            if "state" in state:
                member.load_state_dict(state["state"])
            if state["tallies"] is not None:
                set_tallies(member, state["tallies"])


def _metrics(metric: Any) -> Iterator[Any]:
    # Composites keep their children in `metrics`, and MXNet's F1 and MCC their counter.
    yield metric
    members = getattr(metric, "metrics", [])
    for member in members if isinstance(members, list) else [members]:
        yield from _metrics(member)


def _kind(metric: Any) -> str:
    return f"{type(metric).__name__} {getattr(metric, 'name', '')}"
