"""Running a check in processes of its own, as a fault on a GPU spoils the process that it is in."""

import logging
import multiprocessing
import os
import signal
import socket
import time
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection, wait
from typing import Any, Literal, NamedTuple

from ...errors import ModtrainWarning
from .checks import Check, Contexts, Skipped


class Outcome(NamedTuple):
    result: Literal["passed", "skipped", "FAILED"]
    difference: float | None = None
    note: str = ""


def run_check(check: Check, contexts: Contexts, timeout: float) -> Outcome:
    """The first failure of any of its processes, or else the first one's outcome."""
    deadline = time.monotonic() + timeout
    environments = _of_workers(len(contexts)) if check.in_workers else [{}]
    with ExitStack() as stack:
        running = dict(stack.enter_context(_started(check, contexts, e)) for e in environments)
        outcomes = []
        while running:
            if not (ready := wait(list(running), deadline - time.monotonic())):
                return Outcome("FAILED", note=f"it had not ended after {timeout:g} seconds")
            outcomes.append(_receive(ready[0], running.pop(ready[0])))
            if outcomes[-1].result == "FAILED":
                return outcomes[-1]
    return outcomes[0]


def _of_workers(count: int) -> Sequence[dict[str, str]]:
    """The variables that torchrun would give each."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address, port = free.getsockname()
    job = {"MASTER_ADDR": address, "MASTER_PORT": str(port), "WORLD_SIZE": str(count)}
    return [job | {"RANK": str(rank)} for rank in range(count)]


@contextmanager
def _started(
    check: Check, contexts: Contexts, environment: dict[str, str]
) -> Iterator[tuple[Any, Any]]:
    # The server imports PyTorch once for all checks, and never starts CUDA.
    method = "forkserver" if os.name == "posix" else "spawn"
    starter: Any = multiprocessing.get_context(method)
    starter.set_forkserver_preload([__name__])
    ours, theirs = starter.Pipe(duplex=False)
    process = starter.Process(target=_report, args=(theirs, check, contexts, environment))
    with theirs:
        process.start()
    try:
        with ours:
            yield ours, process
    finally:
        process.kill()
        process.join()


def _receive(connection: Any, process: Any) -> Outcome:
    try:
        return connection.recv()
    except EOFError:
        process.join()
        code = process.exitcode
        ending = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        return Outcome("FAILED", note=f"its process died: {ending}")


def _report(
    connection: Connection, check: Check, contexts: Contexts, environment: dict[str, str]
) -> None:
    # With TF32, which is the default for convolutions, rounding could hide a fault.
    os.environ.update(environment, NVIDIA_TF32_OVERRIDE="0", JAX_DEFAULT_MATMUL_PRECISION="float32")
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The command ends this process then.
    logging.basicConfig()
    logging.getLogger("modtrain").setLevel(logging.INFO)  # It says why a step is not captured.
    connection.send(_outcome(check, contexts))


def _outcome(check: Check, contexts: Contexts) -> Outcome:
    try:
        # A fast path that fails to set up warns, and then gives the plain path's numbers.
        with warnings.catch_warnings():
            warnings.simplefilter("error", ModtrainWarning)
            difference = check.run(contexts)
    except Skipped as reason:
        return Outcome("skipped", note=str(reason))
    except Exception as error:
        traceback.print_exc()
        first_line = str(error).strip().partition("\n")[0]
        return Outcome("FAILED", note=f"{type(error).__name__}: {first_line}")
    if difference <= check.limit:
        return Outcome("passed", difference)
    return Outcome("FAILED", difference, "it does not reach the CPU's weights and loss")
