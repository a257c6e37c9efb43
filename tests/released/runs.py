"""Small runs that were broken off in their second epoch.

The files in `runs/` hold only for these definitions: add a run, and never change one. Models are
smooth, data comes from NumPy's frozen `RandomState`, and every optimizer has state to lose.
"""

import importlib
import io
import json
import random
import struct
import warnings
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import nn

import modtrain as mx

FILES = Path(__file__).with_name("runs")
ROWS, BATCH, WIDTH, CLASSES = 22, 4, 5, 3
IMAGE = (3, 4, 4)
TWO = [mx.cpu(0), mx.cpu(1)]


@dataclass
class Run:
    build: Callable
    """Takes a folder for its data, and returns the module, the source and `fit`'s keywords."""
    needs: tuple[str, ...] = ()
    version: int = 1
    """That of the stored checkpoint's format."""
    step: int = 8
    """The step of the stored checkpoint."""
    skips_ahead: bool = False
    """Whether the release, as its manual says, reads the begun epoch again and warns of that."""
    dali_version: str | None = None
    """DALI reads only its own version's checkpoints."""
    tolerance: float = 1e-5
    averages_statistics: bool = False
    """Whether it has `ema` and BatchNorm. The release validated those with the raw statistics."""


RUNS = {}


def run(*needs, **facts):
    def register(build):
        RUNS[build.__name__] = Run(build, needs, **facts)
        return build

    return register


class Steps(mx.callback.Callback):
    def reset(self, run):
        self.seen = []

    def on_step(self, run):
        self.seen.append([run.step, run.epoch, run.nbatch])


def train(name, folder, seed, **saving):
    """Fit, with a `Checkpoint` if `saving`. Returns the weights, and the steps and the history."""
    for set_seed in (mx.random.seed, np.random.seed, random.seed):
        set_seed(seed)
    module, source, keywords = RUNS[name].build(folder)
    steps = Steps()
    callbacks = [steps, *keywords.pop("callbacks", ())]
    if saving:
        callbacks.append(mx.callback.Checkpoint(**saving))
    defaults = {"num_epoch": 3, "eval_metric": ["acc", "ce"], "initializer": mx.init.Xavier()}
    try:
        history = module.fit(source, callbacks=callbacks, **(defaults | keywords))
    finally:
        getattr(source, "close", lambda: None)()
    return weights(module), {"steps": steps.seen, "history": history}


def weights(module):
    return {name: array.asnumpy() for each in module.get_params() for name, array in each.items()}


def check_resume(name, folder):
    """Resume under another seed, so that only the checkpoint can lead to the stored weights."""
    spec = RUNS[name]
    with zipfile.ZipFile(FILES / f"{name}.zip") as archive:
        archive.extract(f"step-{spec.step:08}.safetensors", folder / "run")
        expected_weights = dict(np.load(io.BytesIO(archive.read("weights.npz"))))
        expected = json.loads(archive.read("log.json"))
    with warnings.catch_warnings():
        warnings.simplefilter("error", mx.errors.ModtrainWarning)
        if spec.skips_ahead:
            warnings.filterwarnings("ignore", ".*skips? ahead", mx.errors.ModtrainWarning)
        reached, log = train(name, folder, seed=2, directory=folder / "run")

    assert log["steps"] == expected["steps"][spec.step :], f"took the steps {log['steps']}"
    assert_same_arrays(reached, expected_weights, spec.tolerance)
    assert len(log["history"]) == len(expected["history"])
    for record, released in zip(log["history"], expected["history"], strict=True):
        if spec.averages_statistics and record["step"] > spec.step:
            released = {key: value for key, value in released.items() if not key.startswith("val-")}
        assert_same_arrays({key: record[key] for key in released}, released, spec.tolerance)


def assert_same_arrays(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        np.testing.assert_allclose(actual[key], value, tolerance, tolerance, err_msg=key)


# Data


def table(rows=ROWS, seed=0):
    data = np.random.RandomState(seed).uniform(-1, 1, (rows, WIDTH)).astype("float32")
    return data, data[:, :CLASSES].argmax(1).astype("float32")


def arrays(**options):
    return mx.io.NDArrayIter(*table(), BATCH, shuffle=True, **options)


def held_out():
    return mx.io.NDArrayIter(*table(10, seed=1), BATCH)


def samples():
    return list(zip(*table(), strict=True))


def pictures():
    pixels = np.random.RandomState(0).randint(256, size=(ROWS, 6, 6, 3)).astype("uint8")
    return [(number % CLASSES, image) for number, image in enumerate(pixels)]


def records(folder):
    rec, idx = str(folder / "data.rec"), str(folder / "data.idx")
    with mx.recordio.MXIndexedRecordIO(idx, rec, "w") as writer:
        for number, (label, image) in enumerate(pictures()):
            header = mx.recordio.IRHeader(0, label, number, 0)
            writer.write_idx(number, mx.recordio.pack_img(header, image, 3, ".png"))
    return {"path_imgrec": rec, "path_imgidx": idx}


def noisy(sample):
    return sample[0] + np.random.uniform(-0.2, 0.2, WIDTH).astype("float32"), sample[1]


def sample_at(info):
    if info.idx_in_epoch >= ROWS:
        raise StopIteration
    return samples()[(info.idx_in_epoch + 5 * info.epoch_idx) % ROWS]


def noisy_sample(info):
    return noisy(sample_at(info))


def noisy_batch(info):
    if info.iteration >= 6:
        raise StopIteration
    return noisy(table(BATCH, seed=10 * info.epoch_idx + info.iteration))


class OwnIter(mx.io.DataIter):
    """Shuffles in place at each reset, and draws noise for each batch."""

    def __init__(self):
        super().__init__(BATCH)
        self.provide_data = [mx.io.DataDesc("data", (BATCH, WIDTH))]
        self.provide_label = [mx.io.DataDesc("softmax_label", (BATCH,))]
        self.order, self.at = np.arange(24), 0

    def reset(self):
        np.random.shuffle(self.order)
        self.at = 0

    def next(self):
        if self.at == len(self.order):
            raise StopIteration
        rows, self.at = self.order[self.at : self.at + BATCH], self.at + BATCH
        data, label = noisy([each[rows] for each in table(24)])
        return mx.io.DataBatch([mx.nd.array(data)], [mx.nd.array(label)])


def dali_shards(folder, count, *, shuffle, **options):
    dali, files = importlib.import_module("nvidia.dali"), records(folder)
    pipelines = []
    for shard in range(count):
        pipeline = dali.Pipeline(BATCH // count, 1, device_id=None, seed=1 + shard, **options)
        with pipeline:
            encoded, labels = dali.fn.readers.mxnet(
                path=files["path_imgrec"],
                index_path=files["path_imgidx"],
                name="Reader",
                shard_id=shard,
                num_shards=count,
                random_shuffle=shuffle,
                pad_last_batch=True,
                initial_fill=4,
                tensor_init_bytes=512,
            )
            pipeline.set_outputs(dali.fn.decoders.image(encoded), labels)
        pipelines.append(pipeline)
    policy = mx.dali.LastBatchPolicy.PARTIAL
    return mx.dali.DALIClassificationIterator(
        pipelines, reader_name="Reader", last_batch_policy=policy
    )


# Models


def hidden(lib=mx, *, batch_norm=False, pixels=False):
    net = lib.sym.var("data") / 255 - 0.5 if pixels else lib.sym.var("data")
    net = lib.sym.FullyConnected(net, num_hidden=4, no_bias=batch_norm, name="fc1")
    if batch_norm:
        net = lib.sym.BatchNorm(net, fix_gamma=False, eps=0.1, momentum=0.8, name="bn")
    return lib.sym.tanh(net, name="hidden")


def classifier(net, lib=mx, **options):
    scores = lib.sym.FullyConnected(net, num_hidden=CLASSES, name="fc2")
    return lib.sym.SoftmaxOutput(scores, name="softmax", **options)


def mlp(context=TWO[0], *, batch_norm=False, pixels=False, **options):
    net = classifier(hidden(batch_norm=batch_norm, pixels=pixels))
    return mx.mod.Module(net, context=context, **({"engine": "torch"} | options))


class Jitter(nn.Module):
    """In place of dropout, whose masks differ between builds of PyTorch."""

    def forward(self, x):
        return x * (0.5 + torch.rand(x.shape)) if self.training else x


def network(*middle):
    return nn.Sequential(nn.Linear(WIDTH, 4), nn.Tanh(), *middle, nn.Linear(4, CLASSES))


def using(optimizer, learning_rate=0.05, **settings):
    settings = {"learning_rate": learning_rate, **settings}
    return {"optimizer": optimizer, "optimizer_params": settings}


def momentum(**settings):
    return using("sgd", 0.1, momentum=0.9, **settings)


class Cooling(mx.callback.Callback):
    """Sets the rate by a count of its own, so that the weights show a count that was lost."""

    def reset(self, run):
        self.count = np.zeros(1)

    def on_step(self, run):
        self.count += 1
        run.optimizers[0].set_learning_rate(0.1 * 0.9 ** float(self.count[0]))

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"].copy()


class DeviceStatistics(mx.callback.Callback):
    """Puts each device's own BatchNorm statistics in the history. The weights have their mean."""

    def on_step(self, run):
        arrays = run.module._exec_group.aux_arrays
        self.latest = [[array.asnumpy().tolist() for array in each] for each in arrays]

    def on_record(self, run, record):
        record["statistics"] = self.latest


class MeanOfGradients(mx.optimizer.Optimizer):
    def create_state(self, index, weight):
        return mx.nd.zeros(weight.shape, weight.context)

    def update(self, index, weight, grad, state):
        self._update_count(index)
        state[:] += self.rescale_grad * grad
        weight[:] -= self._get_lr(index) * state / self.num_update


class Confidence(mx.metric.EvalMetric):
    def __init__(self):
        super().__init__("confidence")

    def update(self, labels, preds):
        self.sum_metric += float(preds[0].asnumpy().max(1).sum())
        self.num_inst += preds[0].shape[0]


# Runs


@run()
def batch_norm_sgd_pad(folder):
    schedule = mx.lr_scheduler.FactorScheduler(5, 0.7)
    keywords = momentum(wd=0.01, lr_scheduler=schedule) | {"eval_data": held_out()}
    return mlp(TWO, batch_norm=True), arrays(), keywords | {"callbacks": [DeviceStatistics()]}


@run()
def adam_ema_discard(folder):
    schedule = mx.lr_scheduler.CosineScheduler(15, 0.05, warmup_steps=3)
    keywords = using("adam", lr_scheduler=schedule) | {"eval_data": held_out(), "eval_every": 3}
    return mlp(), arrays(last_batch_handle="discard"), keywords | {"ema": 0.8}


@run(step=4)
def adamw_accumulate_roll_over(folder):
    keywords = using("adamw", wd=0.1) | {"accumulate": 2, "clip_norm": 0.3}
    return mlp(TWO), arrays(last_batch_handle="roll_over"), keywords


@run(tolerance=3e-3)
def float16_loss_scale(folder):
    """The first steps overflow. A scale that was lost would skip steps again."""
    module = mx.mod.Module(classifier(hidden(), grad_scale=256), precision="float16")
    return module, arrays(), momentum(rescale_grad=1 / (256 * BATCH)) | {"eval_metric": "ce"}


@run()
def callbacks_nag_csv(folder):
    """No gain is ever enough, so the rate falls and the run stops at steps known beforehand."""
    for name, values in zip(("data", "label"), table(), strict=True):
        np.savetxt(folder / f"{name}.csv", values, delimiter=",")
    source = mx.io.CSVIter(
        data_csv=str(folder / "data.csv"),
        label_csv=str(folder / "label.csv"),
        data_shape=(WIDTH,),
        batch_size=BATCH,
    )
    callbacks = [
        mx.callback.ReduceLROnPlateau("cross-entropy", factor=0.5, patience=2, min_delta=9),
        mx.callback.EarlyStopping("cross-entropy", patience=4, min_delta=9),
        mx.callback.GradientGuard(),
    ]
    keywords = {"callbacks": callbacks, "eval_data": held_out(), "eval_every": 3}
    return mlp(), source, using("nag", momentum=0.9) | keywords


@run()
def nadam_mnist(folder):
    labels, images = zip(*pictures(), strict=True)
    header = struct.pack(">4I", 0x803, ROWS, 6, 6)
    (folder / "images").write_bytes(header + np.array(images)[..., 0].tobytes())
    (folder / "labels").write_bytes(struct.pack(">2I", 0x801, ROWS) + bytes(labels))
    files = {"image": str(folder / "images"), "label": str(folder / "labels")}
    return mlp(), mx.io.MNISTIter(**files, batch_size=BATCH, seed=3), using("nadam", 0.01)


@run()
def lars_image_records(folder):
    augmented = {"shuffle": True, "rand_crop": True, "rand_mirror": True}
    source = mx.io.ImageRecordIter(
        **records(folder), data_shape=IMAGE, batch_size=BATCH, **augmented
    )
    schedule = mx.lr_scheduler.MultiFactorScheduler([4, 11], 0.5)
    keywords = using("lars", 0.1, momentum=0.9, eta=0.1, lr_scheduler=schedule)
    return mlp(pixels=True), source, keywords


@run()
def lamb_image_folder(folder):
    for number, (label, image) in enumerate(pictures()):
        (folder / "images" / str(label)).mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(folder / "images" / str(label) / f"{number:02}.png"), image)
    source = mx.io.ImageFolderIter(
        folder / "images", IMAGE, BATCH, shuffle=True, rand_crop=True, context=TWO
    )
    return mlp(TWO, pixels=True), source, using("lamb", 0.02, epsilon=1e-3)


@run(skips_ahead=True)
def adadelta_image_iter(folder):
    augmented = {"shuffle": True, "rand_crop": True, "rand_mirror": True}
    random.seed(1)  # Its constructor shuffles, so the script has to seed alike.
    source = mx.image.ImageIter(BATCH, IMAGE, **records(folder), **augmented)
    return mlp(pixels=True), source, using("adadelta", epsilon=1e-3)


@run()
def rmsprop_dataset(folder):
    source = mx.io.DatasetIter(samples(), BATCH, shuffle=True, transform=noisy)
    schedule = mx.lr_scheduler.PolyScheduler(20, 0.02)
    return mlp(), source, using("rmsprop", 0.02, centered=True, lr_scheduler=schedule)


@run()
def adagrad_dataset_workers(folder):
    source = mx.io.DatasetIter(samples(), BATCH, True, noisy, num_workers=2, context=TWO)
    return mlp(TWO), source, using("adagrad")


@run()
def own_optimizer_and_metric_external_source(folder):
    source = mx.io.ExternalSourceIter(noisy_sample, BATCH)
    optimizer = MeanOfGradients(learning_rate=0.3, rescale_grad=1 / BATCH)
    return mlp(), source, {"optimizer": optimizer, "eval_metric": Confidence()}


@run()
def ftml_external_source_workers(folder):
    source = mx.io.ExternalSourceIter(
        noisy_batch, BATCH, batch=True, batch_info=True, num_workers=2
    )
    return mlp(), source, using("ftml", 0.02)


@run()
def own_callback_resize(folder):
    source = mx.io.ResizeIter(arrays(), 5, reset_internal=False)
    return mlp(), source, momentum() | {"callbacks": [Cooling()]}


@run(averages_statistics=True)
def sequential_prefetching(folder):
    chain = mx.mod.SequentialModule()
    chain.add(mx.mod.Module(hidden(batch_norm=True), label_names=None, context=TWO))
    chain.add(mx.mod.Module(classifier(mx.sym.var("data"))), take_labels=True, auto_wiring=True)
    source = mx.io.PrefetchingIter(mx.io.DatasetIter(samples(), BATCH, True, num_workers=1))
    return chain, source, using("adam", 0.02) | {"ema": 0.8, "eval_data": held_out()}


@run()
def adamax_prefetching_arrays(folder):
    schedule = mx.lr_scheduler.ExponentialScheduler(4, 0.8, 0.05)
    source = mx.io.PrefetchingIter(arrays(), prefetch=3)
    return mlp(), source, using("adamax", lr_scheduler=schedule)


@run()
def bucketing_sentences(folder):
    words = np.random.RandomState(0).randint(1, 6, (24, 3)).tolist()
    sentences = [sentence[: 2 + number % 2] for number, sentence in enumerate(words)]
    cell = mx.rnn.RNNCell(3, prefix="rnn_")

    def model(length):
        net = mx.sym.Embedding(mx.sym.var("data"), input_dim=6, output_dim=3, name="embed")
        net = cell.unroll(length, net, merge_outputs=True)[0].reshape((-1, 3))
        net = mx.sym.FullyConnected(net, num_hidden=6, name="out")
        label = mx.sym.var("softmax_label").reshape((-1,))
        return mx.sym.SoftmaxOutput(net, label, name="softmax"), ["data"], ["softmax_label"]

    source = mx.rnn.BucketSentenceIter(sentences, BATCH, buckets=[2, 3], invalid_label=0)
    module = mx.mod.BucketingModule(model, source.default_bucket_key, context=TWO)
    return module, source, momentum() | {"eval_metric": mx.metric.Perplexity(0)}


class Carry(mx.callback.Callback):
    def on_step(self, run):
        run.module.set_states(run.module.get_outputs()[1:])


@run(skips_ahead=True)
def state_names_list(folder):
    state = mx.sym.tanh(hidden() + mx.sym.var("state"))
    net = mx.sym.Group([classifier(state), mx.sym.BlockGrad(state)])
    module = mx.mod.Module(net, state_names=["state"], context=TWO)
    metric = mx.metric.CrossEntropy(output_names=["softmax_output"])
    source = [table(BATCH, seed) for seed in range(6)]
    return module, source, momentum() | {"callbacks": [Carry()], "eval_metric": metric}


@run(skips_ahead=True)
def signum_own_iterator(folder):
    return mlp(), OwnIter(), using("signum", 0.02)


@run(skips_ahead=True)
def torch_optim_data_loader(folder):
    data, labels = map(torch.from_numpy, table())
    dataset = torch.utils.data.TensorDataset(data, labels.long())
    source = torch.utils.data.DataLoader(dataset, BATCH, shuffle=True)
    module = mx.mod.Module(network(nn.BatchNorm1d(4, eps=0.1)), loss="cross_entropy", context=TWO)
    settings = {"lr": 0.02, "lr_scheduler": mx.lr_scheduler.FactorScheduler(5, 0.7, base_lr=0.02)}
    return module, source, {"optimizer": torch.optim.AdamW, "optimizer_params": settings}


@run()
def torch_optim_groups_random_layer(folder):
    net = network(Jitter())
    groups = [{"params": net[0].parameters(), "lr": 0.2}, {"params": net[-1].parameters()}]
    keywords = {"optimizer": torch.optim.SGD(groups, lr=0.1, momentum=0.9)}
    return mx.mod.Module(net, loss="cross_entropy"), arrays(), keywords


@run()
def torch_model_adam_frozen_layer(folder):
    module = mx.mod.Module(network(), loss="cross_entropy", fixed_param_names=["0.bias"])
    return module, arrays(), using("adam") | {"eval_metric": ["acc", "loss"]}


@run(version=2)
def torch_schedulers_averaged_statistics_loss_parts(folder):
    def loss(output, label):
        fit, size = nn.functional.cross_entropy(output, label.long()), output.square().mean()
        return {"loss": fit + 0.1 * size, "fit": fit, "size": size}

    net = network(nn.BatchNorm1d(4, eps=0.1))
    first = torch.optim.SGD(net[0].parameters(), lr=0.1, momentum=0.9)
    rest = torch.optim.AdamW(net[1:].parameters(), lr=0.02)
    schedulers = [
        torch.optim.lr_scheduler.OneCycleLR(first, 0.2, total_steps=20),
        torch.optim.lr_scheduler.StepLR(rest, 5, 0.7),
    ]
    keywords = {"optimizer": [first, rest], "optimizer_params": {"lr_scheduler": schedulers}}
    keywords |= {"ema": 0.8, "eval_data": held_out()}
    return mx.mod.Module(net, loss=loss, context=TWO), arrays(), keywords


@run("mxnet", averages_statistics=True)
def mxnet_engine_batch_norm(folder):
    keywords = momentum() | {"ema": 0.8, "eval_data": mx.io.NDArrayIter(*table(8, 1), BATCH)}
    keywords["callbacks"] = [DeviceStatistics()]
    return mlp(TWO, batch_norm=True, engine="mxnet"), arrays(last_batch_handle="discard"), keywords


@run("mxnet", skips_ahead=True)
def mxnet_symbol_optimizer_metric_iterator(folder):
    mxnet = importlib.import_module("mxnet")
    np.random.seed(1)  # Its constructor shuffles, so the script has to seed alike.
    source = mxnet.io.NDArrayIter(*table(24), BATCH, shuffle=True)
    module = mx.mod.Module(classifier(hidden(mxnet), mxnet), context=[mxnet.cpu(0), mxnet.cpu(1)])
    schedule = mxnet.lr_scheduler.FactorScheduler(5, 0.7)
    optimizer = mxnet.optimizer.Adam(0.05, rescale_grad=1 / BATCH, lr_scheduler=schedule)
    return module, source, {"optimizer": optimizer, "eval_metric": mxnet.metric.CrossEntropy()}


@run("jax")
def linen_optax(folder):
    import optax
    from flax import linen

    class Net(linen.Module):
        @linen.compact
        def __call__(self, x, train):
            x = linen.Dense(4, use_bias=False)(x)
            x = linen.BatchNorm(not train, momentum=0.8, epsilon=0.1)(x)
            x = linen.Dropout(0.2, deterministic=not train)(linen.tanh(x))
            return linen.Dense(CLASSES)(x)

    keywords = {"optimizer": optax.adamw(optax.exponential_decay(0.05, 5, 0.7))}
    module = mx.mod.Module(Net(), loss="cross_entropy", context=TWO)
    return module, arrays(last_batch_handle="discard"), keywords


@run("jax")
def nnx_momentum(folder):
    from flax import nnx

    rngs = nnx.Rngs(0)
    net = nnx.Sequential(
        nnx.Linear(WIDTH, 4, rngs=rngs),
        nnx.BatchNorm(4, momentum=0.8, epsilon=0.1, rngs=rngs),
        nnx.tanh,
        nnx.Linear(4, CLASSES, rngs=rngs),
    )
    return mx.mod.Module(net, loss="cross_entropy"), arrays(last_batch_handle="discard"), momentum()


@run("dali", dali_version="1.34.0")
def dali_1_checkpointing(folder):
    source = dali_shards(folder, 2, shuffle=True, enable_checkpointing=True)
    return mlp(TWO, pixels=True), source, momentum()


@run("dali", dali_version="2.4.0")
def dali_2_checkpointing(folder):
    return dali_1_checkpointing(folder)


@run("dali", skips_ahead=True)
def dali_without_checkpointing(folder):
    return mlp(pixels=True), dali_shards(folder, 1, shuffle=False), momentum()
