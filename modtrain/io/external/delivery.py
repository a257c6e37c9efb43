"""Handing a batch's arrays to the devices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..._cuda import to_device
from ...batch.data_batch import DataBatch, DataDesc
from ...batch.normalise import InputSpec
from ...batch.rows import split_rows
from ...context import Context, as_context, cpu, torch_device
from ...ndarray import NDArray


class Delivery:
    """Makes one `DataBatch` for one context, and a list of them for a list."""

    def __init__(self, context: Any, inputs: InputSpec) -> None:
        self._gives_lists = isinstance(context, (list, tuple))
        contexts = context if self._gives_lists else [cpu() if context is None else context]
        if not contexts:
            raise ValueError("context must name at least one device, but is empty")
        self._contexts = [as_context(each) for each in contexts]
        self._devices = {each: torch_device(each) for each in self._contexts}
        self._inputs = inputs

    def describe(self, arrays: Sequence[np.ndarray], rows: int) -> list[list[DataDesc]]:
        """`provide_data` and `provide_label` for `rows` samples like those in `arrays`."""
        named = zip(self._inputs.data + self._inputs.labels, arrays, strict=False)
        return self._by_role(
            [DataDesc(name, (rows, *array.shape[1:]), array.dtype.type) for name, array in named]
        )

    def deliver(self, arrays: Sequence[np.ndarray], ids: np.ndarray | None) -> Any:
        counts = split_rows(len(arrays[0]), (1,) * len(self._contexts))
        shards, stop = [], 0
        for context, count in zip(self._contexts, counts, strict=True):
            rows = slice(stop, stop := stop + count)
            data, label = self._by_role([self._placed(array[rows], context) for array in arrays])
            shard = DataBatch(data, label, pad=0, index=None if ids is None else ids[rows])
            shard.provide_data, shard.provide_label = self.describe(arrays, count)
            shards.append(shard)
        return shards if self._gives_lists else shards[0]

    def _by_role(self, values: list[Any]) -> list[list[Any]]:
        return [values[: len(self._inputs.data)], values[len(self._inputs.data) :]]

    def _placed(self, array: np.ndarray, context: Context) -> NDArray:
        return NDArray(to_device(torch.from_numpy(array), self._devices[context]), context)
