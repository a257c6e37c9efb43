"""Contexts, random arrays and batches to test with. The draws are NumPy's."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import ndarray
from ..context import Context, as_context, current_context, num_gpus
from ..io import DataIter
from ..ndarray import NDArray


def default_context() -> Context:
    """The current context."""
    return current_context()


def set_default_context(ctx: Any) -> None:
    """Make `ctx` the default, as a `with` block that never ends would."""
    as_context(ctx).__enter__()


def default_dtype() -> type[np.float32]:
    """Always float32."""
    return np.float32


def list_gpus() -> range:
    """The ids of the GPUs."""
    return range(num_gpus())


def random_arrays(*shapes: Sequence[int]) -> Any:
    """A NumPy array of normal values for each shape: a list of them, unless there is one."""
    arrays = [np.asarray(np.random.standard_normal(shape), np.float32) for shape in shapes]
    return arrays if len(arrays) != 1 else arrays[0]


def rand_ndarray(
    shape: Sequence[int],
    stype: str = "default",
    density: float | None = None,
    dtype: Any = None,
    *,
    ctx: Any = None,
) -> NDArray:
    """An array of normal values. `density` is for sparse storage, which is refused."""
    result = ndarray.empty(shape, ctx, dtype, stype)
    result[...] = random_arrays(shape)
    return result


def rand_shape_2d(dim0: int = 10, dim1: int = 10, allow_zero_size: bool = False) -> tuple[int, ...]:
    """A shape with sizes up to these."""
    return _random_shape((dim0, dim1), allow_zero_size)


def rand_shape_3d(
    dim0: int = 10, dim1: int = 10, dim2: int = 10, allow_zero_size: bool = False
) -> tuple[int, ...]:
    """A shape with sizes up to these."""
    return _random_shape((dim0, dim1, dim2), allow_zero_size)


def rand_shape_nd(num_dim: int, dim: int = 10, allow_zero_size: bool = False) -> tuple[int, ...]:
    """A shape of `num_dim` sizes, each up to `dim`."""
    return _random_shape([dim] * num_dim, allow_zero_size)


class DummyIter(DataIter):
    """The first batch of `real_iter`, without end: to time training apart from loading."""

    def __init__(self, real_iter: Any) -> None:
        super().__init__(real_iter.batch_size)
        self.real_iter, self.the_batch = real_iter, next(real_iter)
        self.provide_data, self.provide_label = real_iter.provide_data, real_iter.provide_label

    def next(self) -> Any:
        return self.the_batch


def _random_shape(limits: Sequence[int], allow_zero: bool) -> tuple[int, ...]:
    return tuple(np.random.randint(0 if allow_zero else 1, limit + 1) for limit in limits)
