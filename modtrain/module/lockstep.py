"""Keeping workers at the same step, though their data may end at different ones."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from .._distributed import ProcessGroup
from ..batch.normalise import Batch
from ..io.adapters.base import NoBatches

_scores_are_shared = ContextVar("scores_are_shared", default=False)


@contextmanager
def sharing_scores(are_shared: bool) -> Iterator[bool]:
    """Within `with`, `score` covers all workers or does not. It gives what held before.

    An argument would not get through an override of `score` that knows MXNet's alone.
    """
    before = _scores_are_shared.get()
    _scores_are_shared.set(are_shared)
    try:
        yield before
    finally:
        _scores_are_shared.set(before)


def in_step(batches: Iterable[Batch], workers: ProcessGroup) -> Iterator[tuple[Batch | None, int]]:
    """Each batch, with the samples that all workers have in that step.

    A worker whose batches have ended gets None until the last worker's have too.
    """
    own = iter(batches)
    while True:
        batch = next(own, None)
        (samples,) = workers.all_reduce_counts(batch.samples() if batch else 0)
        if not samples:
            return
        yield batch, samples


def unless_empty(fetch: Callable[[], Iterable[Any]], workers: ProcessGroup) -> Iterator[Any]:
    """The batches of `fetch()`. One of several workers may have none at all."""
    try:
        yield from fetch()
    except NoBatches:
        if workers.size == 1:
            raise
