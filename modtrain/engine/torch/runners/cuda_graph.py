"""A step replayed as CUDA graphs, so that the host launches each pass with one call."""

import logging
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .... import _cuda
from ...._torch_private import foreach, observing_ops
from ...base import Capture
from ...launches import Launches
from .base import DependsOnValues, Ineligible, check_values, leaves
from .eager import CapturableRunner, Gradients, load_out_grads

T = TypeVar("T")

_WARM_UP_STEPS = 2

# Graphs keep their memory while an epoch's last batch runs beside them, and needs as much again.
_SHARE_OF_MEMORY = 0.4

# How many other graphs a step keeps beside its own. The least recently used goes first.
_SIDE_GRAPHS = 8

# A step that takes up to this many bytes is over in about the time that the host needs for it.
_SHORT = 2**30

_COPIES = ("copy_", "_to_copy", "_foreach_copy_")

_log = logging.getLogger("modtrain")

# The graphs of all shapes and modules, with their GPUs and the bytes that they keep there.
_kept: WeakKeyDictionary[_cuda.Graph, tuple[torch.device, int]] = WeakKeyDictionary()


class CudaGraphRunner:
    """`eager`, captured in `size` bytes. `attempt` is `Tuning.attempt`.

    Forward and backward are two graphs in one pool of memory, as a script may act between them.
    Where none can, `Launches` has a short step captured once more, as a whole.
    """

    def __init__(
        self, eager: CapturableRunner, size: int, launches: Launches, attempt: Callable[..., Any]
    ) -> None:
        self._launches, self.is_short = launches, eager.trains and size <= _SHORT
        self._joined: tuple[tuple[_cuda.Graph, ...], _cuda.Graph | None] = (), None
        self.source, self._attempt, device = eager, attempt, eager.device
        self._side: OrderedDict[Hashable, Any] = OrderedDict()
        self._wanted: deque[Hashable] = deque(maxlen=2 * _SIDE_GRAPHS)
        self._last_side_graph: _cuda.Graph | None = None
        # cuDNN sets itself up on a stream's first use, which cannot be captured.
        with _cuda.on_capture_stream(device):
            for _ in range(_WARM_UP_STEPS):
                eager.warm_up()
        # A pool cannot take memory from the cache, which by now has that of two steps.
        _cuda.empty_cache(device)

        self._outputs: list[torch.Tensor] = []
        self._forward = _cuda.Graph(device, lambda: self._outputs.extend(eager.forward()))
        _kept[self._forward] = device, size
        self._out_grads = eager.out_grad_buffers(self._outputs)
        self._backward = None
        if eager.trains:
            self._backward = _cuda.Graph(device, self._backward_again, beside=self._forward)

    def forward(self) -> list[torch.Tensor]:
        self._launches.launch(self._forward, self._forward_again)
        return self._outputs

    def backward(self, out_grads: Gradients, sink: Any = None) -> None:
        load_out_grads(self._out_grads, out_grads)
        if self._backward is not None:
            join = self._join if self.is_short else None
            self._launches.launch(self._backward, self._backward_again, join)

    def release(self) -> None:
        """The activations belong to the graphs' pool, and stay there."""

    def side_graph(self, key: Hashable, make: Callable[[Capture], T]) -> T | None:
        """See `DeviceExecutor.side_graph`."""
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

    def launch(self, key: Hashable, work: Callable[[], Any]) -> None:
        """See `DeviceExecutor.launch`."""
        capture = partial(self._attempt, "CUDA graphs", partial(self._beside, work))
        if (graph := self.side_graph(key, lambda _: capture())) is None:
            self._launches.flush()
            work()
        else:
            self._launches.launch(graph, work)

    def _forward_again(self) -> None:
        foreach("copy_", self._outputs, self.source.forward())

    def _backward_again(self) -> None:
        self.source.backward(self._out_grads)

    def _join(self, graphs: tuple[_cuda.Graph, ...], work: Callable[[], Any]) -> Any:
        """One graph for these, from the second step in a row that launches them."""

        def capture() -> _cuda.Graph:
            return _cuda.Graph(self.source.device, work, beside=self._forward)

        if graphs != self._joined[0]:
            self._joined = graphs, None
        elif self._joined[1] is None:
            self._joined = graphs, self._attempt("one CUDA graph for a whole step", capture)
        return self._joined[1]

    def _beside(self, work: Callable[[], Any]) -> _cuda.Graph:
        # They keep nothing from one launch to the next, so one pool serves them all. The step's
        # would not: it holds the activations between forward and backward.
        self._last_side_graph = _cuda.Graph(self.source.device, work, self._last_side_graph)
        return self._last_side_graph

    def _capture(self, what: str, work: Callable[[], Any]) -> Callable[[], None] | None:
        def capture() -> Callable[[], None]:
            size = graph_bytes(what, work, device)
            _kept[graph := self._beside(work)] = device, size
            return partial(self._launches.launch, graph, work)

        device = self.source.device
        with _cuda.current(device):
            return self._attempt("CUDA graphs", capture)


def graph_bytes(what: str, work: Callable[[], Any], device: torch.device) -> int:
    """The memory that graphs of `work` would keep, unless it is `Ineligible` for them.

    A capture that fails may leave CUDA unusable, so this runs the work once in the ordinary way.
    """
    check = CaptureCheck(work, device)
    obstacle, size = check.obstacle, check.peak_bytes
    if obstacle is None:
        held = sum(theirs for where, theirs in _kept.values() if where == device)
        room = _SHARE_OF_MEMORY * _cuda.memory_for_graphs(device) - held
        if size <= room:
            return size
        obstacle = f"it takes {size / 1e6:,.1f} MB, and graphs have {max(room, 0) / 1e6:,.1f} left"
    _log.info("%s on %s runs without a CUDA graph: %s", what, device, obstacle)
    raise Ineligible(f"{what} cannot be captured: {obstacle}")


class CaptureCheck:
    """Runs `work` once on the GPU `device`, and watches it."""

    def __init__(self, work: Callable[[], Any], device: torch.device) -> None:
        self.obstacle: str | None = None
        """Why a capture would fail, or its replay be wrong."""
        self.peak_bytes = self._live_bytes = 0
        self._device = device
        with _cuda.noting_waits() as waits, observing_ops(self._observe):
            work()
        self.obstacle = self.obstacle or ("it waits for the GPU" if waits else None)

    def _observe(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        operands, results = list(leaves(Tensor, (args, kwargs))), list(leaves(Tensor, result))
        if self.obstacle is None and (operands or results):
            try:
                check_values(op, args, result)
                self._check_devices(op, operands, results)
                self._count_memory(operands, results)
            except DependsOnValues as error:
                self.obstacle = str(error)

    def _check_devices(self, op: Any, operands: list[Tensor], results: list[Tensor]) -> None:
        tensors = operands + results
        if any(tensor.is_nested or tensor.layout is not torch.strided for tensor in tensors):
            raise DependsOnValues("a tensor is sparse or nested")
        is_here = any(tensor.device == self._device for tensor in tensors)
        if op is torch.ops.aten.lift_fresh.default and is_here:
            raise DependsOnValues("a tensor is made from Python's values")
        if torch.Tag.nondeterministic_seeded in op.tags and not is_here:
            raise DependsOnValues(f"{op} draws on another device, and a graph would keep the draw")
        # A kernel takes a single number from the host as an argument, with no copy.
        is_copy = op.overloadpacket.__name__ in _COPIES
        moved = tensors if is_copy else [tensor for tensor in operands if tensor.ndim]
        if others := {t.device for t in moved if is_here or t.is_cuda} - {self._device}:
            raise DependsOnValues(f"{op} copies between {self._device} and {others.pop()}")

    def _count_memory(self, operands: list[Tensor], results: list[Tensor]) -> None:
        known = {tensor.untyped_storage() for tensor in operands}
        for storage in {t.untyped_storage() for t in results if t.is_cuda} - known:
            self._add(size := storage.nbytes())
            weakref.finalize(storage, self._add, -size)

    def _add(self, size: int) -> None:
        self._live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)
