"""Streams and events, as vector clocks.

A clock says, for each stream, how many of its kernels are known to come first. The host has one
too, which moves only when it waits: so every GPU is as far behind as the program lets it be.
"""

import warnings
from contextlib import contextmanager

import torch

from . import waits
from .machine import MOST_GPUS, gpu_index, machine, thread


class Clock(dict):
    def join(self, other):
        for stream, tick in other.copy().items():
            if self.get(stream, 0) < tick:
                self[stream] = tick

    def has_seen(self, stream, tick):
        return self.get(stream, 0) >= tick


host = Clock()


class Stream:
    by_handle = {}  # noqa: RUF012

    def __init__(self, device=None, priority=0):
        self._start(gpu_index(device), handle=16 + len(self.by_handle))
        self.by_handle[self.cuda_stream] = self
        machine.touched.add(self.gpu)

    @classmethod
    def made_by_a_library(cls, gpu, handle=None):
        """One that exists from the start, and costs no context."""
        stream = cls.__new__(cls)
        stream._start(gpu, 16 + len(cls.by_handle) if handle is None else handle)
        if handle is None:
            cls.by_handle[stream.cuda_stream] = stream
        return stream

    def _start(self, gpu, handle):
        self.gpu, self.device, self.cuda_stream = gpu, torch.device("cuda", gpu), handle
        self.clock = Clock()

    def tick(self):
        """Queue a kernel, which comes after all that the host has seen."""
        self.clock.join(host)
        self.clock[self] = self.clock.get(self, 0) + 1
        machine.touched.add(self.gpu)

    def wait_stream(self, other):
        self.clock.join(other.clock)

    def wait_event(self, event):
        self.clock.join(event.clock)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        wait("a stream", self.clock)

    def is_capturing(self):
        return thread.capture is not None and thread.capture.stream is self


class Event:
    def __init__(self, *_, **__):
        self.clock = Clock()

    def record(self, stream=None):
        stream = stream or current_stream()
        self.clock = Clock(stream.clock)
        machine.touched.add(stream.gpu)

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        return all(host.has_seen(*each) for each in self.clock.items())

    def synchronize(self):
        wait("an event", self.clock, is_reported=False)


_DEFAULT = [Stream.made_by_a_library(gpu, handle=0) for gpu in range(MOST_GPUS)]


def default_stream(device=None):
    return _DEFAULT[gpu_index(device)]


def current_stream(device=None):
    gpu = gpu_index(device)
    return thread.streams.get(gpu) or _DEFAULT[gpu]


def stream_of_handle(handle, device=None):
    return Stream.by_handle.get(handle) or default_stream(device)


def set_stream(stream):
    """As in PyTorch, this also makes the stream's GPU current, and starts a context there."""
    if thread.gpu != stream.gpu:
        machine.touched.add(stream.gpu)
    thread.gpu, thread.streams[stream.gpu] = stream.gpu, stream


@contextmanager
def on_stream(stream):
    before = current_stream(stream.gpu), current_stream()
    set_stream(stream)
    try:
        yield
    finally:
        for each in before:
            set_stream(each)


def all_work(gpu=None):
    """A clock that has seen all that is queued on one GPU, or on all."""
    clock = Clock()
    for stream in (*_DEFAULT, *Stream.by_handle.values()):
        if gpu in (None, stream.gpu):
            clock.join(stream.clock)
    return clock


def synchronize(device=None):
    machine.touched.add(gpu := gpu_index(device))
    wait("a GPU", all_work(gpu), is_reported=False)


class SyncDebug:
    """PyTorch's own report of the waits inside its operators."""

    mode = 0

    @classmethod
    def set(cls, mode):
        cls.mode = {"default": 0, "warn": 1, "error": 2}.get(mode, mode)

    @classmethod
    def report(cls):
        message = "called a synchronizing CUDA operation"
        if cls.mode == 2:
            raise RuntimeError(message)
        if cls.mode == 1:
            warnings.warn(message, stacklevel=2)


after_each_wait = []


def wait(what, clock, *, is_reported=True):
    """The host waits for all that `clock` has seen."""
    if thread.capture is not None:
        raise machine.error(f"CUDA error: a wait for {what} while the stream is capturing")
    waits.check(what)
    if is_reported:
        SyncDebug.report()
    host.join(clock)
    for observe in after_each_wait:
        observe()
