"""Collectives on GPUs' tensors. Between processes, real Gloo carries the values."""

import torch
import torch.cuda.nccl
import torch.distributed as dist

from . import memory
from .machine import MOST_GPUS, machine, thread
from .memory import gpu_of
from .streams import Stream, current_stream, wait

# A process group works on a stream of its own, which waits for the current one.
_STREAMS = [Stream.made_by_a_library(gpu) for gpu in range(MOST_GPUS)]
_nccl_groups = []


def install():
    torch.cuda.nccl.reduce, torch.cuda.nccl.broadcast = _reduce, _broadcast
    torch.cuda.nccl.reduce_scatter, torch.cuda.nccl.all_gather = _reduce_scatter, _all_gather
    torch.cuda.nccl.version = lambda: (0, 0, 0)
    dist.new_group = _with_nccl(dist.new_group)
    dist.all_reduce = _between_processes(dist.all_reduce)
    dist.broadcast = _between_processes(dist.broadcast)


def _reduce(inputs, output, root=0):
    _launch("nccl.reduce", inputs, [output])
    with thread.having(is_simulating=True):
        output.copy_(sum(inputs[1:], inputs[0]))


def _broadcast(inputs, root=0):
    _launch("nccl.broadcast", inputs, inputs[1:])
    with thread.having(is_simulating=True):
        for other in inputs[1:]:
            other.copy_(inputs[0])


def _reduce_scatter(inputs, outputs):
    _launch("nccl.reduce_scatter", inputs, outputs)
    with thread.having(is_simulating=True):
        for output, part in zip(
            outputs, sum(inputs[1:], inputs[0]).chunk(len(inputs)), strict=True
        ):
            output.copy_(part)


def _all_gather(inputs, outputs):
    _launch("nccl.all_gather", inputs, outputs)
    with thread.having(is_simulating=True):
        whole = torch.cat(inputs)
        for output in outputs:
            output.copy_(whole)


def _launch(name, inputs, written):
    gpus = list(map(gpu_of, inputs))
    if None in gpus or len(set(gpus)) < len(gpus) or len({t.numel() for t in inputs}) > 1:
        raise machine.error(f"{name} needs tensors of one size on distinct GPUs")
    for gpu, tensor in zip(gpus, inputs, strict=True):
        memory.use(current_stream(gpu), [tensor], [t for t in written if gpu_of(t) == gpu])
        machine.launches[gpu, name] += 1


def _with_nccl(new_group):
    def made(*args, backend=None, **kwargs):
        group = new_group(*args, backend="gloo" if backend == "nccl" else backend, **kwargs)
        if backend == "nccl":
            _nccl_groups.append(group)
        return group

    return made


class _Work:
    def __init__(self, stream, is_nccl):
        self._done, self._gpu, self._is_nccl = stream.record_event(), stream.gpu, is_nccl

    def wait(self):
        if not self._is_nccl:
            wait("Gloo, which goes through the host", self._done.clock)
        current_stream(self._gpu).wait_event(self._done)


def _between_processes(collective):
    def run(tensor, *args, async_op=False, **kwargs):
        group = args[1] if len(args) > 1 else kwargs.get("group")
        is_nccl, gpu = any(group is each for each in _nccl_groups), gpu_of(tensor)
        if gpu is None and is_nccl:
            raise machine.error("NCCL was given a tensor on the host")
        if gpu is None:
            return collective(tensor, *args, async_op=async_op, **kwargs)
        stream = _STREAMS[gpu]
        stream.wait_stream(current_stream(gpu))
        memory.use(stream, written=[tensor])
        machine.launches[gpu, f"nccl.{collective.__name__}"] += is_nccl
        with thread.having(is_simulating=True):
            collective(tensor, *args, **kwargs)
        work = _Work(stream, is_nccl)
        return work if async_op else work.wait()

    return run
