"""JAX's devices for a module's contexts."""

import math
import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jax

from ..._cuda import JAX_PREALLOCATES
from ...context import Context
from ...errors import DeviceError, ModtrainWarning


def reserve(contexts: Sequence[Context]) -> None:
    """Set JAX up for these, if its backend has yet to start. The user's own settings stand."""
    count = 1 + max((c.device_id for c in contexts if c.device_type != "gpu"), default=0)
    if count == 1:
        return
    has_flag = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not has_flag and jax.config.values["jax_num_cpu_devices"] < 0:
        with suppress(RuntimeError):  # It has started, as building an NNX model makes it.
            jax.config.update("jax_num_cpu_devices", count)
    if (found := len(jax.local_devices(backend="cpu"))) < count:
        warnings.warn(
            f"JAX has {found} CPU device(s), so some of {list(contexts)} share one and take turns; "
            f"the results are the same. Set JAX_NUM_CPU_DEVICES={count}, or call jax.config.update("
            f"'jax_num_cpu_devices', {count}) before the first array or NNX model is made.",
            ModtrainWarning,
            stacklevel=4,
        )


def warn_of_preallocation(context: Context) -> None:
    """Importing modtrain turns that off, which is too late if JAX had started by then."""
    stats = (context.device_type == "gpu" and jax_device(context).memory_stats()) or {}
    is_taken = stats.get("pool_bytes", 0) >= 0.99 * stats.get("bytes_limit", math.inf)
    if is_taken and os.environ.get(JAX_PREALLOCATES) == "false":
        warnings.warn(
            f"JAX has taken {stats['pool_bytes'] / 1e9:.1f} GB of {context} at once, and the "
            "module's own buffers and DALI's may not fit beside that. Import modtrain before the "
            f"first JAX array or NNX model is made, or set {JAX_PREALLOCATES}=false.",
            ModtrainWarning,
            stacklevel=2,
        )


def jax_device(context: Context) -> Any:
    if context.device_type != "gpu":
        devices = jax.local_devices(backend="cpu")
        return devices[context.device_id % len(devices)]
    with suppress(RuntimeError):
        for device in jax.local_devices(backend="gpu"):
            if device.local_hardware_id == context.device_id:
                return device
    raise DeviceError(
        f"JAX does not see {context}, only {jax.local_devices()}. Install a CUDA build of JAX, as "
        "in pip install 'jax[cuda13]', and check CUDA_VISIBLE_DEVICES; or use cpu() contexts."
    )
