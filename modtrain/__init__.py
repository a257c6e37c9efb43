"""MXNet's Module API, on today's PyTorch: `import modtrain as mx`."""

from . import (
    attribute,
    autograd,
    base,
    callback,
    context,
    contrib,
    dali,
    engine,
    errors,
    executor,
    executor_manager,
    gluon,
    horovod,
    image,
    initializer,
    io,
    kvstore,
    lr_scheduler,
    metric,
    model,
    module,
    monitor,
    name,
    ndarray,
    operator,
    optimizer,
    profiler,
    random,
    recordio,
    registry,
    rnn,
    symbol,
    test_utils,
    util,
    visualization,
)
from . import image as img
from . import initializer as init
from . import kvstore as kv
from . import module as mod
from . import monitor as mon
from . import ndarray as nd
from . import random as rnd
from . import symbol as sym
from . import visualization as viz
from ._cuda import leave_memory_to_share as _leave_memory_to_share
from .alias import alias_mxnet
from .alias import explain_absences as _explain_absences
from .attribute import AttrScope
from .base import MXNetError
from .context import Context, cpu, cpu_pinned, current_context, gpu, num_gpus
from .errors import ShapeError
from .export import to_torch
from .util import is_np_array, is_np_shape

__version__ = "0.1.0"

__all__ = [
    "AttrScope",
    "Context",
    "MXNetError",
    "ShapeError",
    "alias_mxnet",
    "attribute",
    "autograd",
    "base",
    "callback",
    "context",
    "contrib",
    "cpu",
    "cpu_pinned",
    "current_context",
    "dali",
    "engine",
    "errors",
    "executor",
    "executor_manager",
    "gluon",
    "gpu",
    "horovod",
    "image",
    "img",
    "init",
    "initializer",
    "io",
    "is_np_array",
    "is_np_shape",
    "kv",
    "kvstore",
    "lr_scheduler",
    "metric",
    "mod",
    "model",
    "module",
    "mon",
    "monitor",
    "name",
    "nd",
    "ndarray",
    "num_gpus",
    "operator",
    "optimizer",
    "profiler",
    "random",
    "recordio",
    "registry",
    "rnd",
    "rnn",
    "sym",
    "symbol",
    "test_utils",
    "to_torch",
    "util",
    "visualization",
    "viz",
]

_explain_absences()
_leave_memory_to_share()
