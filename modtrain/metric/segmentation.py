"""Metrics of a class for each pixel."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import UnsupportedError
from .base import Names, registry
from .confusion import ConfusionMetric, Margins, is_matrix, margins_of
from .streaming import _Tally

__all__ = ["IoU", "MeanIoU", "PixelAccuracy"]


class _Segmentation(ConfusionMetric):
    _default_name: str
    _most_in_matrix = 2**14

    def __init__(
        self,
        num_classes: int | None = None,
        ignore_label: float | None = None,
        axis: int = 1,
        name: str | None = None,
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        if num_classes is not None and num_classes < 2:
            raise ValueError(
                f"num_classes counts the background too, so it is at least 2, but is {num_classes}"
            )
        config = {"num_classes": num_classes, "ignore_label": ignore_label, "axis": axis}
        super().__init__(name or self._default_name, output_names, label_names, **config)
        self.num_classes = num_classes
        self.ignore_label = ignore_label
        self.axis = axis

    def confusion_matrix(self) -> np.ndarray:
        """The pixels since `reset`, by true class (rows) and predicted class (columns)."""
        if not is_matrix(counts := self._counts(self._global)):
            raise UnsupportedError(
                f"the matrix is kept for up to {self._most_in_matrix:,} classes, but there are "
                f"{counts.shape[1]:,}. Count the pairs in a metric of your own."
            )
        return counts.numpy().copy()


@registry.register
@registry.alias("pixel_accuracy", "pixel_acc")
class PixelAccuracy(_Segmentation):
    """The share of pixels whose class is predicted. The arguments are `MeanIoU`'s."""

    _default_name = "pixel_accuracy"

    def _score(self, margins: Margins) -> float:
        return float(margins.hits.sum() / margins.true.sum())


@registry.register
@registry.alias("miou", "mean_iou")
class MeanIoU(_Segmentation):
    """Intersection over union, as a mean over the classes that are in the labels or predicted.

    Args:
        num_classes: checked against the scores. Give it where predictions are class indices:
            else it is read from each batch, which waits for a GPU.
        ignore_label: pixels with this label are left out, as are those with -1 or with a label
            that the model's loss ignores. If it is a class, that class is not in the mean.
        axis: the axis of classes: 1 for `(N, C, H, W)`, -1 for `(N, H, W, C)`.
    """

    _default_name = "miou"

    def _score(self, margins: Margins) -> float:
        overlaps = _overlaps(margins)
        is_class = torch.tensor([index != self.ignore_label for index in range(len(overlaps))])
        return float(overlaps[is_class].nanmean())


@registry.register
class IoU(MeanIoU):
    """Each class's intersection over union, as `iou_0`, `iou_1` and so on; 0 if it is absent.

    The arguments are `MeanIoU`'s.
    """

    _default_name = "iou"

    def get(self) -> tuple[Any, Any]:
        return self._by_class(self._local)

    def get_global(self) -> tuple[Any, Any]:
        return self._by_class(self._global)

    def _by_class(self, tally: _Tally) -> tuple[list[str], list[float]]:
        margins = margins_of(self._counts(tally).double())
        values = _overlaps(margins).nan_to_num(0 if margins.true.any() else math.nan).tolist()
        classes = [index for index in range(len(values)) if index != self.ignore_label]
        return [f"{self.name}_{index}" for index in classes], [values[index] for index in classes]


def _overlaps(margins: Margins) -> Tensor:
    """Each class's intersection over union; NaN where the union is empty."""
    return margins.hits / (margins.true + margins.predicted - margins.hits)
