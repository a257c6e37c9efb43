"""`fit`, `score` and `predict`, written once on the steps that a module provides."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from .._distributed import SINGLE_PROCESS, current_group
from ..batch.normalise import Batch, is_array
from ..callback import BatchEndParam, Run
from ..callback.base import Record, sort_callbacks
from ..io import DataBatch
from ..io.adapters.epoch_iterator import one_epoch
from ..io.pinning import pinned_batches
from ..kvstore import as_kvstore
from ..metric.shards import as_metric
from ..metric.sharing import SharedMetric
from . import loop
from .arguments import as_list, check_length, given, refuse
from .assigning import DEFAULT_INITIALIZER
from .feed import Feed
from .lockstep import in_step, sharing_scores, unless_empty
from .optimizer_choice import DEFAULT_KVSTORE, DEFAULT_OPTIMIZER, DEFAULT_OPTIMIZER_PARAMS
from .saving import Saving
from .steps import Steps
from .training import Hooks, Training
from .validation import Validation

__all__ = ["BaseModule"]


class BaseModule(Steps):
    """Something that can be bound, given parameters, and run forward and backward.

    A subclass provides the steps, from `bind` to `update_metric`. The loops call nothing else, so
    an override is obeyed, and a hand-written loop over the same steps is as fast.
    """

    def fit(
        self,
        train_data: Any,
        eval_data: Any = None,
        eval_metric: Any = "acc",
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
            callbacks: `Callback`s, and functions of a `BatchEndParam`.
            max_steps: stop after this many updates. `num_epoch` may then be left out.
            eval_every: validate after this many updates and at the end, not after each epoch.
            eval_batches: validate on at most this many batches.
            accumulate, clip_norm, ema: as in `Module.init_optimizer`.
            drop_last_layer: take all of `arg_params` and `aux_params` but the last layer's.

        Returns:
            The history: a dict for each epoch, and for each validation within one.
        """
        scope = dict(locals())
        refuse(sparse_row_id_fn=sparse_row_id_fn)
        check_length(num_epoch, max_steps)
        if eval_every and eval_data is train_data and hasattr(train_data, "next"):
            raise ValueError("with eval_every, eval_data needs an iterator of its own")
        workers = self._workers if kvstore is DEFAULT_KVSTORE else as_kvstore(kvstore)._workers
        metric = scope["eval_metric"] = as_metric(eval_metric)
        validation = Validation(
            eval_data,
            as_metric(eval_metric if validation_metric is None else validation_metric),
            workers,
            every=eval_every,
            batches=eval_batches,
            batch_end_callback=eval_batch_end_callback,
            end_callback=eval_end_callback,
        )
        run = Run(self, metric, begin_epoch, num_epoch=num_epoch, max_steps=max_steps)
        run.rank, run.num_workers = workers.rank, workers.size
        run.metric_keys = loop.record_keys(metric, validation.is_wanted and validation.metric)
        callbacks, functions = sort_callbacks(as_list(callbacks))
        for callback in callbacks:
            callback.reset(run)

        saving = Saving(run, workers, callbacks)
        feed = Feed(train_data, run, workers, saving.saved_feeds())
        self._bind_to_train(*feed.shapes(self._describe), force_rebind)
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
            optimizer is not DEFAULT_OPTIMIZER or optimizer_params is not DEFAULT_OPTIMIZER_PARAMS
        )
        if not self.optimizer_initialized:
            self.init_optimizer(
                kvstore=kvstore, optimizer=optimizer, optimizer_params=optimizer_params, **options
            )
        elif is_tuned or options or workers is not self._workers:
            self._retune_optimizer(kvstore, optimizer, optimizer_params, **options)

        batch_end = as_list(batch_end_callback) + functions
        hooks = Hooks(callbacks, batch_end, as_list(epoch_end_callback), monitor, scope)
        Training(run, workers, feed, validation, saving, hooks).train()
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
        """
        refuse(sparse_row_id_fn=sparse_row_id_fn)
        self._require("score", params=True)
        # A callback's own call of `score` is local again.
        with sharing_scores(False) as is_shared:
            workers = (
                current_group()
                if across_workers
                else self._workers
                if is_shared
                else SINGLE_PROCESS
            )
            eval_metric = as_metric(eval_metric)
            eval_metric.reset()
            shared = SharedMetric(eval_metric, workers)
            nbatch = 0
            source = unless_empty(
                partial(one_epoch, eval_data, reset=reset, limit=num_batch), workers
            )
            unseen = eval_data if loop.are_built_in(as_list(batch_end_callback)) else None
            batches = self._batches(source, labels_optional=False, take_over=unseen)
            for batch, _ in in_step(batches, workers):
                eval_batch = batch and batch.source
                if batch is not None:
                    self.forward(eval_batch, is_train=False)
                    self.update_metric(shared.stand_in, batch.labels, **loop.label_arguments(batch))
                shared.exchange()
                for callback in as_list(batch_end_callback):
                    callback(BatchEndParam(epoch, nbatch, eval_metric, locals()))
                nbatch += 1
            shared.pool()
            for callback in as_list(score_end_callback):
                callback(BatchEndParam(epoch, nbatch, eval_metric, locals()))
        return eval_metric.get_name_value()

    def iter_predict(
        self,
        eval_data: Any,
        num_batch: int | None = None,
        reset: bool = True,
        sparse_row_id_fn: Any = None,
    ) -> Iterator[tuple[list[Any], int, Any]]:
        """Yield (outputs, batch number, batch) for each batch. The outputs have no padding."""
        refuse(sparse_row_id_fn=sparse_row_id_fn)
        self._require("predict", params=True)
        source = one_epoch(eval_data, reset=reset, limit=num_batch)
        for nbatch, batch in enumerate(self._batches(source, labels_optional=True)):
            self.forward(batch.source, is_train=False)
            yield self._drop_padded_rows(self.get_outputs()), nbatch, batch.source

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
        `always_output_list`. Without `merge_batches`, it is a list of outputs for each batch.
        """
        if is_array(eval_data) and not hasattr(eval_data, "provide_data"):
            return self.predict([DataBatch([eval_data])], always_output_list=True)[0]
        passed = self.iter_predict(eval_data, num_batch, reset, sparse_row_id_fn)
        # A subclass may hand out its executor's own arrays, which the next batch overwrites.
        batches = [[output.copy() for output in outputs] for outputs, _, _ in passed]
        if not merge_batches or not batches:
            return batches
        by_output = enumerate(zip(*batches, strict=True))
        merged = [loop.concatenate(arrays, self._output_axis(i)) for i, arrays in by_output]
        return merged[0] if len(merged) == 1 and not always_output_list else merged

    def _batches(
        self, items: Iterable[Any], *, labels_optional: bool, take_over: Any = None
    ) -> Iterator[Batch]:
        """The batches among `items` that hold any samples, as they are to run.

        `take_over` is the iterator that they come from, if no callback of a script will see them.
        """
        gpu = None if take_over is None else self._gpu_to_pin_for()
        with pinned_batches(take_over, gpu) as are_ours:
            try:
                for item in items:
                    batch = self._read(item, labels_optional=labels_optional)
                    if batch.samples():
                        batch = self._rows_to_run(batch)
                        self.prepare(batch.source)
                        if are_ours:
                            self._take_over(batch.source)
                        yield batch
            finally:
                self._take_over(None)
