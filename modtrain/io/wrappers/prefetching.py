"""Reading batches on threads, while the last ones are in use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..._validation import whole_number
from ...batch.data_batch import DataBatch, DataDesc
from ...errors import ShapeError
from ..adapters.base import known_length
from ..adapters.epoch_iterator import as_walk
from ..iterator import WholeBatchIter
from ..walks import Place
from .merging import Member, Renames, merge
from .read_ahead import ReadAhead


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
        depth = whole_number("prefetch", prefetch, 1)
        self._walks = list(map(as_walk, self.iters))
        self._relayed = [ReadAhead(walk, depth) for walk in self._walks]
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
        return self.iters[0].default_bucket_key

    def __len__(self) -> int:
        if (length := known_length(self.iters[0])) is None:
            raise TypeError(f"the {type(self.iters[0]).__name__} inside has no len()")
        return length

    def __bool__(self) -> bool:
        return True  # Not from `len`, which may be unknown.

    def reset(self) -> None:
        for source in self._relayed:
            source.rewind()

    def _seek_epoch(self, epoch: int) -> None:
        for source in self._relayed:
            source.seek(epoch)

    def _pin_batches(self, gpu: torch.device | None) -> bool:
        for source in self._relayed:
            source.pinning.gpu = gpu
        return True

    def _place(self) -> Place:
        places = [source.place() for source in self._relayed]
        return {"setup": {"number of sources": self.n_iter}, "inner": places}

    def _resume(self, place: Place) -> bool:
        inner = place["inner"]
        if len(inner) == self.n_iter and all(map(ReadAhead.resume, self._relayed, inner)):
            return True
        self.reset()
        return False

    def _provided(self, role: str) -> list[DataDesc]:
        if not all(getattr(each, "provide_data", None) for each in self.iters):
            return []
        return [desc for each in self._members for desc in each.provided(role, each.iterator)]

    def _fetch(self) -> Any:
        batches = [source.take() for source in self._relayed]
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
