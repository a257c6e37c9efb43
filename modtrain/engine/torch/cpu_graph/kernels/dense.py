"""Which library each matrix product gets. Small ones go through dense.cpp, with their ReLU."""

import math
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from ..graph import OpCall, View
from .build import CppKernel, Source

aten = torch.ops.aten

_PRODUCT = CppKernel(Source.of("dense"), "product")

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
    if output.dtype is not torch.float32 or left.shape[0] < _FEWEST_ROWS:
        return None
    if left.size > _LARGEST_LEFT or left.size * columns > _MOST_MULTIPLICATIONS:
        return _through_onednn(left, right, bias, output) if has_slow_blas() else None
    operands = {"left_is": (*left.shape, *left.strides), "left": left}
    operands |= {"right_is": (*right.shape, *right.strides), "right": right}
    operands |= {"bias": bias, "rectify": False, "rectified": None}
    return [OpCall(_PRODUCT, (), operands, call.results)]


def multiplying(left: View, right: View, bias: View | None, output: View) -> list[OpCall]:
    op, args = (aten.addmm.default, (bias,)) if bias else (aten.mm.default, ())
    return product(call := OpCall(op, (*args, left, right), results=(output,))) or [call]


def transposed(matrix: View) -> View:
    return replace(matrix, shape=matrix.shape[::-1], strides=matrix.strides[::-1])


@cache
def has_slow_blas() -> bool:
    """MKL uses AVX-512 on Intel's processors alone, and oneDNN on any."""
    has_wide_vectors = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_wide_vectors and "GenuineIntel" not in Path("/proc/cpuinfo").read_text()


def _through_onednn(
    left: View, right: View, bias: View | None, output: View
) -> list[OpCall] | None:
    """As a convolution of 1 x 1 or as one of its gradients, whichever reads both as they lie."""

    def pixels(matrix: View) -> View:
        rows, columns = matrix.shape
        images = math.gcd(rows, 32)  # Threads share those out.
        strides = matrix.size // images, 1, columns, columns
        return replace(matrix, shape=(images, columns, rows // images, 1), strides=strides)

    def filters(matrix: View) -> View:
        columns = matrix.shape[1]
        return replace(matrix, shape=(*matrix.shape, 1, 1), strides=(columns, 1, columns, columns))

    def gradient(*operands: View, results: tuple[View | None, ...]) -> list[OpCall]:
        args = *operands, None, *plain, [each is not None for each in results]
        return [OpCall(aten.convolution_backward.default, args, results=results)]

    plain = [1, 1], [0, 0], [1, 1], False, [0, 0], 1
    if left.is_channels_last and transposed(right).is_channels_last:
        args = pixels(left), filters(transposed(right)), bias, *plain
        return [OpCall(aten.convolution.default, args, results=(pixels(output),))]
    if not right.is_channels_last:
        return None
    # Of the operand whose gradient is wanted, only the shape is read. So the result stands for it.
    if left.is_channels_last:
        result = pixels(output)
        calls = gradient(pixels(left), result, filters(right), results=(result, None, None))
    elif transposed(left).is_channels_last:
        result = filters(output)
        calls = gradient(
            pixels(transposed(left)), pixels(right), result, results=(None, result, None)
        )
    else:
        return None
    return calls + [OpCall(aten.add_.Tensor, (output, bias), results=(output,))] * bool(bias)
