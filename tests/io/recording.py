"""A module that tells which samples it was trained on."""

import modtrain as mx
from modtrain.batch.normalise import InputSpec, read_batch
from modtrain.ndarray.interop import as_tensor


def regression(devices=1):
    net = mx.sym.Cast(mx.sym.var("data"), dtype="float32")
    net = mx.sym.LinearRegressionOutput(mx.sym.FullyConnected(net, num_hidden=1), name="softmax")
    return mx.mod.Module(net, context=[mx.cpu(index) for index in range(devices)])


def fit_rows(module, data, **arguments):
    """Run `fit`, and give the data rows that each epoch was trained on."""
    seen = {}

    def record(param):
        batch = read_batch(param.locals["data_batch"], InputSpec(("data",), ("softmax_label",)))
        for part in batch.shards:
            seen.setdefault(param.epoch, []).extend(as_tensor(part.data[0]).tolist())

    settings = {"eval_metric": "mse", "optimizer_params": {"learning_rate": 0}}
    module.fit(data, batch_end_callback=record, **settings, **arguments)
    return list(seen.values())
