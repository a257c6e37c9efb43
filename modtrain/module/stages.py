"""One module in a `SequentialModule`, and how a batch is handed to it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..batch.normalise import Batch
from ..errors import ShapeError
from ..io import DataDesc
from .base_module import BaseModule
from .joining import Joined, refilled
from .python_module import PythonModule


@dataclass
class Stage:
    module: BaseModule
    take_labels: bool = False
    auto_wiring: bool = False
    got_list: bool = False
    """Whether the last batch reached it as a list, with an element for each of its devices."""

    def wired(self, descs: Sequence[DataDesc]) -> list[DataDesc]:
        """The inputs that the stage gets, under the names that it is to bind."""
        names = self.module.data_names
        if not self.auto_wiring:
            if sorted(given := [desc.name for desc in descs]) != sorted(names):
                raise ShapeError(
                    f"a module with the data_names {names} would be given {given}. Rename them, "
                    "or add it with auto_wiring=True to match them by position."
                )
            return list(descs)
        if len(names) != len(descs):
            raise ShapeError(f"cannot wire {[d.name for d in descs]} to the data_names {names}")
        return [DataDesc(n, d.shape, d.dtype, d.layout) for n, d in zip(names, descs, strict=True)]

    def output_descs(self) -> list[DataDesc]:
        """The bound outputs, each with the layout that says where its rows are."""
        axes = map(self.module._output_axis, range(len(self.module.output_names)))
        return [
            DataDesc(name, shape, layout="T" * axis + "N" if axis else "NCHW")
            for (name, shape, *_), axis in zip(self.module.output_shapes, axes, strict=True)
        ]

    def forward(
        self, batch: Batch, joined: Joined, before: Stage | None, is_train: bool | None
    ) -> None:
        """Run on the outputs of the stage `before`, or as the first, on the data of `batch`.

        A list stays one for as long as each stage has a device for each of its elements.
        """
        parts = self.module._parts()
        has_devices = bool(parts) and len(parts[0]._context) == len(batch.shards)
        shards = None
        if batch.pre_sliced and before is None and parts:
            shards = [part.data for part in batch.shards]
        elif has_devices and before is not None and before.got_list:
            shards = before._shards(joined)

        if shards is not None:
            given: Any = [
                self._batch(part, data, part.labels, part.pad)
                for part, data in zip(batch.shards, shards, strict=True)
            ]
        else:
            first, labels = batch.shards[0], batch.labels
            if batch.pre_sliced or not parts:
                labels = joined.labels(labels, batch.pre_sliced) if self.take_labels else ()
            if before is None:
                data, pad = first.data if parts else joined.data(batch), joined.pad
            else:
                data = before.module.get_outputs()
                pad = joined.pad * joined.matches(data[0], before.module._output_axis(0))
            given = self._batch(first, data, labels, pad)
        self.module.forward(given, is_train=is_train)
        self.got_list = shards is not None
        if isinstance(self.module, PythonModule):
            self.module._joined = joined

    def update_metric(self, metric: Any, labels: Any, pre_sliced: bool, joined: Joined) -> None:
        if pre_sliced and self.got_list:
            self.module.update_metric(metric, labels, pre_sliced=True)
            return
        if pre_sliced:
            labels = joined.labels(labels, pre_sliced)
        if self.knows_padding(joined) or isinstance(self.module, PythonModule):
            self.module.update_metric(metric, labels)
        else:
            joined.score(metric, labels, self.module)

    def knows_padding(self, joined: Joined) -> bool:
        """Whether the module can tell, by itself, which of its rows are padding."""
        if joined.has_inner_padding:
            return self.got_list
        return not joined.pad or bool(self.module._parts())

    def _shards(self, joined: Joined) -> list[Sequence[Any]] | None:
        """Each device's outputs, unless their rows are no longer those of its batch."""
        outputs = self.module.get_outputs(merge_multi_context=False)
        for output, arrays in enumerate(outputs):
            axis = self.module._output_axis(output)
            if [array.shape[axis] for array in arrays] != joined.rows:
                return None
        return list(zip(*outputs, strict=True))

    def _batch(self, part: Any, data: Sequence[Any], labels: Sequence[Any], pad: int) -> Any:
        batch = refilled(part, data, labels if self.take_labels else (), pad)
        batch.provide_data = _described(self.module.data_shapes, batch.data)
        batch.provide_label = _described(self.module.label_shapes, batch.label)
        return batch


def _described(bound: Any, arrays: Sequence[Any] | None) -> list[DataDesc] | None:
    if not (bound and arrays):
        return None
    return [
        DataDesc(desc[0], getattr(array, "shape", ()), layout=getattr(desc, "layout", "NCHW"))
        for desc, array in zip(bound, arrays, strict=False)
    ]
