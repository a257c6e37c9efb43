"""What the workers of `test_sharded.py` run: `sharded_jobs.py JOB FOLDER`."""

import pickle
import sys
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch import nn

import modtrain as mx
from tests.networks import mlp, sgd, vectors
from tests.runs import Killed, dies_at

ADAMW = {"optimizer": partial(torch.optim.AdamW, lr=0.02, eps=1e-3)}
MOMENTUM = {"optimizer_params": {"learning_rate": 0.1, "momentum": 0.9}}
EXTRAS = {"accumulate": 2, "clip_norm": 0.3, "ema": 0.5}
SETTINGS = {"torch": ADAMW | EXTRAS, "ours": MOMENTUM | EXTRAS}


def network():
    """Its first axes do not divide by two or three workers, and one has fewer rows than they."""
    torch.manual_seed(0)
    return mlp(nn.Linear(8, 7), nn.LayerNorm(7), nn.Linear(7, 1), nn.Linear(1, 8))


def sharded(model, store):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (store.num_workers,))
    for layer in (model[0], model[2], model):
        fully_shard(layer, mesh=mesh)
    return model


def share(rank, workers, seed=0):
    """Worker 0 has most of each batch, and all of the last."""
    batches = vectors(5, rows=9, seed=seed)
    cuts = list(range(10 - workers, 9))
    own = [(x.tensor_split(cuts)[rank], y.tensor_split(cuts)[rank]) for x, y in batches[:-1]]
    return own + batches[-1:] * (rank == 0)


def fit(model, name, rank, workers, *callbacks, num_epoch=3):
    module = mx.mod.Module(model, loss="cross_entropy")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*skips ahead")
        history = module.fit(
            share(rank, workers),
            share(rank, workers, seed=1),
            ["acc", "loss"],
            num_epoch=num_epoch,
            callbacks=[mx.callback.GradientGuard(), *callbacks],
            **SETTINGS[name],
        )
    values = {key: torch.tensor(array.asnumpy()) for key, array in module.get_params()[0].items()}
    return module, values, history


def first_epochs(folder, store):
    found, place = {}, (store.rank, store.num_workers)
    for name in SETTINGS:
        module, *found[name] = fit(sharded(network(), store), name, *place)

        saving = partial(mx.callback.Checkpoint, folder / name, every=2, keep=2, best="loss")
        with suppress(Killed):
            fit(sharded(network(), store), name, *place, saving(), dies_at(5))
        found[name, "resumed"] = fit(
            sharded(network(), store), name, *place, saving(), num_epoch=2
        )[1]
        found[name, "unbroken"] = fit(sharded(network(), store), name, *place, num_epoch=2)[1]

    found["scores"] = module.score(share(*place, seed=1), "loss")
    found["predicted"] = module.predict(share(*place, seed=1)).asnumpy()
    module.save_optimizer_states(folder / f"rank{store.rank}.states")
    module.load_optimizer_states(folder / f"rank{store.rank}.states")
    loaded = mx.mod.Module(sharded(network(), store))
    loaded.load_params(folder / "ours/best.safetensors", averaged=True)
    found["best"] = {key: array.asnumpy() for key, array in loaded.get_params()[0].items()}
    found["idle"], found["out_grads"] = idle(folder, store), out_grads(store)
    return found | {"refused": list(refusals(store))}


class Normalised(nn.Sequential):
    """Zeros would give it NaN."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(*mlp(nn.SyncBatchNorm(8), nn.Linear(8, 8), nn.BatchNorm1d(8)))

    def forward(self, x):
        return super().forward(x / x.norm(dim=1, keepdim=True))


def idle(folder, store):
    """Worker 1 has no batch at all. Returns the weights, and each worker's own statistics."""
    module, own = mx.mod.Module(model := sharded(Normalised(), store), loss="cross_entropy"), {}
    module.fit(
        vectors() * (store.rank == 0),
        optimizer=sgd,
        num_epoch=1,
        batch_end_callback=lambda _: own.update({n: b.clone() for n, b in model.named_buffers()}),
        epoch_end_callback=mx.callback.module_checkpoint(module, folder / "idle", 1, True),
    )
    return {name: param.full_tensor().detach() for name, param in model.named_parameters()}, own


def out_grads(store):
    """The step of the last bias, from ones for each of a worker's three rows."""
    module = mx.mod.Module(model := sharded(network(), store), label_names=None)
    module.bind([("data", (3, 6))])
    module.init_optimizer("dist_sync", optimizer_params={"learning_rate": 1})
    before = model[-1].bias.full_tensor()
    module.forward(mx.io.DataBatch([torch.ones(3, 6)]))
    module.backward([torch.ones(3, 4)])
    module.update()
    return (before - model[-1].bias.full_tensor()).tolist()


def refusals(store):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    in_part = network()
    fully_shard(in_part[0], mesh=init_device_mesh("cpu", (store.num_workers,)))
    for model, options, settings in [
        (in_part, {}, {}),
        (sharded(network(), store), {"context": ["cpu:0", "cpu:1"]}, {}),
        (sharded(network(), store), {}, {"kvstore": "local"}),
        (sharded(network(), store), {}, {"optimizer": "lamb"}),
        (sharded(network(), store), {}, {"initializer": mx.init.Xavier()}),
    ]:
        try:
            module = mx.mod.Module(model, loss="cross_entropy", **options)
            module.fit(share(store.rank, 2), num_epoch=1, **settings)
        except (mx.errors.ModtrainError, ValueError) as error:
            yield str(error)


def last_epoch(folder, store):
    """From checkpoints of two workers, and from those of one process without shards."""
    found, place = {}, (store.rank, store.num_workers)
    for run in ("torch", "ours", "torch-plain", "ours-plain"):
        saving = mx.callback.Checkpoint(folder / run)
        found[run] = fit(sharded(network(), store), run.split("-")[0], *place, saving)[1:]
    return found


if __name__ == "__main__":
    warnings.simplefilter("error", mx.errors.ModtrainWarning)
    job, folder = sys.argv[1], Path(sys.argv[2])
    store = mx.kv.create("dist_sync", timeout=120)
    result = globals()[job](folder, store)
    (folder / f"{job}-{store.rank}.pkl").write_bytes(pickle.dumps(result))
