"""MXNet's kind of checkpoint, with a `.states` file, written after three steps."""

import importlib

import torch

import modtrain as mx
from tests.released.runs import BATCH, TWO, WIDTH, mlp, network, table, using, weights

BATCHES = [mx.io.DataBatch([data], [label]) for data, label in (table(BATCH, n) for n in range(6))]


def schedule():
    return mx.lr_scheduler.FactorScheduler(2, 0.7, base_lr=0.05)


def built_in(name, **settings):
    return lambda: (mlp(TWO), using(name, lr_scheduler=schedule(), **settings))


def of_torch():
    settings = {"lr": 0.05, "lr_scheduler": schedule()}
    module = mx.mod.Module(network(), loss="cross_entropy")
    return module, {"optimizer": torch.optim.Adam, "optimizer_params": settings}


def of_torch_with_its_scheduler():
    def cycle(optimizer):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=8)

    module = mx.mod.Module(network(), loss="cross_entropy")
    return module, {"optimizer": torch.optim.Adam, "optimizer_params": {"lr_scheduler": cycle}}


def of_mxnet():
    optimizer = importlib.import_module("mxnet").optimizer.Adam(0.05, rescale_grad=1 / BATCH)
    return mlp(engine="mxnet"), {"optimizer": optimizer}


def of_optax():
    optax, linen = map(importlib.import_module, ("optax", "flax.linen"))
    optimizer = optax.inject_hyperparams(optax.adam)(0.05)
    return mx.mod.Module(linen.Dense(3), loss="cross_entropy"), {"optimizer": optimizer}


SETUPS = {
    **{name: built_in(name, momentum=0.9) for name in ("sgd", "nag", "lars", "dcasgd", "lbsgd")},
    **{name: built_in(name) for name in ("adamw", "adamax", "nadam", "lamb", "ftml", "ftrl")},
    **{name: built_in(name) for name in ("rmsprop", "adagrad", "adadelta", "signum")},
    "torch": of_torch,
    "torch_scheduler": of_torch_with_its_scheduler,
    "mxnet": of_mxnet,
    "optax": of_optax,
}
NEEDS = {"mxnet": ("mxnet",), "optax": ("jax",)}
# The files' format versions, where they are not 1.
VERSIONS = {"torch_scheduler": 2}


def ready(name):
    module, keywords = SETUPS[name]()
    module.bind([("data", (BATCH, WIDTH))], [("softmax_label", (BATCH,))])
    module.init_params(mx.init.Xavier())
    module.init_optimizer(**keywords)
    return module


def train(module, batches):
    for batch in batches:
        module.forward_backward(batch)
        module.update()
    return weights(module)
