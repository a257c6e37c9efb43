"""One worker's training data: whole epochs, from the start or from where a checkpoint was taken."""

import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .. import random
from .._distributed import ProcessGroup
from ..callback import Run
from ..errors import ModtrainWarning
from ..io import DataDesc
from ..io.adapters.base import NoBatches
from ..io.adapters.epoch_iterator import EpochIterator
from .lockstep import unless_empty

Shapes = tuple[list[DataDesc], list[DataDesc]]


class Feed:
    """The batches of `source` for `run`, whose place in the epoch it may set back to the start.

    `saved` has the `state` of each worker that wrote the checkpoint.
    """

    def __init__(
        self, source: Any, run: Run, workers: ProcessGroup, saved: list[dict[str, Any]] | None
    ) -> None:
        self.source, self._run, self._workers = source, run, workers
        self._shapes: Shapes | None = None
        self.goes_on = False
        """Whether the epoch goes on from the checkpoint's place."""
        if saved is None:
            self._epochs = EpochIterator(source, run.epoch)
        elif len(saved) == workers.size:
            self._resume(saved[workers.rank])
        else:
            self._epochs = EpochIterator(source, run.epoch)
            if run.nbatch:
                warnings.warn(
                    f"the checkpoint is from {len(saved)} worker(s), and now there are "
                    f"{workers.size}. Their shares of the data differ, so epoch {run.epoch} starts "
                    "over; weights, optimizer state and step carry on.",
                    ModtrainWarning,
                    stacklevel=4,
                )
        if workers.all_reduce_counts(not self.goes_on)[0]:
            if self.goes_on and run.nbatch:
                # Another worker's place does not fit, and all start the epoch over together.
                self._epochs.start_over(run.epoch)
                self.goes_on, self._shapes = False, None
            run.nbatch = 0
        lengths = workers.all_gather_object(self._epochs.num_batches())
        if None not in lengths:
            run.batches_per_epoch = max(filter(None, lengths), default=None)

    def shapes(self, describe: Callable[[Any, Any], Shapes]) -> Shapes:
        """The data and labels of a full batch. A worker without data takes another's."""
        failure = None
        if self._shapes is None:
            try:
                self._shapes = describe(self.source, self._epochs.peek())
            except NoBatches as error:
                failure = error
        known = self._workers.all_gather_object(self._shapes and _plain(self._shapes))
        if failure is not None and not any(known):
            raise failure
        self._shapes = self._shapes or _described(next(filter(None, known)))
        return self._shapes

    def rest_of_epoch(self) -> Iterator[Any]:
        run, asked = self._run, time.perf_counter()
        for batch in unless_empty(self._epochs.remaining, self._workers):
            run.seconds_waiting += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()
        run.seconds_waiting += time.perf_counter() - asked

    def close_epoch(self) -> None:
        """As in MXNet, this comes after the validation, which may draw from the same generator."""
        self._epochs.advance()

    def state(self) -> dict[str, Any]:
        return {
            "place": self._epochs.state_dict(),
            "shapes": self._shapes and _plain(self._shapes),
            "random": random.get_state(),
        }

    def _resume(self, saved: dict[str, Any]) -> None:
        self._epochs = EpochIterator(self.source, self._run.epoch, saved["place"])
        self.goes_on = self._epochs.resumed
        if self.goes_on:
            # The next batch may be the epoch's short one, or there may be none.
            self._shapes = _described(saved["shapes"])
        # An epoch that starts over draws its order before the rest of the run is restored.
        random.set_state(saved["random"])


def _plain(shapes: Shapes) -> list[list[Any]]:
    return [
        [(desc.name, tuple(desc.shape), np.dtype(desc.dtype).name, desc.layout) for desc in descs]
        for descs in shapes
    ]


def _described(plain: list[list[Any]]) -> Shapes:
    data, labels = (
        [DataDesc(name, shape, np.dtype(dtype).type, layout) for name, shape, dtype, layout in each]
        for each in plain
    )
    return data, labels
