"""A step replayed as CUDA graphs, so that the host launches each pass with one call."""

import logging
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch

from ... import _cuda
from ..base import Capture
from .capture_check import check_capture
from .step import Step, Tensors

T = TypeVar("T")

_REHEARSALS = 2

# Graphs keep their memory while an epoch's last batch runs beside them, and needs as much again.
_SHARE_OF_MEMORY = 0.4

# How many other graphs a step keeps beside its own. The least recently used goes first.
_SIDE_GRAPHS = 4

_log = logging.getLogger("modtrain")

# The graphs of all shapes and modules, with their GPUs and the bytes that they keep there.
_kept: WeakKeyDictionary[_cuda.Graph, tuple[torch.device, int]] = WeakKeyDictionary()


def graphed(step: Step, plain: Step, attempt: Callable[..., Any]) -> "GraphedStep | None":
    """`step` as graphs, or None if its `plain` form shows that it cannot be captured.

    `attempt` is `Tuning.attempt`.
    """
    with plain.leaving_no_trace():
        size = _admitted("a step", plain.run_once, plain.device)
    return None if size is None else GraphedStep(step, size, attempt)


class GraphedStep:
    """`step`, captured. Its variables and gradients never move, so they are the graphs' operands.

    Forward and backward are two graphs in one pool of memory, as a script may act between them.
    """

    def __init__(self, step: Step, size: int, attempt: Callable[..., Any]) -> None:
        self._step, self._attempt, device = step, attempt, step.device
        self._side: OrderedDict[Hashable, Any] = OrderedDict()
        self._wanted: deque[Hashable] = deque(maxlen=2 * _SIDE_GRAPHS)
        self._last_side_graph: _cuda.Graph | None = None
        # cuDNN sets itself up on a stream's first use, which cannot be captured.
        with _cuda.on_capture_stream(device):
            for _ in range(_REHEARSALS):
                step.rehearse()
        # A pool cannot take memory from the cache, which by now has that of two steps.
        _cuda.empty_cache(device)

        self._outputs: list[torch.Tensor] = []
        self._forward = _cuda.Graph(device, lambda: self._outputs.extend(step.forward()))
        _kept[self._forward] = device, size
        self._out_grads = step.out_grad_buffers(self._outputs)
        self._backward = None
        if step.trains:
            self._backward = _cuda.Graph(
                device, lambda: step.backward(self._out_grads), beside=self._forward
            )

    def forward(self) -> list[torch.Tensor]:
        self._forward.replay()
        return self._outputs

    def backward(self, out_grads: Tensors) -> None:
        for buffer, grad in zip(self._out_grads, out_grads, strict=False):
            buffer.copy_(grad)
        if self._backward is not None:
            self._backward.replay()

    def release(self) -> None:
        """The activations belong to the graphs' pool, and stay there."""

    def side_graph(self, key: Hashable, make: Callable[[Capture], T]) -> T | None:
        """See `Executor.side_graph`."""
        if key not in self._side:
            self._wanted.append(key)
            if self._wanted.count(key) < 2:
                return None
            with torch.inference_mode(False):  # Its tensors outlive the caller's mode.
                self._side[key] = make(self._capture)
            if len(self._side) > _SIDE_GRAPHS:
                self._side.popitem(last=False)
        self._side.move_to_end(key)
        return self._side[key]

    def _capture(self, what: str, work: Callable[[], Any]) -> Callable[[], None] | None:
        def capture() -> Callable[[], None] | None:
            if (size := _admitted(what, work, device)) is None:
                return None
            # They keep nothing from one launch to the next, so one pool serves them all. The
            # step's would not: it holds the activations between forward and backward.
            graph = self._last_side_graph = _cuda.Graph(device, work, self._last_side_graph)
            _kept[graph] = device, size
            return graph.replay

        device = self._step.device
        with _cuda.current(device):
            return self._attempt("CUDA graphs", capture)


def _admitted(what: str, work: Callable[[], Any], device: torch.device) -> int | None:
    """Run `work`. Gives the bytes that its graphs would keep, or None if it is to stay plain."""
    obstacle, size = check_capture(work, device)
    if obstacle is None:
        held = sum(theirs for where, theirs in _kept.values() if where == device)
        room = _SHARE_OF_MEMORY * _cuda.memory_for_graphs(device) - held
        if size <= room:
            return size
        obstacle = f"it takes {size / 1e6:,.1f} MB, and graphs have {max(room, 0) / 1e6:,.1f} left"
    _log.info("%s on %s runs without a CUDA graph: %s", what, device, obstacle)
    return None
