"""`Trainer` and `gluon.utils` against MXNet."""

import numpy as np
import pytest

import modtrain as mx
from modtrain import autograd, gluon, nd
from modtrain.errors import CallOrderError, DeviceError, ModtrainWarning, ShapeError
from tests.gluon.networks import convnet, ready, train, values
from tests.oracle import assert_alike, normal, on_both, plain

OPTIMIZERS = {
    "sgd": {"learning_rate": 0.03, "momentum": 0.9, "wd": 0.01},
    "nag": {"momentum": 0.9, "clip_gradient": 0.05},
    "adam": {"wd": 0.01, "epsilon": 1e-3},
    "rmsprop": {"epsilon": 1e-3},
}


def devices(mx, count):
    return [mx.cpu(index) for index in range(count)]


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_weights_are_mxnets(mxnet, optimizer, count):
    def run(mx):
        net = ready(mx, convnet(mx), devices(mx, count))
        net[5].weight.lr_mult, net[6].bias.wd_mult = 0.5, 0
        schedule = {"lr_scheduler": mx.lr_scheduler.FactorScheduler(2, 0.5)}
        trainer = mx.gluon.Trainer(
            net.collect_params(), optimizer, OPTIMIZERS[optimizer] | schedule
        )
        return train(mx, net, trainer, 5), trainer.learning_rate, net[6].weight.list_grad()

    on_both(mxnet, run)


@pytest.mark.parametrize("options", [{"update_on_kvstore": False}, {"kvstore": None}], ids=str)
def test_gradients_can_be_clipped_between_the_sum_and_the_update(mxnet, options):
    def run(mx):
        net, norms = ready(mx, convnet(mx), devices(mx, 2)), []
        params = [each for each in net.collect_params().values() if each.grad_req != "null"]
        trainer = mx.gluon.Trainer(params, "adam", OPTIMIZERS["adam"], **options)

        def step(rows):
            trainer.allreduce_grads()
            for context in devices(mx, 2):
                norms.append(mx.gluon.utils.clip_global_norm([p.grad(context) for p in params], 2))
            trainer.update(rows)

        return train(mx, net, trainer, step=step), norms

    on_both(mxnet, run)


def test_gradients_accumulate_until_they_are_zeroed(mxnet):
    def run(mx):
        net, calls = ready(mx, convnet(mx), devices(mx, 2)), []
        net.collect_params().setattr("grad_req", "add")
        trainer = mx.gluon.Trainer(net.collect_params(), "sgd")

        def step(rows):
            calls.append(rows)
            if len(calls) % 2 == 0:
                trainer.set_learning_rate(0.2 / len(calls))
                trainer.step(2 * rows)
                net.collect_params().zero_grad()

        return train(mx, net, trainer, 4, step)

    on_both(mxnet, run)


@pytest.mark.parametrize(
    ("first", "second"), [("ours", "ours"), ("ours", "theirs"), ("theirs", "ours")]
)
@pytest.mark.parametrize("count", [1, 2])
def test_a_run_goes_on_from_saved_states(mxnet, tmp_path, first, second, count):
    def start(mx):
        net = ready(mx, convnet(mx), devices(mx, count))
        return net, mx.gluon.Trainer(net.collect_params(), "adam", OPTIMIZERS["adam"])

    writer, reader = ({"ours": mx, "theirs": mxnet}[each] for each in (first, second))
    weights, states = str(tmp_path / "weights"), str(tmp_path / "states")
    net, trainer = start(writer)
    train(writer, net, trainer)
    net.save_parameters(weights)
    trainer.save_states(states)
    expected = plain(train(writer, net, trainer))

    net, trainer = start(reader)
    net.load_parameters(weights)
    trainer.load_states(states)
    found = plain(train(reader, net, trainer))
    # A file has the mean of the contexts' running statistics.
    for name in (name for name in expected if count == 1 or "running" not in name):
        assert_alike(found[name], expected[name], where=name)


def test_float16_weights_keep_small_steps_in_a_master_copy():
    weight = gluon.Parameter("weight", shape=1, dtype="float16", init="ones")
    weight.initialize()
    trainer = gluon.Trainer([weight], "sgd", {"learning_rate": 1e-4, "multi_precision": True})
    for _ in range(100):
        with autograd.record():
            loss = weight.data() * 1
        loss.backward()
        trainer.step(1)
    assert weight.data().asscalar() == np.float16(0.99)


@pytest.mark.parametrize("update_on_kvstore", [None, False])
def test_a_stale_gradient_is_an_error_or_counts_as_none(update_on_kvstore):
    used, unused = (gluon.Parameter(name, shape=1, init="ones") for name in ("used", "unused"))
    for param in (used, unused):
        param.initialize(ctx=devices(mx, 2))
        param.grad(mx.cpu(1))[:] = 100
    settings = {"learning_rate": 0.25, "wd": 1}
    trainer = gluon.Trainer([used, unused], "sgd", settings, update_on_kvstore=update_on_kvstore)
    with autograd.record():
        loss = used.data(mx.cpu(0)) * 2
    loss.backward()
    with pytest.raises(UserWarning, match=r"'used' on cpu\(1\).*ignore_stale_grad=True"):
        trainer.step(1)
    trainer.step(1, ignore_stale_grad=True)
    assert [float(each) for p in (used, unused) for each in p.list_data()] == [0.25, 0.25, 1, 1]


def test_misuse_is_named_and_changes_nothing():
    net = ready(mx, convnet(mx), devices(mx, 2))
    trainer, before = gluon.Trainer(net.collect_params(), "sgd"), plain(values(net))
    with pytest.raises(CallOrderError, match="update_on_kvstore=False"):
        trainer.update(1)
    net.collect_params().reset_ctx(mx.cpu(2))
    with pytest.raises(DeviceError, match="make a new Trainer"):
        trainer.step(1, ignore_stale_grad=True)
    net.collect_params().reset_ctx(devices(mx, 2))
    assert_alike(plain(values(net)), before, 0)
    with pytest.raises(ValueError, match="takes Parameters"):
        gluon.Trainer([nd.ones(1)], "sgd")


@pytest.mark.parametrize(("rows", "axis"), [(6, 0), (7, 0), (8, 1)])
def test_a_batch_is_split_as_in_mxnet(mxnet, rows, axis):
    def run(mx):
        parts = mx.gluon.utils.split_and_load(normal(0, rows, rows), devices(mx, 3), axis, False)
        return parts, [str(part.context) for part in parts]

    on_both(mxnet, run)


def test_an_uneven_split_needs_consent_and_leaves_no_slice_empty():
    with pytest.raises(ShapeError, match="even_split=False"):
        gluon.utils.split_data(nd.ones(4), 3)
    assert [len(part) for part in gluon.utils.split_data(nd.ones(2), 3, even_split=False)] == [1, 1]


def test_clipping_warns_of_a_norm_that_is_not_finite():
    arrays = [nd.array([3]), nd.array([4], mx.cpu(1))]
    assert gluon.utils.clip_global_norm(arrays, 10, check_isfinite=False).asscalar() == 5
    assert [float(each) for each in arrays] == [3, 4]
    with pytest.warns(ModtrainWarning, match="norm is inf"):
        gluon.utils.clip_global_norm([nd.array([np.inf])], 1)
