"""`fit`, `score` and `predict` on two devices, fed by our iterators and by DALI's own."""

import numpy as np
import pytest

import modtrain as mx
from tests.dali.sources import external, plugin_iterator, readers
from tests.records import picture

SAMPLES, SHARD_BATCH = 13, 3  # Shards of 6 and 7 rows: the last batch has 0 and 1.


@pytest.fixture(params=["modtrain", "pytorch", pytest.param("mxnet", marks=pytest.mark.mxnet)])
def iterator(request, records):
    def make(policy):
        on_cpu = request.param != "modtrain"  # DALI's own plugins cannot drive a simulated GPU.
        pipelines = readers(records(SAMPLES), 2, SHARD_BATCH, stick_to_shard=True, on_cpu=on_cpu)
        arguments = {"reader_name": "Reader", "last_batch_policy": mx.dali.LastBatchPolicy[policy]}
        if request.param == "modtrain":
            return mx.dali.DALIClassificationIterator(pipelines, **arguments)
        return plugin_iterator(request.param, pipelines, **arguments)

    return make


def softmax(scores):
    powers = np.exp(scores - scores.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


@pytest.mark.parametrize("policy", ["PARTIAL", "FILL"])
def test_each_sample_is_trained_on_scored_and_predicted_once(iterator, engine, policy):
    steps = [[0, 1, 2, 6, 7, 8], [3, 4, 5, 9, 10, 11], [12]]
    pixels = np.stack([picture(number)[..., ::-1].ravel() for number in range(SAMPLES)]) / 255
    weight = np.zeros((SAMPLES, pixels.shape[1]))
    for rows in steps * 2:
        error = softmax(pixels[rows] @ weight.T) - np.eye(SAMPLES)[rows]
        weight -= 0.1 * error.T @ pixels[rows] / (2 * SHARD_BATCH)
    expected = softmax(pixels @ weight.T)

    net = mx.sym.Cast(mx.sym.var("data"), dtype="float32") / 255
    net = mx.sym.FullyConnected(net, num_hidden=SAMPLES, no_bias=True, name="fc")
    net = mx.sym.SoftmaxOutput(net, name="softmax")
    module = mx.mod.Module(net, context=[mx.cpu(0), mx.cpu(1)], engine=engine)
    data = iterator(policy)
    module.fit(
        data,
        eval_data=data,
        num_epoch=2,
        initializer=mx.init.Zero(),
        optimizer_params={"learning_rate": 0.1},
    )
    np.testing.assert_allclose(module.get_params()[0]["fc_weight"].asnumpy(), weight, atol=1e-5)

    metric = mx.metric.CrossEntropy()
    module.score(data, metric, num_batch=1)
    assert metric.num_inst == 2 * SHARD_BATCH
    [(_, loss)] = module.score(data, metric)
    assert metric.num_inst == SAMPLES
    assert loss == pytest.approx(-np.log(expected.diagonal()).mean(), abs=1e-5)

    order = [number for rows in steps for number in rows]
    np.testing.assert_allclose(module.predict(data).asnumpy(), expected[order], atol=1e-5)


def linear_module(engine, devices):
    net = mx.sym.Cast(mx.sym.var("data"), dtype="float32") / 255
    net = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(net, num_hidden=SAMPLES), name="softmax")
    return mx.mod.Module(net, context=[mx.cpu(i) for i in range(devices)], engine=engine)


def test_sources_that_end_at_different_times_lose_no_sample(dali, engine):
    pipelines = [external([[0]], 3), external([[1, 2], [3, 4, 5], [6]], 3)]
    data = mx.dali.DALIClassificationIterator(pipelines)
    module, metric = linear_module(engine, 2), mx.metric.Accuracy()
    module.fit(data, eval_metric=metric, num_epoch=2)
    module.score(data, metric)
    assert metric.num_inst == len(module.predict(data).asnumpy()) == 7


def test_a_worker_whose_last_batch_has_no_rows_at_all_goes_on(records, engine):
    pipelines = readers(records(SAMPLES), 2, SHARD_BATCH, stick_to_shard=True)
    data = mx.dali.DALIClassificationIterator(pipelines[0], reader_name="Reader")
    module, metric = linear_module(engine, 1), mx.metric.Accuracy()
    module.fit(data, num_epoch=2)
    module.score(data, metric)
    assert metric.num_inst == len(module.predict(data).asnumpy()) == 6
