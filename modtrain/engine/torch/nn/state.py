"""Where a `torch.nn.Module` keeps its tensors, and which of them the user has changed."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...._torch_private import has_gradient_hooks, is_transient_buffer, tensor_tables, versions
from ....errors import ModtrainWarning, ParameterError, UnsupportedError

# A buffer of integers up to this size may be a counter. A larger one is taken for a fixed table.
_LARGEST_COUNTER = 4096
_LARGEST_WHOLE_FLOAT32 = 2**24
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class TensorRef(NamedTuple):
    """One place where a model holds a tensor. A tied parameter has several."""

    owner: nn.Module
    table: dict[str, Tensor | None]
    key: str

    @property
    def tensor(self) -> Tensor:
        return self.table[self.key]  # type: ignore[return-value]


TensorRefs = dict[str, list[TensorRef]]


class ModuleState:
    """References to a model's `params`, its `aux` states and its `constants`, by first name."""

    def __init__(self, model: nn.Module, loss: object) -> None:
        self._model, self._loss = model, loss
        self.params: TensorRefs = {}
        self.aux: TensorRefs = {}
        self.constants: TensorRefs = {}
        self.replaced: set[str] = set()
        """The states to which a pass has been seen to assign a new tensor."""
        known: dict[int, list[TensorRef]] = {}
        owners = list(model.named_modules())
        own_count = len(owners)
        if isinstance(loss, nn.Module):
            owners += loss.named_modules(prefix="<loss>")
        for position, (path, owner) in enumerate(owners):
            for table in tensor_tables(owner):
                for key, tensor in table.items():
                    if tensor is None:
                        continue
                    if id(tensor) not in known:
                        kind = self._kind(owner, key, tensor) if position < own_count else None
                        refs = self.constants if kind is None else kind
                        known[id(tensor)] = refs[f"{path}.{key}" if path else key] = []
                    known[id(tensor)].append(TensorRef(owner, table, key))
        self._layout = _layout(self.params | self.aux)
        self._stamps: dict[str, tuple[Tensor, list[int] | None, list[int]]] = {}
        self._stamped: list[Tensor] = []
        self._versions: list[int] | None = []

    def warn_of_limits(self) -> None:
        """Say what will not be trained as it would be in a loop of the user's."""
        constants, params = (_tensors(kind).items() for kind in (self.constants, self.params))
        if idle := [name for name, tensor in constants if tensor.requires_grad and tensor.numel()]:
            warnings.warn(
                f"'{idle[0]}' requires a gradient, but will not be trained: it is complex, or is "
                "not among the model's parameters. Freeze it with requires_grad_(False), or move "
                "it from the loss into the model.",
                ModtrainWarning,
                stacklevel=2,
            )
        if wide := [name for name, tensor in params if tensor.dtype is torch.float64]:
            message = f"'{wide[0]}' is float64, but a Module computes in float32"
            warnings.warn(message, ModtrainWarning, stacklevel=2)

    def check(self) -> None:
        """Refuse a model whose tensors have been replaced, or have hooks that would not run."""
        now = ModuleState(self._model, self._loss)
        gone = self._layout - _layout(now.params | now.aux | now.constants)
        if changed := gone | (_layout(now.params) - self._layout):
            raise ParameterError(
                f"'{min(changed)[0]}' has been added to the model, removed or replaced since its "
                "Module was bound: make a new Module"
            )
        for name, tensor in _tensors(self.params).items():
            if has_gradient_hooks(tensor):
                raise UnsupportedError(
                    f"'{name}' has a gradient hook, which a Module would not call. Change "
                    "_exec_group.grad_arrays in an override of update(), or hook its layer."
                )

    def stamp(self) -> None:
        """Take the model's values as known."""
        tensors = _tensors(self.params | self.aux | self.constants).items()
        self._stamps = {name: (t, versions([t]), _checksum(t)) for name, t in tensors}
        self._stamped = [tensor for _, tensor in tensors]
        self._versions = versions(self._stamped)

    def is_written(self) -> bool:
        """A glance, cheap enough for every step: whether to ask what is `edited`."""
        return self._versions is None or versions(self._stamped) != self._versions

    def edited(self) -> list[str]:
        """What has changed since `stamp`. A write through `.data` shows only in the values."""
        now = _tensors(self.params | self.aux | self.constants)
        return [
            name
            for name, (tensor, version, checksum) in self._stamps.items()
            if now[name] is not tensor
            or (versions([tensor]), _checksum(tensor)) != (version, checksum)
        ]

    def _kind(self, owner: nn.Module, key: str, tensor: Tensor) -> TensorRefs | None:
        if tensor.is_complex() or tensor.numel() == 0 or tensor.layout is not torch.strided:
            return None
        if key in tensor_tables(owner)[0] and tensor.is_floating_point():
            return self.params
        is_table = not tensor.is_floating_point() and (
            tensor.numel() > _LARGEST_COUNTER or tensor.long().abs().max() > _LARGEST_WHOLE_FLOAT32
        )
        return None if is_table or is_transient_buffer(owner, key) else self.aux


def _tensors(kind: TensorRefs) -> dict[str, Tensor]:
    return {name: refs[0].tensor for name, refs in kind.items()}


def _layout(kind: TensorRefs) -> set[tuple[str, int, torch.Size]]:
    return {(name, id(s.owner), s.tensor.shape) for name, refs in kind.items() for s in refs}


def _checksum(tensor: Tensor) -> list[int]:
    """The sum of the bits, which no order of adding can round, and a few that show a reordering."""
    kind = _INTEGERS.get(tensor.element_size())
    if kind is None or tensor.layout is not torch.strided:
        return []
    bits = tensor.detach().view(kind).flatten()
    return torch.cat([bits.sum()[None], bits[:16]]).tolist()
