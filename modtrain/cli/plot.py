"""Draw the curves of one run or several, from CSVLogger's files or from text logs.

It also prints each curve's last, lowest and highest value.
"""

import argparse
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .._files import atomic_write
from .._optional import import_extra
from .curves import RATE, SPEED, Curves, read_curves
from .values import check_outputs

_FORMATS = ("png", "svg", "pdf")

_TITLES = {RATE: "learning rate", SPEED: "samples/s"}
_PARTS = {"train": "training", "val": "validation"}
_PANEL_INCHES = 4.4, 3.2
_MOST_MARKERS = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("logs", nargs="+", metavar="LOG", help="a CSVLogger's file, or a log of fit's or MXNet's")
    add("-o", "--output", default="curves.png", help="a .png, .svg or .pdf (default: curves.png)")
    add("--by", choices=("step", "epoch"), help="the x axis (default: step, if all logs give it)")


def run(arguments: argparse.Namespace) -> int:
    output, paths = arguments.output, list(dict.fromkeys(arguments.logs))
    if (kind := Path(output).suffix[1:].lower()) not in _FORMATS:
        raise ValueError(f"'{output}' must end in .png, .svg or .pdf")
    check_outputs([output], paths, may_replace=True)
    logs = {path: read_curves(Path(path)) for path in paths}
    stepless = [
        path for path, curves in logs.items() if next(iter(curves.values()))[0].step is None
    ]
    if stepless and arguments.by == "step":
        raise ValueError(f"'{stepless[0]}' is a text log, which gives no steps: use --by epoch")

    runs = dict(zip(_names(paths), logs.values(), strict=True))
    figure = draw(runs, arguments.by or ("epoch" if stepless else "step"))
    with atomic_write(output) as file:
        figure.savefig(file, format=kind)
    print(*_report(runs), f"wrote {output}", sep="\n")
    return 0


def _names(paths: Sequence[str]) -> list[str]:
    """The least of each path that tells it from the others."""
    whole = [Path(os.path.abspath(path)) for path in paths]
    root = os.path.commonpath([path.parent for path in whole])
    below = [path.relative_to(root) for path in whole]
    for names in ([p.stem for p in below], [str(p.parent) for p in below], list(map(str, below))):
        if len(set(names)) == len(paths) and "." not in names:
            return names
    return list(paths)


def _report(runs: Mapping[str, Curves]) -> list[str]:
    width = max(len(key) for curves in runs.values() for key in curves) + 2
    width = max(width, *map(len, runs))
    lines = []
    for name, curves in runs.items():
        lines.append(f"{name:{width}} {'points':>7} {'last':>11} {'lowest':>11} {'highest':>11}")
        for key, points in sorted(curves.items()):
            known = [point.value for point in points if not math.isnan(point.value)] or [math.nan]
            figures = (f"{value:11.6g}" for value in (points[-1].value, min(known), max(known)))
            lines.append(" ".join([f"  {key:{width - 2}}", f"{len(points):7,}", *figures]))
    return lines


def split_key(key: str) -> tuple[str, str]:
    """The panel of a curve, and "train", "val" or ""."""
    part, _, name = key.partition("-")
    return (name, part) if part in _PARTS and name else (key, "")


def draw(runs: Mapping[str, Curves], by: str) -> Any:
    """A matplotlib figure of `runs`, against "epoch" or "step"."""
    found = dict.fromkeys(split_key(key)[0] for curves in runs.values() for key in curves)
    names = [name for name in found if name not in _TITLES] + [n for n in _TITLES if n in found]
    rows = math.ceil(len(names) / 3)
    columns = math.ceil(len(names) / rows)
    size = columns * _PANEL_INCHES[0], rows * _PANEL_INCHES[1] + 0.4
    figure = import_extra("matplotlib.figure", "plot").Figure(size, dpi=130, layout="constrained")

    panels: dict[str, Any] = {}
    for place, name in enumerate(names, 1):
        first = next(iter(panels.values()), None)
        panels[name] = figure.add_subplot(rows, columns, place, sharex=first)
    for number, curves in enumerate(runs.values()):
        for key, points in curves.items():
            name, part = split_key(key)
            style = _style(part, number if len(runs) > 1 else None)
            # Markers show a lone point, and where a sparse curve was measured.
            has_markers = len(points) == 1 or (part == "val" and len(points) <= _MOST_MARKERS)
            places, values = zip(*((getattr(p, by), p.value) for p in points), strict=True)
            panels[name].plot(places, values, marker="o" * has_markers, markersize=3.5, **style)
    for name, panel in panels.items():
        _finish(panel, name, by)
    _add_legend(figure, runs)
    return figure


def _style(part: str, run: int | None) -> dict[str, Any]:
    """Colour tells runs apart or, where there is one, training from validation."""
    if run is None:
        return {"color": {"train": "C0", "val": "C1", "": "0.35"}[part], "linewidth": 1.6}
    if part == "train":
        return {"color": f"C{run}", "linewidth": 1.2, "linestyle": "--", "alpha": 0.75}
    return {"color": f"C{run}", "linewidth": 1.6}


def _finish(panel: Any, name: str, by: str) -> None:
    panel.set_title(_plain(_TITLES.get(name, name)), loc="left", fontweight="bold", fontsize=11)
    panel.set_xlabel(by, color="0.35")
    panel.grid(color="0.9")
    panel.spines[["top", "right"]].set_visible(False)
    panel.tick_params(labelsize=9)
    panel.locator_params(axis="x", integer=True, nbins=6, steps=[1, 2, 5, 10])
    panel.xaxis.set_major_formatter("{x:,.10g}")
    values = [value for line in panel.lines for value in line.get_ydata() if math.isfinite(value)]
    low, high = min(values, default=0), max(values, default=0)
    if name == SPEED:
        panel.set_ylim(0, 1.1 * high or 1)
        panel.yaxis.set_major_formatter("{x:,.10g}")
    elif low > 0 and high >= 50 * low and (name == RATE or high > 1):
        panel.set_yscale("log")
    elif name == RATE:
        panel.set_ylim(0, 1.1 * high or 1)


def _add_legend(figure: Any, runs: Mapping[str, Curves]) -> None:
    line = import_extra("matplotlib.lines", "plot").Line2D
    parts = {split_key(key)[1] for curves in runs.values() for key in curves}
    is_comparison = len(runs) > 1
    entries = {}
    if is_comparison:
        entries = {_plain(name): _style("", number) for number, name in enumerate(runs)}
    for part in (part for part in _PARTS if part in parts):
        style = _style(part, 0) | {"color": "0.2"} if is_comparison else _style(part, None)
        entries[_PARTS[part]] = style
    if entries:
        longest = max(map(len, entries)) + 8
        figure.legend(
            [line([], [], **style) for style in entries.values()],
            list(entries),
            loc="outside upper center",
            ncols=max(1, int(12 * figure.get_figwidth() / longest)),
            frameon=False,
        )


def _plain(text: str) -> str:
    """Matplotlib reads what lies between dollar signs as a formula."""
    return text.replace("$", r"\$")
