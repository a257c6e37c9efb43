"""Compiling a step once for all the GPUs of a module.

Inductor writes a GPU's index into its code, and takes minutes over a large model. From torch 2.14
on it can leave the index out, so that one compilation serves whichever GPU is current.
"""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]


def can_serve_any_gpu() -> bool:
    """Whether this PyTorch can compile without a GPU's index."""
    return hasattr(sys.modules.get("torch.compiler.config"), "compile_on_one_rank")


class SharedBackend:
    """A backend for `torch.compile` that compiles alike graphs once.

    Dynamo still traces for each GPU, as its guards name one, but that is the short part.
    """

    def __init__(self, backend: Backend | None = None) -> None:
        self._backend = backend or _inductor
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
            return self._backend(graph, inputs)
        modes = torch.is_grad_enabled(), *map(torch.is_autocast_enabled, ("cpu", "cuda"))
        key = graph.code, modes, *map(_signature, inputs)
        if key not in self._compiled:
            self._compiled[key] = self._backend(graph, inputs)
        return self._compiled[key]


def _signature(tensor: Tensor) -> Hashable:
    layout = tensor.shape, tensor.stride(), tensor.storage_offset()
    return tensor.device.type, tensor.dtype, tensor.requires_grad, layout


def _inductor(graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    from torch._inductor import compile

    return compile(graph, list(inputs))
