"""A thread for each device, under the caller's settings."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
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


def has_cores_for(count: int) -> bool:
    """Whether PyTorch's kernels leave that many devices room to work at once.

    If each kernel uses all cores, one device after another is faster: idle OpenMP threads spin.
    """
    threads = torch.get_num_threads()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return threads == 1 or threads * count <= (cores or 1)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads."""
    return ThreadPoolExecutor(_MOST_THREADS, "modtrain-device")
