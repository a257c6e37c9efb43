"""DALI's GPUs. A pipeline runs on the CPU, and what it was to leave on a GPU is then put there."""

import copy
import ctypes
import inspect
from functools import wraps

import numpy as np
import torch
from nvidia import dali
from nvidia.dali.data_node import DataNode

from . import memory
from .machine import gpu_index, machine, thread
from .streams import Stream, host, on_stream, stream_of_handle, wait


class TensorGPU:
    """An output. Its `buffer` is DALI's, and a later run fills it again."""

    def __init__(self, on_cpu, buffer, stream):
        self._on_cpu, self._buffer, self._stream = on_cpu, buffer, stream
        self.dtype, self.shape = on_cpu.dtype, on_cpu.shape

    def as_cpu(self):
        return self._on_cpu

    def copy_to_external(self, address, handle, non_blocking=False):
        stream = stream_of_handle(handle.value, self._stream.gpu)
        stream.wait_stream(self._stream)
        memory.use(stream, read=[self._buffer])
        span = address.value, address.value + self._buffer.nbytes
        memory.allocation_at(address.value).use(stream, span, writes=True)
        machine.launches[stream.gpu, "dali.copy"] += 1
        ctypes.memmove(address, self._buffer.data_ptr(), self._buffer.nbytes)
        self._stream.wait_stream(stream)
        if not non_blocking:
            wait("DALI's copy", stream.clock)

    def __dlpack_device__(self):
        return self._buffer.__dlpack_device__()

    def __dlpack__(self, **options):
        with torch.cuda.device(self._stream.gpu), on_stream(self._stream):
            return self._buffer.__dlpack__(**options)


class TensorListGPU(TensorGPU):
    def __len__(self):
        return len(self._on_cpu)

    def __getitem__(self, row):
        sample, stream = self._on_cpu[row], self._stream
        buffer = memory.place(torch.tensor(np.array(sample)), stream.gpu, home=stream)
        return TensorGPU(sample, buffer, stream)

    def as_tensor(self):
        return TensorGPU(self._on_cpu.as_tensor(), self._buffer, self._stream)


def install():
    _wrap_operators(dali.fn)
    DataNode.gpu = lambda node: _marked(copy.copy(node))
    dali.tensors.TensorGPU, dali.tensors.TensorListGPU = TensorGPU, TensorListGPU
    pipeline = dali.Pipeline
    pipeline.__init__ = _without_a_gpu(pipeline.__init__)
    pipeline.set_outputs = _noting_gpu_outputs(pipeline.set_outputs)
    pipeline.device_id = property(lambda self: self.simulated_stream and self.simulated_stream.gpu)
    for name in ("share_outputs", "outputs"):
        setattr(pipeline, name, _with_gpu_outputs(getattr(pipeline, name)))


def _wrap_operators(module):
    for name, member in list(vars(module).items()):
        if inspect.ismodule(member) and member.__name__.startswith(f"{module.__name__}."):
            _wrap_operators(member)
        elif inspect.isfunction(member) and not name.startswith("_"):
            setattr(module, name, _on_the_cpu(member))


def _on_the_cpu(operator):
    @wraps(operator)
    def run(*args, **kwargs):
        if kwargs.get("device") not in ("gpu", "mixed"):
            return operator(*args, **kwargs)
        nodes = operator(*args, **kwargs | {"device": "cpu"})
        return _marked(nodes) if isinstance(nodes, DataNode) else list(map(_marked, nodes))

    return run


def _marked(node):
    node.is_on_gpu = True
    return node


def _is_on_gpu(node):
    inputs = getattr(getattr(node, "source", None), "inputs", ())
    return hasattr(node, "is_on_gpu") or any(map(_is_on_gpu, inputs))


def _without_a_gpu(start):
    signature = inspect.signature(start)

    @wraps(start)
    def run(self, *args, **kwargs):
        given = signature.bind(self, *args, **kwargs)
        gpu, given.arguments["device_id"] = given.arguments.get("device_id"), None
        is_on_gpu = gpu is not None and gpu >= 0
        self.simulated_stream = Stream.made_by_a_library(gpu_index(gpu)) if is_on_gpu else None
        self.simulated_buffers = {}
        start(*given.args, **given.kwargs)

    run.__signature__ = signature  # `pipeline_def` reads it.
    return run


def _noting_gpu_outputs(set_outputs):
    def run(self, *nodes):
        self.simulated_buffers = {i: None for i, node in enumerate(nodes) if _is_on_gpu(node)}
        set_outputs(self, *nodes)

    return run


def _with_gpu_outputs(outputs):
    def run(self, *args, **kwargs):
        found, buffers = list(outputs(self, *args, **kwargs)), self.simulated_buffers
        for position, before in buffers.items():
            stream, values = self.simulated_stream, torch.tensor(_stacked(found[position]))
            if before is None or before.shape != values.shape:
                before = buffers[position] = memory.place(values.clone(), stream.gpu, home=stream)
            memory.use(stream, written=[before])
            with thread.having(is_simulating=True):
                before.copy_(values)
            host.join(stream.clock)  # DALI hands over only what it has finished.
            found[position] = TensorListGPU(found[position], before, stream)
        return tuple(found)

    return run


def _stacked(samples):
    """Samples of several shapes make no array, and nobody copies them."""
    arrays = [np.array(sample) for sample in samples]
    return np.stack(arrays) if len({array.shape for array in arrays}) == 1 else np.empty(0)
