"""MXNet's profiler calls on PyTorch's profiler: `mx.profiler`. The operators are PyTorch's."""

import atexit
import json
import os
import tempfile
from collections import defaultdict
from typing import Any

import torch

from ._files import atomic_write

__all__ = [
    "Counter",
    "Domain",
    "Event",
    "Frame",
    "Marker",
    "Task",
    "dump",
    "dump_profile",
    "dumps",
    "pause",
    "profiler_set_config",
    "profiler_set_state",
    "resume",
    "set_config",
    "set_state",
]

# They choose what MXNet records, and when it writes. PyTorch records all operators.
_HINTS = frozenset(
    {"profile_symbolic", "profile_imperative", "profile_api", "profile_process", "aggregate_stats"}
    | {"continuous_dump", "dump_period", "gpu_memory_profile_filename_prefix"}
)
_COLUMNS = {"count": "Count", "total": "Total", "min": "Min", "max": "Max", "avg": "Avg"}


class _Session:
    """All that has been recorded, over any number of stretches between pauses."""

    def __init__(self) -> None:
        self.filename, self.with_memory = "profile.json", False
        self.is_on = False
        self.events: list[dict[str, Any]] = []
        self.milliseconds: dict[str, list[float]] = defaultdict(list)
        self._running: Any = None

    def start(self) -> None:
        if self._running is None:
            self._running = torch.profiler.profile(profile_memory=self.with_memory)
            self._running.start()

    def stop(self) -> bool:
        """Take in the running stretch, and tell whether there was one."""
        if (running := self._running) is None:
            return False
        self._running = None
        running.stop()
        with tempfile.TemporaryDirectory() as folder:
            running.export_chrome_trace(path := os.path.join(folder, "trace.json"))
            with open(path, "rb") as file:
                events = json.load(file)["traceEvents"]
        self.events += events
        for event in events:
            if event.get("ph") == "X" and event.get("cat") != "Trace":
                self.milliseconds[event["name"]].append(event["dur"] / 1000)
        return True

    def catch_up(self) -> None:
        if self.stop():
            self.start()


_session = _Session()


def set_config(**kwargs: Any) -> None:
    """Set the trace's `filename`. `profile_memory` or `profile_all` records allocations too."""
    if unknown := kwargs.keys() - _HINTS - {"filename", "profile_memory", "profile_all"}:
        raise TypeError(f"the profiler has no setting '{min(unknown)}'")
    _session.filename = os.path.abspath(kwargs.get("filename", _session.filename))
    _session.with_memory = bool(kwargs.get("profile_memory") or kwargs.get("profile_all"))


def set_state(state: str = "stop", profile_process: str = "worker") -> None:
    """Start to record with "run", or "stop". What is not dumped by then is written at exit."""
    if state not in ("run", "stop"):
        raise ValueError(f"state must be 'run' or 'stop', but is {state!r}")
    _session.is_on = state == "run"
    if _session.is_on:
        atexit.unregister(dump)
        atexit.register(dump)
        _session.start()
    else:
        _session.stop()


def pause(profile_process: str = "worker") -> None:
    """Record nothing until `resume`."""
    _session.stop()


def resume(profile_process: str = "worker") -> None:
    """Go on after `pause`."""
    if _session.is_on:
        _session.start()


def dump(finished: bool = True, profile_process: str = "worker") -> None:
    """Write the trace, for Perfetto or chrome://tracing. If `finished`, recording stops."""
    if finished:
        set_state("stop")
        atexit.unregister(dump)
    _session.catch_up()
    with atomic_write(_session.filename) as file:
        file.write(json.dumps({"traceEvents": _session.events}).encode())


def dumps(
    reset: bool = False, format: str = "table", sort_by: str = "total", ascending: bool = False
) -> str:
    """Each operator's calls and milliseconds, as a "table" or as "json". `reset` forgets them."""
    if format not in ("table", "json") or sort_by not in _COLUMNS:
        raise ValueError(f"format must be 'table' or 'json', and sort_by one of {list(_COLUMNS)}")
    _session.catch_up()
    rows = {
        name: dict(
            zip(_COLUMNS.values(), (len(t), sum(t), min(t), max(t), sum(t) / len(t)), strict=True)
        )
        for name, t in _session.milliseconds.items()
    }
    rows = dict(
        sorted(rows.items(), key=lambda row: row[1][_COLUMNS[sort_by]], reverse=not ascending)
    )
    if reset:
        _session.milliseconds.clear()
    if format == "json":
        return json.dumps({"Time": {"operator": rows}, "Unit": {"Time": "ms"}}, indent=2)
    heading = f"{'Name':<48}{'Count':>8}" + "".join(
        f"{c + ' (ms)':>14}" for c in [*_COLUMNS.values()][1:]
    )
    lines = (
        "{:<48.47}{:>8}{:>14.4f}{:>14.4f}{:>14.4f}{:>14.4f}".format(name, *row.values())
        for name, row in rows.items()
    )
    return "\n".join([heading, *lines])


def profiler_set_config(mode: str = "symbolic", filename: str = "profile.json") -> None:
    """An older form of `set_config`."""
    set_config(filename=filename)


def profiler_set_state(state: str = "stop") -> None:
    """An older name of `set_state`."""
    set_state(state)


def dump_profile() -> None:
    """An older name of `dump`."""
    dump()


class Event:
    """A named range in the trace, from `start` to `stop`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._open: list[Any] = []

    def start(self) -> None:
        """Begin the range."""
        self._open.append(torch.profiler.record_function(self.name).__enter__())

    def stop(self) -> None:
        """End the range."""
        self._open.pop().__exit__(None, None, None)

    def __str__(self) -> str:
        return self.name


class Task(Event):
    """An `Event` in a `Domain`."""

    def __init__(self, domain: "Domain", name: str) -> None:
        super().__init__(f"{domain}::{name}")


class Frame(Task):
    """A `Task` for one round of a loop."""


class Marker(Task):
    """A named moment in the trace."""

    def mark(self, scope: str = "process") -> None:
        """Note this moment in the trace."""
        self.start()
        self.stop()


class Counter:
    """A number, each change of which is a `Marker` with the value in its name."""

    def __init__(self, domain: "Domain", name: str, value: int | None = None) -> None:
        self._domain, self.name, self._value = domain, name, 0
        if value is not None:
            self.set_value(value)

    def set_value(self, value: int) -> None:
        """Note a new value."""
        self._value = int(value)
        Marker(self._domain, f"{self.name} = {self._value}").mark()

    def increment(self, delta: int = 1) -> None:
        """Add to the value."""
        self.set_value(self._value + delta)

    def decrement(self, delta: int = 1) -> None:
        """Take from the value."""
        self.increment(-delta)

    def __iadd__(self, delta: int) -> "Counter":
        self.increment(delta)
        return self

    def __isub__(self, delta: int) -> "Counter":
        self.decrement(delta)
        return self


class Domain:
    """A name that stands before those of its tasks, frames, counters and markers."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __str__(self) -> str:
        return self.name

    def new_task(self, name: str) -> Task:
        """A `Task` in it."""
        return Task(self, name)

    def new_frame(self, name: str) -> Frame:
        """A `Frame` in it."""
        return Frame(self, name)

    def new_counter(self, name: str, value: int | None = None) -> Counter:
        """A `Counter` in it."""
        return Counter(self, name, value)

    def new_marker(self, name: str) -> Marker:
        """A `Marker` in it."""
        return Marker(self, name)
