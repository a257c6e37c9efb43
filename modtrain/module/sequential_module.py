"""Modules in a chain."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from ..batch.concat import ConcatenatedBatch, refilled
from ..batch.data_batch import DataDesc
from ..batch.normalise import Batch, InputSpec, as_descs, read_batch
from ..errors import CallOrderError, ModtrainError, ParameterError, ShapeError, UnsupportedError
from ..kvstore import as_kvstore
from ..metric.loss_parts import LossParts
from ..parallel.optimizer_config import DEFAULT_OPTIMIZER, DEFAULT_OPTIMIZER_PARAMS, is_instance
from ..parallel.update import ParameterUpdate
from ..training.protocol import ModelPart
from .arguments import check_known
from .base_module import BaseModule
from .bucketing_module import BucketingModule
from .module import Module
from .params import DEFAULT_INITIALIZER
from .python_module import PythonModule, update_metric_without_padding

__all__ = ["SequentialModule"]


class SequentialModule(BaseModule):
    """Gives each module's outputs to the next, and gradients back the other way."""

    META_TAKE_LABELS = "take_labels"
    META_AUTO_WIRING = "auto_wiring"

    def __init__(self, logger: Any = logging) -> None:
        super().__init__(logger)
        self._stages: list[_Stage] = []
        self._data_shapes: list[DataDesc] = []
        self._label_shapes: list[DataDesc] = []
        self._grad_req: Any = "write"
        self._concatenated: ConcatenatedBatch | None = None

    def add(
        self, module: BaseModule, *, take_labels: bool = False, auto_wiring: bool = False
    ) -> SequentialModule:
        """Append a module, and return the chain, which then has to be bound again.

        With `take_labels`, it gets the batch's labels and feeds the metric. With `auto_wiring`, it
        takes its inputs by position; otherwise its `data_names` must be the outputs' names.
        """
        if not isinstance(module, BaseModule):
            raise TypeError(f"expected one of modtrain's modules, but got {module!r}")
        if module is self or module in self._modules:
            raise ValueError("a module can be in the chain only once")
        leaves = _leaves(self) + _leaves(module)
        if len(leaves) > 1 and any(leaf.symbol is None for leaf in leaves):
            raise UnsupportedError(
                "a PyTorch or Flax model passes on the gradient of a mean, and a symbol that of a "
                "sum, so they cannot share a chain with another Module. Compose them as one model."
            )
        self._stages.append(_Stage(module, take_labels, auto_wiring))
        self.binded = self.params_initialized = self.optimizer_initialized = False
        return self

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
        """Bind each module to the outputs of the one before. They keep their parameters."""
        if self._stays_bound(force_rebind):
            return
        if shared_module is not None:
            raise UnsupportedError("a SequentialModule takes no shared_module")
        if not self._stages:
            raise CallOrderError("call add() before bind()")
        data, labels = as_descs(data_shapes), as_descs(label_shapes)
        self.binded, self._concatenated, inputs = False, None, data
        for stage in self._stages:
            stage.module.bind(
                data_shapes=stage.wired(inputs),
                label_shapes=labels if labels and stage.take_labels else None,
                for_training=for_training,
                inputs_need_grad=inputs_need_grad or (for_training and inputs is not data),
                force_rebind=stage.module.binded,
                shared_module=None,
                grad_req=grad_req,
            )
            inputs = stage.output_descs()
        self._data_shapes, self._label_shapes, self._grad_req = data, labels, grad_req
        self.binded, self.for_training, self.inputs_need_grad = True, for_training, inputs_need_grad

    def init_params(
        self,
        initializer: Any = DEFAULT_INITIALIZER,
        arg_params: Mapping[str, Any] | None = None,
        aux_params: Mapping[str, Any] | None = None,
        allow_missing: bool = False,
        force_init: bool = False,
        allow_extra: bool = False,
        **options: Any,
    ) -> None:
        """As `Module.init_params`. Without `force_init`, a module with parameters keeps them."""
        if not self._may_assign("init_params", force_init):
            return
        given = initializer, arg_params, aux_params, allow_missing, force_init, allow_extra
        ready = [module for module in self._modules if module.params_initialized]
        before = [(module, module.get_params()) for module in ready if force_init]
        owners = [m for m in self._modules if any(leaf._param_names for leaf in _leaves(m))]
        last = owners[-1] if owners else None
        try:
            for module in self._modules:
                if force_init or module not in ready:
                    module.init_params(*given, **options if module is last else {})
            held = self._merged_params()
            if initializer is None and allow_missing and not allow_extra:
                check_known(arg_params, held[0], "parameter")
                check_known(aux_params, held[1], "auxiliary state")
        except ModtrainError:
            for module in self._modules:
                module.params_initialized = module in ready
            for module, params in before:
                module.set_params(*params)
            raise
        self.params_initialized = True

    def get_params(self) -> tuple[dict[str, Any], dict[str, Any]]:
        self._require("get_params", params=True)
        return self._merged_params()

    def init_optimizer(
        self,
        kvstore: Any = "local",
        optimizer: Any = DEFAULT_OPTIMIZER,
        optimizer_params: Any = DEFAULT_OPTIMIZER_PARAMS,
        force_init: bool = False,
        **options: Any,
    ) -> None:
        """Start an optimizer in each module. `options` are `Module`'s, and span the whole chain."""
        self._require("init_optimizer", params=True)
        if self.optimizer_initialized and not force_init:
            self.logger.warning("optimizer already initialized, ignoring init_optimizer()")
            return
        for module, own in self._ready_to_optimize(kvstore, optimizer, options):
            module.init_optimizer(kvstore, optimizer, optimizer_params, force_init, **own)
        self.optimizer_initialized = True

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """As `Module.averaged`."""
        with ExitStack() as stack:
            for leaf in _leaves(self):
                stack.enter_context(leaf.averaged())
            yield

    def forward(self, data_batch: Any, is_train: bool | None = None) -> None:
        """Run one batch, or a list with one for each device of the first module."""
        self._require("forward", params=True)
        batch = read_batch(data_batch, self._inputs())
        whole = ConcatenatedBatch(batch)
        for before, stage in zip([None, *self._stages], self._stages, strict=False):
            stage.forward(batch, whole, before, is_train)
        self._concatenated = whole

    def backward(self, out_grads: Any = None) -> None:
        self._require("backward", params=True)
        for module in reversed(self._modules[1:]):
            module.backward(out_grads=out_grads)
            out_grads = module.get_input_grads()
        self._modules[0].backward(out_grads=out_grads)

    def update(self) -> None:
        self._require("update", params=True, optimizer=True)
        with ParameterUpdate.jointly([part.update for part in self._model_parts()]):
            for module in self._modules:
                module.update()

    def get_outputs(self, merge_multi_context: bool = True) -> list[Any]:
        self._require("get_outputs", params=True)
        return self._modules[-1].get_outputs(merge_multi_context)

    def get_input_grads(self, merge_multi_context: bool = True) -> list[Any]:
        self._require("get_input_grads", params=True)
        return self._modules[0].get_input_grads(merge_multi_context)

    def update_metric(self, eval_metric: Any, labels: Any, pre_sliced: bool = False) -> None:
        """Add the outputs of each module that takes labels to a metric."""
        if self._concatenated is None:
            raise CallOrderError("there are no outputs yet: call forward() first")
        for stage in self._stages:
            if stage.take_labels:
                stage.update_metric(eval_metric, labels, pre_sliced, self._concatenated)

    def install_monitor(self, mon: Any) -> None:
        self._require("install_monitor")
        for module in self._modules:
            module.install_monitor(mon)

    @property
    def data_names(self) -> list[str]:
        return self._modules[0].data_names if self._stages else []

    @property
    def label_names(self) -> list[str]:
        """The names of the labels that its modules take."""
        takers = (stage.module for stage in self._stages if stage.take_labels)
        return list(dict.fromkeys(n for each in takers for n in getattr(each, "label_names", ())))

    @property
    def output_names(self) -> list[str]:
        return self._modules[-1].output_names if self._stages else []

    @property
    def data_shapes(self) -> list[DataDesc]:
        self._require("data_shapes")
        return self._modules[0].data_shapes

    @property
    def label_shapes(self) -> list[DataDesc] | None:
        self._require("label_shapes")
        is_taken = any(stage.take_labels for stage in self._stages)
        return self._label_shapes if is_taken and self._label_shapes else None

    @property
    def output_shapes(self) -> list[tuple[str, tuple[int, ...]]]:
        self._require("output_shapes")
        return self._modules[-1].output_shapes

    @property
    def _modules(self) -> list[BaseModule]:
        return [stage.module for stage in self._stages]

    def _merged_params(self) -> tuple[dict[str, Any], dict[str, Any]]:
        merged: tuple[dict[str, Any], dict[str, Any]] = {}, {}
        for position, module in enumerate(self._modules):
            for known, own in zip(merged, module.get_params(), strict=True):
                if twice := known.keys() & own.keys():
                    raise ParameterError(
                        f"module {position} of the chain has a parameter '{min(twice)}', as an "
                        "earlier one has. Give their layers different names."
                    )
                known.update(own)
        return merged

    def _ready_to_optimize(
        self, kvstore: Any, optimizer: Any, options: dict[str, Any]
    ) -> list[tuple[BaseModule, dict[str, Any]]]:
        """Each module, with those of the `options` that it takes."""
        wanted = [*options, *["several workers"] * (as_kvstore(kvstore).num_workers > 1)]
        for module in self._modules if wanted else ():
            if not _leaves(module) and any(module.get_params()):
                raise UnsupportedError(
                    f"{wanted[0]} cannot cover the parameters that a {type(module).__name__} keeps"
                )
        # Distinct indices, so that one optimizer can serve all the modules.
        models, names = [part.model for part in self._model_parts()], dict[int, str]()
        for model in models:
            model.first_index = models[0].first_index + len(names)
            names |= model.indexed_names
        if is_instance(optimizer):
            optimizer.idx2name = optimizer.idx2name or names
        return [(module, options if _leaves(module) else {}) for module in self._modules]

    def _inputs(self) -> InputSpec:
        if not self.binded:
            return super()._inputs()
        return InputSpec.described_by(self._data_shapes, self._label_shapes, self.label_names)

    def _describe(self, source: Any, first: Any) -> tuple[list[DataDesc], list[DataDesc]]:
        if self._stages and getattr(source, "default_bucket_key", None) is not None:
            return self._modules[0]._describe(source, first)
        return super()._describe(source, first)

    def _bind_to_train(self, data: list[DataDesc], labels: list[DataDesc], force: bool) -> None:
        if force or not (self.binded and self.for_training):
            super()._bind_to_train(data, labels, force or self.binded)
        elif (data, labels) != (self._data_shapes, self._label_shapes) and not any(
            leaf._exec_group.row_flow.fixed_size for leaf in _leaves(self)
        ):
            self.bind(data, labels, True, self.inputs_need_grad, True, grad_req=self._grad_req)

    def _retune_optimizer(
        self, kvstore: Any, optimizer: Any, settings: Any, **options: Any
    ) -> None:
        for module, own in self._ready_to_optimize(kvstore, optimizer, options):
            module._retune_optimizer(kvstore, optimizer, settings, **own)

    def _model_parts(self) -> list[ModelPart]:
        return [part for module in self._modules for part in module._model_parts()]

    @contextmanager
    def _in_call(self, training: bool | None = None) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self._modules:
                stack.enter_context(module._in_call(training))
            yield

    def _count_loss_parts(self, parts: LossParts) -> None:
        for module in self._modules:
            module._count_loss_parts(parts)

    def _buckets_state_dict(self) -> Any:
        return [module._buckets_state_dict() for module in self._modules]

    def _load_buckets_state_dict(self, state: Any) -> None:
        for module, own in zip(self._modules, state or (), strict=False):
            module._load_buckets_state_dict(own)

    def _rows_to_run(self, batch: Batch) -> Batch:
        uncut = [leaf for leaf in _leaves(self) if leaf._exec_group.row_flow.obstacle]
        if not uncut:
            return batch.without_padding()
        return max(uncut, key=lambda leaf: leaf._exec_group.row_flow.fixed_size)._rows_to_run(batch)

    def _drop_padded_rows(self, outputs: list[Any]) -> list[Any]:
        last, whole = self._stages[-1], self._concatenated
        if whole is None or last.knows_padding(whole):
            return last.module._drop_padded_rows(outputs)
        return [whole.real_rows(out, self._output_axis(i)) for i, out in enumerate(outputs)]

    def _output_axis(self, output: int) -> int:
        return self._modules[-1]._output_axis(output)


@dataclass
class _Stage:
    """One module of a chain, and how a batch is handed to it."""

    module: BaseModule
    take_labels: bool = False
    auto_wiring: bool = False
    got_list: bool = False
    """Whether the last batch reached it as a list, with an element for each of its devices."""

    def wired(self, descs: Sequence[DataDesc]) -> list[DataDesc]:
        """The inputs that the stage gets, under the names that it is to bind."""
        names = self.module.data_names
        if not self.auto_wiring:
            if sorted(given := [desc.name for desc in descs]) != sorted(names):
                raise ShapeError(
                    f"a module with the data_names {names} would be given {given}. Rename them, "
                    "or add it with auto_wiring=True to match them by position."
                )
            return list(descs)
        if len(names) != len(descs):
            raise ShapeError(f"cannot wire {[d.name for d in descs]} to the data_names {names}")
        return [DataDesc(n, d.shape, d.dtype, d.layout) for n, d in zip(names, descs, strict=True)]

    def output_descs(self) -> list[DataDesc]:
        """The bound outputs, each with the layout that says where its rows are."""
        axes = map(self.module._output_axis, range(len(self.module.output_names)))
        return [
            DataDesc(name, shape, layout="T" * axis + "N" if axis else "NCHW")
            for (name, shape, *_), axis in zip(self.module.output_shapes, axes, strict=True)
        ]

    def forward(
        self, batch: Batch, whole: ConcatenatedBatch, before: _Stage | None, is_train: bool | None
    ) -> None:
        """Run on the outputs of the stage `before`, or as the first, on the data of `batch`.

        A list stays one for as long as each stage has a device for each of its elements.
        """
        leaves = _leaves(self.module)
        has_devices = bool(leaves) and len(leaves[0]._context) == len(batch.shards)
        shards = None
        if batch.pre_sliced and before is None and leaves:
            shards = [shard.data for shard in batch.shards]
        elif has_devices and before is not None and before.got_list:
            shards = before._shards(whole)

        if shards is not None:
            given: Any = [
                self._batch(shard, data, shard.labels, shard.pad)
                for shard, data in zip(batch.shards, shards, strict=True)
            ]
        else:
            first, labels = batch.shards[0], batch.labels
            if batch.pre_sliced or not leaves:
                labels = whole.labels(labels, batch.pre_sliced) if self.take_labels else ()
            if before is None:
                data, pad = first.data if leaves else whole.data(batch), whole.pad
            else:
                data = before.module.get_outputs()
                pad = whole.pad * whole.matches(data[0], before.module._output_axis(0))
            given = self._batch(first, data, labels, pad)
        self.module.forward(given, is_train=is_train)
        self.got_list = shards is not None
        if isinstance(self.module, PythonModule):
            self.module._concatenated = whole

    def update_metric(
        self, metric: Any, labels: Any, pre_sliced: bool, whole: ConcatenatedBatch
    ) -> None:
        if pre_sliced and self.got_list:
            self.module.update_metric(metric, labels, pre_sliced=True)
            return
        if pre_sliced:
            labels = whole.labels(labels, pre_sliced)
        if self.knows_padding(whole) or isinstance(self.module, PythonModule):
            self.module.update_metric(metric, labels)
        else:
            update_metric_without_padding(self.module, metric, labels, whole)

    def knows_padding(self, whole: ConcatenatedBatch) -> bool:
        """Whether the module can tell, by itself, which of its rows are padding."""
        if whole.has_inner_padding:
            return self.got_list
        return not whole.pad or bool(_leaves(self.module))

    def _shards(self, whole: ConcatenatedBatch) -> list[Sequence[Any]] | None:
        """Each device's outputs, unless their rows are no longer those of its batch."""
        outputs = self.module.get_outputs(merge_multi_context=False)
        for output, arrays in enumerate(outputs):
            axis = self.module._output_axis(output)
            if [array.shape[axis] for array in arrays] != whole.rows:
                return None
        return list(zip(*outputs, strict=True))

    def _batch(self, shard: Any, data: Sequence[Any], labels: Sequence[Any], pad: int) -> Any:
        batch = refilled(shard, data, labels if self.take_labels else (), pad)
        batch.provide_data = _described(self.module.data_shapes, batch.data)
        batch.provide_label = _described(self.module.label_shapes, batch.label)
        return batch


def _leaves(module: BaseModule) -> list[Module]:
    """The `Module`s that hold the parameters of `module`."""
    if isinstance(module, SequentialModule):
        return [leaf for member in module._modules for leaf in _leaves(member)]
    if isinstance(module, BucketingModule):
        return [module._buckets.default]
    return [module] if isinstance(module, Module) else []


def _described(bound: Any, arrays: Sequence[Any] | None) -> list[DataDesc] | None:
    if not (bound and arrays):
        return None
    return [
        DataDesc(desc[0], getattr(array, "shape", ()), layout=getattr(desc, "layout", "NCHW"))
        for desc, array in zip(bound, arrays, strict=False)
    ]
