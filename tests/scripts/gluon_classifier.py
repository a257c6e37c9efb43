"""A hybridized residual network on two devices, from a `DataLoader` with transforms."""

import logging

import mxnet as mx
import numpy as np
from common import DEVICES, ByName, digits
from mxnet import autograd as ag
from mxnet import gluon
from mxnet.gluon import nn
from mxnet.gluon.data.vision import transforms


class Residual(nn.HybridBlock):
    def __init__(self, channels, same_shape=True, **kwargs):
        super().__init__(**kwargs)
        self.same_shape = same_shape
        with self.name_scope():
            strides = 1 if same_shape else 2
            self.conv1 = nn.Conv2D(channels, 3, strides, padding=1, use_bias=False)
            self.bn1 = nn.BatchNorm()
            if not same_shape:
                self.conv2 = nn.Conv2D(channels, kernel_size=1, strides=strides)

    def hybrid_forward(self, F, x):
        out = self.bn1(self.conv1(x))
        return F.tanh(out + (x if self.same_shape else self.conv2(x)))


def loader(images, classes, shuffle):
    pixels = mx.nd.array(images.transpose(0, 2, 3, 1) * 255, dtype="uint8")
    prepare = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.3, 0.4)])
    dataset = gluon.data.ArrayDataset(pixels, classes.astype(np.int)).transform_first(prepare)
    return gluon.data.DataLoader(dataset, batch_size=50, shuffle=shuffle, last_batch="keep")


def shards(batch):
    return [gluon.utils.split_and_load(each, DEVICES, even_split=False) for each in batch]


def evaluate(data):
    metric = mx.metric.create(["accuracy", mx.metric.TopKAccuracy(3)])
    for batch in data:
        images, labels = shards(batch)
        metric.update(labels, [net(x) for x in images])
    return metric.get_name_value()


if not hasattr(np, "int"):  # Real MXNet runs this on a NumPy that has lost the name.
    assert not hasattr(mx, "__modtrain_version__")
    np.int = int

net = nn.HybridSequential()
with net.name_scope():
    net.add(nn.Conv2D(16, 3, padding=1), Residual(16), Residual(32, same_shape=False))
    net.add(nn.AvgPool2D(2), nn.Dense(10))
net.initialize(ByName(), ctx=DEVICES)
net.hybridize(static_alloc=True)

images, classes = digits(500)
train_data, val_data = (
    loader(images[:415], classes[:415], True),
    loader(images[415:], classes[415:], False),
)
settings = {"learning_rate": 0.05, "momentum": 0.9, "wd": 1e-3}
trainer = gluon.Trainer(net.collect_params(), "nag", settings)
criterion = gluon.loss.SoftmaxCrossEntropyLoss()

for epoch in range(4):
    if epoch == 2:
        trainer.set_learning_rate(trainer.learning_rate * 0.1)
    total = 0
    for batch in train_data:
        with ag.record():
            losses = [
                criterion(net(x), y.astype("float32")) for x, y in zip(*shards(batch), strict=True)
            ]
        ag.backward(losses)
        trainer.step(batch[0].shape[0])
        total += sum(loss.sum().asscalar() for loss in losses)
    logging.info("[Epoch %d] loss=%f validation: %s", epoch, total / 415, evaluate(val_data))

net.save_parameters("classifier.params")
net.export("exported", epoch)
