"""CPU contexts work at once, where that cannot change a result."""

import copy
import threading

import pytest
from torch import nn
from torch.utils.checkpoint import checkpoint

from modtrain.engine.torch.executor import TorchExecutor
from modtrain.parallel import passes
from tests.models import assert_same_weights, batch, convnet, ready, samples, train
from tests.networks import assert_same_model, classify, fit_on, mlp, own_loop, vectors

pytestmark = pytest.mark.cpu_only("GPUs work at once without threads")

STEPS = [batch(*samples(8, (3, 8, 8), seed)) for seed in range(5)]


@pytest.fixture
def together(monkeypatch):
    """Lists each pass that has begun on the second device while it ran on the first."""
    monkeypatch.setattr(passes, "_WORTH_A_THREAD", 0)
    monkeypatch.setattr(passes, "has_cores_for", lambda count: True)
    met, barrier = [], threading.Barrier(2, timeout=60)

    def watched(name):
        def run(executor, *arguments):
            if threading.current_thread().name.startswith("modtrain-device"):
                met.append(name)
                barrier.wait()
            elif is_threaded:
                barrier.wait()
            return own(executor, *arguments)

        own = getattr(TorchExecutor, name)
        monkeypatch.setattr(TorchExecutor, name, run)

    def side_by_side(*arguments, own=passes.side_by_side):
        is_threaded.append(True)
        own(*arguments)
        is_threaded.clear()

    is_threaded = []
    monkeypatch.setattr(passes, "side_by_side", side_by_side)
    watched("forward"), watched("backward")
    return met


def test_a_symbols_passes_do_eagerly_and_as_graphs_to_the_same_bits(together, monkeypatch):
    found = train(ready(convnet(), (8, 3, 8, 8), 2, engine="torch"), STEPS)
    assert together == ["forward", "backward"] * 5 and found.execution_mode.name == "cpu_graph"
    monkeypatch.setattr(passes, "has_cores_for", lambda count: False)
    assert_same_weights(found, train(ready(convnet(), (8, 3, 8, 8), 2, engine="torch"), STEPS), 0)


def test_random_numbers_are_drawn_in_turn(together):
    train(ready(convnet(dropout=0.5), (8, 3, 8, 8), 2, engine="torch", compile=False), STEPS)
    assert together == ["backward"] * 5


@pytest.mark.model_graphs
def test_a_models_python_runs_in_turn_until_it_is_a_graph(together, traced_early):
    own_loop(expected := copy.deepcopy(model := mlp()), vectors(), classify)
    fit_on(2, model, vectors())
    assert together == ["backward"] + ["forward", "backward"] * 2
    assert_same_model(model, expected)


@pytest.mark.parametrize(("from_step", "passes_together"), [(0, 0), (2, 2)])
def test_so_does_a_backward_pass_that_runs_it_again(together, from_step, passes_together):
    class Recomputes(nn.Sequential):
        step = 0

        def forward(self, x):
            if self.step < from_step:
                return super().forward(x)
            return checkpoint(super().forward, x, use_reentrant=False)

    def count(param):
        model.step += 1

    own_loop(expected := copy.deepcopy(model := Recomputes(*mlp())), vectors(), classify)
    fit_on(2, model, vectors(), batch_end_callback=count)
    assert together == ["backward"] * passes_together
    assert_same_model(model, expected)
