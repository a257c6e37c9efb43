"""Devices, as MXNet names them."""

from __future__ import annotations

import operator
import re
from contextvars import ContextVar
from typing import Any

import torch

from . import _cuda
from ._optional import is_mxnet
from .errors import DeviceError

__all__ = ["Context", "cpu", "cpu_pinned", "current_context", "gpu", "gpu_memory_info", "num_gpus"]

_TYPE_IDS = {"cpu": 1, "gpu": 2, "cpu_pinned": 3, "cpu_shared": 5}


class Context:
    """A device. `cpu(0)` and `cpu(1)` are two devices that share the host's cores and memory.

    In a `with` block, it is the default for new arrays.
    """

    def __init__(self, device_type: str | Context, device_id: int = 0) -> None:
        if isinstance(device_type, Context):
            device_id = device_type.device_id
            device_type = device_type.device_type
        if device_type not in _TYPE_IDS:
            raise DeviceError(f"unknown device type {device_type!r}: use 'cpu' or 'gpu'")
        if operator.index(device_id) < 0:
            raise DeviceError(f"device ids start at 0, but {device_type}({device_id}) was named")
        self.device_type: str = device_type
        self.device_id: int = int(device_id)

    @property
    def device_typeid(self) -> int:
        """The number that stands for the device type in MXNet's files."""
        return _TYPE_IDS[self.device_type]

    def empty_cache(self) -> None:
        """Give a GPU's cached memory back to the driver."""
        if self.device_type == "gpu":
            _cuda.empty_cache(torch_device(self))

    def __eq__(self, other: Any) -> bool:
        if not isinstance(other, Context) and not is_mxnet(other, "context.Context"):
            return NotImplemented
        return (self.device_type, self.device_id) == (other.device_type, other.device_id)

    def __hash__(self) -> int:
        return hash((self.device_typeid, self.device_id))

    def __repr__(self) -> str:
        return f"{self.device_type}({self.device_id})"

    def __enter__(self) -> Context:
        _scopes.set((*_scopes.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _scopes.set(_scopes.get()[:-1])


_scopes: ContextVar[tuple[Context, ...]] = ContextVar("contexts", default=(Context("cpu"),))


def cpu(device_id: int = 0) -> Context:
    """A CPU device. Any id exists."""
    return Context("cpu", device_id)


def cpu_pinned(device_id: int = 0) -> Context:
    """A CPU device under MXNet's name for staging memory; modtrain pins what it copies itself."""
    return Context("cpu_pinned", device_id)


def gpu(device_id: int = 0) -> Context:
    """A CUDA device. Whether it exists is checked when it is first used."""
    return Context("gpu", device_id)


def num_gpus() -> int:
    """How many CUDA devices this process can use."""
    return _cuda.device_count()


def gpu_memory_info(device_id: int = 0) -> tuple[int, int]:
    """The free and the total bytes of a GPU."""
    return _cuda.free_and_total_memory(torch_device(gpu(device_id)))


def current_context() -> Context:
    """The context of the innermost `with` block, else `cpu(0)`."""
    return _scopes.get()[-1]


def as_context(value: Any) -> Context:
    """One of our contexts from ours, MXNet's, a `torch.device` or its name; None is the default."""
    if isinstance(value, Context):
        return value
    if value is None:
        return current_context()
    if is_mxnet(value, "context.Context"):
        return Context(value.device_type, value.device_id)
    if isinstance(value, str) and (name := re.fullmatch(r"(cpu|cuda)(?::(\d+))?", value)):
        return Context("cpu" if name[1] == "cpu" else "gpu", int(name[2] or 0))
    if isinstance(value, torch.device):
        return Context("gpu" if value.type == "cuda" else value.type, value.index or 0)
    raise TypeError(f"expected a context such as cpu(0), gpu(0) or 'cuda:0', but got {value!r}")


def torch_device(context: Context) -> torch.device:
    """The torch device behind `context`, or an error that says why there is none."""
    if context.device_type != "gpu":
        return torch.device("cpu")
    if not _cuda.is_built():
        raise DeviceError(
            f"{context} needs a CUDA build of PyTorch, but torch {torch.__version__} is CPU-only. "
            "Install a CUDA build of torch (see pytorch.org/get-started), or use cpu() contexts."
        )
    if context.device_id >= num_gpus():
        raise DeviceError(
            f"{context} does not exist: this process sees {num_gpus()} GPU(s). "
            "Check the NVIDIA driver and CUDA_VISIBLE_DEVICES, or use cpu() contexts."
        )
    return torch.device("cuda", context.device_id)
