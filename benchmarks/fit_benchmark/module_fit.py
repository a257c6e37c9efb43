"""`Module.fit`, in the words that modtrain and real MXNet share."""

import logging
import warnings
from typing import Any

import numpy as np

from . import symbols
from .trainer import Trainer
from .workloads import MOMENTUM, Job, Weights


class ModuleFit(Trainer):
    """Each stretch is one call of `fit`, on an `NDArrayIter`."""

    def __init__(
        self, mx: Any, job: Job, rate: float | None = None, cpus: int = 1, **module_options: Any
    ) -> None:
        super().__init__(job, rate)
        self.mx, self.context = mx, mx.gpu() if job.gpu else mx.cpu()
        self.fit_options: dict[str, Any] = {}
        self._metric = mx.metric.Accuracy(axis=2 if job.workload.vocabulary else 1)
        self._iterator = self._open()
        contexts = self.context if cpus == 1 else [mx.cpu(index) for index in range(cpus)]
        self.module = self._create(**{"context": contexts, **module_options})
        self.module.bind(self._iterator.provide_data, self._iterator.provide_label)
        self._initialise()
        self.module.init_optimizer(**self._optimizer())

    def train(self, steps: int) -> float:
        source = self._source(steps)
        self.module.fit(source, eval_metric=self._metric, num_epoch=1, **self.fit_options)
        return float(self._metric.get()[1])

    def weights(self) -> Weights:
        params, _ = self.module.get_params()
        values = (params[name].asnumpy() for name in self.module._param_names)
        return dict(zip(self.job.first_weights(), values, strict=True))

    def _open(self) -> Any:
        dtype = "int64" if self.workload.vocabulary else "float32"
        data, labels = (self.mx.nd.array(each, self.context, dtype) for each in self._samples())
        return self.mx.io.NDArrayIter(data, labels, self.workload.batch_size)

    def _samples(self) -> tuple[np.ndarray, np.ndarray]:
        return self.job.samples()

    def _create(self, **options: Any) -> Any:
        return self.mx.mod.Module(getattr(symbols, self.workload.network)(self.mx), **options)

    def _initialise(self) -> None:
        values = map(self.mx.nd.array, self.job.first_weights().values())
        self.module.init_params(arg_params=dict(zip(self.module._param_names, values, strict=True)))

    def _optimizer(self) -> dict[str, Any]:
        return {"optimizer_params": {"learning_rate": self.rate, "momentum": MOMENTUM}}

    def _source(self, steps: int) -> Any:
        self._iterator.reset()
        if steps == self.workload.batches:
            return self._iterator
        return self.mx.io.ResizeIter(self._iterator, steps)


class MXNetFit(ModuleFit):
    def __init__(self, job: Job, rate: float | None = None, cpus: int = 1) -> None:
        # Each call of its `fit` remarks that the module is already set up.
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        # MXNet needs this alias. modtrain's `import_mxnet` sets it too, but would import torch.
        vars(np).setdefault("bool", bool)
        import mxnet

        super().__init__(mxnet, job, rate, cpus)
