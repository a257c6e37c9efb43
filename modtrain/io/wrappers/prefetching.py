"""Reading batches on threads, while the last ones are in use."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping, Sequence
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._validation import whole_number
from ...batch.clone import clone_batch
from ...batch.data_batch import DataBatch, DataDesc
from ...batch.normalise import (
    Batch,
    InputSpec,
    Shard,
    as_descs,
    is_array,
    is_per_device,
    provided_by,
    read_batch,
)
from ...errors import ShapeError
from ..adapters.base import DataAdapter, NoBatches, known_length
from ..adapters.epoch_iterator import adapt
from ..iterator import StateDict, StateMismatch, WholeBatchIter, check_setup

Renames = Mapping[str, str]

# A source that is blocked for good, on a queue or a socket, must not hold up the program's exit.
_PATIENCE_SECONDS = 5


class PrefetchingIter(WholeBatchIter):
    """Reads one source of batches ahead on a thread, or a list of them side by side.

    Batches are copied, so a source may reuse its buffers. Those of several sources are joined:
    all their data, then all their labels.

    Args:
        iters: A source of batches, or a list of sources with the same number of samples.
        rename_data: For each source, a dict from the names of its data to new ones.
        rename_label: The same for labels.
        prefetch: The batches to read ahead.
    """

    def __init__(
        self,
        iters: Any,
        rename_data: Sequence[Renames] | None = None,
        rename_label: Sequence[Renames] | None = None,
        *,
        prefetch: int = 1,
    ) -> None:
        self.iters = list(iters) if isinstance(iters, (list, tuple)) else [iters]
        self.n_iter = len(self.iters)
        self.rename_data, self.rename_label = rename_data, rename_label
        _check_sources(self.iters)
        self._attach(whole_number("prefetch", prefetch, 1))
        self._members = list(
            map(
                Member,
                self.iters,
                _one_each("rename_data", rename_data, self.n_iter),
                _one_each("rename_label", rename_label, self.n_iter),
            )
        )
        size = getattr(self.iters[0], "batch_size", 0)
        if not size and (descs := getattr(self.iters[0], "provide_data", None)):
            size = descs[0][1][0]
        super().__init__(size)

    @property
    def provide_data(self) -> list[DataDesc]:
        """The data of all sources, renamed. Empty if one of them does not describe its own."""
        return self._provided("data")

    @property
    def provide_label(self) -> list[DataDesc]:
        """The labels of all sources, renamed."""
        return self._provided("label")

    @property
    def default_bucket_key(self) -> Any:
        """That of the first iterator inside it."""
        return self.iters[0].default_bucket_key

    def __len__(self) -> int:
        if (length := known_length(self.iters[0])) is None:
            raise TypeError(f"the {type(self.iters[0]).__name__} inside has no len()")
        return length

    def __bool__(self) -> bool:
        return True  # Not from `len`, which may be unknown.

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        if vars(self).pop("_walks", None):  # It was pickled by the first release.
            self._attach(vars(self).pop("_relayed")[0]._depth)

    def reset(self) -> None:
        for source in self._sources:
            source.reset()

    def _attach(self, depth: int) -> None:
        self._adapters = list(map(adapt, self.iters))
        self._sources = [ReadAhead(adapter, depth) for adapter in self._adapters]
        self._is_stream = any(adapter.is_stream for adapter in self._adapters)

    def _can_reset(self) -> bool:
        return all(adapter.can_reset() for adapter in self._adapters)

    def _batch_count(self) -> int | None:
        return self._adapters[0].num_batches() if self._adapters else None

    def _no_batches(self) -> NoBatches:
        return self._adapters[0].no_batches()

    def _prepare_eval(self, *, whole: bool) -> None:
        for source in self._sources:
            source.prepare_eval(whole=whole)

    def _seek_epoch(self, epoch: int) -> None:
        for source in self._sources:
            source.set_epoch(epoch)

    def _pin_batches(self, gpu: torch.device | None) -> bool:
        for source in self._sources:
            source.pin_for(gpu)
        return True

    def _get_state(self) -> StateDict:
        states = [source.state_dict() for source in self._sources]
        return {"setup": {"number of sources": self.n_iter}, "inner": states}

    def _set_state(self, state: StateDict) -> bool:
        try:
            check_setup(self, state["setup"], {"number of sources": self.n_iter})
            for source, inner in zip(self._sources, state["inner"], strict=True):
                source.load_state_dict(inner)
        except StateMismatch:
            self.reset()
            raise
        return True

    def _provided(self, role: str) -> list[DataDesc]:
        if not all(getattr(each, "provide_data", None) for each in self.iters):
            return []
        return [desc for each in self._members for desc in each.provided(role, each.iterator)]

    def _fetch(self) -> Any:
        batches = [source.take() for source in self._sources]
        ended = [position for position, batch in enumerate(batches) if batch is None]
        if len(ended) == self.n_iter:
            return None
        if ended:
            raise ShapeError(
                f"iterator {ended[0]} of this PrefetchingIter has ended, but others have not. "
                "They must have the same number of batches."
            )
        if self.n_iter == 1 and not self.rename_data and not self.rename_label:
            return batches[0]
        return merge(self._members, batches)


class ReadAhead:
    """One source, whose batches are read up to `depth` ahead and fetched with `take`.

    Its thread lasts from an epoch's first batch to its end. Between epochs, the source is as it
    would be without it, and others may use it.
    """

    def __init__(self, adapter: DataAdapter, depth: int) -> None:
        self._adapter, self._depth = adapter, depth
        self._reader: _Reader | None = None
        self._gpu: torch.device | None = None

    def take(self) -> Any:
        """The next batch, or None at the end of the epoch. An error stays until `reset`."""
        self._reader = self._reader or _Reader(self, self._adapter, self._depth, self._gpu)
        return self._reader.take()

    def pin_for(self, gpu: torch.device | None) -> None:
        self._gpu = gpu
        if self._reader:
            self._reader.gpu = gpu

    def state_dict(self) -> StateDict:
        """The source's state after the last batch that was taken."""
        return self._reader.state if self._reader else self._adapter.state_dict()

    def load_state_dict(self, state: StateDict) -> None:
        reader = self._reader
        is_there = reader and _is_same(state, reader.state) and not reader.has_failed()
        if is_there and not self._adapter.can_go_back():
            return  # The batches in hand could not be read again.
        self._stop()
        self._adapter.load_state_dict(state)

    def reset(self) -> None:
        if self._reader is None:
            if self._adapter.can_reset():
                self._adapter.reset()
        elif self._adapter.can_reset() or self._reader.is_at_end():
            self._stop()
            self._adapter.next_epoch()
        # Otherwise the source only goes forward, and the batches in hand are still its next.

    def set_epoch(self, epoch: int) -> None:
        if self._reader and (self._adapter.is_stream or self._adapter.can_reset()):
            self._stop()
            self._adapter.next_epoch()
        self._adapter.set_epoch(epoch)

    def prepare_eval(self, *, whole: bool) -> None:
        if self._reader is None:
            self._adapter.prepare_eval(whole=whole)
        elif not self._adapter.is_stream:
            self.reset()
        elif whole or self._reader.is_at_end():
            self._stop()
            self._adapter.prepare_eval(whole=True)

    def _stop(self) -> None:
        """Return only once the thread has let go of the source."""
        if self._reader:
            self._reader.dismiss()
            self._reader.join()
            self._reader = None


class _Reader(threading.Thread):
    """Reads one epoch, and ends early if its `owner` is dropped.

    It is a daemon, and no `ThreadPoolExecutor`, which would wait at exit for a blocked source.
    """

    def __init__(
        self, owner: object, adapter: DataAdapter, depth: int, gpu: torch.device | None
    ) -> None:
        super().__init__(name="modtrain-read-ahead", daemon=True)
        self._adapter, self.gpu, self.state = adapter, gpu, adapter.state_dict()
        adapter.open()  # A DataLoader starts its workers here, which is safer on this thread.
        self._ready: SimpleQueue[Any] = SimpleQueue()  # (batch, state) or, at last, (None, error).
        self._permits: SimpleQueue[bool] = SimpleQueue()
        self._head: Any = None
        self._is_dismissed = False
        for _ in range(depth):
            self._permits.put(True)
        self.start()
        self.dismiss = weakref.finalize(owner, self._dismiss)

    def run(self) -> None:
        try:
            while self._permits.get() and not self._is_dismissed:
                if (batch := next(self._adapter, None)) is None:
                    break
                self._ready.put((clone_batch(batch, self.gpu), self._adapter.state_dict()))
        except BaseException as error:
            self._ready.put((None, error))
        else:
            self._ready.put((None, None))

    def is_at_end(self) -> bool:
        """Whether no batch follows. It may have to wait to know."""
        self._head = self._head or self._ready.get()
        return self._head[0] is None

    def has_failed(self) -> bool:
        return self.is_at_end() and self._head[1] is not None

    def take(self) -> Any:
        if self.is_at_end():
            self.join()
            self.dismiss.detach()  # Through an error's traceback, it would keep the owner alive.
            if self.has_failed():
                raise self._head[1]
            return None
        (batch, self.state), self._head = self._head, None
        self._permits.put(True)
        return batch

    def _dismiss(self) -> None:
        self._is_dismissed = True
        self._permits.put(False)
        if self is not threading.current_thread():  # The garbage collector runs on any thread.
            self.join(_PATIENCE_SECONDS)


class Member(NamedTuple):
    """One of the iterators, and the new names of its inputs."""

    iterator: Any
    data_names: Renames
    label_names: Renames

    def provided(self, role: str, holder: Any) -> list[DataDesc]:
        """`holder.provide_data` or `.provide_label`, renamed; empty where it has none."""
        names = self.data_names if role == "data" else self.label_names
        return [
            DataDesc(names.get(desc.name, desc.name), desc.shape, desc.dtype, desc.layout)
            for desc in as_descs(getattr(holder, f"provide_{role}", None))
        ]

    def read(self, given: Any) -> Batch:
        """A batch of this iterator. Of arrays that nothing names, the first is taken as data."""
        data, labels = provided_by(self.iterator)
        if data:
            return read_batch(given, InputSpec.described_by(data, labels))
        first = _first_shard(given)
        count = len(first.data) if isinstance(getattr(first, "data", None), (list, tuple)) else 1
        return read_batch(given, InputSpec(tuple(f"data{i}" for i in range(count)), ()))


def merge(members: Sequence[Member], batches: Sequence[Any]) -> Any:
    """One batch with all the data and then all the labels, or for lists, one for each device."""
    if all(isinstance(_first_shard(batch), Mapping) for batch in batches):
        is_list = list(map(is_per_device, batches))
        shards: list[Sequence[Any]] = [
            batch if many else [batch] for batch, many in zip(batches, is_list, strict=True)
        ]
        join: Any = _join_dicts
    else:
        read = [member.read(batch) for member, batch in zip(members, batches, strict=True)]
        is_list, shards = [batch.pre_sliced for batch in read], [batch.shards for batch in read]
        join = _join_shards
    if len(set(zip(is_list, map(len, shards), strict=True))) > 1:
        kinds = [
            f"a list of {len(each)}" if many else "a single batch"
            for each, many in zip(shards, is_list, strict=True)
        ]
        raise ShapeError(
            f"PrefetchingIter cannot join {' and '.join(kinds)}. Give all its iterators the same "
            "devices."
        )
    joined = [join(members, pieces) for pieces in zip(*shards, strict=True)]
    return joined if is_list[0] else joined[0]


def _first_shard(batch: Any) -> Any:
    return batch[0] if is_per_device(batch) and batch else batch


def _join_dicts(members: Sequence[Member], dicts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    joined = {}
    for member, arrays in zip(members, dicts, strict=True):
        for key, array in arrays.items():
            name = member.data_names.get(key, member.label_names.get(key, key))
            if name in joined:
                raise ShapeError(
                    f"two of PrefetchingIter's iterators have the key {name!r}. Tell them apart "
                    "with rename_data or rename_label."
                )
            joined[name] = array
    return joined


def _join_shards(members: Sequence[Member], shards: Sequence[Shard]) -> DataBatch:
    if len({shard.pad for shard in shards}) > 1:
        raise ShapeError(
            f"PrefetchingIter's iterators give batches with pads of {[s.pad for s in shards]}, so "
            "their rows do not match. They must have the same number of samples."
        )
    joined = DataBatch([])
    for shard in reversed(shards):  # The index, the bucket key and whatever else an iterator adds.
        vars(joined).update(getattr(shard.source, "__dict__", {}))
    joined.data = [array for shard in shards for array in shard.data]
    joined.label = [array for shard in shards for array in shard.labels]
    joined.pad = shards[0].pad
    joined.provide_data = _described(members, shards, "data")
    joined.provide_label = _described(members, shards, "label")
    return joined


def _described(
    members: Sequence[Member], shards: Sequence[Shard], role: str
) -> list[DataDesc] | None:
    """The names of the joined arrays, each with the shape that it has in this batch."""
    descs = []
    for member, shard in zip(members, shards, strict=True):
        arrays = shard.data if role == "data" else shard.labels
        named = member.provided(role, member.iterator) or member.provided(role, shard.source)
        if len(named) != len(arrays):
            return None
        for desc, array in zip(named, arrays, strict=True):
            descs.append(DataDesc(desc.name, array.shape, desc.dtype, desc.layout))
    return descs


def _is_same(one: Any, other: Any) -> bool:
    """Whether two states are equal. One that was stored may have lists for tuples."""
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(_is_same(one[key], other[key]) for key in one)
    if isinstance(one, (list, tuple)) and isinstance(other, (list, tuple)):
        return len(one) == len(other) and all(map(_is_same, one, other))
    if is_array(one) or is_array(other):
        one, other = (x.cpu() if torch.is_tensor(x) else x for x in (one, other))
        return np.array_equal(one, other)
    return bool(one == other)


def _check_sources(iters: list[Any]) -> None:
    if not iters:
        raise ValueError("PrefetchingIter needs at least one iterator, but iters is empty")
    if len(set(map(id, iters))) < len(iters):
        raise ValueError("iters names one iterator twice: each thread needs one of its own")
    for each in iters:
        if isinstance(each, (tuple, Mapping, DataBatch)):
            raise TypeError(
                f"iters is a list of iterators, but holds a {type(each).__name__}. To read a list "
                "of batches, pass [batches]."
            )


def _one_each(name: str, renames: Sequence[Renames] | None, count: int) -> Sequence[Renames]:
    if renames is None:
        return [{}] * count
    if isinstance(renames, Mapping) or len(renames) != count:
        raise ValueError(
            f"{name} takes a list with a dict for each of the {count} iterator(s), "
            f"but is {renames!r}"
        )
    return renames
