"""Calling the user's own `torch.nn.Module` with other tensors, such as another device's.

The model is not copied, so its hooks and attributes stay live. For the length of a pass, those
tensors are swapped in for its parameters and buffers, as by `torch.func.functional_call`.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from .state import ModuleState


@contextmanager
def swapped_in(state: ModuleState, tensors: dict[str, Tensor]) -> Iterator[None]:
    """Within `with`, the model holds `tensors`. One that it replaces is replaced among them."""
    swaps = [(name, refs) for name, refs in state.refs.items() if name in tensors]
    held = [(ref, ref.tensor) for _, refs in swaps for ref in refs]
    for name, refs in swaps:
        for _, table, key in refs:
            table[key] = tensors[name]
    try:
        yield
    finally:
        for name, refs in swaps:
            if (now := refs[0].tensor) is not tensors[name] and now is not None:
                tensors[name] = now.detach()
        for (_, table, key), own in held:
            table[key] = own
