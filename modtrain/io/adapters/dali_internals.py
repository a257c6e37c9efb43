"""Every use of DALI's private attributes: those of its pipelines, and of its plugins' iterators.

Each is probed for first. Without them, `modtrain.dali` reads on to a position instead of jumping
there, and a plugin's iterator is read as any other iterator is.
"""

import sys
import warnings
from collections.abc import Iterator
from typing import Any, ClassVar
from weakref import WeakSet

from ...batch.normalise import is_per_device
from ...errors import ModtrainWarning
from ...ndarray.interop import as_tensor
from ...ndarray.sharded import pieces_along
from ..iterator import StateDict
from .base import until_stopped
from .replay import ReplayAdapter


def epoch_of(pipeline: Any) -> int:
    """The `epoch_idx` that the pipeline's callbacks are told."""
    return getattr(pipeline, "_epoch_idx", 0)


def can_set_epoch(pipeline: Any) -> bool:
    """Whether all of its sources are callbacks that are told their position with each call."""
    groups = getattr(pipeline, "_input_callbacks", None)
    if not groups or pipeline.reader_meta() or not _has(pipeline, "_epoch_idx", "_last_iter"):
        return False
    return all(group.accepts_arg for group in groups)


def stop_sources(pipeline: Any) -> None:
    """Leave `pipeline` as a source's StopIteration does."""
    pipeline._last_iter = True


def set_epoch(pipeline: Any, epoch: int) -> None:
    pipeline._epoch_idx = pipeline._consumer_epoch_idx = epoch  # As DALI's own restoring does.


def can_restore(pipeline: Any) -> bool:
    """A checkpoint leaves out an external source, unless each call tells that its position."""
    if not _has(pipeline, "_enable_checkpointing", "_restore_state_from_checkpoint"):
        return False
    groups = getattr(pipeline, "_input_callbacks", None) or ()
    return bool(pipeline._enable_checkpointing) and all(group.accepts_arg for group in groups)


def restore(pipeline: Any, checkpoint: bytes) -> None:
    """Do for a pipeline that has not run what its `checkpoint` argument does."""
    pipeline._checkpoint = checkpoint
    pipeline._restore_state_from_checkpoint()


def is_plugin_iterator(data: Any) -> bool:
    """Whether `data` is one of DALI's own iterators, in a version that `PluginAdapter` can read."""
    plugins = sys.modules.get("nvidia.dali.plugin.base_iterator")
    if not isinstance(data, getattr(plugins, "_DaliBaseIterator", ())):
        return False
    return _has(data, "_pipes", "_counter", "_reader_name", "_last_batch_policy")


def _has(holder: Any, *names: str) -> bool:
    return all(hasattr(holder, name) for name in names)


class PluginAdapter(ReplayAdapter):
    """An iterator of `nvidia.dali.plugin`, which has no public way to tell where it stands.

    It is driven by `next` alone: its `reset()` and `__iter__` lose or repeat batches unless they
    are called just after the end of an epoch.
    """

    _under_way: ClassVar[WeakSet[Any]] = WeakSet()

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        self.is_stream = True
        self._policy = data._last_batch_policy.name
        self._has_reader = bool(data._reader_name)
        # Its counter runs over one shard if there is a reader, else over all pipelines.
        self._stride = data.batch_size * (1 if self._has_reader else len(data._pipes))
        if reason := self._why_inexact():
            self._warn_once(
                f"epochs of this DALI iterator may miss some samples and repeat others: {reason}",
            )

    def _iterate(self, *, mid_epoch: bool = False) -> Iterator[Any]:
        self._under_way.add(self.data)
        may_be_over = self._begun() and not mid_epoch
        for batch in until_stopped(self.data.__next__):
            may_be_over = False
            yield self._corrected(batch)
        if self._begun():  # With auto_reset it has reset itself.
            self.data.reset()
        if may_be_over:
            yield from map(self._corrected, until_stopped(self.data.__next__))
            self._reset()

    def _reset(self) -> None:
        if self._begun():
            for _ in until_stopped(self.data.__next__):
                pass
        if self._begun():
            self.data.reset()

    def can_reset(self) -> bool:
        return self.data.size > 0

    def _set_epoch(self, epoch: int) -> None:
        pipeline = self.data._pipes[0]
        is_there = pipeline.is_restored_from_checkpoint or epoch_of(pipeline) >= epoch
        if not is_there and self.data not in self._under_way:
            warnings.warn(
                f"begin_epoch is {epoch}, but DALI's own iterators cannot skip epochs: this one "
                "starts at epoch_idx 0, and repeats the first epochs' shuffles. Restore its "
                "pipelines from a checkpoint or, for external sources, use modtrain.dali.",
                ModtrainWarning,
                stacklevel=4,
            )

    def _prepare_eval(self, *, whole: bool) -> None:
        if whole:
            self._reset()

    def prepare_training(self) -> None:
        if self.can_reset():
            self._reset()

    def _sizes(self) -> StateDict:
        return super()._sizes() | {"number of pipelines": len(self.data._pipes)}

    def _begun(self) -> bool:
        holds_first_batch = getattr(self.data, "_first_batch", None) is not None
        return not holds_first_batch and self.data._counter >= self._stride

    def _corrected(self, batch: Any) -> Any:
        data = self.data
        if isinstance(batch, dict) and (shards := self._jax_shards(batch)):
            shards = self._corrected(shards)
            return shards if len(shards) > 1 else shards[0]
        if not is_per_device(batch):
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
