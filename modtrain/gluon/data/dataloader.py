"""Batches from a dataset. Worker processes are PyTorch's."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch

from ... import ndarray
from ..._validation import whole_number
from ...errors import ShapeError
from ...ndarray import NDArray
from ...ndarray.interop import as_tensor
from ...ndarray.tape import Scope
from .sampler import BatchSampler, RandomSampler, SequentialSampler


def default_batchify_fn(data: Sequence[Any]) -> Any:
    """Samples stacked into an array in their own type; or for tuples, a list with one a part."""
    if isinstance(data[0], tuple):
        return [default_batchify_fn(parts) for parts in zip(*data, strict=True)]
    if len(shapes := {np.shape(sample) for sample in data}) > 1:
        raise ShapeError(
            f"samples of the shapes {sorted(shapes)[:4]} do not make one batch. Resize or pad them "
            "in a transform, or pass a batchify_fn."
        )
    if isinstance(data[0], NDArray):
        return NDArray(torch.stack(list(map(as_tensor, data))), data[0].context)
    values = np.asarray(data)
    return ndarray.array(values, dtype=values.dtype)


default_mp_batchify_fn = default_batchify_fn


class DataLoader:
    """Gives one epoch of batches each time that it is iterated over.

    Args:
        dataset: anything with `__getitem__` and `__len__`.
        batch_size, last_batch: as for a `BatchSampler`, whose default is to keep a short batch.
        shuffle, sampler: the order of the samples. Give at most one.
        batch_sampler: the positions of each batch, in the place of those four.
        batchify_fn: makes a batch of a list of samples; by default, by stacking.
        num_workers: how many processes read ahead, or with `thread_pool`, threads.
        prefetch: how many batches they read ahead, by default two each.
        timeout: how many seconds to wait for a batch of theirs.
        pin_memory, pin_device_id, auto_reload: have no effect.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        shuffle: bool = False,
        sampler: Any = None,
        last_batch: str | None = None,
        batch_sampler: Any = None,
        batchify_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        pin_memory: bool = False,
        pin_device_id: int = 0,
        prefetch: int | None = None,
        thread_pool: bool = False,
        timeout: float = 120,
        auto_reload: bool = False,
    ) -> None:
        if batch_sampler is None:
            if batch_size is None or (shuffle and sampler is not None):
                raise ValueError(
                    "DataLoader needs a batch_size, and shuffle or a sampler, not both"
                )
            if sampler is None:
                sampler = (RandomSampler if shuffle else SequentialSampler)(len(dataset))
            batch_sampler = BatchSampler(sampler, batch_size, last_batch or "keep")
        elif shuffle or any(each is not None for each in (batch_size, sampler, last_batch)):
            raise ValueError("batch_sampler replaces batch_size, shuffle, sampler and last_batch")
        self._dataset, self._batch_sampler = dataset, batch_sampler
        self._batchify_fn = batchify_fn or default_batchify_fn
        self._num_workers = max(whole_number("num_workers", num_workers, -1), 0)
        self._prefetch = max(prefetch or 2 * self._num_workers, self._num_workers)
        self._thread_pool, self._timeout, self._pin_memory = thread_pool, timeout, pin_memory

    def __len__(self) -> int:
        return len(self._batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        batches = _Batches(self._dataset, self._batchify_fn)
        if not self._num_workers:
            return map(batches.__getitem__, self._batch_sampler)
        return self._on_threads(batches) if self._thread_pool else self._in_processes(batches)

    def _in_processes(self, batches: "_Batches") -> Iterator[Any]:
        loader = torch.utils.data.DataLoader(
            batches,
            batch_size=None,
            sampler=iter(self._batch_sampler),
            collate_fn=_packed,
            num_workers=self._num_workers,
            prefetch_factor=self._prefetch // self._num_workers,
            timeout=self._timeout,
        )
        return map(_unpacked, loader)

    def _on_threads(self, batches: "_Batches") -> Iterator[Any]:
        pending = deque[Future[Any]]()
        with ThreadPoolExecutor(self._num_workers) as pool:
            for positions in self._batch_sampler:
                pending.append(pool.submit(batches.__getitem__, positions))
                if len(pending) > self._prefetch:
                    yield pending.popleft().result(self._timeout)
            while pending:
                yield pending.popleft().result(self._timeout)


class _Batches(torch.utils.data.Dataset[Any]):
    def __init__(self, dataset: Any, batchify: Callable[[list[Any]], Any]) -> None:
        self._dataset, self._batchify = dataset, batchify

    def __getitem__(self, positions: Sequence[Any]) -> Any:
        with Scope(False):
            return self._batchify([self._dataset[position] for position in positions])


class _Shared(NamedTuple):
    """An array on its way from a worker: as a tensor, it goes through shared memory."""

    tensor: torch.Tensor


def _packed(batch: Any) -> Any:
    if type(batch) in (list, tuple):
        return type(batch)(map(_packed, batch))
    return _Shared(as_tensor(batch)) if isinstance(batch, NDArray) else batch


def _unpacked(batch: Any) -> Any:
    if type(batch) in (list, tuple):
        return type(batch)(map(_unpacked, batch))
    return NDArray(batch.tensor) if isinstance(batch, _Shared) else batch
