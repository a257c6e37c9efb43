"""Where a step of modtrain may make the host wait for a GPU.

A wait is judged by the innermost caller that is listed here or is not modtrain's. Whatever a
script asks for itself, such as `metric.get()` in a callback, is its own affair.
"""

import inspect
import os
import sysconfig
from functools import cache
from pkgutil import resolve_name

from .machine import LIBRARY, SIMULATOR, frames, machine

STEPS = [
    "module.module:Module.forward",
    "module.module:Module.backward",
    "module.module:Module.update",
    "module.module:Module.update_metric",
    "training.trainer:Trainer._train_epoch",
    "training.data:read_batches",
    "module.module:Module.get_outputs",
    "module.module:Module._drop_padded_rows",
    "io.iterator:DataIter.__next__",
    "metric.streaming:StreamingMetric.update",
]

PLANNED = {
    "the host stays within a few steps of a GPU": ["_cuda:Throttle.start_step"],
    "the run is measured or saved": [
        "training.trainer:Trainer._measure",
        "training.trainer:Trainer._validate",
        "training.checkpointer:Checkpointer._save",
        "metric.distributed:DistributedMetric.all_reduce",
        "metric.glance:glance",
    ],
    "a script's own metric or optimizer works on the host": [
        "metric.custom:CustomMetric.update",
        "metric.distributed:_Relay._hold",
        "metric.torchmetrics:TorchMetric.update",
        "metric.torchmetrics:TorchMetric.get",
    ],
    "MXNet's streams can be joined to PyTorch's only through the host": [
        "engine.mxnet:MXNetEngine.wait",
        "engine.mxnet:MXNetExecutor.forward",
        "engine.mxnet:MXNetExecutor.backward",
        "ndarray.interop:to_mxnet",
        "optimizer.separate:MXNetParameters.__enter__",
        "optimizer.separate:MXNetParameters.__exit__",
        "ndarray.foreign:_from_mxnet",
    ],
    "a DALI pipeline's raw output is copied before its next run": ["_cuda:copy_and_wait"],
    "a script steps a model by hand that lies on another device": [
        "engine.torch.nn.placement:Placement.move_to",
        "engine.torch.nn.placement:Placement.move_back",
        "engine.torch.nn.mirrors:Mirrors.copy_all",
    ],
    "setting up, once": [
        "parallel.executor_cache:ExecutorCache.executor",
        "module.module:Module.bind",
        "optimizer.flat:FlatUpdater._flatten_states",
        "optimizer.rules:placed",
        "engine.torch.executor:TorchExecutor._set_up",
        "parallel.loss_placement:LossPlacer.review",
        "parallel.communicator:_nccl_works",
        "parallel.filler:Filler.share",
    ],
}

_PYTHONS = tuple(sysconfig.get_path(kind) + os.sep for kind in ("stdlib", "purelib"))


@cache
def _code_of(*names):
    return {inspect.unwrap(resolve_name(f"modtrain.{name}")).__code__ for name in names}


def check(what):
    """Count a wait, which is a fault if a step did not plan it."""
    callers = [frame.f_code for frame in frames()]
    ours = [code for code in callers if code.co_filename.startswith(LIBRARY)]
    machine.waits[ours[0].co_name if ours else "the script"] += 1
    if not ours or machine.may_wait:
        return
    steps, planned = _code_of(*STEPS), _code_of(*(n for names in PLANNED.values() for n in names))
    for code in callers:
        if code in planned or _is_the_scripts(code.co_filename):
            return
        if code in steps:
            machine.fault(f"an unplanned wait for {what} in {code.co_name}")
            return


def _is_the_scripts(path):
    return not path.startswith((LIBRARY, SIMULATOR, "<modtrain", "<frozen", *_PYTHONS))
