"""The loop behind `fit`."""

from __future__ import annotations

import time
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import random
from .._distributed import ProcessGroup
from ..callback import BatchEndParam, Callback, Run
from ..callback.base import Record
from ..checkpoint.objects import metric_state, restore_metric
from ..checkpoint.tree import freeze, thaw
from ..metric.sharing import SharedMetric
from . import loop
from .feed import Feed
from .lockstep import in_step
from .parts import Parts
from .saving import Interrupted, Saving
from .validation import Validation

if TYPE_CHECKING:
    from .base_module import BaseModule


class Hooks(NamedTuple):
    callbacks: list[Callback]
    batch_end: list[Any]
    epoch_end: list[Any]
    monitor: Any
    scope: dict[str, Any]
    """`fit`'s arguments, which MXNet's callbacks find among the `locals`."""


class Training:
    """Trains `run.module`, which is bound and has its parameters and optimizer.

    The workers go through it together, and decide alike wherever it branches.
    """

    def __init__(
        self,
        run: Run,
        workers: ProcessGroup,
        feed: Feed,
        validation: Validation,
        saving: Saving,
        hooks: Hooks,
    ) -> None:
        self._run, self._workers, self._hooks = run, workers, hooks
        self._feed, self._validation, self._saving = feed, validation, saving
        self._module: BaseModule = run.module
        self._parts = Parts(run.module, workers)
        self._metric = SharedMetric(run.metric, workers)
        periods = workers.all_gather_object({callback.report_every for callback in hooks.callbacks})
        self._report_periods = {period for each in periods for period in each if period}
        run.optimizers, run.accumulate = self._parts.optimizers, self._parts.accumulate
        if workers.size > 1:
            self._parts.require("training on several workers")

    def train(self) -> None:
        run = self._run
        self._parts.start()
        with ExitStack() as stack:
            stack.callback(self._parts.publish)
            stack.enter_context(self._saving.active(self._parts, self._feed, self._validation))
            for callback in self._hooks.callbacks:
                if type(callback)._inspect is not Callback._inspect:
                    self._parts.require(type(callback).__name__)
                    stack.enter_context(self._parts.inspected(partial(callback._inspect, run)))
                callback.on_start(run)
                stack.callback(callback.on_end, run)

            while self._has_an_epoch_left():
                started = time.time()
                if not self._train_epoch():
                    self._break_off(started)
                    break
                self._close_epoch(started)
            self._saving.finish()

    def _has_an_epoch_left(self) -> bool:
        # A checkpoint past `max_steps` may be from a later call of `fit`, and is left as it is.
        run = self._run
        is_past = run.max_steps is not None and run.step > run.max_steps
        return not is_past and (run.num_epoch is None or run.epoch < run.num_epoch)

    def _train_epoch(self) -> bool:
        """Train on the rest of the epoch. Returns False if the run has to stop before its end."""
        run, module, parts, hooks = self._run, self._module, self._parts, self._hooks
        self._validate_if_due()  # A signal may have cut that short in the run that this resumes.
        if self._must_stop():
            return False
        if run.nbatch == 0:
            run.metric.reset()

        unseen = self._feed.source if loop.are_built_in(hooks.batch_end) else None
        items = self._feed.rest_of_epoch()
        batches = module._batches(items, labels_optional=False, take_over=unseen)
        for batch, samples in self._saving.awaiting(in_step(batches, self._workers)):
            if hooks.monitor is not None:
                hooks.monitor.tic()
            if batch is None:
                parts.sit_out()
                module.update()
            else:
                module.forward_backward(batch.source)
                module.update()
                module.update_metric(
                    self._metric.stand_in, batch.labels, **loop.label_arguments(batch)
                )
            self._metric.exchange()
            if hooks.monitor is not None:
                hooks.monitor.toc_print()
            for callback in hooks.batch_end:
                here = {
                    "epoch": run.epoch,
                    "nbatch": run.nbatch,
                    "data_batch": batch and batch.source,
                }
                callback(BatchEndParam(run.epoch, run.nbatch, run.metric, hooks.scope | here))
            run.nbatch += 1
            run.samples += samples
            if not parts.is_accumulating:
                self._end_step()
                if self._must_stop():
                    return False

        if run.nbatch == 0 and self._workers.size > 1:
            raise ValueError(f"no worker's source gave a batch in epoch {run.epoch}")
        if parts.is_accumulating:
            parts.flush()
            self._end_step()
        return True

    def _end_step(self) -> None:
        run, callbacks = self._run, self._hooks.callbacks
        run.step += 1
        for callback in callbacks:
            callback.on_step(run)
        if self._report_periods and any(run.step % every == 0 for every in self._report_periods):
            with self._metric.pooled():
                record = self._measure()
            for callback in callbacks:
                if callback.report_every and run.step % callback.report_every == 0:
                    callback.on_report(run, record)
        self._validate_if_due()
        self._saving.rest(epoch_ended=False)

    def _validate_if_due(self) -> None:
        if self._validation.is_due(self._run):
            with self._metric.pooled():
                record = self._measure()
            self._enter(record | self._validate(epoch_goes_on=True))

    def _close_epoch(self, started: float) -> None:
        run = self._run
        self._metric.pool()
        record = self._announce(started)
        self._pool_statistics()
        self._call_epoch_end()
        if self._validation.is_due(run, epoch_ended=True, is_last=self._is_last_epoch()):
            record |= self._validate(epoch_goes_on=False)
        self._enter(record)
        self._feed.close_epoch()
        run.epoch, run.batches_per_epoch, run.nbatch = run.epoch + 1, run.nbatch, 0
        self._saving.rest(epoch_ended=True)

    def _break_off(self, started: float) -> None:
        """End the run within an epoch, and leave a checkpoint from which that epoch can go on."""
        run = self._run
        if run.nbatch == 0:
            return
        with self._metric.pooled():
            record = self._announce(started)
        if self._validation.is_due(run, epoch_ended=True, is_last=True):
            record |= self._validate(epoch_goes_on=True)
        self._enter(record)
        self._saving.finish()
        self._metric.pool()
        self._pool_statistics()
        self._call_epoch_end()

    def _must_stop(self) -> bool:
        run = self._run
        run.is_stopping = bool(self._workers.all_reduce_counts(run.is_stopping)[0])
        return run.is_stopping or (run.max_steps is not None and run.step >= run.max_steps)

    def _is_last_epoch(self) -> bool:
        return self._must_stop() or self._run.epoch + 1 == self._run.num_epoch

    def _measure(self) -> Record:
        run = self._run
        record: Record = {"epoch": run.epoch, "step": run.step}
        if run.optimizers:
            record["learning_rate"] = float(run.optimizers[0].learning_rate)
        return record | loop.keyed("train", run.metric.get_global_name_value())

    def _announce(self, started: float) -> Record:
        """`_measure`, with MXNet's log lines."""
        record, epoch, logger = self._measure(), self._run.epoch, self._module.logger
        for name, value in self._run.metric.get_global_name_value():
            logger.info("Epoch[%d] Train-%s=%f", epoch, name, value)
        logger.info("Epoch[%d] Time cost=%.3f", epoch, time.time() - started)
        return record

    def _validate(self, *, epoch_goes_on: bool) -> Record:
        # A metric that was passed as an instance serves training and validation alike.
        metric, validation = self._run.metric, self._validation
        counted = freeze(metric_state(metric))
        while True:
            drawn, place = random.get_state(), validation.state()
            try:
                with self._parts.as_validated():
                    scores = validation.measure(self._run, self._saving.interrupt)
                break
            except Interrupted:
                random.set_state(drawn)
                validation.restore(place, with_place=True)
                restore_metric(metric, thaw(counted))
                # It returns only if the script's own signal handler lets the run go on.
                self._saving.rest(epoch_ended=False)
        if epoch_goes_on:
            restore_metric(metric, thaw(counted))
        return scores

    def _enter(self, record: Record) -> None:
        # Rank 0's figures, so that no rounding can make workers decide differently.
        record = self._workers.broadcast_object(record)
        last = self._run.history[-1] if self._run.history else {}
        # An epoch may end at a step that has its record, which would then try a patience twice.
        if last.get("step") == record["step"] and record.keys() <= last.keys():
            return
        self._run.history.append(record)
        for callback in self._hooks.callbacks:
            callback.on_record(self._run, record)

    def _pool_statistics(self) -> None:
        """Give every device the mean of their BatchNorm statistics."""
        self._parts.pool_statistics()
        self._module.set_params(*self._module.get_params())

    def _call_epoch_end(self) -> None:
        if self._hooks.epoch_end:
            self._saving.verify()
            params = self._module.get_params()
            for callback in self._hooks.epoch_end:
                loop.call_at_epoch_end(callback, self._run.epoch, self._module.symbol, *params)
