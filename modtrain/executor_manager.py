"""Executors on several devices, for a loop that does its own updating: `mx.executor_manager`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

from .batch.clone import clone_batch
from .batch.normalise import as_descs
from .batch.rows import split_rows
from .errors import CallOrderError
from .model.module_factory import module_for
from .module import DataParallelExecutorGroup, Module

__all__ = ["DataParallelExecutorManager"]


class DataParallelExecutorManager:
    """Binds `symbol` on each device of `ctx`, to the shapes that `train_data` provides.

    Only `param_names` get gradients. With `sym_gen`, a batch runs through `sym_gen(bucket_key)`.
    `options` are `Module`'s `engine`, `compile` and `precision`.
    """

    def __init__(
        self,
        symbol: Any,
        ctx: Sequence[Any],
        train_data: Any,
        arg_names: Sequence[str],
        param_names: Sequence[str],
        aux_names: Sequence[str],
        work_load_list: Sequence[float] | None = None,
        logger: Any = None,
        sym_gen: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> None:
        self.symbol, self.ctx, self.sym_gen = symbol, ctx, sym_gen
        self.arg_names, self.param_names, self.aux_names = arg_names, param_names, aux_names
        data, labels = as_descs(train_data.provide_data), as_descs(train_data.provide_label)
        known = {*param_names, *(desc.name for desc in (*data, *labels))}
        self._module = module = module_for(
            symbol,
            sym_gen,
            train_data,
            context=ctx,
            work_load_list=work_load_list,
            logger=logger or logging,
            fixed_param_names=[name for name in arg_names if name not in known],
            **options,
        )
        module.bind(data, labels or None)
        module.set_params({}, {}, allow_missing=True)
        self.execgrp = self.curr_execgrp
        self.slices = self.execgrp.slices
        self._batch: Any = None

    @property
    def curr_execgrp(self) -> DataParallelExecutorGroup:
        """The group of the last batch's bucket."""
        module = self._module
        return (module if isinstance(module, Module) else module._curr_module)._exec_group

    @property
    def param_arrays(self) -> list[list[Any]]:
        """For each of `param_names`, one live array a device."""
        return self._of_params(self.execgrp.param_arrays)

    @property
    def grad_arrays(self) -> list[list[Any]]:
        """For each parameter, its gradient on each device."""
        return self._of_params(self.execgrp.grad_arrays or [])

    @property
    def aux_arrays(self) -> list[list[Any]]:
        """For each auxiliary state, its array on each device."""
        return self.execgrp.aux_arrays

    def set_params(self, arg_params: Mapping[str, Any], aux_params: Mapping[str, Any]) -> None:
        """Copy these values to every device."""
        self.execgrp.set_params(arg_params, aux_params)

    def copy_to(self, arg_params: Mapping[str, Any], aux_params: Mapping[str, Any]) -> None:
        """Write each parameter's and state's mean over the devices into the given arrays."""
        named = (
            *zip(map(arg_params.__getitem__, self.param_names), self.param_arrays, strict=True),
            *zip(map(aux_params.__getitem__, self.execgrp.aux_names), self.aux_arrays, strict=True),
        )
        for target, arrays in named:
            target[:] = sum(array.asnumpy() for array in arrays) / len(arrays)

    def load_data_batch(self, data_batch: Any) -> None:
        """Take a copy of one batch, or of a list with one for each device, for `forward`."""
        self._module.prepare(data_batch)
        self._batch = clone_batch(data_batch)

    def forward(self, is_train: bool = False) -> None:
        """Run the batch that was loaded."""
        if self._batch is None:
            raise CallOrderError("call load_data_batch() before forward()")
        self._module.forward(self._batch, is_train)

    def backward(self) -> None:
        """Compute the gradients of the last forward pass."""
        self._module.backward()

    def update_metric(self, metric: Any, labels: Any, pre_sliced: bool = False) -> None:
        """Add the last outputs to a metric. With `pre_sliced`, `labels` has a list a device."""
        self._module.update_metric(metric, labels, pre_sliced)

    def install_monitor(self, monitor: Any) -> None:
        """Have a `Monitor` watch each device's passes."""
        self._module.install_monitor(monitor)

    def _of_params(self, arrays: Sequence[list[Any]]) -> list[list[Any]]:
        by_name = dict(zip(self.execgrp.param_names, arrays, strict=True))
        return [by_name[name] for name in self.param_names]


def _split_input_slice(batch_size: int, work_load_list: Sequence[float]) -> list[slice]:
    """Each device's rows of a batch. Private in MXNet, but data loaders import it."""
    rows = split_rows(batch_size, tuple(work_load_list))
    return [slice(end - count, end) for count, end in zip(rows, accumulate(rows), strict=True)]
