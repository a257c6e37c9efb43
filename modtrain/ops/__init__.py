"""Operators: each one's attributes, shape rule and function of plain tensors.

Importing a module of definitions enters them in the table.
"""

from . import (  # noqa: F401
    activations,
    batch_norm,
    binary,
    boxes,
    casts,
    checks,
    convolution,
    custom,
    deformable,
    images,
    indexing,
    joining,
    linalg,
    linear,
    losses,
    matching,
    multibox,
    normalization,
    pooling,
    proposals,
    recurrent,
    reductions,
    regions,
    resampling,
    reshaping,
    sampling,
    sequences,
    slicing,
    sorting,
    sources,
    unary,
)
from .base import Elementwise, LossHead, Operator, Source
from .shapes import Shape
from .table import OPERATORS

__all__ = ["OPERATORS", "Elementwise", "LossHead", "Operator", "Shape", "Source"]
