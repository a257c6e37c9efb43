"""A module says how its step runs, and why not faster."""

import pytest
import torch
from torch import nn

import modtrain as mx
from tests.models import batch, mlp, ready, samples, train
from tests.modes import modes

STEP = batch(*samples(8))


def mode(module):
    return modes(module)[0]


@pytest.mark.parametrize(
    ("context", "name"),
    [(mx.cpu(), "cpu_graph"), pytest.param(mx.gpu(), "cuda_graph", marks=pytest.mark.gpu)],
)
def test_it_counts_down_to_the_capture_and_follows_the_last_pass(context, name):
    module = ready(mlp(), (8, 6), context=context)
    in_two = ("eager", "the step is captured after 2 more batches of this shape")
    assert mode(module)[:2] == mode(train(module, [STEP]))[:2] == in_two
    assert "after 1 more batch of" in mode(train(module, [STEP])).reason
    assert mode(train(module, [STEP])).name == name
    module.forward(STEP, is_train=False)
    assert mode(module)[:2] == in_two
    assert mode(train(module, [batch(*samples(3))]))[:2] == in_two
    assert mode(train(module, [STEP])).name == name


@pytest.mark.gpu
def test_nothing_is_faster_than_a_small_steps_cuda_graph():
    module = train(ready(mlp(), (8, 6), context=mx.gpu()), [STEP] * 3)
    assert mode(module) == ("cuda_graph", "", False, False)


def test_compile_false_is_named():
    module = train(ready(mlp(), (8, 6), compile=False), [STEP] * 4)
    assert mode(module) == ("eager", "the module has compile=False", False, False)


def test_compile_true_shows_before_the_first_step():
    found = mode(ready(mlp(), (8, 6), compile=True))
    assert (found.name, found.compiled) == ("compiled", True) and "CPU graphs" in found.reason


@pytest.mark.model_graphs
def test_a_model_waits_longer_for_its_cpu_graph_than_a_symbol():
    module = train(ready(nn.Linear(6, 4), (8, 6), loss="cross_entropy"), [STEP] * 15)
    assert mode(module)[:2] == ("eager", "the step is captured after 1 more batch of this shape")
    assert mode(train(module, [STEP])).name == "cpu_graph"


def test_float16_rules_out_the_cpu_kernels():
    found = mode(train(ready(mlp(), (8, 6), precision="float16"), [STEP] * 4))
    assert found.name == "cpu_graph" and "no float16" in found.reason


def test_anomaly_detection_gets_autograd():
    module = train(ready(mlp(), (8, 6)), [STEP] * 4)
    with torch.autograd.set_detect_anomaly(True):
        assert mode(train(module, [STEP]))[:2] == ("eager", "PyTorch's anomaly detection is on")


def test_the_callers_autocast_is_named_while_it_lasts():
    module = train(ready(mlp(), (8, 6)), [STEP] * 4)
    with torch.autocast("cpu"):
        train(module, [STEP])
    assert mode(module).name == "eager" and "torch.autocast" in mode(module).reason
    assert mode(train(module, [STEP])).name == "cpu_graph"


def test_an_operator_that_runs_python_is_named():
    @mx.operator.register("execution_mode_identity")
    class Identity(mx.operator.CustomOpProp):
        pass

    data = mx.sym.Custom(mx.sym.var("data"), op_type="execution_mode_identity")
    module = ready(mx.sym.SoftmaxOutput(data, name="softmax"), (8, 6))
    assert mode(module)[:2] == ("eager", "an operator runs Python")


def test_mxnet_has_one_mode(mxnet):
    assert mode(ready(mlp(), (8, 6), engine="mxnet"))[:2] == ("mxnet", "")
