import weakref

import numpy as np
import pytest
import torch

import modtrain as mx
from modtrain.symbol.lowering import lower
from tests.ops.running import assert_same_pass, random_values, run_mxnet, run_ours

data, label = mx.sym.var("data"), mx.sym.var("label")


def many_heads(sym):
    hidden = sym.BatchNorm(sym.FullyConnected(sym.var("data"), num_hidden=3, name="fc"), name="bn")
    classes = sym.SoftmaxOutput(hidden, sym.var("label") - 1, name="classes")
    inner = sym.LinearRegressionOutput(hidden, name="inner")
    return sym.Group(
        [classes, sym.MakeLoss(sym.square(hidden)), inner * hidden, sym.BlockGrad(hidden) * 2]
    )


def test_heads_anywhere_in_a_graph_give_mxnets_gradients(mxnet):
    values = random_values(many_heads(mx.sym), data=(4, 5), label=np.array([1, 3, 2, 1]))
    ours = run_ours(many_heads(mx.sym), values, training=True)
    theirs = run_mxnet(mxnet, many_heads(mxnet.sym), values, training=True)
    # MXNet passes uninitialised memory back through a computed label.
    del ours.gradients["label"], theirs.gradients["label"]
    assert_same_pass(ours, theirs)


def test_a_program_says_what_backward_needs():
    program = lower(many_heads(mx.sym), training=True)
    assert list(program.inputs) == many_heads(mx.sym).list_inputs()
    assert program.needs_out_grad == (False, False, True, False)
    assert program.running == (("bn_moving_mean", 0.9), ("bn_moving_var", 0.9))


def test_inference_needs_no_labels_and_leaves_the_symbol_whole():
    symbol = many_heads(mx.sym)
    program = lower(symbol, training=False)
    assert set(symbol.list_inputs()) - set(program.inputs) == {"label", "inner_label"}
    assert program.running == ()


def test_inference_keeps_a_label_that_the_outputs_depend_on():
    symbol = mx.sym.LinearRegressionOutput(data * label, label)
    assert lower(symbol, training=False).inputs == ("data", "label")


def test_outputs_of_heads_and_statistics_carry_no_gradient():
    program = lower(mx.sym.MakeLoss(mx.sym.BatchNorm(data)), training=True)
    rows = torch.tensor([[1.0], [3.0]], requires_grad=True)
    outputs, losses, loss_grads, statistics = program.function(rows, *torch.ones(4, 1))
    assert losses[0].requires_grad
    assert not any(tensor.requires_grad for tensor in outputs + loss_grads + statistics)
    assert [statistic.item() for statistic in statistics] == pytest.approx([2, 1])


def test_an_intermediate_is_freed_after_its_last_use():
    made, alive = [], []

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if isinstance(result := function(*args), torch.Tensor):
                alive.append(sum(reference() is not None for reference in made))
                made.append(weakref.ref(result))
            return result

    function, start = lower(data.exp().sin().cos().tanh(), training=False).function, torch.ones(1)
    with Watcher():
        function(start)
    assert alive == [0, 1, 1, 1]


def test_each_program_has_its_own_code():
    first, second = (lower(data + 1, training=True).function.__code__ for _ in range(2))
    assert first.co_filename != second.co_filename


def test_two_layers_of_one_name_are_refused():
    net = mx.sym.FullyConnected(data, num_hidden=2, name="fc")
    with pytest.raises(ValueError, match="several variables called 'fc_weight', 'fc_bias'"):
        lower(mx.sym.FullyConnected(net, num_hidden=2, name="fc"), training=True)
