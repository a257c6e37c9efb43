"""The former home of `StateDict`."""

from .iterator import StateDict as Place

__all__ = ["Place"]
