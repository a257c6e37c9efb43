"""Summing gradients over accumulated batches, devices and workers."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..engine.replica import Arrays, FlatArrays, Replica
from .all_reduce import AllReduce
from .buckets import GradientBuckets
from .communicator import Communicator
from .gradient_sum import GradientSum, Weight, fitted, reciprocal


class GradientReducer:
    """Each device adds up its own batches. Devices, then workers, communicate once an update.

    With `of_means`, gradients come with weights, and the result is their mean. It has a name for
    just the parameters that some part of it has a gradient for.
    """

    def __init__(self, communicator: Communicator, *, of_means: bool = False) -> None:
        self._communicator, self._of_means = communicator, of_means
        self.batches = 0
        """How many have been added since the last `all_reduce`."""
        self._weight: float | Tensor = 0
        self._sums = [GradientSum()]
        self._of_devices: FlatArrays | None = None
        self._buckets: GradientBuckets | None = None
        self._sending: AllReduce | None = None
        self._seen: set[str] = set()

    def over_devices(self, replicas: Sequence[Replica]) -> Arrays:
        """The sum of their gradients, on the first. Their own stay as they are."""
        if len(replicas) == 1:
            return replicas[0].gradients()
        own = [replica.gradients(flat=True) for replica in replicas]
        total = self._of_devices = fitted(self._of_devices, replicas[0])
        self._reduce(own, total)
        if replicas[0].skips_unused:
            total = total.only(set().union(*own))
        replicas[0].run_hooks(total)
        return total

    def add(self, replicas: Sequence[Replica], weight: Weight, *, on_each: bool) -> Arrays:
        """Add a batch: `on_each` device, or to the first's sum. Returns the first's part."""
        parts = [r.gradients() for r in replicas] if on_each else [self.over_devices(replicas)]
        if self._sending:
            for name in (name for name in parts[0] if name not in self._seen):
                self._sending.take(name, parts[0][name], weight)
        else:
            self._sums += [GradientSum() for _ in parts[len(self._sums) :]]
            for own, replica, gradients in zip(self._sums, replicas, parts, strict=False):
                own.start(replica)
                own.add(gradients, weight)
        self._weight = self._weight + (0 if weight is None else weight)
        self.batches += 1
        return parts[0]

    def all_reduce(self, replicas: Sequence[Replica], trained: Sequence[str]) -> Arrays:
        """The sum or the mean of all processes' batches. It is valid until the next `add`."""
        first, replica = self._sums[0], replicas[0]
        first.start(replica)
        if others := [
            pair for pair in zip(self._sums[1:], replicas[1:], strict=False) if pair[0].is_started
        ]:
            for other, its_replica in others:
                other.start(its_replica)
                first.used |= other.used
            self._reduce([first.whole(), *(other.whole() for other, _ in others)], first.arrays)
        used = first.used
        if self._communicator.process_group.size > 1:
            self._sending = self._sending or self._start_sending(replica, trained, self._weight)
            used, self._sending = self._sending.finish(), None
        elif self._of_means:
            first.scale(reciprocal(self._weight))
        self.restart()
        return first.whole().only(used) if replica.skips_unused else first.whole()

    def restart(self) -> None:
        if self._sending:  # A step was broken off, and its buckets may yet be written to.
            self._sums, self._buckets, self._sending = [GradientSum()], None, None
        for each in self._sums:
            each.is_started = False
        self.batches, self._weight, self._seen = 0, 0, set()

    # During a lone device's backward pass

    def start_taking(self, replica: Replica, weight: Weight, trained: Sequence[str] | None) -> None:
        """It is about to begin. Given what is `trained`, its buckets leave as they fill."""
        self._sums[0].start(replica)
        if trained is not None:
            whole = self._weight + (0 if weight is None else weight)
            self._sending = self._start_sending(replica, trained, whole)

    def take(self, name: str, gradient: Tensor, weight: Weight) -> None:
        """Add one of its gradients, which the replica will not have."""
        if self._sending:
            self._sending.take(name, gradient, weight)
        else:
            self._sums[0].add({name: gradient}, weight)

    def see(self, name: str, gradient: Tensor, weight: Weight) -> None:
        """`take`, of one that the replica will also have."""
        self._seen.add(name)
        self.take(name, gradient, weight)

    def _start_sending(self, replica: Replica, trained: Sequence[str], weight: Weight) -> AllReduce:
        workers, total, known = self._communicator.process_group, self._sums[0], self._buckets
        if known is None or known.arrays is not total.arrays or known.trained != trained:
            known = self._buckets = GradientBuckets(total.arrays, trained, workers)
        return AllReduce(total, known, replica, workers, weight if self._of_means else None)

    def _reduce(self, parts: Sequence[Any], total: FlatArrays) -> None:
        for *buffers, out in zip(*(each.buffers for each in (*parts, total)), strict=True):
            if out.numel():
                self._communicator.reduce(buffers, out)
