"""Modules, which train a model on one device or several: `mx.mod`."""

from .._validation import as_list as _as_list  # noqa: F401
from . import executor_group
from .arguments import check_input_names as _check_input_names  # noqa: F401
from .arguments import parse_data_desc as _parse_data_desc  # noqa: F401
from .base_module import BaseModule
from .bucketing_module import BucketingModule
from .executor_group import DataParallelExecutorGroup
from .module import Module
from .python_module import PythonLossModule, PythonModule
from .sequential_module import SequentialModule

__all__ = [
    "BaseModule",
    "BucketingModule",
    "DataParallelExecutorGroup",
    "Module",
    "PythonLossModule",
    "PythonModule",
    "SequentialModule",
    "executor_group",
]
