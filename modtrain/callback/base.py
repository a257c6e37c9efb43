"""The callbacks that `fit(callbacks=[...])` takes, and what they are told."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..parallel.update import Gradients

Record = dict[str, Any]
"""`epoch`, `step`, `learning_rate`, and each metric's value as `train-NAME` or `val-NAME`."""


@dataclass
class Run:
    """One call of `fit`, as far as it has come. A resumed run counts on from its checkpoint."""

    module: Any
    metric: Any
    """The training metric since the epoch began. In mid-epoch it covers this worker alone."""
    epoch: int = 0
    nbatch: int = 0
    """Batches done in this epoch."""
    step: int = 0
    """Updates done in all."""
    history: list[Record] = field(default_factory=list)
    """A record for each epoch, and for each validation within one."""

    metric_keys: list[str] = field(default_factory=list)
    """The names under which records will give the metrics."""
    optimizers: list[Any] = field(default_factory=list)
    """The module's optimizer, or those of its parts."""
    num_epoch: int | None = None
    max_steps: int | None = None
    batches_per_epoch: int | None = None
    """None until it is known, from the source or from having been through it."""
    accumulate: int = 1
    """Batches in one step."""
    rank: int = 0
    num_workers: int = 1

    samples: int = 0
    """Samples that all workers have trained on in this call, without padding."""
    seconds_waiting: float = 0.0
    """How long this call has waited for training batches."""
    seconds_validating: float = 0.0
    is_stopping: bool = False
    _has_all_keys: bool = field(default=True, init=False, repr=False)
    """False if a loss's parts, or a torchmetrics object's values, may add to `metric_keys`."""

    def stop(self) -> None:
        """End `fit` after this step, on all workers."""
        self.is_stopping = True


class Callback:
    """The base of callbacks. Each hook does nothing until a subclass overrides it.

    Hooks run on every worker, in the order of the list. One that writes should check `run.rank`.
    """

    report_every: int | None = None
    """How many steps lie between calls of `on_report`."""

    def reset(self, run: Run) -> None:
        """`fit` has been called: forget any earlier run."""

    def on_start(self, run: Run) -> None:
        """The module is ready to train, and a resumed run has been restored."""

    def on_step(self, run: Run) -> None:
        """The parameters have been updated. Reading `run.metric` here waits for the GPU."""

    def on_report(self, run: Run, record: Record) -> None:
        """The training metric of all workers, at a step that does not enter the history."""

    def on_record(self, run: Run, record: Record) -> None:
        """An epoch or a validation has ended, and `record` has entered the history."""

    def on_end(self, run: Run) -> None:
        """`fit` is about to return or to raise. This follows every `on_start` that succeeded."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint should keep: numbers, strings and arrays, in lists and dicts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up a `state_dict`. It comes after `reset` and before `on_start`."""

    def _inspect(self, run: Run, gradients: Gradients) -> None:
        """Called before each update, if overridden."""

    def _verify(self, run: Run) -> None:
        """Raise if the module's state must not be saved."""


def sort_callbacks(given: Sequence[Any]) -> tuple[list[Callback], list[Any]]:
    """The `Callback`s among `given`, and the functions that take a `BatchEndParam`."""
    for each in given:
        if isinstance(each, type):
            raise TypeError(f"expected a callback, but got a class: write {each.__name__}()")
        if not (isinstance(each, Callback) or callable(each)):
            raise TypeError(f"callbacks takes Callbacks and functions, but got {each!r}")
    callbacks = [each for each in given if isinstance(each, Callback)]
    return callbacks, [each for each in given if not isinstance(each, Callback)]


def callbacks_state_dict(callbacks: Sequence[Callback]) -> dict[str, Any]:
    """Each callback's state, under a key that survives adding or removing one of another class."""
    return {key: callback.state_dict() for key, callback in _keyed(callbacks).items()}


def load_callbacks_state_dict(callbacks: Sequence[Callback], states: dict[str, Any]) -> None:
    for key, callback in _keyed(callbacks).items():
        if key in states:
            callback.load_state_dict(states[key])


def _keyed(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    names = [type(callback).__name__ for callback in callbacks]
    return {f"{name} {names[:i].count(name)}": callbacks[i] for i, name in enumerate(names)}
