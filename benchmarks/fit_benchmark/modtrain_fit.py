"""modtrain's `fit`, on each kind of model and of batch."""

import contextlib
import os
import threading
from typing import Any

import torch

import modtrain as mx

from . import torch_networks
from .module_fit import ModuleFit
from .trainer import going_round
from .workloads import Job, Weights

NORMALISATION: dict[str, Any] = {"mean_r": 123.68, "mean_g": 116.78, "mean_b": 103.94}
NORMALISATION |= {"std_r": 58.39, "std_g": 57.12, "std_b": 57.38}


class SymbolFit(ModuleFit):
    def __init__(self, job: Job, **options: Any) -> None:
        super().__init__(mx, job, precision=job.workload.precision, **options)


class NetworkFit(SymbolFit):
    """The hand-written loop's own `torch.nn.Module`."""

    def weights(self) -> Weights:
        return torch_networks.weights_of(self._network)

    def _create(self, **options: Any) -> Any:
        network = torch_networks.build(self.workload)
        self._network = torch_networks.with_weights(network, self.job.first_weights())
        # As the hand-written loop does. Or each round would move the model there and back.
        self._network.to("cuda" if self.job.gpu else "cpu", memory_format=torch.channels_last)
        return mx.mod.Module(self._network, loss="cross_entropy", **options)

    def _initialise(self) -> None:
        """The model has its weights."""


class NetworkPredict(NetworkFit):
    """It predicts, and gives the norm of its outputs in the place of an accuracy."""

    def train(self, steps: int) -> float:
        return float(self.module.predict(self._source(steps)).norm().asscalar())


class TwoDeviceFit(SymbolFit):
    """Ready-made batches for two contexts: whole, or as lists of their halves."""

    def __init__(self, job: Job, as_lists: bool) -> None:
        contexts = [mx.gpu(0)] * 2 if job.gpu else [mx.cpu(0), mx.cpu(1)]
        super().__init__(job, context=contexts)

        def half(batch: Any, index: int) -> Any:
            size, context = self.workload.batch_size // 2, contexts[index]
            rows = slice(index * size, (index + 1) * size)
            data, label = (each[0][rows].copyto(context) for each in (batch.data, batch.label))
            return mx.io.DataBatch([data], [label])

        self._batches = [
            [half(batch, 0), half(batch, 1)] if as_lists else batch for batch in self._iterator
        ]
        del self._iterator

    def _source(self, steps: int) -> Any:
        return list(going_round(self._batches, steps))


class RecordFit(SymbolFit):
    """From JPEGs in a record file, with ImageNet's usual crop and flip."""

    def _open(self) -> Any:
        return mx.io.ImageRecordIter(
            path_imgrec=f"{self.job.folder}/images.rec",
            path_imgidx=f"{self.job.folder}/images.idx",
            data_shape=self.workload.shape,
            batch_size=self.workload.batch_size,
            shuffle=True,
            random_resized_crop=True,
            min_random_area=0.08,
            min_aspect_ratio=3 / 4,
            max_aspect_ratio=4 / 3,
            rand_mirror=True,
            preprocess_threads=len(os.sched_getaffinity(0)),
            context=self.context,
            **NORMALISATION,
        )

    def _source(self, steps: int) -> Any:
        # The loader runs on from one stretch to the next, as it would within a long epoch.
        return mx.io.ResizeIter(self._iterator, steps, reset_internal=False)


class WatchedFit(SymbolFit):
    """With the bar on a pseudo-terminal, the guard, and both loggers reporting every 10 steps.

    A round is a whole call of `fit`, so it also pays for opening the logs.
    """

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        screen, terminal = os.openpty()

        def read_screen() -> None:
            with contextlib.suppress(OSError):
                while os.read(screen, 1 << 16):
                    pass

        threading.Thread(target=read_screen, daemon=True).start()
        self.fit_options["callbacks"] = [
            mx.callback.ProgressBar(stream=os.fdopen(terminal, "w", encoding="utf-8")),
            mx.callback.GradientGuard(),
            mx.callback.CSVLogger(job.folder / "log.csv", every=10),
            mx.callback.TensorBoard(job.folder, every=10),
        ]
