"""Loose calls that MXNet takes and runs correctly give its results here."""

import numpy as np
import pytest

import modtrain as mx
from modtrain.errors import CallOrderError, LabelError, ModtrainWarning, ShapeError
from tests.oracle import normal, on_both

CALLS = {}


def call(function):
    CALLS[function.__name__] = function


def dense(mx):
    return mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=3, name="fc")


def classifier(mx):
    return mx.sym.SoftmaxOutput(mx.sym.tanh(dense(mx), name="act"), name="softmax")


def bound(mx, symbol, contexts=2, **options):
    module = mx.mod.Module(symbol, context=[mx.cpu(index) for index in range(contexts)])
    module.bind([("data", (4, 2))], [("softmax_label", (4,))], **options)
    module.init_params(mx.init.Constant(mx.nd.array(normal(1, 3, 2))))
    return module


def batch(mx, labelled=True):
    return mx.io.DataBatch(
        [mx.nd.array(normal(0, 4, 2))], [mx.nd.array([0, 1, 2, 0])] if labelled else None
    )


def gradients(mx, module, *out_grads, is_train=True):
    module.forward(batch(mx), is_train)
    module.backward(*out_grads)
    return module._exec_group.grad_arrays


@call
def fewer_out_grads_than_outputs(mx):
    symbol = mx.sym.Group([dense(mx), mx.sym.BlockGrad(mx.sym.var("softmax_label"))])
    module = bound(mx, symbol)
    return [gradients(mx, module, [mx.nd.array(normal(2, 4, 3))]) for _ in range(5)][-1]


@call
def out_grads_that_a_loss_has_no_use_for(mx):
    return gradients(mx, bound(mx, classifier(mx)), [mx.nd.ones((4, 1))] * 2)


@call
def no_out_grad_for_an_output_that_no_wanted_variable_went_into(mx):
    x, y = mx.sym.var("x"), mx.sym.var("y")
    arrays = {"x": mx.nd.array([1, 2]), "y": mx.nd.ones(1)}
    symbol = mx.sym.Group([mx.sym.MakeLoss(x * x), y * 2])
    executor = symbol.bind(mx.cpu(), arrays, {"x": mx.nd.zeros(2)})
    executor.forward(is_train=True)
    executor.backward()
    return executor.grad_dict["x"]


@call
def a_forward_pass_without_labels(mx):
    module = bound(mx, classifier(mx))
    module.forward(batch(mx, labelled=False))
    return module.get_outputs()


@call
def backward_after_a_prediction(mx):
    return gradients(mx, bound(mx, classifier(mx)), is_train=False)


@call
def backward_before_any_forward(mx):
    executor = (mx.sym.var("x") * 2).bind(mx.cpu(), [mx.nd.ones(2)], [mx.nd.zeros(2)])
    executor.backward(mx.nd.ones(2))
    return executor.grad_arrays


@call
def a_reshape_with_a_name_that_the_graph_lacks_shares_the_outputs(mx):
    large = (mx.sym.var("x") + 4).simple_bind(mx.cpu(), x=(5,), grad_req="null")
    large.arg_arrays[0][:] = 1
    small = large.reshape(x=(3,), label=(3,))
    return small.forward()[0].asnumpy(), large.outputs[0][:3]


@call
def numbers_as_strings(mx):
    rows = mx.io.NDArrayIter(np.array([["1", "2.5"]]), batch_size=1).next().data
    made = mx.nd.array(["3", "4.5"]), mx.nd.zeros("(2, 3)"), mx.nd.full(2, "7"), mx.nd.arange("3")
    np.savetxt("rows.csv", normal(0, 4, 2), delimiter=",")
    read = mx.io.CSVIter(
        data_csv="rows.csv", data_shape="(2,)", batch_size="2", round_batch="false"
    )
    return rows, made, read.next().data[0].copy()


@call
def shapes_and_types_that_later_nodes_tell(mx):
    var, concat = mx.sym.var, mx.sym.concat
    joined = var("d", shape=(2, 0)) + concat(var("a", shape=(0, 10)), var("b", shape=(0, 5)), dim=1)
    expanded = var("d", shape=(1, 3)) + mx.sym.expand_dims(var("a"), 0)
    typed = mx.sym.relu(var("a")) + var("b", dtype="float16")
    return joined.infer_shape(), expanded.infer_shape(), typed.infer_type()


@call
def prelu_with_a_slope_for_each_row_and_channel(mx):
    data, slopes = (mx.nd.array(normal(0, *shape)) for shape in [(3, 4, 4, 2), (3, 4)])
    return mx.nd.LeakyReLU(data, slopes, act_type="prelu")


@call
def float16_inputs_keep_their_type(mx):
    data = mx.sym.var("data")
    module = mx.mod.Module(mx.sym.Group([data * 2, data.astype("float32")]), label_names=None)
    module.bind([mx.io.DataDesc("data", (2,), np.float16, "N")], inputs_need_grad=True)
    module.init_params()
    module.forward(mx.io.DataBatch([mx.nd.array([1, 2], dtype="float16")]))
    module.backward([mx.nd.ones(2, dtype="float16"), mx.nd.ones(2)])
    return module.get_outputs(), module.get_input_grads()


@call
def a_base_module_with_nothing_but_the_steps(mx):
    class Wrapper(mx.mod.BaseModule):
        inner = mx.mod.Module(classifier(mx))

    def passed_on(name, flag=None):
        def method(self, *args, **kwargs):
            if flag:
                setattr(self, flag, True)
            return getattr(self.inner, name)(*args, **kwargs)

        setattr(Wrapper, name, method)

    for name in ("forward", "backward", "update", "update_metric", "get_params", "get_outputs"):
        passed_on(name)
    for pair in {
        "bind": "binded",
        "init_params": "params_initialized",
        "init_optimizer": "optimizer_initialized",
    }.items():
        passed_on(*pair)
    module, data = Wrapper(), mx.io.NDArrayIter(normal(0, 8, 2), np.arange(8) % 3, 4)
    module.fit(data, num_epoch=2, initializer=mx.init.Constant(0.1))
    return module.score(data, "ce"), module.predict(data)


@call
def a_monitor_sees_gradients(mx):
    pattern = "fc_backward_output[12]|act_backward|softmax_backward_output0"
    module, monitor = (
        bound(mx, classifier(mx), 1),
        mx.mon.Monitor(1, lambda a: a.square().sum(), pattern),
    )
    module.install_monitor(monitor)
    monitor.tic()
    gradients(mx, module)
    return [(name, float(text)) for _, name, text in monitor.toc()]


@call
def small_helpers(mx):
    nd = mx.nd
    mx.engine.set_bulk_size(15)
    with mx.engine.bulk(3):
        inside = mx.engine.set_bulk_size(3)
    values, filled = nd.array([1, np.nan, np.inf]), nd.ones((2, 3))
    filled.slice_assign_scalar(5, (0, 1), (1, 3), (1, 1))
    return (
        [inside, mx.engine.set_bulk_size(15), mx.util.get_gpu_count(), bool(mx.is_np_array())],
        [test(values) for test in (nd.contrib.isnan, nd.contrib.isinf, nd.contrib.isfinite)],
        [nd.ones((2,), out=nd.zeros(2)), nd.moveaxis(nd.zeros((1, 2, 3)), range(2), range(1, 3))],
        [nd.histogram(nd.array(normal(0, 20)), 4, (-2, 2)), filled, mx.kv.create("Device").type],
    )


@pytest.mark.parametrize("name", CALLS)
def test_a_loose_call_gives_mxnets_result(mxnet, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    on_both(mxnet, CALLS[name])


def test_a_grad_req_for_a_name_that_the_graph_lacks_is_passed_over_with_a_warning():
    with pytest.warns(ModtrainWarning, match="grad_req names 'nope'"):
        module = bound(mx, classifier(mx), grad_req={"nope": "null", "fc_bias": "null"})
    assert [arrays[0] is None for arrays in gradients(mx, module)] == [False, True]


def test_what_mxnet_would_get_wrong_is_still_refused():
    module = bound(mx, classifier(mx))
    module.forward(batch(mx, labelled=False))
    with pytest.raises(LabelError, match="training needs the labels"):
        module.backward()
    normalised = bound(mx, mx.sym.SoftmaxOutput(mx.sym.Dropout(dense(mx)), name="softmax"))
    with pytest.raises(CallOrderError, match="is_train=True"):
        gradients(mx, normalised, is_train=False)
    hidden = dense(mx)
    both = bound(mx, mx.sym.Group([mx.sym.SoftmaxOutput(hidden, name="softmax"), hidden]))
    with pytest.raises(ShapeError, match="got 1 out_grads"):
        gradients(mx, both, [mx.nd.ones((4, 3))])
