"""Refusing a class index that is out of range, without waiting for a GPU."""

from collections.abc import Mapping, Sequence

import torch

from ..context import Context
from ..errors import LabelError
from ..metric.labels import few_indices
from ..symbol.labels import ClassLabel


class LabelCheck:
    """Labels on the host are checked at once. For those on a GPU, `settle` reads the extremes."""

    def __init__(self) -> None:
        self._unread: dict[tuple[ClassLabel, Context], tuple[torch.Tensor, torch.Tensor]] = {}

    def check(
        self, expected: Sequence[ClassLabel], tensors: Mapping[str, torch.Tensor], context: Context
    ) -> None:
        for label in expected:
            tensor = tensors.get(label.name)
            if tensor is None or few_indices(tensor, label.classes):
                continue
            least, greatest = label.extremes(tensor)
            if tensor.is_cpu:
                _check_range(label, context, least.item(), greatest.item())
                continue
            if (before := self._unread.get((label, context))) is not None:
                least, greatest = least.minimum(before[0]), greatest.maximum(before[1])
            self._unread[label, context] = least, greatest

    def settle(self) -> None:
        """Raise for any label on a GPU that was out of range since the last call."""
        unread, self._unread = self._unread, {}
        for (label, context), (least, greatest) in unread.items():
            _check_range(label, context, least.item(), greatest.item())


def _check_range(label: ClassLabel, context: Context, least: float, greatest: float) -> None:
    if not 0 <= least <= greatest < label.classes:
        raise LabelError(
            f"'{label.name}' on {context} holds the label {greatest if least >= 0 else least:g}, "
            f"but with {label.classes} classes the range is 0 to {label.classes - 1}. To leave "
            "such samples out, set use_ignore and ignore_label on SoftmaxOutput, or ignore_label "
            "on the Module of a PyTorch or Flax model."
        )
