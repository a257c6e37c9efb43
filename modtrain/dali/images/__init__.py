"""The image loader on DALI.

`iterator` is the native loader with DALI in the place of OpenCV. Its threads read each sample and
make its draws (`inputs`), `feeding` hands those to each device's pipeline, and `graph` is that.
So a pipeline has no state, and order, counting and resuming are the native loader's.
"""

from .iterator import ImageIter

__all__ = ["ImageIter"]
