"""Statistics of a model's layers and parameters as it trains: `mx.mon`."""

import logging
import math
import re
from collections.abc import Callable
from typing import Any

from ._validation import whole_number
from .ndarray import NDArray
from .ndarray.interop import as_tensor

__all__ = ["Monitor"]


class Monitor:
    """Every `interval` batches, applies `stat_func` to the arrays whose names match `pattern`.

    Those are the layers' outputs and gradients in each pass between `tic` and `toc`, and then the
    arguments and auxiliary states. `stat_func` returns an array or a list of them; by default, the
    root mean square. `sort` orders the results by name, and `monitor_all` adds the layers' inputs.
    """

    def __init__(
        self,
        interval: int,
        stat_func: Callable[[Any], Any] | None = None,
        pattern: str = ".*",
        sort: bool = False,
        monitor_all: bool = False,
    ) -> None:
        self.interval = whole_number("interval", interval, 1)
        self.stat_func = stat_func or _root_mean_square
        self.re_prog = re.compile(pattern)
        self.sort, self.monitor_all = sort, monitor_all
        self.activated = False
        self.step = 0
        self.queue: list[tuple[int, str, Any]] = []
        self.exes: list[Any] = []

    def install(self, exe: Any) -> None:
        """Watch an `Executor`. For a module, call its `install_monitor`."""
        if exe not in self.exes:
            self.exes.append(exe)
            self._switch(self.activated)

    def tic(self) -> None:
        """Call this before each batch."""
        if self.step % self.interval == 0:
            self.queue = []
            self._switch(True)
        self.step += 1

    def toc(self) -> list[tuple[int, str, str]]:
        """Call this after each batch, for its (batch number, name, statistic as text) triples."""
        if not self.activated:
            return []
        self._switch(False)
        for exe in self.exes:
            for name, array in (exe.arg_dict | exe.aux_dict).items():
                self.stat_helper(name, array)
        found, self.queue = self.queue, []
        if self.sort:
            found.sort(key=lambda entry: entry[1])
        return [(step, name, _as_text(statistic)) for step, name, statistic in found]

    def toc_print(self) -> None:
        """`toc`, written to the log."""
        for step, name, text in self.toc():
            logging.info("Batch: %7d %-30s %s", step, name, text)

    def stat_helper(self, name: str, array: Any) -> None:
        """Take the statistic of one array, if its name matches."""
        if self.re_prog.match(name):
            self.queue.append((self.step, name, self.stat_func(array)))

    def _switch(self, on: bool) -> None:
        # A watched pass costs a second one, so the batches in between run unwatched.
        self.activated = on
        for exe in self.exes:
            exe.set_monitor_callback(self.stat_helper if on else None, self.monitor_all)


def _root_mean_square(array: Any) -> NDArray:
    tensor = as_tensor(array).float()
    return NDArray(tensor.norm().reshape(1) / math.sqrt(tensor.numel()))


def _as_text(statistic: Any) -> str:
    each = statistic if isinstance(statistic, (list, tuple)) else [statistic]
    values = (NDArray(as_tensor(value)).asnumpy() for value in each)
    return "".join(f"{value.reshape(-1)[0] if value.size == 1 else value!s}\t" for value in values)
