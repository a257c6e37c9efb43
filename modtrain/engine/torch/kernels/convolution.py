"""Which convolutions go to winograd.cpp, which to convolution.cpp, and which stay with oneDNN."""

from typing import Any, NamedTuple

import torch

from ..tape.calls import Call, View
from .layout import with_channels_last
from .library import CppKernel


class Method(NamedTuple):
    output: CppKernel
    data_gradient: CppKernel
    weight_gradient: CppKernel

    @classmethod
    def of(cls, source: str, name: str) -> "Method":
        parts = ("", "_data_gradient", "_weight_gradient")
        return cls(*(CppKernel(source, name + part) for part in parts))


DIRECT = Method.of("convolution", "convolve")
WINOGRAD = Method.of("winograd", "winograd")

# The direct method needs the weights and a band of the image in a core's own cache. In floats:
_MOST_WEIGHTS = 160_000
_BAND = 32_768

# A band needs this many pixels to be worth reading all the weights for.
_FEWEST_PIXELS = 16

# Winograd's method keeps a transformed copy of the weights' gradient for each thread.
_MOST_CHANNELS = 512
_WIDEST_VECTOR = 16


class Geometry(NamedTuple):
    """As in tile.h."""

    images: int
    height: int
    width: int
    channels: int
    out_height: int
    out_width: int
    filters: int
    window_height: int
    window_width: int
    stride_y: int
    stride_x: int
    pad_y: int
    pad_x: int
    band_height: int


def forward(call: Call) -> list[Call] | None:
    given = call.arguments()
    if not (at := _geometry(given, call.results[0])) or not (method := choose(at)):
        return None
    operands = {"at": at, "data": given["input"], "weight": given["weight"], "bias": given["bias"]}
    return [*with_channels_last(Call(method.output, (), operands, call.results))]


def backward(call: Call) -> list[Call] | None:
    given = call.arguments()
    if not (at := _geometry(given, grad := given["grad_output"])) or not (method := choose(at)):
        return None
    data_grad, weight_grad, bias_grad = (
        result if wanted else None
        for result, wanted in zip(call.results, given["output_mask"], strict=True)
    )
    calls: list[Call] = []
    if bias_grad:
        calls.append(Call(torch.ops.aten.sum.dim_IntList, (grad, [0, 2, 3]), results=(bias_grad,)))
    # The data's gradient comes last, so that the next layer finds it in the cache.
    for op, other, result in (
        (method.weight_gradient, given["input"], weight_grad),
        (method.data_gradient, given["weight"], data_grad),
    ):
        if result:
            operands = {"at": at, "grad": grad, "other": other}
            calls += with_channels_last(Call(op, (), operands, (result,)))
    return calls


def choose(at: Geometry) -> Method | None:
    """The fastest method, or None if oneDNN's is."""
    window, widths = (at.window_height, at.window_width), (at.channels, at.filters)
    pixels = at.images * at.out_height * at.out_width
    if (
        (*window, at.stride_y, at.stride_x) == (3, 3, 1, 1)
        and all(width % _WIDEST_VECTOR == 0 and width <= _MOST_CHANNELS for width in widths)
        # Or transforming the weights would take what the products save.
        and pixels >= 2 * max(*widths, 96) * torch.get_num_threads()
        and min(at.out_height, at.out_width) > 1
    ):
        return WINOGRAD
    weights = at.filters * at.window_height * at.window_width * at.channels
    is_direct = weights <= _MOST_WEIGHTS and at.band_height * at.out_width >= _FEWEST_PIXELS
    return DIRECT if is_direct else None


def _geometry(given: dict[str, Any], output: View | None) -> Geometry | None:
    """None unless the convolution is a plain one in two dimensions."""
    data, weight = given["input"], given["weight"]
    is_plain = not given["transposed"] and given["groups"] == 1 and set(given["dilation"]) == {1}
    if output is None or len(data.shape) != 4 or not is_plain:
        return None
    images, channels, height, width = data.shape
    _, filters, out_height, out_width = output.shape
    # One number stands for both axes.
    stride, pad = ((given[name][0], given[name][-1]) for name in ("stride", "padding"))

    in_cache = _BAND // max(width * channels * stride[0], out_width * filters)
    for_all_threads = images * out_height // torch.get_num_threads()
    bands = -(-out_height // max(min(in_cache, for_all_threads), 1))
    sizes = (images, height, width, channels, out_height, out_width, filters, *weight.shape[2:])
    return Geometry._make((*sizes, *stride, *pad, -(-out_height // bands)))
