"""MXNet's callbacks: plain functions of a batch's end or an epoch's."""

import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from .._distributed import is_rank_zero
from .._files import StrPath
from ..checkpoint import save_checkpoint


class BatchEndParam(NamedTuple):
    """What a batch-end callback is given. `locals` are the loop's, with the module as "self"."""

    epoch: int
    nbatch: int
    eval_metric: Any
    locals: dict[str, Any] | None


class Speedometer:
    """Logs samples per second and the metric every `frequent` batches, in MXNet's log format.

    With `auto_reset`, each line's metric covers only the batches since the line before.
    """

    def __init__(self, batch_size: int, frequent: int = 50, auto_reset: bool = True) -> None:
        if frequent < 1:
            raise ValueError(f"frequent must be at least 1, but is {frequent}")
        self.batch_size = batch_size
        self.frequent = frequent
        self.auto_reset = auto_reset
        self._previous: tuple[int, int] | None = None
        self._timed_from = (0, 0.0)

    def __call__(self, param: BatchEndParam) -> None:
        previous, self._previous = self._previous, (param.epoch, param.nbatch)
        if previous is None or param.epoch != previous[0] or param.nbatch <= previous[1]:
            self._timed_from = param.nbatch, time.perf_counter()
        elif param.nbatch % self.frequent == 0:
            self._log(param)

    def _log(self, param: BatchEndParam) -> None:
        metric = param.eval_metric
        # Reading the metric waits for the GPU, so it has to come before the clock.
        values = [] if metric is None else metric.get_name_value()
        first, start = self._timed_from
        seconds = max(time.perf_counter() - start, 1e-9)
        logging.info(
            "Epoch[%d] Batch [%d-%d]\tSpeed: %.2f samples/sec%s",
            param.epoch,
            first if self.auto_reset else 0,
            param.nbatch,
            (param.nbatch - first) * self.batch_size / seconds,
            "".join(f"\t{name}={value:f}" for name, value in values),
        )
        if metric is not None and self.auto_reset:
            metric.reset_local()
        self._timed_from = param.nbatch, time.perf_counter()


class LogValidationMetricsCallback:
    """An `eval_end_callback`, or a `score_end_callback`, that logs the metric."""

    def __call__(self, param: BatchEndParam) -> None:
        for name, value in [] if param.eval_metric is None else param.eval_metric.get_name_value():
            logging.info("Epoch[%d] Validation-%s=%f", param.epoch, name, value)


def do_checkpoint(prefix: StrPath, period: int = 1) -> Callable[..., None]:
    """An epoch-end callback that saves every `period` epochs. Epoch 0 is saved as number 1.

    Of several workers, rank 0 alone writes.
    """
    period = max(1, int(period))

    def save(epoch: int, symbol: Any, arg_params: Any, aux_params: Any) -> None:
        if (epoch + 1) % period == 0 and is_rank_zero():
            save_checkpoint(prefix, epoch + 1, symbol, arg_params, aux_params)

    return save


def module_checkpoint(
    mod: Any, prefix: StrPath, period: int = 1, save_optimizer_states: bool = False
) -> Callable[..., None]:
    """As `do_checkpoint`, but `mod` saves itself, and can add its optimizer's state."""
    period = max(1, int(period))

    def save(epoch: int, sym: Any = None, arg: Any = None, aux: Any = None) -> None:
        if (epoch + 1) % period:
            return
        if is_rank_zero():
            mod.save_checkpoint(prefix, epoch + 1, save_optimizer_states)
        elif getattr(mod, "_shard_workers", None):  # Rank 0 is gathering these.
            mod.get_params()
            if save_optimizer_states:
                mod._frozen_optimizer_states()

    return save


def log_train_metric(period: int, auto_reset: bool = False) -> Callable[[BatchEndParam], None]:
    """A batch-end callback that logs the metric every `period` batches."""

    def log(param: BatchEndParam) -> None:
        if param.eval_metric is None or param.nbatch % period:
            return
        for name, value in param.eval_metric.get_name_value():
            logging.info("Iter[%d] Batch[%d] Train-%s=%f", param.epoch, param.nbatch, name, value)
        if auto_reset:
            param.eval_metric.reset_local()

    return log
