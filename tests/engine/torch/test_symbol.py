"""The torch engine's fast paths give the plain path's numbers."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import modtrain as mx
from modtrain.errors import CallOrderError
from tests.models import assert_same_weights, batch, convnet, mlp, ready, samples, train, weights

IMAGE = (3, 8, 8)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning")
@pytest.mark.once
def test_a_compiled_run_equals_the_plain_one_and_compiles_only_the_usual_shape():
    data, label = samples(19, IMAGE)

    def run(compile):
        module = ready(convnet(batch_norm=True), (8, *IMAGE), 2, compile=compile)
        module.fit(mx.io.NDArrayIter(data, label, 8), num_epoch=4)
        module.set_params({"fc_bias": mx.nd.ones(4)}, {}, allow_missing=True)
        module._optimizer.lr = 0.05
        module.forward_backward(batch(data[:8], label[:8]))
        module._exec_group.grad_arrays[0][1][:] = 0
        module.update()
        return module

    compiled, plain = run(True), run(False)
    assert_same_weights(compiled, plain)
    assert [m._engine.tuning.compiled.cache_info().currsize for m in (compiled, plain)] == [1, 0]


@pytest.mark.once
def test_without_a_compiler_it_says_so_once_and_trains_on(tmp_path):
    script = """
import warnings
from tests.models import *
def run(compile):
    return train(ready(mlp(), (8, 6), 2, compile=compile), [batch(*samples(8))] * 5)
with warnings.catch_warnings(record=True) as said:
    warnings.simplefilter("always")
    assert_same_weights(run(True), run(False), 0)
print([str(each.message) for each in said if each.category is mx.errors.ModtrainWarning])
"""
    env = os.environ | {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    root = Path(__file__).parents[3]
    said = subprocess.check_output([sys.executable, "-c", script], cwd=root, env=env, text=True)
    assert said.count("running without torch.compile") == 1


def test_parameters_lie_channels_last_in_one_buffer_and_keep_mxnets_shapes():
    module = ready(convnet(), (8, *IMAGE))
    tensors = {name: torch.from_dlpack(array) for name, array in module._arg_params.items()}
    assert tensors["conv1_weight"].shape == (8, 3, 3, 3)
    assert tensors["conv1_weight"].is_contiguous(memory_format=torch.channels_last)
    in_memory = sorted(tensors.values(), key=torch.Tensor.data_ptr)
    span = in_memory[-1].data_ptr() - in_memory[0].data_ptr()
    assert span < sum(tensor.nbytes + 64 for tensor in in_memory)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_low_precision_is_near_float32_and_keeps_float32_weights(precision):
    step = batch(*samples(8, IMAGE))
    low, full = (
        train(ready(convnet(batch_norm=True), (8, *IMAGE), 2, precision=each), [step] * 2)
        for each in (precision, "float32")
    )
    assert_same_weights(low, full, 0.02)
    assert not np.array_equal(weights(low)["fc_weight"], weights(full)["fc_weight"])
    assert {array.dtype for array in (*low.get_outputs(), *low.get_params()[0].values())} == {
        np.float32
    }


def test_layers_that_share_statistics_move_them_as_in_mxnet(mxnet):
    def run(lib):
        shared = {
            n: lib.sym.Variable(f"bn_{n}") for n in ("gamma", "beta", "moving_mean", "moving_var")
        }
        x = lib.sym.BatchNorm(lib.sym.Variable("data"), fix_gamma=False, name="first", **shared)
        x = lib.sym.BatchNorm(x * 3 + 1, fix_gamma=False, name="second", **shared)
        module = ready(lib.sym.SoftmaxOutput(x, name="softmax"), (8, 6), 1, lib)
        train(module, [batch(*samples(8), lib)] * 2)
        mxnet.nd.waitall()
        return weights(module)

    assert_same_weights(run(mx), run(mxnet))


def test_a_second_backward_through_dropout_is_refused():
    module = ready(convnet(dropout=0.5), (8, *IMAGE))
    module.forward_backward(batch(*samples(8, IMAGE)))
    with pytest.raises(CallOrderError, match="its own forward"):
        module.backward()


def test_training_is_unaffected_by_the_callers_no_grad():
    step = batch(*samples(8))
    with torch.no_grad():
        found = train(ready(mlp(), (8, 6)), [step])
    assert_same_weights(found, train(ready(mlp(), (8, 6)), [step]), 0)
