"""Convolutions that learn where to look: `mx.gluon.contrib.cnn`."""

import math
from typing import Any, ClassVar

from ..hybrid_block import HybridBlock
from ..nn.activations import activation_of
from ..nn.conv_layers import Sizes, checked_layout, per_axis

__all__ = ["DeformableConvolution", "ModulatedDeformableConvolution"]


class DeformableConvolution(HybridBlock):
    """A convolution whose taps are moved by offsets, which a plain one computes from the input.

    Args:
        num_deformable_group: how many groups of channels have offsets of their own.
        offset_weight_initializer, offset_bias_initializer, offset_use_bias: for the plain one.
            With zeros, the taps start where a plain convolution has them.
    """

    _operator: ClassVar[str] = "DeformableConvolution"
    _values_per_tap: ClassVar[int] = 2
    _layers: ClassVar[tuple[str, str]] = ("offset", "deformable_conv")
    """In the order of their parameters, by which a `Trainer`'s states are numbered."""

    def __init__(
        self,
        channels: int,
        kernel_size: Sizes = 1,
        strides: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        num_deformable_group: int = 1,
        layout: str = "NCHW",
        use_bias: bool = True,
        in_channels: int = 0,
        activation: str | None = None,
        weight_initializer: Any = None,
        bias_initializer: Any = "zeros",
        offset_weight_initializer: Any = "zeros",
        offset_bias_initializer: Any = "zeros",
        offset_use_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        kernel = per_axis("kernel_size", kernel_size, 2)
        window = {
            "kernel": kernel,
            "stride": per_axis("strides", strides, 2),
            "dilate": per_axis("dilation", dilation, 2),
            "pad": per_axis("padding", padding, 2),
            "num_group": groups,
            "layout": checked_layout(layout, 2),
        }
        self._taps = math.prod(kernel) * num_deformable_group
        offsets = self._values_per_tap * self._taps
        self._offset_kwargs = window | {"num_filter": offsets, "no_bias": not offset_use_bias}
        self._kwargs = window | {"num_filter": channels, "no_bias": not use_bias}
        self._kwargs["num_deformable_group"] = num_deformable_group

        def add(name: str, init: Any, *shape: int) -> None:
            param = self.params.get(name, shape=shape, init=init, allow_deferred_init=True)
            setattr(self, name, param)

        given = {
            "offset": (
                offsets,
                offset_weight_initializer,
                offset_bias_initializer,
                offset_use_bias,
            ),
            "deformable_conv": (channels, weight_initializer, bias_initializer, use_bias),
        }
        for layer in self._layers:
            filters, weight_init, bias_init, has_bias = given[layer]
            add(f"{layer}_weight", weight_init, filters, in_channels // groups, *kernel)
            if has_bias:
                add(f"{layer}_bias", bias_init, filters)
        self.act = activation_of(self, activation)

    def hybrid_forward(
        self,
        F: Any,
        x: Any,
        offset_weight: Any,
        deformable_conv_weight: Any,
        offset_bias: Any = None,
        deformable_conv_bias: Any = None,
    ) -> Any:
        placement = F.Convolution(x, offset_weight, offset_bias, **self._offset_kwargs)
        operands = x, *self._split(F, placement), deformable_conv_weight, deformable_conv_bias
        output = getattr(F.contrib, self._operator)(*operands, name="fwd", **self._kwargs)
        return output if self.act is None else self.act(output)

    def _split(self, F: Any, placement: Any) -> list[Any]:
        return [placement]

    def _alias(self) -> str:
        return "deformable_conv"


class ModulatedDeformableConvolution(DeformableConvolution):
    """A `DeformableConvolution` that also computes a factor from 0 to 2 for each tap."""

    _operator, _values_per_tap = "ModulatedDeformableConvolution", 3
    _layers = ("deformable_conv", "offset")

    def _split(self, F: Any, placement: Any) -> list[Any]:
        offsets = F.slice_axis(placement, axis=1, begin=0, end=2 * self._taps)
        factors = F.slice_axis(placement, axis=1, begin=2 * self._taps, end=None)
        return [offsets, F.sigmoid(factors) * 2]

    def _alias(self) -> str:
        return "modulated_deformable_conv"
