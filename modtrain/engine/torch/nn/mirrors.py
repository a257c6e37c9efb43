"""Giving the devices after the first the model's tensors, before each forward pass.

So whatever a script or an optimizer has done to the model holds on all of them. Only the buffers
that passes write, such as BatchNorm's statistics, are each device's own until a script edits them.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...._torch_private import foreach, versions
from ...base import Broadcast
from ...replica import FlatArrays, in_memory_order, layout_of
from .replica import MirrorReplica
from .state import ModuleState

# Between GPUs, tensors of fewer bytes travel together. Each would otherwise cost its launches.
_SMALL = 2**22


class Mirrors:
    def __init__(self, state: ModuleState, replicas: Sequence[MirrorReplica]) -> None:
        self._state, self._replicas = state, replicas
        self._written_by_passes: set[str] = set()
        self._stamps: dict[str, Any] = {}
        self._renormalised: tuple[int, list[str]] = -1, []
        self._arranged_for: Any = None
        self._together: list[FlatArrays] = []
        self._targets: list[dict[str, tuple[Tensor, Tensor]]] = []
        """For each device and name, the tensor that the model is given, and its memory."""

    @property
    def own_buffers(self) -> list[str]:
        """The states of which each device has its own."""
        return [n for n in self._state.aux if n in self._written_by_passes or self._is_apart(n)]

    def copy_all(self) -> None:
        """Give each device all of the model's tensors, its own statistics too."""
        self._stamps.clear()
        self._send(_copy_over)

    @contextmanager
    def forwarding(self, broadcast: Broadcast) -> Iterator[None]:
        self._send(broadcast)
        before = _stamps(self._state.buffers)
        try:
            with self._merging_renormalised_rows():
                yield
        finally:
            self._stamps = _stamps(self._state.buffers)
            self._written_by_passes |= {n for n in before if _differ(before, self._stamps, n)}

    def keep_differences(self) -> None:
        """The buffers in which the devices differ, as loaded from a checkpoint, are their own."""
        buffers = self._state.buffers
        self._stamps = _stamps(buffers)
        for replica in self._replicas:
            for name, own in replica.buffers.items():
                if not torch.equal(own.cpu(), buffers[name].cpu()):
                    self._written_by_passes.add(name)

    @contextmanager
    def _merging_renormalised_rows(self) -> Iterator[None]:
        """An embedding with a `max_norm` writes the rows that its own shard has looked up."""
        state = self._state
        if self._renormalised[0] != state.revision:
            owners = {name: [ref.owner for ref in refs] for name, refs in state.params.items()}
            names = [n for n in owners if any(vars(o).get("max_norm") for o in owners[n])]
            self._renormalised = state.revision, names
        before = {name: state.parameters[name].detach().clone() for name in self._renormalised[1]}
        yield
        for name, old in before.items():
            own = state.parameters[name].data
            for replica in self._replicas:
                theirs = replica.tensors[name].data.to(own.device)
                own.copy_(theirs.where(theirs != old, own))

    @torch.no_grad()
    def _send(self, broadcast: Broadcast) -> None:
        state, buffers = self._state, self._state.buffers
        apart = {
            n: b for n, b in buffers.items() if n in self._written_by_passes or self._is_apart(n)
        }
        shared = {n: t for n, t in (state.parameters | buffers).items() if n not in apart}
        now = _stamps(apart)
        for name, buffer in apart.items():
            for replica in self._replicas if _differ(self._stamps, now, name) else ():
                own = replica.tensors.get(name)
                if own is None or (own.shape, own.dtype) != (buffer.shape, buffer.dtype):
                    replica.tensors[name] = buffer.to(replica.device, copy=True)
                else:
                    own.copy_(buffer)
        self._stamps |= now

        if (key := [(name, t.shape, t.dtype) for name, t in shared.items()]) != self._arranged_for:
            self._arrange(shared)
            self._arranged_for = key
        small = self._together[0] if self._together else {}
        if small:
            foreach("copy_", list(small.values()), [torch.atleast_1d(shared[n]) for n in small])
            for buffers_of_type in zip(*(each.buffers for each in self._together), strict=True):
                if buffers_of_type[0].numel():
                    broadcast([buffer.view(torch.uint8) for buffer in buffers_of_type])
        for name in (name for name in shared if name not in small):
            _send_one(shared[name], [targets[name][1] for targets in self._targets], broadcast)
        for replica, targets in zip(self._replicas, self._targets, strict=True):
            for name, (tensor, memory) in targets.items():
                if tensor.data_ptr() != memory.data_ptr():  # A pass has assigned to its `.data`.
                    tensor.data = memory
                if name in state.params:
                    tensor.requires_grad_(shared[name].requires_grad)
                replica.tensors[name] = tensor

    def _is_apart(self, name: str) -> bool:
        """A normalisation's kernel writes its statistics without telling autograd."""
        ref = (self._state.aux.get(name) or self._state.constants[name])[0]
        return hasattr(ref.owner, "track_running_stats") or ref.tensor.layout is not torch.strided

    @torch.inference_mode(False)
    def _arrange(self, shared: Mapping[str, Tensor]) -> None:
        devices = [next((t.device for t in shared.values()), torch.device("cpu"))]
        devices += [replica.device for replica in self._replicas]
        is_between_gpus = len(set(devices)) > 1 and all(each.type == "cuda" for each in devices)
        small = {n: torch.atleast_1d(t.data) for n, t in shared.items() if t.nbytes < _SMALL}
        layout = layout_of(small if is_between_gpus else {})
        self._together = [FlatArrays(layout, device) for device in devices]
        self._targets = []
        for replica, together in zip(self._replicas, self._together[1:], strict=True):
            targets = {}
            for name, like in shared.items():
                if name in together:
                    memory = together[name].view(like.shape) if not like.ndim else together[name]
                else:
                    memory = torch.empty_like(like, device=replica.device)
                if name not in self._state.params:
                    tensor = memory.data
                elif name in replica.tensors:
                    tensor = replica.tensors[name]
                else:
                    tensor = nn.Parameter(memory.data)
                targets[name] = tensor, memory
            self._targets.append(targets)


def _send_one(source: Tensor, targets: list[Tensor], broadcast: Broadcast) -> None:
    if source.is_cuda and source.stride() == targets[0].stride():
        broadcast([in_memory_order(each).view(torch.uint8) for each in (source.data, *targets)])
    else:
        _copy_over([source, *targets])


def _copy_over(tensors: Sequence[Tensor]) -> None:
    for target in tensors[1:]:
        target.copy_(tensors[0])


def _stamps(buffers: Mapping[str, Tensor]) -> dict[str, Any]:
    counts = versions(list(buffers.values())) or [0] * len(buffers)
    return dict(zip(buffers, zip(buffers.values(), counts, strict=True), strict=True))


def _differ(before: Mapping[str, Any], now: Mapping[str, Any], name: str) -> bool:
    if name not in before or name not in now:
        return True
    return before[name][0] is not now[name][0] or before[name][1] != now[name][1]
