"""A DCGAN: two networks, two trainers, and a generator whose graph outlives a backward pass."""

import logging

import mxnet as mx
import numpy as np
from common import ByName, digits
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

BATCH = 64

netG = nn.HybridSequential(prefix="g_")
with netG.name_scope():
    netG.add(
        nn.Conv2DTranspose(32, 4, 1, 0, use_bias=False), nn.BatchNorm(), nn.Activation("softrelu")
    )
    netG.add(nn.Conv2DTranspose(1, 4, 2, 1, use_bias=False), nn.Activation("tanh"))

netD = nn.HybridSequential(prefix="d_")
with netD.name_scope():
    netD.add(nn.Conv2D(16, 4, 2, 1, use_bias=False), nn.ELU())
    netD.add(nn.Conv2D(16, 3, 1, 1, use_bias=False), nn.BatchNorm(), nn.ELU())
    netD.add(nn.Conv2D(1, 4, 1, 0, use_bias=False))

trainers = []
for net in (netG, netD):
    net.initialize(ByName())
    net.hybridize()
    settings = {"learning_rate": 0.002, "beta1": 0.5, "epsilon": 1e-4}
    trainers.append(gluon.Trainer(net.collect_params(), "adam", settings))
trainerG, trainerD = trainers

loss = gluon.loss.SigmoidBinaryCrossEntropyLoss()
real_label, fake_label = nd.ones((BATCH,)), nd.zeros((BATCH,))
metric = mx.metric.CustomMetric(lambda label, pred: ((pred.ravel() > 0) == label).mean(), "facc")
train_data = mx.io.NDArrayIter(digits(4 * BATCH)[0] * 2 - 1, batch_size=BATCH)

for epoch in range(3):
    train_data.reset()
    metric.reset()
    for batch in train_data:
        noise = nd.array(np.random.normal(size=(BATCH, 8, 1, 1)))
        with autograd.record():
            output = netD(batch.data[0]).reshape((-1, 1))
            errD_real = loss(output, real_label)
            metric.update([real_label], [output])
            fake = netG(noise)
            output = netD(fake.detach()).reshape((-1, 1))
            errD = errD_real + loss(output, fake_label)
            errD.backward()
            metric.update([fake_label], [output])
        trainerD.step(BATCH)

        with autograd.record():
            errG = loss(netD(fake).reshape((-1, 1)), real_label)
            errG.backward()
        trainerG.step(BATCH)
    errors = nd.mean(errD).asscalar(), nd.mean(errG).asscalar()
    logging.info("epoch %d: D %f, G %f, %s=%f", epoch, *errors, *metric.get())

nd.waitall()
netG.save_parameters("generator.params")
netD.save_parameters("discriminator.params")
