"""A script's own `transform`, on the loader's threads and yet with draws that repeat."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from random import Random
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ... import random as generators
from ...errors import FormatError, ModtrainWarning, ShapeError
from ...ndarray import NDArray
from .augment import ImageTransform
from .datasets import ImageDataset, locate_errors
from .decode import EncodedImage

_DRAWS = frozenset(
    {"rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial", "poisson"}
    | {"uniform_", "normal_", "random_", "bernoulli_", "exponential_", "_sample_dirichlet"}
)


@dataclass(frozen=True)
class UserTransform:
    """Calls `function` with Pillow's image: the whole one, or what comes of `before`."""

    function: Callable[[Any], Any]
    before: ImageTransform | None
    channels: int
    size: tuple[int, int]
    gives_floats: bool = False
    """Whether its values are final, and no pixels to normalise."""

    def __call__(self, encoded: bytes, is_verified: bool, random: Random, out: np.ndarray) -> None:
        """Fill `out`, of (rows, columns, channels)."""
        values = self._transformed(encoded, is_verified, random)
        if (values.dtype == np.uint8) != (out.dtype == np.uint8):
            raise TypeError(f"transform gave {values.dtype}, unlike for the first image")
        out[...] = values

    def tried(self, dataset: ImageDataset) -> "UserTransform":
        """Itself, with what it has given for the first image that can be read."""
        for position in range(len(dataset)):
            with suppress(FormatError):
                encoded = dataset.read(position).encoded
                with locate_errors(dataset, position):
                    return replace(self, gives_floats=self._try(encoded) != np.uint8)
        return self

    def _try(self, encoded: bytes) -> np.dtype:
        """On the caller's thread, whose generators stay as they were."""
        saved = generators.get_state()
        dtype = self._transformed(encoded, False, Random(0)).dtype
        if dtype != np.uint8 and dtype.kind != "f":
            raise TypeError(f"transform must give uint8 pixels or floats, but gave {dtype}")
        if generators.get_state() != saved:
            generators.set_state(saved)
            warnings.warn(
                "transform draws from Python's or NumPy's generator, which the loader's threads "
                "share, so a seeded or resumed run will not repeat. Draw from PyTorch's instead.",
                ModtrainWarning,
                stacklevel=4,
            )
        return dtype

    def _transformed(self, encoded: bytes, is_verified: bool, random: Random) -> np.ndarray:
        from PIL import Image

        shape = (*self.size, self.channels)
        if self.before is None:
            pixels = EncodedImage(encoded, self.channels).pixels()
        else:
            self.before(encoded, is_verified, random, pixels := np.empty(shape, np.uint8))
        with _OwnGenerator(random.getrandbits(63)):
            result = self.function(Image.fromarray(pixels[..., 0] if shape[2] == 1 else pixels))
        if isinstance(result, torch.Tensor) and result.ndim == 3:
            result = result.permute(1, 2, 0)
        values = np.atleast_3d(
            result.asnumpy() if isinstance(result, NDArray) else np.asarray(result)
        )
        if values.shape != shape:
            raise ShapeError(
                f"transform gave {values.shape} as (rows, columns, channels), but data_shape asks "
                f"for {shape}. Have it resize or crop, or pass resize too."
            )
        return values


class _OwnGenerator(TorchFunctionMode):
    """Within `with`, PyTorch's draws on this thread alone come from a generator of this seed."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name in ("rand_like", "randn_like"):  # Older releases take no generator for these.
            result = torch.empty_like(*args, **kwargs)
            fill = result.uniform_ if name == "rand_like" else result.normal_
            return fill(generator=self._generator)
        if name in _DRAWS and kwargs.get("generator") is None:
            kwargs["generator"] = self._generator
        return function(*args, **kwargs)
