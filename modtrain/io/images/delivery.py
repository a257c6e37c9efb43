"""Handing a batch to the devices."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from ... import _cuda
from ...batch.data_batch import DataBatch, DataDesc
from ...batch.split import split_rows
from ...context import Context, torch_device
from ...ndarray import NDArray
from .batching import Buffers, Staged
from .normaliser import Normaliser
from .recycling import Recycler


class Delivery:
    """Allocates batches on the host, and later cuts each into a shard for each context.

    For the CPU, the loader's threads normalise. With a GPU among the contexts, the pixels stay
    uint8 in pinned memory, and each GPU copies and normalises its rows on a side stream, while
    its main stream is still at work on earlier batches.

    Only the thread that asks for batches calls CUDA, so no call can break into a graph's capture.
    """

    def __init__(
        self, contexts: Sequence[Context], normaliser: Normaliser, data: DataDesc, label: DataDesc
    ) -> None:
        self._contexts, self._normaliser = contexts, normaliser
        self._rows = split_rows(data.shape[0], (1,) * len(contexts))
        self._devices = [torch_device(context) for context in contexts]
        constants = torch.from_numpy(normaliser.constants)
        self._constants = {device: constants.to(device) for device in self._devices}
        self._gpu = next((device for device in self._devices if device.type == "cuda"), None)
        self.pins_for: torch.device | None = None
        """A GPU to which a module will upload the batches that are made for the CPU."""
        size, channels, height, width = data.shape
        dtype = normaliser.dtype if self._gpu is None else np.uint8
        self._buffers: list[tuple[tuple[int, ...], type[np.generic]]] = [
            ((size, height, width, channels), dtype),
            (label.shape, np.float32),
            ((size, 2), np.float32),
        ]
        self._recyclers = [Recycler(*buffer) for buffer in self._buffers]

    def allocate(self) -> Buffers:
        if (gpu := self._gpu or self.pins_for) is None:
            return Buffers(*(torch.from_numpy(recycler.take()) for recycler in self._recyclers))
        types = (getattr(torch, np.dtype(dtype).name) for _, dtype in self._buffers)
        shapes = (shape for shape, _ in self._buffers)
        return Buffers(*map(partial(_cuda.pinned_empty, device=gpu), shapes, types))

    def shards(self, batch: Staged) -> list[DataBatch]:
        shards, start, pads = [], 0, batch.deal(self._rows)
        for context, device, count, pad in zip(
            self._contexts, self._devices, self._rows, pads, strict=True
        ):
            rows = slice(start, start := start + count)
            images, labels = self._send(Buffers(*(b[rows] for b in batch.buffers)), device)
            data, label = NDArray(images.permute(0, 3, 1, 2), context), NDArray(labels, context)
            shards.append(DataBatch([data], [label], pad, batch.ids[rows]))
        return shards

    def _send(self, shard: Buffers, device: torch.device) -> Sequence[torch.Tensor]:
        def upload() -> list[torch.Tensor]:
            pixels, labels, lighting = (each.to(device, non_blocking=True) for each in shard)
            return [self._normaliser.on_device(pixels, lighting, self._constants[device]), labels]

        return shard[:2] if self._gpu is None else _cuda.on_copy_stream(device, upload)
