"""Pairing anchors with objects, and the offsets between their boxes, as GluonCV's detectors do."""

from typing import Literal

import torch
from torch import Tensor

from ..errors import ShapeError
from .base import Operator, numbered
from .dtypes import constants
from .shapes import Shape, agree, axis_of
from .table import register


def _centres_and_sizes(corners: Tensor) -> tuple[Tensor, Tensor]:
    low, high = corners.split(2, -1)
    return (low + high) / 2, high - low


class _TwoOutputs(Operator):
    differentiable = False

    @property
    def outputs(self) -> tuple[str, ...]:
        return numbered("output", 2)


@register("_contrib_bipartite_matching")
class BipartiteMatching(_TwoOutputs):
    """Pairs rows with columns greedily, best score first, while scores pass `threshold`.

    The outputs are each row's column and each column's row, or -1.
    """

    is_ascend: bool = False
    threshold: float
    topk: int = -1

    def output_shapes(self, *shapes: Shape) -> list[Shape]:
        axis_of(data := shapes[0], -2)
        return [data[:-1], data[:-2] + data[-1:]]

    def forward(self, data: Tensor) -> tuple[Tensor, Tensor]:
        rows, columns = (torch.arange(size, device=data.device) for size in data.shape[-2:])
        sign = -1 if self.is_ascend else 1
        scores = data.detach() * sign
        of_rows, of_columns = (torch.full_like(scores.sum(axis), -1) for axis in (-1, -2))
        pairs = min(len(rows), len(columns))
        for _ in range(min(pairs, self.topk + 1) if self.topk > 0 else pairs):
            best, place = scores.flatten(-2).max(-1, keepdim=True)
            row, column, passes = (
                place // len(columns),
                place % len(columns),
                best > self.threshold * sign,
            )
            is_row, is_column = (rows == row) & passes, (columns == column) & passes
            of_rows, of_columns = of_rows.where(~is_row, column), of_columns.where(~is_column, row)
            scores = scores.masked_fill(is_row.unsqueeze(-1) | is_column.unsqueeze(-2), -torch.inf)
        return of_rows, of_columns


@register("_contrib_box_encode")
class BoxEncode(_TwoOutputs):
    """Each anchor's offsets to the box of `refs` that it `matches`, and a mask.

    Both are 0 unless its value in `samples` is positive. Boxes are corners.
    """

    arguments = ("samples", "matches", "anchors", "refs", "means", "stds")

    def expected_shapes(self, data: Shape) -> dict[str, Shape]:
        boxes = {"anchors": (*data, 4), "refs": (data[0], 0, 4)}
        return {"matches": data, "means": (4,), "stds": (4,), **boxes}

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        return (*data, 4)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        samples, matches, anchors, refs, means, stds = (each.detach() for each in inputs)
        chosen = matches.long().clamp(0, refs.shape[1] - 1).unsqueeze(2).expand_as(anchors)
        (centre, size), (own_centre, own_size) = map(
            _centres_and_sizes, (refs.gather(1, chosen), anchors)
        )
        offsets = torch.cat([(centre - own_centre) / own_size, (size / own_size).log()], 2)
        counts = (samples > 0.5).unsqueeze(2).expand_as(anchors)
        return ((offsets - means) / stds).where(counts, 0), counts.to(anchors.dtype)


@register("_contrib_box_decode")
class BoxDecode(Operator):
    """The corners of boxes at these offsets from `anchors`. `clip` bounds a size's logarithm."""

    std0: float = 1.0
    std1: float = 1.0
    std2: float = 1.0
    std3: float = 1.0
    clip: float = -1.0
    format: Literal["center", "corner"] = "center"

    arguments = ("data", "anchors")
    differentiable = False

    def output_shape(self, data: Shape, anchors: Shape, *_: Shape) -> Shape:
        if not agree(data, (0, 0, 4)) or not agree(anchors, (1, *data[1:])):
            raise ShapeError(f"expected (rows, N, 4) and (1, N, 4), but got {data} and {anchors}")
        return data

    def forward(self, data: Tensor, anchors: Tensor) -> Tensor:
        stds = constants((self.std0, self.std1, self.std2, self.std3), data)
        shift, growth = (data.detach() * stds).split(2, -1)
        anchors = anchors.detach()
        centre, size = (
            _centres_and_sizes(anchors) if self.format == "corner" else anchors.split(2, -1)
        )
        centre = centre + shift * size
        half = (growth.clamp(max=self.clip) if self.clip > 0 else growth).exp() * size / 2
        return torch.cat([centre - half, centre + half], -1)
