"""Running the user's own model, and taking back all that this did to it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .... import _cuda, random
from ...._torch_private import gradient_hooks_suspended, observing_ops, tensor_tables, written_by
from .state import ModuleState

_REAL_DRAWS = ("rand", "rand_like", "randn", "randn_like", "normal_", "uniform_")
_COIN_TOSSES = ("bernoulli", "bernoulli_")
_WHOLE_DRAWS = ("randint", "randint_like")


class ConstantDraws(TorchFunctionMode):
    """Within `with`, the usual random functions give a constant, and leave the generators alone.

    A sample's result then does not depend on where in a batch it lies.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name not in (*_REAL_DRAWS, *_COIN_TOSSES, *_WHOLE_DRAWS, "randperm"):
            return function(*args, **kwargs)
        with _cuda.fork_generators(self._device):
            drawn = function(*args, **kwargs)
        if name == "randperm":
            return drawn.sort().values
        if name in _WHOLE_DRAWS:
            high = kwargs.get("high") or [each for each in args if isinstance(each, int)][-1]
            return drawn.fill_(high - 1)
        drawn.data.fill_(1 if name in _COIN_TOSSES else 0.5)
        return drawn


@contextmanager
def without_side_effects(state: ModuleState) -> Iterator[None]:
    """After `with`, the generators are as before, and so are the attributes of all layers."""
    attributes, drawn = [dict(vars(module)) for module in state.modules], random.get_state()
    try:
        yield
    finally:
        random.set_state(drawn)
        for module, before in zip(state.modules, attributes, strict=True):
            vars(module).clear()
            vars(module).update(before)


@contextmanager
def undone(
    state: ModuleState, others: Sequence[Tensor] = (), written: Collection[str] | None = None
) -> Iterator[set[str]]:
    """The same, and for the tensors that the model now holds, and `others`.

    The weights are too large to copy on the chance that a pass writes them. So those that are
    `written` are copied, if they are known. Otherwise each call is watched, to find them.
    """
    params = {name: refs[0].tensor for name, refs in state.params.items()}
    tables = [(t, dict(t.items())) for module in state.modules for t in tensor_tables(module)]
    tensors = [*state.buffers.values(), *others, *(params[name] for name in written or ())]
    memory = [(tensor, tensor.data) for tensor in (*params.values(), *tensors)]
    copies = [(tensor.data, tensor.detach().clone()) for tensor in tensors]
    found: set[str] = set()
    try:
        with ExitStack() as stack:
            stack.enter_context(without_side_effects(state))
            stack.enter_context(gradient_hooks_suspended(params.values()))
            if written is None:
                with suppress(ImportError):
                    stack.enter_context(_copying_before_writes(params, copies, found))
            yield found
    finally:
        for table, before in tables:
            for key in [key for key, _ in table.items() if key not in before]:
                del table[key]
            for key, tensor in before.items():
                table[key] = tensor
        for tensor, own in memory:
            if tensor.layout != own.layout or tensor.is_sparse or not tensor.is_set_to(own):
                tensor.data = own
        for own, values in reversed(copies):
            own.copy_(values)


def _copying_before_writes(
    params: Mapping[str, Tensor], copies: list[tuple[Tensor, Tensor]], found: set[str]
) -> Any:
    by_storage: dict[Any, dict[str, Tensor]] = {}
    for name, param in params.items():
        by_storage.setdefault(param.untyped_storage(), {})[name] = param.data

    def before(op: Any, args: Any, kwargs: Any) -> None:
        for tensor in written_by(op, args, kwargs):
            for name, memory in by_storage.pop(tensor.untyped_storage(), {}).items():
                copies.append((memory, memory.clone()))
                found.add(name)

    return observing_ops(lambda *_: None, before)
