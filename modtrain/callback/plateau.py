"""Acting when a metric has stopped improving."""

import logging
from typing import Any

from .._validation import whole_number
from .base import Callback, Record, Run
from .best import Best, Mode


class _Patience(Callback):
    """Counts the records since the metric last improved by more than `min_delta`."""

    def __init__(self, metric: str | None, patience: int, min_delta: float, mode: Mode) -> None:
        self.patience = whole_number("patience", patience, 1)
        self._best = Best(metric, mode, min_delta)
        self._waited = 0

    def reset(self, run: Run) -> None:
        self._best.choose(run.metric_keys, are_all=run._has_all_keys)
        self._waited = 0

    def on_record(self, run: Run, record: Record) -> None:
        if (improved := self._best.offer(record)) is not None:
            self._waited = 0 if improved else self._waited + 1
            if self._waited >= self.patience:
                self._lose_patience(run)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best.state_dict(), "waited": self._waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._best.load_state_dict(state["best"]):
            self._waited = state["waited"]

    def _lose_patience(self, run: Run) -> None:
        raise NotImplementedError


class EarlyStopping(_Patience):
    """Ends the run once `metric` has been measured `patience` times without improving.

    `Checkpoint(best=...)` keeps the weights of the best moment.
    """

    def __init__(
        self,
        metric: str | None = None,
        *,
        patience: int = 3,
        min_delta: float = 0.0,
        mode: Mode = None,
    ) -> None:
        super().__init__(metric, patience, min_delta, mode)

    def on_start(self, run: Run) -> None:
        if self._waited >= self.patience:
            self._lose_patience(run)

    def _lose_patience(self, run: Run) -> None:
        best = self._best
        logging.info("Stopping at step %d: %s stays short of %s", run.step, best.key, best.value)
        run.stop()


class ReduceLROnPlateau(_Patience):
    """Multiplies the rate by `factor`, down to `min_lr`, whenever `EarlyStopping` would stop."""

    def __init__(
        self,
        metric: str | None = None,
        *,
        factor: float = 0.1,
        patience: int = 3,
        min_lr: float = 0.0,
        min_delta: float = 0.0,
        mode: Mode = None,
    ) -> None:
        if not 0 < factor < 1:
            raise ValueError(f"factor must lie between 0 and 1, but is {factor}")
        super().__init__(metric, patience, min_delta, mode)
        self.factor, self.min_lr = factor, min_lr

    def on_start(self, run: Run) -> None:
        if not run.optimizers:
            raise ValueError(f"a {type(run.module).__name__} has no rate for ReduceLROnPlateau")
        if any(optimizer.lr_scheduler is not None for optimizer in run.optimizers):
            raise ValueError(
                "ReduceLROnPlateau and the optimizer's lr_scheduler would both set the rate; "
                "use one of them"
            )
        for optimizer in run.optimizers:
            # One whose rate cannot be set says so now, and not hours later.
            optimizer.set_learning_rate(optimizer.learning_rate)

    def _lose_patience(self, run: Run) -> None:
        self._waited = 0
        for optimizer in run.optimizers:
            if optimizer.learning_rate > self.min_lr:
                optimizer.set_learning_rate(max(optimizer.learning_rate * self.factor, self.min_lr))
                logging.info("Update[%d]: Change learning rate to %0.5e", run.step, optimizer.lr)
