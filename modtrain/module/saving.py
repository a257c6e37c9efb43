"""A run's checkpoints: what goes into one, when it is taken, and how the run goes on from it."""

import logging
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from .. import random
from .._distributed import ProcessGroup
from ..callback import Callback, Checkpoint, Run
from ..callback.base import callback_states, restore_callbacks
from ..callback.signals import HeldSignals
from ..checkpoint.objects import metric_state, restore_metric
from ..checkpoint.tree import freeze, thaw
from ..errors import ParameterError, ShapeError
from ..ndarray.interop import as_tensor
from .feed import Feed
from .parts import Parts
from .validation import Validation

T = TypeVar("T")

_PROGRESS = ("epoch", "nbatch", "step", "history", "batches_per_epoch")


class Interrupted(Exception):
    """A signal has come during a validation, which is left for the resumed run."""


class Saving:
    """Serves the `Checkpoint`s among `callbacks`, and does nothing if there are none.

    Making it moves `run` to the newest checkpoint, before any iterator is touched.
    """

    def __init__(self, run: Run, workers: ProcessGroup, callbacks: Sequence[Callback]) -> None:
        self._run, self._workers, self._callbacks = run, workers, callbacks
        self._checkpoints = [each for each in callbacks if isinstance(each, Checkpoint)]
        periods = workers.all_gather_object([checkpoint.every for checkpoint in self._checkpoints])
        if any(each != periods[0] for each in periods):
            raise ValueError("every worker needs the same Checkpoint; rank 0 alone will write")
        self._signals = HeldSignals()
        self._saved_at: dict[Checkpoint, tuple[int, ...]] = {}
        self._is_finished = False
        found: tuple[Path | None, Any] = self._find() if workers.rank == 0 else (None, None)
        self._path, self._found = workers.broadcast_object(found)
        if self._found is not None:
            vars(run).update({name: self._found[name] for name in _PROGRESS})

    def saved_feeds(self) -> list[dict[str, Any]] | None:
        return self._found and [worker["feed"] for worker in self._found["workers"]]

    @contextmanager
    def active(self, parts: Parts, feed: Feed, validation: Validation) -> Iterator[None]:
        """Restore the rest of the run. Within `with`, a signal waits for the next `rest`."""
        self._parts, self._feed, self._validation = parts, feed, validation
        if not self._checkpoints:
            yield
            return
        parts.require("Checkpoint")
        if self._found is not None:
            self._restore(self._found)
            self._found = None
        with self._signals:
            yield

    def rest(self, *, epoch_ended: bool) -> None:
        """The run stands between two updates: save it if that is due, or a signal asks."""
        if not self._checkpoints:
            return
        caught = self._signals.caught
        stops, terminates = self._workers.all_reduce_counts(caught > 0, caught == signal.SIGTERM)
        if stops:
            self._save(self._checkpoints)
            self._wait()
            self._signals.release(signal.SIGTERM if terminates else signal.SIGINT)
        else:
            run = self._run
            self._save([c for c in self._checkpoints if c._is_due(run, epoch_ended=epoch_ended)])

    def finish(self) -> None:
        """Save the end of the run, once."""
        if not self._is_finished:
            # Even with nothing to save, a guard may have yet to hear of the last steps on a GPU.
            if not self._save(self._checkpoints):
                self.verify()
            self._wait()
            self._is_finished = True

    def verify(self) -> None:
        for callback in self._callbacks:
            callback._verify(self._run)

    def interrupt(self, _: Any) -> None:
        """A batch-end callback for validation. Several workers finish theirs together."""
        if self._signals.caught and self._workers.size == 1:
            raise Interrupted

    def awaiting(self, batches: Iterator[T]) -> Iterator[T]:
        """`batches`. A signal to the process group also ends a loader's workers, and so them."""
        try:
            yield from batches
        except Exception:
            if self._signals.caught and self._workers.size == 1 and not self._parts.is_accumulating:
                self.rest(epoch_ended=False)
            raise

    def _find(self) -> tuple[Path | None, Any]:
        found = filter(None, [checkpoint._open() for checkpoint in self._checkpoints])
        return max(found, key=lambda f: (f[1]["step"], f[1]["epoch"]), default=(None, None))

    def _position(self) -> tuple[int, ...]:
        return self._run.epoch, self._run.step, len(self._run.history)

    def _save(self, checkpoints: Sequence[Checkpoint]) -> bool:
        """Verify the run and save it, unless these all have it. Returns whether it did."""
        behind = [each for each in checkpoints if self._saved_at.get(each) != self._position()]
        if behind:
            self.verify()
        for checkpoint in behind:
            checkpoint._save(self._run, self._capture)
            self._saved_at[checkpoint] = self._position()
        return bool(behind)

    def _wait(self) -> None:
        for checkpoint in self._checkpoints:
            checkpoint._finish_writing()
        # No worker may leave, and so end the job or read the file, before it is written.
        self._workers.all_reduce_counts(0)

    def _capture(self) -> dict[str, Any]:
        run = self._run
        own = {
            "feed": self._feed.state(),
            "validation": self._validation.state(),
            "metric": metric_state(run.metric),
            "devices": self._parts.device_states(),
            "buckets": run.module._progress(),
        }
        with self._parts.statistics_pooled():
            args, aux = ({n: as_tensor(a) for n, a in d.items()} for d in run.module.get_params())
        return {
            **{name: getattr(run, name) for name in _PROGRESS},
            "arg": args,
            "aux": aux,
            "optimizers": self._parts.optimizer_states(),
            "callbacks": callback_states(self._callbacks),
            # Frozen, as a user's metric may not pickle, and a GPU's tensors would start it here.
            "workers": [thaw(each) for each in self._workers.all_gather_object(freeze(own))],
        }

    def _restore(self, saved: dict[str, Any]) -> None:
        run, workers = self._run, self._workers
        try:
            _check_names(saved, run.module.get_params())
            run.module.set_params(saved["arg"], saved["aux"])
            self._parts.restore_optimizers(saved["optimizers"])
        except (ParameterError, ShapeError) as error:
            raise type(error)(
                f"the checkpoint '{self._path}' is of another model ({error}). Give this run a "
                "directory of its own, or pass resume=False."
            ) from None
        restore_callbacks(self._callbacks, saved["callbacks"])

        same_workers = len(saved["workers"]) == workers.size
        own = saved["workers"][workers.rank if same_workers else 0]
        self._validation.restore(own["validation"], with_place=same_workers)
        if self._feed.goes_on:
            restore_metric(run.metric, own["metric"])
        if same_workers:
            self._parts.restore_devices(own["devices"])
            run.module._resume(own.get("buckets"))
            # The feed has set it too, but binding and initialising have drawn from it since.
            random.set_state(own["feed"]["random"])
        self._saved_at = {c: self._position() for c in self._checkpoints if c._holds(self._path)}
        logging.info('Resumed from "%s", at step %d of epoch %d', self._path, run.step, run.epoch)


def _check_names(saved: dict[str, Any], params: Sequence[dict[str, Any]]) -> None:
    for kind, held in zip(("arg", "aux"), params, strict=True):
        if odd := sorted(saved[kind].keys() ^ held.keys()):
            raise ParameterError(f"only one of them has '{odd[0]}'")
        for name, array in held.items():
            if (shape := tuple(saved[kind][name].shape)) != array.shape:
                raise ShapeError(f"'{name}' has shape {shape} there, and {array.shape} here")
