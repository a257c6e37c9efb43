"""The iterator for Gluon's loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..batch.data_batch import DataBatch, DataDesc
from ..ndarray import NDArray
from .iterators import DALIGenericIterator
from .outputs import DATA_TAG, OutputMap, device_of
from .pipelines import Pipelines
from .policy import LastBatchPolicy
from .transfer import to_torch

DENSE_TAG, SPARSE_TAG = "dense", "sparse"


class DALIGluonIterator(DALIGenericIterator):
    """Yields a list with one shard for each pipeline: a list with an array for each output.

    `output_types` has a tag for each output. One with `SPARSE_TAG`, whose samples may differ in
    shape, is a list with an array for each sample. Other arguments are `DALIGenericIterator`'s.
    With the default policy, a last shard may be short or have no rows.
    """

    DENSE_TAG, SPARSE_TAG = DENSE_TAG, SPARSE_TAG

    def __init__(
        self,
        pipelines: Any,
        size: int = -1,
        reader_name: str | None = None,
        output_types: Sequence[str] | None = None,
        auto_reset: bool | str | None = False,
        fill_last_batch: bool | None = None,
        last_batch_padded: bool = False,
        last_batch_policy: LastBatchPolicy = LastBatchPolicy.PARTIAL,
        prepare_first_batch: bool = True,
    ) -> None:
        if not set(output_types or ()) <= {DENSE_TAG, SPARSE_TAG}:
            raise ValueError(f"output_types takes DENSE_TAG and SPARSE_TAG, but is {output_types}")
        self._output_types = output_types
        super().__init__(
            pipelines,
            (),
            size,
            reader_name,
            fill_last_batch=fill_last_batch,
            auto_reset=auto_reset,
            last_batch_padded=last_batch_padded,
            last_batch_policy=last_batch_policy,
        )

    def next(self) -> list[list[Any]]:  # type: ignore[override]
        """One shard from each pipeline."""
        return [list(shard.data or ()) for shard in super().next()]

    def _map_outputs(self, pipelines: Pipelines, *_: Any) -> OutputMap:
        types = self._output_types or [DENSE_TAG] * len(pipelines.members[0].output_dtype())
        return _GluonOutputs(types)


class _GluonOutputs(OutputMap):
    """All are data, without names. A sparse one is a list of tensors."""

    def __init__(self, types: Sequence[str]) -> None:
        pairs = [(str(position), DATA_TAG) for position in range(len(types))]
        super().__init__(pairs, "NCHW", squeeze_labels=False)
        self._types = types

    def batch(self, tensors: list[Any], rows: int, pad: int) -> DataBatch:
        kept = (each[:rows] for each in tensors)
        data = [list(map(NDArray, e)) if isinstance(e, list) else NDArray(e) for e in kept]
        return DataBatch(data, [], pad)

    def describe(self, tensors: list[Any], rows: int) -> list[list[DataDesc]]:
        return [[], []]

    def _copy(self, output: Any, position: int, rows: int, index: int, pipeline: Any) -> Any:
        if self._types[position] == DENSE_TAG:
            return super()._copy(output, position, rows, index, pipeline)
        device = device_of(output, pipeline)
        return [to_torch(output[row], tuple(output[row].shape()), device) for row in range(rows)]
