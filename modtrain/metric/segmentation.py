"""Metrics of a class for each pixel."""

import math
from typing import Any

from torch import Tensor

from .base import registry
from .confusion import Margins, MatrixMetric, margins_of
from .streaming import _Tally

__all__ = ["IoU", "MeanIoU", "PixelAccuracy"]


@registry.register
@registry.alias("pixel_accuracy", "pixel_acc")
class PixelAccuracy(MatrixMetric):
    """The share of pixels whose class is predicted. The arguments are `MeanIoU`'s."""

    _default_name = "pixel_accuracy"

    def _score(self, margins: Margins) -> float:
        return float(margins.hits.sum() / margins.true.sum())


@registry.register
@registry.alias("miou", "mean_iou")
class MeanIoU(MatrixMetric):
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
        return self._mean_of_classes(_overlaps(margins))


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
