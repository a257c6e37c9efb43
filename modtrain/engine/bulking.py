"""The hint by which MXNet's scheduler groups operators. PyTorch has no scheduler to tell."""

from collections.abc import Iterator
from contextlib import contextmanager

_size = 0


def set_bulk_size(size: int) -> int:
    """Note the hint, which has no effect, and return the one before it."""
    global _size
    before, _size = _size, int(size)
    return before


@contextmanager
def bulk(size: int) -> Iterator[None]:
    """`set_bulk_size` within `with`."""
    before = set_bulk_size(size)
    try:
        yield
    finally:
        set_bulk_size(before)
