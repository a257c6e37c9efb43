"""How the devices' passes run: one after another, side by side, or in lockstep."""

from collections.abc import Mapping
from functools import partial

import torch

from .. import _cuda
from .._distributed import ProcessGroup, naming_lost_shards
from ..engine.base import DeviceExecutor, Engine
from .lockstep import Lockstep
from .model_errors import on_device
from .threads import Job, has_cores_for, run_in_threads

Jobs = Mapping[DeviceExecutor, Job]

# A pass that computes fewer values spends its time in Python, where threads wait on each other.
_WORTH_A_THREAD = 1e5


def forward_is_self_contained(executors: list[DeviceExecutor], is_train: bool) -> bool:
    """Whether these passes may run side by side, and gain by it."""

    def is_so(executor: DeviceExecutor) -> bool:
        with on_device(executor):
            return executor.forward_is_self_contained(is_train)

    return _are_worth_threads(executors) and all(map(is_so, executors))


def backward_is_self_contained(executors: list[DeviceExecutor]) -> bool:
    """Likewise."""
    return _are_worth_threads(executors) and all(e.backward_is_self_contained() for e in executors)


def in_turn(jobs: Jobs) -> None:
    for executor, job in jobs.items():
        with on_device(executor), naming_lost_shards(executor.engine.shard_workers):
            job()


def side_by_side(engine: Engine, jobs: Jobs) -> None:
    """For passes that run none of a user's Python, and draw no random numbers."""
    with engine.in_threads():
        run_in_threads(_located(jobs), [executor.replica.device for executor in jobs])


def in_lockstep(
    engine: Engine, jobs: Jobs, workers: ProcessGroup, first: torch.device, *, is_filler: bool
) -> None:
    """For training passes with synchronised BatchNorm. The `first` device speaks for all."""
    devices = [executor.replica.device for executor in jobs]
    with (
        # Each pass sets this for the whole process, and they do not end in reverse order.
        _cuda.running(devices[0], autotune=all(executor.autotunes for executor in jobs)),
        engine.sharing_statistics(len(jobs)) as paused,
    ):
        options = {"every_layer": engine.syncs_every_batch_norm, "is_filler": is_filler}
        Lockstep(devices, workers, first, paused, **options).run(_located(jobs))


def _are_worth_threads(executors: list[DeviceExecutor]) -> bool:
    """GPUs work at once without them, as the host only queues their kernels."""
    are_cpus = len(executors) > 1 and all(e.replica.device.type == "cpu" for e in executors)
    return (
        are_cpus
        and min(e.work for e in executors) >= _WORTH_A_THREAD
        and has_cores_for(len(executors))
    )


def _located(jobs: Jobs) -> list[Job]:
    return [partial(in_turn, {executor: job}) for executor, job in jobs.items()]
