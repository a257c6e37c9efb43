"""Small questions about the machine and the process: `mx.util`."""

import os

from . import _cuda
from .context import Context, gpu_memory_info, num_gpus, torch_device

__all__ = [
    "get_cuda_compute_capability",
    "get_gpu_count",
    "get_gpu_memory",
    "getenv",
    "is_np_array",
    "is_np_shape",
    "reset_np",
    "setenv",
]


def get_gpu_count() -> int:
    """How many CUDA devices this process can use."""
    return num_gpus()


def get_gpu_memory(gpu_dev_id: int) -> tuple[int, int]:
    """The free and the total bytes of a GPU."""
    return gpu_memory_info(gpu_dev_id)


def get_cuda_compute_capability(ctx: Context) -> int:
    """That of a GPU as one number, such as 90 for 9.0."""
    if ctx.device_type != "gpu":
        raise ValueError(f"expected a GPU's context, but got {ctx}")
    major, minor = _cuda.describe(torch_device(ctx)).capability
    return 10 * major + minor


def is_np_array() -> bool:
    """False: arrays are always `NDArray`s."""
    return False


def is_np_shape() -> bool:
    """False: a size of 0 always stands for one that is not yet known."""
    return False


def reset_np() -> None:
    """Go back to `NDArray`s and their shapes, which modtrain never leaves."""


def getenv(name: str) -> str | None:
    """An environment variable's value, or None."""
    return os.environ.get(name)


def setenv(name: str, value: str | None) -> None:
    """Set an environment variable, or with None, remove it."""
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
