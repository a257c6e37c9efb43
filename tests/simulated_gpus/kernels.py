"""Each ATen call as CUDA would take it: on one GPU's current stream, or not at all."""

from functools import cache

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from . import memory
from .machine import MOST_GPUS, gpu_index, machine, thread
from .memory import allocation_of, gpu_of, is_pinned, place
from .streams import current_stream, host, wait

aten = torch.ops.aten

generators = [torch.Generator().manual_seed(gpu + 1) for gpu in range(MOST_GPUS)]

_LAUNCH_NOTHING = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_UNDECLARED_VIEWS = {"set_", "_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_READ_BACK = {"_local_scalar_dense", "equal", "allclose", "_linalg_check_errors", "_ctc_loss"}
_READ_BACK |= {"histc"}  # For the range of the values.
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot"}
_ONLY_FLOATS = _PRODUCTS | {"convolution", "avg_pool2d", "max_pool2d_with_indices"}
# Others take a single number from the host as they take one from Python.
_NO_HOST_NUMBERS = {"cat", "stack", "index_select", "gather"}
# Where the CPU raises one of these, a GPU's kernel asserts, and its context is lost.
_ASSERTIONS = ("out of bounds", "out of range in self", "between 0 and 1", "Class values must")


class Kernels(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Or torch would import its compiler, to guard the method below.

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if thread.is_simulating:
            return op(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():
            return _dispatch(op, args, dict(kwargs or {}))


def tensors_in(*trees):
    for each in trees:
        if isinstance(each, torch.Tensor):
            yield each
        elif isinstance(each, (list, tuple)):
            yield from tensors_in(*each)


def _dispatch(op, args, kwargs):
    name = op.overloadpacket.__name__
    if name == "lift_fresh":
        return _from_python(args[0])
    if op.is_view or name in _UNDECLARED_VIEWS or torch.Tag.inplace_view in op.tags:
        return op(*args, **kwargs)
    if name == "is_set_to":  # It compares addresses, on the host.
        return op(*args, **kwargs)
    operands = list(tensors_in(*args, *kwargs.values()))
    gpus = {gpu_of(tensor) for tensor in operands}
    if name in ("copy_", "_foreach_copy_") and len(gpus) > 1:
        pairs = zip(tensors_in(args[0]), tensors_in(args[1]), strict=True)
        copied = [_copy(*pair, *args[2:], **kwargs) for pair in pairs]
        return copied[0] if name == "copy_" else None
    if _is_factory(op) and name != "_to_copy":
        return _create(op, args, kwargs, operands)

    written = _written(op, args, kwargs)
    if not (gpus := gpus - {None}):
        memory.use(None, operands, written)
        return op(*args, **kwargs)
    gpu = min(gpus)
    _check_devices(name, args, operands, written, gpus)
    if name in _ONLY_FLOATS and not (operands[0].is_floating_point() or operands[0].is_complex()):
        raise machine.error(f"{name} is not implemented on CUDA for {operands[0].dtype}")
    if not _reads_back(op, name, args):
        return launch(op, args, kwargs, gpu, operands, written)
    wait(name, current_stream(gpu).clock)
    result = launch(op, args, kwargs, gpu, operands, written)
    host.join(current_stream(gpu).clock)
    return result


def launch(op, args, kwargs, gpu, operands, written):
    """Run a kernel on the current stream of `gpu`, or add it to the graph that is capturing."""
    name, stream, graph = op.overloadpacket.__name__, current_stream(gpu), thread.capture
    if graph is not None and graph.stream is not stream:
        raise machine.error(f"{name} runs outside the stream that is being captured")
    if graph is not None:
        graph.before_kernel(written)
    result = execute(op, args, kwargs, gpu)
    fresh = [place(t, gpu) for t in tensors_in(result) if not any(t is w for w in written)]
    if name in _LAUNCH_NOTHING:
        machine.touched.add(gpu)
        if graph is not None:
            graph.note_uses([], fresh)
    elif graph is not None:
        graph.add(op, args, kwargs, result, operands, written + fresh + _workspace(name, stream))
    else:
        _workspace(name, stream)
        memory.use(stream, operands, written + fresh)
        machine.launches[gpu, name] += _count_kernels(name, args)
    return result


def execute(op, args, kwargs, gpu):
    """Compute on the CPU, with the GPU's own generator."""
    if torch.Tag.nondeterministic_seeded in op.tags and kwargs.get("generator") is None:
        of_cpu = torch.get_rng_state()
        torch.set_rng_state(generators[gpu].get_state())
        try:
            return op(*args, **kwargs)
        finally:
            generators[gpu].set_state(torch.get_rng_state())
            torch.set_rng_state(of_cpu)
    try:
        return op(*args, **kwargs)
    except (IndexError, RuntimeError) as error:
        if any(text in str(error) for text in _ASSERTIONS):
            machine.fault(f"a device-side assert in {op}")
        raise


blas_workspaces = {}
"""cuBLAS keeps one for each stream, from its first product there until they are cleared."""


def _workspace(name, stream):
    if name in _PRODUCTS and stream not in blas_workspaces:
        blas_workspaces[stream] = place(torch.empty(1), stream.gpu)
    return [blas_workspaces[stream]] if name in _PRODUCTS else []


@cache
def _is_factory(op):
    return any(argument.name == "device" for argument in op._schema.arguments)


def _create(op, args, kwargs, like):
    """A factory. To C++ every tensor is on the CPU, so the device that it names says little."""
    named, asked = kwargs.get("device"), thread.destination
    if named is not None and named.type != "cpu":
        asked = named
    if asked is None:
        gpu = gpu_of(like[0]) if like else thread.ambient
    else:
        gpu = gpu_index(asked) if asked.type == "cuda" else None
    if pins := kwargs.get("pin_memory"):
        kwargs["pin_memory"] = False
    if gpu is None or pins:
        result = op(*args, **kwargs)
        return place(result, None) if pins else result
    return launch(op, args, kwargs | {"device": torch.device("cpu")}, gpu, [], [])


def _from_python(tensor):
    """Values from a list are uploaded. A single number beside a GPU's tensors stays on the host."""
    if pinned := memory.pinned_at(tensor.data_ptr()):  # NumPy's view of pinned memory.
        memory.storage_of(tensor).allocation = pinned
    asked = thread.destination
    if asked is not None:
        gpu = gpu_index(asked) if asked.type == "cuda" else None
    else:
        gpu = thread.ambient if tensor.ndim else None
    if gpu is not None and allocation_of(tensor) is None:
        wait("a copy of Python's values", current_stream(gpu).clock)
        place(tensor, gpu)
    return tensor


def _copy(target, source, non_blocking=False):
    to, of = gpu_of(target), gpu_of(source)
    if to is None and of is None:
        return target.copy_(source)
    if to is not None and of is not None:
        # On the source's stream, and in order with the target's on both sides.
        current_stream(of).wait_stream(current_stream(to))
        launch(aten.copy_.default, (target, source), {}, of, [source], [target])
        current_stream(to).wait_stream(current_stream(of))
        return target

    gpu, on_host = (of, target) if to is None else (to, source)
    stream, is_async = current_stream(gpu), non_blocking and is_pinned(on_host)
    if thread.capture is not None and not is_async:
        raise machine.error("a copy between host and GPU while the stream is capturing")
    launch(aten.copy_.default, (target, source), {}, gpu, [source], [target])
    if not is_async:
        # Without pinning, the driver stages an upload, and may wait for the stream to do so.
        wait(f"a copy to {'the host' if to is None else 'a GPU'}", stream.clock)
    elif on_host is source:
        memory.uploads.add(source, stream)
    return target


def _check_devices(name, args, operands, written, gpus):
    on_host = [tensor for tensor in operands if gpu_of(tensor) is None]
    if on_host and name in _INDEXING and gpu_of(args[0]) is not None:
        indices = [t for t in on_host if any(t is index for index in args[1])]
        if any(index.ndim for index in indices):
            wait("a copy of indices", current_stream(min(gpus)).clock)
        on_host = [t for t in on_host if not any(t is index for index in indices)]
    if name not in _NO_HOST_NUMBERS and not name.startswith("_fused"):
        on_host = [t for t in on_host if t.ndim or any(t is each for each in written)]
    if on_host or len(gpus) > 1:
        found = [f"cuda:{gpu}" for gpu in sorted(gpus)] + ["cpu"] * bool(on_host)
        raise machine.error(f"{name} got tensors on mixed devices: {', '.join(found)}")


def _reads_back(op, name, args):
    if name not in _INDEXING:
        return name in _READ_BACK or torch.Tag.dynamic_output_shape in op.tags
    has_mask = any(index is not None and index.dtype is torch.bool for index in args[1])
    return has_mask and (name == "index" or args[2].numel() > 1)


def _written(op, args, kwargs):
    def given(position, name):
        return args[position] if position < len(args) else kwargs.get(name)

    written = [given(*argument) for argument in _written_arguments(op)]
    if op is aten.native_batch_norm.default and args[5]:
        written += args[3:5]  # In training it moves its statistics, which its schema leaves out.
    return list(tensors_in(*written))


@cache
def _written_arguments(op):
    arguments = enumerate(op._schema.arguments)
    return [(i, each.name) for i, each in arguments if each.alias_info and each.alias_info.is_write]


def _count_kernels(name, args):
    """A list of tensors takes one kernel only if they agree in type and layout."""
    if not name.startswith("_foreach"):
        return 1
    lists = [each for each in args if isinstance(each, list) and torch.is_tensor(each[0])]
    is_uniform = len({tensor.dtype for tensor in tensors_in(*lists)}) == 1 and all(
        len({tensor.stride() for tensor in alike}) == 1 for alike in zip(*lists, strict=True)
    )
    return 1 if is_uniform else len(lists[0])
