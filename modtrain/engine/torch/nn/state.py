"""Where a `torch.nn.Module` keeps its tensors, followed as a script changes it."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...._torch_private import is_transient_buffer, submodules_if_known, tensor_tables
from ....errors import ModtrainWarning, ParameterError

# Integers beyond these bounds are taken for a table, and not for a counter.
_LARGEST_COUNTER = 4096
_LARGEST_WHOLE_FLOAT32 = 2**24

_LOSS = "<loss>"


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
    """References to a model's `params`, its `aux` states and its `constants`, by first name.

    A constant is any other tensor of the model or the loss. It goes to the devices with them, but
    is not among the module's parameters and states.
    """

    def __init__(self, model: nn.Module, loss: object) -> None:
        self._model, self._loss = model, loss
        self.params: TensorRefs = {}
        self.aux: TensorRefs = {}
        self.constants: TensorRefs = {}
        self.revision = 0
        """Grows whenever a tensor or a layer has been replaced, added or removed."""
        self.is_in_threads = False
        self._fixed: tuple[dict[str, Any], set[str]] | None = None
        self.scan()

    def refresh(self) -> bool:
        """Follow what has been done to the model, and tell if anything has. It suits every step."""
        members = [member for table in self._tables for member in table.values()]
        if is_changed := list(map(id, members)) != self._member_ids:
            self.scan()
        return is_changed

    def fix_names(self) -> None:
        """The parameters and states are those of now, and another is an error or a constant."""
        self._fixed = _layout(self.params), set(self.aux)
        constants = tensors_of(self.constants).items()
        if idle := [name for name, tensor in constants if tensor.requires_grad and tensor.numel()]:
            warnings.warn(
                f"'{idle[0]}' requires a gradient, but will not be trained: it is complex, or is "
                "not among the model's parameters. Freeze it with requires_grad_(False), or move "
                "it from the loss into the model.",
                ModtrainWarning,
                stacklevel=2,
            )

    @property
    def refs(self) -> TensorRefs:
        return self.params | self.aux | self.constants

    @property
    def buffers(self) -> dict[str, Tensor]:
        """The states and the constants. A pass may replace them, so they are looked up anew."""
        return tensors_of(self.aux | self.constants)

    def saved_constants(self) -> list[str]:
        """Those in the model's `state_dict`, such as a buffer that was still empty at `bind`."""
        return [
            name
            for name, (ref, *_) in self.constants.items()
            if not (name.startswith(_LOSS) or is_transient_buffer(ref.owner, ref.key))
            and ref.key in tensor_tables(ref.owner)[1]
            and ref.tensor.layout is torch.strided
            and not ref.tensor.is_complex()
        ]

    def tables(self) -> list[str]:
        """The states that hold many integers, or large ones."""
        return [
            name
            for name, tensor in tensors_of(self.aux).items()
            if not tensor.is_floating_point()
            and (
                tensor.numel() > _LARGEST_COUNTER
                or tensor.long().abs().max() > _LARGEST_WHOLE_FLOAT32
            )
        ]

    def aliases(self) -> dict[str, str]:
        """The first name of each tensor, by any name that it has in the `state_dict`."""
        first = {id(tensor): name for name, tensor in tensors_of(self.params | self.aux).items()}
        named = self._model.state_dict(keep_vars=True).items()
        return {name: first[id(tensor)] for name, tensor in named if id(tensor) in first}

    def scan(self) -> None:
        owners = list(self._model.named_modules())
        if isinstance(self._loss, nn.Module):
            owners += self._loss.named_modules(prefix=_LOSS)
        kinds: tuple[TensorRefs, TensorRefs, TensorRefs] = {}, {}, {}
        known: dict[int, list[TensorRef]] = {}
        for path, owner in owners:
            for table in tensor_tables(owner):
                for key, tensor in table.items():
                    if tensor is None:
                        continue
                    if id(tensor) not in known:
                        name = f"{path}.{key}" if path else key
                        known[id(tensor)] = kinds[self._kind(name, owner, key, tensor)][name] = []
                    known[id(tensor)].append(TensorRef(owner, table, key))
        if self._fixed is not None:
            _check_unchanged(*self._fixed, *kinds[:2])
        self.params, self.aux, self.constants = kinds
        self.parameters = tensors_of(self.params)
        self.modules = [owner for _, owner in owners]
        self._tables = [
            t for m in self.modules for t in (*tensor_tables(m), submodules_if_known(m))
        ]
        # They are held, so that no other object gets one of their ids.
        self._members = [member for table in self._tables for member in table.values()]
        self._member_ids = list(map(id, self._members))
        self.revision += 1

    def _kind(self, name: str, owner: nn.Module, key: str, tensor: Tensor) -> int:
        """0 for a parameter, 1 for a state and 2 for a constant."""
        if name.startswith(_LOSS) or nn.parameter.is_lazy(tensor):
            return 2
        is_plain = not tensor.is_complex() and tensor.numel() and tensor.layout is torch.strided
        if is_plain and key in tensor_tables(owner)[0] and tensor.is_floating_point():
            return 0
        if self._fixed is not None:
            return 1 if name in self._fixed[1] else 2
        return 1 if is_plain and not is_transient_buffer(owner, key) else 2


def tensors_of(kind: TensorRefs) -> dict[str, Tensor]:
    return {name: refs[0].tensor for name, refs in kind.items()}


def _layout(params: TensorRefs) -> dict[str, Any]:
    return {name: (refs[0].tensor.shape, [r.owner for r in refs]) for name, refs in params.items()}


def _check_unchanged(
    layout: dict[str, Any], aux_names: set[str], params: TensorRefs, aux: TensorRefs
) -> None:
    now = _layout(params)
    changed = {name for name in layout.keys() | now.keys() if layout.get(name) != now.get(name)}
    if changed := changed | (aux_names - aux.keys()):
        raise ParameterError(
            f"'{min(changed)}' has been added to the model, removed or replaced since its Module "
            "was bound: make a new Module"
        )
