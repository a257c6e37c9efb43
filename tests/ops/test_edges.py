"""The table of cases again, with NaN, infinities, integer types and indices out of range.

MXNet reads outside its arrays for some of these, so it runs in a process of its own.
"""

import pickle
import subprocess
import sys
from itertools import repeat
from pathlib import Path

import numpy as np
import pytest

import modtrain as mx
from tests.ops.cases import CASES, Case
from tests.ops.running import Pass, run_mxnet, run_ours
from tests.ops.test_table import FORWARD_ONLY, build, build_both, values_for

pytestmark = pytest.mark.once

SPECIAL = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 2.5], np.float32)

# The families whose every value follows from one or a few of their inputs'.
POINTWISE = ("binary", "unary", "activations", "reductions", "casts", "sorting")
ON_INTEGERS = (*POINTWISE, "joining", "slicing", "reshaping", "indexing", "sequences")


def family(case):
    bases = mx.ops.OPERATORS[case.op].__mro__
    return next(b.__module__ for b in bases if "table" not in b.__module__).rpartition(".")[2]


def one_for_each_path(families):
    chosen = (case for case in CASES if family(case) in families)
    return {
        (c.op, *(v for v in c.attrs.values() if isinstance(v, str))): c for c in chosen
    }.values()


def with_special_values(case):
    """Every pair of them for two inputs of one shape; else one in each of the first rows."""
    values = values_for(case)
    is_elementwise = family(case) == "unary" or case.op in ("Activation", "LeakyReLU")
    if len(values) == len(case.inputs) <= (2 if family(case) == "binary" else is_elementwise):
        grids = np.meshgrid(SPECIAL, SPECIAL)
        return Case(case.op, tuple(grids[: len(values)]), case.attrs), None
    first = values["in0"].reshape(len(values["in0"]), -1)
    # MXNet's sorting gives a NaN no set place.
    for row, value in zip(first, SPECIAL[family(case) == "sorting" : 3], strict=False):
        row[len(row) // 2] = value
    return case, values


def in_type(case, dtype):
    values = {name: np.rint(value * 3) for name, value in values_for(case).items()}
    if family(case) == "sorting":  # Nor ties.
        values["in0"].flat = np.random.default_rng(0).permutation(values["in0"].size)
    if dtype == "uint8" or "power" in case.op:
        values = {name: np.abs(value) for name, value in values.items()}
    if any(word in case.op for word in ("div", "mod", "rec")):
        values = {name: np.where(value == 0, 2, value) for name, value in values.items()}
    return {name: value.astype(dtype) for name, value in values.items()}


STRAY = np.array([-9, -4, -1, 0, 2.7, 3, 4, 9], np.float32)
INDEXED = [
    Case("Embedding", (STRAY,), {"input_dim": 4, "output_dim": 2}),
    Case("one_hot", (STRAY,), {"depth": 4}),
    *(Case("take", ((4, 2), STRAY), {"mode": mode}) for mode in ("clip", "wrap")),
    *(Case("take", ((2, 4), STRAY), {"axis": 1, "mode": mode}) for mode in ("clip", "wrap")),
    *(Case("pick", ((8, 4), STRAY), {"mode": mode}) for mode in ("clip", "wrap")),
    Case("batch_take", ((8, 4), STRAY.astype(np.int32)), {}),
    Case("gather_nd", ((4, 2), STRAY[None, 1:6]), {}),
    Case("SequenceMask", ((3, 4), STRAY[3:7]), {"use_sequence_length": True}),
]

EDGES = {
    **{f"{case}-special": with_special_values(case) for case in one_for_each_path(POINTWISE)},
    **{
        f"{case}-{dtype}": (case, in_type(case, dtype))
        for case in one_for_each_path(ON_INTEGERS)
        for dtype in ("int32", "uint8")
        if family(case) not in ("indexing", "sequences") or len(case.inputs) == 1
    },
    **{f"{case}-stray": (case, None) for case in INDEXED},
}


# The differences that docs/operators.md lists: an operator, and whether in values or gradients.
KNOWN = {
    ("Activation-2x4x7x6-act_type=relu-special", "values"),
    ("LeakyReLU-2x4x7x6-act_type=gelu-special", "values"),
    ("norm-2x4x9-ord=1-axis=1-keepdims=True-special", "values"),
    ("gamma-6-special", "values"),
    ("rcbrt-6-special", "values"),
    ("erf-3x4-int32", "values"),
    ("erf-3x4-uint8", "values"),
    ("_rmod_scalar-3x4-scalar=1.5-special", "gradients"),
    ("_mod-3x4-3x4-special", "gradients"),
    ("broadcast_mod-3x1-4-special", "gradients"),
}


def passes(run, case, values):
    """Forward, and for floats backward; each None if it raises."""
    values, found = values or values_for(case), []
    has_gradient = case.op not in FORWARD_ONLY and all(v.dtype.kind == "f" for v in values.values())
    has_gradient &= case.op != "gather_nd"  # For a negative index, MXNet writes before its array.
    for training in (False, True):
        try:
            found.append(run(values, training) if has_gradient or not training else None)
        except Exception as error:
            found.append(error)
    return found


@pytest.fixture(scope="module")
def mxnets(mxnet):
    command = [sys.executable, "-m", "tests.ops.test_edges"]
    return pickle.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))


@pytest.mark.parametrize("name", EDGES)
def test_values_and_gradients_at_the_edges_are_mxnets(mxnets, name):
    case, values = EDGES[name]
    values = values or values_for(case)
    predicted, trained = (each and Pass(*each) for each in mxnets[name])
    if predicted is None:
        pytest.skip("MXNet refuses it")
    if (name, "values") not in KNOWN:
        found = run_ours(build(case), values, training=False).outputs
        for own, theirs, fits in zip(found, predicted.outputs, fitting(case, values), strict=False):
            assert own.dtype == theirs.dtype
            np.testing.assert_allclose(own[fits], theirs[fits], 1e-4, 1e-5)
    if trained and (name, "gradients") not in KNOWN:
        found = run_ours(build(case), values, training=True).gradients
        for key, theirs in trained.gradients.items():
            defined = has_a_gradient(theirs, values.values(), predicted.outputs)
            np.testing.assert_allclose(found[key][defined], theirs[defined], 1e-4, 1e-5)


def fitting(case, values):
    """For each output, where the result fits the integer type. C does not define the others."""
    if (dtype := values["in0"].dtype).kind == "f" or family(case) != "unary":
        return repeat(...)
    exact = run_ours(build(case), {"in0": values["in0"].astype("f")}, training=False).outputs
    return [(np.iinfo(dtype).min <= each) & (each <= np.iinfo(dtype).max) for each in exact]


def has_a_gradient(gradient, inputs, outputs):
    """Not at a NaN or a pole, where it is whatever a library's formula leaves."""
    defined = np.isfinite(gradient)
    for each in (each for each in inputs if each.shape == gradient.shape):
        defined &= ~np.isnan(each)
    for each in (each for each in outputs if each.shape == gradient.shape):
        defined &= ~np.isnan(each)
    return defined


@pytest.mark.parametrize("indices", [[[1], [3]], [[-3], [0]]])
def test_coordinates_out_of_range_are_an_error(indices):
    matrix, indices = mx.nd.ones((2, 3)), mx.nd.array(indices)
    with pytest.raises(IndexError, match="out of bounds"):
        mx.nd.gather_nd(matrix, indices)
    with pytest.raises(IndexError, match="out of bounds"):
        mx.nd.scatter_nd(mx.nd.ones(1), indices, shape=(2, 3))


@pytest.mark.gpu
def test_on_a_gpu_they_give_nan():
    with mx.gpu(0):
        found = mx.nd.gather_nd(mx.nd.arange(6).reshape(3, 2), mx.nd.array([[3, -1]]))
    np.testing.assert_array_equal(found, [[np.nan] * 2, [4, 5]])


if __name__ == "__main__":
    from modtrain._optional import import_mxnet

    def by_mxnet(case, values):
        def run(values, training):
            return tuple(run_mxnet(real, build_both(real, case)[1], values, training=training))

        return [None if isinstance(each, Exception) else each for each in passes(run, case, values)]

    real = import_mxnet()
    pickle.dump({name: by_mxnet(*edge) for name, edge in EDGES.items()}, sys.stdout.buffer)
