import contextvars

import numpy as np
import pytest

import modtrain as mx
from modtrain import test_utils as utils

X = np.array([[0.5, -1.0, 2.0]])


def passes(check, *args, **kwargs):
    try:
        check(*args, **kwargs)
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int32"])
@pytest.mark.parametrize("gap", [0, 1e-6, 3e-5, 5e-4, 5e-3, 0.05, 0.5, 1, np.nan])
def test_tolerances_are_mxnets(mxnet, dtype, gap):
    a, b = np.ones(2, dtype), np.array([1, 1 + gap])
    for name in ("assert_almost_equal", "assert_allclose", "assert_almost_equal_ignore_nan"):
        expected = passes(getattr(mxnet.test_utils, name), a, b)
        assert passes(getattr(utils, name), mx.nd.array(a, dtype=dtype), b) == expected, name
    assert utils.almost_equal(a, b) == mxnet.test_utils.almost_equal(a, b)
    assert utils.same(a, b) == mxnet.test_utils.same(a, b)


def test_seeded_draws_are_mxnets(mxnet):
    def draws(utils):
        np.random.seed(2)
        shapes = [utils.rand_shape_2d(), utils.rand_shape_3d(2, 9, 4, True), utils.rand_shape_nd(4)]
        arrays = [*utils.random_arrays((2,), ()), utils.rand_ndarray((2, 3)).asnumpy()]
        return shapes, [(array.dtype, array.tolist()) for array in arrays]

    assert draws(utils) == draws(mxnet.test_utils)


def test_symbolic_checks_tell_right_from_wrong():
    net = mx.sym.var("x") ** 2 * mx.sym.var("y")
    place, ones = {"x": X, "y": 3 + 0 * X}, [np.ones((1, 3))]
    np.testing.assert_allclose(utils.simple_forward(net, **place), 3 * X**2)
    assert passes(utils.check_symbolic_forward, net, place, [3 * X**2])
    assert not passes(utils.check_symbolic_forward, net, place, [3 * X])
    assert passes(utils.check_symbolic_backward, net, place, ones, [6 * X, X**2])
    assert passes(
        utils.check_symbolic_backward, net, place, ones, [6 * X, X], grad_req={"x": "add"}
    )
    with pytest.raises(AssertionError, match="the gradient 'y'"):
        utils.check_symbolic_backward(net, place, ones, {"y": X})


def test_the_numeric_check_finds_a_wrong_gradient():
    np.random.seed(0)
    x, y = mx.sym.var("x"), mx.sym.var("y")
    assert passes(utils.check_numeric_gradient, mx.sym.softmax(x * y), [X, X])
    broken = mx.sym.softmax(x * mx.sym.BlockGrad(y))
    assert passes(utils.check_numeric_gradient, broken, [X, X], grad_nodes=["x"])
    assert not passes(utils.check_numeric_gradient, broken, [X, X])


def test_the_small_ones():
    a = mx.nd.ones((2, 2))
    assert utils.same_array(a, a[:]) and not utils.same_array(a, a.copy())
    assert passes(utils.assert_exception, int, ValueError, "x")
    assert not passes(utils.assert_exception, int, AssertionError, "1")
    assert not passes(utils.assert_almost_equal, a, a[0], use_broadcast=False)
    assert list(utils.list_gpus()) == list(range(mx.num_gpus()))

    batches = utils.DummyIter(mx.io.NDArrayIter(np.arange(4.0), batch_size=2))
    assert [batches.next().data[0].asnumpy().tolist() for _ in range(3)] == [[0, 1]] * 3

    scope = contextvars.copy_context()
    scope.run(utils.set_default_context, mx.cpu(3))
    assert scope.run(utils.default_context) == scope.run(mx.nd.ones, 1).context == mx.cpu(3)
