"""Run `modtrain selftest`, the GPU tests and the GPU benchmark, and write one Markdown report.

    python benchmarks/gpu_report.py                     # all parts, into a new report
    python benchmarks/gpu_report.py selftest tests-core # these parts, into the report that is there
    python benchmarks/gpu_report.py --tiny              # only see that it runs; needs no GPU

Each part is a process of its own, with a limit on its time. The report is written after each.
It installs nothing, not even modtrain. The tests need pytest, pytest-xdist, hypothesis and
scikit-learn. What needs MXNet, DALI, JAX or Lightning is skipped without them.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]

_SECONDS, _SECONDS_TO_END = 540, 20
_LONGEST_LOG = 200
_MODULE_TESTS = ["tests/module", "tests/training", "tests/parallel"]
_TEST_FOLDERS = [*_MODULE_TESTS, "tests/metric", "tests/optimizer"]


class Part(NamedTuple):
    arguments: list[str]
    """Python's."""
    tiny: list[str] | None = None
    """What `--tiny` adds to them. It runs the parts that have this, unless others are named."""


def _tests(*paths: str) -> list[str]:
    processes = min(os.cpu_count() or 1, 4)
    return ["-m", "pytest", "-m", "gpu", "-q", "--tb=short", f"-n{processes}", *paths]


def _benchmark(workload: str, *options: str) -> list[str]:
    return ["benchmarks/fit.py", "--gpu", "--workloads", workload, *options]


PARTS = {
    "selftest": Part(["-m", "modtrain", "selftest"], tiny=["--gpus", "0"]),
    "tests-core": Part(_tests(*(f"--ignore={folder}" for folder in _TEST_FOLDERS))),
    "tests-module": Part(_tests(*_MODULE_TESTS)),
    "tests-metric": Part(_tests("tests/metric"), tiny=["-n0", "-k", "accuracy"]),
    "tests-optimizer": Part(_tests("tests/optimizer")),
    "mlp": Part(_benchmark("mlp"), tiny=["--races", "peers"]),
    # Each contender on these may compile for minutes.
    "resnet20": Part(_benchmark("resnet20", "--races", "peers")),
    "resnet20-lists": Part(_benchmark("resnet20", "--races", "lists")),
    "tv-resnet50": Part(_benchmark("tv-resnet50")),
    "vit-b": Part(_benchmark("vit-b")),
    "resnet50": Part(_benchmark("resnet50", "--races", "peers")),
    "resnet50-records": Part(_benchmark("resnet50", "--races", "records")),
    "resnet50-lists": Part(_benchmark("resnet50", "--races", "lists")),
}


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    sections = read(args.output) if args.parts and args.output.exists() else {}
    names = args.parts or [name for name, part in PARTS.items() if part.tiny or not args.tiny]
    failures = 0
    for name in names:
        passed, sections[name] = run(name, args)
        failures += not passed
        write(args.output, sections)
        print(sections[name].partition("\n")[0].removeprefix("## "), flush=True)
    print(f"The report is in {args.output}")
    return 1 if failures else 0


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    option = parser.add_argument
    option("parts", nargs="*", metavar="PART", help=f"of: {', '.join(PARTS)}")
    option("--output", type=Path, default=Path("gpu-report.md"), metavar="PATH")
    option("--seconds", type=float, default=_SECONDS, help=f"a part's limit (default: {_SECONDS})")
    option(
        "--tiny", action="store_true", help="a little of each kind, on simulated GPUs if need be"
    )
    args = parser.parse_args(argv)
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}, only {', '.join(PARTS)}")
    if not args.output.parent.is_dir() or args.output.is_dir():
        parser.error(f"cannot write a file at {args.output}")
    args.simulates = not _has_gpu()
    if args.simulates and not args.tiny:
        parser.error(f"PyTorch sees no GPU under {sys.executable}. --tiny runs without one")
    return args


def _has_gpu() -> bool:
    """Asked in a process of its own, so that this one holds nothing on the GPU."""
    script = "import torch; raise SystemExit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", script]).returncode == 0


def run(name: str, args: argparse.Namespace) -> tuple[bool, str]:
    """Whether a part passed, and its section of the report."""
    arguments, tiny = PARTS[name]
    is_benchmark, is_tests = arguments[0].startswith("benchmarks"), arguments[1] == "pytest"
    if args.tiny:
        arguments = [*arguments, *(tiny or ()), *(["--tiny", "--rounds=2"] if is_benchmark else ())]
    with tempfile.TemporaryDirectory() as scratch:
        (faults := Path(scratch, "faults")).touch()
        paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
        if args.simulates and not is_tests:  # Those see to that themselves.
            paths.append(str(ROOT / "tests/simulated_gpus/startup"))
        variables = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
        variables |= (
            {"OMP_NUM_THREADS": "1"} if is_tests else {"SIMULATED_GPUS_FAULTS": str(faults)}
        )
        start = time.monotonic()
        code, output, errors = _execute(arguments, variables, args.seconds, Path(scratch))
        seconds, found = time.monotonic() - start, faults.read_text()

    passed = code == 0 and not found
    verdict = "passed" if passed else "ran out of time" if code is None else "FAILED"
    facts = [f"`python {' '.join(arguments)}`", f"on {date.today()}{_commit()}"]
    if args.simulates:
        facts.append("**on simulated GPUs, which say nothing of speed**")
    blocks = [
        f"## {name}: {verdict} after {seconds:.0f} s",
        ", ".join(facts),
        output.strip() if is_benchmark else _quoted(output),  # Its tables are Markdown.
        _quoted(errors + found),
    ]
    return passed, "\n\n".join(filter(None, blocks)) + "\n\n"


def _execute(
    arguments: list[str], variables: dict[str, str], seconds: float, scratch: Path
) -> tuple[int | None, str, str]:
    """The exit code, or None if the time ran out, and what went to stdout and to stderr."""
    logs = scratch / "stdout", scratch / "stderr"
    with logs[0].open("w") as stdout, logs[1].open("w") as stderr:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=os.environ | variables,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
    try:
        code = process.wait(seconds)
    except subprocess.TimeoutExpired:
        code = None
        process.send_signal(signal.SIGINT)  # On which pytest says what it has found so far.
        with suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_END)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return code, logs[0].read_text(errors="replace"), logs[1].read_text(errors="replace")


def _commit() -> str:
    command = ["git", "describe", "--always", "--dirty"]
    with suppress(OSError, subprocess.CalledProcessError):
        found = subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL)
        return f", at commit {found.strip()}"
    return ""


def _quoted(log: str) -> str:
    """As a block of code, less the middle of a long one."""
    lines, half = log.strip("\n").splitlines(), _LONGEST_LOG // 2
    if len(lines) > _LONGEST_LOG:
        lines[half:-half] = [f"[{len(lines) - _LONGEST_LOG} lines are left out]"]
    return textwrap.indent("\n".join(lines), "    ")


def read(path: Path) -> dict[str, str]:
    sections = re.split(r"^(?=## )", path.read_text("utf-8"), flags=re.MULTILINE)[1:]
    return {section[3:].partition(":")[0]: section for section in sections}


def write(path: Path, sections: dict[str, str]) -> None:
    headings = (sections.get(name, f"## {name}: not run").partition("\n")[0] for name in PARTS)
    summary = "".join(f"- {heading[3:]}\n" for heading in headings)
    body = "".join(sections.get(name, "") for name in PARTS)
    path.write_text(f"# GPU report\n\n{summary}\n{body}", "utf-8")


if __name__ == "__main__":
    raise SystemExit(main())
