"""CUDA graphs. A capture computes nothing, and a replay runs its kernels on the same addresses.

A graph keeps no tensor alive. What was allocated during the capture lies in its pool, and a replay
that reaches any other memory after it was freed is a fault.
"""

import weakref
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from . import kernels
from .kernels import tensors_in
from .machine import machine, thread
from .memory import Pool, allocation_of, span_of
from .streams import Stream, current_stream, on_stream, synchronize

_CPU = torch.device("cpu")


class Slot:
    """An allocation as graphs know it. One in a pool stays theirs after its tensors are gone."""

    def __init__(self, allocation):
        self.allocation, self._storage = weakref.ref(allocation), allocation.storage
        self._size, self._is_pooled = allocation.size, allocation.pool is not None
        self._stand_in = None

    @classmethod
    def of(cls, allocation):
        return vars(allocation).setdefault("slot", cls(allocation))

    def start(self):
        if (storage := self._storage()) is not None:
            return storage.data_ptr()
        if not self._is_pooled:
            raise machine.error("CUDA error: a graph uses memory that has been freed")
        if self._stand_in is None:
            self._stand_in = torch.UntypedStorage(self._size)
        return self._stand_in.data_ptr()

    def memory(self):
        """A storage that does not own it."""
        return torch._C._construct_storage_from_data_pointer(self.start(), _CPU, self._size)


class Address:
    """Where a tensor lay when it was captured."""

    def __init__(self, tensor):
        self.slot, self.span = Slot.of(allocation_of(tensor)), span_of(tensor)
        self._dtype = tensor.dtype
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        return torch.empty(0, dtype=self._dtype).set_(self.slot.memory(), *self._layout)


class CUDAGraph:
    def __init__(self):
        self.stream = None
        self._calls, self._uses, self._slots = [], {}, {}
        self._bound, self._bound_to = [], None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self.stream = current_stream()
        if self.stream.cuda_stream == 0:
            raise machine.error("CUDA graphs must be captured on a non-default stream")
        self._pool = pool or Pool(self.stream.gpu)
        self._overwritten = []
        self._drawn = kernels.generators[self.stream.gpu].get_state()
        weakref.finalize(self, _destroy, self.stream)
        thread.capture = self

    def before_kernel(self, written):
        older = [tensor for tensor in written if allocation_of(tensor).pool is not self._pool]
        self._overwritten += [(Address(tensor), tensor.clone()) for tensor in older]

    def add(self, op, args, kwargs, results, read, written):
        self._calls.append((op, *tree_map_only(torch.Tensor, _address, (args, kwargs, results))))
        self.note_uses(read, written)

    def note_uses(self, read, written):
        for writes, tensors in enumerate([read, written]):
            for address in (Address(tensor) for tensor in tensors if allocation_of(tensor)):
                self._slots[address.slot] = self._uses[address.slot, address.span, writes] = None

    def capture_end(self):
        """The kernels had to run, to give their shapes. Take that back."""
        thread.capture = None
        with _plainly():
            for address, before in reversed(self._overwritten):
                address.tensor().copy_(before)
        kernels.generators[self.stream.gpu].set_state(self._drawn)
        self._overwritten = None

    def pool(self):
        return self._pool

    def replay(self):
        stream = current_stream(self.stream.gpu)
        stream.tick()
        machine.launches[stream.gpu, "graph"] += 1
        starts = [slot.start() for slot in self._slots]
        for slot, span, writes in sorted(self._uses, key=lambda use: not use[2]):
            if allocation := slot.allocation():
                allocation.use(stream, span, writes=bool(writes))
        with _plainly():
            if starts != self._bound_to:
                self._bound = tree_map_only(Address, Address.tensor, self._calls)
                self._bound_to = starts
            for op, args, kwargs, results in self._bound:
                found = kernels.execute(op, args, kwargs, stream.gpu)
                for result, values in zip(tensors_in(results), tensors_in(found), strict=True):
                    if result.data_ptr() != values.data_ptr():
                        result.copy_(values)


@contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    synchronize()
    with on_stream(stream or Stream()):
        cuda_graph.capture_begin(pool)
        try:
            yield
        finally:
            cuda_graph.capture_end()


def _address(tensor):
    """A number on the host is a constant of the graph."""
    return Address(tensor) if allocation_of(tensor) else tensor.clone()


def _destroy(stream):
    if thread.capture is not None:
        machine.fault("CUDA error: a graph was destroyed while another was being captured")
    kernels.blas_workspaces.pop(stream, None)  # As PyTorch does, whichever graphs still use it.


@contextmanager
def _plainly():
    """Kernels, as a GPU runs them: with no autograd, autocast or observer around them."""
    with (
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C._DisableAutocast(),
    ):
        yield
