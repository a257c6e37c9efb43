import numpy as np
import pytest

import modtrain as mx
from modtrain.errors import FormatError, ParameterError, UnsupportedError
from tests.models import assert_same_weights, batch, convnet, mlp, ready, samples, train, weights

IMAGES, LABEL = samples(6, (3, 8, 8))


@pytest.fixture
def prefix(tmp_path):
    return str(tmp_path / "net")


def trained(lib=mx, **options):
    module = ready(convnet(lib, batch_norm=True), IMAGES.shape, 2, lib, **options)
    return train(module, [batch(IMAGES, LABEL, lib)] * 3)


def predictions(lib, prefix, epoch, data, **options):
    module = lib.mod.Module.load(prefix, epoch, **options)
    module.bind([("data", data.shape)], [("softmax_label", data.shape[:1])], for_training=False)
    return module.predict(lib.io.NDArrayIter(data, batch_size=len(data))).asnumpy()


def test_our_checkpoint_predicts_the_same_in_mxnet(mxnet, engine, prefix):
    module = trained(engine=engine)
    module.save_checkpoint(prefix, 3)
    # As `fit` does after each epoch. Until then, each device has BatchNorm statistics of its own.
    module.set_params(*module.get_params())
    expected = module.predict(IMAGES).asnumpy()
    np.testing.assert_allclose(predictions(mxnet, prefix, 3, IMAGES), expected, atol=1e-6)


def test_mxnets_checkpoint_predicts_the_same_here(mxnet, engine, prefix):
    trained(mxnet).save_checkpoint(prefix, 3)
    found = predictions(mx, prefix, 3, IMAGES, engine=engine)
    np.testing.assert_allclose(found, predictions(mxnet, prefix, 3, IMAGES), atol=1e-6)


def test_a_lenet_that_someone_else_saved_predicts_as_in_mxnet(mxnet, engine, corpus):
    prefix, data = str(corpus / "lenet"), np.abs(samples(9, (1, 28, 28))[0]).clip(0, 1)
    found = predictions(mx, prefix, 10, data, engine=engine, context=[mx.cpu(0), mx.cpu(1)])
    np.testing.assert_allclose(found, predictions(mxnet, prefix, 10, data), atol=1e-5)


def test_a_checkpoint_with_an_operator_that_we_lack_opens_on_mxnet(mxnet, prefix):
    x = mxnet.sym.FullyConnected(mxnet.sym.Variable("data"), num_hidden=4, name="fc")
    x = mxnet.sym.SoftmaxOutput(mxnet.sym.IdentityAttachKLSparseReg(x), name="softmax")
    ready(x, IMAGES.shape, 1, mxnet, bind={"for_training": False}, optimizer=None).save_checkpoint(
        prefix, 1
    )
    found = predictions(mx, prefix, 1, IMAGES, engine="mxnet")
    np.testing.assert_allclose(found, predictions(mxnet, prefix, 1, IMAGES), atol=1e-5)
    with pytest.raises(UnsupportedError, match="IdentityAttachKL"):
        mx.mod.Module.load(prefix, 1)


def test_every_way_of_saving_gives_the_weights_back(prefix, tmp_path):
    module = trained()
    module.save_checkpoint(prefix, 1)
    assert_same_weights(mx.mod.Module.load(prefix, 1), module, 0)

    symbol, args, aux = mx.model.load_checkpoint(prefix, 1)
    mx.model.save_checkpoint(tmp_path / "again", 12345, symbol, args, aux)
    assert_same_weights(mx.mod.Module.load(tmp_path / "again", 12345), module, 0)

    module.save_params(tmp_path / "only.params")
    other = ready(f"{prefix}-symbol.json", IMAGES.shape)
    other.load_params(tmp_path / "only.params")
    assert_same_weights(other, module, 0)


def test_do_checkpoint_saves_every_period(prefix, tmp_path):
    module = ready(convnet(), IMAGES.shape)
    save = mx.callback.do_checkpoint(prefix, period=2)
    module.fit([batch(IMAGES, LABEL)], num_epoch=4, epoch_end_callback=save)
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == ["net-0002.params", "net-0004.params", "net-symbol.json"]
    assert_same_weights(mx.mod.Module.load(prefix, 4), module, 0)


def test_a_missing_epoch_lists_those_that_exist(prefix):
    with pytest.raises(FileNotFoundError, match="none with that prefix"):
        mx.model.load_checkpoint(prefix, 7)
    module = trained()
    for name, epoch in ((prefix, 2), (prefix, 10), (f"{prefix}-large", 5)):
        module.save_checkpoint(name, epoch)
    for load in (mx.model.load_checkpoint, mx.mod.Module.load):
        with pytest.raises(FileNotFoundError, match=r"net-0007.params.*\[2, 10\]"):
            load(prefix, 7)


def test_a_save_that_fails_leaves_the_old_checkpoint_whole(prefix, tmp_path):
    trained().save_checkpoint(prefix, 1)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(TypeError):
        mx.model.save_checkpoint(prefix, 1, mlp(), {"a": mx.nd.ones(3), "b": "text"}, {})
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_truncated_or_foreign_file_is_named_and_changes_nothing(tmp_path):
    module, path = trained(), tmp_path / "net.params"
    module.save_params(path)
    whole, before = path.read_bytes(), weights(train(module, [batch(IMAGES, LABEL)]))
    writers = [
        lambda: path.write_bytes(whole[: len(whole) // 2]),
        lambda: path.write_bytes(b"PK\x03\x04" + bytes(100)),
        lambda: mx.nd.save(path, [mx.nd.ones(2)]),
        lambda: mx.nd.save(path, {"conv1_weight": mx.nd.ones(2)}),
    ]
    for write in writers:
        write()
        with pytest.raises(FormatError, match="net.params"):
            module.load_params(path)
    assert_same_weights(module, before, 0)


def test_parameters_of_another_network_are_refused_at_bind(prefix):
    mx.model.save_checkpoint(prefix, 0, mlp(), *trained().get_params())
    module = mx.mod.Module.load(prefix, 0)
    with pytest.raises(ParameterError, match="fc1_weight"):
        module.bind([("data", (2, 6))], for_training=False)
    assert not module.binded
