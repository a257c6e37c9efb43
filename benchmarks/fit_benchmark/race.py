"""Contenders taking turns at short rounds, so that a slow spell of the machine falls on all."""

import time
from contextlib import ExitStack
from typing import TypeVar

from . import peak, referee
from .heats import Contender, Heat
from .remote import Remote
from .results import Entry, Race
from .workloads import Job

Item = TypeVar("Item")


def race(heat: Heat, job: Job, rounds: int, cpu_time: bool) -> Race:
    workload, contenders = job.workload, [heat.ours, *(peer.contender for peer in heat.peers)]
    if reads_records := any(contender.reads_records for contender in contenders):
        _write_records(job)
    with ExitStack() as stack:
        runners = [_warmed_up(contender, job, cpu_time, stack) for contender in contenders]
        entries = [entry for _, entry in runners]
        if heat.predicts:
            referee.check_predictions(job, entries[0], entries[1:])
        elif not reads_records:
            referee.check(job, entries[0], entries[1:])
        for turn in range(rounds):
            for remote, entry in rotated(runners, turn):
                seconds = remote.call("train", workload.round_steps).seconds
                entry.rates.append(workload.round_steps * workload.batch_size / seconds)
                remote.call("come_to_rest")
        for remote, entry in runners:
            entry.megabytes = remote.call("peak_megabytes")
    for entry, peer in zip(entries[1:], heat.peers, strict=True):
        entry.speed_target, entry.memory_target = peer.speed_target, peer.memory_target
    flops = peak.forward_flops(job) * (1 if heat.predicts else 3)
    peak_rate = peak.flops_a_second(workload.precision, job.gpu) / flops
    return Race(workload.title, entries[0], entries[1:], peak_rate)


def rotated(items: list[Item], turn: int) -> list[Item]:
    first = turn % len(items)
    return items[first:] + items[:first]


def _warmed_up(
    contender: Contender, job: Job, cpu_time: bool, stack: ExitStack
) -> tuple[Remote, Entry]:
    """Start a contender while all others are at rest, and take it up to its first round."""
    workload, started = job.workload, time.perf_counter()
    remote = stack.enter_context(Remote(contender, job, cpu_time))
    remote.call("begin", 1)
    start_up = remote.call("cpu_seconds") if cpu_time else time.perf_counter() - started
    entry = Entry(contender.name, start_up)
    entry.warm_up, entry.accuracy = remote.call("train", workload.checked_step - 1)
    weights = remote.call("weights")
    remote.call("forget_trials")
    if not contender.reads_records:
        entry.loss = referee.loss(job, weights)
    remote.call("come_to_rest")
    return remote, entry


def _write_records(job: Job) -> None:
    import loader

    count = job.workload.round_steps * job.workload.batch_size
    loader.write_records(job.folder / "images", loader.make_images(None), count)
