"""A word-level LSTM with tied weights, truncated backpropagation and clipped gradients."""

import codecs
import contextlib
import io
import logging
import math

import mxnet as mx
from common import ByName
from mxnet import autograd, gluon
from mxnet.gluon import nn, rnn

BATCH, STEPS, WIDTH = 6, 7, 24


class RNNModel(gluon.Block):
    def __init__(self, vocab_size, **kwargs):
        super().__init__(**kwargs)
        with self.name_scope():
            self.drop = nn.Dropout(0)
            self.encoder = nn.Embedding(vocab_size, WIDTH, weight_initializer=ByName())
            self.rnn = rnn.LSTM(WIDTH, 2, input_size=WIDTH)
            self.decoder = nn.Dense(vocab_size, in_units=WIDTH, params=self.encoder.params)

    def forward(self, inputs, hidden):
        output, hidden = self.rnn(self.drop(self.encoder(inputs)), hidden)
        return self.decoder(output.reshape((-1, WIDTH))), hidden

    def begin_state(self, *args, **kwargs):
        return self.rnn.begin_state(*args, **kwargs)


def detach(hidden):
    return [each.detach() for each in hidden]


def batches(source):
    for start in range(0, source.shape[0] - 1, STEPS):
        steps = min(STEPS, source.shape[0] - 1 - start)
        yield source[start : start + steps], source[start + 1 : start + 1 + steps].reshape((-1,))


with contextlib.redirect_stdout(io.StringIO()):
    import this
words = codecs.decode(this.s, "rot13").lower().split()
vocabulary = {word: index for index, word in enumerate(sorted(set(words)))}
tokens = mx.nd.array([vocabulary[word] for word in words])
train_data = tokens[: len(words) // BATCH * BATCH].reshape((BATCH, -1)).T

model = RNNModel(len(vocabulary))
model.collect_params().initialize(ByName(), ctx=mx.cpu())
model.hybridize()
trainer = gluon.Trainer(
    model.collect_params(), "sgd", {"learning_rate": 2.0, "momentum": 0, "wd": 0}
)
loss = gluon.loss.SoftmaxCrossEntropyLoss()

for epoch in range(5):
    total, count = 0.0, 0
    hidden = model.begin_state(func=mx.nd.zeros, batch_size=BATCH, ctx=mx.cpu())
    for data, target in batches(train_data):
        hidden = detach(hidden)
        with autograd.record():
            output, hidden = model(data, hidden)
            L = loss(output, target)
            L.backward()
        grads = [param.grad(mx.cpu()) for param in model.collect_params().values()]
        norm = gluon.utils.clip_global_norm(grads, 0.2 * STEPS * BATCH)
        trainer.step(STEPS * BATCH)
        total, count = total + mx.nd.sum(L).asscalar(), count + L.size
    logging.info("[Epoch %d] perplexity %.3f, gradient %.4f", epoch, math.exp(total / count), norm)

model.save_parameters("model.params")
