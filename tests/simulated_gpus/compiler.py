"""`torch.compile` beside simulated GPUs.

Inductor has no GPU to generate code for, so its compilations are only counted. Any other backend
gets the real Dynamo, which sees the tensors as the CPU's that they are.
"""

from contextlib import contextmanager
from functools import wraps

import torch
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils._python_dispatch import _disable_current_modes

from . import memory
from .kernels import tensors_in
from .machine import machine, thread

_compile = torch.compile
_patches = []


def install(patches):
    """Apply these, from an owner to its new members, so that Dynamo can be spared them."""
    for owner, members in patches.items():
        for name, member in members.items():
            _patches.append((owner, name, vars(owner).get(name), member))
            setattr(owner, name, member)
    torch.compile = compile


def compile(function, backend="inductor", **options):
    if isinstance(backend, str) or hasattr(backend, "sharing"):
        return _counted(function)
    with _unsimulated():
        from torch import _dynamo

        # It has noted the simulator's methods, if a model's package imported it.
        _dynamo.variables.tensor.all_tensor_attrs |= vars(torch._C.TensorBase) | vars(torch.Tensor)
        if not hasattr(run := _dynamo.run, "__wrapped__"):
            _dynamo.run = wraps(run)(lambda traced: _unsimulated()(run(traced)))
        return _unsimulated()(_compile(function, backend=_on_the_gpu(backend), **options))


def _counted(function):
    """PyTorch compiles for each GPU."""
    compiled_for = set()

    @wraps(function)
    def compiled(*args, **kwargs):
        gpu = next(map(memory.gpu_of, tensors_in(*args)), None)
        if gpu not in compiled_for:
            compiled_for.add(gpu)
            machine.compilations.append(gpu)
        return function(*args, **kwargs)

    return compiled


def _on_the_gpu(backend):
    """Where the code asked a tensor for its device, Dynamo has heard "cpu"."""

    def moved(graph, inputs):
        gpu = next((gpu for gpu in map(memory.gpu_of, inputs) if gpu is not None), None)

        def own(argument):
            return torch.device("cuda", gpu) if argument == torch.device("cpu") else argument

        for node in graph.graph.nodes if gpu is not None else ():
            node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), own)
        return backend(graph, inputs)

    return moved


@contextmanager
def _unsimulated():
    modes = [_pop_mode() for _ in _get_current_function_mode_stack()]
    for owner, name, own, _ in _patches:
        delattr(owner, name) if own is None else setattr(owner, name, own)
    try:
        with _disable_current_modes(), thread.having(is_simulating=True):
            yield
    finally:
        for owner, name, _, simulated in _patches:
            setattr(owner, name, simulated)
        for mode in reversed(modes):
            _push_mode(mode)
