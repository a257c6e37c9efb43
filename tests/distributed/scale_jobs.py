"""What the workers of `test_scale.py` run: `scale_jobs.py JOB FOLDER`."""

import os
import pickle
import signal
import sys
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

import modtrain as mx
from tests import resnets
from tests.models import cpus, samples, weights
from tests.networks import mlp, sgd, vectors
from tests.runs import Killed, long_run, shuffled
from tests.simulated_gpus.machine import machine

# The devices of `resnets.STEPS` that each worker has. The second runs out of batches.
THIRDS = [slice(0, 2), slice(2, 3)]


def synchronised(folder, store):
    """Worker 0 has two devices, and worker 1 has one."""
    torch.backends.cudnn.allow_tf32 = False
    own, kind = THIRDS[store.rank], sys.argv[3]
    contexts = [mx.Context(kind, index) for index in range(3)][own]
    found = {
        name: weights(
            resnets.trained(
                name, resnets.lists(own), contexts, store, sync_batch_norm=name != "converted"
            )
        )
        for name in ("symbol", "converted")
    }
    torch.manual_seed(0)
    model = mlp(nn.BatchNorm1d(8))
    module = mx.mod.Module(
        model, loss=nn.CrossEntropyLoss(), context=contexts, sync_batch_norm=True
    )
    batches = [(x.split(4)[store.rank], y.split(4)[store.rank]) for x, y in partly_labelled()]
    module.fit(batches, kvstore=store, optimizer=sgd, num_epoch=1)
    return found | {
        "unlabelled": model.state_dict(),
        "auto": mx.mod.Module(model, context="auto")._context,
        "touched": machine.touched,
    }


def partly_labelled():
    """Worker 1's rows move the statistics, but have no labels."""
    return [(x, y.where(torch.arange(7) < 4, -100)) for x, y in vectors()]


class Wide(nn.Module):
    """It fills several buckets. With `is_reentrant`, one layer gets its gradient in two parts."""

    def __init__(self, is_reentrant=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.unused = nn.Linear(6, 600), nn.Linear(2, 2)
        self.middle = nn.Sequential(*(nn.Linear(600, 600) for _ in range(3)))
        self.last, self.is_reentrant = nn.Linear(600, 4), is_reentrant

    def forward(self, x):
        x = self.first(x).tanh()
        if self.is_reentrant:
            for _ in range(2):
                x = checkpoint(self.middle, x, use_reentrant=True)
            return self.last(x)
        return self.last(self.middle(x))


def wide_symbol():
    x = mx.sym.var("data")
    for number, width in enumerate([600] * 4 + [4]):
        x = mx.sym.FullyConnected(x, num_hidden=width, no_bias=True, name=f"fc{number}")
    return mx.sym.SoftmaxOutput(x, name="softmax")


def fit_wide(kind, batches, kvstore, **options):
    mx.random.seed(0)
    if kind == "symbol":
        module = mx.mod.Module(wide_symbol(), engine="torch")
        options |= {"initializer": mx.init.Xavier(), "optimizer_params": {"rescale_grad": 0.1}}
    else:
        module, options["optimizer"] = (
            mx.mod.Module(Wide(kind == "reentrant"), loss="cross_entropy"),
            sgd,
        )
    module.fit(batches, kvstore=kvstore, num_epoch=1, **options)
    return module


@contextmanager
def logging_collectives():
    """Lists the size of each all-reduce when it starts and is waited for, and where a pass ends."""
    log, all_reduce, update = [], dist.all_reduce, mx.mod.Module.update

    class Work:
        def __init__(self, tensor, **options):
            log.append(("start", tensor.numel()))
            self.size, self.work = tensor.numel(), all_reduce(tensor, **options)

        def is_completed(self):
            """As on a quick link, so that the log does not depend on which worker is ahead."""
            return self.work.wait()

        def wait(self):
            log.append(("wait", self.size))
            self.work.wait()

    def profile(frame, event, _):
        if event == "call" and frame.f_code in (update.__code__, mx.mod.Module.forward.__code__):
            log.append((frame.f_code.co_name, 0))

    dist.all_reduce = Work
    sys.setprofile(profile)
    try:
        yield log
    finally:
        sys.setprofile(None)
        dist.all_reduce = all_reduce


def overlapped(folder, store):
    found, halves = {}, [(x.split(4)[store.rank], y.split(4)[store.rank]) for x, y in vectors(6)]
    for kind, accumulate in [("symbol", 1), ("torch", 1), ("torch", 2), ("reentrant", 1)]:
        saving = [mx.callback.Checkpoint(folder / f"{kind}{accumulate}")]
        with logging_collectives() as log:
            module = fit_wide(kind, halves, store, accumulate=accumulate, callbacks=saving)
        found[kind, accumulate] = weights(module), log

    model = mlp()
    model[0].requires_grad_(store.rank == 0)
    try:
        mx.mod.Module(model, loss="cross_entropy").fit(halves, kvstore=store, num_epoch=1)
    except mx.errors.ParameterError as error:
        found["frozen"] = str(error)
    return found | loaders(store) | signalled(folder, store)


def loaders(store):
    rows, seen = list(zip(*vectors(1, rows=7)[0], strict=True)), []
    module = mx.mod.Module(mlp(), loss="cross_entropy")
    history = module.fit(
        DataLoader(rows, 2, sampler=DistributedSampler(rows)),
        DataLoader(rows, 3, sampler=DistributedSampler(rows, shuffle=False)),
        mx.metric.CustomMetric(lambda label, _: seen.append(len(label)) or 0),
        kvstore=store,
        num_epoch=1,
    )

    def said(source, **options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            mx.random.seed(store.rank), np.random.seed(store.rank)
            mx.mod.Module(mlp(), loss="cross_entropy").fit(source(), num_epoch=1, **options)
        return " ".join(str(each.message) for each in caught)

    halves = rows[store.rank :: 2][:3]
    warned = {
        "loader": said(lambda: DataLoader(rows, 2, shuffle=True), kvstore=store),
        "arrays": said(lambda: mx.io.NDArrayIter(*samples(9), 2, shuffle=True), kvstore=store),
        "list": said(vectors, kvstore=store),
        "halves": said(lambda: DataLoader(halves, 2, shuffle=True), kvstore=store),
        "no kvstore": said(vectors),
        "local": said(vectors, kvstore="local"),
    }
    return {"rows": sum(seen), "history": history, "warned": warned}


def signalled(folder, store):
    """The steps at which the script's handler runs, after a signal to both and then to one."""
    heard, steps = [], []

    def send(param):
        steps.append(len(steps) + 1)
        if steps[-1] == 2 or (steps[-1], store.rank) == (4, 1):
            os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGTERM, lambda *_: heard.append(steps[-1]))
    saving = mx.callback.Checkpoint(folder / "signalled", keep=None)
    long_run(saving, send, source=lambda: shuffled(seed=store.rank), kvstore=store, num_epoch=1)

    def ends_with_the_signal():
        yield from vectors(2, seed=store.rank)
        if store.rank == 1:
            raise OSError("the signal has also ended the loader's processes")
        yield from vectors(2, seed=5)

    def leave(*_):
        raise Killed

    signal.signal(signal.SIGTERM, leave)
    with suppress(Killed):
        mx.mod.Module(mlp(), loss="cross_entropy").fit(
            ends_with_the_signal(),
            kvstore=store,
            num_epoch=1,
            callbacks=[mx.callback.Checkpoint(folder / "starved")],
            batch_end_callback=lambda p: (
                (p.nbatch, store.rank) == (1, 1) and os.kill(os.getpid(), signal.SIGTERM)
            ),
        )
    return {"heard": heard}


def quarters(rank):
    """Four hosts' batches, or with None, all their rows. The last host's end early."""
    steps = [samples(4 if step < 4 else 3, (2, 6), step) for step in range(6)]
    steps = [(data, np.stack([labels] * 2, 1)) for data, labels in steps]
    if rank is None:
        return [(data.reshape(-1, 6), labels.ravel()) for data, labels in steps]
    return [(data[rank], labels[rank]) for data, labels in steps if rank < len(data)]


def on_a_host(rank, kvstore, *callbacks):
    torch.manual_seed(0)
    model = mlp(nn.BatchNorm1d(8))
    module = mx.mod.Module(model, loss="cross_entropy", context=cpus(1), sync_batch_norm=True)
    history = module.fit(
        quarters(rank), kvstore=kvstore, optimizer=sgd, num_epoch=3, callbacks=callbacks
    )
    return model.state_dict(), history


def hosts(folder, store):
    """Only rank 0's folder is used. With an argument, all wait at step 9 for a line of input."""
    steps = []

    class Waits(mx.callback.Callback):
        def on_step(self, run):
            steps.append(run.step)
            if run.step == 9 and sys.argv[3:]:
                print(flush=True)
                input()

    warnings.filterwarnings("ignore", ".*skips ahead")
    saving = mx.callback.Checkpoint(folder / f"host{store.rank}", every=4)
    return *on_a_host(store.rank, store, saving, Waits()), steps


if __name__ == "__main__":
    warnings.simplefilter("error", mx.errors.ModtrainWarning)
    job, folder = sys.argv[1], Path(sys.argv[2])
    if job == "hosts":  # Starting may take long on a busy machine, and noticing a cut must not.
        dist.init_process_group("gloo")
        dist.barrier()
    store = mx.kv.create("dist_sync", timeout=15 if sys.argv[3:] == ["waits"] else 120)
    result = globals()[job](folder, store)
    (folder / f"{job}-{store.rank}.pkl").write_bytes(pickle.dumps(result))
