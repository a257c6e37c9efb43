"""Passes that meet at each synchronised BatchNorm, on the devices of all workers."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial, reduce
from threading import Semaphore

import torch
from torch import Tensor

from .._distributed import ProcessGroup
from .._sync_batch_norm import Sharing, sharing
from ..errors import ShapeError
from .threads import Job, run_in_threads


class _Abandoned(BaseException):
    """Ends a pass, since another device's has failed."""


class Lockstep:
    """Runs one pass for each of `devices`, and sums their vectors whenever all have one.

    Each has a thread, only to keep its place: they take turns, in order. So a model's Python never
    runs twice at once, and draws its random numbers in one order. GPUs work on meanwhile.

    Args:
        first: where the sums are taken: always the same device, even if it has no pass.
        paused: what a pass waits within.
        is_filler: whether this worker has no rows, and only takes part in the others' sums.
    """

    def __init__(
        self,
        devices: Sequence[torch.device],
        workers: ProcessGroup,
        first: torch.device,
        paused: Callable[[], AbstractContextManager[None]],
        *,
        every_layer: bool,
        is_filler: bool,
    ) -> None:
        self._devices, self._workers, self._paused = devices, workers, paused
        self._every_layer, self._is_filler = every_layer, is_filler
        self._first = first
        self._turns = [Semaphore(0) for _ in devices]
        self._running = list(range(len(devices)))
        self._vectors: list[Tensor] = []
        self._sums: Sequence[Tensor] = ()
        self._failure: BaseException | None = None

    def run(self, jobs: Sequence[Job]) -> None:
        self._turns[0].release()
        run_in_threads([partial(self._run, *each) for each in enumerate(jobs)], self._devices)
        if self._failure is not None:
            raise self._failure

    def _run(self, position: int, job: Job) -> None:
        token = sharing.set(
            Sharing(partial(self._all_sum, position), self._every_layer, self._is_filler)
        )
        try:
            self._wait(position)
            # Or autograd would use one thread of its own for a GPU, even if that is named twice.
            with torch.autograd.set_multithreading_enabled(False):
                job()
        except BaseException as error:
            self._failure = self._failure or error
        finally:
            sharing.reset(token)
            self._running.remove(position)
            self._pass_turn(position)

    def _all_sum(self, position: int, own: Tensor) -> Tensor:
        self._vectors.append(own)
        with self._paused():
            self._pass_turn(position)
            self._wait(position)
        return self._sums[position]

    def _wait(self, position: int) -> None:
        self._turns[position].acquire()
        if self._failure is not None:
            raise _Abandoned

    def _pass_turn(self, position: int) -> None:
        later = [each for each in self._running if each > position]
        if not later and self._vectors and self._failure is None:
            try:
                self._add_up()
            except BaseException as error:
                self._failure = error
        for following in (later or self._running)[:1]:
            self._turns[following].release()

    def _add_up(self) -> None:
        vectors, self._vectors = self._vectors, []
        if len(vectors) < len(self._devices) or len({vector.shape for vector in vectors}) > 1:
            raise ShapeError(
                "the devices have not reached the same synchronised BatchNorm. A model has to call "
                "those layers in one order, whatever is in its shard."
            )
        zeros = torch.zeros_like(vectors[0], device=self._first)
        total = reduce(Tensor.add_, [vector.to(self._first) for vector in vectors], zeros)
        self._workers.all_reduce(total)()
        self._sums = [total.to(vector.device, copy=True) for vector in vectors]
