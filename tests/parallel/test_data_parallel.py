"""What an engine may do beyond forward and backward: a whole step, and other types than float32."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch

import modtrain as mx
from modtrain.batch import normalise
from modtrain.engine.torch.symbol import TorchEngine
from modtrain.errors import UnsupportedError
from tests.models import CLASSES, assert_same_weights, mlp, ready, samples, train, weights
from tests.runs import BATCHES

STEPS = ["forward_backward", "forward", "backward", "update"]
PLAIN = {"optimizer_params": {"learning_rate": 0.5}, "num_epoch": 2}


def linear():
    scores = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=CLASSES, no_bias=True, name="fc")
    return mx.sym.SoftmaxOutput(scores, name="softmax")


class FusedEngine(TorchEngine):
    """Steps `linear` by hand on a weight of its own. Until `wait`, the replicas' are NaN."""

    steps, weight, replicas = 0, None, ()

    def fused_train_step(self, updater):
        return functools.partial(self._step, updater.optimizer)

    def _step(self, optimizer, executors):
        if self.weight is None:
            self.replicas = [executor.replica for executor in executors]
            self.weight = self.replicas[0].params["fc_weight"].clone()
            self.optimizer, self.count = optimizer, optimizer.num_update
            for replica in self.replicas:
                replica.params.flat.fill_(torch.nan)
        gradient = 0
        for executor in executors:
            data, label = executor.inputs["data"], executor.inputs["softmax_label"].long()
            executor.results = [(data @ self.weight.T).softmax(1)]
            gradient += (executor.results[0] - torch.eye(CLASSES)[label]).T @ data
        self.weight -= optimizer.learning_rate * optimizer.rescale_grad * gradient
        self.count += 1
        self.steps += 1

    def wait(self):
        for replica in self.replicas if self.weight is not None else ():
            replica.params["fc_weight"].copy_(self.weight)
            self.optimizer.num_update = self.count
        self.weight = None


def module_on(engine, symbol, monkeypatch, **options):
    with monkeypatch.context() as patch:
        patch.setattr("modtrain.module.module.create_engine", lambda *_: engine)
        return ready(symbol, (8, 6), 2, optimizer=None, **options)


pytestmark = pytest.mark.cpu_only(reason="its engines compute on the host")


def test_fit_takes_an_engines_whole_step_and_every_reader_gets_its_weights(monkeypatch, tmp_path):
    def run(module, folder):
        seen = []
        history = module.fit(
            BATCHES,
            BATCHES,
            "ce",
            batch_end_callback=lambda param: param.nbatch == 2 and seen.append(weights(module)),
            callbacks=[mx.callback.Checkpoint(tmp_path / folder, every=5)],
            **PLAIN,
        )
        return history, seen[-1], weights(module)

    engine = FusedEngine(linear(), "auto", "float32")
    found = run(module_on(engine, linear(), monkeypatch), "fused")
    expected = run(ready(linear(), (8, 6), 2, optimizer=None), "plain")
    assert engine.steps == 12
    assert found[0] == [pytest.approx(record, rel=1e-5) for record in expected[0]]
    assert_same_weights(found[1], expected[1])
    assert_same_weights(found[2], expected[2])


def test_an_array_that_is_first_asked_for_in_mid_run_is_current_and_stays_so(monkeypatch):
    def run(module):
        seen = []

        def look(param):
            if param.nbatch >= 2:
                seen.append(module._exec_group.param_arrays[0][1].asnumpy())

        module.fit(BATCHES, batch_end_callback=look, **PLAIN)
        return seen

    engine = FusedEngine(linear(), "auto", "float32")
    found = run(module_on(engine, linear(), monkeypatch))
    np.testing.assert_allclose(found, run(ready(linear(), (8, 6), 2, optimizer=None)), atol=1e-6)
    assert engine.steps == 3


def test_the_optimizers_state_is_saved_from_the_engines_and_loaded_over_it(monkeypatch, tmp_path):
    module = module_on(FusedEngine(linear(), "auto", "float32"), linear(), monkeypatch)

    def save_and_go_back(param):
        if param.nbatch in (2, 4):
            step = (
                module.save_optimizer_states if param.nbatch == 2 else module.load_optimizer_states
            )
            step(tmp_path / "states")

    module.fit(BATCHES, num_epoch=1, batch_end_callback=save_and_go_back)
    assert module._optimizer.num_update == 3 + 1


def wrap(module, name):
    step = getattr(module, name)
    setattr(module, name, functools.wraps(step)(lambda *args, **kwargs: step(*args, **kwargs)))


@pytest.mark.parametrize(
    "onlooker",
    [
        *(functools.partial(wrap, name=n) for n in STEPS),
        lambda module: module._exec_group.grad_arrays and None,
        lambda module: {"monitor": mx.mon.Monitor(1)},
        lambda module: {"callbacks": [mx.callback.GradientGuard()]},
        lambda module: {"accumulate": 2},
        lambda module: {"clip_norm": 1.0},
        lambda module: {"ema": 0.9},
    ],
)
def test_the_whole_step_is_not_taken_where_somebody_could_tell(monkeypatch, onlooker):
    engine = FusedEngine(linear(), "auto", "float32")
    module = module_on(engine, linear(), monkeypatch)
    (*_, last) = module.fit(BATCHES, **PLAIN, **onlooker(module) or {})
    assert last["step"] > 0 and engine.steps == 0


class HalfEngine(TorchEngine):
    def plan(self, *arguments):
        return replace(super().plan(*arguments), dtypes={"fc1_weight": torch.float16})


def test_a_frozen_parameter_may_keep_another_type_and_has_no_gradient(monkeypatch):
    frozen = {"fixed_param_names": ["fc1_weight"]}
    module = module_on(HalfEngine(mlp(), False, "float32"), mlp(), monkeypatch, **frozen)
    expected = ready(mlp(), (8, 6), 2, optimizer=None, **frozen)
    expected.set_params(*module.get_params())
    for each in (module, expected):
        each.fit(BATCHES, ema=0.5, **PLAIN)
    assert module._exec_group.param_arrays[0][0].dtype == np.float16
    assert_same_weights(module, expected)
    assert module._exec_group.grad_arrays[0] == [None, None]
    with pytest.raises(UnsupportedError, match="'fc1_weight' is torch.float16"):
        module_on(HalfEngine(mlp(), False, "float32"), mlp(), monkeypatch)


def test_a_loop_reads_a_batch_once_unless_a_script_could_have_changed_it(monkeypatch):
    reads, read = [], normalise._read_shard
    monkeypatch.setattr(normalise, "_read_shard", lambda *a: reads.append(a) or read(*a))
    module = ready(mlp(), (8, 6))
    module.fit(BATCHES, num_epoch=1)
    assert len(reads) == 1 + len(BATCHES)  # The first is for the shapes.

    def run_again_on_other_data(param):
        batch = param.locals["data_batch"]
        batch.data = [mx.nd.zeros((8, 6))]
        outputs = train(module, [batch]).get_outputs()[0].asnumpy()
        assert (outputs == outputs[0]).all()

    batches = mx.io.NDArrayIter(*samples(16), 8)
    module.fit(batches, num_epoch=1, batch_end_callback=run_again_on_other_data)
