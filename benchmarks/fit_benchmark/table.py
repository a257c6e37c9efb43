"""Races as Markdown."""

from collections.abc import Iterable, Iterator

from .results import Entry, Quartiles, Race, quartiles, ratio

_COLUMNS = {
    "network": "---",
    "contender": "---",
    "samples/s (quartiles)": "--:",
    "ours over it (quartiles)": "--:",
    "target": "--:",
    "met": "---",
    "of the peak": "--:",
    "start-up, s": "--:",
    "warm-up, s": "--:",
    "peak MB": "--:",
    "loss": "--:",
}


def row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def heading(columns: dict[str, str] = _COLUMNS) -> str:
    return f"{row(columns)}\n{row(columns.values())}"


def spread(values: Quartiles, form: str) -> str:
    return f"{values.median:{form}} ({values.low:{form}} to {values.high:{form}})"


def verdict(values: Quartiles, target: float, is_limit: bool = False) -> str:
    """The median decides."""
    is_met = values.median <= target if is_limit else values.median >= target
    word = "yes" if is_met else "no"
    return f"{word}, within the spread" if values.low < target < values.high else word


def rows(race: Race) -> Iterator[str]:
    ours = race.ours
    yield row([race.workload, f"**{ours.name}**", _speed(ours), "", "", "", *_costs(ours, race)])
    for peer in race.peers:
        lead, target = ratio(ours.rates, peer.rates), peer.speed_target
        judged = [f"{target:.2f}", verdict(lead, target)] if target else ["", ""]
        yield row(["", peer.name, _speed(peer), spread(lead, ".2f"), *judged, *_costs(peer, race)])
        if (limit := peer.memory_target) and ours.megabytes and peer.megabytes:
            share = ours.megabytes / peer.megabytes
            judged = [f"at most {limit:.2f}", "yes" if share <= limit else "no"]
            yield row(["", "its peak memory", "", f"{share:.2f}", *judged, *[""] * 5])


def _speed(entry: Entry) -> str:
    return spread(quartiles(entry.rates), ",.0f")


def _costs(entry: Entry, race: Race) -> list[str]:
    return [
        f"{quartiles(entry.rates).median / race.peak_rate:.0%}" if race.peak_rate else "",
        f"{entry.start_up:.1f}",
        f"{entry.warm_up:.1f}",
        "" if entry.megabytes is None else f"{entry.megabytes:,.0f}",
        "" if entry.loss is None else f"{entry.loss:#.4g}",
    ]
