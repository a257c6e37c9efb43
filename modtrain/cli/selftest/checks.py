"""The paths that `modtrain selftest` tries. Each check gives its difference from the CPU."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from ... import kvstore
from ..._optional import import_mxnet
from ...context import Context, cpu
from ...errors import DeviceError
from ...module import Module
from . import workload
from .workload import Trained, arrays, train

Contexts = Sequence[Context]

# Without TF32, float32 kernels agree to about 1e-6. A lost batch or shard shows as 1e-1 or more.
_FLOAT32 = 1e-3


class Skipped(Exception):
    """This machine does not have the path."""


class Check(NamedTuple):
    run: Callable[[Contexts], float]
    limit: float = _FLOAT32
    in_workers: bool = False
    """Whether each device gets a process of its own."""


def plain(contexts: Contexts) -> float:
    _need_gpus(contexts, 1)
    model = partial(workload.symbol, batch_norm=True)
    return _worst([_against_cpu(model, [context], compile=False) for context in contexts])


def captured(contexts: Contexts) -> float:
    _need_gpus(contexts, 1)
    model = partial(workload.symbol, batch_norm=True)
    return _worst([_against_cpu(model, [context]) for context in contexts])


def torch_model(contexts: Contexts) -> float:
    from ...engine.torch.nn.guards import HAS_TIGHT_GUARDS

    compile = HAS_TIGHT_GUARDS and "auto"  # An older PyTorch's step is not meant to be captured.
    return _against_cpu(workload.torch_model, contexts[-1:], "cross_entropy", compile=compile)


def compiled(contexts: Contexts) -> float:
    return _against_cpu(workload.symbol, contexts, compile=True)


def bfloat16(contexts: Contexts) -> float:
    return _against_cpu(workload.symbol, contexts, precision="bfloat16")


def float16(contexts: Contexts) -> float:
    _need_gpus(contexts, 1)
    return _against_cpu(workload.symbol, contexts, precision="float16")


def several_devices(contexts: Contexts) -> float:
    """A device that is named twice rules NCCL out, so this sums through plain copies."""
    return _against_cpu(workload.symbol, [*contexts, contexts[0]])


def nccl(contexts: Contexts) -> float:
    _need_gpus(contexts, 2)
    return _against_cpu(workload.symbol, contexts)


def workers(contexts: Contexts) -> float:
    if len(contexts) == 1:
        raise Skipped("needs 2 GPUs")
    size = len(contexts)
    # The workers' batches come to the lone process's, less a remainder.
    expected = _on_cpu(workload.symbol(), arrays(workload.BATCH // size * size))
    store = kvstore.create("dist_sync")
    module = Module(workload.symbol(), context=contexts[store.rank])
    batches = arrays(workload.BATCH // size, store.rank, size)
    return train(module, batches, store).difference(expected)


def dali(contexts: Contexts) -> float:
    _need("nvidia.dali")
    cpus = [cpu(index) for index in range(len(contexts))]
    with workload.jpeg_records() as records:
        module = Module(workload.symbol(), context=contexts)
        found = train(module, workload.dali_lists(records, contexts))
        _require_graphs(found, contexts)
        reference = Module(workload.symbol(), context=cpus, compile=False)
        return found.difference(train(reference, workload.dali_lists(records, cpus)))


def jax(contexts: Contexts) -> float:
    _need("jax", "flax", "optax")
    try:
        module = Module(workload.flax_model(), loss="cross_entropy", context=contexts)
        found = train(module, arrays())
    except DeviceError:
        names = (each.name.replace("_", "-") for each in metadata.distributions())
        if any(name.startswith("jax-cuda") for name in names):
            raise
        raise Skipped("this JAX is CPU-only") from None
    return found.difference(_on_cpu(workload.flax_model(), arrays(), loss="cross_entropy"))


def mxnet(contexts: Contexts) -> float:
    _need("mxnet")
    if _on_gpus(contexts) and not import_mxnet().runtime.Features().is_enabled("CUDA"):
        raise Skipped("this MXNet is CPU-only")
    found = train(Module(workload.symbol(), context=contexts, engine="mxnet"), arrays())
    return found.difference(_on_cpu(workload.symbol(), arrays()))


CHECKS = {
    "plain": Check(plain),
    "captured": Check(captured),
    "nn.Module": Check(torch_model),
    "compiled": Check(compiled),
    # These keep 8 and 11 bits of each value.
    "bfloat16": Check(bfloat16, limit=5e-2),
    "float16": Check(float16, limit=1e-2),
    "devices": Check(several_devices),
    "nccl": Check(nccl),
    "workers": Check(workers, in_workers=True),
    # A GPU's JPEG decoder may round a pixel the other way.
    "dali": Check(dali, limit=2e-2),
    "jax": Check(jax),
    "mxnet": Check(mxnet),
}


def _against_cpu(
    model: Callable[[], Any], contexts: Contexts, loss: str | None = None, **options: Any
) -> float:
    found = train(Module(model(), context=contexts, loss=loss, **options), arrays())
    if options.get("compile") is not False:
        _require_graphs(found, contexts)
    return found.difference(_on_cpu(model(), arrays(), loss))


def _on_cpu(model: Any, batches: Any, loss: str | None = None) -> Trained:
    return train(Module(model, context=cpu(), loss=loss, compile=False), batches)


def _worst(differences: Sequence[float]) -> float:
    return float(np.max(differences))  # Python's own `max` may pass over a NaN.


def _require_graphs(found: Trained, contexts: Contexts) -> None:
    if _on_gpus(contexts) and not found.was_captured:
        raise RuntimeError("no step ran as CUDA graphs")


def _on_gpus(contexts: Contexts) -> bool:
    return contexts[0].device_type == "gpu"


def _need_gpus(contexts: Contexts, count: int) -> None:
    if not _on_gpus(contexts) or len(contexts) < count:
        raise Skipped("needs a GPU" if count == 1 else f"needs {count} GPUs")


def _need(*packages: str) -> None:
    for package in packages:
        # Looking for `nvidia.dali` would be an error where there is no `nvidia`.
        if not (find_spec(package.partition(".")[0]) and find_spec(package)):
            raise Skipped(f"{package} is not installed")
