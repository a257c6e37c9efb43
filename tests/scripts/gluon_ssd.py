"""A single-shot detector of bright squares, from detection records with random crops."""

import logging
import random

import mxnet as mx
import numpy as np
from common import ByName
from mxnet import autograd, gluon, image, nd
from mxnet.gluon import nn

CLASSES, SIZES, RATIOS, BATCH = 2, [[0.25, 0.4], [0.55, 0.7]], [1, 2, 0.5], 8
ANCHORS = len(SIZES[0]) + len(RATIOS) - 1


def pack(prefix, count):
    writer = mx.recordio.MXIndexedRecordIO(prefix + ".idx", prefix + ".rec", "w")
    for key in range(count):
        pixels, label = np.random.randint(0, 60, (40, 48, 3), "uint8"), [2, 5]
        for _ in range(1 + key % 2):
            kind, side, (x, y) = (
                np.random.randint(CLASSES),
                np.random.randint(11, 20),
                np.random.randint(0, 20, 2),
            )
            pixels[y : y + side, x : x + side, kind] = 255
            label += [kind, x / 48, y / 40, (x + side) / 48, (y + side) / 40]
        header = mx.recordio.IRHeader(0, label, key, 0)
        writer.write_idx(key, mx.recordio.pack_img(header, pixels, quality=3, img_fmt=".png"))
    writer.close()


def down_sample(channels):
    block = nn.Sequential()
    block.add(
        nn.Conv2D(channels, 3, 2, 1, use_bias=False),
        nn.BatchNorm(in_channels=channels),
        nn.Activation("tanh"),
    )
    return block


def flatten(predictions):
    return nd.concat(*[each.transpose((0, 2, 3, 1)).flatten() for each in predictions], dim=1)


class TinySSD(nn.Block):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.base = down_sample(8)
        for scale in range(2):
            setattr(self, f"blk_{scale}", down_sample(16))
            setattr(self, f"cls_{scale}", nn.Conv2D(ANCHORS * (CLASSES + 1), 3, padding=1))
            setattr(self, f"box_{scale}", nn.Conv2D(ANCHORS * 4, 3, padding=1))

    def forward(self, x):
        x, anchors, classes, boxes = self.base(x), [], [], []
        for scale in range(2):
            x = getattr(self, f"blk_{scale}")(x)
            anchors.append(nd.contrib.MultiBoxPrior(x, sizes=SIZES[scale], ratios=RATIOS))
            classes.append(getattr(self, f"cls_{scale}")(x))
            boxes.append(getattr(self, f"box_{scale}")(x))
        return (
            nd.concat(*anchors, dim=1),
            flatten(classes).reshape((0, -1, CLASSES + 1)),
            flatten(boxes),
        )


class FocalLoss(gluon.loss.Loss):
    def __init__(self, **kwargs):
        super().__init__(None, 0, **kwargs)

    def hybrid_forward(self, F, output, label):
        share = F.pick(F.softmax(output), label, axis=-1, keepdims=True)
        return F.mean(-((1 - share) ** 2) * F.log(share), axis=self._batch_axis, exclude=True)


random.seed(1)
pack("squares", 4 * BATCH)
train_iter = image.ImageDetIter(
    BATCH,
    (3, 32, 32),
    path_imgrec="squares.rec",
    path_imgidx="squares.idx",
    shuffle=True,
    rand_crop=0.5,
    rand_pad=0.3,
    rand_mirror=True,
    min_object_covered=0.9,
    inter_method=1,
    mean=True,
    std=True,
)
net = TinySSD()
net.initialize(init=ByName())
trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.5, "wd": 5e-4})
class_loss, box_loss = FocalLoss(), gluon.loss.HuberLoss()

for epoch in range(3):
    train_iter.reset()
    error = mx.metric.MAE()
    for batch in train_iter:
        with autograd.record():
            anchors, classes, boxes = net(batch.data[0])
            offsets, masks, labels = nd.contrib.MultiBoxTarget(
                anchors, batch.label[0], classes.transpose((0, 2, 1))
            )
            loss = class_loss(classes, labels) + box_loss(boxes * masks, offsets * masks)
        loss.backward()
        trainer.step(BATCH)
        error.update([offsets], [boxes * masks])
    logging.info("epoch %d, loss %f, box error %f", epoch, loss.mean().asscalar(), error.get()[1])

anchors, classes, boxes = net(batch.data[0][:1])
found = nd.contrib.MultiBoxDetection(classes.softmax().transpose((0, 2, 1)), boxes, anchors)
logging.info("best: %s", " ".join(f"{value:.6f}" for value in found[0, 0].asnumpy() + 1))
net.save_parameters("ssd.params")
