"""Peak memory where the state dominates: what a checkpoint adds, and what FSDP2 saves. Needs Linux.

    python benchmarks/state_memory.py

The model is an MLP of 200 million parameters under AdamW, so 2.4 GB of state. Each run has its own
processes. A figure is the peak of resident memory, with the interpreter and the libraries.
"""

import argparse
import os
import subprocess
import tempfile
import warnings
from pathlib import Path

import torch
from hosts import local_workers
from peak_memory import megabytes
from torch import nn

import modtrain as mx

# The number of workers, and whether the run is saved.
RUNS = {
    "one process": (1, False),
    "one process, with a `Checkpoint`": (1, True),
    "two workers under FSDP2": (2, False),
    "two workers under FSDP2, with a `Checkpoint`": (2, True),
}


def train(width: int, folder: Path | None) -> None:
    """What each process runs."""
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(width, width) for _ in range(32)))
    rank = 0
    warnings.filterwarnings("ignore", "DTensor random operators")
    if os.environ["WORLD_SIZE"] != "1":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        store = mx.kv.create("dist_sync")
        rank, mesh = store.rank, init_device_mesh("cpu", (store.num_workers,))
        for layer in [*model, model]:
            fully_shard(layer, mesh=mesh)
    for layer in model.to_empty(device="cpu"):
        layer.reset_parameters()

    torch.manual_seed(rank)
    mx.mod.Module(model, loss="cross_entropy").fit(
        [(torch.randn(8, width), torch.randint(width, (8,))) for _ in range(3)],
        optimizer=torch.optim.AdamW(model.parameters()),
        num_epoch=1,
        callbacks=[mx.callback.Checkpoint(folder)] if folder else [],
    )
    print(megabytes("VmHWM"))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--width", type=int, default=2500, help="of each of the 32 layers")
    parser.add_argument("--as-worker", nargs="*", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if args.as_worker is not None:
        train(args.width, next(iter(args.as_worker), None))
        return
    # Freed tensors go back to the system at once. What malloc keeps varies from run to run.
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", "65536")
    print("| run | peak of a process, MB | over the first |\n| --- | --: | --: |")
    peaks = []
    for name, (count, is_saved) in RUNS.items():
        with tempfile.TemporaryDirectory() as folder:
            arguments = [__file__, "--width", args.width, "--as-worker", *[folder] * is_saved]
            with local_workers(count, arguments, stdout=subprocess.PIPE) as workers:
                peaks.append(max(float(worker.communicate()[0].split()[-1]) for worker in workers))
        print(f"| {name} | {peaks[-1]:,.0f} | {peaks[-1] / peaks[0]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
