"""What a network's executors share: inputs that are trees, and outputs beside a loss."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..batch.tree import ArrayTree, with_sample_lists
from ..errors import ShapeError
from .base import DeviceExecutor
from .losses import LossTerm, no_scalar
from .network import NetworkEngine
from .objective import ShardForm
from .outputs import named_outputs, row_axis_by_size
from .replica import Replica
from .shape_plan import ShapePlan


class NetworkExecutor(DeviceExecutor):
    engine: NetworkEngine

    def __init__(
        self, engine: NetworkEngine, replica: Replica, plan: ShapePlan, grad_req: Mapping[str, str]
    ) -> None:
        if trees := [name for name in plan.trees if grad_req.get(name, "null") != "null"]:
            raise ShapeError(f"inputs_need_grad needs arrays, but '{trees[0]}' is a tree of them")
        super().__init__(engine, replica, plan, grad_req)
        labels = engine.objective.label_names
        self.has_labels = engine.loss is not None and all(name in plan.inputs for name in labels)
        outputs = zip(engine.output_names, plan.outputs, plan.rows.outputs, strict=False)
        lone = tuple(
            (name, shape) for name, shape, axis in outputs if axis and plan.batch_rows == 1
        )
        self.form = ShardForm(plan.batch_rows, plan.reshapes_labels, lone)
        self.returned: Any = None
        """What the model returned in the last pass, with tensors that autograd does not follow."""
        self.loss_share = torch.ones((), device=replica.device)
        """What `backward` multiplies `term` by: this device's share in the loss of the batch."""
        self._share_is: float | None = 1.0
        self._converted: list[tuple[Tensor, Tensor]] = []

    @property
    def computes_loss(self) -> bool:
        return self.has_labels and not self.engine.gathers_loss

    def start_step(self, shard: Mapping[str, Any]) -> list[tuple[Tensor, Tensor]]:
        pairs = super().start_step(shard)
        for name in self.plan.trees:
            self.inputs[name] = self.buffers_for(shard[name], pairs)
        return pairs

    def buffers_for(
        self, source: Any, pairs: list[tuple[Tensor, Tensor]], dtype: torch.dtype | None = None
    ) -> Any:
        """New tensors on the device for a tree or a tensor. `pairs` gains each with its source."""

        def buffer(tensor: Tensor) -> Tensor:
            kind = dtype or self._dtype_for(tensor.dtype)
            pairs.append((torch.empty(tensor.shape, dtype=kind, device=device), tensor))
            return pairs[-1][0]

        device = self.replica.device
        return source.map_tensors(buffer) if isinstance(source, ArrayTree) else buffer(source)

    def set_loss_share(self, share: float | Tensor) -> None:
        if isinstance(share, Tensor):
            self.loss_share.copy_(share)
        elif share != self._share_is:
            self.loss_share.fill_(share)
        self._share_is = None if isinstance(share, Tensor) else share

    def backward_through(self, grads: Sequence[Tensor | None]) -> None:
        """`backward`, from what `gathered_loss` has sent back to each array in `returned`."""
        raise NotImplementedError

    def release(self) -> None:
        super().release()
        self.returned = None

    def _dtype_for(self, given: torch.dtype) -> torch.dtype:
        """The type in which the model gets a tree's tensor."""
        return torch.float32 if given is torch.float64 else given

    def _take_results(self, returned: Any, term: LossTerm | None, training: bool) -> None:
        if training and term is None and self.computes_loss:
            raise no_scalar(returned, "with loss='model', the model")
        self.returned, self.term, engine = returned, term, self.engine
        if engine.is_probed:
            # A model may put out more in training, such as an auxiliary head's scores.
            found, names = dict(named_outputs(returned)), engine.output_names
            keys = names if all(name in found for name in names) else list(found)[: len(names)]
            outputs = [torch.atleast_1d(found[key]) for key in keys]
            self.results = [output.float() for output in outputs]
            pairs = zip(self.results, outputs, strict=True)
            self._converted = [(result, own) for result, own in pairs if result is not own]
            return

        rows = self.plan.batch_rows
        found = dict(named_outputs(with_sample_lists(returned, rows)))
        if engine.trees.whole:
            found = {name: output for name, output in found.items() if output.shape} or found
        self.output_names = engine.output_names[:] = list(found)
        self.output_axes = [row_axis_by_size([out.shape], [rows]) for out in found.values()]
        self.results = [
            out if isinstance(out, ArrayTree) else torch.atleast_1d(out).float()
            for out in found.values()
        ]
        pairs = zip(self.results, found.values(), strict=True)
        self._converted = [
            (new, own)
            for new, own in pairs
            if isinstance(own, Tensor) and new.dtype is not own.dtype
        ]

    def _refresh_results(self) -> None:
        """The arrays of the last `_take_results` have new values."""
        for result, output in self._converted:
            result.copy_(output)


def unwrapped(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """`inputs` as the model is to get them."""
    return {name: v.value if isinstance(v, ArrayTree) else v for name, v in inputs.items()}
