"""Having a PyTorch model's BatchNorm layers take their statistics over all devices and workers."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...._sync_batch_norm import Statistics, normalised, statistics
from ...._torch_private import is_batch_norm
from ....errors import UnsupportedError
from ....symbol.torch_module import SymbolModule


def synchronised_layers(
    modules: Sequence[nn.Module], *, every_layer: bool
) -> dict[nn.Module, set[str]]:
    """Each with the buffers that hold its statistics. A symbol's module may have many layers'."""
    found: dict[nn.Module, set[str]] = {}
    for module in modules:
        if isinstance(module, SymbolModule):
            if buffers := module._synchronised_buffers(every_layer=every_layer):
                found[module] = buffers
        elif is_batch_norm(module) if every_layer else isinstance(module, nn.SyncBatchNorm):
            found[module] = {name for name, _ in module.named_buffers(recurse=False)}
    return found


@contextmanager
def synchronising(layers: Collection[nn.Module]) -> Iterator[None]:
    """Within `with`, they run their own `forward`, and its `batch_norm` is ours."""
    with ExitStack() as stack:
        stack.enter_context(without_pytorchs_collectives(layers))
        for layer in layers:
            group = getattr(layer, "process_group", None)
            if group is not None and dist.get_world_size(group) != dist.get_world_size():
                raise UnsupportedError("a SyncBatchNorm covers all workers: drop its process_group")
            if "forward" in vars(layer):
                stack.callback(vars(layer).update, forward=layer.forward)
            else:
                stack.callback(vars(layer).pop, "forward")
            vars(layer)["forward"] = partial(_synchronised, layer.forward)
        yield


@contextmanager
def without_pytorchs_collectives(layers: Collection[nn.Module]) -> Iterator[None]:
    """`nn.SyncBatchNorm` would call its own, which need GPUs and one device for each process."""
    own = nn.SyncBatchNorm.forward
    try:
        if any(isinstance(layer, nn.SyncBatchNorm) for layer in layers):
            # On the class, as subclasses such as timm's reach it through `super`.
            nn.SyncBatchNorm.forward = nn.BatchNorm1d.forward  # type: ignore[method-assign]
        yield
    finally:
        nn.SyncBatchNorm.forward = own  # type: ignore[method-assign]


@contextmanager
def attributes_kept(modules: Sequence[nn.Module]) -> Iterator[None]:
    """What a pass has noted on a layer is there again after `with`, whatever other passes do."""
    attributes = [vars(module) for module in modules]
    before = list(map(dict.copy, attributes))
    try:
        yield
    finally:
        for now, own in zip(attributes, before, strict=True):
            now.update(own)


def _synchronised(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _OurBatchNorm():
        return forward(*args, **kwargs)


class _OurBatchNorm(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_batch_norm if function is F.batch_norm else function)(*args, **kwargs or {})


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not training:
        return F.batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
    mean, variance, count = statistics(input)
    if running_mean is not None and running_var is not None:
        # One value in all has no variance, and is normalised by the running statistics.
        mean, variance = mean.where(count > 1, running_mean), variance.where(count > 1, running_var)
        with torch.no_grad():
            unbiased = variance * count.clamp(min=1) / (count - 1).clamp(min=1)
            running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.data.lerp_(unbiased.to(running_var.dtype), momentum)
    return normalised(input, Statistics(mean, variance, count), weight, bias, eps)
