"""How much arithmetic a model needs, and how much this machine can do."""

import math
import time
from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from . import torch_networks
from .workloads import Job

_SECONDS = 5


@torch.no_grad()
def forward_flops(job: Job) -> float:
    """Those of one sample's products and convolutions. A backward pass has twice as many."""
    rows = torch.from_numpy(job.samples()[0][:2])
    # The counter does not know the CPU's fused attention.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        torch_networks.build(job.workload)(rows)
    return counter.get_total_flops() / len(rows)


@cache
def flops_a_second(precision: str, gpu: bool) -> float:
    """The best that a large matrix product reaches, as such or as a convolution.

    A CPU without instructions for bfloat16 is at its best when it widens that to float32.
    """
    if precision != "float32" and not gpu:
        return max(_measure(precision, gpu), flops_a_second("float32", gpu))
    return _measure(precision, gpu)


def _measure(precision: str, gpu: bool) -> float:
    size, kind = 8192 if gpu else 2048, {"device": "cuda" if gpu else "cpu"}
    left, right = (torch.randn(size, size, **kind).to(getattr(torch, precision)) for _ in range(2))
    image, filters = left.view(1, size, 1, size).permute(0, 3, 1, 2), right[:, :, None, None]
    ways = [lambda: left @ right.T, lambda: F.conv2d(image, filters)]
    # For some seconds, or a slow spell of a shared machine would pass for its peak.
    deadline, best = time.perf_counter() + _SECONDS, math.inf
    while time.perf_counter() < deadline:
        best = min(best, *(_seconds(way, gpu) for way in ways))
    return 2 * size**3 / best


def _seconds(work: Callable[[], torch.Tensor], gpu: bool) -> float:
    start = time.perf_counter()
    work()
    if gpu:
        torch.cuda.synchronize()
    return time.perf_counter() - start
