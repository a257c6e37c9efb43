"""Padding is not data."""

import numpy as np
import pytest

import modtrain as mx
from modtrain.errors import ModtrainWarning
from tests.models import (
    CLASSES,
    as_list,
    assert_same_weights,
    batch,
    convnet,
    mlp,
    mlp_by_hand,
    ready,
    samples,
    train,
    weights,
)

pytestmark = pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning")


@pytest.mark.parametrize("batch_size", [2, 8, 100, 2000])
def test_score_and_predict_count_each_sample_once_at_any_batch_size(engine, batch_size):
    data, label = samples(1003 if batch_size > 8 else 43)
    module, metric = ready(mlp(), (4, 6), 3, engine=engine), mx.metric.Accuracy()
    source = mx.io.NDArrayIter(data, label, batch_size)
    truth = mlp_by_hand(weights(module), data)
    assert module.score(source, metric) == [("accuracy", np.mean(truth.argmax(1) == label))]
    assert metric.num_inst == len(data)
    np.testing.assert_allclose(module.predict(source).asnumpy(), truth, atol=1e-6)


def test_fit_gives_the_weights_of_a_run_whose_last_batch_is_short(mxnet, engine):
    data, label = samples(20, (3, 8, 8))
    theirs = ready(convnet(mxnet, True), (8, 3, 8, 8), 2, mxnet)
    train(theirs, [batch(data[i : i + 8], label[i : i + 8], mxnet) for i in (0, 8, 16)])
    mxnet.nd.waitall()
    ours = ready(convnet(mx, True), (8, 3, 8, 8), 2, engine=engine)
    ours.fit(mx.io.NDArrayIter(data, label, 8), num_epoch=1)
    assert_same_weights(ours, theirs)


def test_a_batch_of_nothing_but_padding_takes_no_step():
    module = ready(mlp(), (4, 6), 2)
    module.fit([batch(*samples(4)), batch(*samples(4), pad=4)], num_epoch=1)
    assert module._optimizer.num_update == 1


def test_a_direct_forward_runs_the_padding(engine):
    module = ready(mlp(), (4, 6), 2, engine=engine)
    module.forward(batch(*samples(4), pad=3))
    assert module.get_outputs()[0].shape == (4, CLASSES)


def reshaped(shape):
    x = mx.sym.Reshape(mx.sym.Variable("data"), shape=shape, name="fixed")
    x = mx.sym.Activation(mx.sym.FullyConnected(x, num_hidden=8, name="fc1"), act_type="tanh")
    x = mx.sym.FullyConnected(x, num_hidden=CLASSES, name="fc2")
    return mx.sym.SoftmaxOutput(x, name="softmax")


@pytest.mark.parametrize("shape", [(4, -1), (4, 6)])
@pytest.mark.parametrize("source", ["padded", "short", "short lists"])
def test_a_hard_coded_batch_size_runs_padding_but_does_not_count_it(engine, shape, source):
    data, label = samples(11)
    batches = {
        "padded": mx.io.NDArrayIter(data, label, 8),
        "short": [(data[:8], label[:8]), (data[8:], label[8:])],
        "short lists": [as_list(data[:6], label[:6], [2, 4]), as_list(data[6:], label[6:], [4, 1])],
    }[source]
    module, metric = ready(reshaped(shape), (8, 6), 2, engine=engine), mx.metric.Accuracy()
    truth = mlp_by_hand(weights(module), data)
    with pytest.warns(ModtrainWarning, match="padding cannot be cut.*count in gradients") as said:
        np.testing.assert_allclose(module.predict(batches).asnumpy(), truth, atol=1e-6)
        assert module.score(batches, metric) == [("accuracy", np.mean(truth.argmax(1) == label))]
        module.fit(batches, eval_metric=metric, num_epoch=1)
    assert (metric.num_inst, len(said)) == (11, 1)


def test_a_reshape_that_would_mix_rows_without_any_error_is_found(engine):
    symbol = mx.sym.softmax(mx.sym.Reshape(mx.sym.Variable("data"), shape=(4, -1), name="fixed"))
    module = mx.mod.Module(symbol, label_names=None, engine=engine)
    module.bind([("data", (4, 6))], for_training=False)
    module.init_params()
    data = samples(6)[0]
    with pytest.warns(ModtrainWarning, match="padding cannot be cut.*batch size"):
        found = module.predict(mx.io.NDArrayIter(data, batch_size=4)).asnumpy()
    np.testing.assert_allclose(found, np.exp(data) / np.exp(data).sum(1, keepdims=True), atol=1e-6)


def test_a_custom_operator_sees_the_padding_but_the_metric_does_not(mxnet):
    rows_seen = []

    class Copy(mxnet.operator.CustomOp):
        def forward(self, is_train, req, in_data, out_data, aux):
            rows_seen.append(in_data[0].shape[0])
            self.assign(out_data[0], req[0], in_data[0])

    @mxnet.operator.register("copy_for_test")
    class CopyProp(mxnet.operator.CustomOpProp):
        def create_operator(self, ctx, shapes, dtypes):
            return Copy()

    x = mxnet.sym.Custom(mxnet.sym.Variable("data"), op_type="copy_for_test", name="mine")
    module, metric = ready(mxnet.sym.SoftmaxOutput(x, name="softmax"), (4, 6)), mx.metric.Accuracy()
    with pytest.warns(ModtrainWarning, match="'mine' is a Custom operator"):
        module.score(mx.io.NDArrayIter(*samples(6), 4), metric)
    assert (rows_seen, metric.num_inst) == ([4, 4], 6)
