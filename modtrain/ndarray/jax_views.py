"""Torch's flat buffers as JAX's arrays. Importing this imports JAX."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import torch

from .. import _cuda

Slices = Mapping[str, Any]
"""For each name, something with the `offset` and `shape` of a contiguous array in a flat buffer."""


class JaxView:
    """Calling it gives a JAX array with the values that a contiguous `tensor` then has.

    The array is on the tensor's own memory: read what JAX makes of it before writing to that.
    """

    def __init__(self, tensor: torch.Tensor, device: Any) -> None:
        self._tensor, self._device = tensor, device
        self._lasting: jax.Array | None = None

    def __call__(self) -> jax.Array:
        if self._lasting is not None:
            return self._lasting
        if self._tensor.is_cuda:
            # Anew each time, since the exchange is what makes JAX's stream wait for torch's.
            with _cuda.current(self._tensor.device):  # PyTorch exports from no other GPU.
                return jax.dlpack.from_dlpack(self._tensor)
        # DLPack knows only one CPU, and would copy to reach the others.
        if self._tensor.dtype is torch.bfloat16:
            values = self._tensor.view(torch.int16).numpy().view(jnp.bfloat16)
        else:
            values = self._tensor.numpy()
        array = jax.device_put(values, self._device, may_alias=True)
        if not array.size or array.unsafe_buffer_pointer() == self._tensor.data_ptr():
            self._lasting = array
        return array


def unpack(flat: jax.Array, slices: Slices) -> dict[str, jax.Array]:
    """The arrays that lie in `flat`."""
    return {name: flat[at.offset : end(at)].reshape(at.shape) for name, at in slices.items()}


def pack(arrays: Mapping[str, Any], slices: Slices) -> jax.Array:
    """A flat buffer from the first of `slices` to the end of the last, with zeros in the gaps."""
    pieces, reached = [], None
    for name, at in slices.items():
        if reached is not None and at.offset > reached:
            pieces.append(jnp.zeros(at.offset - reached, jnp.float32))
        pieces.append(jnp.ravel(arrays[name]).astype(jnp.float32))
        reached = end(at)
    return jnp.concatenate(pieces) if pieces else jnp.zeros(0, jnp.float32)


def flat_range(flat: torch.Tensor, slices: Slices) -> torch.Tensor:
    """The part of `flat` that `pack` stands for."""
    first, last = next(iter(slices.values())), next(reversed(list(slices.values())))
    return flat[first.offset : end(last)]


def end(at: Any) -> int:
    return at.offset + math.prod(at.shape)
