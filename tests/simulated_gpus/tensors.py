"""A tensor's face: what it says of its device, and the calls that name one."""

import torch
from torch.overrides import TorchFunctionMode

from . import memory
from .kernels import tensors_in
from .machine import gpu_index, machine, thread
from .memory import allocation_at, allocation_of, gpu_of, is_pinned, place, storage_of
from .streams import current_stream, wait

Tensor, Base = torch.Tensor, torch._C.TensorBase
_FROM_VALUES = {torch.tensor, torch.as_tensor, torch.asarray}
_UNCONCERNED = {"__get__", "__set__", "_parse_to", "device", "size", "stride", "dim", "numel"}


class Placement(TorchFunctionMode):
    """Takes `device=` out of each call, before C++ would start CUDA, and tells `Kernels` of it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if thread.is_simulating or getattr(function, "__name__", "") in _UNCONCERNED:
            return function(*args, **kwargs)
        gpus = (gpu_of(tensor) for tensor in tensors_in(*args, *kwargs.values()))
        ambient = next((gpu for gpu in gpus if gpu is not None), None)
        if (asked := kwargs.get("device")) is not None:
            asked = torch.device("cuda", asked) if isinstance(asked, int) else torch.device(asked)
            kwargs = kwargs | {"device": "cpu" if asked.type == "cuda" else asked}
        if function in _FROM_VALUES and args:
            if isinstance(values := args[0], Tensor):
                copy = function is torch.tensor
                return to(values, asked or values.device, kwargs.get("dtype"), copy=copy)
            if ambient is not None:
                wait("a list of its tensors", current_stream(ambient).clock)
            if asked is not None and asked.type == "cuda":
                function, ambient = torch.tensor, None  # Never on NumPy's memory.
            asked = asked or torch.device("cpu")
        before = thread.ambient, thread.destination
        thread.ambient, thread.destination = ambient, asked
        try:
            return function(*args, **kwargs)
        finally:
            thread.ambient, thread.destination = before


class AutogradEngine:
    """A backward pass runs with its GPU current, and makes its temporaries there."""

    def __init__(self, engine):
        self._engine = engine

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def run_backward(self, roots, *args, **kwargs):
        gpu = next(map(gpu_of, tensors_in(roots)), None)
        with thread.having(ambient=gpu, gpu=thread.gpu if gpu is None else gpu):
            return self._engine.run_backward(roots, *args, **kwargs)


class Transfer(torch.autograd.Function):
    """`to` another device."""

    @staticmethod
    def forward(ctx, tensor, device, dtype, non_blocking, layout):
        ctx.origin = tensor.device, tensor.dtype
        pins = non_blocking and device.type == "cpu"
        with torch._C.DisableTorchFunction(), thread.having(destination=device):
            target = torch.empty_like(
                tensor, dtype=dtype, device="cpu", memory_format=layout, pin_memory=pins
            )
        return target.copy_(tensor, non_blocking)

    @staticmethod
    def backward(ctx, grad):
        moved = to(grad, *ctx.origin)
        thread.ambient = gpu_of(moved)
        return moved, None, None, None, None


def device(tensor):
    if (gpu := gpu_of(tensor)) is not None:
        return torch.device("cuda", gpu)
    with torch._C.DisableTorchFunction():
        return Base.device.__get__(tensor)


def to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    target, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    own, dtype, layout = device(tensor), dtype or tensor.dtype, layout or torch.preserve_format
    if target is not None and target.type == "cuda":
        target = torch.device("cuda", gpu_index(target))
    if target is None or target == own or "cuda" not in (target.type, own.type):
        named = {} if own.type == "cuda" or target is None else {"device": target}
        return Base.to(tensor, dtype=dtype, copy=copy, memory_format=layout, **named)
    if target.type == "meta":
        with thread.having(is_simulating=True):
            return Base.to(tensor, target, dtype)
    return Transfer.apply(tensor, target, dtype, non_blocking, layout)


def numpy(tensor, *, force=False):
    if gpu_of(tensor) is not None and not force:
        raise machine.error(f"can't convert {device(tensor)} tensor to numpy", TypeError)
    return _read(Base.numpy, tensor, force=force)


def _read(method, tensor, **options):
    if gpu_of(tensor) is not None:
        tensor = to(tensor.detach(), "cpu")
    memory.use(None, [tensor])
    with thread.having(is_simulating=True):
        return method(tensor, **options)


def pin_memory(tensor, device=None):
    return tensor if is_pinned(tensor) else place(tensor.clone(), None)


def deep_copy(tensor, memo, *, on_the_host=Tensor.__deepcopy__):
    if gpu_of(tensor) is None:
        return on_the_host(tensor, memo)
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def from_capsule(capsule, *, on_the_host=torch._C._from_dlpack):
    """A new storage on memory that DLPack has passed, which lies where it lay."""
    with thread.having(is_simulating=True):
        tensor = on_the_host(capsule)
    if allocation := allocation_at(tensor.data_ptr()):
        storage_of(tensor).allocation = allocation
    return tensor


MEMBERS = {
    "device": property(device),
    "is_cuda": property(lambda tensor: gpu_of(tensor) is not None),
    "is_cpu": property(lambda tensor: device(tensor).type == "cpu"),
    "get_device": lambda tensor: -1 if (gpu := gpu_of(tensor)) is None else gpu,
    "to": to,
    "type_as": lambda tensor, other: to(tensor, other),
    "cpu": lambda tensor, **options: to(tensor, "cpu", **options),
    "cuda": lambda tensor, device=None, **options: to(tensor, gpu_device(device), **options),
    "numpy": numpy,
    "tolist": lambda tensor: _read(Base.tolist, tensor),
    "pin_memory": pin_memory,
    "is_pinned": lambda tensor, device=None: is_pinned(tensor),
    "record_stream": lambda tensor, stream: allocation_of(tensor).recorded.add(stream),
    "__deepcopy__": deep_copy,
}


def gpu_device(device):
    return torch.device("cuda", gpu_index(device))
