"""A hybrid block in a `Module`, against Gluon's own loop."""

from functools import partial

import numpy as np
import pytest

import modtrain as mx
from modtrain import gluon, nd
from modtrain.errors import ModtrainWarning
from tests.gluon.networks import IMAGES, LABELS, convnet, ready, train, values
from tests.oracle import assert_alike, plain

SETTINGS = {"learning_rate": 0.1, "momentum": 0.9, "wd": 0.01}
TWO = [mx.cpu(0), mx.cpu(1)]


def batches(size=12):
    return mx.io.NDArrayIter(IMAGES, LABELS, size)


def prepared(mx, contexts=None):
    net = ready(mx, convnet(mx), contexts)
    net[5].weight.lr_mult, net[6].bias.wd_mult = 0.5, 0
    net[0].weight.grad_req = "null"
    return net


@pytest.mark.usefixtures("traced_early")
@pytest.mark.parametrize("loss", [gluon.loss.SoftmaxCELoss(), "cross_entropy"], ids=str)
@pytest.mark.model_graphs
def test_fit_leaves_the_block_as_mxnets_trainer_does(mxnet, loss):
    theirs, ours = prepared(mxnet), prepared(mx)
    expected = train(
        mxnet, theirs, mxnet.gluon.Trainer(theirs.collect_params(), "sgd", SETTINGS), 6
    )
    module = mx.mod.Module(ours, loss=loss)
    module.fit(batches(), num_epoch=6, optimizer_params=SETTINGS)
    assert_alike(plain(values(ours)), plain(expected))
    module.forward(batches().next(), is_train=True)
    assert module.execution_mode.name == "cpu_graph"


def mlp():
    net = gluon.nn.HybridSequential(prefix="mlp_")
    with net.name_scope():
        net.add(gluon.nn.Dense(8, "tanh"), gluon.nn.Dense(4))
    return net


@pytest.mark.parametrize(
    "contexts",
    [TWO, pytest.param([mx.gpu(0), mx.gpu(1)], marks=pytest.mark.gpu(count=2, waits=True))],
)
def test_lists_of_batches_train_as_whole_ones_and_reach_every_context_of_the_block(contexts):
    whole, listed = ready(mx, mlp()), ready(mx, mlp(), TWO)
    shards = [
        mx.io.DataBatch([nd.array(IMAGES[r])], [nd.array(LABELS[r])])
        for r in np.split(np.arange(12), [5])
    ]
    options = {"num_epoch": 3, "optimizer_params": SETTINGS}
    loss = gluon.loss.SoftmaxCELoss()
    mx.mod.Module(whole, loss=loss).fit(batches(), **options)
    mx.mod.Module(listed, loss=loss, context=contexts).fit([shards], **options)
    assert_alike(
        plain(values(listed)), {name: own * 2 for name, own in plain(values(whole)).items()}
    )


def test_metrics_count_each_sample_once():
    net, loss = ready(mx, convnet(mx)), gluon.loss.SoftmaxCELoss()
    scores = net(nd.array(IMAGES))
    found = dict(mx.mod.Module(net, loss=loss, context=TWO).score(batches(5), ["acc", "loss"]))
    accuracy = (scores.asnumpy().argmax(1) == LABELS).mean()
    expected = {"accuracy": accuracy, "loss": loss(scores, nd.array(LABELS)).mean().asscalar()}
    assert found == pytest.approx(expected, rel=1e-5)
    assert_alike(mx.mod.Module(net).predict(batches(5)).asnumpy(), scores.asnumpy())


@pytest.mark.parametrize("is_deferred", [False, True])
def test_a_block_without_values_gets_them_and_trains_from_a_gluon_loader(is_deferred):
    mx.random.seed(0)
    net = mlp()
    if is_deferred:
        net.initialize(mx.init.Xavier())
    loader = gluon.data.DataLoader(gluon.data.ArrayDataset(IMAGES, LABELS), 5, shuffle=True)
    module = mx.mod.Module(net, loss=gluon.loss.SoftmaxCELoss())
    module.fit(loader, num_epoch=60, optimizer="adam", optimizer_params={"learning_rate": 0.003})
    assert (net(nd.array(IMAGES)).asnumpy().argmax(1) == LABELS).all()


def test_a_killed_run_resumes_and_its_checkpoint_imports(tmp_path):
    def fit(net, epochs, folder):
        module = mx.mod.Module(net, loss=gluon.loss.SoftmaxCELoss())
        callbacks = [mx.callback.Checkpoint(tmp_path / folder)]
        module.fit(batches(4), num_epoch=epochs, optimizer_params=SETTINGS, callbacks=callbacks)
        return module

    fit(straight := ready(mx, convnet(mx)), 4, "straight")
    fit(ready(mx, convnet(mx)), 2, "resumed")
    module = fit(resumed := convnet(mx), 4, "resumed")
    assert_alike(plain(values(resumed)), plain(values(straight)), 0)

    module.save_checkpoint(tmp_path / "net", 4)
    imported = gluon.SymbolBlock.imports(
        tmp_path / "net-symbol.json", "data", tmp_path / "net-0004.params"
    )
    assert_alike(imported(nd.array(IMAGES)).asnumpy(), straight(nd.array(IMAGES)).asnumpy())


def test_a_second_fit_follows_what_was_done_to_the_block():
    net = ready(mx, mlp())
    module = mx.mod.Module(net, loss="cross_entropy")
    module.fit(batches(), num_epoch=1)
    net[0].initialize(mx.init.Constant(0.01), force_reinit=True)
    net[0].weight.grad_req = "null"
    module.fit(batches(), num_epoch=1)
    assert (net[0].weight.data().asnumpy() == np.float32(0.01)).all()
    assert_alike(module.predict(batches()).asnumpy(), net(nd.array(IMAGES)).asnumpy())


def test_the_last_layer_can_be_left_out_of_a_load(tmp_path):
    source, net = mx.mod.Module(ready(mx, mlp())), ready(mx, mlp())
    net[0].initialize(mx.init.Zero(), force_reinit=True)
    args = source.get_params()[0] | {"mlp_dense1_bias": nd.ones(9)}
    module = mx.mod.Module(net, loss="cross_entropy")
    module.bind([("data", IMAGES.shape)], [("softmax_label", (12,))])
    module.set_params(args, {}, drop_last_layer=True)
    assert_alike(net[0].weight.data().asnumpy(), args["mlp_dense0_weight"].asnumpy(), 0)
    assert module.summary().trained == 192 * 8 + 8 + 8 * 4 + 4


def test_a_block_that_has_no_graph_is_refused():
    with pytest.raises(TypeError, match="a Sequential has none"):
        mx.mod.Module(gluon.nn.Sequential(), loss="mse")


def with_norm(norm):
    net = gluon.nn.HybridSequential(prefix="net_")
    with net.name_scope():
        net.add(gluon.nn.Conv2D(16, 3, use_bias=False), norm(prefix="norm_"), gluon.nn.Dense(4))
    return ready(mx, net)


@pytest.mark.usefixtures("traced_early")
@pytest.mark.parametrize("workload", [(1, 3), (1, 0)], ids=str)
@pytest.mark.parametrize("asked_of", ["the layer", "the module"])
def test_synchronised_batch_norm_trains_on_two_devices_as_plain_does_on_one(asked_of, workload):
    whole = with_norm(gluon.nn.BatchNorm)
    expected = train(mx, whole, gluon.Trainer(whole.collect_params(), "sgd", SETTINGS), 6)
    of_layer = asked_of == "the layer"
    synchronised = partial(gluon.contrib.nn.SyncBatchNorm, num_devices=2)
    split = with_norm(synchronised if of_layer else gluon.nn.BatchNorm)
    options = {"context": TWO, "work_load_list": workload, "sync_batch_norm": not of_layer}
    module = mx.mod.Module(split, loss=gluon.loss.SoftmaxCELoss(), **options)
    module.fit(batches(), num_epoch=6, optimizer_params=SETTINGS)
    assert_alike(plain(values(split)), plain(expected))


@pytest.mark.parametrize("hybridize", [False, True])
def test_synchronised_batch_norm_on_arrays_warns_in_training_alone(hybridize, recwarn):
    net = with_norm(partial(gluon.contrib.nn.SyncBatchNorm, num_devices=2))
    net.hybridize(hybridize)
    net(nd.array(IMAGES))
    assert not [each for each in recwarn if each.category is ModtrainWarning]
    with pytest.warns(ModtrainWarning, match="their rows alone.*Module"), mx.autograd.record():
        net(nd.array(IMAGES))
