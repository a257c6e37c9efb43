"""What the torch engine does for any kind of model: its layout, precision and faster forms."""

import logging
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch

from ... import _cuda
from ...errors import ModtrainWarning
from ...symbol.outline import Shape
from .compiling import Backend, SharedBackend, can_serve_any_gpu
from .kernels.library import is_supported
from .policy import is_worth_replaying
from .tape.calls import channels_last


class Tuning(ABC):
    devices: Sequence[torch.device]

    def __init__(self, compile: bool | str, precision: str, *, channels_last: bool) -> None:
        self.compile = compile
        self.dtype: torch.dtype = getattr(torch, precision)
        self.scales_loss = self.dtype is torch.float16
        self.channels_last = channels_last
        self._failed: set[str] = set()
        self.compiled = lru_cache(maxsize=64)(self._compiled)
        self._backends = lru_cache(maxsize=16)(lambda *key: SharedBackend())

    @abstractmethod
    def compile_function(
        self, training: bool, with_loss: bool, backend: Backend | str
    ) -> Callable[..., Any]:
        """A new compiled form of the model's function."""

    def may_compile_for_gpus(self) -> bool:
        """Unasked, a step is not compiled for one GPU after another."""
        if self.compile is True or self._gpus() == 1 or can_serve_any_gpu():
            return True
        logging.getLogger("modtrain").info(
            "a step runs without torch.compile, which before torch 2.14 would run for each of the "
            "%d GPUs in turn. Pass compile=True for that, or start a worker for each GPU.",
            self._gpus(),
        )
        return False

    @contextmanager
    def compiling(
        self, training: bool, with_loss: bool, shapes: Hashable, device: torch.device
    ) -> Iterator[Callable[..., Any]]:
        """The compiled function for these `shapes` on `device`. Call it first within `with`."""
        if device.type == "cuda" and self._gpus() > 1 and can_serve_any_gpu():
            backend = self._backends(training, with_loss, shapes, _cuda.describe(device).name)
            with backend.sharing():
                yield self.compiled(training, with_loss, backend, (device, shapes))
        else:
            yield self.compiled(training, with_loss, "inductor", (device, shapes))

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

    def _compiled(
        self, training: bool, with_loss: bool, backend: Backend | str, key: Hashable
    ) -> Callable[..., Any]:
        return self.compile_function(training, with_loss, backend)

    def _gpus(self) -> int:
        return len({device for device in self.devices if device.type == "cuda"})
