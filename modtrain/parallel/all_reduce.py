"""One step's sum of gradients over the workers, which begins while the backward pass runs."""

import zlib

import torch
from torch import Tensor

from .._distributed import ProcessGroup
from ..engine.replica import Replica
from ..errors import ParameterError
from .buckets import GradientBuckets
from .gradient_sum import GradientSum, Weight, reciprocal


class AllReduce:
    """Of `total`, which `buckets` has cut up. Every worker makes one, early or late, and ends it.

    With a `weight`, that of all this worker's batches, the result is the mean of all workers'.
    They first tell each other their weights and what they train. Until that has arrived, gradients
    are held back, and the backward pass goes on.
    """

    def __init__(
        self,
        total: GradientSum,
        buckets: GradientBuckets,
        replica: Replica,
        workers: ProcessGroup,
        weight: Weight,
    ) -> None:
        self._total, self._buckets, self._replica, self._workers = total, buckets, replica, workers
        self._held: list[tuple[str, Tensor, Weight]] = []
        self._late = GradientSum()
        """What comes for a bucket that has left, as under reentrant activation checkpointing."""
        self._is_mean, self._on_gpu = weight is not None, None
        self._factor: float | Tensor = 1
        if workers.uses_nccl(replica.device) and weight is not None:
            # It may be a count of the GPU's own, which the host would have to wait for.
            self._on_gpu = torch.zeros(1, dtype=torch.float64, device=replica.device).add_(weight)
            workers.all_reduce(self._on_gpu)()
            weight = 0
        self._mark = mark = zlib.crc32("\n".join(buckets.trained).encode()) % 2**20
        has_news = self._is_mean or replica.skips_unused
        self._news = workers.start_sums(mark, mark**2, float(weight or 0)) if has_news else None

    def take(self, name: str, gradient: Tensor, weight: Weight) -> None:
        """Add a gradient that is whole, and send the buckets that this fills."""
        self._held.append((name, gradient, weight))
        if self._news is None or self._news.have_arrived():
            self._add_what_is_held()

    def finish(self) -> set[str]:
        """Wait for the sum, and return the parameters that any worker has a gradient for."""
        workers, trained = self._workers, self._buckets.trained
        self._add_what_is_held()
        total = self._total.whole()
        waits = self._buckets.finish()
        is_late, counts = 0, [1] * len(trained)
        if self._replica.skips_unused:
            flags = (name in self._total.used for name in trained)
            is_late, *counts = workers.all_reduce_counts(self._late.is_started, *flags)
        for wait in waits:
            wait()
        if is_late:
            self._late.start(self._replica)
            for own, late in zip(total.buffers, self._late.whole().buffers, strict=True):
                workers.all_reduce(late)()
                own.add_(late)
        return {name for name, count in zip(trained, counts, strict=True) if count}

    def _add_what_is_held(self) -> None:
        if self._news is not None:
            self._read_news(*self._news())
            self._news = None
        held, self._held = self._held, []
        for name, gradient, weight in held:
            share = None if weight is None else weight * self._factor
            if self._buckets.has_left(name):
                self._late.start(self._replica)
                self._late.add({name: gradient}, share)
            else:
                self._total.add({name: gradient}, share)
                self._buckets.note_ready(name)

    def _read_news(self, marks: float, squares: float, weight: float) -> None:
        """Buckets of different sizes would end the processes. Only equal marks have no variance."""
        if (marks, squares) != (self._mark * self._workers.size, self._mark * marks):
            everyones = list(map(set, self._workers.all_gather_object(self._buckets.trained)))
            odd = min(set.union(*everyones) - set.intersection(*everyones))
            raise ParameterError(f"'{odd}' is frozen on some workers, and trained on others")
        if self._is_mean:
            self._factor = reciprocal(weight if self._on_gpu is None else self._on_gpu[0])
            self._total.scale(self._factor)
