"""The former home of `pinned_batches`."""

from .adapters.base import pinned_batches

__all__ = ["pinned_batches"]
