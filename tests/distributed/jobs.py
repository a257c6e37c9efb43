"""What the workers run under torchrun: `jobs.py JOB FOLDER`. Each leaves `FOLDER/NAME-RANK.pkl`."""

import logging
import os
import pickle
import signal
import sys
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import torch

import modtrain as mx
from tests.models import SGD, as_list, convnet, cpus, samples, start, weights
from tests.runs import long_run, shuffled
from tests.simulated_gpus.machine import machine

# The rows of four devices in each step. Worker 1, with the last two, runs out first.
TRAIN = [(4, 4, 4, 4), (4, 4, 4, 4), (4, 4, 3, 2), (4, 4, 0, 0), (1, 0, 0, 0)]
VALIDATION = [(4, 4, 4, 4), (0, 0, 4, 1)]
LOPSIDED = [(4, 4, 0, 0), (3, 1, 0, 0)]


def lists(steps, devices, seed=0):
    """The batches of `devices`, a slice of the four."""
    whole = [
        as_list(*samples(sum(rows), (3, 8, 8), seed + i), rows) for i, rows in enumerate(steps)
    ]
    return [step[devices] for step, rows in zip(whole, steps, strict=True) if sum(rows[devices])]


def median_confidence(label, pred):
    """No mean of the workers' values gives this."""
    return float(np.median(pred.max(axis=1)))


CASES = {
    "uneven": (TRAIN, {}),
    "options": (TRAIN, {"accumulate": 2, "clip_norm": 0.2, "ema": 0.5, "eval_every": 2}),
    "max_steps": (TRAIN, {"max_steps": 9}),
    "one worker without data": (LOPSIDED, {"optimizer_params": {**SGD, "rescale_grad": 0.1}}),
}


class KnowsOnlyMXNet(mx.mod.Module):
    def score(self, data, metric, batch_end_callback=None, score_end_callback=None, epoch=0):
        return super().score(data, metric, None, batch_end_callback, score_end_callback)


class Tally(mx.metric.Accuracy):
    """Cannot be pickled."""

    def reset(self):
        super().reset()
        self.rows = defaultdict(lambda: 0)

    def update(self, labels, preds):
        super().update(labels, preds)
        self.rows["all"] += len(labels[0])


def fit_case(name, devices, kvstore, engine="torch"):
    steps, settings = CASES[name]
    count = devices.stop - devices.start
    module = KnowsOnlyMXNet(convnet(batch_norm=True), context=cpus(count), engine=engine)
    module.bind([("data", (4 * count, 3, 8, 8))], [("softmax_label", (4 * count,))])
    # Only rank 0 has the weights to start from.
    start(module) if devices.start == 0 else module.init_params()
    history = module.fit(
        lists(steps, devices),
        lists(VALIDATION, devices, seed=50),
        ["acc", "ce", median_confidence],
        kvstore=kvstore,
        num_epoch=2,
        **{"optimizer_params": SGD, **settings},
    )
    return module, history


def equal(folder, store):
    """Two processes of two devices, for comparing with one of four."""
    own, found = slice(2 * store.rank, 2 * store.rank + 2), {}
    for engine in sys.argv[3:]:
        for name in CASES:
            module, history = fit_case(name, own, "dist_sync", engine)
            found[engine, name] = weights(module), history

    source, metric = lists(VALIDATION, own, seed=50), mx.metric.Accuracy()
    if store.rank == 0:
        module.score(source, metric)
        module.save_checkpoint(folder / "alone", 1, save_optimizer_states=True)
    found["local"] = metric.num_inst
    mx.mod.Module.score(module, source, metric, across_workers=True)
    found["global"] = metric.num_inst

    class Stops(mx.callback.Callback):
        def on_step(self, run):
            if run.step == 3:
                run.stop()

    found["stopped"] = module.fit(
        lists(TRAIN, own),
        source if store.rank == 0 else None,
        num_epoch=5,
        callbacks=[Stops()] * store.rank,
        epoch_end_callback=mx.callback.do_checkpoint(folder / f"rank{store.rank}"),
    )
    found["rows"] = resumed_at_another_batch_size(folder / "resized", store)
    return found


def resumed_at_another_batch_size(folder, store):
    """The rows of the epoch that starts over. Worker 1 had come to the end of its share."""

    def run(batch_size, **settings):
        source = partial(shuffled, 43 - 27 * store.rank, batch_size)
        checkpoint = mx.callback.Checkpoint(folder)
        long_run(checkpoint, source=source, kvstore=store, num_epoch=1, **settings)

    run(8, max_steps=4, eval_metric=Tally())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*starts over")
        run(4, eval_metric=(metric := Tally()))
    return metric.rows["all"]


def sharded_run(store, *callbacks):
    def source():
        return shuffled(rows=43 - 20 * store.rank, seed=store.rank)

    settings = {"source": source, "kvstore": store, "eval_metric": ["ce", median_confidence]}
    module, history = long_run(*callbacks, seed=store.rank, **settings)
    return weights(module), history


def restarted(folder, store):
    """Worker 1 is killed in the first attempt, and sent SIGTERM in the second."""
    attempt, steps = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), []

    class Dies(mx.callback.Callback):
        def on_step(self, run):
            steps.append(run.step)
            if store.rank == 1 and (attempt, run.step) == (0, 7):
                os.kill(os.getpid(), signal.SIGKILL)
            if store.rank == 1 and (attempt, run.step) == (1, 11):
                os.kill(os.getpid(), signal.SIGTERM)

    resumed = sharded_run(store, mx.callback.Checkpoint(folder / "run", every=2, keep=None), Dies())
    return {"resumed": resumed, "unbroken": sharded_run(store), "steps": steps}


def networks(folder, store):
    """A Flax and a PyTorch model, on the two CPU devices that their `Module` asks JAX for."""
    del os.environ["JAX_NUM_CPU_DEVICES"]
    from tests.distributed import segmenters

    own = slice(2 * store.rank, 2 * store.rank + 2)
    return {kind: segmenters.fit(kind, own, store) for kind in ("flax", "torch")}


def losses(folder, store):
    from tests.distributed import own_losses

    own = slice(2 * store.rank, 2 * store.rank + 2)
    return {name: own_losses.fit(name, own, store) for name in own_losses.CASES}


def draws(folder, store):
    """What two workers that are seeded alike draw in a step, and after it."""
    context = mx.Context(sys.argv[3], store.rank)
    mx.random.seed(5)
    net = mx.sym.Dropout(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=64, name="fc"))
    module = mx.mod.Module(mx.sym.LinearRegressionOutput(net, name="softmax"), context=context)
    masks = []
    module.fit(
        [(np.ones((1, 3)), np.full((1, 64), store.rank))] * 6,
        eval_metric="mse",
        optimizer="sgld",
        kvstore=store,
        num_epoch=1,
        batch_end_callback=lambda _: masks.append(module.get_outputs()[0].asnumpy() == 0),
    )
    return {"masks": masks, "weights": weights(module), "next": mx.nd.random.uniform().asscalar()}


def on_gpus(folder, store):
    """A worker on each GPU, in steps that are captured, and in some that one sits out."""
    torch.backends.cudnn.allow_tf32 = False
    own = slice(store.rank, store.rank + 1)
    module, history = fit_on([mx.gpu(store.rank)], own, store)
    found = {"weights": weights(module), "history": history, "draws": draws(folder, store)}
    found["network"] = weights(fit_network([mx.gpu(store.rank)], own, store))
    return found | {"touched": machine.touched, "launches": machine.launches}


def fit_network(contexts, devices, kvstore):
    """Its gradients are a mean, so the workers all-reduce their numbers of rows too."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 4))
    module = mx.mod.Module(model, loss="cross_entropy", context=contexts)
    module.fit(lists([(4, 4), (3, 1)], devices), kvstore=kvstore, num_epoch=2)
    return module


def fit_on(contexts, devices, kvstore):
    module = mx.mod.Module(convnet(batch_norm=True), context=contexts)
    rows = 4 * len(contexts)
    module.bind([("data", (rows, 3, 8, 8))], [("softmax_label", (rows,))])
    batches = lists([(4, 4)] * 6 + [(3, 1), (2, 0)], devices)
    settings = {"optimizer_params": SGD, "clip_norm": 1.0, "num_epoch": 2}
    history = start(module).fit(batches, batches, ["acc", "ce"], kvstore=kvstore, **settings)
    return module, history


def abandoned(folder, store):
    """Started without torchrun, which would end the other worker itself."""

    def dies(param):
        if store.rank == 1 and param.nbatch == 2:
            os.kill(os.getpid(), getattr(signal, sys.argv[3]))

    return sharded_run(store, dies)


if __name__ == "__main__":
    warnings.simplefilter("error", mx.errors.ModtrainWarning)
    logging.basicConfig(level=logging.INFO)
    job, folder = sys.argv[1], Path(sys.argv[2])
    store = mx.kv.create("dist_device_sync", timeout=10 if job == "abandoned" else 120)
    result = globals()[job](folder, store)
    (folder / f"{job}-{store.rank}.pkl").write_bytes(pickle.dumps(result))
