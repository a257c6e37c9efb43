"""A contender's own process, which answers a `Remote`."""

import importlib
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from .heats import Contender
from .trainer import Trainer
from .workloads import Job, Weights


class Stretch(NamedTuple):
    seconds: float
    accuracy: float


class Worker:
    trainer: Trainer

    def __init__(self, contender: Contender, job: Job, cpu_time: bool) -> None:
        module, name = contender.trainer.split(".")
        self._class = getattr(importlib.import_module(f".{module}", __package__), name)
        self._contender, self._job = contender, job
        self._clock = time.process_time if cpu_time else time.perf_counter

    def begin(self, steps: int) -> Stretch:
        """Set up, and take the first steps."""
        start = self._clock()
        self.trainer = self._class(self._job, **self._contender.options)
        accuracy = self.trainer.train(steps)
        return Stretch(self._clock() - start, accuracy)

    def train(self, steps: int) -> Stretch:
        if self._contender.reads_records:
            # This uses up the batches that the loader made while it waited, which would be free.
            self.trainer.train(steps)
        start = self._clock()
        accuracy = self.trainer.train(steps)
        return Stretch(self._clock() - start, accuracy)

    def weights(self) -> Weights:
        return self.trainer.weights()

    def cpu_seconds(self) -> float:
        return time.process_time()

    def come_to_rest(self) -> None:
        """Wait for its threads to stop spinning or working ahead, so that they slow no other."""
        for _ in range(200):
            before = time.process_time()
            time.sleep(0.05)
            if time.process_time() - before < 0.005:
                return

    def forget_trials(self) -> None:
        """cuDNN tries its algorithms in whatever memory is free, which says nothing of a need."""
        if self._job.gpu and (torch := sys.modules.get("torch")):
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def peak_megabytes(self) -> float | None:
        if self._job.gpu:
            torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
            # Reserved, as the activations of a CUDA graph do not count as allocated.
            of_torch = torch.cuda.max_memory_reserved() if torch else 0
            of_jax = jax.devices("gpu")[0].memory_stats()["peak_bytes_in_use"] if jax else 0
            return (of_torch + of_jax) / 1e6
        # getrusage would include the parent's peak, from before the exec.
        if not (status := Path("/proc/self/status")).exists():
            return None
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6

    def profile(self, steps: int) -> str:
        from .module_fit import ModuleFit
        from .profiling import profile

        assert isinstance(self.trainer, ModuleFit)
        return profile(self.trainer, steps)


def serve() -> None:
    pipe = Connection(int(sys.argv[1]))
    worker = Worker(*pipe.recv())
    while True:
        method, arguments = pipe.recv()
        pipe.send(getattr(worker, method)(*arguments))
