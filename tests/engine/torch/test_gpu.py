"""On a GPU, every path gives the CPU's numbers. None of this needs MXNet or DALI."""

import numpy as np
import pytest
import torch

import modtrain as mx
from modtrain.callback import Checkpoint, GradientGuard
from modtrain.errors import GradientError, LabelError
from tests.models import (
    as_list,
    assert_same_weights,
    batch,
    convnet,
    mlp,
    ready,
    samples,
    start,
    train,
    weights,
)
from tests.modes import modes
from tests.networks import Convnet, assert_same_model
from tests.runs import Killed, dies_at, shuffled

# A fast path that fell back to the plain one must not pass unnoticed.
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning")]

IMAGE = (3, 8, 8)
TWO_GPUS = pytest.mark.gpu(count=2)
DEVICES = [
    [mx.gpu(0)],
    [mx.gpu(0), mx.gpu(0)],
    pytest.param([mx.cpu(0), mx.gpu(0)], marks=pytest.mark.gpu(waits=True)),
    pytest.param([mx.gpu(0), mx.gpu(1)], marks=TWO_GPUS),
]


@pytest.mark.parametrize("compile", [False, "auto", True])
@pytest.mark.parametrize("context", DEVICES, ids=str)
def test_fit_gives_the_cpus_weights_and_scores(context, compile):
    data, label = samples(43, IMAGE)

    def run(context, compile):
        module = ready(convnet(batch_norm=True), (8, *IMAGE), context=context, compile=compile)
        source = mx.io.NDArrayIter(data, label, 8)
        module.fit(source, num_epoch=4)
        scores = [value for _, value in module.score(source, ["acc", "ce"])]
        return weights(module) | {"scores": scores, "outputs": module.predict(source).asnumpy()}

    expected = run([mx.cpu(index) for index in range(len(context))], False)
    assert_same_weights(run(context, compile), expected, 1e-4)


def test_a_captured_step_obeys_new_weights_rates_and_gradients():
    def run(context):
        module = ready(mlp(), (8, 6), context=context)
        train(module, [batch(*samples(8, seed=seed)) for seed in range(5)])
        module.set_params({"fc2_bias": np.ones(4)}, {}, allow_missing=True)
        module._optimizer.lr = 0.3
        module.forward_backward(batch(*samples(8)))
        module._exec_group.grad_arrays[0][1][:] = 0
        module.update()
        return train(module, [as_list(*samples(8), rows) for rows in ([8, 0], [4, 4], [1, 7])])

    module = run([mx.gpu(0), mx.gpu(0)])
    assert_same_weights(module, run([mx.cpu(0), mx.cpu(1)]), 1e-4)
    module.forward(batch(*samples(8)))
    assert modes(module)[0].name == "cuda_graph"


def test_a_captured_step_takes_out_grads():
    module = mx.mod.Module(mlp().get_internals()["fc1_output"], label_names=None, context=mx.gpu())
    module.bind([("data", (8, 6))], inputs_need_grad=True)
    weight = weights(start(module))["fc1_weight"]
    for seed in range(6):
        module.forward(batch(samples(8)[0]))
        module.backward([out_grad := samples(8, (8,), seed)[0]])
        np.testing.assert_allclose(
            module.get_input_grads()[0].asnumpy(), out_grad @ weight, atol=1e-5
        )


def test_a_captured_dropout_draws_anew_at_each_step():
    module, step = (
        ready(convnet(dropout=0.5), (8, *IMAGE), context=mx.gpu()),
        batch(*samples(8, IMAGE)),
    )
    outputs = set()
    for _ in range(8):
        module.forward_backward(step)
        outputs.add(module.get_outputs()[0].asnumpy().tobytes())
    assert len(outputs) == 8


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_no_step_reads_from_the_gpu(where):
    module, metric = ready(mlp(), (8, 6), context=[mx.gpu(0), mx.gpu(0)]), mx.metric.Accuracy()
    data, label = (torch.tensor(array, device=where) for array in samples(8))
    try:
        for step in range(10):
            torch.cuda.set_sync_debug_mode("error" if step >= 5 else "default")
            train(module, [(data, label)]).update_metric(metric, [label])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert metric.num_inst == 80


def test_a_bad_label_on_the_gpu_is_reported_and_the_gpu_stays_usable():
    module, (data, label) = ready(mlp(), (8, 6), context=mx.gpu()), samples(8)
    module.forward_backward((data, torch.full((8,), 4, device="cuda")))
    with pytest.raises(LabelError, match="label 4.*0 to 3"):
        module.get_params()
    assert_same_weights(
        train(module, [(data, label)]), train(ready(mlp(), (8, 6)), [(data, label)]), 1e-4
    )


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_low_precision_stays_near_float32(precision):
    steps = [batch(*samples(8, IMAGE))] * 5
    low = ready(convnet(batch_norm=True), (8, *IMAGE), context=mx.gpu(), precision=precision)
    full = ready(convnet(batch_norm=True), (8, *IMAGE))
    assert_same_weights(train(low, steps), train(full, steps), 0.05)


@pytest.mark.parametrize("optimizer", ["adam", lambda p: torch.optim.Adam(p, fused=True)])
@pytest.mark.parametrize("context", DEVICES[:2], ids=str)
def test_a_torch_model_gives_the_cpus_weights(context, optimizer):
    def run(context):
        mx.random.seed(0)
        model = Convnet(batch_norm=True)
        module = mx.mod.Module(model, loss="cross_entropy", ignore_label=0, context=context)
        module.fit(shuffled(), num_epoch=2, optimizer=optimizer, accumulate=2, clip_norm=1)
        return model

    assert_same_model(run(context), run([mx.cpu(index) for index in range(len(context))]), 1e-3)


def test_a_run_with_dropout_and_loss_scaling_resumes(tmp_path):
    def run(seed, *callbacks):
        mx.random.seed(seed)
        module = mx.mod.Module(
            convnet(batch_norm=True, dropout=0.3), context=mx.gpu(0), precision="float16"
        )
        module.fit(shuffled(), num_epoch=3, ema=0.9, callbacks=[*callbacks, GradientGuard()])
        return module

    with pytest.raises(Killed):
        run(0, Checkpoint(tmp_path, every=1), dies_at(9))
    assert_same_weights(run(9, Checkpoint(tmp_path)), run(0), 1e-4)


def test_the_guard_keeps_a_poisoned_state_out_of_checkpoints(tmp_path):
    batches = [batch(*samples(8))] * 5 + [batch(np.full((8, 6), np.nan), np.zeros(8))] * 3
    callbacks = [Checkpoint(tmp_path, every=1), GradientGuard()]
    with pytest.raises(GradientError, match="NaN at step 6"):
        ready(mlp(), (8, 6), context=mx.gpu(0)).fit(batches, num_epoch=1, callbacks=callbacks)
    assert max(tmp_path.iterdir()).name == "step-00000005.safetensors"
