"""`.states` files: ours, and MXNet's."""

from pathlib import Path

import pytest

import modtrain as mx
from modtrain.errors import CallOrderError, FormatError, ModtrainError, ParameterError
from tests.models import SGD, assert_same_weights, batch, cpus, mlp, ready, samples, train, weights

BATCHES = [batch(*samples(12, seed=seed)) for seed in range(6)]


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize("devices", [1, 2, 3])
def test_module_checkpoint_and_load_go_on_with_state_count_and_schedule(
    tmp_path, engine, optimizer, devices
):
    def fit(module, **settings):
        params = {"learning_rate": 0.05, "lr_scheduler": mx.lr_scheduler.FactorScheduler(4, 0.5)}
        params |= {"momentum": 0.9} if optimizer == "sgd" else {}
        module.fit(BATCHES, num_epoch=3, optimizer=optimizer, optimizer_params=params, **settings)
        return module

    unbroken = ready(mlp(), (12, 6), 2, optimizer=None)
    save = mx.callback.module_checkpoint(unbroken, tmp_path / "a", save_optimizer_states=True)
    fit(unbroken, epoch_end_callback=save)
    resumed = mx.mod.Module.load(tmp_path / "a", 1, True, context=cpus(devices), engine=engine)
    assert_same_weights(fit(resumed, begin_epoch=1), unbroken)


@pytest.mark.parametrize("kvstore", ["local", None])
@pytest.mark.parametrize("devices", [1, 2])
def test_mxnets_own_states_give_mxnets_later_weights(tmp_path, mxnet, engine, devices, kvstore):
    if kvstore is None and devices > 1:
        kvstore = mxnet.kv.create("local")
    theirs = ready(mlp(mxnet), (12, 6), devices, mxnet, optimizer=None)
    theirs.init_optimizer(kvstore, optimizer_params=SGD)
    batches = [batch(*samples(12, seed=seed), mxnet) for seed in range(6)]
    train(theirs, batches[:3]).save_checkpoint(str(tmp_path / "a"), 1, save_optimizer_states=True)

    ours = mx.mod.Module.load(tmp_path / "a", 1, True, context=cpus(3), engine=engine)
    ours.fit(BATCHES[3:], num_epoch=1, optimizer_params=SGD)
    assert_same_weights(ours, weights(train(theirs, batches[3:])))


def test_a_file_of_format_1_loads():
    unbroken = train(ready(mlp(), (12, 6), optimizer="adam"), BATCHES[:3])
    resumed = ready(mlp(), (12, 6), optimizer="adam")
    resumed.set_params(*unbroken.get_params())
    resumed.load_optimizer_states(Path(__file__).with_name("adam-v1.states"))
    assert_same_weights(train(resumed, BATCHES[3:]), train(unbroken, BATCHES[3:]))


def test_a_file_that_does_not_fit_is_refused_and_changes_nothing(tmp_path):
    adam, wider, cut = (tmp_path / name for name in ("adam", "wider", "cut"))
    train(ready(mlp(), (12, 6), optimizer="adam"), BATCHES).save_optimizer_states(adam)
    train(ready(mlp(), (12, 7)), [batch(*samples(12, (7,)))]).save_optimizer_states(wider)
    cut.write_bytes(adam.read_bytes()[:-9])
    module = train(ready(mlp(), (12, 6)), BATCHES[:3])
    for path, error, message in [
        (adam, ParameterError, "is Adam's, but the optimizer is SGD"),
        (wider, ModtrainError, "fc1_weight"),
        (cut, FormatError, str(cut)),
        (tmp_path / "none", FileNotFoundError, "none"),
    ]:
        with pytest.raises(error, match=message):
            module.load_optimizer_states(path)
    assert_same_weights(train(module, BATCHES[3:]), train(ready(mlp(), (12, 6)), BATCHES), 0)


def test_states_need_an_optimizer(tmp_path):
    with pytest.raises(CallOrderError, match="init_optimizer"):
        ready(mlp(), (12, 6), optimizer=None).save_checkpoint(tmp_path / "a", 1, True)
    assert not list(tmp_path.iterdir())
