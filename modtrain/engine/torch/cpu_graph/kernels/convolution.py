"""Which method each convolution gets: one of our kernels, a matrix product, or oneDNN's."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..graph import OpCall, View
from .build import CppKernel, Source
from .dense import has_slow_blas, multiplying, transposed
from .layout import as_channels_last, filling_channels_last, with_channels_last

aten = torch.ops.aten

# The direct method needs the weights and a band of the image in a core's own cache. In floats:
_MOST_WEIGHTS = 160_000
_BAND = 32_768

# A band needs this many pixels to be worth reading all the weights for.
_FEWEST_PIXELS = 16

# Winograd's need whole vectors of channels, and keep transformed weights for each thread.
_WIDEST_VECTOR = 16
_MOST_CHANNELS = {2: 512, 4: 128}

# The depthwise one keeps a vector for each pixel of an image in a core's own cache.
_MOST_DEPTHWISE_PIXELS = 20_000

# oneDNN lays the weights out anew in each call. A product spares that, and has to lay out the
# windows instead. It is the faster with up to this many pixels for each filter.
_PIXELS_FOR_EACH_FILTER = {"forward": 3, "data_gradient": 3, "weight_gradient": 12}

_NO_EPILOGUE = {"scale": None, "shift": None, "addend": None, "rectify": False}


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
    given, (output,) = call.arguments(), call.results
    if not (at := _geometry(given, output)) or not (method := _method(at, given, "forward")):
        return None
    assert output is not None
    return _computing(method, "forward", at, output, given["input"], given["weight"], given["bias"])


def backward(call: OpCall) -> list[OpCall] | None:
    given = call.arguments()
    if not (at := _geometry(given, given["grad_output"])):
        return None
    data_grad, weight_grad, bias_grad = (
        result if wanted else None
        for result, wanted in zip(call.results, given["output_mask"], strict=True)
    )
    calls, grad = as_channels_last(given["grad_output"])
    if bias_grad:
        calls.append(OpCall(aten.sum.dim_IntList, (grad, [0, 2, 3]), results=(bias_grad,)))
    # The data's gradient comes last, so that the next layer finds it in the cache.
    for function, other, results in (
        ("weight_gradient", given["input"], (None, weight_grad, None)),
        ("data_gradient", given["weight"], (data_grad, None, None)),
    ):
        if not (result := results[0] or results[1]):
            continue
        if method := _method(at, given, function):
            calls += _computing(method, function, at, result, grad, other)
        else:
            wanted = [each is not None for each in results]
            args = (given | {"grad_output": grad, "output_mask": wanted}).values()
            calls.append(OpCall(call.op, tuple(args), results=results))
    return calls


def choose(at: ConvGeometry, function: str, dtype: torch.dtype) -> str | None:
    """The fastest method without groups: a source file, "product", or None if oneDNN's is."""
    weights = at.filters * at.window_height * at.window_width * at.channels
    pixels = at.images * at.out_height * at.out_width
    is_tiled = at.window_height <= at.stride_y and at.window_width <= at.stride_x
    if dtype is torch.float32:
        for side in (2,) if function == "forward" else (4, 2):
            if _suits_winograd(at, side):
                return f"winograd_{side}x{side}"
        if weights <= _MOST_WEIGHTS and at.band_height * at.out_width >= _FEWEST_PIXELS:
            return "direct"
        if has_slow_blas():
            return None
    return (
        "product" if is_tiled or pixels <= at.filters * _PIXELS_FOR_EACH_FILTER[function] else None
    )


def _method(at: ConvGeometry, given: dict[str, Any], function: str) -> str | None:
    if given["groups"] == 1:
        return choose(at, function, given["input"].dtype)
    is_depthwise = given["groups"] == at.channels == at.filters >= _WIDEST_VECTOR
    return "depthwise" if is_depthwise and at.height * at.width <= _MOST_DEPTHWISE_PIXELS else None


def _computing(
    method: str, function: str, at: ConvGeometry, result: View, *operands: View | None
) -> list[OpCall]:
    """`operands` are the data, the weight and the bias; or the gradient, and the other factor."""
    if method == "product":
        return _as_a_product(function, at, result, *operands)  # type: ignore[arg-type]
    named: dict[str, Any] = {"at": at, **{f"operand{n}": each for n, each in enumerate(operands)}}
    if function == "forward" and method != "depthwise":
        named |= _NO_EPILOGUE
    kernel = CppKernel(Source.of(method, result.dtype), function)
    return with_channels_last(OpCall(kernel, (), named, (result,)))


def _as_a_product(
    function: str, at: ConvGeometry, result: View, first: View, second: View, bias: Any = None
) -> list[OpCall]:
    (calls, first), (more, second) = as_channels_last(first), as_channels_last(second)
    after, result = filling_channels_last(result)
    calls, source = calls + more, Source.of("windows", result.dtype)
    pixels, window = at.images * at.out_height * at.out_width, at.window_height * at.window_width
    windows = View.fresh((pixels, window * at.channels), result.dtype)
    are_the_pixels = window == 1 and (at.stride_y, at.stride_x, at.pad_y, at.pad_x) == (1, 1, 0, 0)

    def matrix(array: View, rows: int) -> View:
        return replace(array, shape=(rows, array.size // rows), strides=(array.size // rows, 1))

    def unfolded(data: View) -> View:
        if are_the_pixels:
            return matrix(data, pixels)
        calls.append(OpCall(CppKernel(source, "unfold"), (), {"at": at, "data": data}, (windows,)))
        return windows

    if function == "forward":
        factors = unfolded(first), transposed(matrix(second, at.filters))
        calls += multiplying(*factors, bias, matrix(result, pixels))
    elif function == "weight_gradient":
        factors = transposed(matrix(first, pixels)), unfolded(second)
        calls += multiplying(*factors, None, matrix(result, at.filters))
    else:
        factors = matrix(first, pixels), matrix(second, at.filters)
        calls += multiplying(*factors, None, matrix(result, pixels) if are_the_pixels else windows)
        if not are_the_pixels:
            calls.append(
                OpCall(CppKernel(source, "fold"), (), {"at": at, "of": windows}, (result,))
            )
    return calls + after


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
    is_plain = not given["transposed"] and set(given["dilation"]) == {1}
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
