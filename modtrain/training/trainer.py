"""The loop behind `fit`."""

import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any, NamedTuple

from .. import random
from .._distributed import SINGLE_PROCESS, ProcessGroup
from ..batch.normalise import Batch
from ..callback import BatchEndParam, Callback, Checkpoint, Run
from ..callback.base import Record
from ..checkpoint.objects import load_metric_state_dict, metric_state_dict
from ..checkpoint.tree import freeze, thaw
from ..errors import ModtrainWarning, UnsupportedError
from ..metric.distributed import DistributedMetric
from ..metric.loss_parts import LossParts
from ..ndarray.interop import to_mxnet
from ..optimizer.foreign import ForeignOptimizer
from ..parallel.update import ParameterUpdate
from .checkpointer import Checkpointer, Interrupted
from .data import Batches, Fetched, TrainLoader
from .evaluator import Evaluator, as_record, with_parts
from .protocol import TrainableModule, are_built_in, update_metric


class Hooks(NamedTuple):
    callbacks: list[Callback]
    batch_end: list[Any]
    epoch_end: list[Any]
    monitor: Any
    scope: dict[str, Any]
    """`fit`'s arguments, which MXNet's callbacks find among the `locals`."""


class Trainer:
    """Trains `run.module`, which is bound and has its parameters and optimizer.

    The workers go through it together, and decide alike wherever it branches.
    """

    def __init__(
        self,
        run: Run,
        process_group: ProcessGroup,
        loader: TrainLoader,
        evaluator: Evaluator,
        checkpointer: Checkpointer,
        hooks: Hooks,
    ) -> None:
        self._run, self._process_group, self._hooks = run, process_group, hooks
        self._loader, self._evaluator, self._checkpointer = loader, evaluator, checkpointer
        self._module: TrainableModule = run.module
        self._metric = DistributedMetric(run.metric, process_group)
        self._loss_parts = LossParts()
        periods = process_group.all_gather_object({each.report_every for each in hooks.callbacks})
        self._report_periods = {period for each in periods for period in each if period}
        early = [
            hook for c in hooks.callbacks for hook in (c.reset, c.on_start, c.on_step, c.on_report)
        ]
        self._has_own_callbacks = any(process_group.all_gather_object(not are_built_in(*early)))
        updates = [part.update for part in self._module._model_parts()]
        run.optimizers = list({id(each.optimizer): each.optimizer for each in updates}.values())
        run.accumulate = max((update.options.accumulate for update in updates), default=1)
        self._foreign = [each for each in run.optimizers if isinstance(each, ForeignOptimizer)]
        for optimizer in self._foreign if run._has_all_keys else ():
            optimizer.check_metrics(run.metric_keys)
        if not updates:
            self._refuse_what_needs_parameters()

    def train(self) -> None:
        run = self._run
        with ExitStack() as stack:
            stack.enter_context(self._module._in_call(training=True))
            for part in self._module._model_parts():
                part.update.restart(part.model)
            saved = self._loader, self._evaluator, self._loss_parts
            stack.enter_context(self._checkpointer.active(*saved))
            self._warn_of_a_restarted_schedule()
            for callback in self._hooks.callbacks:
                for part in self._module._model_parts() if _inspects(callback) else ():
                    part.update.inspectors.append(inspector := partial(callback._inspect, run))
                    stack.callback(part.update.inspectors.remove, inspector)
                callback.on_start(run)
                stack.callback(callback.on_end, run)

            while self._has_an_epoch_left():
                started = time.time()
                if not self._train_epoch():
                    self._stop_within_epoch(started)
                    break
                self._end_epoch(started)
            self._checkpointer.finish()

    def _train_epoch(self) -> bool:
        """Train on the rest of the epoch. Returns False if the run has to stop before its end."""
        run = self._run
        self._validate_if_due()  # A signal may have cut that short in the run that this resumes.
        if self._must_stop():
            return False
        if run.nbatch == 0:
            run.metric.reset()
            self._loss_parts.reset()

        batches = self._loader.remaining(
            may_pin=are_built_in(*self._hooks.batch_end),
            is_about_to_stop=lambda: self._checkpointer.is_about_to_stop,
        )
        with closing(batches):
            while fetched := self._fetch(batches):
                batch, samples = fetched
                self._train_step(batch)
                self._call_batch_end(batch)
                run.nbatch += 1
                run.samples += int(samples()[0])
                if not self._is_accumulating():
                    self._end_step()
                    if self._must_stop(asks_others=self._may_have_stopped_alone()):
                        return False

        if run.nbatch == 0 and self._process_group.size > 1:
            raise ValueError(f"no worker's source gave a batch in epoch {run.epoch}")
        if self._is_accumulating():
            parts = self._module._model_parts()
            with ExitStack() as stack:
                for part in parts:
                    stack.enter_context(part.model.engine.stepping(True))
                stack.enter_context(ParameterUpdate.jointly([part.update for part in parts]))
                for part in parts:
                    part.update.flush(part.model)
            self._end_step()
        return True

    def _train_step(self, batch: Batch | None) -> None:
        """One batch. With None, this worker has no data left, and only takes the others' update."""
        module, monitor = self._module, self._hooks.monitor
        if monitor is not None:
            monitor.tic()
        if batch is None:
            for part in (parts := module._model_parts()):
                part.model.workers = self._process_group
                part.model.skip_forward(is_train=True)
            for part in reversed(parts):
                part.model.skip_backward()
            module.update()
        else:
            with module._as_one_launch():
                if not module._fused_train_step(batch.source):
                    module.forward_backward(batch.source)
                    module.update()
                update_metric(module, self._metric.local, batch)
            module._count_loss_parts(self._loss_parts)
        self._metric.all_gather()
        if monitor is not None:
            monitor.toc_print()

    def _fetch(self, batches: Batches) -> Fetched | None:
        try:
            return next(batches, None)
        except Exception:
            # A signal to the whole job also ends a loader's processes, and so its batches.
            if self._checkpointer.is_signalled and not self._is_accumulating():
                self._checkpointer.maybe_save(epoch_ended=False)
            raise

    def _end_step(self) -> None:
        run, callbacks = self._run, self._hooks.callbacks
        run.step += 1
        for callback in callbacks:
            callback.on_step(run)
        if self._report_periods and any(run.step % every == 0 for every in self._report_periods):
            with self._metric.all_reduced():
                record = self._measure()
            for callback in callbacks:
                if callback.report_every and run.step % callback.report_every == 0:
                    callback.on_report(run, record)
        self._validate_if_due()
        self._checkpointer.maybe_save(epoch_ended=False)

    def _validate_if_due(self) -> None:
        if self._evaluator.is_due(self._run):
            with self._metric.all_reduced():
                record = self._measure()
            self._add_to_history(record | self._validate(epoch_goes_on=True))

    def _end_epoch(self, started: float) -> None:
        run = self._run
        self._metric.all_reduce()
        record = self._log_epoch(started)
        self._average_aux()
        self._call_epoch_end()
        if self._evaluator.is_due(run, epoch_ended=True, is_last=self._is_last_epoch()):
            record |= self._validate(epoch_goes_on=False)
        self._add_to_history(record)
        for optimizer in self._foreign:
            optimizer.end_epoch(self._latest_of_epoch())
        self._loader.next_epoch()
        run.epoch, run.batches_per_epoch, run.nbatch = run.epoch + 1, run.nbatch, 0
        self._checkpointer.maybe_save(epoch_ended=True)

    def _latest_of_epoch(self) -> Record:
        """With `eval_every`, a validation lies anywhere in an epoch, or in none."""
        run = self._run
        latest: Record = dict.fromkeys(run.metric_keys)
        for record in run.history:
            latest |= record if record["epoch"] == run.epoch else dict.fromkeys(record)
        return latest

    def _stop_within_epoch(self, started: float) -> None:
        """End the run within an epoch, and leave a checkpoint from which that epoch can go on."""
        run = self._run
        if run.nbatch == 0:
            return
        with self._metric.all_reduced():
            record = self._log_epoch(started)
        if self._evaluator.is_due(run, epoch_ended=True, is_last=True):
            record |= self._validate(epoch_goes_on=True)
        self._add_to_history(record)
        self._checkpointer.finish()
        self._metric.all_reduce()
        self._average_aux()
        self._call_epoch_end()

    def _must_stop(self, *, asks_others: bool = True) -> bool:
        run = self._run
        if asks_others:
            run.is_stopping = bool(self._process_group.all_reduce_counts(run.is_stopping)[0])
        return run.is_stopping or (run.max_steps is not None and run.step >= run.max_steps)

    def _may_have_stopped_alone(self) -> bool:
        """Built-in callbacks stop only on a record, so other steps wait for no worker."""
        run = self._run
        return self._has_own_callbacks or any(last["step"] == run.step for last in run.history[-1:])

    def _is_last_epoch(self) -> bool:
        return self._must_stop() or self._run.epoch + 1 == self._run.num_epoch

    def _measure(self) -> Record:
        run = self._run
        record: Record = {"epoch": run.epoch, "step": run.step}
        if run.optimizers:
            record["learning_rate"] = float(run.optimizers[0].learning_rate)
        parts = self._loss_parts.means(self._process_group)
        return record | as_record("train", with_parts(run.metric.get_global_name_value(), parts))

    def _log_epoch(self, started: float) -> Record:
        """`_measure`, with MXNet's log lines."""
        record, epoch, logger = self._measure(), self._run.epoch, self._module.logger
        for key, value in record.items():
            if key.startswith("train-"):
                logger.info("Epoch[%d] Train-%s=%f", epoch, key.removeprefix("train-"), value)
        logger.info("Epoch[%d] Time cost=%.3f", epoch, time.time() - started)
        return record

    def _validate(self, *, epoch_goes_on: bool) -> Record:
        # A metric that was passed as an instance serves training and validation alike.
        metric, evaluator = self._run.metric, self._evaluator
        counted = freeze(metric_state_dict(metric))
        while True:
            drawn, before = random.get_state(), evaluator.state_dict()
            try:
                with self._eval_weights():
                    scores = evaluator.validate(self._run, self._checkpointer.interrupt)
                break
            except Interrupted:
                random.set_state(drawn)
                evaluator.load_state_dict(before)
                load_metric_state_dict(metric, thaw(counted))
                # It returns only if the script's own signal handler lets the run go on.
                self._checkpointer.maybe_save(epoch_ended=False)
        # Whether and how often a run validates does not change what it trains to.
        now = random.get_state()
        as_in_mxnet = ("numpy", "python", "shuffler") if self._module._is_symbolic else ()
        random.set_state(drawn | {name: now[name] for name in as_in_mxnet})
        if epoch_goes_on:
            load_metric_state_dict(metric, thaw(counted))
        return scores

    def _add_to_history(self, record: Record) -> None:
        # Rank 0's figures, so that no rounding can make workers decide differently.
        record = self._process_group.broadcast_object(record)
        last = self._run.history[-1] if self._run.history else {}
        # An epoch may end at a step that has its record, which would then try a patience twice.
        if last.get("step") == record["step"] and record.keys() <= last.keys():
            return
        self._run.history.append(record)
        for callback in self._hooks.callbacks:
            callback.on_record(self._run, record)

    def _has_an_epoch_left(self) -> bool:
        # A checkpoint past `max_steps` may be from a later call of `fit`, and is left as it is.
        run = self._run
        is_past = run.max_steps is not None and run.step > run.max_steps
        return not is_past and (run.num_epoch is None or run.epoch < run.num_epoch)

    def _is_accumulating(self) -> bool:
        return self._run.accumulate > 1 and self._module._model_parts()[0].update.is_accumulating

    @contextmanager
    def _eval_weights(self) -> Iterator[None]:
        """Within `with`, the model is the one to validate. Training goes on untouched by that."""
        with ExitStack() as stack:
            for part in self._module._model_parts():
                if part.update.options.ema:
                    stack.enter_context(part.averaged())
                stack.enter_context(part.model.weights.aux_averaged(self._process_group))
            yield

    def _average_aux(self) -> None:
        """Give every device the mean of their BatchNorm statistics."""
        for part in self._module._model_parts():
            part.model.weights.average_aux(self._process_group)
        self._module._round_trip_params()

    def _call_batch_end(self, batch: Batch | None) -> None:
        run, hooks = self._run, self._hooks
        for callback in hooks.batch_end:
            here = {"epoch": run.epoch, "nbatch": run.nbatch, "data_batch": batch and batch.source}
            callback(BatchEndParam(run.epoch, run.nbatch, run.metric, hooks.scope | here))

    def _call_epoch_end(self) -> None:
        # A sharded model's parameters are gathered by all, even if only one wants them.
        workers = self._module._shard_workers or SINGLE_PROCESS
        if not workers.all_reduce_counts(len(self._hooks.epoch_end))[0]:
            return
        self._checkpointer.verify()
        ours = self._module.get_params()
        for callback in self._hooks.epoch_end:
            params: Any = ours
            # Real MXNet's `do_checkpoint` can save only its own arrays.
            if (getattr(callback, "__module__", None) or "").startswith("mxnet."):
                params = [{name: to_mxnet(array) for name, array in own.items()} for own in ours]
            callback(self._run.epoch, self._module.symbol, *params)

    def _warn_of_a_restarted_schedule(self) -> None:
        run = self._run
        if run.epoch and self._has_an_epoch_left() and any(map(_is_at_start, run.optimizers)):
            warnings.warn(
                f"training begins at epoch {run.epoch}, but the learning-rate schedule begins at "
                "its first step. To go on with it, resume with mx.callback.Checkpoint, load the "
                "optimizer's states too, or give 'begin_num_update' in optimizer_params.",
                ModtrainWarning,
                stacklevel=4,
            )

    def _refuse_what_needs_parameters(self) -> None:
        """A module of a script's own making keeps its parameters out of reach."""
        callbacks = self._hooks.callbacks
        features = ["training on several workers"] * (self._process_group.size > 1)
        features += ["Checkpoint" for each in callbacks if isinstance(each, Checkpoint)]
        features += [type(each).__name__ for each in callbacks if _inspects(each)]
        if features:
            raise UnsupportedError(
                f"{features[0]} needs a Module, or a module made of them, but got a "
                f"{type(self._module).__name__}"
            )


def _is_at_start(optimizer: Any) -> bool:
    """Whether it has a schedule, and that has not moved."""
    if isinstance(optimizer, ForeignOptimizer) and optimizer.lr_scheduler is None:
        return optimizer.has_unmoved_schedule
    return optimizer.lr_scheduler is not None and optimizer.num_update == 0


def _inspects(callback: Callback) -> bool:
    return type(callback)._inspect is not Callback._inspect
