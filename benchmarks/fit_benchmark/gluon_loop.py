"""A hybridized ResNet-20 in Gluon's own loop, in the words that modtrain and real MXNet share."""

import importlib
from typing import Any

import numpy as np

from .trainer import Trainer, going_round
from .workloads import MOMENTUM, RESNET20_STAGES, Job, Weights


class GluonLoop(Trainer):
    def __init__(self, job: Job, library: str, rate: float | None = None) -> None:
        super().__init__(job, rate)
        vars(np).setdefault("bool", bool)  # MXNet needs this alias.
        self.mx = mx = importlib.import_module(library)
        context, rows = mx.gpu() if job.gpu else mx.cpu(), self.workload.batch_size
        data, labels = (mx.nd.array(each, context) for each in job.samples())
        self._batches = [
            (data[at : at + rows], labels[at : at + rows]) for at in range(0, len(data), rows)
        ]

        self._net = resnet20(mx)
        self._net.initialize(ctx=context)
        self._params = [p for p in self._net.collect_params().values() if p.grad_req != "null"]
        for param, values in zip(self._params, job.first_weights().values(), strict=True):
            param.set_data(mx.nd.array(values))
        self._loss = mx.gluon.loss.SoftmaxCrossEntropyLoss()
        for block in (self._net, self._loss):
            block.hybridize(static_alloc=True, static_shape=True)
        settings = {"learning_rate": self.rate, "momentum": MOMENTUM}
        self._trainer = mx.gluon.Trainer(self._params, "sgd", settings)

    def train(self, steps: int) -> float:
        metric = self.mx.metric.Accuracy()
        for data, labels in going_round(self._batches, steps):
            with self.mx.autograd.record():
                scores = self._net(data)
                loss = self._loss(scores, labels)
            loss.backward()
            self._trainer.step(len(data))
            metric.update([labels], [scores])
        self.mx.nd.waitall()
        return float(metric.get()[1])

    def weights(self) -> Weights:
        values = (param.data().asnumpy() for param in self._params)
        return dict(zip(self.job.first_weights(), values, strict=True))


def resnet20(mx: Any) -> Any:
    nn = mx.gluon.nn

    def chain(*blocks: Any) -> Any:
        sequence = nn.HybridSequential()
        sequence.add(*blocks)
        return sequence

    def conv_bn(filters: int, size: int, stride: int = 1) -> Any:
        return chain(nn.Conv2D(filters, size, stride, size // 2, use_bias=False), nn.BatchNorm())

    class Residual(nn.HybridBlock):
        def __init__(self, width: int, stride: int) -> None:
            super().__init__()
            self.body = chain(conv_bn(width, 3, stride), nn.Activation("relu"), conv_bn(width, 3))
            self.shortcut = chain() if stride == 1 else conv_bn(width, 1, stride)

        def hybrid_forward(self, F: Any, x: Any) -> Any:
            return F.Activation(self.body(x) + self.shortcut(x), act_type="relu")

    net = chain(conv_bn(16, 3), nn.Activation("relu"))
    for width, blocks, first_stride in RESNET20_STAGES:
        net.add(*(Residual(width, 1 if block else first_stride) for block in range(blocks)))
    net.add(nn.GlobalAvgPool2D(), nn.Dense(10))
    return net
