"""Small matrix products through dense.cpp, with the ReLU after them or its gradient."""

from collections.abc import Callable

from ..graph import OpCall, View
from .build import CppKernel
from .layout import is_plain, is_relu, relu_gradient

_PRODUCT = CppKernel("dense", "product")
_SUM_OF_ROWS = CppKernel("dense", "sum_of_rows")

# With fewer rows, packing the right-hand matrix takes longer than multiplying by it.
_FEWEST_ROWS = 8

# Past these, BLAS has work enough to be efficient, and the left-hand matrix leaves a core's cache.
_MOST_MULTIPLICATIONS = 1 << 25
_LARGEST_LEFT = 1 << 17


def product(call: OpCall) -> list[OpCall] | None:
    """For `mm` and `addmm`."""
    *biases, left, right = call.args
    (output,), bias, columns = call.results, next(iter(biases), None), right.shape[1]
    if output is None or not output.is_channels_last or any(n != 1 for n in call.kwargs.values()):
        return None
    if bias and not (bias.shape == (columns,) and bias.is_channels_last):
        return None
    is_small = left.size <= _LARGEST_LEFT and left.size * columns <= _MOST_MULTIPLICATIONS
    if not is_small or left.shape[0] < _FEWEST_ROWS:
        return None
    operands = {"left_is": (*left.shape, *left.strides), "left": left}
    operands |= {"right_is": (*right.shape, *right.strides), "right": right}
    operands |= {"bias": bias, "rectify": False, "rectified": None}
    return [OpCall(_PRODUCT, (), operands, call.results)]


def total(call: OpCall) -> list[OpCall] | None:
    """For `sum` over all axes but the channels'."""
    data, axes, (output,) = call.args[0], call.arguments()["dim"], call.results
    if len(data.shape) < 2 or sorted(axes or ()) != [0, *range(2, len(data.shape))]:
        return None
    if output is None or output.dtype is not data.dtype or not data.is_channels_last:
        return None
    return [sum_of_rows(data, output)]


def sum_of_rows(data: View, sums: View) -> OpCall:
    operands = {"rows": data.size // sums.size, "columns": sums.size, "data": data}
    return OpCall(_SUM_OF_ROWS, (), operands, (sums,))


def fused(first: OpCall, second: OpCall, is_needed: Callable[[], bool]) -> OpCall | None:
    """A product that also does the ReLU, or the ReLU's gradient, that reads it."""
    if first.op is not _PRODUCT or first.kwargs["rectify"] or first.kwargs["rectified"]:
        return None
    if second.args[:1] != first.results or not is_plain(second):
        return None
    if is_relu(second):
        more: dict[str, bool | View] = {"rectify": True}
    elif (gate := relu_gradient(second)) and gate.block is not second.args[0].block:
        more = {"rectified": gate}
    else:
        return None
    return None if is_needed() else OpCall(_PRODUCT, (), first.kwargs | more, second.results)
