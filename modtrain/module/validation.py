"""When `fit` validates, and on what."""

import time
from collections.abc import Callable
from typing import Any

from .._distributed import ProcessGroup
from .._validation import whole_number
from ..callback import Run
from ..callback.base import Record
from ..io.adapters.epoch_iterator import load_source_state, source_state
from . import loop
from .arguments import as_list
from .lockstep import sharing_scores


class Validation:
    """Scores `source` after each epoch, or else after `every` steps and at the run's end."""

    def __init__(
        self,
        source: Any,
        metric: Any,
        workers: ProcessGroup,
        *,
        every: int | None,
        batches: int | None,
        batch_end_callback: Any,
        end_callback: Any,
    ) -> None:
        self._every = None if every is None else whole_number("eval_every", every, 1)
        self._batches = None if batches is None else whole_number("eval_batches", batches, 1)
        # A worker without validation data still takes part.
        self.is_wanted = any(workers.all_gather_object(source is not None))
        if (every or batches) and not self.is_wanted:
            raise ValueError("eval_every and eval_batches need eval_data")
        self._source = source
        self.metric = metric
        self._is_shared = workers.size > 1
        self._batch_end, self._end = as_list(batch_end_callback), end_callback
        self._last_step = 0

    def is_due(self, run: Run, *, epoch_ended: bool = False, is_last: bool = False) -> bool:
        if not self.is_wanted or run.step == self._last_step:
            return False
        return is_last or (epoch_ended if self._every is None else run.step % self._every == 0)

    def measure(self, run: Run, after_batch: Callable[[Any], None]) -> Record:
        # Only what is needed is passed, as an override of `score` may know MXNet's arguments alone.
        extras: dict[str, Any] = {"num_batch": self._batches} if self._batches else {}
        started = time.perf_counter()
        with sharing_scores(self._is_shared):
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
        return loop.keyed("val", scores)

    def state(self) -> dict[str, Any]:
        place = None if self._source is None else source_state(self._source)
        return {"last_step": self._last_step, "place": place}

    def restore(self, saved: dict[str, Any], *, with_place: bool) -> None:
        self._last_step = saved["last_step"]
        if with_place and self._source is not None:
            load_source_state(self._source, saved["place"])
