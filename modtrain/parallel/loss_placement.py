"""Choosing where a loss of the user's is computed, once a batch is split between devices.

Its outputs are gathered if that gives it all that it reads. A model's own loss cannot be, and has
to be a weighted mean over the shards. That is tried on a few rows of the first batch, and if it is
not, one device runs each batch whole.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..batch.normalise import InputSpec
from ..batch.tree import ArrayTree
from ..engine.network import DryPass, LossPlacement, NetworkEngine
from ..engine.network_executor import NetworkExecutor, unwrapped
from ..engine.objective import ShardForm
from ..engine.outputs import named_outputs
from ..engine.transfer import fill
from ..errors import ModtrainWarning
from ..symbol.rows import RowAxis
from .batch_loss import join_inputs, join_outputs

# How many rows of the first two shards are tried. They differ, so that a wrong weight shows.
_TRIAL_ROWS = (5, 3)

# By how much of its length a result may differ: in float32 on a CPU, and with TF32 or 16 bits.
_EXACT, _ROUGH = 1e-4, 2e-2


def place_loss(
    engine: NetworkEngine,
    shards: Mapping[NetworkExecutor, Mapping[str, Any]],
    inputs: InputSpec,
    first: NetworkExecutor,
) -> None:
    """Set the `loss_placement` of `engine`, from each executor's shard. `first` is on device 0."""
    usual: LossPlacement = "gathered" if engine.gathers_loss else "each device"
    if engine.loss_decomposes:
        engine.loss_placement = usual
        return
    try:
        engine.loss_placement = _Trial(engine, shards, inputs, first).choose(usual)
    except Exception:  # The batch itself is about to meet that error, or else to do without.
        engine.loss_placement = usual
    if engine.runs_unsplit:
        warnings.warn(
            "the loss of a batch is not the weighted mean of its shards' losses, and it cannot be "
            f"computed from gathered outputs. So each batch runs whole on {first.replica.context}, "
            "unless it comes as a list for the devices. To use all devices, say with loss_weight= "
            "what the loss is a mean over, or return all that a loss= function reads as outputs.",
            ModtrainWarning,
            stacklevel=2,
        )


class _Trial:
    """Dry passes on the first device: over two small shards, and over both as one."""

    def __init__(
        self,
        engine: NetworkEngine,
        shards: Mapping[NetworkExecutor, Mapping[str, Any]],
        inputs: InputSpec,
        first: NetworkExecutor,
    ) -> None:
        self._engine, self._device = engine, first.replica.device
        self._plan, self._rows, self._shards = next(iter(shards)).plan, [], []
        for (executor, shard), most in zip(shards.items(), _TRIAL_ROWS, strict=False):
            self._rows.append(rows := min(most, executor.plan.batch_rows))
            few = {n: _first_rows(shard[n], inputs.axis(n), rows) for n in executor.plan.inputs}
            pairs: list[tuple[Tensor, Tensor]] = []
            types = {
                name: buffer.dtype
                for name, buffer in executor.inputs.items()
                if name not in executor.plan.trees
            }
            self._shards.append(
                {n: first.buffers_for(v, pairs, types.get(n)) for n, v in few.items()}
            )
            fill(pairs)
        self._whole = join_inputs(self._shards, inputs, self._device)
        params = first.replica.params.values()
        is_exact = self._device.type == "cpu" and all(param.itemsize > 2 for param in params)
        self._tolerance = _EXACT if is_exact else _ROUGH

    def choose(self, usual: LossPlacement) -> LossPlacement:
        if usual == "gathered" and not self._reads_side_state() and self._outputs_join():
            return "gathered"
        return "each device" if self._losses_add_up() else "unsplit"

    def _reads_side_state(self) -> bool:
        inputs = unwrapped(self._shards[0])
        # A label may be the number of a row that is not among these.
        names = [
            name for name in self._engine.objective.label_names if name not in self._plan.trees
        ]
        inputs |= {name: torch.zeros_like(inputs[name]) for name in names}
        return self._engine.loss_reads_side_state(inputs, self._form(self._rows[0]))

    def _outputs_join(self) -> bool:
        if self._engine.is_probed and all(self._plan.rows.outputs):
            return True
        *parts, whole = self._passes(loss=False)
        shapes = {name: output.shape for name, output in named_outputs(parts[0].returned)}
        wanted = dict(named_outputs(whole.returned))
        axes = {n: _growing_axis(shapes[n], out.shape) for n, out in wanted.items() if n in shapes}
        try:
            joined = join_outputs([part.returned for part in parts], self._rows, axes, self._device)
        except ValueError:
            return False
        found = dict(named_outputs(joined))
        if [o.shape for o in found.values()] != [o.shape for o in wanted.values()]:
            return False
        self._engine.gather_axes = axes
        return whole.is_random or all(
            self._is_near(found[n], wanted[n]) for n in wanted if n in axes and not axes[n]
        )

    def _losses_add_up(self) -> bool:
        *parts, whole = self._passes(loss=True)
        terms = [part.term for part in parts if part.term is not None]
        if whole.term is None or len(terms) < len(parts):
            return True
        weights = [1.0 if term.weight is None else float(term.weight) for term in terms]
        total = 1.0 if terms[0].weight is None else sum(weights) or 1.0

        def combined(values: Sequence[Any]) -> Any:
            return sum(
                v * (weight / total) for v, weight in zip(values, weights, strict=True) if weight
            )

        value = combined([term.value for term in terms])
        if whole.is_random:  # Only a sum shows through the noise.
            summed = sum(term.value for term in terms)
            return bool(abs(value - whole.term.value) <= abs(summed - whole.term.value))
        if whole.gradient is None:
            return self._is_near(value, whole.term.value)
        return self._is_near(combined([part.gradient for part in parts]), whole.gradient)

    def _passes(self, *, loss: bool) -> list[DryPass]:
        batches = zip([*self._shards, self._whole], [*self._rows, sum(self._rows)], strict=True)
        return [
            self._engine.dry_pass(unwrapped(inputs), self._form(rows), loss=loss, gradient=loss)
            for inputs, rows in batches
        ]

    def _form(self, rows: int) -> ShardForm:
        return ShardForm(rows, self._plan.reshapes_labels)

    def _is_near(self, found: Any, wanted: Tensor) -> bool:
        gap, size = (torch.linalg.vector_norm(each.double()) for each in (found - wanted, wanted))
        return not gap > self._tolerance * size  # NaN tells nothing.


def _first_rows(value: Tensor | ArrayTree, axis: int, rows: int) -> Tensor | ArrayTree:
    if isinstance(value, ArrayTree):
        return value.take(range(rows))
    return value.narrow(axis, 0, rows) if axis >= 0 else value


def _growing_axis(part: Sequence[int], whole: Sequence[int]) -> RowAxis | None:
    sizes = enumerate(zip(part, whole, strict=False))
    return next((RowAxis(axis) for axis, (few, more) in sizes if few != more), None)
