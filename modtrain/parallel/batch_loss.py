"""A network's loss over all shards of a batch, so that the split does not change its gradient."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from .._cuda import to_device
from .._distributed import ProcessGroup
from .._trees import map_arrays
from ..batch.normalise import InputSpec
from ..batch.tree import ArrayTree, with_sample_lists
from ..engine.losses import LossTerm
from ..engine.network import NetworkEngine
from ..engine.network_executor import NetworkExecutor, unwrapped
from ..engine.outputs import named_outputs, row_axis_by_size, with_arrays
from ..errors import ShapeError
from ..symbol.rows import RowAxis
from .gradient_sum import Weight

Rescale = Callable[[Weight], tuple[float | Tensor, Weight]]
"""From a batch's weight to a factor for its gradients, and the weight that they then have."""


def as_it_is(weight: Weight) -> tuple[float, Weight]:
    return 1.0, weight


def over_workers(
    workers: ProcessGroup, device: torch.device, *, is_filler: bool, is_averaged: bool
) -> Rescale:
    """For backward passes that mix the workers' gradients, which so need one scale from the start.

    With `is_averaged`, those passes divide the workers' sum by their number.
    """

    def rescale(weight: Weight) -> tuple[float | Tensor, Weight]:
        if weight is None:
            return 0.0 if is_filler else float(workers.size if is_averaged else 1), None
        own = torch.zeros(1, dtype=torch.float64, device=device).add_(0 if is_filler else weight)
        workers.all_reduce(total := own.clone())()
        mean = total[0] / workers.size
        return own[0] / mean.where(mean > 0, 1), mean

    return rescale


class ShardLosses:
    """Each device has computed the loss of its own rows. The batch's is their weighted mean."""

    def __init__(self, executors: Sequence[NetworkExecutor]) -> None:
        self._executors = executors

    @property
    def has_parts(self) -> bool:
        return bool((term := self._executors[0].term) and term.parts)

    def terms(self) -> Sequence[LossTerm | None]:
        """For each device, a mean with its weight, which is what metrics take."""
        terms = [executor.term for executor in self._executors]
        sums = [term for term in terms if term is not None and term.weight is None]
        if not sums:
            return terms
        device = sums[0].value.device

        def total(values: Sequence[Any]) -> Tensor:
            return reduce(torch.add, [to_device(torch.as_tensor(v), device) for v in values])

        parts = {name: total([term.parts[name] for term in sums]) for name in sums[0].parts}
        whole = LossTerm(total([term.value for term in sums]), None, parts)
        return _shared_by_rows(whole, self._executors)

    def start_backward(self, rescale: Rescale) -> Weight:
        """Give each device its share, and return the weight of all. No GPU is waited for."""
        executors = self._executors
        weights: list[Any] = [executor.term and executor.term.weight for executor in executors]
        if len(executors) == 1 or any(weight is None for weight in weights):
            shares, total = [1.0] * len(weights), weights[0]
        elif any(isinstance(weight, Tensor) for weight in weights):
            device = executors[0].replica.device
            weights = [to_device(torch.as_tensor(weight), device).double() for weight in weights]
            total = reduce(torch.add, weights)
            divisor = total.where(total > 0, 1)
            shares = [weight / divisor for weight in weights]
        else:
            total = sum(weights)
            shares = [weight / (total or 1) for weight in weights]
        factor, total = rescale(total)
        for executor, share in zip(executors, shares, strict=True):
            executor.set_loss_share(share if rescale is as_it_is else share * factor)
        return total

    def backward(self, executor: NetworkExecutor) -> None:
        executor.backward()


class GatheredLoss:
    """The first device computes the loss from the outputs of all, and sends gradients back."""

    def __init__(
        self,
        engine: NetworkEngine,
        executors: Sequence[NetworkExecutor],
        inputs: InputSpec,
        training: bool,
    ) -> None:
        self._executors, device = executors, engine.replicas[0].device
        rows = [executor.plan.batch_rows for executor in executors]

        def leaf(output: Tensor) -> Tensor:
            return output.detach().requires_grad_(training and output.is_floating_point())

        self._returned = {executor: map_arrays(leaf, executor.returned) for executor in executors}
        with torch.set_grad_enabled(training):
            trees = list(self._returned.values())
            returned = join_outputs(trees, rows, _known_axes(engine, executors[0]), device)
        names = engine.objective.label_names
        labels = join_inputs([{n: e.inputs[n] for n in names} for e in executors], inputs, device)
        self._term, self._send_back = engine.gathered_loss(
            returned, unwrapped(labels), executors[0].plan, sum(rows), training
        )
        self.has_parts = bool(self._term.parts)

    def terms(self) -> Sequence[LossTerm | None]:
        return _shared_by_rows(self._term, self._executors)

    def start_backward(self, rescale: Rescale) -> Weight:
        factor, weight = rescale(self._term.weight)
        send_back, self._send_back = self._send_back, lambda _: None
        send_back(factor)
        return weight

    def backward(self, executor: NetworkExecutor) -> None:
        outputs = named_outputs(self._returned[executor])
        executor.backward_through([output.grad for _, output in outputs])


BatchLoss = ShardLosses | GatheredLoss


def join_inputs(
    shards: Sequence[Mapping[str, Any]], inputs: InputSpec, device: torch.device
) -> dict[str, Any]:
    """The rows of all `shards`, on `device`."""

    def joined(name: str, pieces: list[Any]) -> Any:
        if isinstance(pieces[0], ArrayTree):
            moved = [piece.map_tensors(lambda t: to_device(t, device)) for piece in pieces]
            return ArrayTree.join(moved, torch.cat)
        axis, moved = inputs.axis(name), [to_device(piece, device) for piece in pieces]
        return torch.cat(moved, axis) if axis >= 0 else moved[0]

    return {name: joined(name, [shard[name] for shard in shards]) for name in shards[0]}


def join_outputs(
    returned: Sequence[Any],
    rows: Sequence[int],
    axes: Mapping[str, RowAxis | None],
    device: torch.device,
) -> Any:
    """What one device would have returned for all these shards. Autograd follows it.

    An output without a batch axis, such as a learnt temperature, is their mean.
    """
    moved = [map_arrays(lambda output: output.to(device), tree) for tree in returned]
    trees = [with_sample_lists(tree, count) for tree, count in zip(moved, rows, strict=True)]
    # A list that has as many entries as one shard has rows may have them for another reason.
    if len({tuple(name for name, _ in named_outputs(tree)) for tree in trees}) > 1:
        trees = moved

    def joined(name: str, pieces: Sequence[Any]) -> Any:
        if isinstance(pieces[0], ArrayTree):
            return ArrayTree.join(pieces, torch.cat).value
        shapes = [tuple(piece.shape) for piece in pieces]
        axis = axes[name] if name in axes else row_axis_by_size(shapes, rows)
        if axis is None and len(set(shapes)) == 1:
            if not pieces[0].is_floating_point():
                return pieces[0]
            return sum(
                piece * (count / sum(rows)) for piece, count in zip(pieces, rows, strict=True)
            )
        try:
            return (axis or RowAxis(0)).join(pieces, rows)
        except (RuntimeError, IndexError):
            raise ShapeError(
                f"the loss needs the output '{name}' of all devices, but its shapes {shapes} "
                "cannot be joined. Pass loss_weight, to have each device compute its own loss."
            ) from None

    outputs = zip(*map(named_outputs, trees), strict=True)
    return with_arrays(trees[0], [joined(each[0][0], [o for _, o in each]) for each in outputs])


def _known_axes(engine: NetworkEngine, executor: NetworkExecutor) -> dict[str, RowAxis | None]:
    probed = zip(engine.output_names, executor.plan.rows.outputs, strict=False)
    return {name: axis for name, axis in probed if axis} | engine.gather_axes


def _shared_by_rows(whole: LossTerm, executors: Sequence[NetworkExecutor]) -> list[LossTerm]:
    """The loss of the batch for each device, with that device's part of its weight."""
    rows = [executor.plan.batch_rows for executor in executors]
    weight = sum(rows) if whole.weight is None else whole.weight
    return [whole._replace(weight=weight * (count / sum(rows))) for count in rows]
