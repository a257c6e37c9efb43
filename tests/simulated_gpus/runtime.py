"""Putting the simulated GPUs behind PyTorch's functions, for the rest of the process."""

import gc
import threading
from types import SimpleNamespace

import torch

from . import compiler, graphs, kernels, libraries, memory, nccl, streams, tensors
from .kernels import generators
from .machine import gpu_index, machine, thread


def install():
    machine.is_installed = True
    faces = {torch.Tensor: tensors.MEMBERS, torch.cuda: _CUDA, torch.accelerator: _ACCELERATOR}
    compiler.install(faces | _autocast_on_the_cpu())
    torch.backends.cuda.is_built = lambda: True
    torch.backends.cudnn.is_acceptable = lambda tensor: False  # Or an RNN would start CUDA.
    torch._C._from_dlpack = tensors.from_capsule
    torch._C._cuda_clearCublasWorkspaces = kernels.blas_workspaces.clear
    variable = torch.autograd.Variable
    variable._execution_engine = tensors.AutogradEngine(variable._execution_engine)
    _observe_every_thread()
    nccl.install()
    libraries.install()


def finish():
    """End a test: let all work finish, and give its faults."""
    memory.uploads.check()
    streams.host.join(streams.all_work())
    memory.uploads.check()
    streams.SyncDebug.set("default")
    libraries.forget()
    thread.gpu, thread.streams = 0, {}
    return machine.faults


def set_memory(free):
    """Leave this many bytes free on each GPU, beside what earlier tests have left there."""
    gc.collect()
    machine.memory = free + max(map(memory.reserved, range(machine.count)))


def _set_device(device):
    thread.gpu = gpu_index(device)
    machine.touched.add(thread.gpu)


class _Device:
    def __init__(self, device):
        self._gpu = gpu_index(device)

    def __enter__(self):
        self._before = thread.gpu
        _set_device(self._gpu)

    def __exit__(self, *error):
        thread.gpu = self._before  # PyTorch takes care not to start a context on the way back.


def _memory_info(device=None):
    machine.touched.add(gpu := gpu_index(device))
    return machine.memory - memory.reserved(gpu), machine.memory


def _properties(device=None):
    return SimpleNamespace(name="a simulated GPU", major=9, minor=0, total_memory=machine.memory)


class _Generator:
    """A GPU's, which draws other numbers from a seed than the CPU's does."""

    def __init__(self, gpu):
        self._generator = generators[gpu]

    def manual_seed(self, seed):
        # The CPU's algorithm keeps only 32 bits of a seed, and a GPU's all 64.
        self._generator.manual_seed(hash((seed, 1)) % 2**32)


_GENERATORS = tuple(map(_Generator, range(len(generators))))


def _seed_all(seed):
    for generator in _GENERATORS:
        generator.manual_seed(seed)


def _autocast_on_the_cpu():
    start, is_enabled = torch.autocast.__init__, torch.is_autocast_enabled
    return {
        torch.autocast: {
            "__init__": lambda self, device_type, *a, **k: start(self, "cpu", *a, **k)
        },
        torch: {"is_autocast_enabled": lambda device_type="cpu": is_enabled("cpu")},
    }


def _observe_every_thread():
    """PyTorch's modes belong to a thread."""
    run = threading.Thread._bootstrap_inner

    def observed(self):

        with tensors.Placement(), kernels.Kernels():
            run(self)

    threading.Thread._bootstrap_inner = observed
    # torch 2.6 crashes on a mode that nobody else holds.
    machine.modes = tensors.Placement().__enter__(), kernels.Kernels().__enter__()


_CUDA = {
    "is_available": lambda: True,
    "is_initialized": lambda: True,
    "init": lambda: None,
    "_lazy_call": lambda function, **kind: function(),
    "device_count": lambda: machine.count,
    "current_device": lambda: thread.gpu,
    "set_device": _set_device,
    "device": _Device,
    "get_device_properties": _properties,
    "get_device_name": lambda device=None: _properties().name,
    "is_bf16_supported": lambda including_emulation=True: True,
    "Stream": streams.Stream,
    "ExternalStream": streams.stream_of_handle,
    "Event": streams.Event,
    "stream": streams.on_stream,
    "set_stream": streams.set_stream,
    "current_stream": streams.current_stream,
    "default_stream": streams.default_stream,
    "synchronize": streams.synchronize,
    "set_sync_debug_mode": streams.SyncDebug.set,
    "get_sync_debug_mode": lambda: streams.SyncDebug.mode,
    "_sleep": lambda cycles: None,
    "CUDAGraph": graphs.CUDAGraph,
    "graph": graphs.graph,
    "is_current_stream_capturing": lambda: thread.capture is not None,
    "mem_get_info": _memory_info,
    "memory_allocated": lambda device=None: memory.allocated(gpu_index(device)),
    "memory_reserved": lambda device=None: memory.reserved(gpu_index(device)),
    "max_memory_reserved": lambda device=None: memory.reserved(gpu_index(device)),
    "reset_peak_memory_stats": lambda device=None: None,
    "empty_cache": lambda: None,
    "default_generators": _GENERATORS,
    "manual_seed": lambda seed: _GENERATORS[thread.gpu].manual_seed(seed),
    "manual_seed_all": _seed_all,
    "get_rng_state": lambda device=None: generators[gpu_index(device)].get_state(),
    "get_rng_state_all": lambda: [each.get_state() for each in generators[: machine.count]],
    "set_rng_state": lambda state, device=None: generators[gpu_index(device)].set_state(state),
}

# What `DataLoader` and the optimizers ask.
_ACCELERATOR = {
    "is_available": lambda: True,
    "current_accelerator": lambda check_available=False: torch.device("cuda"),
    "current_device_index": lambda: thread.gpu,
    "set_device_index": _set_device,
    "current_stream": streams.current_stream,
}
