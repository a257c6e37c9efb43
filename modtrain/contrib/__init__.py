"""`mx.contrib`: mixed precision, and older names for `mx.sym.contrib` and `mx.nd.contrib`."""

from ..ndarray import contrib as nd
from ..symbol import contrib as sym
from . import amp, io

ndarray, symbol = nd, sym

__all__ = ["amp", "io", "nd", "ndarray", "sym", "symbol"]
