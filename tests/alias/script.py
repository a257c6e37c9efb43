"""A script as people wrote them for MXNet. It prints what it finds, as JSON."""

import json
import multiprocessing
import subprocess
import sys

import mxnet as mx
import mxnet.contrib.onnx.onnx2mx.import_model
import mxnet.gluon.model_zoo.vision as models
import mxnet.ndarray as nd
import mxnet.optimizer.optimizer
import mxnet.symbol.symbol
import numpy as np
from mxnet import autograd, gluon, io  # noqa: F401
from mxnet.base import MXNetError, _as_list  # noqa: F401
from mxnet.gluon import nn
from mxnet.io import DataBatch, LibSVMIter  # noqa: F401
from mxnet.kvstore.kvstore import KVStore
from mxnet.module.executor_group import DataParallelExecutorGroup
from mxnet.module.module import Module
from mxnet.ndarray.ndarray import NDArray, zeros
from mxnet.symbol.symbol import Symbol, var

import modtrain


class Unused(gluon.HybridBlock):
    pass


def who():
    return mx.nd.NDArray.__module__.partition(".")[0]


def error_of(action):
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def accuracy():
    data = np.random.default_rng(0).normal(size=(200, 2))
    batches = io.NDArrayIter(data, data.argmax(1), 20)
    net = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(var("data"), num_hidden=2), name="softmax")
    module = Module(net, context=[mx.cpu(0), mx.cpu(1)])
    mx.random.seed(1)
    module.fit(batches, num_epoch=5, optimizer_params={"learning_rate": 1})
    return module.score(batches, "acc")[0][1]


def in_worker(method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.apply_async(who).get(120)


def in_child(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip()


def copies():
    """The files of ours that have been run twice."""
    modules = {id(m): m for name, m in sys.modules.items() if name.startswith(("mx", "modtrain"))}
    files = [vars(m).get("__file__") for m in modules.values() if m is not mx]
    return [file for file in files if file and files.count(file) > 1]


if __name__ == "__main__":
    modtrain.alias_mxnet()
    pairs = {
        "nd": (nd, modtrain.nd),
        "io": (io, modtrain.io),
        "mod": (mx.mod, modtrain.module),
        "DataBatch": (DataBatch, modtrain.io.DataBatch),
        "KVStore": (KVStore, modtrain.kv.KVStore),
        "group": (DataParallelExecutorGroup, modtrain.mod.DataParallelExecutorGroup),
        "NDArray": (NDArray, modtrain.nd.NDArray),
        "zeros": (zeros, modtrain.nd.zeros),
        "Symbol": (Symbol, mxnet.symbol.symbol.Symbol),
        "SGD": (mxnet.optimizer.optimizer.SGD, modtrain.optimizer.SGD),
    }
    findings = {
        "argv": sys.argv[1:],
        "version": mx.__version__,
        "different": [name for name, (a, b) in pairs.items() if a is not b],
        "spec": modtrain.io.__spec__.name,
        "workers": {method: in_worker(method) for method in ("fork", "spawn")},
        "bystander": in_child("import sys; print('torch' in sys.modules, sys.site_was_customised)"),
        "accuracy": accuracy(),
        "errors": {
            "nn": error_of(lambda: nn.Dense(3)),
            "text": error_of(lambda: mx.contrib.text.vocab.Vocabulary()),
            "zoo": error_of(lambda: models.resnet18_v1()),
            "typo": error_of(lambda: __import__("mxnet.glueon")),
            "private": error_of(lambda: __import__("mxnet.engine.mxnet")),
            "engine": error_of(lambda: Module(var("data"), label_names=None, engine="mxnet")),
        },
        "mistaken": modtrain._optional.is_mxnet(zeros(1), "ndarray.NDArray"),
        "copies": copies(),
    }
    print(json.dumps(findings))
    sys.exit(7)
