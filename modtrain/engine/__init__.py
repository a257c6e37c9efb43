"""Forward and backward on one device. Users choose an engine by name.

All here is private, but for the two functions of MXNet's `mx.engine`.
"""

from .bulking import bulk, set_bulk_size

__all__ = ["bulk", "set_bulk_size"]
