"""The error and the families of types that scripts take from `mx.base`."""

import numpy as np

from ._validation import as_list as _as_list  # noqa: F401
from .errors import ModtrainError

__all__ = ["MXNetError", "integer_types", "mx_real_t", "numeric_types", "string_types"]

MXNetError = ModtrainError

integer_types = (int, np.int32, np.int64)
numeric_types = (float, int, np.generic)
string_types = (str,)
mx_real_t = np.float32
