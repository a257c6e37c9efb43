"""Choosing where a loss of the user's is computed, once a batch is split between devices.

Its outputs are gathered if that gives it all that it reads. A model's own loss cannot be, and has
to be a weighted mean over the shards. That is tried on a few rows of the first batch, and of each
later one that leaves labels out in a new way. If it is not, one device runs each batch whole.
"""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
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
from .markers import Markers

# How many rows of the first two shards are tried. They differ, so that a wrong weight shows.
_TRIAL_ROWS = (5, 3)

# By how much of its length a result may differ: in float32 on a CPU, and with TF32 or 16 bits.
_EXACT, _ROUGH = 1e-4, 2e-2


Shards = Mapping[NetworkExecutor, Mapping[str, Any]]
Picks = Mapping[NetworkExecutor, Sequence[int]]


class LossPlacer:
    """Sets the `loss_placement` of `engine`."""

    def __init__(self, engine: NetworkEngine) -> None:
        self._engine, self._markers = engine, Markers()

    @property
    def is_settled(self) -> bool:
        placement = self._engine.loss_placement
        return placement is not None and (
            placement != "each device" or self._engine.loss_decomposes
        )

    def review(self, shards: Shards, inputs: InputSpec, first: NetworkExecutor) -> bool:
        """Returns whether this batch has changed it. `first` is on device 0."""
        engine, before = self._engine, self._engine.loss_placement
        # After an error, the batch itself is about to meet that, or else to do without.
        if before is None:
            usual: LossPlacement = "gathered" if engine.gathers_loss else "each device"
            engine.loss_placement = usual
            if not engine.loss_decomposes:
                sizes = zip(shards, _TRIAL_ROWS, strict=False)
                picks: Picks = {own: range(min(most, own.plan.batch_rows)) for own, most in sizes}
                with suppress(Exception):
                    engine.loss_placement = _Trial(engine, shards, picks, inputs, first).choose(
                        usual
                    )
        rows = [executor.plan.batch_rows for executor in shards]
        for counts in (
            () if self.is_settled else self._markers.untried([*shards.values()], rows, inputs)
        ):
            picks = _most_and_fewest(dict(zip(shards, counts, strict=True)))
            with suppress(Exception):
                if not _Trial(engine, shards, picks, inputs, first).losses_add_up():
                    engine.loss_placement = "unsplit"
                    break
        if engine.runs_unsplit:
            warnings.warn(
                "the loss of a batch is not the weighted mean of its shards' losses, and it cannot "
                "be computed from gathered outputs. So each batch runs whole on "
                f"{first.replica.context}, unless it comes as a list for the devices. To use all "
                "devices, say with loss_weight= what the loss is a mean over, or return all that a "
                "loss= function reads as outputs.",
                ModtrainWarning,
                stacklevel=2,
            )
        return engine.loss_placement != before


class _Trial:
    """Dry passes on the first device: over two small shards, and over both as one."""

    def __init__(
        self,
        engine: NetworkEngine,
        shards: Shards,
        picks: Picks,
        inputs: InputSpec,
        first: NetworkExecutor,
    ) -> None:
        self._engine, self._device = engine, first.replica.device
        self._plan, self._rows, self._shards = next(iter(shards)).plan, [], []
        for executor, rows in picks.items():
            self._rows.append(len(rows))
            few = {
                n: _taken(shards[executor][n], inputs.axis(n), rows) for n in executor.plan.inputs
            }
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
        return "each device" if self.losses_add_up() else "unsplit"

    def _reads_side_state(self) -> bool:
        inputs = unwrapped(self._shards[0])
        # A label may be the number of a row that is not among these.
        names = [
            name for name in self._engine.objective.label_names if name not in self._plan.trees
        ]
        inputs |= {name: torch.zeros_like(inputs[name]) for name in names}
        return self._engine.loss_reads_side_state(inputs, self._form(self._rows[0]))

    def _outputs_join(self) -> bool:
        plan = self._plan
        outputs = zip(plan.outputs, plan.rows.outputs, strict=False)
        has_one_each = [axis and shape[axis.axis] == plan.batch_rows for shape, axis in outputs]
        if self._engine.is_probed and all(has_one_each):
            return True
        *parts, whole = self._passes(loss=False)
        shapes = {name: output.shape for name, output in named_outputs(parts[0].returned)}
        wanted, rows = dict(named_outputs(whole.returned)), sum(self._rows)
        axes = {n: _growing_axis(shapes[n], out.shape) for n, out in wanted.items() if n in shapes}
        doubtful = [n for n, axis in axes.items() if not axis or wanted[n].shape[axis.axis] != rows]
        if doubtful and whole.is_random:
            return False
        # Two views of each sample, or time steps, may lie in several runs over the batch.
        for name in doubtful:
            if (axis := axes[name]) and (each := wanted[name].shape[axis.axis] / rows).is_integer():
                pieces = [dict(named_outputs(part.returned))[name] for part in parts]
                ways = (RowAxis(axis.axis, n) for n in range(1, int(each) + 1) if each % n == 0)
                fits = (w for w in ways if self._is_near(w.join(pieces, self._rows), wanted[name]))
                axes[name] = next(fits, axis)
        try:
            joined = join_outputs([part.returned for part in parts], self._rows, axes, self._device)
        except ValueError:
            return False
        found = dict(named_outputs(joined))
        if [o.shape for o in found.values()] != [o.shape for o in wanted.values()]:
            return False
        self._engine.gather_axes = axes
        return all(self._is_near(found[name], wanted[name]) for name in doubtful)

    def losses_add_up(self) -> bool:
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

        if whole.is_random:
            return False
        if whole.gradient is None:
            return self._is_near(combined([term.value for term in terms]), whole.term.value)
        return self._is_near(combined([part.gradient for part in parts]), whole.gradient)

    def _passes(self, *, loss: bool) -> list[DryPass]:
        batches = zip([*self._shards, self._whole], [*self._rows, sum(self._rows)], strict=True)
        return [
            self._engine.dry_pass(unwrapped(inputs), self._form(rows), loss=loss, is_trial=True)
            for inputs, rows in batches
        ]

    def _form(self, rows: int) -> ShardForm:
        return ShardForm(rows, self._plan.reshapes_labels)

    def _is_near(self, found: Any, wanted: Tensor) -> bool:
        known = wanted.double().isfinite()  # Where the whole batch fails too, nothing can be told.
        gaps = torch.as_tensor(found, device=wanted.device).double() - wanted.double()
        gap, size = (torch.linalg.vector_norm(e.where(known, 0)) for e in (gaps, wanted.double()))
        return bool(gap <= self._tolerance * size)


def _most_and_fewest(counts: Mapping[NetworkExecutor, Tensor]) -> Picks:
    """From the shards with the most markers and with the fewest, the rows that are most so."""
    fewest, *_, most = sorted(counts, key=lambda executor: counts[executor].double().mean().item())
    return {
        most: counts[most].argsort(descending=True, stable=True)[: _TRIAL_ROWS[0]].tolist(),
        fewest: counts[fewest].argsort(stable=True)[: _TRIAL_ROWS[1]].tolist(),
    }


def _taken(value: Tensor | ArrayTree, axis: int, rows: Sequence[int]) -> Tensor | ArrayTree:
    if isinstance(value, ArrayTree):
        return value.take(rows)
    index = slice(len(rows)) if isinstance(rows, range) else list(rows)
    return value[(*[slice(None)] * axis, index)] if axis >= 0 else value


def _growing_axis(part: Sequence[int], whole: Sequence[int]) -> RowAxis | None:
    sizes = enumerate(zip(part, whole, strict=False))
    return next((RowAxis(axis) for axis, (few, more) in sizes if few != more), None)
