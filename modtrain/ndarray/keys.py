"""What an index between brackets means, in torch's terms."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import ShapeError


def selects_rows(key: Any) -> bool:
    """Whether `key` is the common kind: one row, or a run of them."""
    return type(key) is int or (type(key) is slice and key.step is None)


def is_one_block(shape: torch.Size, key: tuple[Any, ...]) -> bool:
    """Whether `key` selects values that follow one another. MXNet gives views of these alone."""
    if any(isinstance(part, Tensor) for part in key) or steps_back(key):
        return False
    return torch.empty(shape, device="meta")[key].is_contiguous()


def steps_back(key: tuple[Any, ...]) -> bool:
    """Whether `key` has a negative step, which torch cannot take."""
    return any(isinstance(part, slice) and (part.step or 1) < 0 for part in key)


def flat_positions(tensor: Tensor, key: tuple[Any, ...]) -> Tensor:
    """Where the values that `key` selects stand in `tensor`, counted in row-major order."""
    parts = tuple(part.cpu().numpy() if isinstance(part, Tensor) else part for part in key)
    positions = np.arange(tensor.numel()).reshape(tensor.shape)[parts]
    return torch.from_numpy(np.array(positions, order="C")).to(tensor.device)


def selected(tensor: Tensor, key: tuple[Any, ...]) -> Tensor:
    return tensor.take(flat_positions(tensor, key)) if steps_back(key) else tensor[key]


def assign(tensor: Tensor, key: Any, source: Tensor) -> None:
    """Write `source`, broadcast to fit, to the part that `key` selects."""
    positions = None if selects_rows(key) or not steps_back(key) else flat_positions(tensor, key)
    try:
        if positions is None:
            tensor[key] = source
        else:
            values = source.new_empty(positions.shape)
            values[...] = source
            tensor.put_(positions, values)
    except RuntimeError:
        part = tuple((tensor[key] if positions is None else positions).shape)
        if _fits(tuple(source.shape), part):
            raise
        raise ShapeError(
            f"cannot assign values of shape {tuple(source.shape)} to a part of shape {part}"
        ) from None


def _fits(source: tuple[int, ...], target: tuple[int, ...]) -> bool:
    target = (1,) * (len(source) - len(target)) + target
    return all(a in (1, b) for a, b in zip(reversed(source), reversed(target), strict=False))
