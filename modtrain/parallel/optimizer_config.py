"""From `optimizer=` and `optimizer_params=` to an optimizer, and later changes to its settings."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch

from .._optional import is_mxnet
from ..checkpoint import objects
from ..errors import ModtrainWarning
from ..optimizer import Optimizer, create
from ..optimizer.foreign import ForeignOptimizer
from ..optimizer.pytorch import TorchOptimizer
from .data_parallel import DataParallel


class Default(str):
    """Equal to MXNet's default, and yet not the same object as a name that a caller passes."""


DEFAULT_KVSTORE = Default("local")
DEFAULT_OPTIMIZER = Default("sgd")
DEFAULT_OPTIMIZER_PARAMS = tuple({"learning_rate": 0.01}.items())

# These go by parameter index, which is not stable, or describe the model.
_NOT_SETTINGS = frozenset(
    {"idx2name", "sym_info", "param_dict", "lr_scheduler", "num_update"}
    | {"_index_update_count", "_all_index_update_counts", "first_rates"}
    | {"_first_settings", "_known"}
)


class OptimizerConfig:
    """The `optimizer` of `model`, with the settings and the schedule that the script gave it.

    A resumed run needs those to tell its own changes from the user's. A setting that the script
    gives as it did before takes its saved value, such as a rate that was lowered on the way. One
    that it now gives otherwise applies as given.

    `rescale` is the `rescale_grad` that makes the model's gradients a mean.
    """

    def __init__(self, given: Any, settings: Any, model: DataParallel, rescale: float) -> None:
        self.optimizer = optimizer = _create(given, settings, model, rescale)
        self.rule = (
            optimizer.rule if isinstance(optimizer, ForeignOptimizer) else type(optimizer).__name__
        )
        self._given, self._given_settings = given, dict(settings or ())
        self._follows_batch = not is_instance(given) and "rescale_grad" not in dict(settings or ())
        self._settings = objects.fingerprints(optimizer, _NOT_SETTINGS)
        self._schedule = _describe(optimizer.lr_scheduler)

    def is_meant_by(self, given: Any, settings: dict[str, Any]) -> bool:
        """Whether a later `fit(optimizer=given)` asks for this optimizer."""
        is_same = given is self.optimizer or (given is self._given and not callable(given))
        if is_same and settings and isinstance(self.optimizer, ForeignOptimizer):
            return settings == self._given_settings
        is_named = isinstance(given, str) and given.lower() == self.rule.lower()
        return given is DEFAULT_OPTIMIZER or is_named or is_same

    def change(self, settings: dict[str, Any], rescale: Callable[[], float]) -> None:
        """Take these settings, and keep the others."""
        optimizer = self.optimizer
        changes = dict(settings)
        if isinstance(optimizer, ForeignOptimizer) and changes == self._given_settings:
            settings = changes = {}
        if changes and isinstance(optimizer, ForeignOptimizer):
            raise ValueError(f"pass optimizer= again to give {optimizer.rule} {list(changes)}")
        if "learning_rate" in settings:
            schedule = settings.get("lr_scheduler")
            if schedule is None:
                # An old schedule would override the rate that was asked for.
                changes["lr_scheduler"] = None
            elif schedule is optimizer.lr_scheduler and settings["learning_rate"] == optimizer.lr:
                # Setting a running schedule's base rate again would undo its decays.
                del changes["learning_rate"], changes["lr_scheduler"]
        elif settings.get("lr_scheduler") is optimizer.lr_scheduler:
            changes.pop("lr_scheduler", None)

        # The constructor checks the values, and ties a schedule to the rate.
        checked = type(optimizer)(**changes) if changes else optimizer
        attributes = ["lr" if name == "learning_rate" else name for name in changes]
        if unknown := [name for name in attributes if not hasattr(checked, name)]:
            raise ValueError(
                f"cannot change {unknown} of the running {type(optimizer).__name__}; "
                "call init_optimizer(..., force_init=True) to start a new one"
            )
        for name in attributes:
            setattr(optimizer, name, getattr(checked, name))
        self._follows_batch &= "rescale_grad" not in settings
        if self._follows_batch:
            optimizer.rescale_grad = rescale()
            attributes.append("rescale_grad")

        now = objects.fingerprints(optimizer, _NOT_SETTINGS)
        self._settings |= {name: now[name] for name in attributes if name in now}
        if "lr_scheduler" in attributes:
            self._schedule = _describe(optimizer.lr_scheduler)

    def state_dict(self) -> dict[str, Any]:
        schedules = objects.schedules(self.optimizer.lr_scheduler)
        return {
            "settings": objects.attributes(self.optimizer, _NOT_SETTINGS),
            "settings_given": self._settings,
            "schedule": [objects.attributes(schedule) for schedule in schedules],
            "schedule_given": self._schedule,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        given, settings = saved["settings_given"], saved["settings"].items()
        unchanged = {n: value for n, value in settings if given.get(n) == self._settings.get(n)}
        objects.assign(self.optimizer, unchanged)
        # Another schedule finds its own place from the number of updates.
        if saved["schedule_given"] == self._schedule:
            schedules = objects.schedules(self.optimizer.lr_scheduler)
            for schedule, attributes in zip(schedules, saved["schedule"], strict=False):
                objects.assign(schedule, attributes)


def is_instance(optimizer: Any) -> bool:
    """Whether it is one of ours or real MXNet's, and so brings its own `rescale_grad`."""
    return isinstance(optimizer, Optimizer) or is_mxnet(optimizer, "optimizer.Optimizer")


def _create(given: Any, settings: Any, model: DataParallel, rescale: float) -> Any:
    names, graph = model.indexed_names, model.engine.graph
    if is_instance(given):
        _check_instance(given, settings, rescale)
        optimizer = given
    elif isinstance(given, str):
        described = {} if graph is None else {"sym": graph, "param_idx2name": names}
        optimizer = create(given, **{**described, "rescale_grad": rescale, **dict(settings or ())})
    else:
        chosen = {} if settings is DEFAULT_OPTIMIZER_PARAMS else dict(settings or ())
        optimizer = _foreign(given, {"rescale_grad": rescale, **chosen}, model)
    if graph is None:
        # MXNet's rule for weight decay goes by names that only symbols have.
        optimizer._decays_by_name = False
        for kind in ("lr_mult", "wd_mult"):
            if multipliers := model.engine.multipliers(kind):
                setattr(optimizer, kind, multipliers | getattr(optimizer, kind, {}))
    optimizer.idx2name = optimizer.idx2name or names
    return optimizer


def _foreign(given: Any, settings: dict[str, Any], model: DataParallel) -> Any:
    if hasattr(given, "gradient_transformation"):  # optax.MultiSteps
        given = given.gradient_transformation()
    if getattr(given, "_fields", ()) == ("init", "update"):
        from ..optimizer.optax import OptaxOptimizer

        return OptaxOptimizer(given, model.engine, **settings)
    if isinstance(given, type) and issubclass(given, Optimizer):
        raise TypeError(f"expected an optimizer, but got a class: write {given.__name__}()")
    if not (callable(given) or isinstance(given, (torch.optim.Optimizer, list, tuple))):
        raise TypeError(
            "optimizer must be a name, an Optimizer, torch.optim optimizers or a function that "
            f"makes them from parameters, or an Optax transformation, but is {given!r}"
        )
    if (engine := model.engine).own_parameters() is not None:
        return TorchOptimizer(given, engine.own_parameters, **settings)  # type: ignore[arg-type]
    held = model.replicas[0].params
    parameters = {name: torch.nn.Parameter(held[name]) for name in model.param_names}
    return TorchOptimizer(given, lambda: parameters, **settings)


def _check_instance(optimizer: Any, settings: Any, rescale: float) -> None:
    if settings and settings is not DEFAULT_OPTIMIZER_PARAMS:
        message = "optimizer_params is ignored, as the optimizer is an instance and not a name"
        warnings.warn(message, ModtrainWarning, stacklevel=6)
    if not math.isclose(optimizer.rescale_grad, rescale):
        gradients = f"summed over the batch, so their mean would need 1/{round(1 / rescale)}"
        warnings.warn(
            f"the optimizer keeps its own rescale_grad={optimizer.rescale_grad:g}. Gradients are "
            f"{'a mean already' if rescale == 1 else gradients}.",
            ModtrainWarning,
            stacklevel=6,
        )


def _describe(schedule: Any) -> list[list[Any]]:
    members = objects.schedules(schedule)
    return [[type(member).__name__, objects.fingerprints(member)] for member in members]
