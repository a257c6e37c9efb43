"""Our speed over each peer's, as one picture."""

from itertools import groupby
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from .heats import SYMBOL
from .results import Results, ratio

MET, MISSED, UNJUDGED, INK = "#7db3dd", "#f0b36b", "#c8c8c8", "#222222"
TARGET: dict[str, Any] = {"marker": "|", "ms": 15, "mew": 2.2, "color": "#b3202c", "ls": ""}

# Text stays text in an SVG, and the same results give the same file.
_STYLE: Any = {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "modtrain"}


@matplotlib.rc_context(_STYLE)
def draw(results: Results, path: Path) -> None:
    workloads = list(dict.fromkeys(race.workload for race in results.races))
    races = sorted(results.races, key=lambda race: workloads.index(race.workload))
    lines = len(workloads) + sum(len(race.peers) for race in races)
    figure = Figure(figsize=(7, 1.2 + 0.24 * lines), layout="constrained")
    axes, headings, colours = figure.subplots(), [], set()
    labels: list[str] = []
    for workload, group in groupby(races, key=lambda race: race.workload):
        headings.append(len(labels))
        labels.append(workload)
        for ours, peer in ((race.ours, peer) for race in group for peer in race.peers):
            y, lead, target = len(labels), ratio(ours.rates, peer.rates), peer.speed_target
            labels.append(_label(ours.name, peer.name))
            colour = UNJUDGED if target is None else MET if lead.median >= target else MISSED
            colours.add(colour)
            axes.barh(y, lead.median, height=0.66, color=colour)
            axes.plot([lead.low, lead.high], [y, y], color=INK, lw=1.2)
            if target is not None:
                axes.plot(target, y, **TARGET)
            end = (max(lead.high, target or 0), y)
            text = f"{lead.median:.2f}\N{MULTIPLICATION SIGN}"
            axes.annotate(text, end, (5, 0), textcoords="offset points", va="center")

    axes.axvline(1, color="#777777", lw=0.8, ls=":", zorder=0)
    axes.set_yticks(range(len(labels)), labels)
    for heading in headings:
        axes.get_yticklabels()[heading].set_fontweight("bold")
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.set_xlim(0, 1.08 * axes.get_xlim()[1])
    axes.set_xlabel("speed of fit over the peer's")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(results.hardware, fontsize=9, wrap=True)

    kinds = {MET: "target met", MISSED: "target missed", UNJUDGED: "no target"}
    keys: list[Any] = [Patch(color=each, label=kinds[each]) for each in kinds if each in colours]
    keys += [Line2D([], [], label="target", **TARGET), Line2D([], [], color=INK, label="quartiles")]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    figure.savefig(path, dpi=150, metadata={"Date": None})


def _label(ours: str, peer: str) -> str:
    if ours == SYMBOL.name:
        return f"over {peer}"
    peer = "synthetic data" if peer == SYMBOL.name else peer.removeprefix("fit, ")
    return f"{ours.removeprefix('fit, ')} over {peer}"
