"""Which GPU is current and which are touched, their generators, and waiting for them."""

import gc
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import modtrain as mx
from modtrain.callback import Checkpoint, GradientGuard
from modtrain.errors import GradientError, ModtrainWarning
from tests.models import CLASSES, as_list, assert_same_weights, batch, mlp, ready, samples, train
from tests.networks import assert_same_model
from tests.runs import long_run

pytestmark = pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning")

TWO = [mx.gpu(0), mx.gpu(1)]


class SaysCuda(nn.Linear):
    where = "cuda"

    def forward(self, x):
        return super().forward(x + torch.ones(6, device=self.where))


@pytest.mark.gpu(count=2)
def test_a_bare_cuda_within_a_model_is_the_gpu_that_it_runs_on():
    def run(context, where):
        mx.random.seed(0)
        model = SaysCuda(6, CLASSES).to(where)
        model.where = where
        mx.mod.Module(model, loss="cross_entropy", context=context).fit(
            [samples(8)] * 5, num_epoch=1
        )
        return model.cpu()

    assert_same_model(run(TWO, "cuda"), run(mx.cpu(), "cpu"), 1e-4)
    assert torch.cuda.current_device() == 0


def test_such_a_model_may_come_on_the_cpu(simulated):
    module = mx.mod.Module(SaysCuda(6, CLASSES), loss="cross_entropy", context=mx.gpu(1))
    # It is tried where it lies first, as a bad index there would not cost the GPU.
    with simulated.expecting("mixed devices: cuda:1, cpu"):
        module.bind([("data", (8, 6))], [("softmax_label", (8,))])
    assert module.predict(samples(8)[0]).context == mx.gpu(1)
    assert simulated.touched == {1}


def test_a_model_that_zeros_would_index_out_of_range_is_not_tried_so_on_a_gpu(simulated):
    class LastStep(nn.Linear):
        def forward(self, x, lengths):
            return super().forward(x).gather(1, (lengths - 1).view(-1, 1, 1).expand(-1, 1, 4))[:, 0]

    batches = [(torch.randn(n, 5, 6), torch.full((n,), 3), torch.zeros(n).long()) for n in (8, 5)]
    module = mx.mod.Module(LastStep(6, 4), ["x", "lengths"], loss="cross_entropy", context=mx.gpu())
    assert module.fit(batches, num_epoch=1)[0]["step"] == 2


def test_a_run_on_the_second_gpu_touches_no_other(simulated, tmp_path):
    gc.collect()
    mx._cuda._borrowed.release_finished()  # Or what earlier tests have left would count.
    simulated.forget_work()
    mx.random.seed(1)
    module = ready(mlp(), (8, 4096), context=mx.gpu(1), precision="float16")
    source = mx.io.NDArrayIter(*samples(43, (4096,)), 8, shuffle=True)
    callbacks = [Checkpoint(tmp_path), GradientGuard()]
    module.fit(source, source, ["acc", "ce"], num_epoch=2, ema=0.9, callbacks=callbacks)
    torch.from_dlpack(module.predict(source)).sum().item()
    assert simulated.touched == {1}
    mx.nd.waitall()
    assert simulated.touched == {gpu for gpu in range(4) if torch.cuda.memory_reserved(gpu)}


@pytest.mark.gpu(count=2)
def test_predict_joins_batches_of_which_some_leave_the_first_gpu_without_rows():
    data, label = samples(11)
    lists = [as_list(data[:8], label[:8], [4, 4]), as_list(data[8:], label[8:], [0, 3])]
    found = ready(mlp(), (8, 6), context=TWO).predict(lists)
    assert found.context == mx.gpu(0)
    expected = ready(mlp(), (8, 6)).predict(data).asnumpy()
    np.testing.assert_allclose(found.asnumpy(), expected, atol=1e-6)


def masks(seed=3, **how):
    mx.random.seed(seed)
    for context in TWO if how else ():
        mx.random.seed(seed, context)
    module = mx.mod.Module(mx.sym.Dropout(mx.sym.var("data")), label_names=None, context=TWO)
    module.bind([("data", (2, 64))])
    module.init_params()
    module.forward(batch(np.ones((2, 64))), is_train=True)
    return [row.tobytes() for row in module.get_outputs()[0].asnumpy()]


@pytest.mark.gpu(count=2)
def test_each_gpu_of_each_worker_draws_masks_of_its_own_and_a_seed_repeats_them(monkeypatch):
    first = masks()
    assert masks() == first
    next_seed = masks(4)
    monkeypatch.setenv("RANK", "1")
    assert len({*first, *next_seed, *masks()}) == 6


@pytest.mark.gpu(count=2)
def test_a_seed_for_one_context_gives_the_same_numbers_on_any_gpu():
    assert len(set(masks(each=True))) == 1


@pytest.mark.gpu
def test_the_first_gpu_draws_as_under_pytorchs_own_seed():
    torch.manual_seed(5)
    expected = torch.rand(4, device="cuda:0").tolist()
    mx.random.seed(5)
    assert torch.rand(4, device="cuda:0").tolist() == expected


@pytest.mark.gpu
@pytest.mark.parametrize(
    "asks",
    [None, "cudnn", "torch", "MXNET_CUDNN_AUTOTUNE_DEFAULT=0", "MXNET_ENFORCE_DETERMINISM=1"],
)
def test_cudnn_autotunes_within_a_bound_step_unless_asked_for_determinism(asks, monkeypatch):
    model, seen = nn.Linear(6, CLASSES), []
    module = mx.mod.Module(model, loss="cross_entropy", context=mx.gpu())
    module.fit([samples(8)], num_epoch=1)
    module.forward_backward(samples(5))

    def note(layer, inputs, output):
        seen.append(torch.backends.cudnn.benchmark)
        output.register_hook(lambda grad: seen.append(torch.backends.cudnn.benchmark))

    model.register_forward_hook(note)
    if asks == "cudnn":
        monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    elif asks == "torch":
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    elif asks:
        monkeypatch.setenv(*asks.split("="))
    for rows in (8, 5):
        module.forward_backward(samples(rows))
    assert seen == [asks is None] * 2 + [False] * 2
    assert not torch.backends.cudnn.benchmark


@pytest.mark.parametrize("wait", [mx.nd.NDArray.wait_to_read, lambda _: mx.nd.waitall()])
def test_a_script_can_wait_for_a_gpu(simulated, wait):
    array = mx.nd.ones(3, mx.gpu(2))
    done = torch.cuda.current_stream(2).record_event()
    assert not done.query()
    wait(array)
    assert done.query()


@pytest.mark.gpu
def test_the_guard_hears_of_the_last_step_and_of_the_others_without_waiting():
    sound, poisoned = batch(*samples(8)), batch(np.full((8, 6), np.nan), np.zeros(8))
    for batches in ([sound] * 5 + [poisoned], [sound] * 5 + [poisoned] * 50):
        module = ready(mlp(), (8, 6), context=mx.gpu())
        with pytest.raises(GradientError, match="NaN at step 6"):
            module.fit(batches, num_epoch=1, callbacks=[GradientGuard()])
        assert module._optimizer.num_update < 12


@pytest.mark.gpu
def test_a_download_is_there_after_its_wait():
    assert mx._cuda.Download(torch.arange(3, device="cuda") * 2).wait().tolist() == [0, 2, 4]


@pytest.mark.gpu(count=2)
def test_without_nccl_the_gradients_are_summed_through_copies(monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("no NCCL today")

    monkeypatch.setattr(torch.cuda.nccl, "reduce", refuse)
    with pytest.warns(ModtrainWarning, match="no NCCL today"):
        module = ready(mlp(), (8, 6), context=TWO)
    steps = [batch(*samples(8, seed=seed)) for seed in range(6)]
    assert_same_weights(train(module, steps), train(ready(mlp(), (8, 6)), steps), 1e-4)


@pytest.mark.gpu
def test_fused_adagrad_counts_its_steps_on_the_gpu():
    def run(context):
        mx.random.seed(0)
        model = nn.Linear(6, CLASSES)
        module = mx.mod.Module(model, loss="cross_entropy", context=context)
        optimizer = torch.optim.Adagrad(model.parameters(), fused=True)
        devices = set()

        def look(param):
            devices.update(state["step"].device.type for state in optimizer.state.values())

        module.fit([samples(8)] * 4, num_epoch=1, optimizer=optimizer, batch_end_callback=look)
        return model, devices

    if torch.__version__ < "2.13":
        pytest.skip("this PyTorch may have no fused Adagrad for CUDA")
    (found, devices), (expected, _) = run(mx.gpu()), run(mx.cpu())
    assert devices == {"cuda"}
    assert_same_model(found, expected, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_products_of_integers_are_exact_on_a_gpu(dtype):
    most = 2**29 if dtype == "int64" else 2**13
    left, right = np.random.default_rng(0).integers(-most, most, (2, 3, 5, 5)).astype(dtype)
    lhs, rhs = (mx.nd.array(array, mx.gpu(), dtype) for array in (left, right))
    for found, expected in [
        (mx.nd.dot(lhs, rhs[0], transpose_b=True), left @ right[0].T),
        (mx.nd.dot(lhs[0, 0], rhs[0, 0]), [left[0, 0] @ right[0, 0]]),
        (mx.nd.batch_dot(lhs, rhs), left @ right),
        (mx.nd.FullyConnected(lhs[0], rhs[0], rhs[1, 0], 5), left[0] @ right[0].T + right[1, 0]),
    ]:
        assert found.dtype == np.dtype(dtype)
        np.testing.assert_array_equal(found.asnumpy(), expected)


@pytest.mark.gpu(count=2)
def test_a_resume_on_gpus_draws_the_masks_of_the_unbroken_run(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.runs.cpus", lambda count: TWO)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    long_run(Checkpoint(tmp_path), max_steps=8)
    assert_same_weights(long_run(Checkpoint(tmp_path), seed=9)[0], long_run()[0], 0)


@pytest.mark.parametrize(("given", "expected"), [(None, "false"), ("true", "true")])
def test_jax_is_told_to_share_its_gpus_before_any_model_is_made(given, expected):
    name = "XLA_PYTHON_CLIENT_PREALLOCATE"
    env = {key: value for key, value in (os.environ | {name: given}).items() if value}
    script = f"import os, modtrain; print(os.environ['{name}'])"
    assert subprocess.check_output([sys.executable, "-c", script], env=env).split() == [
        expected.encode()
    ]
