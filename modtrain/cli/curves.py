"""Reading a run's curves from `CSVLogger`'s file, or from a log in MXNet's format."""

import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from .._files import Line, read_lines
from ..errors import FormatError, ModtrainWarning
from ..io.csv.dialect import (
    DELIMITERS,
    is_blank,
    is_comment,
    looks_numeric,
    parse_number,
    split_fields,
)

RATE, SPEED = "learning_rate", "samples_per_second"

_NUMBER = r"[-+]?(?:\d+\.?\d*(?:[eE][-+]?\d+)?|nan|inf)(?![\w.]|,\d)"
_EPOCH = re.compile(r"(?:Node\[(\d+)\]\s+)?Epoch\[(\d+)\]\s+(.*)")
_RESULT = re.compile(rf"(Train|Validation)-(.+?)=({_NUMBER})")
_SPEED = re.compile(rf"Batch\s+\[(?:\d+-)?(\d+)\]\s+Speed:\s+({_NUMBER})\s+samples/sec(.*)")
_RUNNING = re.compile(rf"(?:Train-)?([^\s=][^=\t]*)=({_NUMBER})")
_RATE = re.compile(rf"Update\[\d+\]:\s+Change learning rate to\s+({_NUMBER})")


class Point(NamedTuple):
    epoch: float
    """Epochs done: 1 at the end of `Epoch[0]`."""
    step: int | None
    value: float


Curves = dict[str, list[Point]]
"""Under a record's keys, such as `val-accuracy`."""


def read_curves(path: Path) -> Curves:
    """The curves in a file of either kind."""
    lines = list(read_lines(path))
    for position, (_, line) in enumerate(lines):
        if delimiter := _delimiter_of_header(line):
            curves = _read_table(path, lines[position:], delimiter)
            break
    else:
        curves = _read_text(path, lines)
    if not curves:
        raise FormatError(
            f"'{path}' has no curves: neither rows under the columns 'epoch' and 'step', as "
            "CSVLogger writes, nor lines like 'Epoch[0] Train-accuracy=0.9'"
        )
    return curves


def _delimiter_of_header(line: str) -> str | None:
    if "step" in line.lower():
        for delimiter in DELIMITERS[:-1]:
            if {"epoch", "step"} <= set(split_fields(line.lower(), delimiter)):
                return delimiter
    return None


def _read_table(path: Path, lines: Sequence[Line], delimiter: str) -> Curves:
    header = split_fields(lines[0][1], delimiter)
    names = list(map(_key, header))
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise FormatError(f"'{path}' has two columns called '{repeated[0]}'")
    body = [(n, split_fields(line, delimiter)) for n, line in lines[1:] if _is_row(line)]
    # A row that is being written, or that a kill has torn, ends in no line break.
    if body and not lines[-1][1].endswith("\n") and len(body[-1][1]) < len(names):
        body.pop()
    numeric = [(i, c) for _, cells in body for i, c in enumerate(cells) if looks_numeric(c)]
    # A column without any number holds remarks.
    used = {column for column, _ in numeric}
    names = [n if i in used or n in ("epoch", "step") else "" for i, n in enumerate(names)]
    # Spreadsheets that write a decimal comma part their columns with something else.
    has_commas = delimiter != "," and any("," in cell for _, cell in numeric)

    rows: dict[int, dict[str, float]] = {}
    for number, cells in body:
        if cells != header:
            try:
                row = _read_row(names, cells, "," if has_commas else ".")
            except ValueError as error:
                raise FormatError(f"'{path}', line {number}: {error}") from None
            if rows.setdefault(int(row["step"]), row) != row:
                raise FormatError(f"'{path}', line {number}: step {row['step']:.0f} comes twice")
    return _as_curves(dict(sorted(rows.items())))


def _key(heading: str) -> str:
    """The column's name as `CSVLogger` spells it. A metric's own name is left as it is."""
    plain = re.sub(r"[ -]", "_", heading.lower())
    if plain in ("epoch", "step", "elapsed_seconds", RATE, SPEED):
        return plain
    return re.sub(r"(?i)^(train|val)[-_ ]", lambda match: f"{match[1].lower()}-", heading)


def _is_row(line: str) -> bool:
    return not is_blank(line) and not is_comment(line)


def _read_row(names: list[str], cells: list[str], decimal: str) -> dict[str, float]:
    if any(cells[len(names) :]):
        raise ValueError(f"there are {len(cells)} values, but {len(names)} columns")
    row = {}
    for name, cell in zip(names, cells, strict=False):
        if name in ("epoch", "step") and not re.fullmatch(r"\d+([.,]00?)?", cell):
            raise ValueError(f"'{name}' is {cell!r}, but must be a whole number in plain digits")
        if name and cell:
            try:
                row[name] = float(parse_number(cell, decimal))
            except ValueError:
                raise ValueError(
                    f"'{name}' is {cell[:40]!r}, which is not a plain number with {decimal!r} as "
                    "its decimal mark"
                ) from None
    if not row.keys() >= {"epoch", "step"}:
        raise ValueError("the row has no epoch or no step")
    return row


def _as_curves(rows: dict[int, dict[str, float]]) -> Curves:
    ends = {row["epoch"]: step for step, row in rows.items()}
    curves = defaultdict(list)
    for step, row in rows.items():
        epoch = row.pop("epoch")
        start = ends.get(epoch - 1, 0 if epoch == min(ends) else step - 1)
        length = ends[epoch] - start
        if epoch == max(ends) and epoch - 1 in ends:
            # The last epoch may be unfinished.
            length = max(length, start - ends.get(epoch - 2, 0))
        for name, value in row.items():
            if name not in ("step", "elapsed_seconds"):
                curves[name].append(Point(epoch + (step - start) / max(length, 1), step, value))
    return dict(curves)


def _read_text(path: Path, lines: Sequence[Line]) -> Curves:
    log = _TextLog(path)
    for number, line in lines:
        if match := _RATE.search(line):
            log.rate = float(match[1])
        elif (match := _EPOCH.search(line)) and log.follows(match[1]):
            log.take(number, int(match[2]), match[3])
    return log.curves()


class _TextLog:
    """Each epoch's values. Of several workers' lines, it follows the first one's."""

    def __init__(self, path: Path) -> None:
        self.rate: float | None = None
        self._path = path
        self._node: str | None = None
        self._results: dict[int, dict[str, list[float]]] = {}
        self._running: dict[int, dict[int, dict[str, float]]] = {}

    def follows(self, node: str | None) -> bool:
        self._node = self._node or node
        return node in (None, self._node)

    def take(self, number: int, epoch: int, text: str) -> None:
        if match := _RESULT.match(text):
            key = f"{'train' if match[1] == 'Train' else 'val'}-{match[2]}"
            values, value = self._enter(number, epoch).setdefault(key, []), float(match[3])
            if match[1] == "Train" and values and values != [value]:
                self._results[epoch] = {key: [value]}  # The epoch was run again.
            elif values[-1:] != [value]:
                values.append(value)
        elif match := _SPEED.match(text):
            self._enter(number, epoch)
            running = {f"train-{name}": float(v) for name, v in _RUNNING.findall(match[3])}
            self._running[epoch][int(match[1])] = running | {SPEED: float(match[2])}
        elif text.startswith(("Train-", "Validation-")):
            self._warn(number, f"{text.strip()[:60]!r} has no value that can be read")

    def curves(self) -> Curves:
        curves: Curves = defaultdict(list)
        for epoch, results in self._results.items():
            if speeds := [values[SPEED] for values in self._running[epoch].values()]:
                results[SPEED] = [fmean(speeds)]
            # The lines do not say where in an epoch several validations were.
            for key, values in results.items():
                shares = ((n / len(values), value) for n, value in enumerate(values, 1))
                curves[key] += [Point(epoch + share, None, value) for share, value in shares]
        # A run that has yet to finish an epoch has only `Speedometer`'s lines.
        finished = set(curves)
        longest = max((max(each, default=0) for each in self._running.values()), default=0) + 1
        for epoch, batches in self._running.items():
            for batch, running in batches.items():
                for key in (key for key in running if key not in finished):
                    curves[key].append(Point(epoch + (batch + 1) / longest, None, running[key]))
        return dict(curves)

    def _enter(self, number: int, epoch: int) -> dict[str, list[float]]:
        if epoch < next(reversed(self._results), epoch):
            self._warn(number, f"the run goes back to epoch {epoch}; the later lines are used")
            for repeated in [each for each in self._results if each >= epoch]:
                del self._results[repeated], self._running[repeated]
        self._running.setdefault(epoch, {})
        results = self._results.setdefault(epoch, {})
        if self.rate is not None:
            results[RATE] = [self.rate]
        return results

    def _warn(self, number: int, problem: str) -> None:
        warnings.warn(f"'{self._path}', line {number}: {problem}", ModtrainWarning, stacklevel=2)
