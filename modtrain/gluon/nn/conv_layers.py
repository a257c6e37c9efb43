"""Convolutions and pooling over one, two or three axes. One size stands for all axes."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from ... import symbol
from ...ops.windows import join_shape
from ..hybrid_block import HybridBlock
from .activations import activation_of

Sizes = int | Sequence[int]

_LAYOUTS = {1: ("NCW", "NWC"), 2: ("NCHW", "NHWC"), 3: ("NCDHW", "NDHWC")}


def per_axis(name: str, sizes: Sizes, rank: int) -> tuple[int, ...]:
    listed = np.ravel(sizes).astype(int).tolist() * (1 if np.ndim(sizes) else rank)
    if len(listed) != rank:
        raise ValueError(f"{name} must be one size or {rank}, but is {sizes}")
    return tuple(listed)


def checked_layout(layout: str | None, rank: int) -> str:
    if layout not in (None, *(known := _LAYOUTS[rank])):
        raise ValueError(f"layout must be one of {known}, but is {layout!r}")
    return layout or known[0]


class _Windows(HybridBlock):
    _rank: ClassVar[int]
    _kwargs: dict[str, Any]

    def _per_axis(self, name: str, sizes: Sizes) -> tuple[int, ...]:
        return per_axis(name, sizes, self._rank)


class _Conv(_Windows):
    """`channels` filters, then a bias and `activation`. The layout is channels-first by default.

    Without `in_channels`, the first call tells the weight's shape.
    """

    _op_name = "Convolution"

    def __init__(
        self,
        channels: int,
        kernel_size: Sizes,
        strides: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        layout: str | None = None,
        activation: str | None = None,
        use_bias: bool = True,
        weight_initializer: Any = None,
        bias_initializer: Any = "zeros",
        in_channels: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._channels, self._in_channels = channels, in_channels
        self._kwargs = {
            "kernel": self._per_axis("kernel_size", kernel_size),
            "stride": self._per_axis("strides", strides),
            "dilate": self._per_axis("dilation", dilation),
            "pad": self._per_axis("padding", padding),
            "num_filter": channels,
            "num_group": groups,
            "no_bias": not use_bias,
            "layout": (layout := checked_layout(layout, self._rank)),
        }
        data = symbol.var(
            "x", shape=join_shape(0, in_channels, (0,) * self._rank, layout[1] != "C")
        )
        layer = getattr(symbol, self._op_name)(data, name="layer", **self._kwargs)
        shape = layer.infer_shape_partial()[0][1]

        def get(name: str, shape: Sequence[int], init: Any) -> Any:
            return self.params.get(name, shape=shape, init=init, allow_deferred_init=True)

        self.weight = get("weight", shape, weight_initializer)
        self.bias = get("bias", (channels,), bias_initializer) if use_bias else None
        self.act = activation_of(self, activation)

    def hybrid_forward(self, F: Any, x: Any, weight: Any, bias: Any = None) -> Any:
        output = getattr(F, self._op_name)(x, weight, bias, name="fwd", **self._kwargs)
        return output if self.act is None else self.act(output)

    def _alias(self) -> str:
        return "conv"

    def __repr__(self) -> str:
        given, shape = self._kwargs, self.weight.shape
        inputs = shape[given["layout"].index("C")] * given["num_group"]
        inputs = inputs if self._op_name == "Convolution" else shape[0]
        parts = [
            f"{inputs or None} -> {self._channels}",
            f"kernel_size={given['kernel']}, stride={given['stride']}",
            any(given["pad"]) and f"padding={given['pad']}",
            max(given["dilate"]) > 1 and f"dilation={given['dilate']}",
            given["num_group"] > 1 and f"groups={given['num_group']}",
            self.bias is None and "bias=False",
            self.act and repr(self.act),
        ]
        return f"{type(self).__name__}({', '.join(part for part in parts if part)})"


class _ConvTranspose(_Conv):
    """The transpose of a convolution. `output_padding` lengthens one end of each axis."""

    _op_name = "Deconvolution"

    def __init__(
        self,
        channels: int,
        kernel_size: Sizes,
        strides: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(channels, kernel_size, strides, padding, *args, **kwargs)
        self.outpad = self._kwargs["adj"] = self._per_axis("output_padding", output_padding)


class _Pooling(_Windows):
    """Windows of `pool_size`, by default side by side. With `ceil_mode`, the last may overhang."""

    _pool_type: ClassVar[str]

    def __init__(
        self,
        pool_size: Sizes = 2,
        strides: Sizes | None = None,
        padding: Sizes = 0,
        layout: str | None = None,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._kwargs = {
            "kernel": self._per_axis("pool_size", pool_size),
            "stride": self._per_axis("strides", pool_size if strides is None else strides),
            "pad": self._per_axis("padding", padding),
            "global_pool": False,
            "pool_type": self._pool_type,
            "layout": checked_layout(layout, self._rank),
            "pooling_convention": "full" if ceil_mode else "valid",
        }
        if self._pool_type == "avg":
            self._kwargs["count_include_pad"] = count_include_pad

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return F.Pooling(x, name="fwd", **self._kwargs)

    def _alias(self) -> str:
        return "pool"

    def __repr__(self) -> str:
        settings = "size={kernel}, stride={stride}, padding={pad}, ".format(**self._kwargs)
        settings += f"ceil_mode={self._kwargs['pooling_convention'] == 'full'}, "
        shown = "" if self._kwargs["global_pool"] else settings
        return f"{type(self).__name__}({shown}layout={self._kwargs['layout']})"


class _CeilModeFirst(_Pooling):
    """MXNet has two arguments of these layers the other way round."""

    def __init__(
        self,
        pool_size: Sizes = 2,
        strides: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        layout: str | None = None,
        count_include_pad: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            pool_size, strides, padding, layout, ceil_mode, count_include_pad, **kwargs
        )


class _GlobalPooling(_Pooling):
    def __init__(self, layout: str | None = None, **kwargs: Any) -> None:
        super().__init__(1, layout=layout, ceil_mode=True, **kwargs)
        self._kwargs["global_pool"] = True
        self._kwargs.pop("count_include_pad", None)


class Conv1D(_Conv):
    """A convolution of sequences."""

    _rank = 1


class Conv2D(_Conv):
    """A convolution of images."""

    _rank = 2


class Conv3D(_Conv):
    """A convolution of volumes."""

    _rank = 3


class Conv1DTranspose(_ConvTranspose):
    """A transposed convolution of sequences."""

    _rank = 1


class Conv2DTranspose(_ConvTranspose):
    """A transposed convolution of images."""

    _rank = 2


class Conv3DTranspose(_ConvTranspose):
    """A transposed convolution of volumes."""

    _rank = 3


class MaxPool1D(_Pooling):
    """The largest value of each window of sequences."""

    _rank, _pool_type = 1, "max"


class MaxPool2D(_Pooling):
    """The largest value of each window of images."""

    _rank, _pool_type = 2, "max"


class MaxPool3D(_CeilModeFirst):
    """The largest value of each window of volumes."""

    _rank, _pool_type = 3, "max"


class GlobalMaxPool1D(_GlobalPooling):
    """The largest value of each channel of sequences."""

    _rank, _pool_type = 1, "max"


class GlobalMaxPool2D(_GlobalPooling):
    """The largest value of each channel of images."""

    _rank, _pool_type = 2, "max"


class GlobalMaxPool3D(_GlobalPooling):
    """The largest value of each channel of volumes."""

    _rank, _pool_type = 3, "max"


class AvgPool1D(_Pooling):
    """The mean of each window of sequences."""

    _rank, _pool_type = 1, "avg"


class AvgPool2D(_CeilModeFirst):
    """The mean of each window of images."""

    _rank, _pool_type = 2, "avg"


class AvgPool3D(_CeilModeFirst):
    """The mean of each window of volumes."""

    _rank, _pool_type = 3, "avg"


class GlobalAvgPool1D(_GlobalPooling):
    """The mean of each channel of sequences."""

    _rank, _pool_type = 1, "avg"


class GlobalAvgPool2D(_GlobalPooling):
    """The mean of each channel of images."""

    _rank, _pool_type = 2, "avg"


class GlobalAvgPool3D(_GlobalPooling):
    """The mean of each channel of volumes."""

    _rank, _pool_type = 3, "avg"


class ReflectionPad2D(HybridBlock):
    """Mirrors images at their edges: by `padding` on each side, or by `pad`'s eight widths."""

    def __init__(self, padding: Sizes = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._padding = padding if np.ndim(padding) else (0, 0, 0, 0, *[padding] * 4)

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return F.pad(x, mode="reflect", pad_width=self._padding)
