"""Two workers against a hand-written `DistributedDataParallel` loop, on loopback and a slow link.

    python benchmarks/workers.py

All contenders live in the same two processes, of one thread each, and take turns at short rounds.
The slow link joins two network namespaces, and so needs the rights of an administrator. Its rate is
set so that an all-reduce by itself takes half as long as a step without one: a third of their sum.
"""

import argparse
import copy
import json
import statistics
import subprocess
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from fit_benchmark.torch_networks import resnet20
from hosts import Hosts, can_make_hosts, local_workers
from torch import nn

import modtrain as mx

Batches = list[tuple[torch.Tensor, torch.Tensor]]
SGD = partial(torch.optim.SGD, lr=0.01, momentum=0.9, fused=True)

# In MB. The first is PyTorch's default, and the fastest of these is the peer.
BUCKET_SIZES = (25, 2, 0.2)


def transformer() -> nn.Module:
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 6)
    return nn.Sequential(encoder, nn.Flatten(), nn.Linear(32 * 256, 10))


# The model, and the shape of a worker's batch.
WORKS = {
    "ResNet-20": (resnet20, (32, 3, 32, 32)),
    "transformer": (transformer, (8, 32, 256)),
    "tiny": (resnet20, (4, 3, 8, 8)),
}


def by_hand(model: nn.Module, bucket_size: float | None) -> Callable[[Batches], None]:
    """Without a `bucket_size`, the workers do not communicate."""
    optimizer, options = SGD(model.parameters()), {"broadcast_buffers": False}
    if bucket_size:
        model = nn.parallel.DistributedDataParallel(
            model, bucket_cap_mb=bucket_size, gradient_as_bucket_view=True, **options
        )

    def train(batches: Batches) -> None:
        right = torch.zeros(())
        for data, labels in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(scores := model(data), labels).backward()
            optimizer.step()
            right += (scores.argmax(1) == labels).sum()

    return train


def with_fit(model: nn.Module, compile: Any) -> Callable[[Batches], None]:
    module = mx.mod.Module(model, loss="cross_entropy", compile=compile)
    optimizer = SGD(model.parameters())
    return lambda batches: module.fit(
        batches, kvstore="dist_sync", optimizer=optimizer, num_epoch=1
    )


class Timed(Batches):
    """Notes when each batch is asked for. A round's first steps, and its end, are left out."""

    def __iter__(self) -> Any:
        self.times = []
        for batch in super().__iter__():
            self.times.append(time.perf_counter())
            yield batch

    @property
    def seconds_a_step(self) -> float:
        return (self.times[-1] - self.times[2]) / (len(self.times) - 3)


def work(name: str, rounds: int, steps: int) -> None:
    """What each worker runs. The first prints every contender's seconds a step, round by round."""
    warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
    store = mx.kv.create("dist_sync")
    make, shape = WORKS[name]
    torch.manual_seed(0)
    first = make().to(memory_format=torch.channels_last)
    torch.manual_seed(store.rank)
    layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    images = [torch.randn(shape).contiguous(memory_format=layout) for _ in range(steps + 3)]
    batches = Timed((data, torch.randint(10, shape[:1])) for data in images)

    makers = {f"DDP {size}": partial(by_hand, bucket_size=size) for size in BUCKET_SIZES}
    makers |= {"fit": partial(with_fit, compile="auto"), "eager": partial(with_fit, compile=False)}
    makers["alone"] = partial(by_hand, bucket_size=None)
    models = {contender: copy.deepcopy(first) for contender in makers}
    trainers = {contender: makers[contender](model) for contender, model in models.items()}
    seconds: dict[str, Any] = {contender: [] for contender in [*trainers, "all-reduce"]}
    gradients = torch.zeros(sum(param.numel() for param in first.parameters()))
    for number in range(rounds + 1):
        for contender, train in trainers.items():
            train(batches)
            seconds[contender].append(batches.seconds_a_step)
        if number == 0:
            check_same_weights(first, models["DDP 25"], [models["fit"], models["eager"]])
        dist.barrier()
        started = time.perf_counter()
        dist.all_reduce(gradients)
        seconds["all-reduce"].append(time.perf_counter() - started)
    if store.rank == 0:
        print(json.dumps({n: own[1:] for n, own in seconds.items()} | {"bytes": gradients.nbytes}))


@torch.no_grad()
def check_same_weights(first: nn.Module, peer: nn.Module, ours: list[nn.Module]) -> None:
    start, theirs, *found = (
        torch.cat([param.flatten() for param in model.parameters()])
        for model in (first, peer, *ours)
    )
    if (gap := max((each - theirs).norm() / (theirs - start).norm() for each in found)) > 0.05:
        raise RuntimeError(f"the contenders do other work: their updates differ by {gap:.1%}")


def race(start_workers: Callable[..., Any], name: str, args: argparse.Namespace) -> dict[str, Any]:
    arguments = [
        __file__,
        "--as-worker",
        "--work",
        name,
        "--rounds",
        args.rounds,
        "--steps",
        args.steps,
    ]
    with start_workers(arguments, stdout=subprocess.PIPE) as workers:
        printed = [worker.communicate()[0] for worker in workers]
    if any(worker.returncode for worker in workers):
        raise SystemExit("a worker has failed")
    return json.loads(printed[0].splitlines()[-1])


def print_row(name: str, link: str, seconds: dict[str, Any]) -> None:
    median = {key: statistics.median(own) for key, own in seconds.items() if key != "bytes"}
    peer = min((f"DDP {size}" for size in BUCKET_SIZES), key=median.__getitem__)
    share = median["all-reduce"] / (median["all-reduce"] + median["alone"])
    cells = [name, link, f"{share:.0%}", f"{median[peer] * 1e3:.0f}"]
    for ours in ("fit", "eager"):
        ratios = [theirs / own for theirs, own in zip(seconds[peer], seconds[ours], strict=True)]
        low, middle, high = statistics.quantiles(ratios, method="inclusive")
        cells.append(f"{middle:.2f} ({low:.2f} to {high:.2f})")
    print(f"| {' | '.join(cells)} |", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--work", nargs="+", choices=WORKS, default=["ResNet-20", "transformer"])
    parser.add_argument("--rounds", type=int, default=7, help="at least 2")
    parser.add_argument("--steps", type=int, default=6, help="timed in each round")
    parser.add_argument("--as-worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if args.as_worker:
        work(args.work[0], args.rounds, args.steps)
        return
    print("| model | link | all-reduce | DDP, ms | `fit` over it | with `compile=False` |")
    print("| --- | --- | --: | --: | --: | --: |")
    for name in args.work:
        print_row(name, "loopback", seconds := race(partial(local_workers, 2), name, args))
        if not can_make_hosts():
            print(f"| {name} | a slow link needs network namespaces | | | | |")
            continue
        # In an all-reduce between two, each sends as many bytes as the gradients have.
        rate = 8 * seconds["bytes"] / (statistics.median(seconds["alone"]) / 2)
        with Hosts(2) as hosts:
            hosts.limit(rate)
            print_row(name, f"{rate / 1e6:,.0f} Mbit/s", race(hosts.workers, name, args))


if __name__ == "__main__":
    main()
