"""Names that are private in MXNet, and that libraries such as GluonCV use all the same."""

import os
import pickle
import sys
from collections.abc import Iterator, Sequence
from multiprocessing.pool import AsyncResult
from multiprocessing.reduction import ForkingPickler
from operator import attrgetter
from typing import Any

from .. import _download, _mixed_precision
from ..gluon import Parameter, nesting
from ..image.crops import interpolation
from ..ndarray import NDArray
from ..symbol import Symbol

_MODEL_HASHES: dict[str, str] = {}

# What MXNet's modules import for their own use, and so can be imported from them.
_IMPORTED = {
    "modtrain.callback": "model.save_checkpoint",
    "modtrain.image": "io nd recordio",
    "modtrain.initializer": "ndarray random registry ndarray.NDArray ndarray.load",
    "modtrain.io": "ndarray.NDArray ndarray.array",
    "modtrain.metric": "ndarray registry",
    "modtrain.model": "io metric nd sym Context cpu io.DataDesc optimizer.get_updater",
    "modtrain.optimizer": "ndarray.NDArray ndarray.array ndarray.zeros",
    "modtrain.rnn": "init ndarray symbol model.load_checkpoint model.save_checkpoint",
}


def internals_of(module: str) -> dict[str, Any]:
    """Those that are asked of this module of ours."""
    by_module: dict[str, dict[str, Any]] = {
        "modtrain.contrib.amp": {"_amp_initialized": _mixed_precision.precision != "float32"},
        "modtrain.gluon": {"tensor_types": (Symbol, NDArray)},
        "modtrain.gluon.block": {"_flatten": _flatten, "_regroup": nesting.unflatten},
        "modtrain.gluon.data.dataloader": {
            "ForkingPickler": ForkingPickler,
            "_MultiWorkerIter": _MultiWorkerIter,
            "_as_in_context": _as_in_context,
        },
        # Libraries add their own to it. Weights are found by their files' names alone.
        "modtrain.gluon.model_zoo.model_store": {"_model_sha1": _MODEL_HASHES},
        "modtrain.gluon.utils": {
            "_get_repo_file_url": lambda folder, name: _download.gluon_url(f"{folder}/{name}"),
            "_get_repo_url": lambda: _download.gluon_url(""),
            "replace_file": os.replace,
        },
        "modtrain.image": {"_get_interp_method": _get_interp_method},
    }
    paths, root = _IMPORTED.get(module, "").split(), sys.modules["modtrain"]
    imported = {path.rpartition(".")[2]: attrgetter(path)(root) for path in paths}
    return imported | by_module.get(module, {})


def attributes_of(owner: object) -> dict[str, Any]:
    """Those that are read from this object of ours."""
    if not isinstance(owner, Parameter) or "_data" not in vars(owner):
        return {}
    has_values = owner._data is not None
    return {
        "_ctx_list": owner.list_ctx() if has_values or owner._deferred_init else None,
        "_grad": owner.list_grad() if has_values and owner.grad_req != "null" else None,
        # GluonNLP only hands these on, from one parameter to another.
        "_ctx_map": None,
        "_trainer": None,
    }


class _MultiWorkerIter:
    """Pickled batches from a pool of processes, in order. A subclass defines `_push_next`."""

    def __init__(
        self,
        worker_pool: Any,
        batchify_fn: Any,
        batch_sampler: Any,
        *,
        worker_fn: Any,
        timeout: float = 120,
        **unused: Any,
    ) -> None:
        self._worker_pool, self._worker_fn, self._timeout = worker_pool, worker_fn, timeout
        self._batchify_fn, self._batch_sampler = batchify_fn, batch_sampler
        self._iter, self._sent_idx = iter(batch_sampler), 0
        self._data_buffer: dict[int, AsyncResult[bytes]] = {}

    def __len__(self) -> int:
        return len(self._batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        self._push_next()
        if not self._data_buffer:
            raise StopIteration
        return pickle.loads(self._data_buffer.pop(min(self._data_buffer)).get(self._timeout))

    def _push_next(self) -> None:
        raise NotImplementedError("use gluon.data.DataLoader, or define _push_next")


def _flatten(args: Any, inout_str: str) -> tuple[list[Any], nesting.Structure]:
    return nesting.flatten(args)


def _as_in_context(data: Any, ctx: Any) -> Any:
    leaves, structure = nesting.flatten(data)
    return nesting.unflatten([each.as_in_context(ctx) for each in leaves], structure)


def _get_interp_method(interp: int, sizes: Sequence[int] = (0, 0, 1, 1)) -> int:
    return interpolation(interp, sizes[:2], sizes[2:])
