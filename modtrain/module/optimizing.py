"""A module's optimizer: making it, stepping it, and retuning it between calls of `fit`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from .._distributed import ProcessGroup
from .._validation import whole_number
from ..callback.base import Gradients
from ..errors import ParameterError
from ..optimizer.flat import Slot
from ..optimizer.foreign import ForeignOptimizer
from .averaging import WeightAverage
from .executor_group import DataParallelExecutorGroup
from .gradients import GradientSum, LossScale
from .optimizer_choice import (
    DEFAULT_OPTIMIZER,
    DEFAULT_OPTIMIZER_PARAMS,
    is_instance,
    make_optimizer,
    make_updater,
    rule_of,
)
from .origin import Origin
from .updating import Update, carry_out

# The first loss scale, for a loss that is a mean over the rows.
_FIRST_SCALE = 2**13


@dataclass(frozen=True)
class Options:
    """How gradients become an update, beside the optimizer's own settings."""

    accumulate: int = 1
    clip_norm: float = math.inf
    ema: float = 0.0

    def __post_init__(self) -> None:
        whole_number("accumulate", self.accumulate, 1)
        if not self.clip_norm > 0:
            raise ValueError(f"clip_norm must be above 0, but is {self.clip_norm}")
        if not 0 <= self.ema < 1:
            raise ValueError(f"ema is a decay from 0 to below 1, such as 0.999, but is {self.ema}")


class Optimizing:
    """Updates the first device's parameters from the summed gradients, and sends them on.

    There is one optimizer state a process, however many devices there are. Every worker takes the
    same step from the same sum, so their weights stay equal without being sent.
    """

    def __init__(
        self,
        optimizer: Any,
        settings: Any,
        group: DataParallelExecutorGroup,
        workers: ProcessGroup,
        options: Options,
    ) -> None:
        self.names = dict(enumerate(group.param_names, group.first_index))
        self.workers, self.options = workers, options
        self._follows_batch = not is_instance(optimizer) and "rescale_grad" not in dict(
            settings or ()
        )
        self._given = optimizer
        self.optimizer = make_optimizer(optimizer, settings, group, self._mean_rescale(group))
        self.origin = Origin(self.optimizer)
        self.updater = make_updater(self.optimizer, self._slots_of(group), group)
        self.inspectors: list[Callable[[Gradients], None]] = []
        self.waiting: list[Update] | None = None
        """Where a step waits for those of the model's other modules, while there are such."""
        self.average: WeightAverage | None = None
        self.loss_scale: LossScale | None = None
        if group.engine.scales_loss:
            rows = 0 if group.engine.averages_loss else group.batch_size
            self.loss_scale = LossScale(_FIRST_SCALE / 2 ** rows.bit_length())
            self.send_loss_scale(group)
        self._grad_req = group.grad_req
        self._sum = GradientSum()
        self._spans: tuple[torch.Tensor | None, list[str], list[torch.Tensor]] = None, [], []
        self.align_workers(group)

    @property
    def is_accumulating(self) -> bool:
        """Whether there are gradients that no update has used yet."""
        return self._sum.batches > 0

    def step(self, group: DataParallelExecutorGroup) -> None:
        """Take in the devices' gradients, and update if they complete a step."""
        gradients, options = group.summed_gradients(), self.options
        if options.accumulate == self.workers.size == 1 and options.clip_norm == math.inf:
            self._update(group, gradients)
            return
        self._sum.add(gradients, group.loss_weight)
        if self._sum.batches >= options.accumulate:
            self.flush(group)

    def flush(self, group: DataParallelExecutorGroup) -> None:
        """Update from the gradients so far, however few batches they cover."""
        self._update(group, self._sum.take(self.workers))

    def forget_gradients(self) -> None:
        self._sum.batches = 0

    def align_workers(self, group: DataParallelExecutorGroup) -> None:
        """Give every worker the parameters of rank 0."""
        if self.workers.size == 1:
            return
        first = group.replicas[0]
        models = self.workers.all_gather_object([dict(first.params.slices), dict(first.aux.slices)])
        if odd := [rank for rank, model in enumerate(models) if model != models[0]]:
            raise ParameterError(f"worker {odd[0]} has another model, or engine, than worker 0")
        group.engine.wait()
        self.workers.broadcast(first.params.flat)
        self.workers.broadcast(first.aux.flat)
        group.broadcast_params()
        for other in group.replicas[1:]:
            other.aux.flat.copy_(first.aux.flat)

    def send_loss_scale(self, group: DataParallelExecutorGroup) -> None:
        if self.loss_scale is not None:
            for replica in group.replicas:
                replica.loss_scale.copy_(self.loss_scale.scale)

    def retuned(
        self,
        optimizer: Any,
        settings: Any,
        group: DataParallelExecutorGroup,
        workers: ProcessGroup,
        changes: dict[str, Any],
    ) -> Optimizing:
        """What a later `fit` trains with. The same rule keeps its state; another starts afresh."""
        options, rule = replace(self.options, **changes), rule_of(self.optimizer)
        is_same = optimizer is self.optimizer or (
            optimizer is self._given and not callable(optimizer)
        )
        is_named = isinstance(optimizer, str) and optimizer.lower() == rule.lower()
        if optimizer is DEFAULT_OPTIMIZER or is_named or is_same:
            self.workers, self.options = workers, options
            is_given = settings is not DEFAULT_OPTIMIZER_PARAMS and not is_instance(optimizer)
            self._apply(dict(settings or ()) if is_given else {}, group)
            return self
        other = Optimizing(optimizer, settings, group, workers, options)
        if rule_of(other.optimizer) == rule:
            other.updater.adopt_state(self.updater)  # type: ignore[arg-type]
        other.average = self.average
        return other

    def take_step(
        self, group: DataParallelExecutorGroup, gradients: torch.Tensor, skip: torch.Tensor | None
    ) -> None:
        """Move the weights, unless the 0-d `skip` is true."""
        first = group.replicas[0]
        weights = first.params.flat
        if skip is None:
            self.updater.step(weights, gradients, first.context)
        else:
            self.updater.step_unless(skip, weights, gradients, first.context)
        if getattr(self.optimizer, "_is_random", False):
            self.workers.broadcast(weights)  # Each worker has drawn noise of its own.
        group.broadcast_params()
        if self.options.ema:
            self.average = self.average or WeightAverage(weights)
            self.average.add(weights, self.options.ema)

    def trained_spans(self, flat: torch.Tensor) -> tuple[list[str], list[torch.Tensor]]:
        """The names of the trained parameters, and where each lies in `flat`."""
        if self._spans[0] is not flat:
            slots = self.updater.slots
            names = [self.names[slot.index] for slot in slots]
            self._spans = flat, names, [flat[slot.offset : slot.end] for slot in slots]
        return self._spans[1:]

    def _update(self, group: DataParallelExecutorGroup, gradients: torch.Tensor) -> None:
        if group.grad_req is not self._grad_req:
            self._serve(group)
        if self.waiting is None:
            carry_out([Update(self, group, gradients)])
        else:
            self.waiting.append(Update(self, group, gradients))

    def _mean_rescale(self, group: DataParallelExecutorGroup) -> float:
        """The `rescale_grad` that turns a step's sum over rows into their mean."""
        if group.engine.graph is None:
            return 1.0
        return 1 / (self.workers.all_reduce_counts(group.batch_size)[0] * self.options.accumulate)

    def _apply(self, settings: dict[str, Any], group: DataParallelExecutorGroup) -> None:
        optimizer = self.optimizer
        changes = dict(settings)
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
            optimizer.rescale_grad = self._mean_rescale(group)
            attributes.append("rescale_grad")
        self.origin.renew(optimizer, attributes)

    def _serve(self, group: DataParallelExecutorGroup) -> None:
        """Go on with another binding, which may train other parameters of the same model."""
        self._grad_req = group.grad_req
        if (slots := self._slots_of(group)) != self.updater.slots:
            before, self.updater = self.updater, make_updater(self.optimizer, slots, group)
            self.updater.adopt_state(before)  # type: ignore[arg-type]
            self._spans = None, [], []

    def _slots_of(self, group: DataParallelExecutorGroup) -> list[Slot]:
        index_of = {name: index for index, name in self.names.items()}
        return [
            Slot(index_of[name], *place[:3])
            for name, place in group.replicas[0].params.slices.items()
            if group.grad_req.get(name, "null") != "null"
        ]
