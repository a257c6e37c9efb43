"""Where the pipelines stand in their epochs, and the ways to move them, all of which go forward."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from .._optional import import_dali
from ..batch.data_batch import DataBatch, DataDesc
from ..errors import CallOrderError, ModtrainWarning
from ..io.adapters.base import quietly
from ..io.iterator import StateDict
from .counting import Count
from .outputs import OutputMap
from .pipelines import Pipelines, rows_of

# The time that a checkpoint takes goes with its size, which DALI 1 makes megabytes. A state is
# wanted after every batch, so it holds an earlier checkpoint, and resuming reads on from that.
_CHECKPOINT_BYTES_PER_BATCH = 1 << 14


class Cursor:
    """Takes batches from `pipelines`, in the epochs that `count` cuts them into."""

    def __init__(
        self, pipelines: Pipelines, count: Count, outputs: OutputMap, *, keeps_filler: bool
    ) -> None:
        self.pipelines, self.count = pipelines, count
        self._outputs, self._keeps_filler = outputs, keeps_filler
        self._descriptions: list[list[DataDesc]] | None = None
        self._peeked: list[DataBatch] | None = None
        self._anchor: StateDict | None = None
        self._epoch = pipelines.first_epoch
        self._given = 0
        self._begun = False
        self._reset_is_due = False
        self._setup = {
            "batch size": pipelines.batch_size,
            "number of pipelines": len(pipelines.members),
            "size": count.size,
            "length": count.batches,
            "number of shards": [
                meta["number_of_shards"] for meta in pipelines.members[0].reader_meta().values()
            ],
        }

    def next(self) -> list[DataBatch] | None:
        """The next batch, or None at the end of the epoch."""
        shards, self._peeked = self._peeked or self._fetch(), None
        self._begun = True
        self._given += shards is not None
        return shards

    def describe(self) -> list[list[DataDesc]]:
        """`provide_data` and `provide_label`, for which the first batch is fetched early."""
        if self._descriptions is None:
            self._renew_anchor()
            self._peeked = self._fetch()
        if self._descriptions is None:
            raise ValueError(
                "the DALI pipelines gave no batches, so their shapes are unknown. Check that they "
                "have data and, with last_batch_policy=DROP, at least one batch of it each."
            )
        return self._descriptions

    def is_at_end(self) -> bool:
        return self._begun and not self._has_batches()

    def reset(self) -> None:
        """Leave a begun epoch, if its end is known to come."""
        if self.count.batches is not None or self.is_at_end():
            self.leave_epoch()

    def leave_epoch(self) -> None:
        """`reset`, for a caller who knows that the sources end."""
        if self._begun:
            self._epoch += 1
            self._given, self._begun, self._reset_is_due = 0, False, True
            self._anchor = None

    def seek(self, epoch: int) -> None:
        """Make the next batch the first of epoch number `epoch`, as far as DALI allows."""
        self.reset()
        if epoch == self._epoch and not self._begun:
            return
        if self.pipelines.seek(epoch):
            self.count.start_over()
            self._peeked, self._given, self._begun, self._reset_is_due = None, 0, False, False
            self._anchor = None
        elif epoch > self._epoch and not self.pipelines.restored:
            warnings.warn(
                f"begin_epoch is {epoch}, but DALI's readers and iterable sources cannot skip "
                f"epochs: these pipelines go on with their epoch {self._epoch}, and under the same "
                "seed repeat its shuffles. Restore them from checkpoints(), or change their seed.",
                ModtrainWarning,
                stacklevel=7,
            )
        self._epoch = int(epoch)

    def checkpoints(self) -> list[Any]:
        """DALI's checkpoints alone, which are enough only between epochs."""
        if self._peeked or (self._begun and not self.is_at_end()):
            raise CallOrderError(
                "checkpoints() was called in mid-epoch. Call it after an epoch, or before the "
                "first batch or shape is asked for."
            )
        self.reset()
        self._reset_if_due()
        return self.pipelines.checkpoints()

    def state_dict(self) -> StateDict:
        if not self._peeked:
            self._renew_anchor()
        return {
            "setup": self._setup,
            "epoch": self._epoch,
            "given": self._given,
            "anchor": self._anchor,
            "inputs": [list(map(_as_plain, descs)) for descs in self._descriptions or ()],
        }

    def resume(self, state: StateDict) -> bool:
        if state["setup"] != self._setup:
            return False
        if (obstacle := self._obstacle_to_restoring(state["anchor"])) is None:
            return self._restore(state) and self._read_on_to(state["given"])
        if (self._epoch, self._given) == (state["epoch"], state["given"]):
            return True
        if self._epoch != state["epoch"] or self._given > state["given"]:
            with quietly():
                self.seek(state["epoch"])
        if not self._read_on_to(state["given"]):
            return False
        warnings.warn(
            f"these DALI pipelines cannot be put back where they were: {obstacle}. The iterator "
            f"skips ahead to batch {self._given} of epoch {self._epoch}, and its shuffles and "
            "augmentations may differ from those of an unbroken run.",
            ModtrainWarning,
            stacklevel=6,
        )
        return True

    def _renew_anchor(self) -> None:
        """Keep the whole state at some batch of this epoch, not long before the current one."""
        if not self.pipelines.have_checkpoints:
            return
        if anchor := self._anchor:
            lasts = len(anchor["checkpoints"][0]) // _CHECKPOINT_BYTES_PER_BATCH
            if self._given - anchor["given"] <= lasts:
                return
        self._anchor = {
            "dali": import_dali().__version__,
            "checkpoints": self.pipelines.checkpoints(),
            "count": self.count.state_dict(),
            "given": self._given,
            "reset_is_due": self._reset_is_due,
        }

    def _obstacle_to_restoring(self, anchor: StateDict | None) -> str | None:
        if anchor is None or not self.pipelines.have_checkpoints:
            return (
                "that takes enable_checkpointing=True, and external sources that are callbacks "
                "with an argument"
            )
        if anchor["dali"] != import_dali().__version__:
            return f"their checkpoints are from DALI {anchor['dali']}"
        if self.pipelines.have_run():
            return "they have run already, if only to give provide_data"
        return None

    def _restore(self, state: StateDict) -> bool:
        anchor = state["anchor"]
        try:
            self.pipelines.restore(anchor["checkpoints"])
        except RuntimeError:  # They are of other operators.
            return False
        self.count.load_state_dict(anchor["count"])
        self._anchor, self._epoch, self._given = anchor, state["epoch"], anchor["given"]
        self._begun, self._reset_is_due = self._given > 0, anchor["reset_is_due"]
        # The next batch may be a short one, or there may be none.
        self._descriptions = [list(map(_from_plain, descs)) for descs in state["inputs"]] or None
        return True

    def _read_on_to(self, given: int) -> bool:
        return all(self.next() is not None for _ in range(given - self._given))

    def _has_batches(self) -> bool:
        return self.count.has_batches and not self.pipelines.ended()

    def _fetch(self) -> list[DataBatch] | None:
        self._reset_if_due()
        while self._has_batches():
            with self.pipelines.run() as run:
                rows = [rows_of(outputs) for outputs in run]
                samples = self.count.samples_in(rows)
                if not any(rows):
                    continue
                tensors = self._outputs.copy(self.pipelines, run)
            if self._descriptions is None:
                self._descriptions = self._outputs.describe(tensors[0], sum(rows))
            kept = rows if self._keeps_filler else samples
            return [
                self._outputs.batch(tensors[index], kept[index], pad=kept[index] - samples[index])
                for index in range(len(rows))
            ]
        return None

    def _reset_if_due(self) -> None:
        if not self._reset_is_due:
            return
        # `ended` comes first: restored pipelines must run to find that their sources have ended.
        while not self.pipelines.ended() and not self.count.is_over:
            with self.pipelines.run() as run:
                self.count.samples_in([rows_of(outputs) for outputs in run])
        self.pipelines.end_epoch()
        self.count.next_epoch()
        self._reset_is_due = False


def _as_plain(desc: DataDesc) -> list[Any]:
    return [desc.name, desc.shape, np.dtype(desc.dtype).str, desc.layout]


def _from_plain(plain: list[Any]) -> DataDesc:
    name, shape, dtype, layout = plain
    return DataDesc(name, shape, np.dtype(dtype).type, layout)
