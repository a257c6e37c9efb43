"""Checking MXNet's many arguments for image iterators, and handing each to its stage."""

import difflib
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, fields
from typing import Any

import torch

from ...errors import ShapeError, UnsupportedError

_TUNING_HINTS = {"ctx", "device_id", "shuffle_chunk_seed", "shuffle_chunk_size", "verbose"}

# Not implemented, and so accepted only at the value that does nothing.
_NEUTRAL_VALUES = {"aug_seq": "aug_default", "mean_img": ""}


def split_arguments(owner: str, arguments: Mapping[str, Any], *stages: Any) -> list[dict[str, Any]]:
    """For each of the dataclasses `stages`, the arguments that it has a field with a default for.

    None stands for the default. What is left over must be something that would not have changed
    the batches in MXNet.
    """
    names = [
        {field.name for field in fields(stage) if field.default is not MISSING} for stage in stages
    ]
    known = _TUNING_HINTS.union(_NEUTRAL_VALUES, *names)
    for name, value in arguments.items():
        if name not in known:
            guesses = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
            advice = "".join(f". Did you mean {guess!r}?" for guess in guesses)
            raise TypeError(f"{owner} has no argument {name!r}{advice}")
        if name in _NEUTRAL_VALUES and value not in (None, _NEUTRAL_VALUES[name]):
            raise UnsupportedError(
                f"{owner} does not implement {name}={value!r}. "
                "Leave that out, or do it in a DALI pipeline (modtrain.dali)."
            )
    given = {name: value for name, value in arguments.items() if value is not None}
    return [{name: given[name] for name in own & given.keys()} for own in names]


def not_negative(stage: Any, *names: str) -> None:
    """Refuse any of these attributes that is not a finite number from 0 up."""
    for name in names:
        if not 0 <= (value := getattr(stage, name)) < math.inf:
            raise ValueError(f"{name} must be 0 or more, but is {value}")


def check_range(name: str, low: float, high: float) -> None:
    if not 0 < low <= high:
        raise ValueError(
            f"min_{name} and max_{name} must give a range above 0, but give {low} to {high}"
        )


def skips_errors(on_error: str) -> bool:
    if on_error not in ("raise", "skip"):
        raise ValueError(f"on_error must be 'raise' or 'skip', but is {on_error!r}")
    return on_error == "skip"


def image_shape(data_shape: Sequence[int]) -> tuple[int, ...]:
    """`data_shape` as (channels, height, width)."""
    try:
        shape = tuple(map(operator.index, data_shape))
    except TypeError:
        shape = ()
    if len(shape) != 3 or shape[0] not in (1, 3, 4) or min(shape) < 1:
        raise ShapeError(
            f"data_shape must be (channels, height, width), with 1, 3 or 4 channels, "
            f"but is {data_shape!r}"
        )
    return shape


def seed_or_global(seed: int | None) -> int:
    """`seed` as an unsigned number; for None, the one that `modtrain.random.seed` last set."""
    return (torch.initial_seed() if seed is None else operator.index(seed)) % 2**64
