"""A step is not compiled for one GPU after another."""

import logging
from types import FunctionType

import pytest
import torch

import modtrain as mx
from modtrain.engine.torch import tuning
from modtrain.engine.torch.runners import policy
from modtrain.engine.torch.tuning import SharedBackend, can_serve_any_gpu
from tests.models import assert_same_weights, batch, mlp, ready, samples, train
from tests.modes import modes

STEPS = [batch(*samples(6))] * 5


def trained_on(gpus, monkeypatch, **options):
    monkeypatch.setattr(policy, "_WORTH_COMPILING", 0)
    monkeypatch.setattr(policy, "_COMPILES_ON_A_GPU_AT", 0)
    module = train(ready(mlp(), (6, 6), context=list(map(mx.gpu, gpus)), **options), STEPS)
    assert_same_weights(module, train(ready(mlp(), (6, 6)), STEPS))
    return module


@pytest.mark.parametrize(
    ("gpus", "compile", "compiled"),
    [([1, 1], "auto", [1]), ([0, 1, 2], "auto", []), ([0, 1], True, [0, 1])],
)
def test_where_pytorch_cannot_share_its_code_several_gpus_compile_only_if_told_to(
    simulated, monkeypatch, caplog, gpus, compile, compiled
):
    monkeypatch.setattr(tuning, "can_serve_any_gpu", lambda: False)
    caplog.set_level(logging.INFO, "modtrain")
    module = trained_on(gpus, monkeypatch, compile=compile)
    assert simulated.compilations == compiled
    assert ("for each of the 3 GPUs" in caplog.text) == (not compiled)
    assert {(mode.name, mode.compiled) for mode in modes(module)} == {
        ("cuda_graph", bool(compiled))
    }
    assert ("each of the 3 GPUs" in modes(module)[0].reason) == (not compiled)


needs_sharing = pytest.mark.skipif(not can_serve_any_gpu(), reason="needs torch 2.14")


@needs_sharing
def test_where_it_can_all_gpus_are_given_one_backend(simulated, monkeypatch):
    backends, compile = [], torch.compile

    def noting(function, backend, **options):
        backends.append(backend)
        assert torch.compiler.config.compile_on_one_rank
        return compile(function)

    monkeypatch.setattr(torch, "compile", noting)
    trained_on([0, 1, 2], monkeypatch)
    assert len(backends) == 3 and len(set(backends)) == 1
    assert not torch.compiler.config.compile_on_one_rank


def loss(x, weight):
    return (x @ weight + torch.ones(2, device=x.device)).tanh().sum()


@needs_sharing
def test_that_backend_runs_inductor_once_for_alike_graphs_and_their_gradients():
    from torch._dynamo.utils import counters

    backend, before = SharedBackend(), counters["aot_autograd"]["total"]
    with backend.sharing():
        for rows in (3, 3, 3, 4):
            own = FunctionType(loss.__code__.replace(), loss.__globals__)
            x, weight = torch.randn(rows, 5), torch.randn(5, 2, requires_grad=True)
            found = torch.compile(own, backend=backend, dynamic=False)(x, weight)
            grads = [torch.autograd.grad(each, weight) for each in (found, loss(x, weight))]
            torch.testing.assert_close(*grads)
    assert counters["aot_autograd"]["total"] - before == 2
