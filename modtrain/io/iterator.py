"""The base class of iterators."""

from __future__ import annotations

from typing import Any

from ..batch.data_batch import DataBatch
from ..errors import CallOrderError


class DataIter:
    """A source of batches that can be gone through once per epoch.

    A subclass gives `provide_data`, `provide_label` and `reset`, and then either `next`, or
    `iter_next` with the `get...` methods that describe the batch it moved to.
    """

    def __init__(self, batch_size: int = 0) -> None:
        self.batch_size = batch_size

    def __iter__(self) -> DataIter:
        return self

    def __next__(self) -> Any:
        return self.next()

    def reset(self) -> None:
        """Begin the next epoch."""

    def next(self) -> Any:
        """The next batch. Raises `StopIteration` at the end of the epoch."""
        if not self.iter_next():
            raise StopIteration
        return DataBatch(self.getdata(), self.getlabel(), self.getpad(), self.getindex())

    def iter_next(self) -> bool:
        """Move to the next batch, and say whether there is one."""
        return False

    def getdata(self) -> Any:
        """The current batch's data."""

    def getlabel(self) -> Any:
        """The current batch's labels."""

    def getindex(self) -> Any:
        """The ids of the current batch's samples, where they have any."""

    def getpad(self) -> Any:
        """How many rows at the end of the current batch are filler."""


class WholeBatchIter(DataIter):
    """An iterator that comes by whole batches, of any kind, and answers the getters from them.

    For a list of batches, a getter gives a list with an answer for each device.
    """

    current_batch: Any = None

    def next(self) -> Any:
        if not self.iter_next():
            raise StopIteration
        return self.current_batch

    def iter_next(self) -> bool:
        self.current_batch = None  # Its memory may serve the next.
        self.current_batch = self._fetch()
        return self.current_batch is not None

    def getdata(self) -> Any:
        return self._get("data")

    def getlabel(self) -> Any:
        return self._get("label")

    def getindex(self) -> Any:
        return self._get("index")

    def getpad(self) -> Any:
        return self._get("pad")

    def _fetch(self) -> Any:
        """The next batch, or None at the end of the epoch."""
        raise NotImplementedError

    def _get(self, field: str) -> Any:
        batch = self.current_batch
        if batch is None:
            raise CallOrderError("there is no current batch: iter_next() must return True first")
        if isinstance(batch, (list, tuple)) and not hasattr(batch, "data"):
            return [getattr(shard, field) for shard in batch]
        return getattr(batch, field)
