"""A model, trained on one device or several."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from .. import _mixed_precision, random
from .. import kvstore as kvstores
from .._distributed import SINGLE_PROCESS, ProcessGroup
from .._files import StrPath
from .._validation import as_list, given
from ..batch.concat import array_like
from ..batch.data_batch import DataDesc
from ..batch.normalise import Batch, InputSpec, as_descs, provided_by
from ..batch.rows import count_rows
from ..batch.tree import TreeType
from ..callback.signals import Uninterrupted
from ..checkpoint import archive, load_params, read_params, save_checkpoint
from ..checkpoint.params import NOT_GIVEN, read_classes, states_path
from ..checkpoint.tree import Frozen, freeze
from ..context import cpu
from ..engine.base import Engine, ExecutionMode
from ..engine.factory import (
    Compile,
    Precision,
    check_options,
    create_engine,
    create_network_engine,
    is_network,
)
from ..engine.losses import LossSpec
from ..engine.network import NetworkEngine
from ..errors import CallOrderError, ModtrainWarning, UnsupportedError
from ..gluon import Block
from ..metric.loss_parts import LossParts
from ..ndarray.interop import as_tensor
from ..optimizer.distributed import unwrapped
from ..parallel.data_parallel import DataParallel
from ..parallel.optimizer_config import DEFAULT_KVSTORE, DEFAULT_OPTIMIZER, DEFAULT_OPTIMIZER_PARAMS
from ..parallel.scatter_gather import Tensors
from ..parallel.update import ParameterUpdate, UpdateOptions, read_optimizer_state
from ..symbol.summary import Summary
from ..training.protocol import ModelPart, are_built_in
from . import arguments, monitoring, params
from .arguments import InputNames
from .base_module import BaseModule
from .executor_group import DataParallelExecutorGroup
from .params import DEFAULT_INITIALIZER

__all__ = ["Module"]

Descs = tuple[list[DataDesc], list[DataDesc]]

_HOST = cpu()
_AS_IT_IS = nullcontext()


class _Derived:
    """Unlike a property, it gives way when a subclass assigns the name."""

    def __init__(self, read: Callable[[Any], Any]) -> None:
        self._read = read

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        return self if module is None else self._read(module)


class Module(BaseModule):
    """Trains `symbol` with one executor for each of the devices in `context`.

    `symbol` is ours, real MXNet's, or the path of a symbol file. For one of real MXNet's, results
    come as real MXNet arrays.

    Or it is a `torch.nn.Module` or a Flax module, whose own weights are the ones that train. Its
    `loss` is "cross_entropy" (with `ignore_label` and `label_smoothing`), "mse", a function of
    outputs and labels, or "model" if it takes the whole batch and returns its own. `loss_weight`
    says what either of the last two is a mean over: "rows", nothing ("sum"), or the number that a
    function gives for the loss's labels or the model's arguments.

    A Gluon `HybridBlock` trains in the same way. Its `loss` may also be a block, such as
    `gluon.loss.L2Loss()`, which gets all outputs and then all labels.

    `context` is one device or a list: as a `Context`, a `torch.device` or its name. "auto" is all
    GPUs, or under torchrun this worker's, or else the CPU.

    A symbol's `engine` is "torch" or "mxnet"; by default, MODTRAIN_ENGINE or else its own. On the
    torch engine, `compile` says whether to use `torch.compile` and CUDA graphs ("auto": where they
    pay), and `precision` what to compute in. Weights stay float32.

    With `sync_batch_norm`, every BatchNorm trains on the statistics of all devices and workers.

    Raises:
        UnsupportedError: the engine lacks an operator of the model, or a feature that is asked for.

    Example:
        >>> points = np.random.default_rng(0).normal(size=(100, 2))
        >>> batches = mx.io.NDArrayIter(points, points.argmax(1), batch_size=16)
        >>> devices = [mx.cpu(0), mx.cpu(1)]
        >>> module = mx.mod.Module(torch.nn.Linear(2, 2), loss="cross_entropy", context=devices)
        >>> history = module.fit(batches, num_epoch=3)
        >>> len(history), module.predict(batches).shape
        (3, (100, 2))
    """

    def __init__(
        self,
        symbol: Any,
        data_names: Sequence[str] | None = ("data",),
        label_names: Sequence[str] | None = ("softmax_label",),
        logger: Any = logging,
        context: Any = _HOST,
        work_load_list: Sequence[float] | None = None,
        fixed_param_names: Sequence[str] | None = None,
        state_names: Sequence[str] | None = None,
        group2ctxs: Any = None,
        compression_params: Any = None,
        *,
        loss: Any = None,
        ignore_label: int | None = None,
        label_smoothing: float = 0.0,
        loss_weight: Any = None,
        engine: str | None = None,
        compile: Compile = "auto",
        precision: Precision = "float32",
        sync_batch_norm: bool = False,
    ) -> None:
        super().__init__(logger)
        arguments.refuse(group2ctxs=group2ctxs, compression_params=compression_params)
        self._context = arguments.contexts(context)
        self._work_load_list = arguments.workload(work_load_list, self._context)
        self._fixed_param_names = arguments.as_names(fixed_param_names)
        has_loss_options = ignore_label is not None or label_smoothing or loss_weight is not None
        precision = _mixed_precision.precision if precision == "float32" else precision  # type: ignore[assignment]
        if is_network(symbol) or isinstance(symbol, Block):
            if state_names or (loss is None and has_loss_options):
                raise ValueError(
                    "state_names needs a symbol, and ignore_label or loss_weight a loss"
                )
            options = ignore_label, label_smoothing, loss_weight
            objective = None if loss is None else LossSpec(loss, *options)
            settings = engine, compile, precision
            if isinstance(symbol, Block):
                names = arguments.as_names(data_names), arguments.as_names(label_names)
                network = _block_engine(symbol, objective, *names, engine, compile, precision)
            else:
                network = create_network_engine(symbol, objective, self._context, *settings)
            data_names = ["batch"] if network.trees.whole else data_names
            network.name_inputs(as_list(data_names), as_list(label_names))
            self._engine: Engine = network
        elif loss is not None or has_loss_options:
            raise ValueError(
                "loss, ignore_label and label_smoothing are for blocks and PyTorch and Flax "
                "models. A symbol ends in its loss, such as "
                "SoftmaxOutput(use_ignore=True, smooth_alpha=0.1)."
            )
        else:
            engine = engine or ("torch" if sync_batch_norm else None)
            self._engine = create_engine(symbol, engine, compile, precision)
            arguments.check_names(
                self._fixed_param_names, self._engine.arg_names, "fixed_param_names"
            )
        if sync_batch_norm and self._engine.name != "torch":
            raise UnsupportedError(
                f"sync_batch_norm needs the torch engine, not {self._engine.name}"
            )
        self._engine.syncs_every_batch_norm = bool(sync_batch_norm)
        self._symbol = self._engine.symbol if isinstance(symbol, Block) else self._engine.graph  # type: ignore[attr-defined]
        self._network = self._engine if isinstance(self._engine, NetworkEngine) else None
        self._names = InputNames(self._engine.arg_names, data_names, label_names, state_names)

        self._exec_group: DataParallelExecutorGroup = None  # type: ignore[assignment]
        self._param_update: ParameterUpdate = None  # type: ignore[assignment]
        self._kvstore: kvstores.KVStore | None = None
        self._unbound_params: list[Mapping[str, Any] | None] = [None, None]
        self._states_to_load: dict[str, Any] | None = None
        self._preload_opt_states: StrPath | None = None
        self._monitor_hooks: list[monitoring.MonitorHook] = []
        self._has_warned_of_padding = self._is_averaged = self._drops_last_layer = False

    @staticmethod
    def load(
        prefix: StrPath, epoch: int, load_optimizer_states: bool = False, **kwargs: Any
    ) -> Module:
        """A module from a checkpoint, yet to be bound. `kwargs` go to the constructor.

        With `load_optimizer_states`, its first optimizer goes on from `prefix-NNNN.states`.
        """
        saved = load_params(prefix, epoch)
        module = Module(f"{prefix}-symbol.json", **kwargs)
        module._unbound_params = list(saved)
        module.params_initialized = True
        if load_optimizer_states:
            path = states_path(prefix, epoch)
            module._states_to_load = read_optimizer_state(path, module._param_names)
        return module

    def save_checkpoint(
        self,
        prefix: StrPath,
        epoch: int,
        save_optimizer_states: bool = False,
        remove_amp_cast: bool = True,
    ) -> None:
        """Write `prefix-symbol.json` and `prefix-NNNN.params`, atomically, for us and for MXNet.

        With `save_optimizer_states`, `prefix-NNNN.states` goes with them.
        """
        values = self.get_params()
        if save_optimizer_states:
            # First, so that a kill never leaves parameters without their states.
            self.save_optimizer_states(states_path(prefix, epoch))
        save_checkpoint(prefix, epoch, self._symbol, *values, remove_amp_cast)

    def save_optimizer_states(self, fname: StrPath) -> None:
        """Write the optimizer's state and its count of updates, atomically and without pickle."""
        archive.write(fname, archive.OPTIMIZER, self._frozen_optimizer_states())

    def load_optimizer_states(self, fname: StrPath) -> None:
        """Go on from a file of `save_optimizer_states`: ours or MXNet's, from any devices."""
        self._require("load_optimizer_states", optimizer=True)
        state = read_optimizer_state(fname, self._param_names)
        with self._in_call():
            self._param_update.load_state_dict(self._exec_group, state)

    def bind(
        self,
        data_shapes: Sequence[Any],
        label_shapes: Sequence[Any] | None = None,
        for_training: bool = True,
        inputs_need_grad: bool = False,
        force_rebind: bool = False,
        shared_module: Module | None = None,
        grad_req: Any = "write",
    ) -> None:
        """Allocate for a global batch of these shapes. A rebind keeps parameters and optimizer.

        With `shared_module`, both modules work on the same parameters and gradients.
        """
        if self._stays_bound(force_rebind):
            return
        if inputs_need_grad and not for_training:
            raise ValueError("inputs_need_grad=True needs for_training=True")
        if shared_module is not None and not (
            shared_module.binded and shared_module.params_initialized
        ):
            raise CallOrderError("shared_module must be bound and have its parameters first")
        # Scripts clear `binded` to bind again.
        holds_params = self._exec_group is not None and self.params_initialized
        donor = shared_module or (self if holds_params else None)
        with self._engine.in_call():
            self._engine.device(self._context[0])
            group = DataParallelExecutorGroup(
                self._engine.model,
                self._context,
                self._work_load_list,
                *self._prepared(data_shapes, label_shapes, for_training),
                self._param_names,
                for_training,
                inputs_need_grad,
                donor._exec_group if donor else None,
                self.logger,
                self._fixed(),
                grad_req,
                self._names.states,
                label_names=self._names.labels,
                engine=self._engine,
            )
            if donor is None and self.params_initialized:
                args, aux = params.by_name(self._engine, *self._unbound_params)
                self._warn_of_extras(args, self._drops_last_layer)
                if self._drops_last_layer:
                    args, aux = params.without_last_layer(group, DEFAULT_INITIALIZER, args, aux)
                params.assign(group, None, args, aux, allow_missing=False)

        group.hooks = self._monitor_hooks
        self._exec_group, self._unbound_params = group, [None, None]
        self.binded, self.for_training, self.inputs_need_grad = True, for_training, inputs_need_grad
        self.params_initialized |= donor is not None
        if donor is not None and donor.optimizer_initialized:
            self.borrow_optimizer(donor)

    def reshape(
        self, data_shapes: Sequence[Any], label_shapes: Sequence[Any] | None = None
    ) -> None:
        """Bind for other shapes. `forward` does so by itself when a batch calls for it."""
        self._require("reshape")
        self._exec_group.reshape(*self._matched(data_shapes, label_shapes, self.for_training))

    def init_params(
        self,
        initializer: Any = DEFAULT_INITIALIZER,
        arg_params: Mapping[str, Any] | None = None,
        aux_params: Mapping[str, Any] | None = None,
        allow_missing: bool = False,
        force_init: bool = False,
        allow_extra: bool = False,
        *,
        drop_last_layer: bool = False,
    ) -> None:
        """Take values from `arg_params` and `aux_params`, and from `initializer` in their absence.

        As in MXNet, values that the model has no use for are passed over. So are those for its last
        layer, with `drop_last_layer`. The default initializer leaves a network's own values alone.
        """
        if not self._may_assign("init_params", force_init):
            return
        with self._in_call():
            group, values = self._exec_group, params.by_name(self._engine, arg_params, aux_params)
            if not allow_extra:
                self._warn_of_extras(values[0], drop_last_layer)
            if drop_last_layer:
                values = params.without_last_layer(group, initializer, *values)
            params.assign(group, initializer, *values, allow_missing)
        self.params_initialized = True

    def set_params(
        self,
        arg_params: Mapping[str, Any] | None,
        aux_params: Mapping[str, Any] | None,
        allow_missing: bool = False,
        force_init: bool = True,
        allow_extra: bool = False,
        *,
        drop_last_layer: bool = False,
    ) -> None:
        """Assign parameters and auxiliary states: all of them or, if one does not fit, none.

        With `allow_missing`, a misspelt name would go unnoticed, so it then takes `allow_extra`.
        With `drop_last_layer`, that layer keeps its values, or gets the default initializer's.
        """
        if not self._may_assign("set_params", force_init):
            return
        with self._in_call():
            group, values = self._exec_group, params.by_name(self._engine, arg_params, aux_params)
            if not (allow_extra or allow_missing):
                self._warn_of_extras(values[0], drop_last_layer)
            if drop_last_layer:
                initializer = None if self.params_initialized else DEFAULT_INITIALIZER
                values = params.without_last_layer(group, initializer, *values)
            if allow_missing:
                params.assign_some(group, *values, allow_extra)
                self.params_initialized = True
            else:
                super().set_params(*values, False, force_init, allow_extra=True)

    def load_params(
        self, fname: StrPath, *, averaged: bool = NOT_GIVEN, drop_last_layer: bool = False
    ) -> None:
        if self.binded:
            super().load_params(fname, averaged=averaged, drop_last_layer=drop_last_layer)
            return
        values: list[Any] = list(read_params(fname, averaged=averaged))
        if (network := self._network) is not None and network.has_values:
            with network.in_call():
                if params.give_to_model(network, *values, drop_last_layer):  # type: ignore[call-arg]
                    values = [None, None]
        self._unbound_params = values
        self.params_initialized, self._drops_last_layer = True, drop_last_layer
        self._classes = None if drop_last_layer else read_classes(fname)

    def get_params(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Copies of the parameters, and of the auxiliary states averaged over the devices."""
        network, is_unbound = self._network, self._exec_group is None
        with self._engine.in_call():
            if is_unbound and network and network.has_values and not any(self._unbound_params):
                values = list(map(network.as_mxnet_has, network.own_values()))
            elif is_unbound and self.params_initialized:
                values = [
                    {name: as_tensor(value).clone() for name, value in (each or {}).items()}
                    for each in self._unbound_params
                ]
            else:
                self._require("get_params", params=True)
                values = list(self._exec_group.read_params())
        args, aux = ({n: self._engine.result(t, _HOST) for n, t in each.items()} for each in values)
        return args, aux

    def get_variables(self) -> Any:
        """`get_params` of a Flax model as its own tree: Linen's variables, or an `nnx.State`."""
        if self._network is None:
            raise TypeError("get_variables() is for Flax models; a symbol has get_params()")
        self._require("get_params", params=True)
        with self._engine.in_call():
            return self._network.variables(*self._exec_group.read_params())

    def init_optimizer(
        self,
        kvstore: Any = "local",
        optimizer: Any = DEFAULT_OPTIMIZER,
        optimizer_params: Any = DEFAULT_OPTIMIZER_PARAMS,
        force_init: bool = False,
        *,
        accumulate: int = 1,
        clip_norm: float | None = None,
        ema: float | None = None,
    ) -> None:
        """Start an optimizer. One given by name averages gradients over the rows of a step.

        Args:
            kvstore: with "dist_sync", all workers call this, and start from rank 0's parameters.
            accumulate: `update` adds up this many batches' gradients before it takes a step.
            clip_norm: shrink the rescaled gradient, taken as one vector, to at most this length.
            ema: keep a moving average of the weights with this decay; see `averaged`.
        """
        self._require("init_optimizer", params=True)
        if self.optimizer_initialized and not force_init:
            self.logger.warning("optimizer already initialized, ignoring init_optimizer()")
            return
        options = UpdateOptions(accumulate, **given(clip_norm=clip_norm, ema=ema))
        kvstore, optimizer = unwrapped(kvstore, optimizer)
        store, group = kvstores.as_kvstore(kvstore), self._exec_group
        if self._preload_opt_states is not None:
            self._states_to_load = read_optimizer_state(self._preload_opt_states, self._param_names)
            self._preload_opt_states = None
        with self._in_call():
            update = ParameterUpdate(optimizer, optimizer_params, group, store._workers, options)
            if self._states_to_load is not None:
                update.load_state_dict(group, self._states_to_load)
        self._param_update, self._kvstore, self._states_to_load = update, store, None
        self.optimizer_initialized = True

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Within `with`, the parameters are their moving average: to score, predict or save."""
        self._require("averaged", optimizer=True)
        if not self._param_update.options.ema:
            raise CallOrderError("pass ema= to fit() or init_optimizer() before averaged()")
        was_averaged, self._is_averaged = self._is_averaged, True
        try:
            model = self._exec_group
            # As in a validation, all devices have the same statistics.
            with (
                self._param_update.average.applied(model),
                model.weights.aux_averaged(SINGLE_PROCESS),
            ):
                yield
        finally:
            self._is_averaged = was_averaged

    def borrow_optimizer(self, shared_module: Module) -> None:
        """Use the optimizer of a module whose parameters this one shares."""
        shared_module._require("borrow_optimizer", optimizer=True)
        self._param_update, self._kvstore = shared_module._param_update, shared_module._kvstore
        self.optimizer_initialized = True

    def forward(self, data_batch: Any, is_train: bool | None = None) -> None:
        """Run one batch, or a list with one for each device. Its rows run as given, padding too."""
        self._require("forward", params=True)
        workers = self._param_update.process_group if self.optimizer_initialized else SINGLE_PROCESS
        self._exec_group.workers = self._engine.shard_workers or workers
        # A GPU's generator has the rank in its seed. The CPU's also shuffles, alike on all workers.
        draws_apart = workers.size > 1 and self._context[0].device_type != "gpu"
        with random.apart(workers.rank) if draws_apart else _AS_IT_IS:
            self._exec_group.forward(data_batch, is_train)
        if not (self.for_training if is_train is None else is_train):
            self._engine.end_step()

    def backward(self, out_grads: Any = None) -> None:
        """Compute gradients. Outputs that are not losses need theirs in `out_grads`."""
        self._require("backward", params=True)
        self._exec_group.backward(out_grads)
        if not self.optimizer_initialized:
            self._engine.end_step()

    def update(self) -> None:
        """All-reduce the gradients over devices and workers, and step unless still accumulating."""
        self._require("update", params=True, optimizer=True)
        if not self.for_training:
            raise CallOrderError("update() needs a module bound with for_training=True")
        if self._is_averaged:
            raise CallOrderError("update() would be undone at the end of `with module.averaged()`")
        with self._engine.stepping(True):
            self._param_update.step(self._exec_group)
        self._engine.end_step()

    def get_outputs(self, merge_multi_context: bool = True) -> list[Any]:
        """Copies of the last outputs: merged, or for each output a list of one a device."""
        self._require("get_outputs", params=True)
        self._engine.end_step()
        return self._exec_group.get_outputs(merge_multi_context)

    def get_input_grads(self, merge_multi_context: bool = True) -> list[Any]:
        """Copies of the gradients of the data, arranged as in `get_outputs`."""
        self._require("get_input_grads", params=True)
        self._engine.end_step()
        return self._exec_group.get_input_grads(merge_multi_context)

    def update_metric(self, eval_metric: Any, labels: Any, pre_sliced: bool = False) -> None:
        """Add the last outputs to a metric. With `pre_sliced`, `labels` has a list a device."""
        self._require("update_metric", params=True)
        with self._engine.measuring():
            self._exec_group.update_metric(eval_metric, labels, pre_sliced)

    def get_states(self, merge_multi_context: bool = True) -> list[Any]:
        """Copies of the inputs in `state_names`, arranged as in `get_outputs`."""
        self._require("get_states", params=True)
        return self._exec_group.get_states(merge_multi_context)

    def set_states(self, states: Sequence[Any] | None = None, value: float | None = None) -> None:
        """Assign those inputs, in either arrangement, or fill them with one `value`."""
        self._require("set_states", params=True)
        self._exec_group.set_states(states, value)

    def install_monitor(self, mon: Any) -> None:
        """Have a `Monitor` watch every device, now and after any rebind."""
        self._require("install_monitor")
        monitoring.install(mon, self._monitor_hooks, lambda: self._exec_group)

    def summary(
        self, data_shapes: Sequence[Any] | None = None, label_shapes: Sequence[Any] | None = None
    ) -> Summary:
        """Print and return the table of layers, for these shapes or else for the bound ones."""
        if data_shapes is None:
            if not self.binded:
                raise CallOrderError("call bind() before summary(), or pass it data_shapes")
            data_shapes, label_shapes = self.data_shapes, self.label_shapes
        with self._engine.in_call():
            match = self._matched if self.binded else self._prepared
            data, labels = match(data_shapes, label_shapes, False)
            shapes = {d.name: d.shape for d in (*data, *labels) if d.name in self._engine.arg_names}
            fixed = self._fixed()
            if self.binded and self.for_training:
                fixed = [name for name, req in self._exec_group.grad_req.items() if req == "null"]
            summary = self._engine.summarise(shapes, self._param_names, fixed)
        print(summary)
        return summary

    @property
    def data_names(self) -> list[str]:
        return self._names.data

    @property
    def label_names(self) -> list[str]:
        """The names of the inputs that are labels."""
        return self._names.labels

    @property
    def output_names(self) -> list[str]:
        return self._engine.output_names

    @property
    def data_shapes(self) -> list[DataDesc]:
        self._require("data_shapes")
        return self._exec_group.data_shapes

    @property
    def label_shapes(self) -> list[DataDesc] | None:
        self._require("label_shapes")
        return self._exec_group.label_shapes

    @property
    def output_shapes(self) -> list[tuple[str, tuple[int, ...]]]:
        self._require("output_shapes")
        return self._exec_group.get_output_shapes()

    @property
    def execution_mode(self) -> ExecutionMode:
        """How the last pass ran, and why not faster: on the first device that had rows."""
        self._require("execution_mode")
        return next(iter(self._exec_group.split.executors.values())).execution_mode

    # Names that are private in MXNet's modules, and that scripts use all the same.

    _data_names = _Derived(lambda module: module.data_names)
    _label_names = _Derived(lambda module: module.label_names)
    _output_names = _Derived(lambda module: module.output_names)
    _state_names = _Derived(lambda module: module._names.states)
    _data_shapes = _Derived(lambda module: module.data_shapes if module.binded else None)
    _label_shapes = _Derived(lambda module: module.label_shapes if module.binded else None)

    _params_dirty = False

    @property
    def _param_names(self) -> list[str]:
        return self._names.params

    @property
    def _aux_names(self) -> list[str]:
        return self._engine.aux_names

    @property
    def _optimizer(self) -> Any:
        return self._param_update.optimizer if self.optimizer_initialized else None

    @property
    def _arg_params(self) -> Mapping[str, Any] | None:
        if not self.binded:
            return self._unbound_params[0]
        arrays = self._exec_group.execs[0].arg_dict
        return {name: arrays[name] for name in self._param_names}

    @_arg_params.setter
    def _arg_params(self, values: Mapping[str, Any]) -> None:
        if self.binded:
            self._exec_group.set_params(values, None, allow_extra=True)
        else:
            self._unbound_params[0] = values

    @property
    def _aux_params(self) -> Mapping[str, Any] | None:
        return self._exec_group.execs[0].aux_dict if self.binded else self._unbound_params[1]

    @_aux_params.setter
    def _aux_params(self, values: Mapping[str, Any]) -> None:
        if self.binded:
            self._exec_group.set_params({}, values, allow_extra=True)
        else:
            self._unbound_params[1] = values

    def _sync_params_from_devices(self) -> None:
        """There is nothing to fetch, as `_arg_params` and `_aux_params` are live."""

    def _reset_bind(self) -> None:
        self.binded = False

    # What the loops ask, as `BaseModule` describes it.

    def _inputs(self) -> InputSpec:
        if self.binded:
            return self._exec_group.inputs
        return InputSpec(tuple(self._names.data), tuple(self._names.labels), {}, self._engine.trees)

    def _describe(self, source: Any, first: Any) -> tuple[list[DataDesc], list[DataDesc]]:
        self._note_names(source)
        return super()._describe(source, first)

    def _start_reading(self, source: Any, first: Any) -> None:
        self._note_names(source)
        if not self.binded:
            data, labels = self._describe(source, first)
            self.bind(data, labels or None, for_training=False)

    def _require_model(self, action: str) -> None:
        # A network that has its weights is bound to the first batch.
        has_weights = self._network and (self._network.has_values or self.params_initialized)
        if self.binded or not has_weights:
            super()._require_model(action)

    def _bind_to_train(self, data: list[DataDesc], labels: list[DataDesc], force: bool) -> None:
        if self.binded:
            is_refrozen = self._fixed() != self._exec_group.fixed_param_names
            force = force or not self.for_training or is_refrozen
        if force or not self.binded:
            super()._bind_to_train(data, labels, force)
        elif not self._exec_group.row_flow.fixed_size:
            self.reshape(data, labels)

    def _retune_optimizer(
        self, kvstore: Any, optimizer: Any, settings: Any, **options: Any
    ) -> None:
        store = kvstores.as_kvstore(self._kvstore if kvstore is DEFAULT_KVSTORE else kvstore)
        with self._in_call():
            self._param_update = self._param_update.reconfigured(
                optimizer, settings, self._exec_group, store._workers, options
            )
        self._kvstore = store

    def _model_parts(self) -> list[ModelPart]:
        return [ModelPart(self._exec_group, self._param_update, self.averaged)]

    @property
    def _shard_workers(self) -> ProcessGroup | None:
        return self._engine.shard_workers

    def _sole_reader(self) -> DataParallel | None:
        if not self.binded:
            return None
        steps = self.prepare, self.forward_backward, self.forward, self.update_metric
        return self._exec_group if are_built_in(*steps, self._exec_group.forward) else None

    def _fused_train_step(self, data_batch: Any) -> bool:
        group, update = self._exec_group, self._param_update
        step, is_early = (
            self._engine.fused_train_step(update.updater),
            update.takes_gradients_early(group),
        )
        if (step is None and not is_early) or not self._is_unwatched():
            return False
        if step is not None and update.is_optimizer_alone(group) and group.only_writes_gradients:
            # Until it returns, the old weights are gone and the new ones not yet kept.
            with self._engine.stepping(True), Uninterrupted():
                group.run_fused(data_batch, step)
            return True
        if is_early:
            self.forward(data_batch, is_train=True)
            group.backward(sinks=update.sinks)
            self.update()
        return is_early

    def _as_one_launch(self) -> AbstractContextManager[None]:
        group = self._exec_group
        if len(group.execs) > 1 or not group.execs[0].is_short:
            return _AS_IT_IS
        is_plain = self._param_update.is_optimizer_alone(group) and are_built_in(self.update_metric)
        return group.replicas[0].launches if is_plain and self._is_unwatched() else _AS_IT_IS

    def _is_unwatched(self) -> bool:
        """Whether no code of a script's can look at a step between its passes and its update."""
        group = self._exec_group
        has_live_arrays = any(replica.has_live_arrays for replica in group.replicas)
        is_watched = has_live_arrays or group.hooks or self.inputs_need_grad or self._is_averaged
        steps = self.forward_backward, self.forward, self.backward, self.update
        return not is_watched and are_built_in(*steps, group.forward, group.backward)

    @contextmanager
    def _in_call(self, training: bool | None = None) -> Iterator[None]:
        with self._engine.in_call(training):
            with self._engine.stepping() if self.binded else _AS_IT_IS:
                self._engine.wait()
            yield

    def _named_arrays(self, *, on_host: bool = True) -> tuple[Tensors, Tensors]:
        if are_built_in(self.get_params):
            return self._exec_group.named_arrays(on_host=on_host)
        return super()._named_arrays()

    def _description(self) -> dict[str, Any]:
        graph = {} if self._symbol is None else {"symbol": self._symbol.tojson()}
        inputs = {"data_names": list(self.data_names)}
        return super()._description() | inputs | (graph or self._engine.describe())

    def _round_trip_params(self) -> None:
        if self._network is None or not are_built_in(self.get_params, self.set_params):
            super()._round_trip_params()
        else:
            self._exec_group.label_check.settle()

    def _count_loss_parts(self, parts: LossParts) -> None:
        self._exec_group.count_loss_parts(parts)

    @property
    def _own_loss(self) -> LossSpec | None:
        loss = self._network.loss if self._network else None
        return None if loss is None or loss.is_built_in else loss

    @property
    def _is_symbolic(self) -> bool:
        return self._network is None

    def _rows_to_run(self, batch: Batch) -> Batch:
        group = self._exec_group
        if group.row_flow.obstacle is None:
            return batch.without_padding()
        if group.row_flow.fixed_size:
            batch = batch.filled(group.bound_rows)
        if batch.is_padded and not self._has_warned_of_padding:
            self._has_warned_of_padding = True
            warnings.warn(group.row_flow.explain(self.output_names), ModtrainWarning, stacklevel=4)
        return batch

    def _drop_padded_rows(self, outputs: list[Any]) -> list[Any]:
        split = self._exec_group.split
        if not any(split.pads):
            return outputs
        axes = zip(outputs, split.first.output_axes, strict=True)
        return [array_like(out, split.without_padding(as_tensor(out), axis)) for out, axis in axes]

    def _output_axis(self, output: int) -> int:
        axes = self._exec_group.split.first.output_axes
        return axis.axis if output < len(axes) and (axis := axes[output]) else 0

    def _require(self, action: str, *, params: bool = False, optimizer: bool = False) -> None:
        if not (self.binded and self.params_initialized and self.optimizer_initialized):
            # A PyTorch or Flax model has had its own weights since `bind`.
            self.params_initialized |= params and self.binded and self._network is not None
            super()._require(action, params=params, optimizer=optimizer)

    def _frozen_optimizer_states(self) -> Frozen:
        self._require("save_optimizer_states", optimizer=True)
        with self._in_call():
            return freeze(self._param_update.state_dict(self._exec_group))

    def _fixed(self) -> list[str]:
        return self._fixed_param_names + (self._network.untrainable() if self._network else [])

    def _warn_of_extras(self, args: Mapping[str, Any] | None, drops_last_layer: bool) -> None:
        if self._network is not None:
            params.warn_of_extras({*self._param_names, *self._aux_names}, args, drops_last_layer)

    def _note_names(self, source: Any) -> None:
        if (trees := self._engine.trees) is not None and trees.whole:
            trees.source_names = [desc.name for descs in provided_by(source) for desc in descs]

    def _prepared(self, data_shapes: Any, label_shapes: Any, for_training: bool) -> Descs:
        """`_matched`, once a PyTorch or Flax model has seen its inputs, under any names."""
        if (engine := self._network) is not None:
            data, labels = self._as_taken(data_shapes, label_shapes)
            names = _renamed(self._names.data, data), _renamed(self._names.labels, labels)
            engine.name_inputs(*names)
            engine.prepare(*InputNames(engine.arg_names, *names).match(data, labels, True))
            self._names = InputNames(engine.arg_names, *names)
            arguments.check_names(self._fixed_param_names, engine.arg_names, "fixed_param_names")
        return self._matched(data_shapes, label_shapes, for_training)

    def _matched(self, data_shapes: Any, label_shapes: Any, for_training: bool) -> Descs:
        return self._names.match(*self._as_taken(data_shapes, label_shapes), for_training)

    def _as_taken(self, data_shapes: Any, label_shapes: Any) -> Descs:
        """With `loss="model"`, all arrays that a script describes are one input."""
        data, labels = as_descs(data_shapes), as_descs(label_shapes)
        if (trees := self._engine.trees) is None or not trees.whole:
            return data, labels
        dtype = data[0].dtype
        dtype = dtype if TreeType.describes(dtype) else TreeType.named([*data, *labels])
        rows = count_rows({data[0].name: data[0].shape}, InputSpec.described_by(data, None))
        return [DataDesc(self._names.data[0], (rows,), dtype)], labels


def _block_engine(
    block: Block,
    loss: LossSpec | None,
    data_names: list[str],
    label_names: list[str],
    engine: str | None,
    compile: Compile,
    precision: Precision,
) -> NetworkEngine:
    from ..gluon.block_engine import BlockEngine

    check_options(compile, precision)
    if engine not in (None, "torch"):
        raise ValueError(f"a Gluon block runs on engine='torch', not on {engine!r}")
    return BlockEngine(block, loss, data_names, label_names, compile, precision)


def _renamed(names: list[str], descs: Sequence[DataDesc]) -> list[str]:
    own = [desc.name for desc in descs]
    return own if len(own) == len(names) and set(own).isdisjoint(names) else names
