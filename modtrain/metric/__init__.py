"""Metrics: `mx.metric`."""

from .base import EvalMetric, check_label_shapes
from .classification import F1, MCC, Accuracy, TopKAccuracy
from .composite import CompositeEvalMetric, alias, create, register
from .confusion import PCC, MacroF1
from .custom import CustomMetric, np
from .likelihood import Caffe, CrossEntropy, Loss, NegativeLogLikelihood, Perplexity, Torch
from .regression import MAE, MSE, RMSE, PearsonCorrelation
from .segmentation import IoU, MeanIoU, PixelAccuracy

__all__ = [
    "F1",
    "MAE",
    "MCC",
    "MSE",
    "PCC",
    "RMSE",
    "Accuracy",
    "Caffe",
    "CompositeEvalMetric",
    "CrossEntropy",
    "CustomMetric",
    "EvalMetric",
    "IoU",
    "Loss",
    "MacroF1",
    "MeanIoU",
    "NegativeLogLikelihood",
    "PearsonCorrelation",
    "Perplexity",
    "PixelAccuracy",
    "TopKAccuracy",
    "Torch",
    "alias",
    "check_label_shapes",
    "create",
    "np",
    "register",
]
