"""The batches of a loop: read once, in step with other workers, and from where a run stopped."""

import time
import warnings
from collections.abc import Callable, Generator, Iterable
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np

from .. import random
from .._distributed import ProcessGroup
from ..batch.data_batch import DataDesc
from ..batch.normalise import Batch
from ..batch.tree import TreeType
from ..callback import Run
from ..errors import ModtrainWarning
from ..io.adapters.base import NoBatches, pinned_batches
from ..io.adapters.epoch_iterator import EpochIterator
from ..parallel.data_parallel import NextBatch
from .protocol import TrainableModule

Shapes = tuple[list[DataDesc], list[DataDesc]]
Batches = Generator[tuple[Batch | None, int], None, None]


def read_batches(
    module: TrainableModule,
    source: Any,
    fetch: Callable[[], Iterable[Any]],
    process_group: ProcessGroup,
    *,
    labels_optional: bool = False,
    may_pin: bool = False,
    note_wait: Callable[[float], None] = lambda seconds: None,
) -> Batches:
    """Each batch of `fetch()` that has samples, as it is to run, and all workers' samples in it.

    A worker whose batches have ended gets None until the last worker's have too.

    Args:
        source: the iterator behind `fetch`.
        may_pin: whether no script's callback will see its batches.
        note_wait: told how long each batch took to come.
    """
    reader = module._sole_reader()
    gpus = [device for device in reader.devices if device.type == "cuda"] if reader else []
    with (
        pinned_batches(source, gpus[0] if gpus and may_pin else None) as are_handed_over,
        suppress(NoBatches) if process_group.size > 1 else nullcontext(),
    ):
        asked = time.perf_counter()
        for number, item in enumerate(fetch()):
            note_wait(time.perf_counter() - asked)
            if number == 0:
                module._start_reading(source, item)
            batch = module._read(item, labels_optional=labels_optional)
            if batch.samples():
                batch = module._rows_to_run(batch)
                module.prepare(batch.source)
                if reader:
                    reader.next_batch = NextBatch(batch, are_handed_over)
                yield batch, process_group.all_reduce_counts(batch.samples())[0]
            asked = time.perf_counter()
        note_wait(time.perf_counter() - asked)
    while samples := process_group.all_reduce_counts(0)[0]:
        yield None, samples


class TrainLoader:
    """One worker's epochs of `source` for `run`, which it may set back to an epoch's start.

    `saved` has the `state_dict` of each worker that wrote the checkpoint.
    """

    def __init__(
        self, source: Any, run: Run, process_group: ProcessGroup, saved: list[dict[str, Any]] | None
    ) -> None:
        self._source, self._run, self._process_group = source, run, process_group
        self._shapes: Shapes | None = None
        self.is_resumed = False
        """Whether the epoch goes on from the checkpoint's state."""
        if saved is None:
            self._epochs = EpochIterator(source, run.epoch)
        elif len(saved) == process_group.size:
            self._load_state_dict(saved[process_group.rank])
        else:
            self._epochs = EpochIterator(source, run.epoch)
            if run.nbatch:
                warnings.warn(
                    f"the checkpoint is from {len(saved)} worker(s), and now there are "
                    f"{process_group.size}. Their shares of the data differ, so epoch "
                    f"{run.epoch} starts over; weights, optimizer state and step carry on.",
                    ModtrainWarning,
                    stacklevel=4,
                )
        if process_group.all_reduce_counts(not self.is_resumed)[0]:
            if self.is_resumed and run.nbatch:
                # Another worker's state does not fit, and all start the epoch over together.
                self._epochs.start_over(run.epoch)
                self.is_resumed, self._shapes = False, None
            run.nbatch = 0
        lengths = process_group.all_gather_object(self._epochs.num_batches())
        if None not in lengths:
            run.batches_per_epoch = max(filter(None, lengths), default=None)

    def shapes(self) -> Shapes:
        """The data and labels of a full batch. A worker without data takes another's."""
        failure = None
        if self._shapes is None:
            try:
                self._shapes = self._run.module._describe(self._source, self._epochs.peek())
            except NoBatches as error:
                failure = error
        known = self._process_group.all_gather_object(self._shapes and _plain(self._shapes))
        if failure is not None and not any(known):
            raise failure
        self._shapes = self._shapes or _described(next(filter(None, known)))
        return self._shapes

    def remaining(self, *, may_pin: bool) -> Batches:
        """`read_batches` for what is left of this epoch."""
        run = self._run

        def note_wait(seconds: float) -> None:
            run.seconds_waiting += seconds

        reading = run.module, self._source, self._epochs.remaining, self._process_group
        return read_batches(*reading, may_pin=may_pin, note_wait=note_wait)

    def next_epoch(self) -> None:
        """As in MXNet, this comes after the validation, which may draw from the same generator."""
        self._epochs.advance()

    def state_dict(self) -> dict[str, Any]:
        return {
            "place": self._epochs.state_dict(),
            "shapes": self._shapes and _plain(self._shapes),
            "random": random.get_state(),
        }

    def _load_state_dict(self, saved: dict[str, Any]) -> None:
        self._epochs = EpochIterator(self._source, self._run.epoch, saved["place"])
        self.is_resumed = self._epochs.resumed
        if self.is_resumed:
            # The next batch may be the epoch's short one, or there may be none.
            self._shapes = _described(saved["shapes"])
        # An epoch that starts over draws its order before the rest of the run is restored.
        random.set_state(saved["random"])


def _plain(shapes: Shapes) -> list[list[Any]]:
    return [
        [(desc.name, tuple(desc.shape), _plain_type(desc.dtype), desc.layout) for desc in descs]
        for descs in shapes
    ]


def _described(plain: list[list[Any]]) -> Shapes:
    data, labels = (
        [DataDesc(name, shape, _read_type(dtype), layout) for name, shape, dtype, layout in each]
        for each in plain
    )
    return data, labels


def _plain_type(dtype: Any) -> Any:
    return dtype.form if isinstance(dtype, TreeType) else np.dtype(dtype).name


def _read_type(plain: Any) -> Any:
    return np.dtype(plain).type if isinstance(plain, str) else TreeType(plain)
