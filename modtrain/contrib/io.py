"""A Gluon loader as an iterator for a module: `mx.contrib.io`."""

from typing import Any

from .. import ndarray
from ..io import DataBatch, DataDesc
from ..io.iterator import WholeBatchIter

__all__ = ["DataLoaderIter"]


class DataLoaderIter(WholeBatchIter):
    """The (data, label) pairs of `loader` in `dtype`. A short batch is padded, as its `pad` says.

    A module also takes the loader itself.
    """

    def __init__(
        self,
        loader: Any,
        data_name: str = "data",
        label_name: str = "softmax_label",
        dtype: Any = "float32",
    ) -> None:
        data, label = next(iter(loader))
        super().__init__(len(data))
        self._loader, self.dtype = loader, dtype
        self.provide_data = [DataDesc(data_name, data.shape, dtype)]
        self.provide_label = [DataDesc(label_name, label.shape, dtype)]
        self.reset()

    def reset(self) -> None:
        self._batches = iter(self._loader)

    def _fetch(self) -> DataBatch | None:
        if (batch := next(self._batches, None)) is None:
            return None
        data, label = batch
        rows = len(data)
        padded = [
            ndarray.zeros((self.batch_size, *each.shape[1:]), dtype=self.dtype)
            for each in (data, label)
        ]
        padded[0][:rows], padded[1][:rows] = data, label
        return DataBatch(padded[:1], padded[1:], pad=self.batch_size - rows)
