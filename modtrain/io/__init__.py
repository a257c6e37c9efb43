"""Batches and the iterators that make them: `mx.io`."""

from ..batch.data_batch import DataBatch, DataDesc
from . import _old_pickles  # noqa: F401
from .array_iter import NDArrayIter
from .csv import CSVIter
from .external import BatchInfo, DatasetIter, ExternalSourceIter, SampleInfo
from .images import ImageDetRecordIter, ImageFolderIter, ImageRecordIter
from .iterator import DataIter
from .mnist import MNISTIter
from .wrappers.prefetching import PrefetchingIter
from .wrappers.resize import ResizeIter

__all__ = [
    "BatchInfo",
    "CSVIter",
    "DataBatch",
    "DataDesc",
    "DataIter",
    "DatasetIter",
    "ExternalSourceIter",
    "ImageDetRecordIter",
    "ImageFolderIter",
    "ImageRecordIter",
    "MNISTIter",
    "NDArrayIter",
    "PrefetchingIter",
    "ResizeIter",
    "SampleInfo",
]
