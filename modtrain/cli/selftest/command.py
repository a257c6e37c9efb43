"""Train small models through each path that is installed, and compare each with the CPU.

Exits with 0 if no path fails, with 1 if one does, and with 2 if a GPU that was named is absent.
"""

import argparse
import platform
import re
import time
from collections import Counter
from collections.abc import Sequence
from importlib import metadata

import torch

from ... import __version__, _cuda
from ...context import Context, cpu, gpu, num_gpus, torch_device
from ..values import number_between
from .checks import CHECKS
from .processes import run_check

_PACKAGES = re.compile(
    r"numpy|triton|opencv-.*|simplejpeg|nvidia-dali-.*|jax|jax-cuda.*-plugin|flax|optax|mxnet.*"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--gpus", type=_gpu_ids, metavar="0,1", help="the GPUs to try (default: all)")
    add("--only", nargs="+", choices=CHECKS, metavar="PATH", help=f"of: {', '.join(CHECKS)}")
    add(
        "--timeout",
        type=number_between(float, 0, 86400),
        default=240,
        metavar="SECONDS",
        help="after which a path has failed (default: 240)",
    )


def run(arguments: argparse.Namespace) -> int:
    gpus = [gpu(index) for index in arguments.gpus or range(num_gpus())]
    print(_versions(), *map(_describe, gpus), sep="\n")
    if not gpus:
        cause = "sees no GPU" if _cuda.is_built() else "is CPU-only"
        print(f"This PyTorch {cause}, so two CPU devices are tried instead.")

    print("\n" + _row("path", "result", "difference", "limit", "seconds"), flush=True)
    results: Counter[str] = Counter()
    for name in dict.fromkeys(arguments.only or CHECKS):
        check, start = CHECKS[name], time.monotonic()
        result, difference, note = run_check(check, gpus or [cpu(0), cpu(1)], arguments.timeout)
        figures = ("", "") if difference is None else (f"{difference:.1e}", f"{check.limit:.0e}")
        print(_row(name, result, *figures, f"{time.monotonic() - start:.0f}", note), flush=True)
        results[result] += 1

    counts = ", ".join(
        f"{results[each]} {each.lower()}" for each in ("passed", "FAILED", "skipped")
    )
    print(f"\n{counts}, on {', '.join(map(str, gpus)) or 'no GPU'}")
    return 1 if results["FAILED"] else 0


def _gpu_ids(text: str) -> Sequence[int]:
    if not re.fullmatch(r"\d+( *, *\d+)*", text.strip()):
        raise argparse.ArgumentTypeError(f"must be numbers and commas, as in 0,1, but is {text!r}")
    return list(dict.fromkeys(map(int, text.split(","))))


def _versions() -> str:
    """The packages' are read without importing them, which is among what may fail."""
    installed = {each.name.lower().replace("_", "-"): each for each in metadata.distributions()}
    others = {
        name: installed[name].version for name in sorted(installed) if _PACKAGES.fullmatch(name)
    }
    lines = [
        {"modtrain": __version__, "Python": platform.python_version(), "on": platform.platform()},
        {"torch": torch.__version__, **_cuda.library_versions()},
        others,
    ]
    return "\n".join(", ".join(map(" ".join, line.items())) for line in lines)


def _describe(context: Context) -> str:
    name, (major, minor), memory = _cuda.describe(torch_device(context))
    return f"{context}: {name}, compute capability {major}.{minor}, {memory / 2**30:.0f} GiB"


def _row(path: str, result: str, difference: str, limit: str, seconds: str, note: str = "") -> str:
    return f"{path:<11}{result:<8}{difference:>11}{limit:>7}{seconds:>9}  {note}".rstrip()
