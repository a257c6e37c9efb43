"""Where a storage lies, who may still be using it, and how full each GPU is."""

import weakref
from collections import Counter

import torch

from .machine import machine, site, thread
from .streams import after_each_wait, current_stream, host

in_use = Counter()
"""The bytes on each GPU, less those in the graphs' pools."""

_allocations = weakref.WeakSet()
_pinned = weakref.WeakSet()
_pools = weakref.WeakSet()


class Pool:
    """The memory of some graphs. It stays at its peak for as long as any of them lives."""

    def __init__(self, gpu):
        self.gpu, self.live, self.size = gpu, 0, 0
        _pools.add(self)


class Allocation:
    """The memory of a storage: on `gpu`, or pinned on the host if that is None."""

    def __init__(self, storage, gpu, home=None):
        self.gpu, self.size, self.storage = gpu, storage.nbytes(), weakref.ref(storage)
        self.start = storage.data_ptr()
        self.home = None if gpu is None else home or current_stream(gpu)
        """The stream on which the allocator hands it out again, as soon as it is freed."""
        self.recorded = set()
        self.pool = thread.capture.pool() if gpu is not None and thread.capture else None
        self._is_computed = self.pool is None
        self._uses = {}
        (_pinned if gpu is None else _allocations).add(self)
        self._count(self.size)
        if gpu is not None and reserved(gpu) > machine.memory:
            raise torch.OutOfMemoryError(f"CUDA out of memory on GPU {gpu}")

    def use(self, stream, span, *, writes):
        """The last kernel of `stream`, or the host if that is None, uses the bytes in `span`."""
        self._is_computed |= writes
        if not self._is_computed:
            machine.fault("a read of what a graph was to compute, before any replay")
        clock = host if stream is None else stream.clock
        for other, uses in list(self._uses.items()):
            if other is stream:
                continue
            for (start, end, wrote), (tick, where) in list(uses.items()):
                if clock.has_seen(other, tick):
                    if host.has_seen(other, tick):
                        uses.pop((start, end, wrote), None)
                elif (writes or wrote) and start < span[1] and span[0] < end:
                    machine.fault(f"a race with the {'write' if wrote else 'read'} at {where}")
        if stream is not None:
            self._uses.setdefault(stream, {})[(*span, writes)] = stream.clock[stream], site()

    def __del__(self):
        self._count(-self.size)
        if self.home is None or self.pool is not None:
            return
        for stream, uses in self._uses.items():
            for tick, where in uses.values() if stream not in self.recorded else ():
                if not (self.home.clock.has_seen(stream, tick) or host.has_seen(stream, tick)):
                    machine.fault(f"memory was freed under the kernel from {where}")

    def _count(self, size):
        if self.pool is not None:
            self.pool.live += size
            self.pool.size = max(self.pool.size, self.pool.live)
        elif self.gpu is not None:
            in_use[self.gpu] += size


def pools_on(gpu):
    return [pool for pool in _pools if pool.gpu == gpu]


def allocated(gpu):
    return in_use[gpu] + sum(pool.live for pool in pools_on(gpu))


def reserved(gpu):
    return in_use[gpu] + sum(pool.size for pool in pools_on(gpu))


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def allocation_of(tensor):
    """None for a tensor in the host's ordinary memory."""
    try:
        return getattr(storage_of(tensor), "allocation", None)
    except (RuntimeError, ValueError):  # Such as a lazy parameter, which has no storage yet.
        return None


def allocation_at(address, among=_allocations):
    return next((each for each in list(among) if 0 <= address - each.start < each.size), None)


def pinned_at(address):
    return allocation_at(address, _pinned)


def gpu_of(tensor):
    return allocation.gpu if (allocation := allocation_of(tensor)) else None


def is_pinned(tensor):
    return (allocation := allocation_of(tensor)) is not None and allocation.gpu is None


def place(tensor, gpu, home=None):
    """Put a new tensor on `gpu`, or with None, in pinned memory."""
    storage = storage_of(tensor)
    storage.allocation = Allocation(storage, gpu, home)
    return tensor


def span_of(tensor):
    """The addresses of its first byte, and of the one after its last."""
    with torch._C.DisableTorchFunction():
        if tensor.is_sparse or not tensor.numel():
            return 0, 0
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        last = sum((size - 1) * stride for size, stride in axes)
        return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def use(stream, read=(), written=()):
    """Queue a kernel on `stream` that uses these tensors; with None, the host uses them now."""
    if stream is not None:
        stream.tick()
    for tensors, writes in ((read, False), (written, True)):
        for tensor in tensors:
            if allocation := allocation_of(tensor):
                allocation.use(stream, span_of(tensor), writes=writes)


class Uploads:
    """Copies out of pinned memory that may not have run. NumPy writes unseen, so values tell."""

    def __init__(self):
        self._in_flight = []
        after_each_wait.append(self.check)

    def add(self, source, stream):
        pending = allocation_of(source).storage, stream, stream.clock[stream], site()
        self._in_flight.append((*pending, source.storage_offset(), source.stride(), source.clone()))
        # PyTorch holds pinned memory back only for the copies of its own tensors, not of NumPy's.
        if (owner := pending[0]()) is not storage_of(source):
            weakref.finalize(owner, self._freed, *pending[1:])

    def _freed(self, stream, tick, where):
        if not host.has_seen(stream, tick):
            machine.fault(f"pinned memory was freed under the copy from {where}")

    def check(self):
        in_flight, self._in_flight = self._in_flight, []
        with thread.having(is_simulating=True), torch._C.DisableTorchFunction():
            for upload in in_flight:
                storage, stream, tick, where, offset, strides, sent = upload
                if (storage := storage()) is None:
                    continue
                now = sent.new_empty(0).set_(storage, offset, sent.shape, strides)
                if not now.isclose(sent, 0, 0, equal_nan=True).all():
                    machine.fault(f"a race: pinned memory changed under the copy from {where}")
                elif not host.has_seen(stream, tick):
                    self._in_flight.append(upload)


uploads = Uploads()
