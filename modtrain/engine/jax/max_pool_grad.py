"""A faster gradient of max pooling, for the CPU.

XLA has no CPU kernel for it. It builds one from index arrays and a scatter, which take a quarter
of LeNet's step. Where the windows do not overlap, a comparison and a broadcast give the same.

This is the only file that relies on JAX's internals. Where they differ, XLA's gradient stays.
"""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from itertools import product
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

# The comparisons are written out, one for each cell of the window.
_MOST_CELLS = 16


def with_fast_max_pool_grad(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, to be jitted, with each such gradient in it replaced."""

    @wraps(function)
    def rewritten(*arguments: Any) -> Any:
        traced, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
        try:
            from jax.extend.core import jaxpr_as_fun

            equations = [_replaced(each) if _is_tiled(each) else each for each in traced.jaxpr.eqns]
            traced = traced.replace(jaxpr=traced.jaxpr.replace(eqns=equations))
        except (ImportError, AttributeError, KeyError):
            return function(*arguments)
        leaves = jaxpr_as_fun(traced)(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(results), leaves)

    return rewritten


def _is_tiled(equation: Any) -> bool:
    params = equation.params
    return (
        equation.primitive.name == "select_and_scatter_add"
        and params["select_prim"] is lax.ge_p
        and tuple(params["window_dimensions"]) == tuple(params["window_strides"])
        and prod(params["window_dimensions"]) <= _MOST_CELLS
        and not any(map(any, params["padding"]))
    )


def _replaced(equation: Any) -> Any:
    gradient = jax.jit(partial(_unpool, window=equation.params["window_dimensions"]))
    operands = (jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in equation.invars)
    (call,) = jax.make_jaxpr(gradient)(*operands).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _unpool(grad: jax.Array, data: jax.Array, window: Sequence[int]) -> jax.Array:
    """Each of `grad` at the first largest value of its window in `data`, and zeros elsewhere."""
    covered = [count * size for count, size in zip(grad.shape, window, strict=True)]
    # Each axis becomes two: which window, and where in it.
    split = [size for pair in zip(grad.shape, window, strict=True) for size in pair]
    tiles = lax.slice(data, [0] * data.ndim, covered).reshape(split)

    cells = [
        tiles[tuple(index for at in cell for index in (slice(None), slice(at, at + 1)))]
        for cell in product(*map(range, window))
    ]
    largest, chosen = cells[0], jnp.zeros(cells[0].shape, jnp.int32)
    for number, values in enumerate(cells[1:], 1):
        stays = largest >= values
        largest, chosen = jnp.where(stays, largest, values), jnp.where(stays, chosen, number)

    numbers = jnp.arange(len(cells), dtype=jnp.int32).reshape([n for w in window for n in (1, w)])
    spread = jnp.where(chosen == numbers, grad.reshape(chosen.shape), 0).reshape(covered)
    return jnp.pad(spread, [(0, size - n) for size, n in zip(data.shape, covered, strict=True)])
