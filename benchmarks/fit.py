"""Time `fit` beside its peers, and say which targets it meets.

    python benchmarks/fit.py              # beside MXNet's fit and a PyTorch loop, on the CPU
    python benchmarks/fit.py --gpu        # beside compiled PyTorch and Lightning, on gpu(0)
    python benchmarks/fit.py --published --torch-compile   # torchvision's, timm's and GPT-2
    python benchmarks/fit.py --predict --precision bfloat16
    python benchmarks/fit.py --mxnet-engine   # beside MXNet's own fit, on two CPU devices
    python benchmarks/fit.py --torch --flax   # their own models in fit, beside their own loops
    python benchmarks/fit.py --gluon      # a hybridized ResNet-20 in Gluon's loop, beside MXNet
    python benchmarks/fit.py --callbacks  # what the bar, the guard and the loggers cost
    python benchmarks/fit.py --short      # whole short runs, with compile="auto" and without
    python benchmarks/fit.py --profile    # where a step's time goes
    python benchmarks/fit.py --save cpu.json
    python benchmarks/fit.py --load cpu.json flax.json --chart speed.svg

Each contender has a process of its own, and the same model, first weights, samples and optimizer.
They start one after the other, and have to reach the same loss and accuracy in their warm-up. Then
they take turns at short rounds. A ratio is the median over the rounds of that round's ratio.

the peak   what a large matrix product reaches here; a sample counts as three forward passes
start-up   from the start of the process to the end of its first step, imports included
warm-up    from then to the first round: the same steps for all, and any compiling among them
peak MB    resident memory, samples included; on a GPU, what the allocator holds in the rounds
loss       on the first samples, worked out by one referee from each contender's weights
"""

import argparse
import os
import platform
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from fit_benchmark import heats, referee, short_runs, table
from fit_benchmark.heats import Heat, Peer
from fit_benchmark.race import race
from fit_benchmark.remote import Remote
from fit_benchmark.results import Results
from fit_benchmark.workloads import ON_CPU, ON_GPU, PUBLISHED, Job, Workload

ROUNDS, SHORT_ROUNDS, PROFILED_ROUNDS = 12, 3, 3


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    results = Results.load(args.load) if args.load else Results(hardware(args))
    print(results.hardware, end="\n\n")
    if args.short:
        time_short_runs(args)
    elif args.profile:
        profile(args)
    elif args.load:
        print(table.heading(), *(row for r in results.races for row in table.rows(r)), sep="\n")
    else:
        run_races(args, results)
    if args.chart:
        from fit_benchmark import chart

        chart.draw(results, args.chart)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    option, mode = parser.add_argument, parser.add_mutually_exclusive_group().add_argument

    def flag(name: str, help: str) -> None:
        option(name, action="store_true", help=help)

    option("--workloads", nargs="+", choices=ON_CPU | ON_GPU)
    option("--precision", choices=["float32", "bfloat16"], help="in the place of the workload's")
    option("--races", nargs="+", choices=heats.SUBJECTS, default=heats.SUBJECTS)
    option("--rounds", type=int, help=f"at least 2; {ROUNDS}, or {SHORT_ROUNDS} with --short")
    flag("--gpu", "the GPU's workloads and peers, on gpu(0)")
    flag("--torch", "race a torch.nn.Module in fit against its hand-written loop")
    flag("--flax", "likewise a Flax model, with a named optimizer and with Optax's")
    flag("--published", "the workloads from torchvision, timm and transformers")
    flag("--predict", "race predict against a loop under inference_mode")
    flag("--mxnet-engine", "race engine='mxnet' against MXNet's fit")
    flag("--gluon", "race a hybridized ResNet-20 against the same script on MXNet")
    flag("--callbacks", "race fit with and without them")
    flag("--torch-compile", "also race the PyTorch loop under torch.compile")
    flag("--cpu-time", "for a machine that is not quiet; it leaves out a compiler's processes")
    flag("--tiny", "only see that everything runs; the figures mean nothing")
    flag("--on-cpu", "with --gpu and --tiny: try the GPU's contenders without one")
    mode("--short", action="store_true", help="time whole short runs instead")
    mode("--profile", action="store_true", help="say where a step's time goes instead")
    mode("--load", nargs="+", type=Path, metavar="JSON", help="show saved results instead")
    option("--save", type=Path, metavar="JSON", help="write the results here, after each race")
    option("--chart", type=Path, metavar="PATH", help="draw them, as .svg or .png")

    args = parser.parse_args(argv)
    args.rounds = max(args.rounds or (SHORT_ROUNDS if args.short else ROUNDS), 2)
    args.uses_gpu = args.gpu and not args.on_cpu
    if args.uses_gpu and not args.load and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU. --gpu --on-cpu --tiny tries its contenders without one")
    if (args.short or args.profile) and (args.flax or args.callbacks or args.chart):
        parser.error("--short and --profile are for the torch engine, and have no chart")
    if absent := set(args.workloads or ()) - set(ON_GPU if args.gpu else ON_CPU):
        parser.error(f"{min(absent)} is no workload of the {'GPU' if args.gpu else 'CPU'}'s")
    if args.gluon and set(args.workloads or ()) - {"resnet20"}:
        parser.error("--gluon has only resnet20")
    if args.save and (args.short or args.profile or args.load):
        parser.error("--save is for races, not for --short, --profile or --load")
    if args.chart and args.chart.suffix not in (".svg", ".png"):
        parser.error(f"--chart has to end in .svg or .png, unlike {args.chart}")
    for path in filter(None, [args.save, args.chart]):
        if not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent}")
    for path in args.load or ():
        if not path.is_file():
            parser.error(f"there is no file {path}")
    return args


def run_races(args: argparse.Namespace, results: Results) -> None:
    print(table.heading(), flush=True)
    skipped = {}
    for job in jobs(args):
        for heat in chosen_heats(args, job.workload):
            for contender in (heat.ours, *(peer.contender for peer in heat.peers)):
                if missing := contender.missing():
                    skipped[contender.name] = missing[0]
            peers = [peer for peer in heat.peers if peer.contender.name not in skipped]
            if args.gpu and (args.tiny or not args.uses_gpu):  # It needs a real one.
                peers = [peer for peer in peers if peer.contender is not heats.CAPTURED]
            if args.tiny or args.gpu != args.uses_gpu:
                peers = [Peer(peer.contender) for peer in peers]
            if peers and heat.ours.name not in skipped:
                results.races.append(
                    race(replace(heat, peers=peers), job, args.rounds, args.cpu_time)
                )
                print(*table.rows(results.races[-1]), sep="\n", flush=True)
                if args.save:
                    results.save(args.save)
    for name, package in skipped.items():
        print(f"\nSkipped '{name}': {package} is not installed.")


def chosen_heats(args: argparse.Namespace, workload: Workload) -> list[Heat]:
    asked_for = [
        *(heats.of_torch_models(workload, args.torch_compile) if args.torch else ()),
        *(heats.of_flax_models() if args.flax else ()),
        *(heats.of_predictions() if args.predict else ()),
        *(heats.of_the_mxnet_engine() if args.mxnet_engine else ()),
        *(heats.of_gluon() if args.gluon else ()),
        *(heats.of_callbacks() if args.callbacks else ()),
    ]
    usual = heats.on_gpu(workload) if args.gpu else heats.on_cpu(workload, args.torch_compile)
    return [heat for heat in asked_for or usual if heat.subject in args.races]


def time_short_runs(args: argparse.Namespace) -> None:
    print(table.heading(short_runs.COLUMNS), flush=True)
    for job in jobs(args):
        for row in short_runs.rows(job, args.rounds, args.cpu_time):
            print(row, flush=True)


def profile(args: argparse.Namespace) -> None:
    for job in jobs(args):
        workload = job.workload
        ours = heats.NETWORK if args.torch or workload.package else heats.SYMBOL
        with Remote(ours, job, cpu_time=False) as remote:
            remote.call("begin", workload.checked_step)
            print(remote.call("profile", PROFILED_ROUNDS * workload.round_steps), end="\n\n")


def jobs(args: argparse.Namespace) -> Iterator[Job]:
    if args.predict:
        usual = ["tv-resnet50"]
    elif args.published:
        usual = ["tv-resnet50", "vit-b"] if args.gpu else list(PUBLISHED)
    elif args.flax:
        usual = ["mlp", "lenet"]
    elif args.gluon:
        usual = ["resnet20"]
    elif args.callbacks:
        usual = ["lenet"]
    else:
        usual = ["mlp", "resnet20", "resnet50"] if args.gpu else ["mlp", "lenet", "resnet20"]
    for name in args.workloads or usual:
        workload = (ON_GPU if args.gpu else ON_CPU)[name]
        workload = replace(workload, precision=args.precision or workload.precision)
        with referee.prepared(workload.tiny() if args.tiny else workload, args.uses_gpu) as job:
            yield job


def hardware(args: argparse.Namespace) -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    parts = [
        *([torch.cuda.get_device_name()] if args.uses_gpu else []),
        f"{os.cpu_count()} cores of {names[0] if names else platform.machine()}",
        f"torch {torch.__version__}",
        *(["in CPU time"] if args.cpu_time else []),
        *(["at a tiny size"] if args.tiny else []),
    ]
    return ", ".join(parts)


if __name__ == "__main__":
    main()
