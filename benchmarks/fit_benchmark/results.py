"""What a race measured, and its JSON."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple


class Quartiles(NamedTuple):
    low: float
    median: float
    high: float


def quartiles(values: list[float]) -> Quartiles:
    return Quartiles(*statistics.quantiles(values, n=4, method="inclusive"))


def ratio(values: list[float], others: list[float]) -> Quartiles:
    """Of each round's own ratio, since a slow spell of the machine falls on both of its sides."""
    return quartiles([value / other for value, other in zip(values, others, strict=True)])


@dataclass
class Entry:
    name: str
    start_up: float
    """Seconds from the start of the process to the end of its first step."""
    warm_up: float = 0
    """Seconds from then to the first round, which is where late compiling shows."""
    loss: float | None = None
    """At the checked step. None if it trained on samples of its own."""
    accuracy: float = 0
    """Over the steps up to that one."""
    megabytes: float | None = None
    rates: list[float] = field(default_factory=list)
    """Samples a second, in each round."""
    speed_target: float | None = None
    memory_target: float | None = None


@dataclass
class Race:
    workload: str
    ours: Entry
    peers: list[Entry]
    peak_rate: float | None = None
    """The samples a second that the machine's measured peak of arithmetic would allow."""


@dataclass
class Results:
    hardware: str
    races: list[Race] = field(default_factory=list)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, paths: list[Path]) -> "Results":
        """The races of all these files, since MXNet and JAX do not run in one environment."""
        files = [json.loads(path.read_text()) for path in paths]
        races = [
            Race(
                **race
                | {"ours": Entry(**race["ours"]), "peers": [Entry(**p) for p in race["peers"]]}
            )
            for file in files
            for race in file["races"]
        ]
        return cls("; ".join(dict.fromkeys(file["hardware"] for file in files)), races)
