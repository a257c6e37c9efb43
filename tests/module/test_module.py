"""Binding, parameters, the arrays that scripts reach for, and calls out of order."""

import inspect

import numpy as np
import pytest
import torch

import modtrain as mx
from modtrain.errors import (
    CallOrderError,
    DeviceError,
    LabelError,
    ModtrainWarning,
    ParameterError,
    ShapeError,
    UnsupportedError,
)
from tests.models import (
    as_list,
    assert_same_weights,
    batch,
    convnet,
    cpus,
    mlp,
    mlp_by_hand,
    ready,
    samples,
    start,
    train,
    weights,
)

DATA, LABEL = samples(10)
BATCH = batch(DATA, LABEL)
SHAPES = [("data", (10, 6))], [("softmax_label", (10,))]


def test_signatures_are_mxnets(mxnet):
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        plain = (bool, int, str, tuple, type(None))
        return [
            (p.name, p.default if isinstance(p.default, plain) else ...)
            for p in parameters
            if p.kind is not p.KEYWORD_ONLY
        ]

    group = mxnet.module.executor_group.DataParallelExecutorGroup
    compared = 0
    for theirs in (mxnet.mod.BaseModule, mxnet.mod.Module, group):
        for name, method in inspect.getmembers(
            getattr(mx.mod, theirs.__name__), inspect.isfunction
        ):
            if hasattr(theirs, name) and (name == "__init__" or not name.startswith("_")):
                found, expected = positional(method), positional(getattr(theirs, name))
                if (theirs, name) == (group, "update_metric"):
                    expected[-1] = ("pre_sliced", False)  # MXNet gives it no default.
                assert found == expected, name
                compared += 1
    assert compared > 45


def test_shapes_and_names(engine):
    module = ready(mlp(), (10, 6), 3, engine=engine)
    assert (module.data_shapes, module.label_shapes) == SHAPES
    assert module.output_shapes == [("softmax_output", (10, 4))]
    module.forward(batch(*samples(2)))
    assert module.data_shapes == [("data", (2, 6))]
    assert module.output_shapes == [("softmax_output", (2, 4))]
    module.reshape([("data", (7, 6))], [("softmax_label", (7,))])
    assert module._exec_group.slices == [slice(0, 3), slice(3, 5), slice(5, 7)]


@pytest.mark.parametrize("how", ["reshape", "force_rebind", "through inference"])
def test_rebinding_keeps_parameters_and_optimizer_state(engine, how):
    module = train(ready(mlp(), (10, 6), 2, engine=engine), [BATCH] * 2)
    shapes = [("data", (4, 6))], [("softmax_label", (4,))]
    if how == "through inference":
        module.bind(shapes[0], for_training=False, force_rebind=True)
    if how == "reshape":
        module.reshape(*shapes)
    else:
        module.bind(*shapes, force_rebind=True)
    assert_same_weights(train(module, [BATCH] * 2), train(ready(mlp(), (10, 6)), [BATCH] * 4))


def test_shared_modules_train_the_same_parameters_with_the_same_optimizer(engine):
    first = ready(mlp(), (10, 6), 2, engine=engine)
    second = mx.mod.Module(mlp(), context=cpus(2), engine=engine)
    second.bind([("data", (4, 6))], [("softmax_label", (4,))], shared_module=first)
    for module in (first, second, first):
        train(module, [BATCH])
    assert_same_weights(second, train(ready(mlp(), (10, 6)), [BATCH] * 3))


def test_a_part_of_the_graph_can_share_its_parameters(engine):
    whole = ready(mlp(), (10, 6), 2, engine=engine)
    part = mx.mod.Module(mlp().get_internals()["fc1_output"], label_names=None, engine=engine)
    part.bind(SHAPES[0], for_training=False, shared_module=whole)
    params = weights(train(whole, [BATCH]))
    truth = DATA @ params["fc1_weight"].T + params["fc1_bias"]
    np.testing.assert_allclose(part.predict(DATA).asnumpy(), truth, atol=1e-6)


def test_modules_that_train_different_parameters_share_one_momentum(engine):
    whole = ready(mlp(), (10, 6), engine=engine)
    top = mx.mod.Module(mlp(), fixed_param_names=["fc1_weight", "fc1_bias"], engine=engine)
    top.bind(*SHAPES, shared_module=whole)
    params = weights(whole)
    momentum = dict.fromkeys(params, 0)
    for module in (whole, top, whole, top):
        train(module, [BATCH])
        for name, grad in module._exec_group.execs[0].grad_dict.items():
            if grad is not None:
                decay = 0.01 * params[name] * name.endswith("weight")
                momentum[name] = 0.9 * momentum[name] - 0.1 * (grad.asnumpy() / 10 + decay)
                params[name] = params[name] + momentum[name]
    assert_same_weights(whole, params)


def test_a_bias_trains_beside_a_fixed_weight(engine):
    module = ready(mlp(), (10, 6), fixed_param_names=["fc2_weight"], engine=engine)
    before = weights(module)
    after = weights(train(module, [BATCH]))
    gradient = (mlp_by_hand(before, DATA) - np.eye(4)[LABEL.astype(int)]).mean(0)
    np.testing.assert_allclose(after["fc2_bias"], before["fc2_bias"] - 0.1 * gradient, atol=1e-6)
    np.testing.assert_array_equal(after["fc2_weight"], before["fc2_weight"])


def test_each_device_holds_its_own_gradient_and_writes_count(engine):
    module = ready(convnet(), (4, 3, 8, 8), 2, engine=engine)
    group, before = module._exec_group, weights(module)
    shards = as_list(*samples(4, (3, 8, 8)), [3, 1])
    module.forward_backward(shards)
    for device, shard in enumerate(shards):
        alone = ready(convnet(), (4, 3, 8, 8))
        alone.forward_backward(shard)
        for grads, (own,) in zip(group.grad_arrays, alone._exec_group.grad_arrays, strict=True):
            np.testing.assert_allclose(grads[device].asnumpy(), own.asnumpy(), atol=1e-5)

    written = {name: samples(1, value.shape)[0][0] for name, value in before.items()}
    for name, grads in zip(group.param_names, group.grad_arrays, strict=True):
        grads[0][:] = written[name]
        grads[1] *= 0
    module._optimizer.wd = 0
    module.update()
    assert_same_weights(module, {name: before[name] - 0.1 * written[name] / 4 for name in before})


def test_parameter_arrays_are_live(engine):
    module = ready(mlp(), (10, 6), 2, engine=engine)
    held, params = module._arg_params["fc1_weight"], weights(module)
    for array in module._exec_group.param_arrays[module._exec_group.param_names.index("fc2_bias")]:
        array += mx.nd.arange(4, ctx=array.context)
    params["fc2_bias"] += np.arange(4)
    np.testing.assert_allclose(module.predict(DATA).asnumpy(), mlp_by_hand(params, DATA), atol=1e-6)
    np.testing.assert_array_equal(module._exec_group.execs[1].arg_dict["data"].asnumpy(), DATA[5:])
    train(module, [BATCH])
    np.testing.assert_array_equal(held.asnumpy(), weights(module)["fc1_weight"])


def test_statistics_are_current_straight_after_a_step(engine):
    symbol = mx.sym.SoftmaxOutput(
        mx.sym.BatchNorm(mx.sym.Variable("data"), name="bn"), name="softmax"
    )
    found = weights(train(ready(symbol, (10, 6), 2, engine=engine), [BATCH]))
    variance = (DATA[:5].var(0) + DATA[5:].var(0)) / 2
    np.testing.assert_allclose(found["bn_moving_mean"], 0.1 * DATA.mean(0), atol=1e-6)
    np.testing.assert_allclose(found["bn_moving_var"], 0.9 + 0.1 * variance, atol=1e-6)


def test_statistics_are_kept_in_a_deep_network(engine):
    # MXNet runs a backward pass this long in several pieces, and other work may come between them.
    net = mx.sym.BatchNorm(mx.sym.Variable("data"), name="bn")
    for _ in range(15):
        net = mx.sym.BatchNorm(mx.sym.Convolution(net, kernel=(1, 1), num_filter=4))
    symbol = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(net, num_hidden=4), name="softmax")
    data, label = samples(8, (3, 4, 4))
    module = ready(symbol, data.shape, 1, engine=engine)
    found = weights(train(module, [batch(data + 5, label)] * 4))
    expected = (1 - 0.9**4) * (data.mean((0, 2, 3)) + 5)
    np.testing.assert_allclose(found["bn_moving_mean"], expected, atol=1e-5)


@pytest.mark.parametrize("devices", [1, 2])
def test_results_are_not_overwritten_by_later_steps(engine, devices):
    module = ready(mlp(), (10, 6), devices, bind={"inputs_need_grad": True}, engine=engine)
    train(module, [BATCH])
    kept = [*module.get_params()[0].values(), *module.get_outputs(), *module.get_input_grads()]
    kept += [*module.get_outputs(False)[0], *module.get_input_grads(False)[0], module.predict(DATA)]
    copies = [array.asnumpy() for array in kept]
    train(module, [batch(*samples(10, seed=1))])
    for array, copy in zip(kept, copies, strict=True):
        np.testing.assert_array_equal(array.asnumpy(), copy)


def test_backward_may_be_called_twice(engine):
    module = mx.mod.Module(mlp().get_internals()["fc1_output"], label_names=None, engine=engine)
    module.bind(SHAPES[0], inputs_need_grad=True)
    start(module).forward(batch(DATA))
    for seed in (1, 2):
        out_grad = samples(10, (8,), seed)[0]
        module.backward(mx.nd.array(out_grad))
        expected = out_grad @ weights(module)["fc1_weight"]
        np.testing.assert_allclose(module.get_input_grads()[0].asnumpy(), expected, atol=1e-5)
    with pytest.raises(ValueError, match="needs out_grads.*fc1_output"):
        module.backward()
    with pytest.raises(ShapeError, match=r"'fc1_output' has shape \(10, 6\).*\(10, 8\)"):
        module.backward([DATA])


def test_prediction_needs_no_label_names(engine):
    trained = ready(mlp(), (10, 6))
    module = mx.mod.Module(mlp(), label_names=None, engine=engine)
    module.bind([("data", (1, 6))], for_training=False)
    module.set_params(*trained.get_params(), allow_missing=True)
    source, truth = mx.io.NDArrayIter(DATA, LABEL, 4), mlp_by_hand(weights(trained), DATA)
    np.testing.assert_allclose(module.predict(source).asnumpy(), truth, atol=1e-6)
    assert module.score(source, "acc") == [("accuracy", np.mean(truth.argmax(1) == LABEL))]


def test_a_graph_whose_loss_reads_labels_predicts_without_them(engine):
    scores = mx.sym.FullyConnected(mx.sym.Variable("data"), num_hidden=4, name="fc")
    target = mx.sym.one_hot(mx.sym.Variable("softmax_label"), depth=4)
    loss = mx.sym.MakeLoss(mx.sym.square(scores - target))
    module = ready(mx.sym.Group([mx.sym.BlockGrad(scores), loss]), (10, 6), 2, engine=engine)
    params = weights(train(module, [batch(DATA, LABEL[:, None])]))
    truth = DATA[:3] @ params["fc_weight"].T + params["fc_bias"]
    np.testing.assert_allclose(module.predict(DATA[:3]).asnumpy(), truth, atol=1e-6)


def test_a_module_bound_for_inference_follows_new_parameters(engine):
    data = samples(4, (3, 8, 8))[0]
    trained = ready(convnet(batch_norm=True), data.shape)
    module = mx.mod.Module(convnet(batch_norm=True), engine=engine)
    module.bind([("data", data.shape)], for_training=False)
    for _ in range(5):
        module.set_params(*train(trained, [batch(data, LABEL[:4])]).get_params())
        found, expected = (each.predict(data).asnumpy() for each in (module, trained))
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_missing_parameters_are_initialised_on_request():
    module = mx.mod.Module(mlp())
    module.bind(*SHAPES)
    given = {"fc1_weight": np.full((8, 6), 3), "old_weight": np.zeros(2)}
    module.init_params(mx.init.Constant(2), arg_params=given, allow_missing=True)
    found = weights(module)
    assert [found[name].mean() for name in ("fc1_weight", "fc2_weight", "fc2_bias")] == [3, 2, 0]
    with pytest.warns(ModtrainWarning, match="force_init=False"):
        module.init_params(mx.init.Zero())
    assert_same_weights(module, found, 0)


@pytest.mark.parametrize(
    ("change", "options", "error", "message"),
    [
        ({"fc2_bias": np.zeros(5)}, {}, ShapeError, r"'fc2_bias'.*\(5,\).*\(4,\)"),
        ({"fc2_bias": np.zeros(1)}, {"allow_missing": True}, ShapeError, "'fc2_bias'"),
        ({"fc2_bias": None}, {}, ParameterError, "no value was given for 'fc2_bias'"),
        ({"fc3_bias": np.zeros(4)}, {"allow_missing": True}, ParameterError, "'fc3_bias'"),
    ],
)
def test_parameters_that_do_not_fit_change_nothing(change, options, error, message):
    module = ready(mlp(), (10, 6), 2)
    before = weights(module)
    given = {name: value + 1 for name, value in before.items()} | change
    with pytest.raises(error, match=message):
        module.set_params({k: v for k, v in given.items() if v is not None}, {}, **options)
    assert_same_weights(module, before, 0)


def test_a_rebind_that_fails_leaves_the_module_as_it_was(engine):
    module = ready(mlp(), (10, 6), 2, engine=engine)
    for rebind in (module.reshape, lambda shapes: module.bind(shapes, force_rebind=True)):
        with pytest.raises(ShapeError, match=r"'fc1_weight' would need the shape \(8, 7\)"):
            rebind([("data", (10, 7))])
    assert_same_weights(train(module, [BATCH]), train(ready(mlp(), (10, 6)), [BATCH]))


def test_each_call_out_of_order_names_what_is_missing(engine):
    module = mx.mod.Module(mlp(), engine=engine)

    def refused(call, message):
        with pytest.raises(CallOrderError, match=message):
            call()

    refused(module.init_params, r"bind\(\) before init_params")
    refused(lambda: module.score([BATCH], "acc"), r"bind\(\) before score")
    module.bind(*SHAPES)
    refused(lambda: module.forward(BATCH), r"init_params\(\)")
    refused(module.get_params, r"init_params\(\)")
    module.init_params()
    refused(module.get_outputs, r"forward\(\)")
    refused(lambda: module.update_metric(mx.metric.Accuracy(), [LABEL]), r"forward\(\)")
    refused(module.backward, r"forward\(")
    refused(module.update, r"init_optimizer\(\)")
    module.init_optimizer()
    module.forward(BATCH, is_train=False)
    refused(module.update, r"backward\(\) before update")
    refused(module.get_input_grads, "inputs_need_grad")
    module.bind(*SHAPES, for_training=False, force_rebind=True)
    refused(lambda: module.forward_backward(BATCH), "for_training")


def test_backward_without_labels_is_an_error_even_if_none_were_bound(engine):
    module = mx.mod.Module(mlp(), engine=engine)
    module.bind(SHAPES[0])
    start(module).forward(batch(DATA))
    with pytest.raises(LabelError, match="softmax_label"):
        module.backward()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"data_names": ["image"]}, ValueError, r"data_names lists \['image'\].*'data'"),
        ({"fixed_param_names": ["fc9_weight"]}, ValueError, "fc9_weight"),
        ({"context": []}, ValueError, "at least one context"),
        ({"context": "gpu"}, TypeError, "context"),
        ({"work_load_list": [1, 1]}, ValueError, "2 entries for 1 device"),
        ({"engine": "tensorflow"}, ValueError, "'torch' or 'mxnet'"),
        ({"precision": "float8"}, ValueError, "precision"),
        ({"compile": "yes"}, ValueError, "compile"),
        ({"group2ctxs": {"a": mx.cpu()}}, UnsupportedError, "group2ctxs"),
        ({"compression_params": {"type": "2bit"}}, UnsupportedError, "compression_params"),
    ],
)
def test_a_bad_constructor_argument_is_named(options, error, message):
    with pytest.raises(error, match=message):
        mx.mod.Module(mlp(), **options)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([("image", (10, 6))],), ShapeError, r"\['image'\].*\['data'\]"),
        ((SHAPES[0], [("label", (10,))]), ShapeError, r"\['label'\].*\['softmax_label'\]"),
        ((SHAPES[0], [("softmax_label", (8,))]), ShapeError, "8 rows.*10 rows"),
        (([("data", (0, 6))],), ShapeError, r"\(0, 6\)"),
        (((10, 6),), TypeError, r"\(name, shape\) pairs"),
        ((*SHAPES, True, False, False, None, "sum"), ValueError, "grad_req.*'sum'"),
    ],
)
def test_a_bad_bind_is_named(engine, arguments, error, message):
    module = mx.mod.Module(mlp(), engine=engine)
    with pytest.raises(error, match=message):
        module.bind(*arguments)
    assert not module.binded


def test_a_missing_gpu_says_what_to_do(engine):
    module = mx.mod.Module(mlp(), context=mx.gpu(torch.cuda.device_count()), engine=engine)
    with pytest.raises(DeviceError, match="CUDA build|does not exist"):
        module.bind(*SHAPES)


def test_an_executor_group_works_on_its_own(engine):
    params = weights(ready(mlp(), (10, 6)))
    group = mx.mod.DataParallelExecutorGroup(
        mlp(), cpus(2), [1, 1], *SHAPES, list(params), True, False, engine=engine
    )
    group.set_params(params, {})
    shards, metric = as_list(DATA, LABEL, [6, 4]), mx.metric.Accuracy()
    group.forward(shards)
    group.backward()
    group.update_metric(metric, [shard.label for shard in shards], True)

    truth = mlp_by_hand(params, DATA)
    assert metric.get()[1] == np.mean(truth.argmax(1) == LABEL)
    bias_grads = group.grad_arrays[group.param_names.index("fc2_bias")]
    expected = (truth - np.eye(4)[LABEL.astype(int)]).sum(0)
    np.testing.assert_allclose((bias_grads[0] + bias_grads[1]).asnumpy(), expected, atol=1e-5)
    copies = {name: mx.nd.zeros(value.shape) for name, value in params.items()}
    group.get_params(copies, {})
    assert_same_weights({name: array.asnumpy() for name, array in copies.items()}, params, 0)
