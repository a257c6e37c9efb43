"""The loop behind `score`, and when `fit` validates with it."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from .._distributed import SINGLE_PROCESS, ProcessGroup, current_group
from .._validation import as_list, whole_number
from ..callback import BatchEndParam, Run
from ..callback.base import Record
from ..io.adapters.epoch_iterator import load_source_state, one_epoch, source_state
from ..metric.distributed import DistributedMetric
from ..metric.loss_parts import LossParts
from .classes import relabelling
from .data import read_eval_batches
from .protocol import TrainableModule, are_built_in, update_metric

# `fit` cannot tell `score` by an argument: an override may know MXNet's alone.
_is_distributed = ContextVar("is_distributed", default=False)


def evaluate(
    module: TrainableModule,
    source: Any,
    metric: Any,
    *,
    limit: int | None,
    reset: bool,
    epoch: int,
    across_workers: bool,
    batch_end: list[Any],
    end: list[Any],
    scope: dict[str, Any],
) -> dict[str, float]:
    """Count one epoch of `source` in `metric`, and return the means of the loss's parts.

    MXNet's callbacks find `scope` as their `locals`.
    """
    process_group = module._workers if _is_distributed.get() else SINGLE_PROCESS
    process_group = current_group() if across_workers else process_group
    metric.reset()
    distributed, nbatch = DistributedMetric(metric, process_group), 0
    parts, relabel = LossParts(), relabelling(source, module._classes)
    batches = read_eval_batches(
        module,
        source,
        lambda: one_epoch(source, reset=reset, limit=limit),
        process_group,
        may_pin=are_built_in(*batch_end),
    )

    def call(callbacks: list[Any]) -> None:
        for callback in callbacks:
            callback(BatchEndParam(epoch, nbatch, metric, scope | {"nbatch": nbatch}))

    with _scoring(distributed=False):  # A callback's own call of `score` is local again.
        for batch in batches:
            if batch is not None and relabel is not None:
                batch = batch.with_labels(relabel)
            scope["eval_batch"] = batch and batch.source
            if batch is not None:
                module.forward(batch.source, is_train=False)
                update_metric(module, distributed.local, batch)
                module._count_loss_parts(parts)
            distributed.all_gather()
            call(batch_end)
            nbatch += 1
        distributed.all_reduce()
        call(end)
    return parts.means(process_group)


def with_parts(values: list[tuple[str, Any]], parts: Mapping[str, float]) -> list[tuple[str, Any]]:
    """A metric's `values`, and after them those of the loss's parts that have other names."""
    names = {name for name, _ in values} if parts else ()
    return [*values, *(pair for pair in parts.items() if pair[0] not in names)]


class Evaluator:
    """Scores `source` after each epoch, or else after `every` steps and at the run's end."""

    def __init__(
        self,
        source: Any,
        metric: Any,
        process_group: ProcessGroup,
        *,
        every: int | None,
        batches: int | None,
        batch_end_callback: Any,
        end_callback: Any,
    ) -> None:
        self._every = None if every is None else whole_number("eval_every", every, 1)
        self._batches = None if batches is None else whole_number("eval_batches", batches, 1)
        # A worker without validation data still takes part.
        self.is_wanted = any(process_group.all_gather_object(source is not None))
        if (every or batches) and not self.is_wanted:
            raise ValueError("eval_every and eval_batches need eval_data")
        self._source = source
        self.metric = metric
        self._process_group = process_group
        self._batch_end, self._end = as_list(batch_end_callback), end_callback
        self._last_step = 0

    def is_due(self, run: Run, *, epoch_ended: bool = False, is_last: bool = False) -> bool:
        if not self.is_wanted or run.step == self._last_step:
            return False
        return is_last or (epoch_ended if self._every is None else run.step % self._every == 0)

    def validate(self, run: Run, after_batch: Callable[[Any], None]) -> Record:
        # Only what is needed is passed, as an override of `score` may know MXNet's arguments alone.
        extras: dict[str, Any] = {"num_batch": self._batches} if self._batches else {}
        started = time.perf_counter()
        with _scoring(distributed=self._process_group.size > 1):
            scores = run.module.score(
                () if self._source is None else self._source,
                self.metric,
                score_end_callback=self._end,
                batch_end_callback=[*self._batch_end, after_batch],
                epoch=run.epoch,
                **extras,
            )
        run.seconds_validating += time.perf_counter() - started
        self._last_step = run.step
        for name, value in scores:
            run.module.logger.info("Epoch[%d] Validation-%s=%f", run.epoch, name, value)
        return as_record("val", scores)

    def state_dict(self) -> dict[str, Any]:
        place = None if self._source is None else source_state(self._source)
        return {"last_step": self._last_step, "place": place}

    def load_state_dict(self, saved: dict[str, Any], *, with_source: bool = True) -> None:
        self._last_step = saved["last_step"]
        if with_source and self._source is not None:
            load_source_state(self._source, saved["place"])


def as_record(prefix: str, values: Iterable[tuple[str, Any]]) -> dict[str, float]:
    """A metric's values as a record has them."""
    return {f"{prefix}-{name}": float(value) for name, value in values}


def record_keys(metric: Any, validation_metric: Any) -> list[str]:
    """The keys that `as_record` will give."""
    metrics = {"train": metric, "val": validation_metric}
    return [f"{kind}-{name}" for kind, m in metrics.items() if m for name in _names(m)]


def _names(metric: Any) -> list[str]:
    try:
        metric.reset()
        return [name for name, _ in metric.get_name_value()]
    except Exception:  # A user's `get` may not expect to be called before any batch.
        return [metric.name]


@contextmanager
def _scoring(*, distributed: bool) -> Iterator[None]:
    token = _is_distributed.set(distributed)
    try:
        yield
    finally:
        _is_distributed.reset(token)
