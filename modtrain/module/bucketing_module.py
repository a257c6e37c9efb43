"""One set of parameters, trained through a graph for each kind of batch."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from .. import ndarray
from .._files import StrPath
from ..batch.data_batch import DataDesc
from ..batch.normalise import Batch, InputSpec
from ..checkpoint import load_params, save_checkpoint
from ..checkpoint.params import states_path
from ..context import cpu
from ..engine.factory import Compile, Precision
from ..errors import CallOrderError, FormatError
from ..parallel.optimizer_config import DEFAULT_OPTIMIZER, DEFAULT_OPTIMIZER_PARAMS
from ..parallel.update import read_optimizer_state
from ..training.protocol import ModelPart
from . import monitoring
from .base_module import BaseModule
from .bucket_cache import BucketCache, SymbolGenerator
from .module import Module

__all__ = ["BucketingModule"]

_HOST = cpu()


def _of_current_bucket(name: str) -> Any:
    doc = f"The `{name}` of the last batch's bucket."
    return property(lambda self: getattr(self._curr_module, name), doc=doc)


class BucketingModule(BaseModule):
    """Runs each batch through the graph that `sym_gen` makes for its `bucket_key`.

    `sym_gen(key)` returns (symbol, data names, label names). The graph of `default_bucket_key` has
    every parameter, and the others share them by name. The other arguments are `Module`'s.
    """

    def __init__(
        self,
        sym_gen: SymbolGenerator,
        default_bucket_key: Hashable = None,
        logger: Any = logging,
        context: Any = _HOST,
        work_load_list: Sequence[float] | None = None,
        fixed_param_names: Sequence[str] | None = None,
        state_names: Sequence[str] | None = None,
        group2ctxs: Any = None,
        compression_params: Any = None,
        *,
        engine: str | None = None,
        compile: Compile = "auto",
        precision: Precision = "float32",
        sync_batch_norm: bool = False,
    ) -> None:
        super().__init__(logger)
        if default_bucket_key is None:
            raise ValueError("BucketingModule needs default_bucket_key, usually the longest bucket")
        options = {
            "logger": logger,
            "context": context,
            "work_load_list": work_load_list,
            "fixed_param_names": fixed_param_names,
            "state_names": state_names,
            "group2ctxs": group2ctxs,
            "compression_params": compression_params,
            "engine": engine,
            "compile": compile,
            "precision": precision,
            "sync_batch_norm": sync_batch_norm,
        }
        self._buckets = BucketCache(sym_gen, default_bucket_key, options)
        self._sym_gen = sym_gen
        self._last_run: Any = None
        self._default_bucket_key = self._curr_bucket_key = default_bucket_key

    @staticmethod
    def load(
        prefix: StrPath,
        epoch: int,
        sym_gen: SymbolGenerator | None = None,
        default_bucket_key: Hashable = None,
        *,
        load_optimizer_states: bool = False,
        **kwargs: Any,
    ) -> BucketingModule:
        """A module from `save_checkpoint`'s files. `sym_gen` serves the buckets that they lack."""
        params = load_params(prefix, epoch)
        paths = _symbol_paths(prefix)
        module = BucketingModule.load_dict(paths, sym_gen, default_bucket_key, *params, **kwargs)
        if load_optimizer_states:
            owner, path = module._buckets.default, states_path(prefix, epoch)
            owner._states_to_load = read_optimizer_state(path, owner._param_names)
        return module

    @staticmethod
    def load_dict(
        sym_dict: Mapping[Hashable, Any] | None = None,
        sym_gen: SymbolGenerator | None = None,
        default_bucket_key: Hashable = None,
        arg_params: Mapping[str, Any] | None = None,
        aux_params: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> BucketingModule:
        """A module with these parameters and, by bucket key, these symbols or symbol files."""
        if sym_dict is None or sym_gen is None or arg_params is None:
            raise ValueError("loading a BucketingModule needs its symbols, sym_gen and parameters")
        module = BucketingModule(sym_gen, default_bucket_key, **kwargs)
        module._buckets.load(sym_dict, arg_params, aux_params)
        module._follow_default()
        return module

    def save_checkpoint(
        self,
        prefix: StrPath,
        epoch: int,
        remove_amp_cast: bool = False,
        *,
        save_optimizer_states: bool = False,
    ) -> None:
        """Write `prefix-NNNN.params`, `prefix.buckets`, and `prefix-KEY-symbol.json` for each."""
        params = self.get_params()
        symbols = {key: module.symbol for key, module in self._buckets.items()}
        _write_symbols(prefix, symbols, remove_amp_cast)
        if save_optimizer_states:
            self.save_optimizer_states(states_path(prefix, epoch))
        save_checkpoint(prefix, epoch, None, *params)

    def save_optimizer_states(self, fname: StrPath) -> None:
        """As in `Module`."""
        self._buckets.default.save_optimizer_states(fname)

    def load_optimizer_states(self, fname: StrPath) -> None:
        """As in `Module`."""
        self._buckets.default.load_optimizer_states(fname)

    def bind(
        self,
        data_shapes: Sequence[Any],
        label_shapes: Sequence[Any] | None = None,
        for_training: bool = True,
        inputs_need_grad: bool = False,
        force_rebind: bool = False,
        shared_module: Any = None,
        grad_req: Any = "write",
    ) -> None:
        """Bind the default bucket to these shapes. Others are bound as their batches come."""
        if self._stays_bound(force_rebind):
            return
        if isinstance(shared_module, BucketingModule):
            shared_module = shared_module._buckets.default
        self._buckets.default.bind(
            data_shapes, label_shapes, for_training, inputs_need_grad, True, shared_module, grad_req
        )
        self._buckets.grad_req = grad_req
        self._buckets.unbind()
        self._curr_bucket_key = self._default_bucket_key
        self.binded, self.for_training, self.inputs_need_grad = True, for_training, inputs_need_grad
        self._follow_default()

    def switch_bucket(
        self, bucket_key: Hashable, data_shapes: Any, label_shapes: Any = None
    ) -> None:
        """Make a bucket the current one, and bind it to these shapes if it is not bound yet."""
        self._require("switch_bucket")
        if not self._buckets[bucket_key].binded:
            if not data_shapes:
                raise CallOrderError(f"bucket {bucket_key!r} is not bound yet: give data_shapes")
            self._buckets.bind(bucket_key, data_shapes, label_shapes)
        self._curr_bucket_key = bucket_key

    def init_params(self, *args: Any, **kwargs: Any) -> None:
        """As `Module.init_params`."""
        self._buckets.default.init_params(*args, **kwargs)
        self._follow_default()

    def set_params(self, *args: Any, **kwargs: Any) -> None:
        """As `Module.set_params`."""
        self._buckets.default.set_params(*args, **kwargs)
        self._follow_default()

    def get_params(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return self._buckets.default.get_params()

    def init_optimizer(
        self,
        kvstore: Any = "local",
        optimizer: Any = DEFAULT_OPTIMIZER,
        optimizer_params: Any = DEFAULT_OPTIMIZER_PARAMS,
        force_init: bool = False,
        **options: Any,
    ) -> None:
        """Start the one optimizer of all buckets. `options` are those of `Module`'s."""
        default = self._buckets.default
        default.init_optimizer(kvstore, optimizer, optimizer_params, force_init, **options)
        self._follow_default()

    def averaged(self) -> AbstractContextManager[None]:
        """As `Module.averaged`."""
        return self._buckets.default.averaged()

    def prepare(self, data_batch: Any, sparse_row_id_fn: Any = None) -> None:
        """Bind the bucket of a coming batch. The current one stays current."""
        super().prepare(data_batch, sparse_row_id_fn)
        self._require("prepare", params=True)
        self._buckets.ready_for(data_batch)

    def forward(self, data_batch: Any, is_train: bool | None = None) -> None:
        """Run one batch, or a list with one for each device, in the bucket that it names."""
        self._require("forward", params=True)
        key = self._buckets.ready_for(data_batch)
        self._buckets[key].forward(data_batch, is_train)
        if self._last_run not in (None, self._buckets[key]):
            self._last_run._exec_group.release()
        self._curr_bucket_key, self._last_run = key, self._buckets[key]

    def backward(self, out_grads: Any = None) -> None:
        self._curr_module.backward(out_grads)
        # The buffers are shared, and would keep another bucket's gradients.
        group = self._buckets.default._exec_group
        for name in self._unused_params():
            for replica in group.replicas if group.grad_req[name] == "write" else ():
                replica.grads[name].zero_()

    def update(self) -> None:
        """Step the current bucket's parameters; or all, if other buckets may share in the step."""
        self._require("update", params=True, optimizer=True)
        default = self._buckets.default
        is_alone = default._param_update.options.accumulate == self._workers.size == 1
        (self._curr_module if is_alone and self._unused_params() else default).update()

    def get_outputs(self, merge_multi_context: bool = True) -> list[Any]:
        return self._curr_module.get_outputs(merge_multi_context)

    def get_input_grads(self, merge_multi_context: bool = True) -> list[Any]:
        return self._curr_module.get_input_grads(merge_multi_context)

    def update_metric(self, eval_metric: Any, labels: Any, pre_sliced: bool = False) -> None:
        self._curr_module.update_metric(eval_metric, labels, pre_sliced)

    def get_states(self, merge_multi_context: bool = True) -> list[Any]:
        """As in `Module`, for the last batch's bucket."""
        return self._curr_module.get_states(merge_multi_context)

    def set_states(self, states: Sequence[Any] | None = None, value: float | None = None) -> None:
        """As `Module.set_states`. Buckets in which a state has the same shape share it."""
        self._curr_module.set_states(states, value)

    def install_monitor(self, mon: Any) -> None:
        """Have a `Monitor` watch every device, in whichever bucket is current."""
        self._require("install_monitor")
        monitoring.install(mon, self._buckets.monitor_hooks, lambda: self._curr_module._exec_group)

    symbol = _of_current_bucket("symbol")
    data_names = _of_current_bucket("data_names")
    label_names = _of_current_bucket("label_names")
    output_names = _of_current_bucket("output_names")
    data_shapes = _of_current_bucket("data_shapes")
    label_shapes = _of_current_bucket("label_shapes")
    output_shapes = _of_current_bucket("output_shapes")
    execution_mode = _of_current_bucket("execution_mode")

    @property
    def _curr_module(self) -> Module:
        return self._buckets[self._curr_bucket_key]

    @property
    def _fixed_param_names(self) -> list[str]:
        return self._buckets.default._fixed_param_names

    def _unused_params(self) -> set[str]:
        return set(self._buckets.default._param_names).difference(self._curr_module._param_names)

    def _follow_default(self) -> None:
        default = self._buckets.default
        self.params_initialized = default.params_initialized
        self.optimizer_initialized = default.optimizer_initialized
        for module in self._buckets.values() if self.optimizer_initialized else ():
            module.borrow_optimizer(default)

    def _inputs(self) -> InputSpec:
        return self._buckets.default._inputs()

    def _bind_to_train(self, data: list[DataDesc], labels: list[DataDesc], force: bool) -> None:
        if force or not (self.binded and self.for_training):
            super()._bind_to_train(data, labels, force or self.binded)
            return
        group, grad_req = self._buckets.default._exec_group, self._buckets.grad_req
        if (data, labels) != group.bound_descs and not group.row_flow.fixed_size:
            self.bind(data, labels, True, self.inputs_need_grad, True, grad_req=grad_req)

    def _retune_optimizer(self, *args: Any, **options: Any) -> None:
        self._buckets.default._retune_optimizer(*args, **options)
        self._follow_default()

    def _model_parts(self) -> list[ModelPart]:
        return self._buckets.default._model_parts()

    def _buckets_state_dict(self) -> Any:
        return self._buckets.state_dict()

    def _load_buckets_state_dict(self, state: Any) -> None:
        if isinstance(state, dict):
            self._buckets.load_state_dict(state)
            self._curr_bucket_key = self._default_bucket_key

    def _describe(self, source: Any, first: Any) -> tuple[list[DataDesc], list[DataDesc]]:
        return self._buckets.describe(source, first)

    def _read(self, source: Any, *, labels_optional: bool = True) -> Batch:
        return self._buckets.read(source, labels_optional=labels_optional)

    def _rows_to_run(self, batch: Batch) -> Batch:
        return self._buckets.rows_to_run(batch)

    def _drop_padded_rows(self, outputs: list[Any]) -> list[Any]:
        return self._curr_module._drop_padded_rows(outputs)

    def _output_axis(self, output: int) -> int:
        return self._curr_module._output_axis(output)


# A checkpoint's graphs: `PREFIX.buckets` lists the keys, and each has a symbol file.


def _stored_keys(keys: Iterable[Hashable]) -> np.ndarray:
    """The keys as the file holds them."""
    keys = list(keys)
    try:
        stored = np.array(keys, np.int32)
    except (TypeError, ValueError, OverflowError):
        stored = None
    if stored is None or _keys(stored) != keys:
        raise TypeError(
            f"a checkpoint can list integer bucket keys, or tuples of them, but these are {keys}. "
            "save_params and load_params work with any keys."
        )
    return stored


def _write_symbols(prefix: StrPath, symbols: Mapping[Hashable, Any], remove_amp_cast: bool) -> None:
    """Write each graph, and last the list, which so never names a file that is missing."""
    stored = _stored_keys(symbols)
    for key in _keys(stored):
        symbols[key].save(_symbol_path(prefix, key), remove_amp_cast=remove_amp_cast)
    ndarray.save(f"{prefix}.buckets", [ndarray.array(stored, dtype=np.int32)])


def _symbol_paths(prefix: StrPath) -> dict[Hashable, str]:
    """The symbol file of each saved bucket."""
    arrays = ndarray.load(path := f"{prefix}.buckets")
    if not isinstance(arrays, list) or len(arrays) != 1 or arrays[0].ndim > 2:
        raise FormatError(f"'{path}' should hold one array of bucket keys")
    return {key: _symbol_path(prefix, key) for key in _keys(arrays[0].asnumpy().astype(np.int32))}


def _keys(stored: np.ndarray) -> list[Hashable]:
    return [tuple(key) if isinstance(key, list) else key for key in stored.tolist()]


def _symbol_path(prefix: StrPath, key: Hashable) -> str:
    return f"{prefix}-{key}-symbol.json"
