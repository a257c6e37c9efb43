"""From the devices' gradients to new weights: reduce, check, clip, apply, broadcast, average."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from .._distributed import ProcessGroup
from .._files import StrPath
from .._optional import is_mxnet
from .._validation import whole_number
from ..checkpoint import archive
from ..errors import ParameterError
from ..ndarray import NDArray
from ..ndarray.interop import as_tensor
from ..optimizer.flat import FlatUpdater, Slot
from ..optimizer.foreign import ForeignOptimizer, ForeignUpdater
from ..optimizer.mxnet_states import read_mxnet_states
from ..optimizer.transforms import EMA, DynamicLossScale, clip_by_global_norm
from .communicator import Communicator, GradientReducer
from .data_parallel import DataParallel
from .optimizer_config import DEFAULT_OPTIMIZER_PARAMS, OptimizerConfig, is_instance

# The first loss scale, for a loss that is a mean over the rows.
_FIRST_SCALE = 2**13


@dataclass(frozen=True)
class UpdateOptions:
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


class Gradients(NamedTuple):
    """What an update is about to apply: `rescale` times these flat arrays, before any clipping."""

    names: Sequence[str]
    arrays: Sequence[Tensor]
    rescale: float
    is_excused: Tensor | None
    """With loss scaling, whether they overflowed and a lower scale may cure that."""


class ParameterUpdate:
    """A model's optimizer, and all that surrounds its step.

    It steps on the first device and broadcasts the weights, so a process has one optimizer state
    however many devices it has. Every process takes the same step from the same all-reduced
    gradient. Modules that share parameters share one of these, so its methods take the `model`.
    """

    def __init__(
        self,
        optimizer: Any,
        settings: Any,
        model: DataParallel,
        process_group: ProcessGroup,
        options: UpdateOptions,
    ) -> None:
        self.options = options
        self.communicator = Communicator(model.devices, process_group)
        self.config = OptimizerConfig(optimizer, settings, model, self._mean_rescale(model))
        self.optimizer = self.config.optimizer
        self.inspectors: list[Callable[[Gradients], None]] = []
        self._names, self._grad_req = model.indexed_names, model.grad_req
        self.updater = self._new_updater(model)
        self._reducer = GradientReducer(self.communicator)
        self._joint: list[_DueStep] | None = None
        self._views: tuple[Tensor | None, list[str], list[Tensor]] = None, [], []
        self._ema: EMA | None = None
        self._loss_scale: DynamicLossScale | None = None
        if model.engine.scales_loss:
            rows = 0 if model.engine.averages_loss else model.batch_size
            self._loss_scale = DynamicLossScale(_FIRST_SCALE / 2 ** rows.bit_length())
            model.set_loss_scale(self._loss_scale.scale)
        model.sync_params(self.communicator)

    def step(self, model: DataParallel) -> None:
        """Reduce the devices' gradients, and update the weights if this batch completes a step."""
        gradients = model.flat_gradients()
        if self._uses_gradients_as_they_are:
            self._submit(model, self.communicator.reduce(gradients))
            return
        self._reducer.add(gradients, model.loss_weight)
        if self._reducer.batches >= self.options.accumulate:
            self.flush(model)

    def flush(self, model: DataParallel) -> None:
        """Update from the gradients so far, however few batches they cover."""
        self._submit(model, self._reducer.all_reduce())

    def _submit(self, model: DataParallel, gradients: Tensor) -> None:
        self._follow(model)
        if self._joint is None:
            self._finish_steps([_DueStep(self, model, gradients)])
        else:
            self._joint.append(_DueStep(self, model, gradients))

    @staticmethod
    def _finish_steps(steps: Sequence[_DueStep]) -> None:
        """The rest of the update. A chain's gradients count as one vector: all step, or none."""
        # Backward has unscaled the gradients. An overflow lowers the scale, and skips the step.
        overflowed = is_excused = None
        for update, model, gradients in steps:
            if (loss_scale := update._loss_scale) is not None:
                own = loss_scale.observe(gradients)
                model.set_loss_scale(loss_scale.scale)
                overflowed, is_excused = map(_either, (overflowed, is_excused), own)

        inspectors, bound = steps[0].update.inspectors, steps[0].update.options.clip_norm
        if (inspectors or bound < math.inf) and (whole := _as_one_vector(steps, is_excused)):
            for inspect in inspectors:
                inspect(whole)
            if bound < math.inf:
                flats = [step.gradients for step in steps]
                clip_by_global_norm(flats, whole.arrays, bound / abs(whole.rescale))

        for update, model, gradients in steps:
            weights, context = (
                [replica.params.flat for replica in model.replicas],
                model.contexts[0],
            )
            if overflowed is None:
                update.updater.step(weights[0], gradients, context)
            else:
                skip = overflowed.to(gradients.device)
                update.updater.step_unless(skip, weights[0], gradients, context)

            # Where the rule adds noise, each process has drawn its own.
            is_random = getattr(update.optimizer, "_is_random", False)
            update.communicator.broadcast(weights, from_rank_zero=is_random)

            if update.options.ema:
                update._ema = update._ema or EMA(weights[0])
                update._ema.add(weights[0], update.options.ema)

    @staticmethod
    @contextmanager
    def jointly(updates: Sequence[ParameterUpdate]) -> Iterator[None]:
        """The steps of a chain's modules wait for the end of `with`, and are applied as one."""
        steps: list[_DueStep] = []
        # In a chain within a chain, the outer one collects them.
        updates = [update for update in updates if update._joint is None]
        for update in updates:
            update._joint = steps
        try:
            yield
        finally:
            for update in updates:
                update._joint = None
        if steps:
            ParameterUpdate._finish_steps(steps)

    @property
    def process_group(self) -> ProcessGroup:
        return self.communicator.process_group

    @property
    def is_accumulating(self) -> bool:
        """Whether there are gradients that no step has used yet."""
        return self._reducer.batches > 0

    def is_optimizer_alone(self, model: DataParallel) -> bool:
        """Whether a step is no more than the sum over `model`'s devices and `updater`'s step."""
        has_extras = self.inspectors or self._loss_scale or self.options.ema
        is_current = model.grad_req is self._grad_req
        return self._uses_gradients_as_they_are and is_current and not has_extras

    def restart(self, model: DataParallel) -> None:
        """Begin a run from no gradients, and from the same parameters in all processes."""
        self._reducer.batches = 0
        model.sync_params(self.communicator)

    @contextmanager
    def averaged(self, model: DataParallel) -> Iterator[None]:
        """Within `with`, the devices hold the moving average of the weights, if there is one."""
        weights = [replica.params.flat for replica in model.replicas]

        def hold(values: Tensor) -> None:
            model.engine.wait()
            weights[0].copy_(values)
            self.communicator.broadcast(weights)

        model.engine.wait()
        trained = weights[0].clone()
        try:
            hold(self._ema.flat if self._ema else trained)
            yield
        finally:
            hold(trained)

    def reconfigured(
        self,
        optimizer: Any,
        settings: Any,
        model: DataParallel,
        process_group: ProcessGroup,
        changes: dict[str, Any],
    ) -> ParameterUpdate:
        """What a later `fit` trains with. The same rule keeps its state; another starts afresh."""
        options = replace(self.options, **changes)
        if self.config.is_meant_by(optimizer):
            self.communicator.process_group, self.options = process_group, options
            is_given = settings is not DEFAULT_OPTIMIZER_PARAMS and not is_instance(optimizer)
            given = dict(settings or ()) if is_given else {}
            self.config.change(given, lambda: self._mean_rescale(model))
            return self
        other = ParameterUpdate(optimizer, settings, model, process_group, options)
        if other.config.rule == self.config.rule:
            other.updater.adopt_state(self.updater)
        other._ema = self._ema
        return other

    def state_dict(self, model: DataParallel) -> dict[str, Any]:
        """The live state by parameter name, so that it fits any devices and any engine."""
        model.engine.wait()
        optimizer, names = self.optimizer, self._names
        counts = optimizer._index_update_count
        state = {
            "rule": self.config.rule,
            "num_update": optimizer.num_update,
            "counts": {names[index]: count for index, count in counts.items() if index in names},
            "states": {names[index]: _ours(own) for index, own in self.updater.states.items()},
            "origin": self.config.state_dict(),
        }
        if isinstance(optimizer, ForeignOptimizer):
            state["foreign"] = optimizer.get_state()
        if self._ema:
            arrays = model.replicas[0].params.views(self._ema.flat)
            state["average"] = {"mass": self._ema.mass, "params": arrays}
        if self._loss_scale:
            state["loss_scale"] = self._loss_scale.state_dict()
        return state

    def load_state_dict(self, model: DataParallel, state: Mapping[str, Any]) -> None:
        """Go on from `state_dict`, or from what a file of MXNet's holds of that."""
        optimizer, rule = self.optimizer, self.config.rule
        index_of = {name: index for index, name in self._names.items()}
        if unknown := [name for name in state["states"] if name not in index_of]:
            raise ParameterError(
                f"the optimizer state is for '{unknown[0]}', which the model lacks"
            )
        if state.get("rule", rule) != rule:
            raise ParameterError(
                f"the optimizer state is {state['rule']}'s, but the optimizer is {rule}"
            )
        model.engine.wait()
        if "foreign" in state:
            optimizer.set_state(state["foreign"])
        self.updater.load_states({index_of[name]: own for name, own in state["states"].items()})
        self._reducer.batches = 0
        if state["num_update"] is not None:
            optimizer.num_update, counts = state["num_update"], optimizer._index_update_count
            # The optimizer may also serve other modules of a chain.
            for index in self._names:
                counts.pop(index, None)
            counts.update({index_of[name]: count for name, count in state["counts"].items()})
        if "origin" in state:
            self.config.load_state_dict(state["origin"])

        self._ema, params = None, model.replicas[0].params
        if self.options.ema and (average := state.get("average")):
            self._ema = EMA(params.flat)
            self._ema.mass = average["mass"]
            for name, view in params.views(self._ema.flat).items():
                view.copy_(average["params"][name])
        if self._loss_scale and "loss_scale" in state:
            self._loss_scale.load_state_dict(state["loss_scale"])
            model.set_loss_scale(self._loss_scale.scale)

    @property
    def _uses_gradients_as_they_are(self) -> bool:
        """Whether nothing adds to them or clips them, which would need the reducer's buffer."""
        options = self.options
        return options.accumulate == self.process_group.size == 1 and options.clip_norm == math.inf

    def _mean_rescale(self, model: DataParallel) -> float:
        """The `rescale_grad` that turns a step's sum over rows into their mean."""
        if model.engine.graph is None:
            return 1.0
        (rows,) = self.process_group.all_reduce_counts(model.batch_size)
        return 1 / (rows * self.options.accumulate)

    def _follow(self, model: DataParallel) -> None:
        """Go on with another binding, which may train other parameters of the same model."""
        if model.grad_req is not self._grad_req:
            self._grad_req = model.grad_req
            if self._slots(model) != self.updater.slots:
                before, self.updater = self.updater, self._new_updater(model)
                self.updater.adopt_state(before)
                self._views = None, [], []

    def _new_updater(self, model: DataParallel) -> Any:
        if isinstance(self.optimizer, ForeignOptimizer):
            return ForeignUpdater(self.optimizer, self._slots(model), model.replicas[0].params.flat)
        return FlatUpdater(self.optimizer, self._slots(model))

    def _slots(self, model: DataParallel) -> list[Slot]:
        index_of = {name: index for index, name in self._names.items()}
        return [
            Slot(index_of[name], at.offset, at.shape, at.strides)
            for name, at in model.replicas[0].params.slices.items()
            if model.grad_req.get(name, "null") != "null"
        ]

    def _trained_views(self, flat: Tensor) -> tuple[list[str], list[Tensor]]:
        """The names of the trained parameters, and where each lies in `flat`."""
        if self._views[0] is not flat:
            slots = self.updater.slots
            names = [self._names[slot.index] for slot in slots]
            self._views = flat, names, [flat[slot.offset : slot.end] for slot in slots]
        return self._views[1:]


class _DueStep(NamedTuple):
    update: ParameterUpdate
    model: DataParallel
    gradients: Tensor
    """Flat, and all-reduced."""


def read_optimizer_state(path: StrPath, param_names: list[str]) -> dict[str, Any]:
    """The state in a `.states` file: ours, or the pickle that MXNet writes."""
    if archive.is_archive(path):
        return archive.read(path, archive.OPTIMIZER)
    return read_mxnet_states(path, param_names)._asdict()


def _ours(state: Any) -> Any:
    """`state` with our arrays in the place of real MXNet's."""
    if isinstance(state, (list, tuple)):
        return (list if isinstance(state, list) else tuple)(map(_ours, state))
    return NDArray(as_tensor(state)) if is_mxnet(state, "ndarray.NDArray") else state


def _as_one_vector(steps: Sequence[_DueStep], is_excused: Tensor | None) -> Gradients | None:
    """The trained parameters' gradients, on the first one's device and at its `rescale_grad`."""
    trained = [step for step in steps if step.update.updater.slots]
    if not trained:
        return None
    device, rescale = trained[0].gradients.device, trained[0].update.optimizer.rescale_grad
    names, arrays = [], []
    for update, _, gradients in trained:
        own_names, own = update._trained_views(gradients)
        if (gradients.device, update.optimizer.rescale_grad) != (device, rescale):
            factor = update.optimizer.rescale_grad / rescale
            own = [array.to(device) * factor for array in own]
        names += own_names
        arrays += own
    return Gradients(names, arrays, rescale, None if is_excused is None else is_excused.to(device))


def _either(before: Tensor | None, now: Tensor) -> Tensor:
    return now if before is None else before | now.to(before.device)
