"""Where pickles of a `DataBatch` or a `DataDesc` from the first release look for their class."""

from ..batch.data_batch import DataBatch, DataDesc

__all__ = ["DataBatch", "DataDesc"]
