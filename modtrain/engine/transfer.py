"""Copying a batch into the buffers of its devices, without waiting for a GPU."""

import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

import numpy as np
import torch
from torch import Tensor

from .. import _cuda

# Up to this many bytes, a copy is too short to be worth a stream or a thread of its own.
_SMALL = 2**16

# Each staging thread copies about this many bytes at a time.
_PIECE = 2**22


def fill(pairs: Iterable[tuple[Tensor, Tensor]], *, handed_over: bool = False) -> None:
    """Copy the second tensor of each pair into the first, changing type and layout.

    The sources may be overwritten once this returns, unless they are `handed_over`: those that
    are pinned are then uploaded from where they lie.
    """
    uploads = []
    for buffer, source in pairs:
        if source.ndim != buffer.ndim:
            source = source.reshape(buffer.shape)
        if source.is_cuda:
            buffer.copy_(source)
            _cuda.keep_alive(source, source.device)
        elif not buffer.is_cuda:
            buffer.copy_(source)
        elif source.nbytes <= _SMALL:
            buffer.copy_(_cuda.pinned_like(buffer, buffer.device).copy_(source), non_blocking=True)
        else:
            uploads.append(_Upload(buffer, source, handed_over))
    for upload in uploads:
        upload.finish()


class _Upload:
    """A large copy from the host. Threads stage it in pinned memory, beside the other GPUs'."""

    def __init__(self, buffer: Tensor, source: Tensor, handed_over: bool) -> None:
        self._buffer, self._pinned = buffer, source
        self._staging: list[Future[None]] = []
        if handed_over and source.is_pinned():
            return
        # What is sent is the narrower type: bytes of pixels, or NumPy's doubles as floats.
        dtype = min(source.dtype, buffer.dtype, key=lambda each: each.itemsize)
        self._pinned = _cuda.pinned_like(source, buffer.device, dtype)
        if torch.bfloat16 in (source.dtype, dtype):
            self._pinned.copy_(source)
            return
        # NumPy keeps to the calling thread, where torch would start a team for each.
        count = min(len(source), -(-source.nbytes // _PIECE))
        pieces = (np.array_split(each.numpy(), count) for each in (self._pinned, source))
        for target, values in zip(*pieces, strict=True):
            self._staging.append(_threads().submit(np.copyto, target, values, "unsafe"))

    def finish(self) -> None:
        """Queue the copy, to run beside the step that the GPU is still at."""
        for piece in self._staging:
            piece.result()
        device = self._buffer.device
        (sent,) = _cuda.on_copy_stream(device, lambda: [self._pinned.to(device, non_blocking=True)])
        self._buffer.copy_(sent)
        _cuda.keep_alive(self._pinned, device)


@cache
def _threads() -> ThreadPoolExecutor:
    # More would not find more bandwidth.
    return ThreadPoolExecutor(min(8, os.cpu_count() or 1), "modtrain-staging")
