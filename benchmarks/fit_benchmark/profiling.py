"""Where the time of a step of `fit` goes. This runs in the contender's process."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

from modtrain.training.trainer import Trainer

from . import table
from .module_fit import ModuleFit

_KERNELS_SHOWN = 16


class Timers:
    def __init__(self, gpu: bool) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.calls: Counter[str] = Counter()
        self._gpu = gpu

    def around(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **keywords: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments, **keywords)
            if self._gpu:
                torch.cuda.synchronize()
            self.seconds[name] += time.perf_counter() - start
            self.calls[name] += 1
            return result

        return timed


def profile(trainer: ModuleFit, steps: int) -> str:
    """Two Markdown tables. Each has a run of its own, so as not to time the other's timers."""
    name, plain = trainer.workload.title, Timers(trainer.job.gpu)
    plain.around("step", trainer.train)(steps)
    lines = [f"{name}: {1000 * plain.seconds['step'] / steps:.3f} ms a step, without timers.", ""]

    stages = _stages(trainer, steps)
    lines.append(table.heading({f"{name}, by stage": "---", "ms a step": "--:", "share": "--:"}))
    lines += [table.row([stage, *_cells(stages, stage, steps)]) for stage in stages]

    step = trainer.module._exec_group.execs[0].phases[True].runner
    if hasattr(step, "forward_calls"):
        title, kernels = "forward and backward, by kernel", _replayed(trainer, step, steps)
    else:
        title, kernels = "the whole step, by torch.profiler", _profiled(trainer, steps)
    _keep_largest(kernels)
    columns = {f"{name}, {title}": "---", "calls": "--:", "ms a step": "--:", "share": "--:"}
    lines += ["", table.heading(columns)]
    for kernel in kernels.seconds:
        calls = f"{kernels.calls[kernel] / steps:.3g}"
        lines.append(table.row([kernel, calls, *_cells(kernels.seconds, kernel, steps)]))
    return "\n".join(lines)


def _stages(trainer: ModuleFit, steps: int) -> dict[str, float]:
    """On a GPU each stage is waited for, so none overlaps another as it otherwise would."""
    module, timers = trainer.module, Timers(trainer.job.gpu)
    group = module._exec_group
    places = {
        "read": (Trainer, "_fetch"),
        "load and forward": (group, "forward"),
        "forward": (group.execs[0], "forward"),
        "backward": (group.execs[0], "backward"),
        "update": (module, "update"),
        "metric": (module, "update_metric"),
    }
    with ExitStack() as stack:
        for name, (owner, method) in places.items():
            timed = timers.around(name, getattr(owner, method))
            stack.enter_context(patch.object(owner, method, timed))
        timers.around("all", trainer.train)(steps)
    if missed := [name for name in places if timers.calls[name] < steps]:
        raise RuntimeError(f"`fit` no longer goes through the methods that time {missed}")

    seconds = timers.seconds
    stages = {name: seconds[name] for name in ("forward", "backward", "update", "metric")}
    loading = seconds["load and forward"] - seconds["forward"]
    stages["reading and loading the batch"] = seconds["read"] + loading
    return stages | {"the rest of the loop": seconds["all"] - sum(stages.values())}


def _replayed(trainer: ModuleFit, step: Any, steps: int) -> Timers:
    timers = Timers(gpu=False)
    for side, calls in (("forward", step.forward_calls), ("backward", step.backward_calls)):
        calls[:] = [(name, timers.around(f"{side}: `{name}`", call)) for name, call in calls]
    trainer.train(steps)
    return timers


def _profiled(trainer: ModuleFit, steps: int) -> Timers:
    gpu = trainer.job.gpu
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if gpu else [])]
    with torch.profiler.profile(activities=activities) as profiler:
        trainer.train(steps)
    timers = Timers(gpu)
    for event in profiler.key_averages():
        # An operator's time on the GPU is that of its kernels, which are events too.
        if event.device_type == (DeviceType.CUDA if gpu else DeviceType.CPU):
            name = f"`{event.key[:70]}`"
            own = event.self_device_time_total if gpu else event.self_cpu_time_total
            timers.seconds[name] += own / 1e6
            timers.calls[name] += event.count
    return timers


def _keep_largest(timers: Timers) -> None:
    """Sort the kernels by their time, and sum up all but the first few."""
    seconds = timers.seconds
    names = sorted(seconds, key=seconds.__getitem__, reverse=True)
    timers.seconds = {name: seconds[name] for name in names[:_KERNELS_SHOWN]}
    if others := names[_KERNELS_SHOWN:]:
        label = f"{len(others)} others"
        timers.seconds[label] = sum(seconds[name] for name in others)
        timers.calls[label] = sum(timers.calls[name] for name in others)


def _cells(seconds: dict[str, float], name: str, steps: int) -> list[str]:
    return [f"{1000 * seconds[name] / steps:.3f}", f"{seconds[name] / sum(seconds.values()):.1%}"]
