"""The tuned path of a hybridized block gives what the block gives operator by operator."""

import numpy as np
import pytest

import modtrain as mx
from modtrain import autograd, gluon, nd
from tests import gpus
from tests.gluon.networks import IMAGES, convnet, ready, train, values
from tests.oracle import assert_alike, plain

on_cpu_and_gpu = pytest.mark.parametrize(
    "context", [mx.cpu(0), pytest.param(mx.gpu(0), marks=pytest.mark.gpu(waits=True))], ids=str
)


def mode_of(net):
    (op,) = net._cached_ops.values()
    return op.execution_mode


def compare(script, context=None, dropout=0, tolerance=1e-4):
    """Run `script(net, images)` hybridized and not, and give the hybridized block."""
    results = []
    for hybridize in (False, True):
        net = ready(mx, convnet(mx, dropout), [context or mx.cpu()])
        net.hybridize(hybridize)
        mx.random.seed(1)
        results.append(plain([script(net, nd.array(IMAGES, context)), values(net)]))
    assert_alike(results[1], results[0], tolerance)
    return net


@on_cpu_and_gpu
def test_training_reaches_a_graph_and_the_same_weights(context):
    def script(net, images):
        train(mx, net, gluon.Trainer(net.collect_params(), "sgd", {"momentum": 0.9}), steps=30)

    mode = mode_of(compare(script, context))
    assert mode.name == ("cuda_graph" if context == mx.gpu(0) else "cpu_graph")


@on_cpu_and_gpu
def test_inference_reaches_a_graph_and_follows_new_values(context):
    def script(net, images):
        outputs = []
        for step in range(30):
            net[1].running_mean.set_data(nd.full(16, step / 30))
            outputs.append(net(images + step / 30))
        return outputs

    assert mode_of(compare(script, context)).name.endswith("_graph")


@pytest.mark.gpu(count=2, waits=True)
def test_two_gpus_train_as_two_cpus_do():
    results = []
    for contexts in ([mx.cpu(0), mx.cpu(1)], [mx.gpu(0), mx.gpu(1)]):
        net = ready(mx, convnet(mx), contexts)
        net.hybridize()
        results.append(plain(train(mx, net, gluon.Trainer(net.collect_params(), "adam"), steps=8)))
    assert_alike(*results, 1e-3)


@pytest.mark.parametrize("calls", [2, 3])
def test_several_calls_may_await_one_backward_pass(calls):
    def script(net, images):
        for _ in range(8):
            with autograd.record():
                # Alike in their statistics, which move in no set order.
                orders = [nd.concat(images[n:], images[:n], dim=0) for n in range(1, calls + 1)]
                loss = sum(net(each)[:5].square().sum() for each in orders)
            loss.backward()
        return net[0].weight.grad()

    assert mode_of(compare(script)).name == ("cpu_graph" if calls == 2 else "eager")


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_a_retained_graph_gives_the_same_gradients_after_other_calls(dropout):
    net, images = ready(mx, convnet(mx, dropout)), nd.array(IMAGES)
    net.hybridize()
    for _ in range(8):
        with autograd.record():
            loss = net(images).square()
        loss.backward(retain_graph=True)
        first = net[0].weight.grad().asnumpy()
        with autograd.record():
            net(images * 2).backward()
        loss.backward()
        assert_alike(net[0].weight.grad().asnumpy(), first)
    assert mode_of(net).name == "cpu_graph"


def test_a_gradient_penalty_has_its_second_order():
    def script(net, images):
        images.attach_grad()
        for _ in range(6):
            with autograd.record():
                (slope,) = autograd.grad(net(images), [images], create_graph=True)
                penalty = slope.square().sum()
            penalty.backward()
        return slope, net[5].weight.grad()

    net = ready(mx, convnet(mx))
    expected = plain(script(net, nd.array(IMAGES)))
    net.hybridize()
    assert_alike(plain(script(net, nd.array(IMAGES))), expected, 1e-4)
    assert mode_of(net).name == "cpu_graph"


def test_changes_between_steps_apply(tmp_path):
    def script(net, images):
        trainer = gluon.Trainer(net.collect_params(), "sgd")
        net.save_parameters(tmp_path / "start")
        for change in (
            lambda: setattr(net[0].weight, "grad_req", "null"),
            lambda: net.collect_params(".*batchnorm.*").setattr("grad_req", "null"),
            lambda: net.collect_params().setattr("grad_req", "add"),
            lambda: net.load_parameters(tmp_path / "start"),
            lambda: net[6].initialize(mx.init.One(), force_reinit=True),
            lambda: net.collect_params().reset_ctx(mx.cpu()),
        ):
            train(mx, net, trainer, steps=6)
            change()
        train(mx, net, trainer, steps=6)

    assert mode_of(compare(script)).name == "cpu_graph"


def test_a_pass_that_gets_no_backward_does_not_hold_its_executor():
    def script(net, images):
        for _ in range(8):
            with autograd.record():
                total = net(images).sum().asscalar()
        return total

    assert mode_of(compare(script)).name == "cpu_graph"


def test_ever_new_shapes_run_plainly():
    net = compare(lambda net, images: [net(images[:rows]) for rows in range(1, 13)])
    assert mode_of(net).name == "eager"


@pytest.mark.parametrize("hybridize", [False, True])
def test_a_shard_without_rows_has_no_gradient_and_moves_no_statistics(hybridize):
    net = ready(mx, convnet(mx))
    net.hybridize(hybridize)
    before = plain(values(net))
    with autograd.record():
        loss = gluon.loss.SoftmaxCELoss()(net(nd.array(IMAGES)[:0]), nd.zeros(1)[:0])
    loss.backward()
    gluon.Trainer(net.collect_params(), "sgd").step(1)
    assert_alike(plain(values(net)), before, 0)


def test_results_are_the_callers_own():
    net = ready(mx, convnet(mx))
    net.hybridize()
    outputs = [net(nd.array(IMAGES, gpus.context()) * step) for step in range(8)]
    assert len({np.array(each).tobytes() for each in outputs}) == 8
