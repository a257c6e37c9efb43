"""The iterator, with the arguments of DALI's MXNet plugin."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from ..batch.data_batch import DataBatch, DataDesc
from ..io.iterator import DataIter, StateDict
from .counting import choose_count
from .cursor import Cursor
from .outputs import DATA_TAG, LABEL_TAG, OutputMap
from .pipelines import Pipelines
from .policy import LastBatchPolicy, as_policy


class DALIGenericIterator(DataIter):
    """Runs one DALI pipeline per device, and yields a list with a `DataBatch` from each.

    The pipelines are built at once, and first run when a batch or a shape is asked for. Batches
    are copies, so they may be kept.

    Args:
        pipelines: A pipeline, or a list of them with one batch size.
        output_map: A `(name, DATA_TAG or LABEL_TAG)` pair for each output of a pipeline.
        size: The samples in an epoch, over all pipelines. With -1 and no `reader_name`, an epoch
            lasts until the external sources end, and every row they give is a sample.
        reader_name: The reader to take the size, the shards and the padding from.
        data_layout: The layout that `provide_data` reports.
        fill_last_batch: Deprecated. True means `FILL` and False `PARTIAL`.
        auto_reset: Whether `next` starts a new epoch after it has raised StopIteration.
        squeeze_labels: Whether labels lose a last axis of length 1.
        dynamic_shape: No effect: shapes may always change between batches.
        last_batch_padded: With `size`, whether the source pads an epoch's last batch, instead of
            running on into the next epoch.
        last_batch_policy: What to do with a last batch that the samples do not fill.
        prepare_first_batch: No effect: the first batch is prepared when it is needed.
    """

    DATA_TAG = DATA_TAG
    LABEL_TAG = LABEL_TAG

    _is_stream = True

    def __init__(
        self,
        pipelines: Any,
        output_map: Sequence[tuple[str, str]],
        size: int = -1,
        reader_name: str | None = None,
        data_layout: str = "NCHW",
        fill_last_batch: bool | None = None,
        auto_reset: bool | str | None = False,
        squeeze_labels: bool = True,
        dynamic_shape: Any = False,
        last_batch_padded: bool = False,
        last_batch_policy: LastBatchPolicy = LastBatchPolicy.PARTIAL,
        prepare_first_batch: bool = True,
    ) -> None:
        if fill_last_batch is not None:
            warnings.warn(
                "fill_last_batch is deprecated: pass last_batch_policy instead",
                DeprecationWarning,
                stacklevel=2,
            )
            last_batch_policy = LastBatchPolicy.FILL if fill_last_batch else LastBatchPolicy.PARTIAL
        policy = as_policy(last_batch_policy)
        self.output_map = output_map
        built = Pipelines(pipelines)
        self._num_gpus = len(built.members)  # NVIDIA's scripts read it.
        self._outputs = outputs = self._map_outputs(built, data_layout, squeeze_labels)
        outputs.check(built)
        super().__init__(built.batch_size)

        drop = policy is LastBatchPolicy.DROP
        count = choose_count(built, int(size), reader_name, drop=drop, padded=last_batch_padded)
        self._cursor = Cursor(built, count, outputs, keeps_filler=policy is LastBatchPolicy.FILL)
        self._is_exact = built.have_checkpoints
        self._auto_reset = bool(auto_reset) and auto_reset != "no"

    @property
    def provide_data(self) -> list[DataDesc]:
        """The data arrays of the first batch, over all pipelines and with any filler."""
        return self._cursor.describe()[0]

    @property
    def provide_label(self) -> list[DataDesc]:
        """The label arrays of the first batch, over all pipelines and with any filler."""
        return self._cursor.describe()[1]

    @property
    def size(self) -> int:
        """The `size` that was given or, with `reader_name`, the rows in one shard."""
        return self._cursor.count.size

    def __len__(self) -> int:
        if self._cursor.count.batches is None:
            raise TypeError("a DALI iterator with neither size nor reader_name has no len()")
        return self._cursor.count.batches

    def __bool__(self) -> bool:
        return True  # Not from `len`, which may be unknown.

    def __iter__(self) -> DALIGenericIterator:
        if self._cursor.is_at_end():
            self.reset()
        return self

    def next(self) -> list[DataBatch]:
        """One batch from each pipeline. At the end of an epoch, some may be short or empty."""
        shards = self._cursor.next()
        if shards is None:
            if self._auto_reset:
                self.reset()
            raise StopIteration
        return shards

    def reset(self) -> None:
        """Make the next batch the first of an epoch.

        DALI cannot go back, so the rest of a begun epoch is read and discarded when that batch is
        asked for. Sources of unknown length may never end: in mid-epoch, they are left as they are.
        """
        self._cursor.reset()

    def checkpoints(self) -> list[Any]:
        """A checkpoint of each pipeline, taken between epochs. It implies `reset`.

        The pipelines need `enable_checkpointing=True`.
        """
        return self._cursor.checkpoints()

    def _map_outputs(self, pipelines: Pipelines, layout: str, squeeze_labels: bool) -> OutputMap:
        return OutputMap(self.output_map, layout, squeeze_labels=squeeze_labels)

    def _pin_batches(self, gpu: torch.device | None) -> bool:
        self._outputs.pins_for = gpu
        return True

    def _can_reset(self) -> bool:
        return self._cursor.count.batches is not None

    def _prepare_eval(self, *, whole: bool) -> None:
        if whole:
            self._cursor.leave_epoch()

    def _seek_epoch(self, epoch: int) -> None:
        self._cursor.seek(epoch)

    def _get_state(self) -> StateDict:
        return self._cursor.state_dict()

    def _set_state(self, state: StateDict) -> bool:
        return self._cursor.resume(state)
