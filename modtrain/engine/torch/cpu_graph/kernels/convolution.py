"""Which method each convolution gets: the direct one, one of Winograd's, or oneDNN's."""

from typing import Any, NamedTuple

import torch

from ..graph import OpCall, View
from .build import CppKernel
from .dense import sum_of_rows
from .layout import as_channels_last, with_channels_last

# The direct method needs the weights and a band of the image in a core's own cache. In floats:
_MOST_WEIGHTS = 160_000
_BAND = 32_768

# A band needs this many pixels to be worth reading all the weights for.
_FEWEST_PIXELS = 16

# Winograd's need whole vectors of channels, and keep transformed weights for each thread.
_WIDEST_VECTOR = 16
_MOST_CHANNELS = {2: 512, 4: 128}


class ConvGeometry(NamedTuple):
    """`Geometry` in csrc/geometry.h."""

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


def forward(call: OpCall) -> list[OpCall] | None:
    given = call.arguments()
    if not (at := _geometry(given, call.results[0])) or not (method := choose(at, False)):
        return None
    operands = {"at": at, "data": given["input"], "weight": given["weight"], "bias": given["bias"]}
    return with_channels_last(OpCall(CppKernel(method, "forward"), (), operands, call.results))


def backward(call: OpCall) -> list[OpCall] | None:
    given = call.arguments()
    grad = given["grad_output"]
    if not (at := _geometry(given, grad)) or not (method := choose(at, True)):
        return None
    data_grad, weight_grad, bias_grad = (
        result if wanted else None
        for result, wanted in zip(call.results, given["output_mask"], strict=True)
    )
    calls, grad = as_channels_last(grad)
    if bias_grad:
        calls.append(sum_of_rows(grad, bias_grad))
    # The data's gradient comes last, so that the next layer finds it in the cache.
    for function, other, result in (
        ("weight_gradient", given["input"], weight_grad),
        ("data_gradient", given["weight"], data_grad),
    ):
        if result:
            operands = {"at": at, "grad": grad, "other": other}
            calls += with_channels_last(
                OpCall(CppKernel(method, function), (), operands, (result,))
            )
    return calls


def choose(at: ConvGeometry, for_gradients: bool) -> str | None:
    """The source file of the fastest method, or None if oneDNN's is."""
    for side in (4, 2) if for_gradients else (2,):
        if _suits_winograd(at, side):
            return f"winograd_{side}x{side}"
    weights = at.filters * at.window_height * at.window_width * at.channels
    is_direct = weights <= _MOST_WEIGHTS and at.band_height * at.out_width >= _FEWEST_PIXELS
    return "direct" if is_direct else None


def _suits_winograd(at: ConvGeometry, side: int) -> bool:
    widths = (at.channels, at.filters)
    patches = at.images * at.out_height * at.out_width / side**2
    return (
        (at.window_height, at.window_width, at.stride_y, at.stride_x) == (3, 3, 1, 1)
        and all(width % _WIDEST_VECTOR == 0 and width <= _MOST_CHANNELS[side] for width in widths)
        and min(at.out_height, at.out_width) >= 2 * side - 1
        # Or transforming the weights would take what the products save.
        and patches >= max(*widths, 96) / 2 * torch.get_num_threads()
    )


def _geometry(given: dict[str, Any], output: View | None) -> ConvGeometry | None:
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
    return ConvGeometry._make((*sizes, *stride, *pad, -(-out_height // bands)))
