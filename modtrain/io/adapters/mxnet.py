"""Real MXNet's iterators, made to give each sample once an epoch.

Where their settings rule that out, a warning names the setting.
"""

from collections.abc import Iterator
from typing import Any

from .replay import ReplayAdapter


class RollOverAdapter(ReplayAdapter):
    """MXNet's `NDArrayIter`, which reports the rows that it carries over as padding."""

    def _iterate(self, *, mid_epoch: bool = False) -> Iterator[Any]:
        for batch in super()._iterate(mid_epoch=mid_epoch):
            batch.pad = 0
            yield batch

    def _prepare_eval(self, *, whole: bool) -> None:
        if whole and self.data.num_data % self.data.batch_size:
            self._warn_once(
                "this NDArrayIter has last_batch_handle='roll_over', which moves the last rows of "
                "one epoch into the next. Use 'pad' to score or predict each sample once.",
            )
        self._reset()


class MXDataIterAdapter(ReplayAdapter):
    """MXNet's C++ iterators: `ImageRecordIter`, `CSVIter` and the rest.

    With `round_batch`, their default, they pad with the first rows of the next epoch, and then go
    on after those rows. A second `reset()` is no cure: it races with their reading thread, and can
    lose half of a `CSVIter`'s rows.
    """

    def _iterate(self, *, mid_epoch: bool = False) -> Iterator[Any]:
        for batch in super()._iterate(mid_epoch=mid_epoch):
            if batch.pad:
                self._check_pad(batch)
            yield batch

    def _reset(self) -> None:
        # An unused iterator's thread may have wrapped around already, and a reset would skip rows.
        is_unused = self.data.first_batch is not None and self.data not in self._warned
        if not is_unused:
            self.data.reset()

    def _check_pad(self, batch: Any) -> None:
        self._warn_once(
            "this MXNet iterator pads its last batch. With round_batch=True, its default, the "
            "padding is taken from the next epoch, which then misses those samples. Use modtrain's "
            "iterators, or a batch size that divides the number of samples.",
        )
        # A buffer that once held a last batch keeps its pad, so see whether another batch follows.
        batch.data = [array.copy() for array in batch.data]
        batch.label = [array.copy() for array in batch.label]
        self.data.first_batch = next(self.data, None)
        if self.data.first_batch is not None:
            batch.pad = 0
