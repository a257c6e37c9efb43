"""Whether `compile="auto"` makes a short run slower than it would be uncompiled."""

import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from . import table
from .heats import SYMBOL, UNCOMPILED, Contender
from .race import rotated
from .remote import Remote
from .results import ratio
from .workloads import Job

COLUMNS = {
    "network": "---",
    "steps": "--:",
    "`compile=False`, s": "--:",
    '`"auto"` over it, empty cache (quartiles)': "--:",
    "at most 1": "---",
    '`"auto"` over it, warm cache (quartiles)': "--:",
    "at most 1, warm": "---",
}


def rows(job: Job, rounds: int, cpu_time: bool) -> Iterator[str]:
    """Each run has a fresh process, and is timed from the end of its imports."""

    def run(contender: Contender, steps: int, cache: Path | None) -> float:
        folder = str(cache or tempfile.mkdtemp(dir=job.folder))
        caches = {"MODTRAIN_CACHE": folder, "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
        with Remote(contender, job, cpu_time, **caches) as remote:
            return remote.call("begin", steps).seconds

    warm = Path(tempfile.mkdtemp(dir=job.folder))
    run(SYMBOL, max(job.workload.short_runs), warm)
    ways = list(enumerate([(UNCOMPILED, None), (SYMBOL, None), (SYMBOL, warm)]))
    for steps in job.workload.short_runs:
        seconds: list[list[float]] = [[] for _ in ways]
        for turn in range(rounds):
            for way, (contender, cache) in rotated(ways, turn):
                seconds[way].append(run(contender, steps, cache))
        plain, *others = seconds
        cells = [job.workload.name, f"{steps:,}", f"{statistics.median(plain):.2f}"]
        for share in (ratio(each, plain) for each in others):
            cells += [table.spread(share, ".2f"), table.verdict(share, 1, is_limit=True)]
        yield table.row(cells)
