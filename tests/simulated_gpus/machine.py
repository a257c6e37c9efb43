"""The simulated machine: its GPUs, what each thread has made current, and what has happened."""

import os
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch

MOST_GPUS = 8
GB = 2**30
FAULT_LOG = "SIMULATED_GPUS_FAULTS"
"""The variable that names a file for the faults, by which a child process reports them."""

LIBRARY = f"{Path(__file__).parents[2] / 'modtrain'}{os.sep}"
SIMULATOR = f"{Path(__file__).parent}{os.sep}"


class Machine:
    def __init__(self):
        self.is_installed = False
        self.start()

    def start(self, count=4, *, waits=False):
        """Begin a test on `count` GPUs. With `waits`, its steps are meant to wait for them."""
        self.count, self.memory, self.may_wait = count, 80 * GB, waits
        self.faults = []
        self.forget_work()

    def forget_work(self):
        self.launches = Counter()
        """By GPU and name. A graph's replay is one launch."""
        self.waits = Counter()
        """The host's, by the function of modtrain that waited."""
        self.touched = set()
        """The GPUs on which a real driver would have had to keep a context."""
        self.compilations = []
        """The GPU of each."""

    def launches_on(self, gpu):
        return sum(count for (where, _), count in self.launches.items() if where == gpu)

    def fault(self, what):
        """Note something that must fail the test, even if the code under test catches errors."""
        if (message := f"{what}, at {site()}") not in self.faults:
            self.faults.append(message)
            if path := os.environ.get(FAULT_LOG):
                with open(path, "a") as log:
                    print(message, file=log)

    def error(self, what, kind=RuntimeError):
        """A fault that a real GPU raises too."""
        self.fault(what)
        return kind(what)

    @contextmanager
    def expecting(self, text):
        """Within `with` there has to be a fault with this text. It then does not count."""
        yield
        found = [fault for fault in self.faults if text in fault]
        assert found, f"no fault with {text!r} among {self.faults}"
        self.faults = [fault for fault in self.faults if fault not in found]


class ThreadState(threading.local):
    def __init__(self):
        self.gpu = 0
        self.streams = {}
        """The current stream of each GPU, where that is not the default one."""
        self.capture = None
        self.destination = None
        """The device that the running call was asked to create its result on."""
        self.ambient = None
        """The GPU of the running call's operands, where C++ creates its temporaries."""
        self.is_simulating = False
        """Whether the running calls are the simulator's own."""

    @contextmanager
    def having(self, **values):
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)


machine, thread = Machine(), ThreadState()


def gpu_index(device=None):
    """The GPU that an argument of `torch.cuda` stands for."""
    index = torch.device(device).index if isinstance(device, (str, torch.device)) else device
    index = thread.gpu if index is None else index
    if not 0 <= index < machine.count:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return index


def frames():
    frame = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def site():
    """The line of modtrain that is running."""
    for frame in frames():
        if (path := frame.f_code.co_filename).startswith(LIBRARY) and "_cuda.py" not in path:
            return f"{path.removeprefix(LIBRARY)}:{frame.f_lineno}"
    return "a line outside modtrain"
