"""A run's checkpoints: what one holds, when it is taken, and how the run goes on from it."""

import logging
import signal
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from .. import random
from .._distributed import ProcessGroup, Sums
from .._dtensor import empty_like, is_sharded
from ..callback import Callback, Checkpoint, Run
from ..callback.base import callbacks_state_dict, load_callbacks_state_dict
from ..callback.signals import HeldSignals
from ..checkpoint import archive, shards
from ..checkpoint.objects import load_metric_state_dict, metric_state_dict
from ..checkpoint.tree import freeze, thaw
from ..engine.replica import mean_of
from ..errors import LabelError, ModtrainWarning, ParameterError, ShapeError
from ..metric.loss_parts import LossParts
from .classes import listed
from .data import TrainLoader
from .evaluator import Evaluator
from .protocol import ModelPart, TrainableModule

_PROGRESS = ("epoch", "nbatch", "step", "history", "batches_per_epoch")


class Interrupted(Exception):
    """A signal has come during a validation, which is left for the resumed run."""


class Checkpointer:
    """Serves the `Checkpoint`s among `callbacks`, and does nothing if there are none.

    Making it moves `run` to the newest checkpoint, before any iterator is touched. The folders are
    the run's `until` that stack is closed.
    """

    def __init__(
        self, run: Run, process_group: ProcessGroup, callbacks: Sequence[Callback], until: ExitStack
    ) -> None:
        self._run, self._process_group, self._callbacks = run, process_group, callbacks
        self._module: TrainableModule = run.module
        self._checkpoints = [each for each in callbacks if isinstance(each, Checkpoint)]
        periods = process_group.all_gather_object(
            [checkpoint.every for checkpoint in self._checkpoints]
        )
        if any(each != periods[0] for each in periods):
            raise ValueError("every worker needs the same Checkpoint; rank 0 alone will write")
        self._signals = HeldSignals()
        self._poll: Sums | None = None
        self.is_about_to_stop = False
        """Whether this worker has told the others of a signal, which they hear after a step."""
        self._saved_at: dict[Checkpoint, tuple[int, ...]] = {}
        self._is_finished = False
        self._path, self._found = process_group.on_rank_zero(lambda: self._find(until))
        if self._found is not None:
            vars(run).update({name: self._found[name] for name in _PROGRESS})

    def saved_loaders(self) -> list[dict[str, Any]] | None:
        return self._found and [worker["feed"] for worker in self._found["workers"]]

    @contextmanager
    def active(
        self, loader: TrainLoader, evaluator: Evaluator, loss_parts: LossParts
    ) -> Iterator[None]:
        """Restore the rest of the run. Within `with`, a signal waits for the next `maybe_save`."""
        self._loader, self._evaluator, self._loss_parts = loader, evaluator, loss_parts
        if not self._checkpoints:
            yield
            return
        self._trainable_at_start = list(map(_trainable, self._module._model_parts()))
        if self._found is not None:
            self.load_state_dict(self._with_shards(self._found))
            self._found = None
        with self._signals:
            yield

    def maybe_save(self, *, epoch_ended: bool) -> None:
        """The run stands between two updates: save it if that is due, or a signal asks."""
        if not self._checkpoints:
            return
        stops, terminates = self._signalled_workers(waits=epoch_ended)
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

    @property
    def is_signalled(self) -> bool:
        """Whether a signal waits for a lone process. Several workers go on to a step's end."""
        return bool(self._signals.caught) and self._process_group.size == 1

    def interrupt(self, _: Any) -> None:
        """A batch-end callback for validation."""
        if self.is_signalled:
            raise Interrupted

    def state_dict(self) -> dict[str, Any]:
        """All that a checkpoint holds. Its keys are a stored format."""
        run, module = self._run, self._module
        parts = module._model_parts()
        of_this_worker = {
            "feed": self._loader.state_dict(),
            "validation": self._evaluator.state_dict(),
            "metric": metric_state_dict(run.metric),
            "loss_parts": self._loss_parts.state_dict(),
            "devices": [part.model.state_dict() for part in parts],
            "averages": [part.update.average.devices_state_dict() for part in parts],
            "buckets": module._buckets_state_dict(),
        }
        # Frozen, as a user's metric may not pickle, and a GPU's tensors would start it here.
        workers = list(map(thaw, self._process_group.all_gather_object(freeze(of_this_worker))))
        with ExitStack() as stack:
            for part in parts:
                stack.enter_context(part.model.weights.aux_averaged(self._process_group))
            args, aux = module._named_arrays(on_host=False)
        optimizers = [part.update.state_dict(part.model) for part in parts]
        for number, state in enumerate(optimizers):
            devices = [own for worker in workers for own in worker["averages"][number]]
            if len(workers) > 1 and devices:
                state["average"]["aux"] |= {
                    n: m for n, m in mean_of(devices).items() if not m.isnan().any()
                }
        return {
            **{name: getattr(run, name) for name in _PROGRESS},
            "arg": args,
            "aux": aux,
            "model": module._description(),
            "optimizers": optimizers,
            "requires_grad": [
                dict(sorted(_trainable(part).items() - before.items()))
                for part, before in zip(parts, self._trainable_at_start, strict=True)
            ],
            "callbacks": callbacks_state_dict(self._callbacks),
            "workers": workers,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """All but the run's progress and the loader, which are needed before a module is bound."""
        run, module, process_group = self._run, self._module, self._process_group
        parts = module._model_parts()
        learnt = saved.get("model", {}).get("classes")
        if learnt and module._classes and learnt != module._classes:
            raise LabelError(
                f"the checkpoint '{self._path}' was trained on the classes {listed(learnt)}, but "
                f"now they are {listed(module._classes)}. Pass classes=... to the iterator, or "
                "give this run a directory of its own."
            )
        try:
            optional = {name for part in parts for name in part.model.engine.optional_states}
            _check_names(saved, module._named_arrays(on_host=False), optional)
            module.set_params(saved["arg"], saved["aux"])
            for part, flags in zip(parts, saved.get("requires_grad", ()), strict=False):
                # If it was this process that changed them, its script has had the last word.
                if part.update.optimizer.num_update < run.step:
                    for name, flag in flags.items():
                        (part.model.engine.own_parameters() or {})[name].requires_grad_(flag)
            for part, state in zip(parts, saved["optimizers"], strict=True):
                _load_optimizer(part, state)
        except (ParameterError, ShapeError) as error:
            raise type(error)(
                f"the checkpoint '{self._path}' is of another model ({error}). Give this run a "
                "directory of its own, or pass resume=False."
            ) from None
        load_callbacks_state_dict(self._callbacks, saved["callbacks"])

        same_workers = len(saved["workers"]) == process_group.size
        own = saved["workers"][process_group.rank if same_workers else 0]
        self._evaluator.load_state_dict(own["validation"], with_source=same_workers)
        if self._loader.is_resumed:
            load_metric_state_dict(run.metric, own["metric"])
            self._loss_parts.load_state_dict(own.get("loss_parts", []))
        if same_workers:
            # On other devices than before, the mean of the statistics has to do.
            pairs = list(zip((part.model for part in parts), own["devices"], strict=True))
            if all(len(model.replicas) == len(state["aux"]) for model, state in pairs):
                for model, state in pairs:
                    model.load_state_dict(state)
                for part, averages in zip(parts, own.get("averages", ()), strict=False):
                    part.update.average.load_devices_state_dict(part.model, averages)
            module._load_buckets_state_dict(own.get("buckets"))
            # The loader has set it too, but binding and initialising have drawn from it since.
            random.set_state(own["feed"]["random"])
        self._saved_at = {c: self._position() for c in self._checkpoints if c._holds(self._path)}
        logging.info('Resumed from "%s", at step %d of epoch %d', self._path, run.step, run.epoch)

    def _signalled_workers(self, *, waits: bool) -> Sequence[float]:
        """How many have had a signal, and how many SIGTERM, if the run is to stop here.

        Only those wait for the count. Unless that is all of them, it is acted on a step later.
        """
        caught, earlier, self._poll = self._signals.caught, self._poll, None
        self.is_about_to_stop = False
        if earlier and (counts := earlier())[0]:
            return counts
        poll = self._process_group.start_sums(caught > 0, caught == signal.SIGTERM)
        if waits or (caught and poll()[0] == self._process_group.size):
            return poll()
        self._poll, self.is_about_to_stop = poll, bool(caught)
        return 0, 0

    def _find(self, until: ExitStack) -> tuple[Path | None, Any]:
        found = filter(None, [each._open(self._run, until) for each in self._checkpoints])
        return max(found, key=lambda f: (f[1]["step"], f[1]["epoch"]), default=(None, None))

    def _with_shards(self, found: dict[str, Any]) -> dict[str, Any]:
        """`found`, with the values of any tensors that were sharded. Each worker reads its own."""
        if not any(tensor.is_meta for tensor in found["arg"].values()):
            return found
        engines = [part.model.engine for part in self._module._model_parts()]
        params = {n: p for engine in engines for n, p in (engine.own_parameters() or {}).items()}

        def allocate(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
            param = next((params[key] for key in reversed(name.split("/")) if key in params), None)
            if is_sharded(param):
                return empty_like(param, shape, dtype)
            return shards.on_host(name, shape, dtype)

        assert self._path is not None
        return archive.read(self._path, archive.RUN, allocate, self._process_group)

    def _position(self) -> tuple[int, ...]:
        return self._run.epoch, self._run.step, len(self._run.history)

    def _save(self, checkpoints: Sequence[Checkpoint]) -> bool:
        """Verify the run and save it, unless these all have it. Returns whether it did."""
        behind = [each for each in checkpoints if self._saved_at.get(each) != self._position()]
        if behind:
            self.verify()
        for checkpoint in behind:
            checkpoint._save(self._run, self.state_dict)
            self._saved_at[checkpoint] = self._position()
        return bool(behind)

    def _wait(self) -> None:
        for checkpoint in self._checkpoints:
            checkpoint._finish_writing()
        # No worker may leave, and so end the job or read the file, before it is written.
        self._process_group.all_reduce_counts(0)


def _trainable(part: ModelPart) -> dict[str, bool]:
    parameters = part.model.engine.own_parameters() or {}
    return {name: param.requires_grad for name, param in parameters.items()}


def _load_optimizer(part: ModelPart, state: dict[str, Any]) -> None:
    if (rule := part.update.config.rule) != state["rule"]:
        message = f"the checkpoint has {state['rule']}'s state, so {rule} starts without"
        warnings.warn(message, ModtrainWarning, stacklevel=2)
        state = {key: state[key] for key in state.keys() - {"origin", "foreign"}}
        state |= {"rule": rule, "states": {}}
    part.update.load_state_dict(part.model, state)


def _check_names(
    saved: dict[str, Any], params: Sequence[Mapping[str, Any]], optional: set[str]
) -> None:
    for kind, held in zip(("arg", "aux"), params, strict=True):
        if odd := sorted((saved[kind].keys() ^ held.keys()) - optional):
            raise ParameterError(f"only one of them has '{odd[0]}'")
        for name in saved[kind].keys() & held.keys():
            there, here = tuple(saved[kind][name].shape), tuple(held[name].shape)
            if there != here:
                raise ShapeError(f"'{name}' has shape {there} there, and {here} here")
