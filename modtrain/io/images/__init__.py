"""The native image loader.

`iterators` asks `loader` for an epoch's batches, which `prefetch` fills on threads. Each sample
goes from `datasets` through `decode`, `geometry`, `augment` and `normaliser`. Then `to_device`
splits the batch over the devices, where `mixing` may change it.
"""

from .detection import ImageDetRecordIter
from .iterators import ImageFolderIter, ImageRecordIter

__all__ = ["ImageDetRecordIter", "ImageFolderIter", "ImageRecordIter"]
