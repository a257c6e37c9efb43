"""Showing how far a run has come, and how fast it goes."""

import math
import sys
import time
from collections import deque
from collections.abc import Iterable
from typing import Any, TextIO

from .._distributed import is_rank_zero
from .._validation import whole_number
from ..metric.glance import glance
from .base import Callback, Record, Run
from .classic import BatchEndParam
from .pace import Moment, steps_left
from .status_line import StatusLine, is_terminal, write

_TERMINAL_INTERVAL, _LOG_INTERVAL = 0.25, 30.0
_REDRAWS_AVERAGED = 20
_MOST_TIME_ON_METRIC = 0.02
_SHORTEST_BAR = 5


class ProgressBar(Callback):
    """A bar on a terminal, or a plain line now and then in a log; and a line for each record.

    It goes in `fit`'s `callbacks`. It is also a `batch_end_callback`, as in MXNet, but there it
    is told nothing of samples, waiting or the run's end.

    Args:
        total: the batches in an epoch, for a source that does not tell.
        length: the bar's greatest width, in characters.
        interval: the seconds between redraws: by default 0.25 on a terminal, and 30 in a log.
        stream: where it writes; by default, `sys.stderr`.
    """

    def __init__(
        self,
        total: float | None = None,
        length: int = 80,
        *,
        interval: float | None = None,
        stream: TextIO | None = None,
    ) -> None:
        if total is not None and not 0 < total < math.inf:
            raise ValueError(f"total must be a number of batches above 0, but is {total}")
        if interval is not None and not interval >= 0:
            raise ValueError(f"interval must be 0 or more seconds, but is {interval}")
        # Scripts pass `samples / batch_size`, and the remainder makes a batch.
        self.total = None if total is None else math.ceil(total)
        self.length = whole_number("length", length, 1)
        self.interval, self.stream = interval, stream
        self._view: _View | None = None
        self._epoch_run: Run | None = None

    def on_start(self, run: Run) -> None:
        self.on_end(run)
        if run.rank == 0:
            self._view = _View(self, run)

    def on_step(self, run: Run) -> None:
        if self._view:
            self._view.advance(run)

    def on_record(self, run: Run, record: Record) -> None:
        if self._view:
            values = {key: value for key, value in record.items() if key not in ("epoch", "step")}
            if (rate := values.pop("learning_rate", None)) is not None:
                values["lr"] = rate
            self._view.conclude(run, f"step {record['step']}", values.items())

    def on_end(self, run: Run) -> None:
        view, self._view = self._view, None
        if view:
            view.close()

    def __call__(self, param: BatchEndParam) -> None:
        """Follow an epoch by its batches alone: one begins where their count starts over."""
        run, done = self._epoch_run, param.nbatch + 1
        if run is None or param.epoch != run.epoch or done <= run.nbatch:
            known = run.nbatch if run and param.epoch == run.epoch + 1 else None
            run = self._epoch_run = Run(None, None, param.epoch, step=done, batches_per_epoch=known)
            run.rank = 0 if is_rank_zero() else 1
            self.on_start(run)
        run.metric, run.nbatch, run.step = param.eval_metric, done, done
        if self._view and done == (self.total or run.batches_per_epoch):
            self._view.conclude(run, f"{done}/{done}", glance(run.metric))
            self.on_end(run)
        self.on_step(run)


class _View:
    """What one run writes to the stream."""

    def __init__(self, bar: ProgressBar, run: Run) -> None:
        self._bar = bar
        self._stream = bar.stream or sys.stderr
        self._line = StatusLine(self._stream) if is_terminal(self._stream) else None
        usual = _TERMINAL_INTERVAL if self._line else _LOG_INTERVAL
        self._interval = usual if bar.interval is None else bar.interval
        self._concluded = Moment.of(run)
        self._first_step: Moment | None = None
        self._recent = deque([self._concluded], _REDRAWS_AVERAGED if self._line else 1)
        self._redraw_at = self._metric_at = 0.0
        self._values: list[str] = []
        self._width = bar.length

    def advance(self, run: Run) -> None:
        if time.perf_counter() >= self._redraw_at:
            self._redraw(run)
        elif self._line:
            self._line.restore()

    def conclude(self, run: Run, position: str, values: Iterable[tuple[str, Any]]) -> None:
        """Leave a line with these values, and the pace since the last such line."""
        now = Moment.of(run)
        pace = self._pace(run, now, self._concluded)
        self._leave(f"Epoch[{run.epoch}] {position}", *_formatted(values), *pace)
        self._concluded, self._width = now, self._bar.length

    def close(self) -> None:
        if self._line:
            self._line.close()

    def _redraw(self, run: Run) -> None:
        # Reading the metric waits for the GPU, so it has to come before the clock.
        self._read_metric(run)
        now = Moment.of(run)
        # The first step sets everything up, and says little about the others.
        self._first_step = self._first_step or now
        pace = self._pace(run, now, self._recent[0])
        self._recent.append(now)
        self._redraw_at = now.seconds + self._interval

        done, total = run.nbatch, self._batches_per_epoch(run)
        position = f"{done}/{total}" if total and done <= total else f"batch {done}"
        if not total and run.max_steps:
            done, total = run.step, run.max_steps
            position = f"step {done}/{total}"
        share = done / total if total and done <= total else None
        if self._line:
            self._line.show(self._fitted(f"Epoch[{run.epoch}]", share, position, pace, self._line))
        else:
            self._leave(f"Epoch[{run.epoch}] {position}", *self._values, *pace)

    def _batches_per_epoch(self, run: Run) -> int | None:
        return self._bar.total or run.batches_per_epoch

    def _read_metric(self, run: Run) -> None:
        """A metric that is slow to read is read less often."""
        start = time.perf_counter()
        if start >= self._metric_at or not self._interval:
            self._values = _formatted(glance(run.metric))
            self._metric_at = start + (time.perf_counter() - start) / _MOST_TIME_ON_METRIC

    def _pace(self, run: Run, now: Moment, earlier: Moment) -> list[str]:
        from tqdm import tqdm

        interval, words = now.since(earlier), []
        if interval.samples:
            rate, waited = interval.samples_per_second, interval.seconds_waiting
            words.append(f"{rate:,.{0 if rate >= 100 else 1}f} samples/s")
            words.append(f"wait {min(waited / interval.seconds_training, 1):.0%}")
        elif interval.steps:
            words.append(f"{interval.steps / interval.seconds_training:,.1f} batches/s")
        so_far = now.since(self._first_step or now)
        if so_far.steps and (left := steps_left(run, self._batches_per_epoch(run))):
            words.append(f"{tqdm.format_interval(left * so_far.seconds / so_far.steps)} left")
        return words

    def _fitted(
        self, epoch: str, share: float | None, position: str, pace: list[str], line: StatusLine
    ) -> str:
        """The line for this terminal. Room is saved on spaces, the unit, metrics, then the bar."""
        from tqdm import tqdm

        room = line.columns - len(f"{epoch} || ")
        brief = [words.replace(" samples/s", "/s") for words in pace]
        choices = ["  ".join([position, *self._values, *pace])]
        for count in range(len(self._values), 0, -1):
            choices.append(" ".join([position, *self._values[:count], *brief]))
        text = next((text for text in choices if len(text) + _SHORTEST_BAR <= room), choices[-1])
        if share is None or len(text) + _SHORTEST_BAR > room:
            return f"{epoch} {text}"
        # A bar that followed each digit of the text would never stand still.
        self._width = min(self._width, room - len(text))
        is_ascii = not (getattr(self._stream, "encoding", None) or "").lower().startswith("utf")
        bar = tqdm.format_meter(share, 1, 0, ascii=is_ascii, bar_format=f"{{bar:{self._width}}}")
        return f"{epoch} |{bar}| {text}"

    def _leave(self, head: str, *pieces: str) -> None:
        """Write a line that stays. On a terminal it wraps between pieces."""
        lines, room = [head], self._line.columns if self._line else math.inf
        for piece in pieces:
            if len(lines[-1]) + len(piece) + 2 > room:
                lines.append("  ")
            lines[-1] += f"  {piece}"
        if self._line:
            self._line.leave("\n".join(lines))
        else:
            write(self._stream, f"{lines[0]}\n")


def _formatted(values: Iterable[tuple[str, Any]]) -> list[str]:
    """Four digits each, with trailing zeros so that the line keeps its length."""
    words = []
    for name, value in values:
        try:
            words.append(f"{name}={float(value):{'.4g' if name == 'lr' else '#.4g'}}".rstrip("."))
        except (TypeError, ValueError):
            continue
    return words
