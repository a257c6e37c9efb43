"""A batch's memory on the host, and its transfer to the devices."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from ... import _cuda
from ...batch.data_batch import DataBatch, DataDesc
from ...batch.rows import split_rows
from ...context import Context, torch_device
from ...ndarray import NDArray
from .loader import HostBuffers, StagedBatch
from .normaliser import Normaliser

_MAX_SPARE = 2


class DeviceTransfer:
    """Allocates batches on the host, and later cuts each into a shard for each context.

    For the CPU, the loader's threads normalise. With a GPU among the contexts, the pixels stay
    uint8 in pinned memory, and each GPU copies and normalises its rows on a side stream, while
    its main stream is still at work on earlier batches.

    Only the thread that asks for batches calls CUDA, so no call can break into a graph's capture.
    """

    def __init__(
        self,
        contexts: Sequence[Context],
        normaliser: Normaliser,
        data: DataDesc,
        label: DataDesc,
        *,
        as_floats: bool = False,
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
        dtype = normaliser.dtype if self._gpu is None or as_floats else np.uint8
        self._buffers: list[tuple[tuple[int, ...], type[np.generic]]] = [
            ((size, height, width, channels), dtype),
            (label.shape, np.float32),
            ((size, 2), np.float32),
        ]
        self._pools = [BufferPool(*buffer) for buffer in self._buffers]

    def allocate(self) -> HostBuffers:
        if (gpu := self._gpu or self.pins_for) is None:
            return HostBuffers(*(torch.from_numpy(pool.take()) for pool in self._pools))
        types = (getattr(torch, np.dtype(dtype).name) for _, dtype in self._buffers)
        shapes = (shape for shape, _ in self._buffers)
        return HostBuffers(*map(partial(_cuda.pinned_empty, device=gpu), shapes, types))

    def shards(self, batch: StagedBatch) -> list[DataBatch]:
        shards, start, pads = [], 0, batch.rebalance(self._rows)
        for index, (context, pad) in enumerate(zip(self._contexts, pads, strict=True)):
            rows = slice(start, start := start + self._rows[index])
            images, labels = self._send(HostBuffers(*(b[rows] for b in batch.buffers)), index)
            data, label = NDArray(images.permute(0, 3, 1, 2), context), NDArray(labels, context)
            shards.append(DataBatch([data], [label], pad, batch.ids[rows]))
        return shards

    def look_ahead(self, batch: StagedBatch | None) -> None:
        """Told of the batch that comes next, if that is ready."""

    def _send(self, shard: HostBuffers, index: int) -> Sequence[torch.Tensor]:
        device = self._devices[index]

        def upload() -> list[torch.Tensor]:
            pixels, labels, lighting = (each.to(device, non_blocking=True) for each in shard)
            return [self._normaliser.on_device(pixels, lighting, self._constants[device]), labels]

        return shard[:2] if self._gpu is None else _cuda.on_copy_stream(device, upload)


class BufferPool:
    """Uninitialised arrays of one shape and type, reused once nothing refers to them.

    The system clears new memory as it is first touched, which costs as much as normalising does.
    """

    def __init__(self, shape: tuple[int, ...], dtype: type[np.generic]) -> None:
        self._shape, self._dtype = shape, dtype
        self._spare: deque[np.ndarray] = deque(maxlen=_MAX_SPARE)

    def take(self) -> np.ndarray:
        """An array that is the caller's for as long as it, or any view of it, is alive."""
        # NumPy asks for huge pages, which are much cheaper to touch than torch's.
        memory = self._spare.pop() if self._spare else np.empty(self._shape, self._dtype)
        # Through a memoryview, or views would refer to `memory` and not keep `view` alive.
        view = np.asarray(memory.data)
        weakref.finalize(view, self._spare.append, memory)
        return view
