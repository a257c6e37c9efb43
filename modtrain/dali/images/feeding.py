"""Running each device's pipeline on its rows of a batch, one batch ahead of their use."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch

from ... import _cuda
from ...batch.data_batch import DataBatch, DataDesc
from ...context import Context
from ...errors import ModtrainWarning
from ...io.images.datasets import ImageDataset, locate_errors
from ...io.images.decode import EncodedImage
from ...io.images.loader import HostBuffers, StagedBatch
from ...io.images.normaliser import Normaliser
from ...io.images.to_device import DeviceTransfer
from ..transfer import to_torch
from .inputs import Inputs, SampleInputs

_HOST = torch.device("cpu")


class PipelineTransfer(DeviceTransfer):
    """A batch is staged as each row's `Inputs`, and its pixels are made on the devices.

    The pipelines are built for the first batch. If one fails to set up on a GPU, all run on the
    CPU, and their images are copied.
    """

    def __init__(
        self,
        contexts: Sequence[Context],
        normaliser: Normaliser,
        data: DataDesc,
        label: DataDesc,
        inputs: SampleInputs,
        dataset: ImageDataset,
        threads: int,
    ) -> None:
        super().__init__(contexts, normaliser, data, label)
        self._data, self._label, self._inputs, self._dataset = data, label, inputs, dataset
        self._threads = max(threads // len(contexts), 1)
        self._decodes_on = list(self._devices)
        self._pipelines: dict[int, Any] = {}
        self._running: StagedBatch | None = None
        self._images: list[torch.Tensor] = []
        self._has_worked = False

    def allocate(self) -> HostBuffers:
        rows = self._data.shape[0]
        labels, lighting = np.empty(self._label.shape, np.float32), np.empty((rows, 0), np.float32)
        return HostBuffers(np.empty((rows, 1), object), *map(torch.from_numpy, (labels, lighting)))

    def shards(self, batch: StagedBatch) -> list[DataBatch]:
        try:
            if self._running is not batch:
                self._start(batch)
            with self._in_use() as pipelines:
                self._images = [self._collect(pipelines, n) for n in range(len(self._rows))]
        except Exception as error:
            self._name_the_damaged(batch)
            if self._has_worked or set(self._decodes_on) == {_HOST}:
                raise
            cause = " ".join(str(error).split())  # Whole, as DALI may put a traceback first.
            message = f"decoding on the CPU, as DALI failed to set up on the GPU: {cause}"
            warnings.warn(message, ModtrainWarning, stacklevel=2)
            self._decodes_on = [_HOST] * len(self._rows)
            return self.shards(batch)
        self._has_worked = True
        return super().shards(batch)

    def look_ahead(self, batch: StagedBatch | None) -> None:
        self._images = []
        if batch is not None and len(batch.good_rows):
            self._start(batch)

    def _send(self, shard: HostBuffers, index: int) -> Sequence[torch.Tensor]:
        device = self._devices[index]
        return [_cuda.to_device(each, device) for each in (self._images[index], shard.labels)]

    @contextmanager
    def _in_use(self) -> Iterator[dict[int, Any]]:
        """After an error or Ctrl-C they may be out of step with the labels, and are built anew."""
        pipelines, self._pipelines, self._running = self._pipelines, {}, None
        yield pipelines
        self._pipelines = pipelines

    def _start(self, batch: StagedBatch) -> None:
        if self._running is not None:  # The iterator has moved elsewhere.
            with suppress(RuntimeError), self._in_use() as pipelines:
                for pipeline in pipelines.values():
                    pipeline.share_outputs()
                    pipeline.release_outputs()
        samples = batch.buffers.images[batch.balanced(self._rows)[0], 0]
        with self._in_use() as pipelines:
            for index, own in enumerate(np.split(samples, np.cumsum(self._rows)[:-1])):
                if len(own):
                    pipelines[index] = pipelines.get(index) or self._build(index, own[0])
                    _run(pipelines[index], own)
            self._running = batch

    def _collect(self, pipelines: dict[int, Any], index: int) -> torch.Tensor:
        shape = (self._rows[index], *self._inputs.size, self._inputs.channels)
        if not self._rows[index]:
            return torch.from_numpy(np.empty(shape, self._data.dtype))
        (output,) = pipelines[index].share_outputs()
        images = to_torch(output, shape, self._decodes_on[index], self.pins_for)
        pipelines[index].release_outputs()
        return images

    def _build(self, index: int, sample: Inputs) -> Any:
        from .graph import images

        device = self._decodes_on[index]
        pipeline = images(
            self._inputs,
            self._normaliser,
            sorted(sample),
            "cpu" if device == _HOST else "mixed",
            batch_size=self._rows[index],
            num_threads=self._threads,
            device_id=device.index,
        )
        pipeline.build()
        return pipeline

    def _name_the_damaged(self, batch: StagedBatch) -> None:
        """DALI does not say which file it could not decode."""
        for position in batch.positions[batch.good_rows].tolist():
            encoded = self._dataset.read(position).encoded
            with locate_errors(self._dataset, position):
                EncodedImage(encoded, self._inputs.channels).pixels()


def _run(pipeline: Any, samples: np.ndarray) -> None:
    for name in samples[0]:
        values = [inputs[name] for inputs in samples]
        pipeline.feed_input(name, values if name == "file" else np.stack(values))
    pipeline.schedule_run()
