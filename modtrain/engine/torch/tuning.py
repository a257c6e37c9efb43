"""What the torch engines share: a model's precision, its compiled code and its failures."""

import logging
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, fx

from ... import _cuda
from ..._torch_private import compiled, inductor, inductor_settings
from ...errors import ModtrainWarning
from .runners.base import Ineligible

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]
Compiler = Callable[[bool, Backend | str], Callable[..., Any]]

# Inductor's own random numbers are not the ones that an eager step draws.
_SETTINGS = {"fallback_random": True}


class Tuning:
    """`compile_function(training, backend)` compiles the model's function anew."""

    def __init__(self, compile: bool | str, precision: str, compile_function: Compiler) -> None:
        self.compile = compile
        self.dtype: torch.dtype = getattr(torch, precision)
        self.failures: dict[str, str] = {}
        """Why each speed-up that has been given up failed."""
        self.compiled = lru_cache(maxsize=64)(lambda key, *how: compile_function(*how))
        self._backends = lru_cache(maxsize=16)(lambda *key: SharedBackend())

    def attempt(
        self, speedup: str, build: Callable[[], Any], note: Callable[[str], Any] = lambda _: None
    ) -> Any:
        """What `build` returns; or None, and `note` is told why. A failure is final, and warns."""
        if speedup not in self.failures:
            try:
                return build()
            except Ineligible as error:
                note(str(error))
                return None
            except Exception as error:
                cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
                message = f"running without {speedup}, which failed to set up: {cause}"
                self.failures[speedup] = message
                warnings.warn(message, ModtrainWarning, stacklevel=2)
        note(self.failures[speedup])
        return None

    def check_compilable(self, gpus: int) -> None:
        """Unasked, a step is not compiled for one GPU after another."""
        if gpus > 1 and self.compile is not True and not can_serve_any_gpu():
            reason = f"torch.compile before 2.14 would run for each of the {gpus} GPUs in turn"
            advice = "Pass compile=True for that, or start a worker for each GPU."
            logging.getLogger("modtrain").info("a step is not compiled: %s. %s", reason, advice)
            raise Ineligible(reason)

    @contextmanager
    def compiling(
        self,
        training: bool,
        shapes: Hashable,
        device: torch.device,
        gpus: int,
        graph: Callable[..., Any] | None = None,
    ) -> Iterator[Callable[..., Any]]:
        """The model's function, or else `graph`, compiled for these `shapes` on `device`.

        Call it first within `with`.
        """
        backend: Any = "inductor"
        if is_shared := gpus > 1 and can_serve_any_gpu():
            backend = self._backends(training, shapes, _cuda.describe(device).name)
        with backend.sharing() if is_shared else nullcontext(), inductor_settings(_SETTINGS):
            if graph is None:
                yield self.compiled((device, shapes), training, backend)
            else:
                yield compiled(graph, backend=backend, fullgraph=True)


def can_serve_any_gpu() -> bool:
    """Whether this PyTorch can compile without a GPU's index."""
    config = sys.modules.get("torch.compiler.config")
    return hasattr(config, "compile_on_one_rank") and inductor() is not None


class SharedBackend:
    """A backend for `torch.compile` that compiles alike graphs once.

    Inductor takes minutes over a large model, and from torch 2.14 on its code can serve any GPU.
    Dynamo still traces for each, as its guards name one, but that is the short part.
    """

    def __init__(self) -> None:
        self._inductor: Any = inductor()
        self._compiled: dict[Hashable, Callable[..., Any]] = {}
        self._is_sharing = False

    @contextmanager
    def sharing(self) -> Iterator[None]:
        """What is compiled within `with` serves all GPUs. A later recompilation serves its own."""
        with torch.compiler.config.patch(compile_on_one_rank=True):  # type: ignore[attr-defined]
            self._is_sharing = True
            try:
                yield
            finally:
                self._is_sharing = False

    def __call__(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        # What a graph holds itself, such as a constant, lies on one GPU and is not in its code.
        holds_values = any(node.op in ("get_attr", "call_module") for node in graph.graph.nodes)
        if not self._is_sharing or holds_values or not all(map(torch.is_tensor, inputs)):
            return self._inductor(graph, list(inputs))
        modes = torch.is_grad_enabled(), *map(torch.is_autocast_enabled, ("cpu", "cuda"))
        key = graph.code, modes, *map(_signature, inputs)
        if key not in self._compiled:
            self._compiled[key] = self._inductor(graph, list(inputs))
        return self._compiled[key]


def _signature(tensor: Tensor) -> Hashable:
    layout = tensor.shape, tensor.stride(), tensor.storage_offset()
    return tensor.device.type, tensor.dtype, tensor.requires_grad, layout
