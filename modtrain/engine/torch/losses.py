"""The named losses in PyTorch, and keeping bad labels from the kernels of a user's loss.

On a GPU, a class index that is out of range ends in an assertion, after which CUDA is unusable.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ...symbol.labels import ClassLabel
from ..losses import Loss, class_axis
from ..network import named_outputs

aten = torch.ops.aten


def loss_function(loss: Loss) -> Callable[..., Any]:
    """`loss` as a function of a model's outputs and the labels."""
    if callable(loss.function):
        return loss.function

    def named(outputs: Any, label: Tensor) -> Tensor:
        first = outputs if isinstance(outputs, Tensor) else next(named_outputs(outputs))[1]
        if loss.function == "mse":
            return F.mse_loss(first.float(), label)
        return _cross_entropy(first.float(), label, loss.ignore_label, loss.label_smoothing)

    return named


def in_range(values: Tensor, label: ClassLabel) -> Tensor:
    """`values`, with some class for each that is out of range. `LabelCheck` reports those."""
    classes = values.clamp(0, label.classes - 1)
    return classes if label.ignored is None else values.where(values == label.ignored, classes)


class IndexWatch(TorchDispatchMode):
    """Finds the `labels` that reach a kernel as class indices: whole, in any shape and type."""

    def __init__(self, labels: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.found: list[ClassLabel] = []
        self._copies = [(name, label, label._version) for name, label in labels.items()]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Or torch would guard the hook below against its compiler, which takes seconds to import.
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op in (aten._to_copy.default, aten.clone.default) and (name := self._name(args[0])):
            self._copies.append((name, result, result._version))
        elif op in (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default):
            scores, indices, _, _, ignored = args
            self._note(indices, scores.shape[min(1, scores.ndim - 1)], ignored)
        elif op in (aten.gather.default, aten.scatter_.value, aten.scatter.value):
            self._note(args[2], args[0].shape[args[1]], None)
        return result

    def _note(self, indices: Tensor, classes: int, ignored: int | None) -> None:
        if (name := self._name(indices)) and all(name != each.name for each in self.found):
            self.found.append(ClassLabel(name, classes, ignored))

    def _name(self, tensor: Tensor) -> str | None:
        for name, copy, version in self._copies:
            is_all = tensor.untyped_storage() is copy.untyped_storage() and (
                tensor.numel() == copy.numel()
            )
            if is_all and copy._version == version:
                return name
        return None


def _cross_entropy(logits: Tensor, label: Tensor, ignored: int | None, smoothing: float) -> Tensor:
    if (axis := class_axis(tuple(label.shape), tuple(logits.shape), 1)) != 1:
        logits = logits.movedim(axis, 1)
    if label.is_floating_point():
        return F.cross_entropy(logits, label, label_smoothing=smoothing)
    # A class out of range is reported by name elsewhere. Here it would bring a GPU down.
    classes = label.clamp(0, logits.shape[1] - 1)
    if ignored is None:
        return F.cross_entropy(logits, classes, label_smoothing=smoothing)
    counts = label != ignored
    classes = torch.where(counts, classes, -1)
    total = F.cross_entropy(
        logits, classes, ignore_index=-1, reduction="sum", label_smoothing=smoothing
    )
    return total / counts.sum().clamp(min=1)
