"""Small blocks, in either library."""

from tests.oracle import fill, normal


def convnet(mx, dropout=0):
    """Large enough at `IMAGES` for the tuned path."""
    nn = mx.gluon.nn
    net = nn.HybridSequential(prefix="net_")
    with net.name_scope():
        net.add(nn.Conv2D(16, 3, padding=1, use_bias=False), nn.BatchNorm(), nn.Activation("relu"))
        net.add(nn.MaxPool2D(), nn.Dropout(dropout), nn.Dense(8, "tanh"), nn.Dense(4))
    return net


IMAGES = normal("images", 12, 3, 8, 8)
LABELS = IMAGES.reshape(12, -1)[:, :4].argmax(1).astype("f")


def ready(mx, net, contexts=None):
    """With the same values in either library."""
    net.initialize(ctx=contexts)
    net(mx.nd.array(IMAGES, contexts and contexts[0]))
    fill(mx, net)
    return net


def values(net):
    return {name: param.list_data() for name, param in net.collect_params().items()}


def train(mx, net, trainer, steps=3, step=None):
    contexts = next(iter(net.collect_params().values())).list_ctx()
    loss = mx.gluon.loss.SoftmaxCELoss()
    for _ in range(steps):
        shards = [mx.gluon.utils.split_and_load(each, contexts) for each in (IMAGES, LABELS)]
        with mx.autograd.record():
            losses = [loss(net(x), y) for x, y in zip(*shards, strict=True)]
        for each in losses:
            each.backward()
        (step or trainer.step)(len(IMAGES))
    mx.nd.waitall()
    return values(net)
