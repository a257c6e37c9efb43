"""Having a source make its batches in pinned memory, so that nobody need copy them there."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate


def pin_batches(source: Any, gpu: torch.device | None) -> bool:
    """Ask for batches that `gpu` can read, or with None, for ordinary ones again.

    Returns whether each batch is new memory that `source` never writes to again. A subclass may
    do anything with its batches, so it is taken as any other source is.
    """
    if type(source) is DataLoader:
        return source.pin_memory and (
            source.num_workers > 0 or source.collate_fn is default_collate
        )
    is_ours = type(source).__module__.startswith("modtrain.") and hasattr(source, "_pin_batches")
    return is_ours and source._pin_batches(gpu)


@contextmanager
def pinned_batches(source: Any, gpu: torch.device | None) -> Iterator[bool]:
    """`pin_batches` within `with`, if there is a `gpu`."""
    if gpu is None:
        yield False
        return
    try:
        yield pin_batches(source, gpu)
    finally:
        pin_batches(source, None)
