"""A sharded model's checkpoint, in format version 3. Two workers wrote it:

    torchrun --standalone --nproc-per-node 2 -m tests.released.sharded

The file holds only for these definitions.
"""

import os
import tempfile
from pathlib import Path

import torch

import modtrain as mx
from tests.released.runs import BATCH, network, table, weights

FILE = Path(__file__).with_name("sharded.zip")


def fit(model, rank, workers, **options):
    batches = [[rows[rank::workers] for rows in table(BATCH, seed)] for seed in range(3)]
    module = mx.mod.Module(model, loss="cross_entropy")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    module.fit(batches, optimizer=optimizer, ema=0.5, **options)
    with module.averaged():
        return weights(module)


def write():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    from tests.released.write import npz, pack

    store = mx.kv.create("dist_sync")
    folder = [tempfile.mkdtemp()]
    torch.distributed.broadcast_object_list(folder)
    os.chdir(folder[0])

    def sharded():
        torch.manual_seed(0)
        return fully_shard(network(), mesh=init_device_mesh("cpu", (2,)))

    fit(sharded(), store.rank, 2, num_epoch=1, callbacks=[mx.callback.Checkpoint("run")])
    reached = fit(sharded(), store.rank, 2, num_epoch=2)
    if store.rank == 0 and not FILE.exists():
        files = {str(path): path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
        pack(FILE, files | {"weights.npz": npz(reached)})


if __name__ == "__main__":
    write()
