"""Iterators over NVIDIA DALI pipelines: one pipeline per device in, a list of batches out."""

from typing import TYPE_CHECKING

from .classification import DALIClassificationIterator
from .gluon import DALIGluonIterator
from .images import ImageIter
from .iterators import DALIGenericIterator
from .transfer import feed_ndarray

if TYPE_CHECKING:
    from .policy import LastBatchPolicy
else:
    from .policy import lazy_attribute as __getattr__  # noqa: F401

__all__ = [
    "DALIClassificationIterator",
    "DALIGenericIterator",
    "DALIGluonIterator",
    "ImageIter",
    "LastBatchPolicy",
    "feed_ndarray",
]
