"""What the torch engine does for any kind of model: its layout, precision and faster forms."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import torch

from ...errors import ModtrainWarning
from ...symbol.outline import Shape
from .kernels.library import is_supported
from .policy import is_worth_replaying
from .tape.calls import channels_last


class Tuning(ABC):
    def __init__(self, compile: bool | str, precision: str, *, channels_last: bool) -> None:
        self.compile = compile
        self.dtype: torch.dtype = getattr(torch, precision)
        self.scales_loss = self.dtype is torch.float16
        self.channels_last = channels_last
        self._failed: set[str] = set()
        self.compiled = lru_cache(maxsize=16)(self._compiled)

    @abstractmethod
    def compile_function(self, training: bool, with_loss: bool) -> Callable[..., Any]:
        """A new compiled form of the model's function."""

    def has_kernels(self, activations: int) -> bool:
        """Whether modtrain's own CPU kernels may serve a step. A large one has to convolve."""
        may_gain = self.channels_last or is_worth_replaying(activations)
        return may_gain and self.dtype is torch.float32 and is_supported()

    def strides(self, shape: Shape) -> Shape:
        if self.channels_last and len(shape) == 4:
            return channels_last(shape)
        return torch.empty(shape, device="meta").stride()

    def attempt(self, speed_up: str, build: Callable[[], Any]) -> Any:
        """What `build` returns, or None if it fails. That is said once, and not tried again."""
        if speed_up in self._failed:
            return None
        try:
            return build()
        except Exception as error:
            self._failed.add(speed_up)
            reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
            message = f"running without {speed_up}, which failed to set up: {reason}"
            warnings.warn(message, ModtrainWarning, stacklevel=2)
            return None

    def _compiled(self, training: bool, with_loss: bool, key: Hashable) -> Callable[..., Any]:
        return self.compile_function(training, with_loss)
