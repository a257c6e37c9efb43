"""Joining the CUDA graphs of a step into one: forward, backward, the update and the metrics."""

from collections.abc import Callable
from typing import Any

from .._cuda import Graph

Work = Callable[[], Any]
Join = Callable[[tuple[Graph, ...], Work], Graph | None]
"""From some graphs and the work of them all, to one graph for that; or to None."""


class Launches:
    """The graphs that run on one GPU. Within `with`, they wait to be launched as one.

    Whatever else reads or writes their tensors there has to `flush` first.
    """

    def __init__(self) -> None:
        self._waiting: dict[Graph, Work] | None = None
        self._join: Join | None = None

    def __enter__(self) -> None:
        self._waiting = {}

    def __exit__(self, *error: object) -> None:
        self.flush()

    def launch(self, graph: Graph, work: Work, join: Join | None = None) -> None:
        """`work` queues the same kernels. Only a backward pass, which ends a step, has `join`."""
        if self._waiting is None:
            graph.replay()
        else:
            self._waiting[graph], self._join = work, join or self._join

    def flush(self) -> None:
        """Launch what waits, and from now on each graph as it comes."""
        waiting, join, self._waiting, self._join = self._waiting, self._join, None, None
        if not waiting:
            return
        joined = join and join(tuple(waiting), lambda: [work() for work in waiting.values()])
        for graph in [joined] if joined else waiting:
            graph.replay()
