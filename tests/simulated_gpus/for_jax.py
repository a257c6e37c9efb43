"""JAX's GPUs. Of its CPU devices, the first half stay what they are, and the rest stand in."""

import os

import jax
import jax.dlpack
import torch

from . import memory
from .machine import MOST_GPUS, machine, thread
from .streams import Stream, current_stream

_COUNT = 4
_STREAMS = [Stream.made_by_a_library(gpu) for gpu in range(MOST_GPUS)]
_all_devices, _from_dlpack = jax.local_devices, torch.from_dlpack
_numpy = torch._C.TensorBase.numpy


def install():
    os.environ["JAX_NUM_CPU_DEVICES"] = str(2 * _COUNT)
    jax.config.update("jax_num_cpu_devices", 2 * _COUNT)
    jax.local_devices, jax.devices = _devices, lambda backend=None: _devices(backend=backend)
    jax.Device.local_hardware_id = property(lambda device: device.id % _COUNT)
    jax.Device.memory_stats = lambda device: {"peak_bytes_in_use": 0}
    jax.dlpack.from_dlpack, torch.from_dlpack = _to_jax, _to_torch


def _devices(process_index=None, backend=None):
    devices = _all_devices(backend="cpu")
    return devices[_COUNT:][: machine.count] if backend == "gpu" else devices[:_COUNT]


def _to_jax(tensor):
    stream = _STREAMS[gpu := memory.gpu_of(tensor)]
    tensor.__dlpack__(stream=stream.cuda_stream)  # PyTorch's own checks, and its event.
    memory.use(stream, read=[tensor])
    with thread.having(is_simulating=True), torch._C.DisableTorchFunction():
        if tensor.dtype is torch.bfloat16:  # NumPy has no such type of its own.
            values = _numpy(tensor.view(torch.int16)).view(jax.numpy.bfloat16).copy()
        else:
            values = _numpy(tensor).copy()
    return jax.device_put(values, _devices(backend="gpu")[gpu])


def _to_torch(array, **options):
    tensor = _from_dlpack(array, **options)
    if not isinstance(array, jax.Array) or array.device.id < _COUNT:
        return tensor
    stream = _STREAMS[array.device.id - _COUNT]
    current_stream(stream.gpu).wait_stream(stream)
    return memory.place(tensor, stream.gpu, home=stream)
