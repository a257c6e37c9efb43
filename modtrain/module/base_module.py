"""`fit`, `score` and `predict`, written once on the steps that a module provides."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from typing import Any

from .._distributed import SINGLE_PROCESS, ProcessGroup, launch_size
from .._files import StrPath
from .._validation import as_list, given
from ..batch.concat import concatenate_outputs
from ..batch.data_batch import DataBatch, DataDesc
from ..batch.normalise import Batch, InputSpec, as_descs, is_array, provided_by, read_batch
from ..batch.rows import describe_source
from ..callback import BatchEndParam, Run  # noqa: F401  (scripts import it from here)
from ..callback.base import Record, sort_callbacks
from ..checkpoint import read_params, write_params
from ..checkpoint.params import NOT_GIVEN, read_classes
from ..engine.losses import LossSpec
from ..errors import CallOrderError, ModtrainWarning
from ..io.adapters.epoch_iterator import one_epoch
from ..kvstore import as_kvstore
from ..metric.loss_parts import LossParts
from ..metric.shards import as_metric, has_fixed_names
from ..ndarray.interop import as_tensor
from ..optimizer.distributed import unwrapped
from ..parallel.data_parallel import DataParallel
from ..parallel.optimizer_config import (
    DEFAULT_KVSTORE,
    DEFAULT_OPTIMIZER,
    DEFAULT_OPTIMIZER_PARAMS,
    Default,
)
from ..parallel.scatter_gather import Tensors
from ..training.checkpointer import Checkpointer
from ..training.classes import classes_of, preparation_of, relabelling
from ..training.data import TrainLoader, read_eval_batches
from ..training.evaluator import Evaluator, evaluate, record_keys, with_parts
from ..training.protocol import ModelPart
from ..training.trainer import Hooks, Trainer
from .arguments import check_length, refuse
from .params import DEFAULT_INITIALIZER

__all__ = ["BaseModule"]

DEFAULT_METRIC = Default("acc")


class BaseModule:
    """Something that can be bound, given parameters, and run forward and backward.

    A subclass provides the steps, from `bind` to `update_metric`. The loops go through those, so
    an override is obeyed.
    """

    _source_inputs = InputSpec(("data",), ("softmax_label",))
    """Those of the last iterator, for a subclass that does not name its own."""

    _classes: list[str] | None = None
    """The names of those that the parameters have learnt, by label."""

    _preparation: dict[str, Any] | None = None
    """How the images of the last `fit` were prepared."""

    def __init__(self, logger: Any = logging) -> None:
        self.logger = logger
        self.binded = False
        self.for_training = False
        self.inputs_need_grad = False
        self.params_initialized = False
        self.optimizer_initialized = False
        self._symbol: Any = None

    def fit(
        self,
        train_data: Any,
        eval_data: Any = None,
        eval_metric: Any = DEFAULT_METRIC,
        epoch_end_callback: Any = None,
        batch_end_callback: Any = None,
        kvstore: Any = DEFAULT_KVSTORE,
        optimizer: Any = DEFAULT_OPTIMIZER,
        optimizer_params: Any = DEFAULT_OPTIMIZER_PARAMS,
        eval_end_callback: Any = None,
        eval_batch_end_callback: Any = None,
        initializer: Any = DEFAULT_INITIALIZER,
        arg_params: Mapping[str, Any] | None = None,
        aux_params: Mapping[str, Any] | None = None,
        allow_missing: bool = False,
        force_rebind: bool = False,
        force_init: bool = False,
        begin_epoch: int = 0,
        num_epoch: int | None = None,
        validation_metric: Any = None,
        monitor: Any = None,
        sparse_row_id_fn: Any = None,
        *,
        callbacks: Any = (),
        max_steps: int | None = None,
        eval_every: int | None = None,
        eval_batches: int | None = None,
        accumulate: int | None = None,
        clip_norm: float | None = None,
        ema: float | None = None,
        drop_last_layer: bool = False,
    ) -> list[Record]:
        """Train on each sample of `train_data` once an epoch, from `begin_epoch` to `num_epoch`.

        It binds, and initialises parameters and optimizer, where that has not been done. In a
        later call the optimizer takes the settings that are passed, and keeps the rest.

        Args:
            train_data: a `DataIter`, a DALI iterator, a `DataLoader`, or a list of batches.
            eval_data: the same, to validate on. Named classes are matched with `train_data`'s.
            eval_metric: by default the accuracy, or with `loss="model"`, that loss.
            epoch_end_callback: functions of (epoch, symbol, arg_params, aux_params).
            batch_end_callback: functions of a `BatchEndParam`.
            kvstore: "local", or "dist_sync" to sum the gradients of all workers.
            optimizer: a name, an `Optimizer`, or one of PyTorch's or Optax's.
            optimizer_params: the arguments for a name.
            eval_end_callback, eval_batch_end_callback: those of `score`, for each validation.
            initializer: fills the parameters that have no values.
            arg_params, aux_params: the values to start from.
            allow_missing: whether `initializer` fills what those lack.
            force_rebind, force_init: bind, or initialise, even if that has been done.
            begin_epoch, num_epoch: the first epoch's number, and the one after the last.
            validation_metric: by default, `eval_metric`.
            monitor: a `Monitor`.
            sparse_row_id_fn: must be None.
            callbacks: `Callback`s, and functions of a `BatchEndParam`.
            max_steps: stop after this many updates. `num_epoch` may then be left out.
            eval_every: validate after this many updates and at the end, not after each epoch.
            eval_batches: validate on at most this many batches.
            accumulate, clip_norm, ema: as in `Module.init_optimizer`.
            drop_last_layer: take all of `arg_params` and `aux_params` but the last layer's.

        Returns:
            The history: a dict for each epoch, and for each validation within one.

        Raises:
            ShapeError: a batch does not fit the model, or its shards do not fit each other.
            LabelError: a label is missing or out of range, or `eval_data` has an unknown class.
        """
        scope = dict(locals())
        refuse(sparse_row_id_fn=sparse_row_id_fn)
        check_length(num_epoch, max_steps)
        if eval_every and eval_data is train_data and hasattr(train_data, "next"):
            raise ValueError("with eval_every, eval_data needs an iterator of its own")
        relabelling(eval_data, classes := classes_of(train_data))  # An error comes before an epoch.
        self._classes = classes
        self._preparation = preparation_of(train_data if eval_data is None else eval_data)
        kvstore, optimizer = unwrapped(kvstore, optimizer)
        if kvstore is DEFAULT_KVSTORE and self._shard_workers is not None:
            kvstore = "dist_sync"
        # Horovod's scripts pass None, and may have given their optimizer to `init_optimizer`.
        if kvstore is None and optimizer is DEFAULT_OPTIMIZER and self._workers.size > 1:
            kvstore = DEFAULT_KVSTORE
        is_given = kvstore is not DEFAULT_KVSTORE
        process_group = as_kvstore(kvstore)._workers if is_given else self._workers
        if not is_given and process_group.size < launch_size():
            warnings.warn(
                f"this is one of {launch_size()} workers, but fit was given no kvstore, so each "
                "trains a model of its own. Pass kvstore='dist_sync', or 'local' if that is meant.",
                ModtrainWarning,
                stacklevel=2,
            )
        if eval_metric is DEFAULT_METRIC and self._own_loss and self._own_loss.is_models_own:
            eval_metric = "loss"
        metric = scope["eval_metric"] = as_metric(eval_metric)
        evaluator = Evaluator(
            eval_data,
            as_metric(eval_metric if validation_metric is None else validation_metric),
            process_group,
            every=eval_every,
            batches=eval_batches,
            batch_end_callback=eval_batch_end_callback,
            end_callback=eval_end_callback,
        )
        run = Run(self, metric, begin_epoch, num_epoch=num_epoch, max_steps=max_steps)
        run.rank, run.num_workers = process_group.rank, process_group.size
        run.metric_keys = record_keys(metric, evaluator.is_wanted and evaluator.metric)
        metrics = metric, evaluator.metric
        run._has_all_keys = self._own_loss is None and all(map(has_fixed_names, metrics))
        callbacks, functions = sort_callbacks(as_list(callbacks))
        for callback in callbacks:
            callback.reset(run)

        with ExitStack() as stack:
            checkpointer = Checkpointer(run, process_group, callbacks, stack)
            loader = TrainLoader(train_data, run, process_group, checkpointer.saved_loaders())
            stack.enter_context(self._in_call())
            self._bind_to_train(*loader.shapes(), force_rebind)
            if monitor is not None:
                self.install_monitor(monitor)
            if force_init or arg_params or aux_params or not self.params_initialized:
                self.init_params(
                    initializer=initializer,
                    arg_params=arg_params,
                    aux_params=aux_params,
                    allow_missing=allow_missing,
                    force_init=force_init,
                    **given(drop_last_layer=drop_last_layer or None),
                )
            options = given(accumulate=accumulate, clip_norm=clip_norm, ema=ema)
            is_tuned = (
                optimizer is not DEFAULT_OPTIMIZER
                or optimizer_params is not DEFAULT_OPTIMIZER_PARAMS
            )
            if not self.optimizer_initialized:
                self.init_optimizer(
                    kvstore=kvstore,
                    optimizer=optimizer,
                    optimizer_params=optimizer_params,
                    **options,
                )
            elif is_tuned or options or process_group is not self._workers:
                self._retune_optimizer(kvstore, optimizer, optimizer_params, **options)

            batch_end = as_list(batch_end_callback) + functions
            hooks = Hooks(callbacks, batch_end, as_list(epoch_end_callback), monitor, scope)
            Trainer(run, process_group, loader, evaluator, checkpointer, hooks).train()
        return run.history

    def score(
        self,
        eval_data: Any,
        eval_metric: Any,
        num_batch: int | None = None,
        batch_end_callback: Any = None,
        score_end_callback: Any = None,
        reset: bool = True,
        epoch: int = 0,
        sparse_row_id_fn: Any = None,
        *,
        across_workers: bool = False,
    ) -> list[tuple[str, float]]:
        """The (name, value) pairs of `eval_metric` over `eval_data`, each sample counted once.

        With `across_workers`, all workers call it, and it covers the data of all.

        Args:
            eval_data: any source of batches. Named classes are matched with the training's.
            eval_metric: a metric, its name, or a list of those.
            num_batch: at most this many batches.
            batch_end_callback, score_end_callback: functions of a `BatchEndParam`.
            reset: whether `eval_data` starts over first.
            epoch: the number that the callbacks are given.
            sparse_row_id_fn: must be None.

        Raises:
            CallOrderError: the module has no parameters yet.
            LabelError: a label is out of range, or `eval_data` has an unknown class.
        """
        scope = dict(locals())
        refuse(sparse_row_id_fn=sparse_row_id_fn)
        self._require_model("score")
        metric = scope["eval_metric"] = as_metric(eval_metric)
        with self._in_call(training=False):
            parts = evaluate(
                self,
                eval_data,
                metric,
                limit=num_batch,
                reset=reset,
                epoch=epoch,
                across_workers=across_workers,
                batch_end=as_list(batch_end_callback),
                end=as_list(score_end_callback),
                scope=scope,
            )
        return with_parts(metric.get_name_value(), parts)

    def iter_predict(
        self,
        eval_data: Any,
        num_batch: int | None = None,
        reset: bool = True,
        sparse_row_id_fn: Any = None,
    ) -> Iterator[tuple[list[Any], int, Any]]:
        """Yield (outputs, batch number, batch) for each batch. The outputs have no padding."""
        refuse(sparse_row_id_fn=sparse_row_id_fn)
        self._require_model("predict")
        fetch = partial(one_epoch, eval_data, reset=reset, limit=num_batch)
        batches = read_eval_batches(self, eval_data, fetch, SINGLE_PROCESS, labels_optional=True)
        try:
            for nbatch, batch in enumerate(batches):
                assert batch is not None  # A lone process never waits for others.
                self.forward(batch.source, is_train=False)
                yield self._drop_padded_rows(self.get_outputs()), nbatch, batch.source
        finally:
            # The script's own code runs between the batches, so the call cannot span them.
            with self._in_call():
                pass

    def predict(
        self,
        eval_data: Any,
        num_batch: int | None = None,
        merge_batches: bool = True,
        reset: bool = True,
        always_output_list: bool = False,
        sparse_row_id_fn: Any = None,
    ) -> Any:
        """The outputs for every sample of `eval_data`, in order; or of one array, taken as a batch.

        Each output is joined along its batch axis, and a lone one is returned bare unless
        `always_output_list`. One whose length varies, or that a model gives as a list, is a list
        with an entry for each sample. Without `merge_batches`, it is a list of outputs for each
        batch.

        Args:
            eval_data: any source of batches, with labels or without; or one array.
            num_batch: at most this many batches.
            reset: whether `eval_data` starts over first.
            sparse_row_id_fn: must be None.

        Raises:
            CallOrderError: the module has no parameters yet.
        """
        if is_array(eval_data) and not hasattr(eval_data, "provide_data"):
            return self.predict([DataBatch([eval_data])], always_output_list=True)[0]
        with self._in_call(training=False):
            passed = self.iter_predict(eval_data, num_batch, reset, sparse_row_id_fn)
            # A subclass may hand out its executor's own arrays, which the next batch overwrites.
            batches = [[output.copy() for output in outputs] for outputs, _, _ in passed]
        if not merge_batches or not batches:
            return batches
        by_output = enumerate(zip(*batches, strict=True))
        merged = [concatenate_outputs(arrays, self._output_axis(i)) for i, arrays in by_output]
        return merged[0] if len(merged) == 1 and not always_output_list else merged

    def forward_backward(self, data_batch: Any) -> None:
        """A training pass: `forward`, then `backward`."""
        self.forward(data_batch, is_train=True)
        self.backward()

    def prepare(self, data_batch: Any, sparse_row_id_fn: Any = None) -> None:
        """Called by the loops with each batch, before it runs."""
        if sparse_row_id_fn is not None:
            refuse(sparse_row_id_fn=sparse_row_id_fn)

    def set_params(
        self,
        arg_params: Mapping[str, Any] | None,
        aux_params: Mapping[str, Any] | None,
        allow_missing: bool = False,
        force_init: bool = True,
        allow_extra: bool = False,
    ) -> None:
        """Assign parameters and auxiliary states."""
        self.init_params(
            initializer=None,
            arg_params=arg_params,
            aux_params=aux_params,
            allow_missing=allow_missing,
            force_init=force_init,
            allow_extra=allow_extra,
        )

    def save_params(self, fname: StrPath) -> None:
        """Write the parameters, atomically, to a file that MXNet reads."""
        write_params(fname, *self.get_params())

    def load_params(
        self, fname: StrPath, *, averaged: bool = NOT_GIVEN, drop_last_layer: bool = False
    ) -> None:
        """Assign the parameters in a file from `save_params`, or in a checkpoint of either kind.

        With `averaged`, it takes the average that a run with `ema` left in its checkpoint. If that
        made it the run's best, leaving the argument out gives a warning. With `drop_last_layer`,
        the model's last layer is not taken from the file, and may differ.
        """
        options = given(drop_last_layer=drop_last_layer or None)
        self.set_params(*read_params(fname, averaged=averaged), **options)
        self._classes = None if drop_last_layer else read_classes(fname)

    @property
    def symbol(self) -> Any:
        """Its graph, if it has one."""
        return self._symbol

    # What a subclass provides.

    @property
    def data_names(self) -> list[str]:
        """The names of the inputs that are data."""
        raise NotImplementedError

    @property
    def output_names(self) -> list[str]:
        """The names of the outputs."""
        raise NotImplementedError

    @property
    def data_shapes(self) -> list[DataDesc]:
        """A `DataDesc` for each data input, over all devices."""
        raise NotImplementedError

    @property
    def label_shapes(self) -> list[DataDesc] | None:
        """A `DataDesc` for each label, or None without labels."""
        raise NotImplementedError

    @property
    def output_shapes(self) -> list[tuple[str, tuple[int, ...]]]:
        """Each output's name and shape, over all devices."""
        raise NotImplementedError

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
        """Allocate for a global batch of these shapes."""
        raise NotImplementedError

    def get_params(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The parameters and the auxiliary states, by name."""
        raise NotImplementedError

    def init_params(
        self,
        initializer: Any = DEFAULT_INITIALIZER,
        arg_params: Mapping[str, Any] | None = None,
        aux_params: Mapping[str, Any] | None = None,
        allow_missing: bool = False,
        force_init: bool = False,
        allow_extra: bool = False,
    ) -> None:
        """Take values from `arg_params` and `aux_params`, and else from `initializer`."""
        raise NotImplementedError

    def init_optimizer(
        self,
        kvstore: Any = "local",
        optimizer: Any = DEFAULT_OPTIMIZER,
        optimizer_params: Any = DEFAULT_OPTIMIZER_PARAMS,
        force_init: bool = False,
    ) -> None:
        """Start the optimizer that `update` steps."""
        raise NotImplementedError

    def forward(self, data_batch: Any, is_train: bool | None = None) -> None:
        """Run one batch, or a list with one for each device."""
        raise NotImplementedError

    def backward(self, out_grads: Any = None) -> None:
        """Compute the gradients of the last forward pass."""
        raise NotImplementedError

    def update(self) -> None:
        """All-reduce the gradients, and step the optimizer."""
        raise NotImplementedError

    def get_outputs(self, merge_multi_context: bool = True) -> list[Any]:
        """The last outputs: joined, or else each as a list with an array for each device."""
        raise NotImplementedError

    def get_input_grads(self, merge_multi_context: bool = True) -> list[Any]:
        """The data's gradients, as `get_outputs` gives outputs. It needs `inputs_need_grad`."""
        raise NotImplementedError

    def update_metric(self, eval_metric: Any, labels: Any, pre_sliced: bool = False) -> None:
        """Add the last outputs to a metric. With `pre_sliced`, `labels` has a list a device."""
        raise NotImplementedError

    def install_monitor(self, mon: Any) -> None:
        """Have a `Monitor` watch the passes."""
        raise NotImplementedError

    # What the loops ask of a module that knows its graph. These answers suit one that does not.

    def _inputs(self) -> InputSpec:
        with suppress(NotImplementedError):
            if self.binded:
                return InputSpec.described_by(
                    as_descs(self.data_shapes), as_descs(self.label_shapes)
                )
            return InputSpec(tuple(self.data_names), tuple(getattr(self, "label_names", ())))
        return self._source_inputs

    def _describe(self, source: Any, first: Any) -> tuple[list[DataDesc], list[DataDesc]]:
        """The data and labels to bind for `source`, whose first batch is `first`."""
        self._note_inputs(source)
        return describe_source(source, first, self._inputs())

    def _note_inputs(self, source: Any) -> None:
        if (provided := provided_by(source))[0]:
            self._source_inputs = InputSpec.described_by(*provided)

    def _read(self, source: Any, *, labels_optional: bool = True) -> Batch:
        """Any kind of batch, matched to the inputs."""
        return read_batch(source, self._inputs(), labels_optional=labels_optional)

    def _bind_to_train(self, data: list[DataDesc], labels: list[DataDesc], force: bool) -> None:
        if force or not self.binded:
            self.bind(
                data_shapes=data, label_shapes=labels or None, for_training=True, force_rebind=force
            )

    def _retune_optimizer(
        self, kvstore: Any, optimizer: Any, settings: Any, **options: Any
    ) -> None:
        self.init_optimizer(kvstore, optimizer, settings, force_init=True, **options)

    def _model_parts(self) -> list[ModelPart]:
        """What holds the parameters and the optimizers, once both are there."""
        return []

    @property
    def _workers(self) -> ProcessGroup:
        parts = self._model_parts() if self.optimizer_initialized else []
        return parts[0].update.process_group if parts else SINGLE_PROCESS

    @property
    def _shard_workers(self) -> ProcessGroup | None:
        """Those over which its model is sharded, if it is."""
        return None

    def _sole_reader(self) -> DataParallel | None:
        """What runs a loop's batches, if no override of a script's gets to see them."""
        return None

    def _fused_train_step(self, data_batch: Any) -> bool:
        """`forward_backward` and `update` as one call, where nobody can tell. False if not done."""
        return False

    def _as_one_launch(self) -> AbstractContextManager[None]:
        """Within `with`, a step's CUDA graphs are launched as one, where nobody can tell."""
        return nullcontext()

    def _in_call(self, training: bool | None = None) -> AbstractContextManager[None]:
        """Within `with`, a user's model lies on the first device, in this mode if one is given."""
        return nullcontext()

    def _start_reading(self, source: Any, first: Any) -> None:
        """A loop has the `first` batch of `source`, and is about to read it."""
        self._note_inputs(source)

    def _require_model(self, action: str) -> None:
        self._require(action, params=True)

    def _named_arrays(self, *, on_host: bool = True) -> tuple[Tensors, Tensors]:
        """`get_params` for reading at once: in their own types, and copied only where need be."""
        args, aux = ({n: as_tensor(a) for n, a in kind.items()} for kind in self.get_params())
        return args, aux

    def _round_trip_params(self) -> None:
        """MXNet's `fit` does this after each epoch, which overrides may count on."""
        self.set_params(*self.get_params())

    def _count_loss_parts(self, parts: LossParts) -> None:
        """Add what the last pass's loss has returned beside its value."""

    @property
    def _own_loss(self) -> LossSpec | None:
        """The loss, if it is the user's or the model's own."""
        return None

    @property
    def _is_symbolic(self) -> bool:
        """Whether it runs what MXNet could, and so has to draw NumPy's numbers as MXNet would."""
        return True

    def _description(self) -> dict[str, Any]:
        """What a checkpoint needs to be used without its script."""
        return {"classes": self._classes, "preparation": self._preparation}

    def _buckets_state_dict(self) -> Any:
        """What a resumed run needs of a `BucketingModule`, beyond its model parts."""

    def _load_buckets_state_dict(self, state: Any) -> None:
        """Take up `_buckets_state_dict`."""

    def _rows_to_run(self, batch: Batch) -> Batch:
        """`batch` less its padding, where the model can run on fewer rows."""
        return batch.without_padding()

    def _drop_padded_rows(self, outputs: list[Any]) -> list[Any]:
        """The last outputs, less the padding that had to run."""
        return outputs

    def _output_axis(self, output: int) -> int:
        """The batch axis of the output at this position."""
        return 0

    def _may_assign(self, action: str, force: bool) -> bool:
        if self.params_initialized and not force:
            message = f"{action}() is ignored: parameters are already set, and force_init=False"
            warnings.warn(message, ModtrainWarning, stacklevel=3)
            return False
        self._require(action)
        return True

    def _stays_bound(self, force_rebind: bool) -> bool:
        if stays := self.binded and not force_rebind:
            self.logger.warning("Already bound, ignoring bind()")
        return stays

    def _require(self, action: str, *, params: bool = False, optimizer: bool = False) -> None:
        if not self.binded:
            raise CallOrderError(f"call bind() before {action}()")
        if params and not self.params_initialized:
            raise CallOrderError(f"call init_params() or set_params() before {action}()")
        if optimizer and not self.optimizer_initialized:
            raise CallOrderError(f"call init_optimizer() before {action}()")
