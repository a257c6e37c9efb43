"""A thread for each device, under the caller's settings."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from functools import cache

import torch

from .. import _cuda

Job = Callable[[], None]

# Threads are started as they are needed. Jobs wait for each other, so none may wait for a thread.
_MOST_THREADS = 1024


def run_in_threads(jobs: Sequence[Job], devices: Sequence[torch.device]) -> None:
    """The first runs on this one. When all have ended, the first of their errors is raised."""
    threads, is_inference = torch.get_num_threads(), torch.is_inference_mode_enabled()
    has_grad, kind = torch.is_grad_enabled(), devices[0].type
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    streams = [_cuda.current_stream(device) for device in devices]

    def as_here(job: Job) -> None:
        # PyTorch keeps all of these for each thread.
        with ExitStack() as stack:
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)
            stack.enter_context(torch.inference_mode(is_inference))
            stack.enter_context(torch.set_grad_enabled(has_grad))
            if autocast is not None:
                stack.enter_context(torch.autocast(kind, autocast))
            stack.enter_context(_cuda.with_streams(streams))
            job()

    others = [_pool(os.getpid()).submit(copy_context().run, as_here, job) for job in jobs[1:]]
    try:
        jobs[0]()
    finally:
        wait(others)
    for other in others:
        other.result()


@contextmanager
def cores_shared_by(count: int) -> Iterator[None]:
    """Within `with`, PyTorch's kernels take this part of their threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads // count))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads."""
    return ThreadPoolExecutor(_MOST_THREADS, "modtrain-device")
