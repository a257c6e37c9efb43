"""From the devices' gradients to new weights: reduce, check, clip, apply, broadcast, average."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from .._distributed import ProcessGroup
from .._files import StrPath
from .._optional import is_mxnet
from .._trees import map_arrays
from .._validation import whole_number
from ..checkpoint import archive
from ..engine.replica import Arrays, FlatArrays, GradientSinks, Shards, in_memory_order
from ..errors import ParameterError, UnsupportedError
from ..ndarray import NDArray
from ..ndarray.interop import as_tensor
from ..optimizer.flat import FlatUpdater, Slot
from ..optimizer.foreign import ForeignOptimizer, ForeignUpdater
from ..optimizer.mxnet_states import read_mxnet_states
from ..optimizer.pytorch import TorchOptimizer
from ..optimizer.rules import BUILT_IN
from ..optimizer.separate import SeparateUpdater
from ..optimizer.transforms import DynamicLossScale, clip_by_global_norm
from .averaging import ModelAverage
from .data_parallel import DataParallel
from .graphed_update import GraphedUpdate
from .optimizer_config import DEFAULT_OPTIMIZER_PARAMS, OptimizerConfig, is_instance
from .reducer import GradientReducer
from .split_update import SplitUpdate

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
    shards: Shards | None = None
    """Set if they are this worker's parts of the gradients."""


class ParameterUpdate:
    """A model's optimizer, and all that surrounds its step.

    A process has one optimizer state, on its first device, which steps and broadcasts the weights
    unless a `SplitUpdate` shares that work out. Every process takes the same step from the same
    all-reduced gradient. Modules that share parameters share one of these, so its methods take the
    `model`.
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
        self.communicator = model.communicator.across(process_group)
        self.config = OptimizerConfig(optimizer, settings, model, self._mean_rescale(model))
        self.optimizer = self.config.optimizer
        self.inspectors: list[Callable[[Gradients], None]] = []
        self._names, self._grad_req = model.indexed_names, model.grad_req
        self._indices = {name: index for index, name in self._names.items()}
        self._trained = _trained_names(model)
        self.updater = self._new_updater(model)
        self.average = ModelAverage()
        self._is_sharded = model.engine.shard_workers is not None
        _check_shardable(self.optimizer, model, process_group)
        # FSDP2 has reduced a shard's gradient by the end of the backward pass.
        reducing = model.communicator if self._is_sharded else self.communicator
        self._reducer = GradientReducer(reducing, of_means=model.engine.averages_loss)
        self._split, self._graphed = SplitUpdate(), GraphedUpdate()
        self._joint: list[_DueStep] | None = None
        self._loss_scale: DynamicLossScale | None = None
        if model.engine.scales_loss:
            rows = 0 if model.engine.averages_loss else model.batch_size
            self._loss_scale = DynamicLossScale(_FIRST_SCALE / 2 ** rows.bit_length())
            model.set_loss_scale(self._loss_scale.scale)
        model.weights.broadcast_from_rank_0(self.communicator.process_group)

    def step(self, model: DataParallel) -> None:
        """Reduce the devices' gradients, and update the weights if this batch completes a step."""
        model.require_gradients()
        first = model.replicas[0]
        if (
            SplitUpdate.suits(model, self.updater)
            and self._joint is None
            and self.is_optimizer_alone(model)
        ):
            self._split.step(model, self.updater)
            return
        if not self._needs_total(model):
            self._submit(model, self._reducer.over_devices(model.replicas))
            return
        # A parameter's hooks see each batch's gradient, over all devices.
        on_each = self.options.accumulate > 1 and not first.has_gradient_hooks
        gradients = self._reducer.add(model.replicas, model.loss_weight, on_each=on_each)
        if self._reducer.batches >= self.options.accumulate:
            self.flush(model)
        else:
            first.show_gradients(gradients)

    def flush(self, model: DataParallel) -> None:
        """Update from the gradients so far, however few batches they cover."""
        self._submit(model, self._reducer.all_reduce(model.replicas, model.trained_names()))

    def takes_gradients_early(self, model: DataParallel) -> bool:
        """Whether `sinks` would spare a second set of gradients, or overlap their all-reduce."""
        if len(model.replicas) > 1 or self._is_sharded or not self._needs_total(model):
            return False
        gains = model.replicas[0].skips_unused or self._sends_early(model)
        return gains and not self._loss_scale and "add" not in model.grad_req.values()

    def sinks(self, model: DataParallel) -> GradientSinks:
        """For a backward pass whose weight is known by now, and that `step` will follow."""
        reducer, weight, sends = self._reducer, model.loss_weight, self._sends_early(model)
        reducer.start_taking(model.replicas[0], weight, model.trained_names() if sends else None)
        seeing = partial(reducer.see, weight=weight) if sends else None
        return GradientSinks(partial(reducer.take, weight=weight), seeing)

    def _sends_early(self, model: DataParallel) -> bool:
        ends_step = self._reducer.batches + 1 >= self.options.accumulate
        # Buckets would get between BatchNorm's sums, and not at the same places on all workers.
        return ends_step and self.process_group.size > 1 and not model.needs_all_workers

    def _submit(self, model: DataParallel, gradients: Arrays) -> None:
        self._follow(model)
        step = _DueStep(self, model, gradients.only(self._trained))
        model.replicas[0].show_gradients(step.gradients)
        if self._joint is None:
            self._finish_steps([step])
        else:
            self._joint.append(step)

    @staticmethod
    def _finish_steps(steps: Sequence[_DueStep]) -> None:
        """The rest of the update. A chain's gradients count as one vector: all step, or none."""
        # Backward has unscaled the gradients. An overflow lowers the scale, and skips the step.
        overflowed = is_excused = None
        for update, model, gradients in steps:
            if (loss_scale := update._loss_scale) is not None and gradients:
                own = loss_scale.observe(gradients.buffers, _total_of(model.replicas[0].shards))
                model.set_loss_scale(loss_scale.scale)
                overflowed, is_excused = map(_either, (overflowed, is_excused), own)

        inspectors, bound = steps[0].update.inspectors, steps[0].update.options.clip_norm
        if (inspectors or bound < math.inf) and (whole := _as_one_vector(steps, is_excused)):
            for inspect in inspectors:
                inspect(whole)
            if bound < math.inf:
                buffers = [step.gradients.buffers for step in steps]
                length = bound / abs(whole.rescale)
                clip_by_global_norm(buffers, whole.arrays, length, _total_of(whole.shards))

        for update, model, gradients in steps:
            first, decay = model.replicas[0], update.options.ema
            if decay:
                update.average.track(model, list(gradients))
            update._apply(
                model, gradients, None if overflowed is None else overflowed.to(first.device)
            )

            # Where the rule adds noise, each process has drawn its own.
            if getattr(update.optimizer, "_is_random", False):
                model.weights.broadcast_from_rank_0(update.communicator.process_group)
            model.weights.broadcast()

            if decay:
                update.average.add(model, decay)

    def _is_graphed(self, model: DataParallel) -> bool:
        """Where launching its kernels would take a good part of a step, on tensors that stay."""
        is_alone = len(model.replicas) == 1 and model.execs[0].is_short
        return is_alone and self.updater.is_portable and not self._needs_total(model)

    def _apply(self, model: DataParallel, gradients: Any, skip: Tensor | None) -> None:
        """The optimizer's step, on the first device."""
        updater, context, first = self.updater, model.contexts[0], model.replicas[0]
        apply = None
        if skip is None and self._is_graphed(model):
            apply = partial(self._graphed.apply, model.execs[0])
        else:
            first.launches.flush()
        if isinstance(updater, ForeignUpdater):
            updater.step(gradients, skip)
            return
        weights: Any = first.params
        if not isinstance(updater, FlatUpdater):
            indexed = [(self._indices[n], weights[n], grad) for n, grad in gradients.items()]
            updater.step_each(indexed, context, skip, apply)
        elif skip is None:
            updater.step(weights.flat, gradients.flat, context, apply)
        else:
            updater.step_unless(skip, weights.flat, gradients.flat, context)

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
        options, is_current = self.options, model.grad_req is self._grad_req
        has_extras = (
            self.inspectors or self._loss_scale or options.ema or options.clip_norm < math.inf
        )
        return is_current and not has_extras and not self._needs_total(model)

    def restart(self, model: DataParallel) -> None:
        """Begin a run from no gradients, and from the same parameters in all processes."""
        self._reducer.restart()
        model.weights.broadcast_from_rank_0(self.communicator.process_group)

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
        is_given = settings is not DEFAULT_OPTIMIZER_PARAMS and not is_instance(optimizer)
        given = dict(settings or ()) if is_given else {}
        if self.config.is_meant_by(optimizer, given):
            _check_shardable(self.optimizer, model, process_group)
            self.communicator.process_group, self.options = process_group, options
            self.config.change(given, lambda: self._mean_rescale(model))
            return self
        other = ParameterUpdate(optimizer, settings, model, process_group, options)
        if other.config.rule == self.config.rule:
            other.updater.adopt_state(self.updater)
        other.average = self.average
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
            "states": {
                names[index]: _converted(model.engine.as_stored, names[index], _ours(own))
                for index, own in self.updater.states.items()
            },
            "origin": self.config.state_dict(),
        }
        if isinstance(optimizer, ForeignOptimizer):
            state["foreign"] = optimizer.get_state()
        if self.average:
            state["average"] = self.average.state_dict(model)
        if self._loss_scale:
            state["loss_scale"] = self._loss_scale.state_dict()
        return state

    def load_state_dict(self, model: DataParallel, state: Mapping[str, Any]) -> None:
        """Go on from `state_dict`, or from what a file of MXNet's holds of that."""
        optimizer, rule = self.optimizer, self.config.rule
        index_of = self._indices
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
        held = {n: _converted(model.engine.as_held, n, own) for n, own in state["states"].items()}
        self.updater.load_states({index_of[name]: own for name, own in held.items()})
        self._reducer.restart()
        if state["num_update"] is not None:
            optimizer.num_update, counts = state["num_update"], optimizer._index_update_count
            # The optimizer may also serve other modules of a chain.
            for index in self._names:
                counts.pop(index, None)
            counts.update({index_of[name]: count for name, count in state["counts"].items()})
        if "origin" in state:
            self.config.load_state_dict(state["origin"])

        self.average = ModelAverage()
        if self.options.ema and "average" in state:
            self.average.load_state_dict(model, state["average"])
        if self._loss_scale and "loss_scale" in state:
            self._loss_scale.load_state_dict(state["loss_scale"])
            model.set_loss_scale(self._loss_scale.scale)

    def _needs_total(self, model: DataParallel) -> bool:
        """Whether they are added up, or clipped while a script may still read the device's own."""
        first, options = model.replicas[0], self.options
        is_clipped = options.clip_norm < math.inf and (
            first.has_live_arrays or not first.skips_unused
        )
        is_all_reduced = self.process_group.size > 1 and not self._is_sharded
        return options.accumulate > 1 or is_all_reduced or is_clipped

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
            if (trained := _trained_names(model)) != self._trained:
                self._trained = trained
                before, self.updater = self.updater, self._new_updater(model)
                self.updater.adopt_state(before)

    def _new_updater(self, model: DataParallel) -> Any:
        optimizer, params, indices = self.optimizer, model.replicas[0].params, self._indices
        if isinstance(optimizer, TorchOptimizer):
            model.engine.follow_with(optimizer.optimizers)
            return ForeignUpdater(optimizer)
        if not isinstance(params, FlatArrays):
            return SeparateUpdater(
                optimizer, {indices[n]: tuple(p.shape) for n, p in params.items()}
            )
        slots = {
            name: Slot(indices[name], at.offset, at.shape, at.strides)
            for name, at in params.slices.items()
            if name in self._trained
        }
        if isinstance(optimizer, ForeignOptimizer):
            optimizer.attach(params, slots)
            return ForeignUpdater(optimizer)
        return FlatUpdater(optimizer, list(slots.values()))


class _DueStep(NamedTuple):
    update: ParameterUpdate
    model: DataParallel
    gradients: Arrays
    """Those of the trained parameters, all-reduced."""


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


def _converted(convert: Callable[[str, Tensor], Tensor], name: str, state: Any) -> Any:
    """`state`, with `convert` of each of our arrays in it."""

    def each(array: Any) -> Any:
        if not isinstance(array, NDArray):
            return array
        new = convert(name, array._tensor)
        return array if new is array._tensor else NDArray(new)

    return map_arrays(each, state)


def _total_of(shards: Shards | None) -> Callable[[Tensor], Tensor] | None:
    return shards.total if shards else None


def _check_shardable(optimizer: Any, model: DataParallel, process_group: ProcessGroup) -> None:
    if model.engine.shard_workers is None:
        return
    if process_group is not model.engine.shard_workers:
        raise ValueError("the model is sharded over the workers, so it needs kvstore='dist_sync'")
    is_elementwise = type(optimizer) in BUILT_IN and optimizer._is_elementwise
    if not (is_elementwise or isinstance(optimizer, TorchOptimizer)):
        raise UnsupportedError(
            f"{type(optimizer).__name__} would take a shard for the whole parameter. Use an "
            "element-wise built-in optimizer, or one of torch.optim."
        )


def _trained_names(model: DataParallel) -> set[str]:
    return {name for name in model.param_names if model.grad_req.get(name, "null") != "null"}


def _as_one_vector(steps: Sequence[_DueStep], is_excused: Tensor | None) -> Gradients | None:
    """The trained parameters' gradients, on the first one's device and at its `rescale_grad`."""
    trained = [step for step in steps if step.gradients]
    if not trained:
        return None
    device, rescale = trained[0].model.devices[0], trained[0].update.optimizer.rescale_grad
    names, arrays = list[str](), []
    for update, model, gradients in trained:
        own = list(map(in_memory_order, gradients.values()))
        if (model.devices[0], update.optimizer.rescale_grad) != (device, rescale):
            factor = update.optimizer.rescale_grad / rescale
            own = [array.to(device) * factor for array in own]
        names += gradients
        arrays += own
    is_excused = None if is_excused is None else is_excused.to(device)
    return Gradients(names, arrays, rescale, is_excused, trained[0].model.replicas[0].shards)


def _either(before: Tensor | None, now: Tensor) -> Tensor:
    return now if before is None else before | now.to(before.device)
