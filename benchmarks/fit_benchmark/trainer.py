"""What each contender has to do."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import TypeVar

from .workloads import Job, Weights

Batch = TypeVar("Batch")


class Trainer(ABC):
    """SGD with momentum from the job's first weights, with a running accuracy.

    The samples are put on the device beforehand, as a DALI pipeline would leave them.
    """

    def __init__(self, job: Job, rate: float | None = None) -> None:
        self.job, self.workload = job, job.workload
        self.rate = self.workload.rate if rate is None else rate

    @abstractmethod
    def train(self, steps: int) -> float:
        """Take more steps, wait for the device, and return the accuracy over those steps."""

    @abstractmethod
    def weights(self) -> Weights: ...


def going_round(batches: Sequence[Batch], steps: int) -> Iterator[Batch]:
    return islice(cycle(batches), steps)
