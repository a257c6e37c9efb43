"""Further layers: `mx.gluon.contrib.nn`."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from ... import ndarray
from ...context import num_gpus
from ..hybrid_block import HybridBlock
from ..nn import BatchNorm, HybridSequential, Sequential
from ..parameter_dict import ParameterDict

__all__ = [
    "Concurrent",
    "HybridConcurrent",
    "Identity",
    "PixelShuffle1D",
    "PixelShuffle2D",
    "PixelShuffle3D",
    "SyncBatchNorm",
]


class Concurrent(Sequential):
    """Calls each of its blocks on the input, and joins their outputs along `axis`."""

    def __init__(
        self, axis: int = -1, prefix: str | None = None, params: ParameterDict | None = None
    ) -> None:
        super().__init__(prefix, params)
        self.axis = axis

    def forward(self, x: Any) -> Any:
        return ndarray.concat(*[block(x) for block in self], dim=self.axis)  # type: ignore[attr-defined]


class HybridConcurrent(HybridSequential):
    """A `Concurrent` of hybrid blocks, which is one itself."""

    def __init__(
        self, axis: int = -1, prefix: str | None = None, params: ParameterDict | None = None
    ) -> None:
        super().__init__(prefix, params)
        self.axis = axis

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return F.concat(*[block(x) for block in self], dim=self.axis)


class Identity(HybridBlock):
    """Gives its input, as the short cut among `Concurrent` branches."""

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return x


class SyncBatchNorm(BatchNorm):
    """`BatchNorm` over the rows of all of a module's devices, if `num_devices` is above 1.

    By default that is the number of GPUs. Called on arrays, it has only those arrays' rows.
    """

    _operator = "SyncBatchNorm"

    def __init__(
        self, in_channels: int = 0, num_devices: int | None = None, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(1, *args, **kwargs, in_channels=in_channels)  # type: ignore[misc]
        del self._kwargs["axis"]
        self._kwargs |= {"ndev": num_devices or num_gpus() or 1, "key": self.prefix}


class _PixelShuffle(HybridBlock):
    _rank: ClassVar[int]

    def __init__(self, factor: int | Sequence[int]) -> None:
        super().__init__()
        self._factors = tuple(np.broadcast_to(factor, self._rank).astype(int).tolist())

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        # One axis at a time, which stays within the six axes that MXNet can transpose.
        for axis, factor in reversed(list(enumerate(self._factors))):
            x = F.reshape(x, (0, -4, -1, factor, -2))
            before, after = range(3, 4 + axis), range(4 + axis, 3 + self._rank)
            x = F.transpose(x, (0, 1, *before, 2, *after))
            x = F.reshape(x, (0, 0, *[0] * axis, -3, -2))
        return x

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._factors})"


class PixelShuffle1D(_PixelShuffle):
    """Makes sequences `factor` times as long, out of their channels."""

    _rank = 1


class PixelShuffle2D(_PixelShuffle):
    """Enlarges images by `factor` along each axis, out of their channels."""

    _rank = 2


class PixelShuffle3D(_PixelShuffle):
    """Enlarges volumes by `factor` along each axis, out of their channels."""

    _rank = 3
