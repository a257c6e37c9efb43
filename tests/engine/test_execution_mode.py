"""A module says how its step runs, and why not faster."""

import pytest
import torch
from torch import nn

import modtrain as mx
from modtrain.engine.torch.runners import policy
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


def test_a_large_step_counts_down_to_the_compiler(monkeypatch):
    monkeypatch.setattr(policy, "_SMALL", 0)
    assert "too large to gain" in mode(train(ready(mlp(), (8, 6)), [STEP] * 4)).reason
    monkeypatch.setitem(policy._WORTH_COMPILING, "cpu", (0, 1e9))
    assert "is compiled after" in mode(train(ready(mlp(), (8, 6)), [STEP] * 4)).reason


def test_a_model_gets_no_cpu_graph_that_would_add_much_to_its_memory(monkeypatch):
    def after_four_steps(rows):
        module = ready(nn.Linear(6, 4), (rows, 6), loss="cross_entropy")
        return mode(train(module, [batch(*samples(rows))] * 4))

    monkeypatch.setattr(policy, "_EXTRA_MEMORY", (0.05, 0))
    # The gradients take 112 bytes, and the activations 16 a row.
    assert after_four_steps(8).name == "eager" and "more memory" in after_four_steps(8).reason
    assert after_four_steps(400).name == "cpu_graph"


def test_low_precision_rules_out_the_cpu_kernels():
    found = mode(train(ready(mlp(), (8, 6), precision="bfloat16"), [STEP] * 4))
    assert found.name == "cpu_graph" and "need float32" in found.reason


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


def test_settings_that_keep_changing_are_named():
    model = nn.Sequential(nn.Linear(6, 4), nn.Dropout(0.5))
    module = ready(model, (8, 6), loss="cross_entropy")
    for rate in (0.4, 0.3, 0.2):
        model[1].p = rate
        train(module, [STEP] * 4)
    assert mode(module)[:2] == ("eager", "the model's settings keep changing")


def test_mxnet_has_one_mode(mxnet):
    assert mode(ready(mlp(), (8, 6), engine="mxnet"))[:2] == ("mxnet", "")
