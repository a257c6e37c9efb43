"""Real MXNet's iterators and those of DALI's plugins, made to give each sample once a pass.

Where their settings rule that out, a warning names the setting.
"""

import sys
import warnings
from collections.abc import Iterator
from typing import Any
from weakref import WeakSet

from .._optional import is_mxnet
from ..errors import ModtrainWarning
from ..ndarray.interop import as_tensor
from ..ndarray.sharded import pieces_along
from .adapters.base import Source, until_stopped

_warned: WeakSet[Any] = WeakSet()
_under_way: WeakSet[Any] = WeakSet()


def foreign_source(data: Any) -> Source | None:
    """The source that corrects `data`, if it is of a kind that needs one."""
    if is_mxnet(data, "io.NDArrayIter") and data.last_batch_handle == "roll_over":
        return _RollOver(data)
    if is_mxnet(data, "io.MXDataIter"):
        return _Native(data)
    plugins = sys.modules.get("nvidia.dali.plugin.base_iterator")
    if isinstance(data, getattr(plugins, "_DaliBaseIterator", ())):
        return _DaliPlugin(data)
    return None


def _warn_once(data: Any, message: str) -> None:
    if data not in _warned:
        _warned.add(data)
        warnings.warn(message, ModtrainWarning, stacklevel=2)


class _RollOver(Source):
    """MXNet's `NDArrayIter`, which reports the rows that it carries over as padding."""

    def batches(self, *, go_on: bool = False) -> Iterator[Any]:
        for batch in super().batches(go_on=go_on):
            batch.pad = 0
            yield batch

    def prepare_pass(self, *, whole: bool) -> None:
        if whole and self.data.num_data % self.data.batch_size:
            _warn_once(
                self.data,
                "this NDArrayIter has last_batch_handle='roll_over', which moves the last rows of "
                "one pass into the next. Use 'pad' to score or predict each sample once.",
            )
        self.rewind()


class _Native(Source):
    """MXNet's C++ iterators: `ImageRecordIter`, `CSVIter` and the rest.

    With `round_batch`, their default, they pad with the first rows of the next epoch, and then go
    on after those rows. A second `reset()` is no cure: it races with their reading thread, and can
    lose half of a `CSVIter`'s rows.
    """

    def batches(self, *, go_on: bool = False) -> Iterator[Any]:
        for batch in super().batches(go_on=go_on):
            if batch.pad:
                self._check_pad(batch)
            yield batch

    def rewind(self) -> None:
        # An unused iterator's thread may have wrapped around already, and a reset would skip rows.
        is_unused = self.data.first_batch is not None and self.data not in _warned
        if not is_unused:
            self.data.reset()

    def _check_pad(self, batch: Any) -> None:
        _warn_once(
            self.data,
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


class _DaliPlugin(Source):
    """An iterator of `nvidia.dali.plugin`, which has no public way to tell where it stands.

    It is driven by `next` alone: its `reset()` and `__iter__` lose or repeat batches unless they
    are called just after the end of an epoch.
    """

    is_stream = True

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        self._policy = data._last_batch_policy.name
        self._has_reader = bool(data._reader_name)
        # Its counter runs over one shard if there is a reader, else over all pipelines.
        self._stride = data.batch_size * (1 if self._has_reader else len(data._pipes))
        if reason := self._why_inexact():
            _warn_once(
                data,
                f"epochs of this DALI iterator may miss some samples and repeat others: {reason}",
            )

    def batches(self, *, go_on: bool = False) -> Iterator[Any]:
        _under_way.add(self.data)
        may_be_over = self._begun() and not go_on
        for batch in until_stopped(self.data.__next__):
            may_be_over = False
            yield self._corrected(batch)
        if self._begun():  # With auto_reset it has reset itself.
            self.data.reset()
        if may_be_over:
            yield from map(self._corrected, until_stopped(self.data.__next__))
            self.rewind()

    def rewind(self) -> None:
        if self._begun():
            for _ in until_stopped(self.data.__next__):
                pass
        if self._begun():
            self.data.reset()

    def can_rewind(self) -> bool:
        return self.data.size > 0

    def seek(self, epoch: int) -> None:
        pipeline = self.data._pipes[0]
        is_there = pipeline.is_restored_from_checkpoint or pipeline._epoch_idx >= epoch
        if not is_there and self.data not in _under_way:
            warnings.warn(
                f"begin_epoch is {epoch}, but DALI's own iterators cannot skip epochs: this one "
                "starts at epoch_idx 0, and repeats the first epochs' shuffles. Restore its "
                "pipelines from a checkpoint or, for external sources, use modtrain.dali.",
                ModtrainWarning,
                stacklevel=4,
            )

    def prepare_pass(self, *, whole: bool) -> None:
        if whole:
            self.rewind()

    def prepare_epoch(self) -> None:
        if self.can_rewind():
            self.rewind()

    def _begun(self) -> bool:
        holds_first_batch = getattr(self.data, "_first_batch", None) is not None
        return not holds_first_batch and self.data._counter >= self._stride

    def _corrected(self, batch: Any) -> Any:
        data = self.data
        if isinstance(batch, dict) and (shards := self._jax_shards(batch)):
            shards = self._corrected(shards)
            return shards if len(shards) > 1 else shards[0]
        if not isinstance(batch, list):
            return batch
        if missing := len(data._pipes) - len(batch):  # The PyTorch plugin omits empty shards.
            return batch + [_first_rows(batch[0], 0)] * missing
        if self._policy != "FILL" or not self._has_reader or not data._last_batch_padded:
            return batch
        for index, shard_id in enumerate(data._shards_id):
            filler = int(data._counter - data._shard_sizes_per_gpu_initial[shard_id])
            if filler > 0 and isinstance(batch[index], dict):
                batch[index] = _first_rows(batch[index], data.batch_size - filler)
            elif filler > 0:
                batch[index].pad = filler
        return batch

    def _jax_shards(self, batch: dict[str, Any]) -> list[dict[str, Any]] | None:
        """Each pipeline's arrays. The JAX plugin shards them, or else stacks them for `pmap`."""
        data, count = self.data, len(self.data._pipes)
        if not hasattr(data, "_sharding"):
            return None
        is_stacked = count > 1 or getattr(data, "_pmap_compatible", False)

        def pieces(array: Any) -> list[Any]:
            found = pieces_along(array, 0) or as_tensor(array).tensor_split(count)
            tensors = list(map(as_tensor, found))
            return [each[0] for each in tensors] if is_stacked and not data._sharding else tensors

        shards = zip(*map(pieces, batch.values()), strict=True)
        return [dict(zip(batch, arrays, strict=True)) for arrays in shards]

    def _why_inexact(self) -> str | None:
        data = self.data
        if not self._has_reader:
            if data.size < 0 or data.size % self._stride == 0:
                return None
            if data._last_batch_padded and len(data._pipes) == 1 and self._policy != "FILL":
                return None
            return (
                f"size={data.size} does not tell it which rows of its last batch are filler. "
                "Pass reader_name instead, and pad_last_batch=True to the reader."
            )
        if len(set(data._shards_id)) < len(data._pipes):
            return (
                "several pipelines read the same shard. Set each reader's shard_id and num_shards."
            )
        smallest_shard, uneven = divmod(data._size_no_pad, data._shards_num)
        if not uneven and smallest_shard % data.batch_size == 0:
            return None
        if not data._last_batch_padded:
            return "its reader runs on into the next epoch. Pass pad_last_batch=True to the reader."
        if self._policy == "DROP" and smallest_shard % data.batch_size == 0:
            return (
                "with last_batch_policy=DROP it leaves the last batch of these uneven shards to "
                "the next epoch. Use PARTIAL, or the iterators of modtrain.dali."
            )
        return None


def _first_rows(arrays: dict[str, Any], rows: int) -> dict[str, Any]:
    return {name: array[:rows] for name, array in arrays.items()}
