import numpy as np
import pytest

import modtrain as mx
from modtrain.errors import ParameterError, ShapeError, UnsupportedError
from tests.models import convnet, mlp, samples


def filled(executor):
    rng = np.random.default_rng(0)
    for name, array in (executor.arg_dict | executor.aux_dict).items():
        array[:] = rng.integers(4, size=array.shape) if "label" in name else rng.random(array.shape)
    return executor


def everything(executor):
    arrays = [*executor.outputs, *executor.arg_arrays, *executor.grad_arrays, *executor.aux_arrays]
    return [None if array is None else array.asnumpy() for array in arrays]


def assert_all_close(found, expected):
    assert [None if a is None else a.dtype for a in found] == [
        None if a is None else a.dtype for a in expected
    ]
    for ours, theirs in zip(found, expected, strict=True):
        if theirs is not None:
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "grad_req", ["write", "add", {"fc_weight": "add", "data": "write"}], ids=str
)
def test_two_steps_leave_mxnets_arrays(mxnet, grad_req):
    def run(lib):
        net = convnet(lib, batch_norm=True)
        executor = filled(net.simple_bind(lib.cpu(), grad_req, data=(4, 3, 8, 8)))
        for array in filter(lambda array: array is not None, executor.grad_arrays):
            array[:] = 0
        for seed in range(2):
            executor.forward(is_train=True, data=samples(4, (3, 8, 8), seed)[0])
            executor.backward()
            mxnet.nd.waitall()
        return everything(executor)

    assert_all_close(run(mx), run(mxnet))


def test_backward_after_inference_differentiates_what_was_computed(mxnet):
    def run(lib, is_train, **batch_norm):
        x = lib.sym.BatchNorm(lib.sym.var("data"), fix_gamma=False, name="bn", **batch_norm)
        net = lib.sym.SoftmaxOutput(x if is_train else lib.sym.Dropout(x), name="softmax")
        executor = filled(net.simple_bind(lib.cpu(), {"data": "write"}, data=(3, 4)))
        executor.forward(is_train)
        executor.backward()
        return everything(executor)

    assert_all_close(run(mx, False), run(mxnet, True, use_global_stats=True))


def test_bind_works_on_the_callers_arrays_in_their_own_type():
    a, b, grad = (mx.nd.array(v, dtype="float64") for v in ([1, 2], [3, 1e-12], [0, 0]))
    product = mx.sym.var("a") * mx.sym.var("b")
    both = mx.sym.Group([product, mx.sym.BlockGrad(product)])
    executor = both.bind(mx.cpu(), {"a": a, "b": b}, {"a": grad})
    assert isinstance(executor, mx.executor.Executor)
    output = executor.outputs[0]
    a[:] = 2
    executor.forward(is_train=True)
    assert output.asnumpy().tolist() == [6, 2e-12]
    for out_grads in (mx.nd.array([1, 2]), {product.list_outputs()[0]: np.array([1, 2])}):
        grad[:] = 7
        executor.backward(out_grads)
        assert grad.asnumpy().tolist() == [3, 2e-12]
    assert executor.grad_arrays[1] is None


def test_eval_takes_arrays_by_name():
    (total,) = (mx.sym.var("a") + 1).eval(a=mx.nd.array([1, 2], dtype="int32"))
    assert (total.dtype, total.asnumpy().tolist()) == (np.int32, [2, 3])
    assert mx.sym.ones((2,)).eval()[0].asnumpy().tolist() == [1, 1]


def test_types_follow_from_type_dict(mxnet):
    def types(lib):
        net = convnet(lib, batch_norm=True)
        bound = net.simple_bind(lib.cpu(), type_dict={"data": "float16"}, data=(2, 3, 8, 8))
        return [array.dtype for array in bound.arg_arrays + bound.aux_arrays + bound.outputs]

    assert types(mx) == types(mxnet)


def test_reshape_keeps_the_parameters():
    large = filled(mlp().simple_bind(mx.cpu(), data=(4, 6)))
    expected = large.forward()[0].asnumpy()
    small = large.reshape(data=(2, 6), softmax_label=(2,))
    assert small.arg_dict["fc1_weight"] is large.arg_dict["fc1_weight"]
    np.testing.assert_allclose(small.forward()[0].asnumpy(), expected[:2], atol=1e-6)
    with pytest.raises(ShapeError, match="'softmax_label'.*partial_shaping"):
        large.reshape(data=(2, 6))
    with pytest.raises(ShapeError, match="allow_up_sizing"):
        large.reshape(True, data=(8, 6))
    assert large.reshape(True, True, data=(8, 6)).forward()[0].shape == (8, 4)


def test_simple_bind_shares_what_it_is_told_to():
    buffer = {}
    first = mlp().simple_bind(mx.cpu(), shared_buffer=buffer, data=(4, 6))
    second = mlp().simple_bind(
        mx.cpu(), shared_arg_names=["fc1_weight"], shared_exec=first, data=(2, 6)
    )
    third = mlp().simple_bind(mx.cpu(), shared_buffer=buffer, data=(2, 6))
    for array in first.arg_arrays + first.grad_arrays:
        array[:] = 1
    assert [n for n, a in second.arg_dict.items() if a.asnumpy().any()] == ["fc1_weight"]
    assert [n for n, a in second.grad_dict.items() if a.asnumpy().any()] == ["fc1_weight"]
    assert third.arg_dict["data"].asnumpy().tolist() == [[1] * 6] * 2


def test_refused_copies_change_nothing():
    executor = mlp().simple_bind(mx.cpu(), data=(4, 6))
    bias = {"fc1_bias": mx.nd.ones(8)}
    with pytest.raises(ParameterError, match="'other'"):
        executor.copy_params_from(bias | {"other": mx.nd.ones(1)})
    with pytest.raises(ShapeError, match=r"'data' has shape \(3, 6\)"):
        executor.forward(**bias, data=np.ones((3, 6)))
    assert not executor.arg_dict["fc1_bias"].asnumpy().any()
    executor.copy_params_from(bias | {"other": mx.nd.ones(1)}, allow_extra_params=True)
    assert executor.arg_dict["fc1_bias"].asnumpy().all()


def test_mistakes_are_named():
    twice, one = mx.sym.var("a") * 2, mx.nd.ones(2)
    with pytest.raises(ShapeError, match="'data'.*do not follow"):
        mlp().simple_bind(mx.cpu())
    with pytest.raises(ShapeError, match="fc1"):
        mlp().bind(mx.cpu(), dict.fromkeys(mlp().list_arguments(), mx.nd.ones((2, 2))))
    with pytest.raises(ValueError, match=r"no array for \['a'\]"):
        twice.eval(b=one)
    with pytest.raises(TypeError, match="NDArray for 'a'"):
        twice.eval(a=np.ones(2))
    with pytest.raises(UnsupportedError, match="group2ctx"):
        twice.bind(mx.cpu(), [one], group2ctx={"g": mx.cpu()})
    executor = twice.bind(mx.cpu(), [one], [mx.nd.zeros(2)])
    executor.forward(is_train=True)
    with pytest.raises(ValueError, match="needs out_grads"):
        executor.backward()


def test_debug_str_gives_the_memory_where_scripts_look_for_it():
    executor = mx.sym.var("x").relu().simple_bind(mx.cpu(), x=(1024, 512))
    assert executor.debug_str().split("\n")[-3] == "Total 6 MB allocated"  # x, its gradient, output
