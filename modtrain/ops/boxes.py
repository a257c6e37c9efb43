"""Boxes: their overlap, their offsets from anchors, and non-maximum suppression."""

from math import prod
from typing import Literal

import torch
from torch import Tensor

from ..errors import ShapeError
from .base import Operator
from .dtypes import constants, full_precision
from .shapes import Shape
from .table import register

Format = Literal["corner", "center"]

# Boxes are compared so many at a time, which bounds the memory taken.
_BLOCK = 512


def to_corners(boxes: Tensor) -> Tensor:
    """(left, top, right, bottom) from (x, y, width, height)."""
    center, size = boxes[..., :2], boxes[..., 2:]
    return torch.cat((center - size / 2, center + size / 2), -1)


def to_centers(boxes: Tensor) -> Tensor:
    low, high = boxes[..., :2], boxes[..., 2:]
    return torch.cat(((low + high) / 2, high - low), -1)


def decoded(offsets: Tensor, anchors: Tensor) -> Tensor:
    """Centred `anchors` moved by a share of their size, and scaled by an exponential."""
    center, size = anchors[..., :2], anchors[..., 2:]
    return torch.cat((offsets[..., :2] * size + center, offsets[..., 2:].exp() * size), -1)


def overlaps(first: Tensor, second: Tensor) -> Tensor:
    """The intersection over union of each of the `first` corner boxes with each of the `second`."""
    # Edge by edge, as kernels are slow on a last axis of two.
    ones, others = first.movedim(-1, 0).contiguous(), second.movedim(-1, 0).contiguous()
    ones, others = ones.unsqueeze(-1), others.unsqueeze(-2)

    def area(left: Tensor, top: Tensor, right: Tensor, bottom: Tensor) -> Tensor:
        return (right - left).relu() * (bottom - top).relu()

    edges = list(zip(ones.unbind(), others.unbind(), strict=True))
    shared = area(*[a.maximum(b) for a, b in edges[:2]], *[a.minimum(b) for a, b in edges[2:]])
    union = area(*ones.unbind()) + area(*others.unbind()) - shared
    return torch.where(shared > 0, shared / union, 0)


def survivors(
    boxes: Tensor,
    is_valid: Tensor,
    threshold: float,
    classes: Tensor | None = None,
    *,
    inclusive: bool = False,
) -> Tensor:
    """Which of each row's boxes, best first, overlap no better survivor of their class."""
    # In an exported graph no loop can depend on values, so there each runs as long as it might.
    may_stop = not torch.compiler.is_compiling()
    count = boxes.shape[1]
    kept = is_valid[:, :0]
    for start in range(0, count, _BLOCK):
        if may_stop and not is_valid[:, start:].any():
            return torch.cat((kept, is_valid[:, start:]), 1)
        end = min(start + _BLOCK, count)
        shares = overlaps(boxes[:, :end], boxes[:, start:end])
        clashes = shares >= threshold if inclusive else shares > threshold
        if classes is not None:
            clashes = clashes & (classes[:, :end, None] == classes[:, None, start:end])
        block = hopeful = is_valid[:, start:end] & ~(clashes[:, :start] & kept[..., None]).any(1)
        # Each round settles at least one more box, and usually most.
        inside = clashes[:, start:].triu(1)
        for _ in range(end - start - 1):
            before, block = block, hopeful & ~(inside & block[..., None]).any(1)
            if may_stop and torch.equal(before, block):
                break
        kept = torch.cat((kept, block), 1)
    return kept


def best_first(scores: Tensor) -> Tensor:
    """Each row's positions by falling score. Equal scores, and flags, keep their order."""
    return scores.detach().float().argsort(dim=1, descending=True, stable=True)


def rows_at(records: Tensor, order: Tensor) -> Tensor:
    return records.gather(1, order.unsqueeze(2).expand(-1, -1, records.shape[2]))


def check_boxes(shape: Shape, name: str) -> None:
    if shape[-1] not in (0, 4):
        raise ShapeError(f"input '{name}' has shape {shape}, but a last axis of 4 is expected")


@register("_contrib_box_nms", "_contrib_box_non_maximum_suppression")
class BoxNMS(Operator):
    """Sorts records by score, and drops those whose box overlaps a better one's. -1 fills up."""

    overlap_thresh: float = 0.5
    valid_thresh: float = 0.0
    topk: int = -1
    coord_start: int = 2
    score_index: int = 1
    id_index: int = -1
    background_id: int = -1
    force_suppress: bool = False
    in_format: Format = "corner"
    out_format: Format = "corner"

    def __post_init__(self) -> None:
        self.require(self.coord_start >= 0, "coord_start", "a position in a record")
        self.require(self.score_index >= 0, "score_index", "a position in a record")

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("output0",)

    @property
    def runs_on_host(self) -> bool:
        return True

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        width = max(self.coord_start + 3, self.score_index, self.id_index) + 1
        if len(data) < 2 or data[-1] < width:
            raise ShapeError(f"shape {data} is not of records with at least {width} values")
        return data

    def forward(self, data: Tensor) -> Tensor:
        if self.topk == 0:
            return data
        records = data.reshape(-1, *data.shape[-2:])
        scores = records[..., self.score_index]
        is_valid = scores > self.valid_thresh
        if self.id_index >= 0:
            is_valid = is_valid & (records[..., self.id_index].long() != self.background_id)
        order = best_first(scores.where(is_valid, -torch.inf))
        order = order[:, : self.topk] if self.topk > 0 else order
        records = rows_at(records, order)

        boxes = full_precision(records.detach()[..., self.coord_start : self.coord_start + 4])
        by_class = self.id_index >= 0 and not self.force_suppress
        kept = survivors(
            to_corners(boxes) if self.in_format == "center" else boxes,
            is_valid.gather(1, order),
            self.overlap_thresh,
            records[..., self.id_index].long() if by_class else None,
        )
        if self.in_format != self.out_format:
            records = self._converted(records, boxes)
        records = rows_at(records.where(kept.unsqueeze(2), -1), best_first(kept))
        filler = (0, 0, 0, data.shape[-2] - records.shape[1])
        return torch.nn.functional.pad(records, filler, value=-1).reshape(data.shape)

    def _converted(self, records: Tensor, boxes: Tensor) -> Tensor:
        """As in MXNet, gradients ignore this, and a box with a negative first value escapes it."""
        convert = to_corners if self.out_format == "corner" else to_centers
        change = (convert(boxes) - boxes) * (boxes[..., :1] >= 0)
        around = (self.coord_start, records.shape[2] - self.coord_start - 4)
        return records + torch.nn.functional.pad(change, around).to(records.dtype)


@register("_contrib_box_iou")
class BoxOverlap(Operator):
    """The intersection over union of every box of `lhs` with every box of `rhs`."""

    format: Format = "corner"

    arguments = ("lhs", "rhs")
    differentiable = False

    def output_shape(self, lhs: Shape, rhs: Shape, *_: Shape) -> Shape:
        check_boxes(lhs, "lhs")
        check_boxes(rhs, "rhs")
        return lhs[:-1] + rhs[:-1] or (1,)

    def forward(self, lhs: Tensor, rhs: Tensor) -> Tensor:
        sides = [side.detach().reshape(prod(side.shape[:-1]), 4) for side in (lhs, rhs)]
        if self.format == "center":
            sides = [to_corners(side) for side in sides]
        return overlaps(*sides).reshape(self.output_shape(tuple(lhs.shape), tuple(rhs.shape)))


@register("_contrib_box_decode")
class BoxDecode(Operator):
    """Corner boxes from `anchors` and their offsets. A positive `clip` limits a log scale."""

    std0: float = 1.0
    std1: float = 1.0
    std2: float = 1.0
    std3: float = 1.0
    clip: float = -1.0
    format: Format = "center"

    arguments = ("data", "anchors")
    differentiable = False

    def expected_shapes(self, data: Shape) -> dict[str, Shape]:
        return {"data": (0, 0, 4), "anchors": (1, *data[1:])}

    def forward(self, data: Tensor, anchors: Tensor) -> Tensor:
        offsets = data.detach() * constants((self.std0, self.std1, self.std2, self.std3), data)
        if self.clip > 0:
            offsets = torch.cat((offsets[..., :2], offsets[..., 2:].clamp(max=self.clip)), -1)
        anchors = anchors.detach()
        return to_corners(
            decoded(offsets, anchors if self.format == "center" else to_centers(anchors))
        )
