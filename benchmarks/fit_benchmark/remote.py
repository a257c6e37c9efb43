"""Starting a contender's process, and talking to it."""

import multiprocessing
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from .heats import Contender
from .workloads import Job

_FOLDER = str(Path(__file__).parents[1])
_SERVE = f"import sys; sys.path[0] = {_FOLDER!r}; from {__package__}.worker import serve; serve()"


class Remote:
    """A `Worker` in a fresh interpreter. `multiprocessing`'s own would import the main script."""

    def __init__(self, contender: Contender, job: Job, cpu_time: bool, **environment: str) -> None:
        self.name = contender.name
        self._pipe, theirs = multiprocessing.Pipe()
        defaults = {
            # Left to itself, MXNet takes half of the cores for hyperthreads, and leaves them idle.
            # For a small model that is the faster setting, so it races with both.
            "OMP_NUM_THREADS": str(torch.get_num_threads()),
            "MXNET_SUBGRAPH_VERBOSE": "0",
            # JAX would take three quarters of the GPU, which the others have to fit in too.
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            **({} if job.gpu else {"JAX_PLATFORMS": "cpu"}),
        }
        if not contender.has_all_cores:
            del defaults["OMP_NUM_THREADS"]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _SERVE, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env={**defaults, **os.environ, **environment},
                stdout=subprocess.DEVNULL,
            )
        self._pipe.send((contender, job, cpu_time))

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            self._pipe.send((method, arguments))
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            status = self._process.wait()
            raise SystemExit(f"the process of '{self.name}' ended with status {status}") from None

    def __enter__(self) -> "Remote":
        return self

    def __exit__(self, *error: object) -> None:
        # It has nothing to save, and may be in the middle of a long call.
        self._process.terminate()
        self._process.wait()
        self._pipe.close()
