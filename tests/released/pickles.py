"""Objects that the release pickled in mid-use, and what is done with each once it is loaded.

A case is a function that makes the object, and one that uses it and returns plain values.
"""

import random
from functools import partial

import numpy as np
import torch

import modtrain as mx
from tests.released.runs import (
    BATCH,
    IMAGE,
    WIDTH,
    arrays,
    classifier,
    hidden,
    pictures,
    sample_at,
    table,
)

CASES = {}


def plain(value):
    """`value` as JSON holds it."""
    if isinstance(value, mx.io.DataBatch):
        return plain([value.data, value.label, value.pad])
    if isinstance(value, dict):
        return plain(sorted(value.items()))
    if isinstance(value, (list, tuple)):
        return list(map(plain, value))
    value = value.asnumpy() if hasattr(value, "asnumpy") else value
    return value.tolist() if hasattr(value, "tolist") else value


def add(name, make, use):
    CASES[name] = make, lambda loaded: plain(use(loaded))


def after(use, make):
    """Makes the object and uses it once, so that it has state."""

    def make_used():
        use(made := make())
        return made

    return make_used


def matrix(seed=0):
    return mx.nd.array(table(2, seed)[0])


def net():
    return classifier(hidden())


def parameters():
    shapes = dict(zip(net().list_arguments(), net().infer_shape(data=(1, WIDTH))[0], strict=True))
    draw = np.random.RandomState(0).uniform
    return {n: mx.nd.array(draw(-1, 1, shape)) for n, shape in shapes.items() if n[:2] == "fc"}


def description(desc):
    return [desc.name, desc.shape, np.dtype(desc.dtype).name, desc.layout]


add("Context", lambda: mx.gpu(1), lambda ctx: [str(ctx), ctx == mx.gpu(1), ctx in {mx.gpu(1)}])
add("NDArray", matrix, lambda array: [array * 2, str(array.context)])
add("NDArray int32", lambda: mx.nd.array([1], dtype="int32"), lambda a: np.dtype(a.dtype).name)
add("Symbol", net, lambda s: [s.list_arguments(), s.infer_shape(data=(2, WIDTH)), s.list_outputs()])
add("DataDesc", lambda: mx.io.DataDesc("words", (7, 2), np.int32, "TN"), description)
add(
    "DataBatch",
    lambda: mx.io.DataBatch([matrix()], [matrix(1)], 1, [4, 5], 7, [mx.io.DataDesc("x", (2, 5))]),
    lambda batch: [batch, batch.index, batch.bucket_key, description(batch.provide_data[0])],
)
add("SampleInfo", lambda: mx.io.SampleInfo(1, 2, 3, 4), lambda info: info.epoch_idx)
add("BatchInfo", lambda: mx.io.BatchInfo(1, 2), lambda info: info.epoch_idx)
add("IRHeader", lambda: mx.recordio.IRHeader(0, 1.0, 2, 0), lambda header: header.id)
add("BatchEndParam", lambda: mx.model.BatchEndParam(1, 2, None, None), lambda at: at.nbatch)
add("InitDesc", lambda: mx.init.InitDesc("w", {"a": "b"}), lambda desc: [str(desc), desc.attrs])
add("ShapeError", lambda: mx.ShapeError("odd"), lambda e: [str(e), isinstance(e, mx.ShapeError)])
add(
    "to_torch",
    lambda: mx.to_torch(net(), parameters()),
    lambda model: model(torch.from_numpy(table(2)[0])).detach(),
)
add(
    "FeedForward",
    lambda: mx.model.FeedForward(net(), arg_params=parameters(), aux_params={}),
    lambda model: model.predict(table(2)[0]),
)
add(
    "LSTMCell",
    lambda: mx.rnn.LSTMCell(3),
    lambda cell: cell.unroll(2, mx.sym.var("data"), merge_outputs=True)[0].list_arguments(),
)
add(
    "augmenters",
    lambda: mx.image.CreateAugmenter(IMAGE, mean=True, std=True),
    lambda steps: mx.image.SequentialAug(steps)(mx.nd.array(pictures()[0][1], dtype="uint8")),
)


def two_epochs(batches, python_seed=0):
    """The rest of the begun epoch, and a whole one."""
    np.random.seed(0)
    random.seed(python_seed)
    read = []
    for _ in range(2):
        while True:
            try:
                read.append(plain(batches.next()))
            except StopIteration:
                break
        batches.reset()
    return [read, description(batches.provide_data[0])]


def sentences():
    words = np.random.RandomState(0).randint(1, 6, (4, 3)).tolist()
    return mx.rnn.BucketSentenceIter(words, 2, buckets=[3], invalid_label=0)


for name, make in {
    "NDArrayIter": arrays,
    "NDArrayIter roll_over": lambda: arrays(last_batch_handle="roll_over"),
    "DatasetIter": lambda: mx.io.DatasetIter(list(zip(*table(), strict=True)), BATCH, True),
    "ExternalSourceIter": lambda: mx.io.ExternalSourceIter(sample_at, BATCH),
}.items():
    add(name, make, two_epochs)
    add(f"{name} begun", after(lambda batches: batches.next(), make), two_epochs)
# It shuffles with Python's generator too. With these seeds the release gives the stored orders.
add("BucketSentenceIter", sentences, partial(two_epochs, python_seed=1))
add("BucketSentenceIter begun", after(lambda batches: batches.next(), sentences), two_epochs)
add("ResizeIter", lambda: mx.io.ResizeIter(arrays(), 3), two_epochs)
add("PrefetchingIter", lambda: mx.io.PrefetchingIter(mx.io.NDArrayIter(*table(), 8)), two_epochs)


def update(updater):
    weight = matrix()
    for seed in (1, 2):
        updater(0, matrix(seed), weight)
    return weight


def step(optimizer):
    return [update(mx.optimizer.get_updater(optimizer)), optimizer.num_update]


def optimizer(name):
    schedule = mx.lr_scheduler.FactorScheduler(1, 0.8)
    return mx.optimizer.create(name, learning_rate=0.1, rescale_grad=0.5, lr_scheduler=schedule)


for name in [
    *("SGD", "NAG", "Adam", "AdamW", "Adamax", "Nadam", "LARS", "LAMB", "LBSGD", "RMSProp"),
    *("AdaGrad", "GroupAdaGrad", "AdaDelta", "FTML", "Ftrl", "Signum", "DCASGD"),
]:
    add(name, after(step, lambda name=name: optimizer(name)), step)


def adam_updater():
    return mx.optimizer.get_updater(optimizer("adam"))


def update_from(states):
    updater = adam_updater()
    updater.set_states(states)
    return update(updater)


add("Updater", after(update, adam_updater), update)
add("Updater.get_states", lambda: after(update, adam_updater)().get_states(), update_from)
add("Updater.get_states dump", lambda: after(update, adam_updater)().get_states(True), update_from)

for name, arguments in {
    "FactorScheduler": (2, 0.5),
    "MultiFactorScheduler": ([2, 6], 0.5),
    "PolyScheduler": (10,),
    "CosineScheduler": (10,),
    "ExponentialScheduler": (2, 0.5),
}.items():
    add(
        name,
        after(
            lambda schedule: schedule(3),
            lambda n=name, a=arguments: getattr(mx.lr_scheduler, n)(*a, base_lr=1, warmup_steps=1),
        ),
        lambda schedule: list(map(schedule, range(4, 12))),
    )


def filled(initializer):
    mx.random.seed(0)
    initializer(mx.init.InitDesc("fc_weight"), weight := mx.nd.zeros((4, 1, 2, 2)))
    return plain(weight)


for name, make in {
    "Zero": mx.init.Zero,
    "One": mx.init.One,
    "Constant": lambda: mx.init.Constant(3),
    "Uniform": lambda: mx.init.Uniform(0.3),
    "Normal": lambda: mx.init.Normal(0.3),
    "Xavier": lambda: mx.init.Xavier("gaussian", "in", 2),
    "MSRAPrelu": lambda: mx.init.MSRAPrelu("out", 0.1),
    "Orthogonal": lambda: mx.init.Orthogonal(2),
    "Bilinear": mx.init.Bilinear,
    "LSTMBias": lambda: mx.init.LSTMBias(2),
    "Mixed": lambda: mx.init.Mixed(["x", ".*"], [mx.init.Zero(), mx.init.One()]),
    "Load": lambda: mx.init.Load({"fc_weight": mx.nd.ones((4, 1, 2, 2))}),
}.items():
    # What a seed draws is PyTorch's affair, so a loaded one is held against a new one.
    add(name, make, lambda loaded, make=make: filled(loaded) == filled(make()))


def measure(metric, seed=1, *, is_regression=False):
    data, _ = table(8, seed)
    labels, scores = mx.nd.array(data[:, 0] > 0), mx.nd.softmax(mx.nd.array(data[:, 1:3]))
    metric.update([labels], [scores[:, 0] if is_regression else scores])
    return metric.get()


for name, arguments in {
    **dict.fromkeys(["Accuracy", "CrossEntropy", "NegativeLogLikelihood", "Loss", "F1"], ()),
    **dict.fromkeys(["MCC", "PCC", "MAE", "MSE", "RMSE", "PearsonCorrelation"], ()),
    **dict.fromkeys(["TopKAccuracy", "MeanIoU", "IoU", "PixelAccuracy"], (2,)),
    "Perplexity": (None,),
    "CompositeEvalMetric": (["acc", "ce"],),
}.items():
    kind = {"is_regression": name in ("MAE", "MSE", "RMSE", "PearsonCorrelation")}
    add(
        name,
        after(
            lambda metric, kind=kind: measure(metric, 0, **kind),
            lambda n=name, a=arguments: getattr(mx.metric, n)(*a),
        ),
        lambda metric, kind=kind: measure(metric, **kind),
    )


def store():
    made = mx.kv.create()
    made.init("weight", matrix())
    made.set_optimizer(optimizer("adam"))
    return made


def push(kvstore):
    kvstore.push("weight", matrix(1))
    kvstore.pull("weight", out=(weight := matrix()))
    return weight


add("KVStore", after(push, store), push)


def fit(module, *callbacks):
    keywords = {"arg_params": parameters(), "eval_metric": "ce", "num_epoch": 4}
    history = module.fit(mx.io.NDArrayIter(*table(4), BATCH), callbacks=callbacks, **keywords)
    return [[record["learning_rate"], record["train-cross-entropy"]] for record in history]


for name, make in {
    "Speedometer": lambda: mx.callback.Speedometer(BATCH),
    "EarlyStopping": lambda: mx.callback.EarlyStopping(patience=1, min_delta=9),
    "ReduceLROnPlateau": lambda: mx.callback.ReduceLROnPlateau(patience=1, min_delta=9),
    "GradientGuard": mx.callback.GradientGuard,
}.items():
    add(name, make, lambda callback: fit(mx.mod.Module(net()), callback))
