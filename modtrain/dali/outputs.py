"""Turning the outputs of one run into a `DataBatch` per pipeline."""

from collections.abc import Sequence
from typing import Any

import torch

from ..batch.data_batch import DataBatch, DataDesc
from ..context import gpu, torch_device
from ..errors import ShapeError
from ..ndarray.array import NDArray
from .pipelines import Outputs, Pipelines, rows_of
from .transfer import is_on_gpu, shape_of, to_torch

DATA_TAG = "data"
LABEL_TAG = "label"


class OutputMap:
    """The name and the role of each output of the pipelines."""

    def __init__(self, pairs: Sequence[Any], data_layout: str, *, squeeze_labels: bool) -> None:
        for pair in pairs:
            if isinstance(pair, str) or len(pair) != 2 or pair[1] not in (DATA_TAG, LABEL_TAG):
                raise ValueError(
                    "output_map takes a (name, tag) pair for each output, where tag is "
                    f"DALIGenericIterator.DATA_TAG or LABEL_TAG, but it holds {pair!r}"
                )
        self._names = [name for name, _ in pairs]
        self._tags = [tag for _, tag in pairs]
        if len(set(self._names)) < len(self._names):
            raise ValueError(f"the names in output_map must differ, but they are {self._names}")
        if DataDesc.get_batch_axis(data_layout) != 0:
            raise ValueError(
                f"data_layout must start with N, as DALI's batches do, but it is {data_layout!r}"
            )
        self._data_layout = data_layout
        self._squeeze_labels = squeeze_labels
        self.pins_for: torch.device | None = None
        """A GPU to which a module will upload the outputs that are on the host."""

    def check(self, pipelines: Pipelines) -> None:
        for index, pipeline in enumerate(pipelines.members):
            if (outputs := len(pipeline.output_dtype())) != len(self._names):
                raise ValueError(
                    f"pipeline {index} has {outputs} output(s), but the iterator's output_map "
                    f"names {len(self._names)}: {self._names}"
                )

    def copy(self, pipelines: Pipelines, run: list[Outputs]) -> list[list[torch.Tensor]]:
        """Each pipeline's outputs as tensors. One that gave nothing gets tensors of no rows."""
        model = next(outputs for outputs in run if outputs)
        return [
            [
                self._copy(output, position, rows_of(outputs), index, pipeline)
                for position, output in enumerate(outputs or model)
            ]
            for index, (pipeline, outputs) in enumerate(zip(pipelines.members, run, strict=True))
        ]

    def batch(self, tensors: list[torch.Tensor], rows: int, pad: int) -> DataBatch:
        """The first `rows` rows of one pipeline's tensors, with their names."""
        data, label = (
            [NDArray(tensor[:rows]) for _, tensor in self._tagged(tensors, tag)]
            for tag in (DATA_TAG, LABEL_TAG)
        )
        provide_data, provide_label = self.describe(tensors, rows)
        return DataBatch(data, label, pad, provide_data=provide_data, provide_label=provide_label)

    def describe(self, tensors: list[torch.Tensor], rows: int) -> list[list[DataDesc]]:
        """`provide_data` and `provide_label` for `rows` samples like those in `tensors`."""
        return [
            [
                DataDesc(name, (rows, *tensor.shape[1:]), NDArray(tensor).dtype, layout)
                for name, tensor in self._tagged(tensors, tag)
            ]
            for tag, layout in ((DATA_TAG, self._data_layout), (LABEL_TAG, "NCHW"))
        ]

    def _tagged(self, tensors: list[torch.Tensor], tag: str) -> list[tuple[str, torch.Tensor]]:
        outputs = zip(self._names, self._tags, tensors, strict=True)
        return [(name, tensor) for name, its_tag, tensor in outputs if its_tag == tag]

    def _copy(
        self, output: Any, position: int, rows: int, index: int, pipeline: Any
    ) -> torch.Tensor:
        subject = f"output {self._names[position]!r} of pipeline {index}"
        samples, *shape = shape_of(output, subject)
        if rows not in (0, samples):
            raise ShapeError(f"{subject} has {samples} samples, but {self._names[0]!r} has {rows}")
        if self._squeeze_labels and self._tags[position] == LABEL_TAG and shape[-1:] == [1]:
            shape.pop()
        return to_torch(output, (rows, *shape), device_of(output, pipeline), self.pins_for)


def device_of(output: Any, pipeline: Any) -> torch.device:
    return torch_device(gpu(pipeline.device_id)) if is_on_gpu(output) else torch.device("cpu")
