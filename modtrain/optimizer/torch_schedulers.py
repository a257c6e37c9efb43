"""PyTorch's learning-rate schedulers, stepped and saved with their optimizers."""

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from .._trees import leaves_with_paths, map_with_paths
from .._validation import as_list

Settings = dict[tuple[Any, ...], Any]
"""The numbers, strings and flags in a tree, by their paths."""


def is_torch_scheduler(given: Any) -> bool:
    """Whether it is one of them, or of timm's, or a list of them."""
    if isinstance(given, (list, tuple)):
        return bool(given) and all(map(is_torch_scheduler, given))
    return isinstance(given, LRScheduler) or _is_timms(given)


def _is_timms(scheduler: Any) -> bool:
    return hasattr(scheduler, "step_update") and hasattr(scheduler, "t_in_epochs")


class TorchSchedulers:
    """Steps `schedulers` at each `interval`. Those that wait for a plateau watch `monitor`."""

    def __init__(
        self,
        schedulers: Any,
        optimizers: Sequence[torch.optim.Optimizer],
        interval: str | None,
        monitor: str | None,
    ) -> None:
        self._schedulers: list[Any] = as_list(schedulers)
        if interval not in (None, "step", "epoch"):
            raise ValueError(f"lr_scheduler_interval must be 'step' or 'epoch', not {interval!r}")
        if not self._schedulers and (interval or monitor):
            raise ValueError(
                "lr_scheduler_interval and its monitor need one of PyTorch's schedulers"
            )
        for scheduler in self._schedulers:
            if not any(scheduler.optimizer is optimizer for optimizer in optimizers):
                raise ValueError(
                    f"the {type(scheduler).__name__} belongs to another optimizer than the one "
                    "that was passed as optimizer="
                )
        of_timm = [each for each in self._schedulers if _is_timms(each)]
        if any(hasattr(each, "lr_scheduler") for each in of_timm):
            raise ValueError("timm's plateau scheduler gets no metric: use ReduceLROnPlateau")
        units = {"epoch" if each.t_in_epochs else "step" for each in of_timm} | {interval} - {None}
        if len(units) > 1:
            raise ValueError("timm's schedulers count as t_in_epochs says, and all have to agree")
        self._by_epoch, self._monitor = units == {"epoch"}, monitor
        self.first = self._settings()
        self._steps = max((getattr(each, "last_epoch", 0) for each in self._schedulers), default=0)

    def __bool__(self) -> bool:
        return bool(self._schedulers)

    @property
    def are_at_start(self) -> bool:
        return bool(self._schedulers) and self._steps == 0

    def end_step(self) -> None:
        if not self._by_epoch:
            self._step()

    def end_epoch(self, record: Mapping[str, Any]) -> None:
        """`record` has None for a metric that this epoch has not measured."""
        if self._by_epoch:
            self._step()
        for scheduler in self._schedulers:
            is_plateau = isinstance(scheduler, ReduceLROnPlateau)
            if is_plateau and (value := self._value(scheduler.mode, record)) is not None:
                scheduler.step(value)

    def check_metrics(self, keys: Iterable[str]) -> None:
        for scheduler in self._schedulers:
            if isinstance(scheduler, ReduceLROnPlateau):
                self._watched(scheduler.mode, list(keys))

    def state_dict(self) -> dict[str, Any]:
        return {"first": self.first, "now": self._settings(), "steps": self._steps}

    def load_state_dict(self, state: Mapping[str, Any], *, as_before: bool) -> None:
        """Schedulers that the script has set up otherwise than before find their own place."""
        if as_before:
            saved = with_settings([s.state_dict() for s in self._schedulers], state["now"])
            for scheduler, own in zip(self._schedulers, saved, strict=True):
                scheduler.load_state_dict(own)
            self._steps = state["steps"]
        while self._steps < state["steps"]:
            self._step()

    def _step(self) -> None:
        self._steps += 1
        with warnings.catch_warnings():
            # Of a step before the optimizer's first, which has overflowed or was in an earlier run.
            warnings.filterwarnings("ignore", "Detected call of")
            for scheduler in self._schedulers:
                if _is_timms(scheduler):
                    (scheduler.step if self._by_epoch else scheduler.step_update)(self._steps)
                elif not isinstance(scheduler, ReduceLROnPlateau):
                    scheduler.step()

    def _value(self, mode: str, record: Mapping[str, Any]) -> float | None:
        return record[self._watched(mode, record)]

    def _settings(self) -> Settings:
        kinds = {(number,): type(each).__name__ for number, each in enumerate(self._schedulers)}
        return kinds | settings_in([each.state_dict() for each in self._schedulers])

    def _watched(self, mode: str, record: Collection[str]) -> str:
        keys = [key for prefix in ("val-", "train-") for key in record if key.startswith(prefix)]
        name = self._monitor or {"min": "loss", "max": "accuracy"}[mode]
        if found := [key for key in keys if name in (key, key.partition("-")[2])]:
            return found[0]
        raise ValueError(
            f"ReduceLROnPlateau watches {name!r}, but the run measures {keys}. Add it to "
            "eval_metric, or name another as 'lr_scheduler_monitor' in optimizer_params."
        )


def settings_in(tree: Any) -> Settings:
    leaves = ((path, _plain(leaf)) for path, leaf in leaves_with_paths(tree))
    return {
        path: leaf for path, leaf in leaves if isinstance(leaf, (int, float, str, list, type(None)))
    }


def with_settings(tree: Any, settings: Settings) -> Any:
    """`tree`, with these in the place of its own."""

    def replaced(path: tuple[Any, ...], leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and path in settings:
            return leaf.new_tensor(settings[path])
        return settings.get(path, leaf)

    return map_with_paths(replaced, tree)


def _plain(leaf: Any) -> Any:
    return leaf.tolist() if hasattr(leaf, "tolist") else leaf
