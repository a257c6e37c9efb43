"""The former home of these names."""

from .iterator import HostBatch, SingleInputIter, batch_at, output_type

__all__ = ["HostBatch", "SingleInputIter", "batch_at", "output_type"]
