"""MXNet's GPUs. Its executors run on the CPU, and it uses lent memory on a stream of its own.

DLPack passes no event between MXNet 1.9 and PyTorch, so only a wait of the host orders their work.
"""

import ctypes

import mxnet
import torch
from mxnet.ndarray import ndarray, register

from . import memory
from .machine import MOST_GPUS, machine, thread
from .streams import Stream, host, wait

_STREAMS = [Stream.made_by_a_library(gpu) for gpu in range(MOST_GPUS)]
_NDArray, _Executor = mxnet.nd.NDArray, mxnet.executor.Executor
_real_context = _NDArray.context.fget

_on_gpu = {}
"""By an array's handle: the array, so that the handle stays its own, and a tensor on its memory."""

_bound = {}
"""Likewise for the arrays that `simple_bind` has made, with the context that it was given."""


def install():
    is_enabled = mxnet.runtime.Features.is_enabled
    mxnet.runtime.Features.is_enabled = lambda self, name: name == "CUDA" or is_enabled(self, name)
    mxnet.context.num_gpus = lambda: machine.count
    for name in ("simple_bind", "bind"):
        setattr(mxnet.sym.Symbol, name, _bound_on_the_cpu(getattr(mxnet.sym.Symbol, name)))
    for name in ("forward", "backward"):
        setattr(_Executor, name, _passing_on_its_stream(getattr(_Executor, name)))
    mxnet.nd.from_dlpack = _noting_gpu_arrays(mxnet.nd.from_dlpack)
    _NDArray.reshape = _noting_gpu_arrays(_NDArray.reshape)
    register._imperative_invoke = _on_its_stream(register._imperative_invoke)
    _NDArray.context = property(_context)
    ndarray._new_alloc_handle = _allocating_on_the_cpu(ndarray._new_alloc_handle)
    mxnet.nd.waitall = _waiting(mxnet.nd.waitall)
    for name in ("wait_to_read", "asnumpy", "to_dlpack_for_read"):
        setattr(_NDArray, name, _waiting(getattr(_NDArray, name)))


def forget():
    _on_gpu.clear()
    _bound.clear()


def _context(array):
    if lent := _tensors([array]):
        return mxnet.gpu(memory.gpu_of(lent[0]))
    return _bound.get(array.handle.value, (array, _real_context(array)))[1]


def _allocating_on_the_cpu(allocate):
    return lambda shape, ctx, *others: allocate(shape, mxnet.cpu(ctx.device_id), *others)


def _bound_on_the_cpu(bind):
    """On `cpu(0)`, which is where MXNet finds lent memory."""

    def run(symbol, ctx, *args, **options):
        if ctx.device_type != "gpu":
            return bind(symbol, ctx, *args, **options)
        executor = bind(symbol, mxnet.cpu(), *args, **options)
        for array in (*executor.arg_arrays, *executor.aux_arrays):
            _bound[array.handle.value] = array, ctx
        return executor

    return run


def _passing_on_its_stream(run_pass):
    def run(executor, *args, **options):
        written = [*(executor.grad_arrays or ()), *executor.aux_arrays]
        _use(executor.arg_arrays, written if run_pass.__name__ == "backward" else [])
        return run_pass(executor, *args, **options)

    return run


def _noting_gpu_arrays(make_view):
    def run(source, *args, **kwargs):
        array = make_view(source, *args, **kwargs)
        if isinstance(source, _NDArray) and not _tensors([source]):
            return array
        address = ctypes.c_void_p()
        mxnet.base._LIB.MXNDArrayGetData(array.handle, ctypes.byref(address))
        allocation = memory.allocation_at(address.value or 0)
        if allocation is not None and allocation.gpu is not None:
            start, size = address.value - allocation.start, array.size * array.dtype().itemsize
            with thread.having(is_simulating=True):
                bytes_ = torch.empty(0, dtype=torch.uint8).set_(allocation.storage(), start, [size])
            _on_gpu[array.handle.value] = array, bytes_
        return array

    return run


def _on_its_stream(invoke):
    def run(handle, inputs, keys, values, out, *others):
        _use(inputs, out if isinstance(out, (list, tuple)) else [out])
        values = [str(value).replace("gpu(", "cpu(") for value in values]
        return invoke(handle, inputs, keys, values, out, *others)

    return run


def _use(inputs, outputs):
    read, written = _tensors(inputs), _tensors(outputs)
    for gpu in {memory.gpu_of(tensor) for tensor in read + written}:
        there = ([t for t in each if memory.gpu_of(t) == gpu] for each in (read, written))
        memory.use(_STREAMS[gpu], *there)


def _tensors(arrays):
    handles = (array.handle.value for array in arrays if array is not None)
    return [_on_gpu[handle][1] for handle in handles if handle in _on_gpu]


def _waiting(function):
    def run(*arguments):
        for stream in _STREAMS:
            if not host.has_seen(stream, stream.clock.get(stream, 0)):
                wait("MXNet", stream.clock, is_reported=False)
        return function(*arguments)

    return run
