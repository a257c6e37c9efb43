"""Flax on GPUs other than the current one, and JAX's share of their memory."""

import jax
import pytest

import modtrain as mx
from modtrain.errors import ModtrainWarning
from tests.engine.jax.networks import BATCHES, DATA, LABELS, PLAIN_SGD, linen_model, nnx_model
from tests.models import assert_same_weights


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("make", [linen_model, nnx_model])
@pytest.mark.parametrize("gpus", [[1], [1, 0]])
def test_a_model_trains_on_any_gpu_as_on_the_cpu(make, gpus):
    def run(context):
        module = mx.mod.Module(make(), loss="cross_entropy", context=context)
        with jax.default_matmul_precision("float32"):
            module.fit(BATCHES[:5], num_epoch=1, optimizer=PLAIN_SGD)
        return module

    assert_same_weights(run(list(map(mx.gpu, gpus))), run(mx.cpu()), 1e-4)


def test_a_gpu_that_jax_has_taken_before_modtrain_was_imported_is_named(simulated, monkeypatch):
    stats = {"pool_bytes": 60 * 10**9, "bytes_limit": 60 * 10**9}
    monkeypatch.setattr(jax.Device, "memory_stats", lambda device: stats)
    module = mx.mod.Module(nnx_model(), loss="cross_entropy", context=mx.gpu(0))
    with pytest.warns(ModtrainWarning, match=r"60.0 GB of gpu\(0\).*Import modtrain before"):
        module.bind(DATA, LABELS)


@pytest.mark.gpu
def test_an_executor_that_a_script_drives_itself_waits_for_its_passes():
    module = mx.mod.Module(linen_model(), loss="cross_entropy", context=mx.gpu())
    module.fit(BATCHES[:1], num_epoch=1)
    module.forward_backward(BATCHES[1])
    (executor,) = module._exec_group.execs
    outputs, gradient = executor.outputs[0].asnumpy(), executor.grad_dict["fc.bias"].asnumpy()
    executor.forward(is_train=True)
    executor.backward()
    assert executor.grad_dict["fc.bias"].asnumpy() == pytest.approx(gradient)
    executor.arg_dict["fc.bias"] += 1
    executor.forward()
    assert executor.outputs[0].asnumpy() == pytest.approx(outputs + 1, abs=1e-5)
