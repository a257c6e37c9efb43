"""Blocks and parameters: names, sharing, deferred shapes, contexts and files."""

import copy
import pickle

import numpy as np
import pytest
import torch

import modtrain as mx
from modtrain import gluon, nd
from modtrain.errors import (
    CallOrderError,
    DeviceError,
    ModtrainWarning,
    ParameterError,
    ShapeError,
    UnsupportedError,
)
from modtrain.gluon import nn
from tests.gluon.networks import IMAGES, convnet, ready, train, values
from tests.oracle import assert_alike, fill, normal, on_both, one_pass, plain


def two_inputs(mx, **kwargs):
    class Model(mx.gluon.HybridBlock):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            with self.name_scope():
                self.encoder = mx.gluon.nn.Dense(3)
                self.tied = mx.gluon.nn.Dense(3, params=self.encoder.params)
                self.scale = self.params.get("scale", shape=(1, 3))
                self.table = self.params.get_constant("table", mx.nd.array([[1, 2, 3]]))
            self.outside = mx.gluon.rnn.GRU(2, layout="NTC")

        def hybrid_forward(self, F, x, pair, scale, table):
            hidden = F.broadcast_mul(self.encoder(x) + self.tied(pair[0]), scale * table)
            return hidden, [self.outside(F.expand_dims(hidden, 1)), pair[1] * 2]

    return Model(**kwargs)


def inputs(mx):
    x, y, z = (mx.nd.array(normal(key, 2, 4)) for key in "xyz")
    return [x, [y, z]]


def test_names_follow_scopes_prefixes_and_sharing_as_in_mxnet(mxnet):
    def names(mx):
        first, second = two_inputs(mx), two_inputs(mx, prefix="own_")
        shared = two_inputs(mx, params=first.collect_params())
        flat = mx.gluon.nn.Sequential(prefix="")
        with flat.name_scope():
            flat.add(mx.gluon.nn.Dense(1), mx.gluon.nn.Dense(1, prefix="last_"))
        blocks = [first, second, shared, shared.encoder, flat, flat[1:], flat[-1]]
        return (
            [(each.name, each.prefix, list(each.collect_params().keys())) for each in blocks],
            list(first.collect_params(".*weight|.*scale").keys()),
            shared.encoder.weight is first.encoder.weight,
        )

    on_both(mxnet, names)


@pytest.mark.parametrize("hybridize", [False, True])
def test_nested_inputs_shared_weights_and_constants_train_as_in_mxnet(mxnet, hybridize):
    def run(mx):
        model = two_inputs(mx)
        model.initialize()
        model.hybridize(hybridize)
        model(*inputs(mx))
        fill(mx, model)
        return one_pass(mx, model, inputs(mx), wanted=3)

    on_both(mxnet, run)


def test_initializers_are_chosen_as_in_mxnet(mxnet):
    def run(mx):
        params = mx.gluon.ParameterDict("p_")
        params.get("odd_name", shape=2)
        params.get("bias", shape=2)
        params.get("own", shape=2, init=mx.init.Constant(5))
        params.get("late", shape=(0,), allow_deferred_init=True, init="ones")
        params.initialize(mx.init.Constant(3), [mx.cpu(0), mx.cpu(1)])
        params.get("late", shape=(3,))._finish_deferred_init()
        first = {name: each.data(mx.cpu(1)).copy() for name, each in params.items()}
        params["p_own"].initialize(mx.init.Constant(7), force_reinit=True)
        return first, params["p_own"].list_data()

    on_both(mxnet, run)


@pytest.mark.parametrize("direction", ["to MXNet", "from MXNet"])
@pytest.mark.parametrize("way", ["save_parameters", "deduplicated", "save_params", "export"])
def test_files_go_both_ways(mxnet, tmp_path, direction, way):
    writer, reader = (mx, mxnet) if direction == "to MXNet" else (mxnet, mx)
    path = str(tmp_path / "model")
    with writer.name.NameManager():
        model = two_inputs(writer, prefix="" if way == "save_params" else None)
    model.initialize(writer.init.Normal(1))
    model.hybridize()
    expected = plain(model(*inputs(writer)))
    if way == "export":
        model.export(path, 3)
        names = ["data0", "data1", "data2"]
        loaded = reader.gluon.SymbolBlock.imports(
            f"{path}-symbol.json", names, f"{path}-0003.params"
        )
        x, (y, z) = inputs(reader)
        assert_alike(plain(loaded(x, y, z)), [expected[0], *expected[1]])
        return
    if way == "save_params":
        model.save_params(path)
    else:
        model.save_parameters(path, deduplicate=way == "deduplicated")
    with reader.name.NameManager():
        loaded = two_inputs(reader, prefix="" if way == "save_params" else "other_")
    loaded.load_parameters(path)
    assert_alike(plain(loaded(*inputs(reader))), expected)


def test_an_export_runs_in_a_module_and_a_modules_checkpoint_in_a_block(tmp_path):
    net = ready(mx, convnet(mx))
    expected = net(nd.array(IMAGES)).asnumpy()
    net.export(tmp_path / "net")
    symbol, args, aux = mx.model.load_checkpoint(tmp_path / "net", 0)
    module = mx.mod.Module(mx.sym.SoftmaxOutput(symbol, name="softmax"))
    module.bind([("data", IMAGES.shape)], for_training=False)
    module.set_params(args, aux)
    probabilities = module.predict(IMAGES).asnumpy()
    assert_alike(probabilities, nd.array(expected).softmax().asnumpy())

    module.save_checkpoint(tmp_path / "module", 1)
    files = tmp_path / "module-symbol.json", "data", tmp_path / "module-0001.params"
    block = gluon.SymbolBlock.imports(*files, allow_missing=True)
    assert_alike(block(nd.array(IMAGES)).asnumpy(), probabilities)


@pytest.mark.parametrize("hybridize", [False, True])
def test_a_symbol_block_of_another_blocks_layers_trains_within_a_third(mxnet, hybridize):
    def run(mx):
        net, data = ready(mx, convnet(mx)), mx.sym.var("data")
        trunk = net(data).get_internals()["net_pool0_fwd_output"]
        model = mx.gluon.nn.HybridSequential()
        model.add(mx.gluon.SymbolBlock(trunk, data, net.collect_params()), mx.gluon.nn.Dense(2))
        model[1].initialize(mx.init.Constant(0.01))
        model.hybridize(hybridize)
        return one_pass(mx, model, [mx.nd.array(IMAGES)]), model[0].params[
            "net_conv0_weight"
        ] is net[0].weight

    on_both(mxnet, run)


def test_a_loss_head_in_a_symbol_block_starts_its_backward_pass(mxnet):
    def run(mx):
        data, label = mx.sym.var("data"), mx.sym.var("label")
        head = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(data, num_hidden=3, name="fc"), label)
        block = mx.gluon.SymbolBlock(head, [data, label])
        block.initialize(mx.init.Constant(0.1))
        return one_pass(mx, block, [mx.nd.array(normal(0, 2, 4)), mx.nd.array([0, 2])])

    on_both(mxnet, run)


def test_a_load_that_does_not_fit_changes_nothing(tmp_path):
    net = ready(mx, convnet(mx))
    before = plain(values(net))
    saved = {path: each.data() * 2 for path, each in net._collect_params_with_prefix().items()}
    for change, error, message in [
        ({"6.bias": nd.ones(5)}, ShapeError, r"net_dense1_bias' has shape \(4,\).*\(5,\)"),
        ({"6.bias": nd.ones(4, dtype="float64")}, ParameterError, "cast_dtype=True"),
        ({"7.bias": nd.ones(4)}, ParameterError, "'7.bias'.*ignore_extra=True"),
        ({"6.bias": None}, ParameterError, "no value for '6.bias'.*allow_missing=True"),
    ]:
        nd.save(tmp_path / "file", {k: v for k, v in (saved | change).items() if v is not None})
        with pytest.raises(error, match=message):
            net.load_parameters(tmp_path / "file")
        assert_alike(plain(values(net)), before, 0)


@pytest.mark.parametrize(("source", "dtype"), [("current", np.float32), ("saved", np.float64)])
def test_a_load_casts_one_way_or_the_other(tmp_path, source, dtype):
    wide, layer = nn.Dense(2, in_units=1, dtype="float64"), nn.Dense(2)
    wide.initialize()
    wide.save_parameters(tmp_path / "file")
    layer.load_parameters(tmp_path / "file", cast_dtype=True, dtype_source=source)
    assert layer.weight.data().dtype == layer.weight.grad().dtype == dtype


def test_running_statistics_are_saved_as_their_mean_over_contexts(mxnet, tmp_path):
    def run(mx):
        net = ready(mx, convnet(mx), [mx.cpu(0), mx.cpu(1)])
        train(mx, net, mx.gluon.Trainer(net.collect_params(), "sgd"))
        net.save_parameters(str(tmp_path / "file"))
        return mx.nd.load(str(tmp_path / "file"))

    on_both(mxnet, run)


def test_a_parameter_says_why_it_has_no_values_here():
    layer = nn.Dense(2)
    with pytest.raises(CallOrderError, match=r"call initialize\(\)"):
        layer(nd.ones((1, 3)))
    layer.initialize()
    with pytest.raises(gluon.DeferredInitializationError, match="first forward pass"):
        layer.weight.data()
    layer(nd.ones((1, 3)))
    with pytest.raises(DeviceError, match=r"is on \[cpu\(0\)\], and not on cpu\(1\)"):
        layer(nd.ones((1, 3), mx.cpu(1)))
    with pytest.warns(ModtrainWarning, match="force_reinit=True"):
        layer.weight.initialize()
    with pytest.raises(ShapeError, match="allow_deferred_init"):
        gluon.Parameter("open", shape=(0, 2)).initialize()
    with pytest.raises(UnsupportedError, match="sparse"):
        nn.Embedding(2, 2, sparse_grad=True)


@pytest.mark.parametrize("hybridize", [False, True])
def test_inputs_that_do_not_fit_are_named(hybridize):
    layer = nn.Dense(2, in_units=3)
    layer.initialize()
    layer.hybridize(hybridize)
    with pytest.raises(ShapeError, match=r"'weight' has shape \(2, 3\), but \(2, 4\)"):
        layer(nd.ones((1, 4)))
    with pytest.raises(TypeError, match="takes NDArrays or Symbols, but got a numpy.ndarray"):
        layer(np.ones((1, 3)))


def test_blocks_that_would_silently_not_train_are_reported():
    class Model(gluon.Block):
        def __init__(self):
            super().__init__()
            self.layers = [nn.Dense(1)]

    with pytest.warns(ModtrainWarning, match="Model.layers holds blocks that are not its children"):
        Model().collect_params()
    with pytest.raises(ValueError, match="use HybridSequential"):
        nn.HybridSequential().add(nn.Sequential())
    twins = nn.Sequential()
    twins.add(nn.Dense(1, prefix="same_"), nn.Dense(1, prefix="same_"))
    with pytest.raises(ParameterError, match="two parameters are called 'same_weight'"):
        twins.collect_params()


def test_hooks_see_each_call_until_they_are_detached():
    layer, seen = nn.Activation("relu"), []
    before = layer.register_forward_pre_hook(lambda block, given: seen.append(float(given[0])))
    with layer.register_forward_hook(lambda block, given, output: seen.append(float(output))):
        layer(nd.array([-1]))
    before.detach()
    layer(nd.array([-2]))
    assert seen == [-1, 0]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_trains_by_itself(clone):
    net = ready(mx, convnet(mx), [mx.cpu(0), mx.cpu(1)])
    net.hybridize()
    train(mx, net, gluon.Trainer(net.collect_params(), "sgd"))
    twin, before = clone(net), plain(values(net))
    found = train(mx, twin, gluon.Trainer(twin.collect_params(), "sgd"))
    assert_alike(plain(values(net)), before, 0)
    assert_alike(plain(found), plain(train(mx, net, gluon.Trainer(net.collect_params(), "sgd"))))


def test_cast_leaves_batch_norm_in_float32():
    net = ready(mx, convnet(mx))
    expected = net(nd.array(IMAGES)).asnumpy()
    net.cast("float16")
    net.hybridize()
    found = net(nd.array(IMAGES, dtype="float16"))
    assert (found.dtype, net[0].weight.data().dtype) == (np.float16, np.float16)
    assert net[1].gamma.data().dtype == np.float32
    np.testing.assert_allclose(found, expected, atol=0.01)


def test_summary_and_repr_list_the_layers(capsys):
    net = ready(mx, convnet(mx))
    net.hybridize()
    net.summary(nd.array(IMAGES))
    table = capsys.readouterr().out
    assert "net_conv0 (Conv2D)" in table
    assert "(12, 16, 4, 4)" in table
    assert "Total params: 2,556 (2,556 trained, 0 fixed)" in table
    assert "(5): Dense(256 -> 8, Activation(tanh))" in repr(net)


def test_to_torch_takes_a_block():
    net = ready(mx, convnet(mx))
    net[0].weight.grad_req = "null"
    model = mx.to_torch(net)
    assert_alike(model(torch.from_numpy(IMAGES)).detach().numpy(), net(nd.array(IMAGES)).asnumpy())
    assert set(model.state_dict()) == set(net.collect_params())
    assert [model.net_conv0_weight.requires_grad, model.net_dense0_weight.requires_grad] == [
        False,
        True,
    ]
