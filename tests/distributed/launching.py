"""Starting a file of jobs under torchrun."""

import pickle
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def torchrun(job, folder, *arguments, restarts=0, of="jobs", workers=2):
    """What each worker's function `job` has returned."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher += [f"--nproc-per-node={workers}", f"--max-restarts={restarts}"]
    command = [sys.executable, *launcher, "-m", f"tests.distributed.{of}", job, folder, *arguments]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert ended.returncode == 0, ended.stderr
    return results(job, folder, workers)


def results(job, folder, workers):
    return [pickle.loads((folder / f"{job}-{rank}.pkl").read_bytes()) for rank in range(workers)]
