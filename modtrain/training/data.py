"""The batches of a loop: read once, in step with other workers, and from where a run stopped."""

import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any

import numpy as np

from .. import random
from .._distributed import ProcessGroup, Sums
from ..batch.data_batch import DataDesc
from ..batch.normalise import Batch
from ..batch.tree import TreeType
from ..callback import Run
from ..errors import CallOrderError, ModtrainWarning
from ..io.adapters.base import NoBatches, pinned_batches
from ..io.adapters.epoch_iterator import EpochIterator
from ..io.fingerprint import fingerprint
from ..parallel.data_parallel import NextBatch
from .protocol import TrainableModule

Shapes = tuple[list[DataDesc], list[DataDesc]]
Fetched = tuple[Batch | None, Sums]
Batches = Generator[Fetched, None, None]


def read_batches(
    module: TrainableModule,
    source: Any,
    fetch: Callable[[], Iterable[Any]],
    process_group: ProcessGroup,
    *,
    labels_optional: bool = False,
    may_pin: bool = False,
    note_wait: Callable[[float], None] = lambda seconds: None,
    is_about_to_stop: Callable[[], bool] = lambda: False,
) -> Batches:
    """Each batch of `fetch()` that has samples, as it is to run, and the sum of all's samples.

    A worker whose batches have ended gets None until the last worker's have too. Only it waits to
    hear from the others.

    Args:
        source: the iterator behind `fetch`.
        may_pin: whether no script's callback will see its batches.
        note_wait: told how long each batch took to come.
        is_about_to_stop: whether the run ends after this step, which a worker whose source has
            failed then sits out.
    """
    failure = None
    try:
        with closing(
            _own_batches(module, source, fetch, labels_optional, may_pin, note_wait)
        ) as own:
            for batch in own:
                yield batch, process_group.start_sums(batch.samples())
    except Exception as error:
        if process_group.size == 1 or not (isinstance(error, NoBatches) or is_about_to_stop()):
            raise
        failure = None if isinstance(error, NoBatches) else error
    while (samples := process_group.start_sums(0))()[0]:
        yield None, samples
    if failure is not None:
        raise failure


def read_eval_batches(
    module: TrainableModule,
    source: Any,
    fetch: Callable[[], Iterable[Any]],
    process_group: ProcessGroup,
    **options: bool,
) -> Iterator[Batch | None]:
    """`read_batches` for inference. A sharded model runs for as long as any worker has batches."""
    shard_workers = module._shard_workers
    for batch, _ in read_batches(module, source, fetch, shard_workers or process_group, **options):  # type: ignore[arg-type]
        if batch is None and shard_workers:
            for part in module._model_parts():
                if part.model is None:
                    raise CallOrderError(
                        "a worker without batches has to bind a sharded model first"
                    )
                part.model.skip_forward(is_train=False)
        if batch is not None or process_group.size > 1:
            yield batch


def _own_batches(
    module: TrainableModule,
    source: Any,
    fetch: Callable[[], Iterable[Any]],
    labels_optional: bool,
    may_pin: bool,
    note_wait: Callable[[float], None],
) -> Generator[Batch, None, None]:
    reader = module._sole_reader()
    gpus = [device for device in reader.devices if device.type == "cuda"] if reader else []
    with pinned_batches(source, gpus[0] if gpus and may_pin else None) as are_handed_over:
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
                yield batch
            asked = time.perf_counter()
        note_wait(time.perf_counter() - asked)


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
        failure = first = None
        if self._shapes is None:
            try:
                self._shapes = self._run.module._describe(
                    self._source, first := self._epochs.peek()
                )
            except NoBatches as error:
                failure = error
        if self._process_group.size > 1:
            self._warn_of_the_same_data(first)
        known = self._process_group.all_gather_object(self._shapes and _plain(self._shapes))
        if failure is not None and not any(known):
            raise failure
        self._shapes = self._shapes or _described(next(filter(None, known)))
        return self._shapes

    def remaining(self, *, may_pin: bool, is_about_to_stop: Callable[[], bool]) -> Batches:
        """`read_batches` for what is left of this epoch."""
        run = self._run

        def note_wait(seconds: float) -> None:
            run.seconds_waiting += seconds

        reading = run.module, self._source, self._epochs.remaining, self._process_group
        return read_batches(
            *reading, may_pin=may_pin, note_wait=note_wait, is_about_to_stop=is_about_to_stop
        )

    def next_epoch(self) -> None:
        """As in MXNet, this comes after the validation, which may draw from the same generator."""
        self._epochs.advance()

    def state_dict(self) -> dict[str, Any]:
        return {
            "place": self._epochs.state_dict(),
            "shapes": self._shapes and _plain(self._shapes),
            "random": random.get_state(),
        }

    def _warn_of_the_same_data(self, first: Any) -> None:
        own = None if first is None else fingerprint(self._source, self._run.module._read(first))
        if set(self._process_group.all_gather_object(own)) == {own} and own is not None:
            warnings.warn(
                f"all {self._process_group.size} workers read the same data, so an epoch trains on "
                "each sample that many times. Give each its part: with num_parts and part_index, "
                "a DistributedSampler, or a slice by the kvstore's rank.",
                ModtrainWarning,
                stacklevel=4,
            )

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
