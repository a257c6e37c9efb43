"""Refusing a class index that is out of range, without waiting for a GPU."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..context import Context
from ..engine.base import Capture, DeviceExecutor
from ..errors import LabelError
from ..metric.labels import few_indices
from ..symbol.labels import ClassLabel


class LabelCheck:
    """Labels on the host are checked at once. Of those on a GPU, `settle` reads the extremes."""

    def __init__(self) -> None:
        # They are updated in place, as a CUDA graph may do that.
        self._extremes: dict[tuple[ClassLabel, Context, torch.device], Tensor] = {}

    def check(self, executor: DeviceExecutor, tensors: Mapping[str, Tensor]) -> list[ClassLabel]:
        """Check the labels that are on the host. Returns the others, to `watch`."""
        on_gpu = []
        for label in executor.plan.checked_labels:
            tensor = tensors.get(label.name)
            if tensor is None or few_indices(tensor, label.classes):
                continue
            if tensor.is_cuda:
                on_gpu.append(label)
            else:
                _check_range(label, executor.replica.context, *map(float, label.extremes(tensor)))
        return on_gpu

    def watch(
        self, labels: Sequence[ClassLabel], tensors: Mapping[str, Tensor], context: Context
    ) -> None:
        for label in labels:
            tensor = tensors[label.name]
            if (key := (label, context, tensor.device)) not in self._extremes:
                with torch.inference_mode(False):  # It outlives the caller's mode.
                    self._extremes[key] = tensor.new_zeros(2, dtype=torch.float64)
            (least, greatest), (low, high) = self._extremes[key], label.extremes(tensor)
            torch.minimum(least, low, out=least)
            torch.maximum(greatest, high, out=greatest)

    def watch_loaded(
        self, labels: Sequence[ClassLabel], shard: Mapping[str, Tensor], executor: DeviceExecutor
    ) -> None:
        """`watch` for the shard that `executor` has just run: in one launch, once it is steady."""
        context = executor.replica.context

        def graph(capture: Capture) -> object:
            return capture(
                "a check of labels", lambda: self.watch(labels, executor.inputs, context)
            )

        replay = executor.side_graph((self, *labels), graph) if executor.is_graphed else None
        if callable(replay):
            replay()
        else:
            self.watch(labels, shard, context)

    def settle(self) -> None:
        """Raise for any label on a GPU that was out of range since the last call."""
        seen = [(key, extremes.tolist()) for key, extremes in self._extremes.items()]
        for extremes in self._extremes.values():
            extremes.zero_()
        for (label, context, _), (least, greatest) in seen:
            _check_range(label, context, least, greatest)


def _check_range(label: ClassLabel, context: Context, least: float, greatest: float) -> None:
    if not 0 <= least <= greatest < label.classes:
        raise LabelError(
            f"'{label.name}' on {context} holds the label {greatest if least >= 0 else least:g}, "
            f"but with {label.classes} classes the range is 0 to {label.classes - 1}. To leave "
            "such samples out, set use_ignore and ignore_label on SoftmaxOutput, or for a PyTorch "
            "or Flax model, ignore_label on the Module or ignore_index on a loss of your own."
        )
