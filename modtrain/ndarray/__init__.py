"""Arrays and their file format: `mx.nd`."""

from . import _internal, contrib, image, linalg, random  # noqa: F401
from . import array as ndarray  # noqa: F401  (scripts write mx.nd.ndarray.NDArray)
from . import operators as _operators
from .array import NDArray
from .creation import (
    arange,
    array,
    concatenate,
    empty,
    eye,
    from_dlpack,
    from_numpy,
    full,
    histogram,
    linspace,
    moveaxis,
    onehot_encode,
    ones,
    reset_arrays,
    waitall,
    zeros,
)
from .file_format import load, load_frombuffer, save
from .operators import *  # noqa: F403
from .updates import adam_update, sgd_mom_update, sgd_update

__all__ = [
    "NDArray",
    "adam_update",
    "arange",
    "array",
    "concatenate",
    "contrib",
    "empty",
    "eye",
    "from_dlpack",
    "from_numpy",
    "full",
    "histogram",
    "image",
    "linalg",
    "linspace",
    "load",
    "load_frombuffer",
    "moveaxis",
    "onehot_encode",
    "ones",
    "random",
    "reset_arrays",
    "save",
    "sgd_mom_update",
    "sgd_update",
    "waitall",
    "zeros",
]
__all__ += _operators.__all__
