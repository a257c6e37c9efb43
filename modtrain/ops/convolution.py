"""Convolution, plain and transposed."""

from math import prod
from typing import TYPE_CHECKING, ClassVar

import torch.nn.functional as F
from torch import Tensor

from ..errors import ShapeError
from .attributes import Hint
from .base import Operator
from .dtypes import in_type_of_data
from .shapes import Shape
from .table import register, register_variant
from .windows import Layout, check_fit, join_shape, per_axis, split_shape

_CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)
_TRANSPOSED = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)


class Filters(Operator):
    """What every kind of convolution has. Each declares its attributes, for their order differs."""

    arguments: ClassVar[tuple[str, ...]] = ("data", "weight", "bias")

    if TYPE_CHECKING:
        kernel: Shape
        num_filter: int
        num_group: int
        no_bias: bool
        layout: Layout | None

    def __post_init__(self) -> None:
        self.rank = rank = len(self.kernel)
        self.require(1 <= rank <= 3 and min(self.kernel) > 0, "kernel", "1 to 3 positive sizes")
        self.require(self.num_filter > 0, "num_filter", "positive")
        divides = self.num_group > 0 and self.num_filter % self.num_group == 0
        self.require(divides, "num_group", f"a divisor of num_filter ({self.num_filter})")
        self.require(not self.layout or len(self.layout) == rank + 2, "layout", f"{rank + 2} axes")
        self.stride = per_axis(self, "stride", rank, 1)
        self.dilate = per_axis(self, "dilate", rank, 1)
        self.pad = per_axis(self, "pad", rank, 0)
        self.window = tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilate, strict=True))
        self.channels_last = self.layout is not None and self.layout.endswith("C")

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.arguments[:-1] if self.no_bias else self.arguments

    def expected_shapes(self, data: Shape) -> dict[str, Shape]:
        channels, _ = split_shape(data, self.rank, self.channels_last)
        if channels % self.num_group:
            raise ShapeError(
                f"input 'data' has shape {data}, "
                f"but a multiple of num_group ({self.num_group}) channels is expected"
            )
        weight = join_shape(
            self.num_filter, channels // self.num_group, self.kernel, self.channels_last
        )
        return {"weight": weight, "bias": (self.num_filter,)}

    def output_shape(self, data: Shape, *parameters: Shape) -> Shape:
        _, sizes = split_shape(data, self.rank, self.channels_last)
        check_fit(data, sizes, self.window, self.pad)
        axes = zip(sizes, self.window, self.stride, self.pad, strict=True)
        sizes = tuple(size and (size + 2 * p - k) // s + 1 for size, k, s, p in axes)
        return join_shape(data[0], self.num_filter, sizes, self.channels_last)

    def convolve(self, data: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        convolve = _CONVOLUTIONS[self.rank - 1]
        return convolve(data, weight, bias, self.stride, self.pad, self.dilate, self.num_group)

    def forward(self, data: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if data.dtype is not weight.dtype:
            data, weight, bias = in_type_of_data(data, weight, bias)
        if not self.channels_last:
            return self.convolve(data, weight, bias)
        return self.convolve(data.movedim(-1, 1), weight.movedim(-1, 1), bias).movedim(1, -1)


@register("Convolution")
class Convolution(Filters):
    """Cross-correlation of `data` with `num_filter` filters, plus a bias."""

    kernel: Shape
    stride: Shape = ()
    dilate: Shape = ()
    pad: Shape = ()
    num_filter: int
    num_group: int = 1
    workspace: Hint = None
    no_bias: bool = False
    cudnn_tune: Hint = None
    cudnn_off: Hint = None
    layout: Layout | None = None


register_variant(Convolution, "Convolution_v1")


@register("Deconvolution")
class Deconvolution(Filters):
    """The transpose of a convolution. A `target_shape` takes the place of `pad` and `adj`."""

    kernel: Shape
    stride: Shape = ()
    dilate: Shape = ()
    pad: Shape = ()
    adj: Shape = ()
    target_shape: Shape = ()
    num_filter: int
    num_group: int = 1
    workspace: Hint = None
    no_bias: bool = True
    cudnn_tune: Hint = None
    cudnn_off: Hint = None
    layout: Layout | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.adj = per_axis(self, "adj", self.rank, 0)
        # Old files write (0, 0) for none.
        self.target = per_axis(self, "target_shape", self.rank, 1) if any(self.target_shape) else ()

    def _trims(self, sizes: Shape) -> tuple[Shape, Shape, Shape]:
        """The sizes of the whole result, what is cut from both ends, and what one end gets back."""
        axes = zip(sizes, self.stride, self.window, strict=True)
        whole = tuple([(size - 1) * stride + window for size, stride, window in axes])
        if not self.target:
            return whole, self.pad, self.adj
        excess = [size - wanted for size, wanted in zip(whole, self.target, strict=True)]
        return whole, tuple([(n + 1) // 2 for n in excess]), tuple([n % 2 for n in excess])

    def expected_shapes(self, data: Shape) -> dict[str, Shape]:
        channels, _ = split_shape(data, self.rank, self.channels_last)
        filters = self.num_filter // self.num_group
        weight = join_shape(channels, filters, self.kernel, self.channels_last)
        return super().expected_shapes(data) | {"weight": weight}

    def output_shape(self, data: Shape, *parameters: Shape) -> Shape:
        _, sizes = split_shape(data, self.rank, self.channels_last)
        results = []
        for size, stride, whole, pad, adj in zip(
            sizes, self.stride, *self._trims(sizes), strict=True
        ):
            if size and (pad < 0 or adj >= stride or whole - 2 * pad + adj < 1):
                raise ShapeError(
                    f"input 'data' has shape {data}, from which a stride of {self.stride} cannot "
                    f"give {self.target or f'a result with pad {self.pad} and adj {self.adj}'}"
                )
            results.append(size and whole - 2 * pad + adj)
        return join_shape(data[0], self.num_filter, tuple(results), self.channels_last)

    def convolve(self, data: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        _, pad, adj = self._trims(tuple(data.shape[2:]))
        transposed = _TRANSPOSED[self.rank - 1]
        return transposed(data, weight, bias, self.stride, pad, adj, self.num_group, self.dilate)


class _Patches(Operator):
    """The windows of sequences or images, as columns of (channels * kernel) values."""

    if TYPE_CHECKING:
        kernel: Shape

    def __post_init__(self) -> None:
        self.rank = rank = len(self.kernel)
        self.require(rank in (1, 2) and min(self.kernel) > 0, "kernel", "1 or 2 positive sizes")
        self.stride, self.dilate = (per_axis(self, name, rank, 1) for name in ("stride", "dilate"))
        self.pad = per_axis(self, "pad", rank, 0)
        # PyTorch's functions take images alone, so a sequence is an image of one row.
        settings = zip((self.kernel, self.dilate, self.pad, self.stride), (1, 1, 0, 1), strict=True)
        self.in_two_axes = [(first, *sizes)[-2:] for sizes, first in settings]

    def count(self, data: Shape, sizes: Shape) -> int:
        window = tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilate, strict=True))
        check_fit(data, sizes, window, self.pad)
        axes = zip(sizes, window, self.stride, self.pad, strict=True)
        return prod(size and (size + 2 * p - k) // s + 1 for size, k, s, p in axes)


@register("im2col")
class ImageToColumns(_Patches):
    """The windows that a convolution would read, each as a column."""

    kernel: Shape
    stride: Shape = ()
    dilate: Shape = ()
    pad: Shape = ()

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        channels, sizes = split_shape(data, self.rank, channels_last=False)
        return (data[0], channels * prod(self.kernel), self.count(data, sizes))

    def forward(self, data: Tensor) -> Tensor:
        return F.unfold(data if self.rank == 2 else data.unsqueeze(2), *self.in_two_axes)


@register("col2im")
class ColumnsToImage(_Patches):
    """Adds `im2col`'s columns up, each at its window in an array of `output_size`."""

    output_size: Shape
    kernel: Shape
    stride: Shape = ()
    dilate: Shape = ()
    pad: Shape = ()

    def output_shape(self, data: Shape, *_: Shape) -> Shape:
        fits = len(self.output_size) == self.rank and len(data) == 3
        if not fits or data[1] % prod(self.kernel) or data[2] != self.count(data, self.output_size):
            raise ShapeError(f"shape {data} is not the windows of a size of {self.output_size}")
        return (data[0], data[1] // prod(self.kernel), *self.output_size)

    def forward(self, data: Tensor) -> Tensor:
        image = F.fold(data, (1, *self.output_size)[-2:], *self.in_two_axes)
        return image if self.rank == 2 else image.squeeze(2)
