"""A step run operator by operator, under autograd. The other runners capture this one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cached_property, partial
from typing import Any

import torch

from .... import _cuda
from ...._torch_private import autograd_grad, foreach
from ....symbol.lowering import Program
from ...replica import GradientSink
from .base import Tensors

Gradients = Sequence[torch.Tensor | None]

_NOTHING = ((), (), (), ())
_IN_FLOAT32 = nullcontext()


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    # A cached cast would outlive the weights' next update, and break a CUDA graph.
    is_lower = dtype is not torch.float32
    return torch.autocast(device.type, dtype, cache_enabled=False) if is_lower else _IN_FLOAT32


def load_out_grads(buffers: Tensors, out_grads: Gradients) -> None:
    for buffer, grad in zip(buffers, out_grads, strict=False):
        if grad is None:
            buffer.zero_()
        elif not grad.is_set_to(buffer):
            buffer.copy_(grad.reshape(buffer.shape))


class CapturableRunner(ABC):
    """A `Runner` whose backward pass comes in two parts: computing gradients, and storing them."""

    def __init__(self, device: torch.device, *, trains: bool) -> None:
        self.device, self.trains = device, trains
        self.names: Sequence[str] = ()
        """Those of the first gradients that `differentiate` gives."""

    @abstractmethod
    def forward(self) -> list[torch.Tensor]: ...

    @abstractmethod
    def release(self) -> None: ...

    @abstractmethod
    def out_grad_buffers(self, outputs: Tensors) -> list[torch.Tensor]:
        """Zeros for each gradient that a backward pass takes."""

    @abstractmethod
    def differentiate(self, out_grads: Tensors) -> tuple[Gradients, Tensors]:
        """The gradients and the batch statistics of the last `forward`."""

    def _targets(self) -> Sequence[tuple[torch.Tensor | None, str]]:
        """For each gradient, where it goes, if anywhere, and whether to "write" or to "add" it."""
        return []

    def backward(self, out_grads: Tensors, sink: GradientSink | None = None) -> None:
        for commit in self.commits(*self.differentiate(out_grads)):
            commit()

    def warm_up(self) -> None:
        """A dry run, so that whatever is set up on first use is, or fails now."""
        with self.dry_run():
            self.run_once()

    def run_once(self) -> None:
        """Both passes, without storing the gradients."""
        self.differentiate(self.out_grad_buffers(self.forward()))

    def dry_run(self) -> AbstractContextManager[Any]:
        """Takes back whatever `forward` and `differentiate` change within `with`."""
        return _cuda.fork_generators(self.device)

    @cached_property
    def written(self) -> list[torch.Tensor | None]:
        """For each gradient, its tensor if that is overwritten, and else None."""
        return [target if req == "write" else None for target, req in self._targets()]

    def commits(self, grads: Gradients, statistics: Tensors) -> Iterator[Callable[[], Any]]:
        """The calls that put what `differentiate` gave in place, where it is not there already."""
        targets, sources = [], []
        for (target, req), grad in zip(self._targets(), grads, strict=True):
            if target is None:
                continue
            if req == "add":
                if grad is not None:
                    yield partial(target.add_, grad)
            elif grad is None:
                yield target.zero_
            elif grad.data_ptr() != target.data_ptr():
                targets.append(target)
                sources.append(grad)
        if targets:
            yield partial(foreach, "copy_", targets, sources)


class EagerRunner(CapturableRunner):
    """Runs `function`, which is `program`'s own or that compiled, on `variables`.

    `backward` puts each gradient into its tensor in `gradients`, as `grad_req` says. A
    `loss_scale` applies only on the way, so they come out at their true size, or not finite.
    """

    def __init__(
        self,
        program: Program,
        function: Callable[..., Any],
        variables: Mapping[str, torch.Tensor],
        gradients: Mapping[str, torch.Tensor],
        grad_req: Mapping[str, str],
        device: torch.device,
        dtype: torch.dtype,
        loss_scale: torch.Tensor | None = None,
    ) -> None:
        self.program = program
        self._function = function
        self._dtype = dtype
        self._loss_scale = loss_scale
        # `.data` shares the memory but not the version counter. As in MXNet, a script may then
        # change weights between forward and backward.
        aliases = {name: variables[name].data for name in program.inputs}
        self._arguments = tuple(aliases.values())
        self._leaves = tuple(aliases[name].requires_grad_() for name in gradients)
        self._gradients = [(target, grad_req[name]) for name, target in gradients.items()]
        self._running = [variables[name] for name, _ in program.running]
        self._rates = program.rates(gradients)
        super().__init__(device, trains=bool(self._leaves or self._running))
        self.names = list(gradients)
        self._pending: tuple[Tensors, Tensors, Tensors, Tensors] = _NOTHING

    def forward(self) -> list[torch.Tensor]:
        self.release()
        with torch.set_grad_enabled(bool(self._leaves)), autocast(self.device, self._dtype):
            self._pending = self._function(*self._arguments)
        return [output.detach().float() for output in self._pending[0]]

    def release(self) -> None:
        self._pending = _NOTHING

    def backward(self, out_grads: Tensors, sink: GradientSink | None = None) -> None:
        with ExitStack() as hooks:
            for name, leaf in zip(self.names, self._leaves, strict=True) if sink else ():
                hooks.enter_context(leaf.register_hook(partial(_show, sink, name)))
            super().backward(out_grads)

    def out_grad_buffers(self, outputs: Tensors) -> list[torch.Tensor]:
        """Zeros in the shape of each output, or none at all if every output is a loss."""
        wanted = any(self.program.needs_out_grad)
        return [torch.zeros_like(output) for output in outputs if wanted]

    def differentiate(self, out_grads: Tensors) -> tuple[Gradients, Tensors]:
        outputs, losses, loss_grads, statistics = self._pending
        self.release()
        seeds = list(zip(losses, loss_grads, strict=True))
        heads = zip(outputs, out_grads, self.program.needs_out_grad, strict=False)
        seeds += [(output, grad) for output, grad, needed in heads if needed and grad is not None]
        if (scale := self._loss_scale) is not None:
            seeds = [(root, grad * scale) for root, grad in seeds]
        seeds = [(root, grad.to(root.dtype)) for root, grad in seeds if root.requires_grad]
        if not seeds:
            return [None] * len(self._leaves), statistics
        roots, root_grads = zip(*seeds, strict=True)
        grads = autograd_grad(roots, root_grads, self._leaves)
        if scale is not None:
            return [None if grad is None else grad / scale for grad in grads], statistics
        return grads, statistics

    def commits(self, grads: Gradients, statistics: Tensors) -> Iterator[Callable[[], Any]]:
        yield from super().commits(grads, statistics)
        if len(set(map(id, self._running))) < len(self._running):
            # Layers that share a state move it one after the other, last layer first.
            moves = list(zip(self._running, statistics, self._rates, strict=True))
            for state, statistic, rate in reversed(moves):
                yield partial(state.lerp_, statistic, rate)
        elif statistics:
            yield partial(foreach, "lerp_", self._running, list(statistics), self._rates)

    def _targets(self) -> list[tuple[torch.Tensor, str]]:
        return self._gradients


def _show(sink: Any, name: str, gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        sink(name, gradient)
