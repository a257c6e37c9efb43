"""All that talks to CUDA: devices, streams, pinned memory, graphs, generators and NCCL.

No other file says `torch.cuda`. A function that is given a device takes the CPU too, unless it
says otherwise, and touches no other GPU: a context costs each GPU hundreds of megabytes.

The host waits for a GPU only in the functions whose names say so, and in `Throttle`.
"""

from __future__ import annotations

import gc
import os
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from .errors import ModtrainWarning

JAX_PREALLOCATES = "XLA_PYTHON_CLIENT_PREALLOCATE"

_NOTHING = nullcontext()


# Devices


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory: int


def is_built() -> bool:
    """Whether this PyTorch can drive a GPU at all."""
    return torch.backends.cuda.is_built()


def device_count() -> int:
    return torch.cuda.device_count()


def describe(device: torch.device) -> Gpu:
    found = torch.cuda.get_device_properties(device)
    return Gpu(found.name, (found.major, found.minor), found.total_memory)


def free_and_total_memory(device: torch.device) -> tuple[int, int]:
    return torch.cuda.mem_get_info(device)


def library_versions() -> dict[str, str]:
    """Of the NVIDIA libraries that PyTorch uses."""
    if torch.version.cuda is None:
        return {}
    versions = {"CUDA": torch.version.cuda, "cuDNN": str(torch.backends.cudnn.version())}
    if dist.is_available() and dist.is_nccl_available():
        versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    return versions


def current(device: torch.device) -> AbstractContextManager[Any]:
    """Within `with`, a bare `device="cuda"` means this GPU."""
    return torch.cuda.device(device) if device.type == "cuda" else _NOTHING


def running(device: torch.device, *, autotune: bool) -> AbstractContextManager[Any]:
    """`current`, and with `autotune`, cuDNN times its algorithms for shapes that are new to it.

    Timings vary from run to run, so not if the user has asked PyTorch or MXNet for determinism.
    """
    if device.type != "cuda" or not autotune:
        return current(device)
    wants_determinism = (
        torch.backends.cudnn.deterministic
        or torch.are_deterministic_algorithms_enabled()
        or os.environ.get("MXNET_CUDNN_AUTOTUNE_DEFAULT") == "0"
        or os.environ.get("MXNET_ENFORCE_DETERMINISM", "0") != "0"
    )
    return current(device) if wants_determinism else _autotuning(device)


@contextmanager
def _autotuning(device: torch.device) -> Iterator[None]:
    cudnn = torch.backends.cudnn
    before, cudnn.benchmark = cudnn.benchmark, True
    try:
        with current(device):
            yield
    finally:
        cudnn.benchmark = before


def current_stream(device: torch.device) -> torch.cuda.Stream | None:
    """This thread's."""
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


@contextmanager
def with_streams(streams: Sequence[torch.cuda.Stream | None]) -> Iterator[None]:
    """Within `with`, these are this thread's, each on its own GPU."""
    with ExitStack() as stack:
        for stream in streams:
            if stream is not None:
                stack.enter_context(_on_stream(stream))
        yield


def leave_memory_to_share() -> None:
    """Keep JAX from taking three quarters of each GPU, beside PyTorch's buffers and DALI's.

    JAX reads this with its first array, which an NNX model makes before any module exists.
    """
    os.environ.setdefault(JAX_PREALLOCATES, "false")


def empty_cache(device: torch.device) -> None:
    """Give a GPU's cached memory back to the driver."""
    with current(device):
        torch.cuda.empty_cache()


# Waiting


def wait_for_stream(device: torch.device) -> None:
    """Wait for the work that this thread has queued on `device`."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def wait_for_all() -> None:
    """Wait for all work on every GPU that is in use."""
    for index in range(device_count()) if torch.cuda.is_initialized() else ():
        if torch.cuda.memory_reserved(index):
            torch.cuda.synchronize(index)


class Throttle:
    """Keeps the host within a few steps of a GPU, as each step in flight holds a batch."""

    STEPS_AHEAD = 3

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._starts: deque[torch.cuda.Event] = deque()

    def start_step(self) -> None:
        self._starts.append(torch.cuda.current_stream(self._device).record_event())
        if len(self._starts) > self.STEPS_AHEAD:
            self._starts.popleft().synchronize()
        _borrowed.release_finished()


class Download:
    """A tensor on its way to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._values, self._arrival = tensor, None
        if tensor.is_cuda:
            self._values = tensor.to("cpu", non_blocking=True)
            self._arrival = torch.cuda.current_stream(tensor.device).record_event()

    def has_arrived(self) -> bool:
        return self._arrival is None or self._arrival.query()

    def wait(self) -> Tensor:
        if self._arrival is not None and not self._arrival.query():
            self._arrival.synchronize()
        return self._values


@contextmanager
def noting_waits() -> Iterator[list[str]]:
    """The list gains an entry for each time that PyTorch makes this thread wait for a GPU."""
    waits: list[str] = []
    thread, mode = threading.current_thread(), torch.cuda.get_sync_debug_mode()

    def note(message: Any, *_: Any, **__: Any) -> None:
        if threading.current_thread() is thread and "called a synchronizing" in str(message):
            waits.append(str(message))

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(mode)


# From the host to a GPU


def pinned_empty(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, strides: Sequence[int] = ()
) -> Tensor:
    """Host memory from which the GPU `device` can copy while the host goes on.

    PyTorch hands it out again only after those copies have run.
    """
    pins = _copy_stream(device) is not None
    with current(device):
        if strides:
            return torch.empty_strided(shape, strides, dtype=dtype, device="cpu", pin_memory=pins)
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=pins)


def pinned_like(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`pinned_empty` in the layout of `tensor`, less any gaps."""
    strides = torch.empty_like(tensor, device="meta").stride()
    return pinned_empty(tensor.shape, dtype or tensor.dtype, device, strides)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`, with no wait for a GPU that receives it.

    A host tensor may be overwritten as soon as this returns.
    """
    if device.type == "cuda" and tensor.is_cpu:
        return pinned_like(tensor, device).copy_(tensor).to(device, non_blocking=True)
    return tensor.to(device)


def on_copy_stream(device: torch.device, work: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
    """The tensors of `work`, made beside what `device` has queued, and ready for what comes next.

    So `work` may read nothing that queued work has yet to write.
    """
    if (side := _copy_stream(device)) is None:
        return work()
    main = torch.cuda.current_stream(device)
    with _on_stream(side):
        tensors = work()
    main.wait_stream(side)
    for tensor in tensors:
        # Or the copy stream could reuse the memory while the main one has yet to read it.
        tensor.record_stream(main)
    return tensors


def stream_handle(device: torch.device) -> int:
    """The stream on which another library is to queue work for the GPU `device`."""
    return torch.cuda.current_stream(device).cuda_stream


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream | None:
    """One for each GPU, as the allocator keeps memory apart for each stream. None if it fails."""
    if device.type != "cuda":
        return None
    try:
        # PyTorch deals streams out of a small pool for each priority. This one is never captured.
        stream = torch.cuda.Stream(device, priority=-1)
        with _on_stream(stream):
            torch.zeros(1, device="cpu", pin_memory=True).to(device, non_blocking=True)
    except RuntimeError as error:
        message = f"copies to {device} will be plain, and not overlap with compute: {error}"
        warnings.warn(message, ModtrainWarning, stacklevel=2)
        return None
    return stream


@contextmanager
def _on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    # On its own, leaving a stream of one GPU would start a context on the current one.
    with current(stream.device), torch.cuda.stream(stream):
        yield


# Other libraries' memory


def borrow(tensor: Tensor) -> Tensor:
    """An alias of a tensor on another library's memory, which is safe to drop at any time.

    That library hands out what is freed at once, as it knows nothing of the kernels that PyTorch
    has queued. So it gets the memory back only after they have run.
    """
    if not tensor.is_cuda:
        return tensor
    _borrowed.release_finished()
    alias = torch.from_dlpack(to_dlpack(tensor))
    stream = torch.cuda.current_stream(tensor.device)
    weakref.finalize(alias.untyped_storage(), _borrowed.dropped.append, (stream, tensor))
    return alias


def from_dlpack(array: Any) -> Tensor:
    """A tensor on the memory of another library's array, borrowed if that is on a GPU."""
    return borrow(torch.from_dlpack(array))


def keep_alive(tensor: Tensor, device: torch.device) -> None:
    """Hold a tensor that the GPU `device` has yet to read, if another library has its memory."""
    if not tensor.untyped_storage().resizable():
        _borrowed.dropped.append((torch.cuda.current_stream(device), tensor))


def copy_and_wait(tensor: Tensor) -> Tensor:
    """A copy of a GPU's finished tensor, whose owner may refill it as soon as this returns.

    The host waits for this copy, but not for the steps that are queued.
    """

    def copy() -> list[Tensor]:
        copied = tensor.clone()
        wait_for_stream(tensor.device)
        return [copied]

    return on_copy_stream(tensor.device, copy)[0]


class _Borrowed:
    """Tensors that nobody uses any more but the kernels that are queued on some stream."""

    def __init__(self) -> None:
        # A finalizer may run in the middle of a capture, so it only adds to this.
        self.dropped: deque[tuple[torch.cuda.Stream, Tensor]] = deque()
        self._in_flight: list[tuple[torch.cuda.Event, list[Tensor]]] = []
        self._lock = threading.Lock()

    def release_finished(self) -> None:
        with self._lock:
            by_stream: dict[torch.cuda.Stream, list[Tensor]] = {}
            while self.dropped:
                stream, tensor = self.dropped.popleft()
                by_stream.setdefault(stream, []).append(tensor)
            self._in_flight = [held for held in self._in_flight if not held[0].query()]
            self._in_flight += [(stream.record_event(), held) for stream, held in by_stream.items()]


_borrowed = _Borrowed()


# CUDA graphs


class Graph:
    """The kernels that `work` queues on the GPU `device`, to be launched again with one call.

    Capturing runs none of them. What they allocate lies in a pool that lasts as long as the graph,
    and which it shares with the graph `beside`, if given: neither may then run while the other has
    values there that were free when it was captured.
    """

    def __init__(
        self, device: torch.device, work: Callable[[], Any], beside: Graph | None = None
    ) -> None:
        self._device = device
        self._graph = torch.cuda.CUDAGraph()
        pool = None if beside is None else beside._graph.pool()
        with on_capture_stream(device), _without_collection(), _own_blas_workspace():
            # "thread_local" lets a loader's threads go on calling CUDA during the capture.
            self._graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                self._graph.capture_end()

    def replay(self) -> None:
        with current(self._device):
            self._graph.replay()


@contextmanager
def on_capture_stream(device: torch.device) -> Iterator[None]:
    """Within `with`, work goes to the stream of captures, in order with what is around it."""
    main, side = torch.cuda.current_stream(device), _capture_stream(device)
    side.wait_stream(main)
    try:
        with _on_stream(side):
            yield
    finally:
        main.wait_stream(side)


def memory_for_graphs(device: torch.device) -> int:
    """The bytes that would be free on the GPU `device` without PyTorch's cache and graph pools."""
    with current(device):
        free, _ = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _without_collection() -> Iterator[None]:
    """The collector could destroy an old graph, which is forbidden while another is captured."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _own_blas_workspace() -> Iterator[None]:
    """Have cuBLAS take its workspace from the graph's pool, as PyTorch's compiler does.

    Otherwise all graphs of a stream use one, which PyTorch frees when any of them is destroyed.
    """
    clear = getattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None)
    clear()
    try:
        yield
    finally:
        clear()


# Generators


def seed(seed_of: Callable[[int], int]) -> None:
    """Seed each GPU's generator by its index. CUDA is not started, as a fork may yet come."""

    def apply() -> None:
        for index, generator in enumerate(torch.cuda.default_generators):
            generator.manual_seed(seed_of(index))

    # The public functions that wait for CUDA to start give all GPUs one seed.
    if hasattr(torch.cuda, "_lazy_call"):
        torch.cuda._lazy_call(apply, seed_all=True)
    elif torch.cuda.is_available():
        torch.cuda.init()
        apply()


def seed_one(device: torch.device, value: int) -> None:
    with current(device):
        torch.cuda.manual_seed(value)


def generator_states() -> list[Tensor]:
    """Of all GPUs, or of none if CUDA has not been started."""
    return torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []


def set_generator_states(states: Sequence[Tensor]) -> None:
    """Those of GPUs that are absent are passed over."""
    for index, state in zip(range(device_count()), states, strict=False):
        torch.cuda.init()  # Or a seed that waits for CUDA to start would be applied after this.
        torch.cuda.set_rng_state(state, index)


def fork_generators(*devices: torch.device) -> AbstractContextManager[Any]:
    """After `with`, the generators of the CPU and of these devices are as they were before."""
    gpus = list({device for device in devices if device.type == "cuda"})
    return torch.random.fork_rng(gpus, device_type="cuda")


# NCCL


def nccl_sum(buffers: Sequence[Tensor], total: Tensor) -> None:
    """Sum one buffer from each of some distinct GPUs into `total`, which is on the first."""
    torch.cuda.nccl.reduce(list(buffers), output=total, root=0)


def nccl_broadcast(buffers: Sequence[Tensor]) -> None:
    """Copy the first buffer over the others."""
    torch.cuda.nccl.broadcast(list(buffers), root=0)


def nccl_reduce_scatter(buffers: Sequence[Tensor], parts: Sequence[Tensor]) -> None:
    """Give each GPU's tensor in `parts` its equal part of the buffers' sum."""
    torch.cuda.nccl.reduce_scatter(list(buffers), list(parts))


def nccl_all_gather(parts: Sequence[Tensor], buffers: Sequence[Tensor]) -> None:
    """Fill each buffer with all `parts`, which may lie at their places in their own."""
    torch.cuda.nccl.all_gather(list(parts), list(buffers))
