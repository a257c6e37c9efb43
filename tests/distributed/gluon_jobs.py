"""Gluon's loop and Horovod's calls, as each worker runs them."""

import pickle
import sys
from pathlib import Path

import modtrain as mx
from modtrain import horovod as hvd
from tests.gluon.networks import IMAGES, LABELS
from tests.oracle import plain

SETTINGS = {"learning_rate": 0.1, "momentum": 0.9}


def network(seed):
    """Its values are drawn in the first forward pass."""
    net = mx.gluon.nn.Dense(4, prefix="")
    net.initialize(mx.init.Xavier())
    mx.random.seed(seed)
    return net


def train(net, step, part=slice(None)):
    for _ in range(3):
        with mx.autograd.record():
            loss = mx.gluon.loss.SoftmaxCELoss()(
                net(mx.nd.array(IMAGES[part])), mx.nd.array(LABELS[part])
            )
        loss.backward()
        step()
    return plain([net.weight.data(), net.bias.data()])


def everything():
    hvd.init()
    rank, found = hvd.rank(), {}
    part = slice(6 * rank, 6 * rank + 6)

    hvd.broadcast_parameters((net := network(rank)).collect_params())
    trainer = hvd.DistributedTrainer(net.collect_params(), "sgd", SETTINGS)
    found["DistributedTrainer"] = train(net, lambda: trainer.step(6), part)

    hvd.broadcast_parameters((net := network(rank)).collect_params())
    wrapped = hvd.DistributedOptimizer(mx.optimizer.SGD(**SETTINGS))
    trainer = mx.gluon.Trainer(net.collect_params(), wrapped)
    found["DistributedOptimizer"] = train(net, lambda: trainer.step(6), part)

    trainer = mx.gluon.Trainer((net := network(0)).collect_params(), "sgd", SETTINGS, "dist_sync")
    found["dist_sync"] = train(net, lambda: trainer.step(12), part)

    hvd.broadcast_parameters((net := network(rank)).collect_params())
    net(mx.nd.array(IMAGES))
    wrapped = hvd.DistributedOptimizer(mx.optimizer.SGD(rescale_grad=1 / 6, **SETTINGS))
    symbol = mx.sym.SoftmaxOutput(net(mx.sym.var("data")), name="softmax")
    start = {name: each.data() for name, each in net.collect_params().items()}
    batches, module = mx.io.NDArrayIter(IMAGES[part], LABELS[part], 6), mx.mod.Module(symbol)
    module.fit(batches, kvstore=None, optimizer=wrapped, arg_params=start, num_epoch=3)
    found["fit"] = plain([module.get_params()[0][name] for name in ("weight", "bias")])

    own = mx.nd.array([rank + 1, 10])
    found["collectives"] = [
        [hvd.size(), hvd.local_rank(), hvd.local_size(), hvd.cross_size()],
        [hvd.allreduce(own, average).asnumpy().tolist() for average in (True, False)],
        hvd.allgather(own[: rank + 1]).asnumpy().tolist(),
        hvd.broadcast(own, root_rank=1).asnumpy().tolist(),
        [hvd.broadcast_object(rank, 1), hvd.allgather_object(rank), own.asnumpy().tolist()],
    ]
    return found


if __name__ == "__main__":
    job, folder = sys.argv[1:]
    result = globals()[job]()
    Path(folder, f"{job}-{hvd.rank()}.pkl").write_bytes(pickle.dumps(result))
