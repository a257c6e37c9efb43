"""A traced step gives exactly what the plain one does, on values that it has not seen."""

import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import modtrain as mx
from modtrain.engine.torch.cpu_graph import runner
from modtrain.engine.torch.cpu_graph.graph import DependsOnValues, trace
from modtrain.engine.torch.cpu_graph.runner import CpuGraphRunner
from modtrain.engine.torch.runners.eager import EagerRunner
from modtrain.symbol.lowering import lower
from tests.engine.torch.cpu_graph.replaying import Replayed
from tests.engine.torch.nn.test_models import BATCHES, Convnet, fit
from tests.models import assert_same_weights, batch, convnet, ready, samples, train
from tests.modes import modes
from tests.ops.cases import CASES
from tests.ops.test_table import build, on_device, values_for

pytestmark = [
    pytest.mark.once,
    pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning"),
]


def one_pass(symbol, values, training, traced):
    program = lower(symbol, training=training)
    variables = {name: torch.ones(value.shape) for name, value in values.items()}
    trained = symbol.list_arguments() if training else []
    gradients = {name: torch.full_like(variables[name], 7) for name in trained}
    grad_req, cpu = dict.fromkeys(trained, "write"), torch.device("cpu")
    step = EagerRunner(
        program, program.function, variables, gradients, grad_req, cpu, torch.float32
    )
    if traced:
        step = CpuGraphRunner(step, trace(step))
    for name, value in values.items():
        variables[name].copy_(torch.from_numpy(value))
    # Twice, as a replay must not build on what the one before it left.
    for _ in range(2):
        torch.manual_seed(0)
        outputs = step.forward()
        step.backward([torch.rand_like(output) for output in outputs])
    return [*outputs, *gradients.values(), *variables.values()]


# While it is traced, torch's LSTM takes other kernels. test_table.py replays it within rounding.
@pytest.mark.parametrize(
    "case", [case for case in on_device(CASES) if case.attrs.get("mode") != "lstm"], ids=str
)
def test_every_operator_replays(case):
    symbol, values = build(case), values_for(case)
    for training in (True, False):
        found, expected = (one_pass(symbol, values, training, traced) for traced in (True, False))
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def shared_weights():
    x, weight = mx.sym.Variable("data"), mx.sym.Variable("tied_weight")
    for _ in range(2):
        x = mx.sym.tanh(mx.sym.FullyConnected(x, weight, num_hidden=6))
    # Autograd gives these two the very same gradient tensor.
    offset = mx.sym.Variable("a_bias", shape=(1, 6)) + mx.sym.Variable("b_bias", shape=(1, 6))
    return mx.sym.SoftmaxOutput(mx.sym.broadcast_add(x, offset), name="softmax")


@pytest.mark.parametrize("grad_req", ["write", "add"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("symbol", "shape"),
    [(convnet(batch_norm=True, dropout=0.3), (3, 8, 8)), (shared_weights(), (6,))],
    ids=["convnet", "shared weights"],
)
def test_a_replayed_run_obeys_new_weights_rates_and_gradients(symbol, shape, precision, grad_req):
    steps = [batch(*samples(8, shape, seed)) for seed in range(6)]

    def run(compile):
        mx.random.seed(1)
        options = {"compile": compile, "precision": precision, "bind": {"grad_req": grad_req}}
        module = train(ready(symbol, (8, *shape), 2, **options), steps)
        module.set_params(
            {name: 0.5 * value for name, value in module.get_params()[0].items()}, {}, True
        )
        module._optimizer.lr = 0.05
        module.forward_backward(steps[0])
        module._exec_group.grad_arrays[0][1][:] = 0
        module.update()
        return train(module, [batch(*samples(3, shape)), *steps])

    replayed, plain = run("auto"), run(False)
    assert {mode.name for mode in modes(replayed)} == {"cpu_graph"}
    assert_same_weights(replayed, plain, 0)
    np.testing.assert_array_equal(*(m.predict(steps).asnumpy() for m in (replayed, plain)))


def test_values_that_are_never_live_together_share_their_memory():
    def chain(x):
        for _ in range(20):
            x = x * 1.5 + 1
        return (x,)

    found = Replayed(chain, [torch.randn(1024)]).check()
    assert found.step._arena.size == 2 * 4096


def test_a_graph_whose_memory_was_given_back_keeps_its_outputs_and_runs_again(monkeypatch):
    monkeypatch.setattr(runner, "_WORTH_RELEASING", 0)
    found = Replayed(lambda x: (x.cos().sin(),), [data := torch.randn(4096)]).check()
    (output,) = found.step.forward()
    found.step.release()
    assert torch.equal(output, data.cos().sin())
    if sys.platform == "linux":
        assert not any(found.step._arena._memory[:])
    found.check()


def test_a_call_that_both_changes_an_operand_and_returns_a_new_tensor_is_replayed():
    def function(x, mean, var):
        return (torch._native_batch_norm_legit(x, None, None, mean, var, True, 0.5, 1e-5)[0],)

    Replayed(function, [torch.randn(8, 3)], [torch.rand(3), torch.rand(3)]).check()


LOSSES = [F.mse_loss, F.l1_loss, F.huber_loss, F.smooth_l1_loss, F.soft_margin_loss, F.kl_div]
LOSSES += [F.binary_cross_entropy, F.binary_cross_entropy_with_logits, F.cross_entropy]
LOSSES += [F.poisson_nll_loss, F.multilabel_soft_margin_loss, F.hinge_embedding_loss]


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("loss", LOSSES, ids=lambda loss: loss.__name__)
def test_a_loss_leaves_its_neighbours_in_memory_alone(loss, reduction, capfd):
    def function(x, target):
        y = x.sigmoid()
        return (loss(y, target, reduction=reduction).sum() + (y * 2).abs().mean(),)

    Replayed(function, [torch.randn(16, 40)], [torch.rand(16, 40)]).check()
    assert "resized" not in capfd.readouterr().err


def test_a_step_on_complex_numbers_is_not_traced():
    with pytest.raises(DependsOnValues, match="complex"):
        Replayed(lambda x: (torch.fft.fft(x).conj().imag,), [torch.randn(8)])


def predictors():
    yield ready(convnet(batch_norm=True), (8, 3, 8, 8)), (3, 8, 8)
    yield fit(Convnet(batch_norm=True), BATCHES[:1]), BATCHES[0][0].shape[1:]


@pytest.mark.parametrize("rows", [8, 5])
def test_what_is_set_up_in_inference_mode_serves_outside_it(rows):
    for module, shape in predictors():
        steps = [batch(*samples(rows, shape))] * 5
        with torch.inference_mode():
            inside = module.predict(steps).asnumpy()
        np.testing.assert_array_equal(module.predict(steps).asnumpy(), inside)
        train(module, steps)


def test_the_callers_autocast_holds_for_as_long_as_it_lasts():
    for module, shape in predictors():
        steps = [batch(*samples(8, shape))] * 5
        found = []
        for enabled in (True, False, True, False):
            with torch.autocast("cpu", enabled=enabled):
                found.append(module.predict(steps).asnumpy())
        np.testing.assert_array_equal(found[:2], found[2:])
        assert not np.array_equal(*found[:2])
