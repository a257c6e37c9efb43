"""Lightning's `Trainer` as it comes, told only the device and the precision."""

import logging
import threading
import warnings
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Any

import lightning  # type: ignore[import-not-found]
import torch

from .torch_loop import TorchTrainer
from .trainer import going_round
from .workloads import MOMENTUM, Job

PRECISIONS = {"float32": "32-true", "bfloat16": "bf16-mixed"}


class LightningFit(TorchTrainer):
    """One endless epoch on a thread, which waits between stretches.

    A call of its `fit` for each would charge every round for a checkpoint, and for moving the
    model to the device and back.
    """

    def __init__(self, job: Job, rate: float | None = None) -> None:
        super().__init__(job, rate, torch.contiguous_format)
        warnings.filterwarnings("ignore", module="lightning")
        logging.disable(logging.INFO)
        self.correct = torch.zeros((), dtype=torch.int64, device=self.device)
        self._stretches: SimpleQueue[int] = SimpleQueue()
        self._answers: SimpleQueue[int | BaseException] = SimpleQueue()
        threading.Thread(target=self._fit, daemon=True).start()

    def train(self, steps: int) -> float:
        self._stretches.put(steps)
        if isinstance(correct := self._answers.get(), BaseException):
            raise correct
        return correct / (steps * self.workload.batch_size)

    def _fit(self) -> None:
        try:
            trainer = lightning.Trainer(
                accelerator=self.device,
                devices=1,
                precision=PRECISIONS[self.workload.precision],
                max_epochs=1,
                default_root_dir=self.job.folder,
            )
            trainer.fit(_Classifier(self), self)
        except BaseException as error:
            self._answers.put(error)

    def __iter__(self) -> Iterator[Any]:
        """The epoch's batches."""
        while True:
            yield from going_round(self.batches, self._stretches.get())
            correct = int(self.correct)
            self.correct.zero_()
            self._answers.put(correct)

    def __len__(self) -> int:
        # Without a length, Lightning would ask for each batch a step ahead.
        return 10**9


class _Classifier(lightning.LightningModule):
    def __init__(self, owner: LightningFit) -> None:
        super().__init__()
        self.owner, self.network = owner, owner.network

    def training_step(self, batch: Any) -> torch.Tensor:
        loss, hits = self.owner.loss_and_hits(*batch)
        self.owner.correct += hits
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), self.owner.rate, MOMENTUM)
