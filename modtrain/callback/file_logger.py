"""What the callbacks that write a run to disk have in common."""

import time
from itertools import count
from pathlib import Path
from typing import Any

from .._validation import whole_number
from .base import Callback, Record, Run
from .pace import Moment


class FileLogger(Callback):
    """Turns records and reports into rows with `elapsed_seconds` and `samples_per_second`.

    A subclass's log is opened, written and closed on rank 0 alone.
    """

    def __init__(self, every: int | None) -> None:
        self.report_every = None if every is None else whole_number("every", every, 1)
        self._saved: dict[str, Any] = {}
        self._previous: Moment | None = None
        self._began = 0.0

    def reset(self, run: Run) -> None:
        self._saved = {}

    def on_start(self, run: Run) -> None:
        if run.rank == 0:
            self._open(run, self._saved.get("bookmark"))
            self._previous = Moment.of(run)
            self._began = self._previous.seconds - self._saved.get("elapsed", 0.0)

    def on_report(self, run: Run, record: Record) -> None:
        if self._previous is None:
            return
        now = Moment.of(run)
        interval, self._previous = now.since(self._previous), now
        row = {key: value for key, value in record.items() if value is not None}
        if interval.steps:
            row["elapsed_seconds"] = round(now.seconds - self._began, 3)
            row["samples_per_second"] = round(interval.samples_per_second, 2)
        self._write(row)

    def on_record(self, run: Run, record: Record) -> None:
        self.on_report(run, record)

    def on_end(self, run: Run) -> None:
        self._saved, was_open, self._previous = self.state_dict(), self._previous, None
        if was_open:
            self._close()

    def state_dict(self) -> dict[str, Any]:
        if self._previous is None:
            return self._saved
        return {"elapsed": time.perf_counter() - self._began, "bookmark": self._position()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state

    def _open(self, run: Run, position: Any) -> None:
        """Go back to `position` in this run's log; or without one, begin a log."""
        raise NotImplementedError

    def _position(self) -> Any:
        raise NotImplementedError

    def _write(self, row: Record) -> None:
        """Add a row. One for the same step as the last completes that one."""
        raise NotImplementedError

    def _close(self) -> None:
        raise NotImplementedError


def unused_path(folder: Path, before: str, after: str = "") -> Path:
    """The first path with a number between `before` and `after` that does not exist."""
    paths = (folder / f"{before}{number}{after}" for number in count(1))
    return next(path for path in paths if not path.exists())
