"""Every kind of batch gives the result of the same rows as one batch on one device."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import modtrain as mx
from modtrain.errors import LabelError, ShapeError
from modtrain.parallel.executor_cache import SHAPES_PER_DEVICE
from tests import gpus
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
    tagger,
    train,
    weights,
)

DATA, LABEL = samples(10)

KINDS = {
    "list": lambda x, y: as_list(x, y, [5, 5]),
    "tuple": lambda x, y: tuple(as_list(x, y, [5, 5])),
    "uneven list": lambda x, y: as_list(x, y, [9, 1]),
    "first shard empty": lambda x, y: as_list(x, y, [0, 10]),
    "last shard empty": lambda x, y: as_list(x, y, [10, 0]),
    "dict": lambda x, y: {"softmax_label": y, "data": x, "id": np.arange(10)},
    "dict of aliases": lambda x, y: {"images": torch.from_numpy(x), "labels": y},
    "list of dicts": lambda x, y: [{"data": x[s], "label": y[s]} for s in (np.s_[:3], np.s_[3:])],
    "arrays": lambda x, y: [torch.from_numpy(x), torch.from_numpy(y).long()],
    "namedtuple": lambda x, y: namedtuple("Batch", "data label")([x], [y]),
    "float64, reversed in memory": lambda x, y: (x[::-1].astype(np.float64)[::-1], y),
    "integer column of labels": lambda x, y: mx.io.DataBatch([x], [y.astype(np.int32)[:, None]]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_batch_trains_scores_and_predicts_alike(engine, kind):
    expected = train(ready(mlp(), (10, 6)), [batch(DATA, LABEL)] * 3)
    module = mx.mod.Module(mlp(), context=[mx.cpu(0), mx.cpu(1)], engine=engine)
    source = [KINDS[kind](DATA, LABEL)]
    module.fit(
        source,
        num_epoch=3,
        arg_params=ready(mlp(), (10, 6)).get_params()[0],
        optimizer_params={"learning_rate": 0.1, "momentum": 0.9, "wd": 0.01},
    )
    assert_same_weights(module, expected)
    truth = mlp_by_hand(weights(expected), DATA)
    np.testing.assert_allclose(module.predict(source).asnumpy(), truth, atol=1e-5)
    assert module.score(source, "acc") == [("accuracy", np.mean(truth.argmax(1) == LABEL))]


@settings(
    max_examples=40,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    shards=st.lists(st.tuples(st.integers(0, 4), st.integers(0, 2)), min_size=1, max_size=4).filter(
        lambda shards: any(real for real, _ in shards)
    ),
    time_major=st.booleans(),
    pre_sliced=st.booleans(),
)
def test_rows_devices_layout_and_padding_never_change_the_result(
    engine, shards, time_major, pre_sliced
):
    axis, layout, steps = (1, "TN", 3) if time_major else (0, "NT", 3)
    rows, pads = map(sum, zip(*shards, strict=True))
    rng = np.random.default_rng(rows)
    data = rng.standard_normal((rows, steps, 6), dtype=np.float32)
    label = rng.integers(CLASSES, size=(rows, steps)).astype(np.float32)

    def part(start, real, pad):
        # Filler that would show, if it were ever counted.
        x = np.concatenate([data[start : start + real], np.full((pad, steps, 6), 9, np.float32)])
        y = np.concatenate([label[start : start + real], np.zeros((pad, steps), np.float32)])
        return batch(x.swapaxes(0, axis), y.swapaxes(0, axis), pad=pad)

    def module(devices, **options):
        shape = (steps, 8) if time_major else (8, steps)
        labels = [mx.io.DataDesc("softmax_label", shape, layout=layout)]
        desc = mx.io.DataDesc("data", (*shape, 6), layout=layout + "C")
        return ready(tagger(), desc, devices, labels=labels, **options)

    starts = np.cumsum([0] + [real for real, _ in shards])
    given_batch = (
        [part(start, *shard) for start, shard in zip(starts, shards, strict=False)]
        if pre_sliced
        else part(0, rows, pads)
    )
    found, expected = module(len(shards), engine=engine), module(1)

    params = weights(expected)
    scores = data.swapaxes(0, axis).reshape(-1, 6) @ params["fc_weight"].T + params["fc_bias"]
    truth = np.exp(scores) / np.exp(scores).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(found.predict([given_batch]).asnumpy(), truth, atol=1e-5)

    hits = truth.argmax(1) == label.swapaxes(0, axis).ravel()
    by_user = mx.metric.np(lambda y, p: ((p.argmax(1) == y.ravel()).sum(), y.size))
    for metric in (mx.metric.Accuracy(), by_user):
        found.score([given_batch], metric)
        assert (metric.sum_metric, metric.num_inst) == (hits.sum(), hits.size)
        metric.reset()
        found.forward(given_batch, is_train=False)
        labels = [each.label for each in given_batch] if pre_sliced else given_batch.label
        found.update_metric(metric, labels, pre_sliced)
        assert (metric.sum_metric, metric.num_inst) == (hits.sum(), hits.size)

    found.fit([given_batch], num_epoch=2)
    assert_same_weights(found, train(expected, [part(0, rows, 0)] * 2))


@pytest.mark.parametrize(
    ("rows", "workload", "expected"),
    [
        (10, None, [3, 3, 2, 2]),
        (2, None, [1, 1, 0, 0]),
        (12, [3, 1, 1, 1], [6, 2, 2, 2]),
        (7, [0, 0.5, 0.25, 0.25], [0, 3, 2, 2]),
    ],
)
def test_rows_are_shared_by_workload(engine, rows, workload, expected):
    module = ready(mlp(), (rows, 6), 4, work_load_list=workload, engine=engine)
    data, label = samples(rows)
    module.forward(batch(data, label))
    (outputs,) = module.get_outputs(merge_multi_context=False)
    assert [output.shape for output in outputs] == [(count, CLASSES) for count in expected]
    assert [output.context for output in outputs] == [gpus.context(i) for i in range(4)]
    truth = mlp_by_hand(weights(module), data)
    np.testing.assert_allclose(np.concatenate([o.asnumpy() for o in outputs]), truth, atol=1e-6)


def test_a_list_is_never_cut_again(engine):
    module = ready(mlp(), (10, 6), 2, work_load_list=[4, 1], engine=engine)
    module.forward(as_list(DATA, LABEL, [3, 7]))
    assert [output.shape[0] for output in module.get_outputs(False)[0]] == [3, 7]


def test_time_major_outputs_are_joined_along_their_own_batch_axis(engine):
    symbol = mx.sym.FullyConnected(mx.sym.Variable("data"), num_hidden=2, flatten=False, name="fc")
    module = mx.mod.Module(symbol, label_names=None, context=[mx.cpu(0), mx.cpu(1)], engine=engine)
    module.bind([mx.io.DataDesc("data", (3, 4, 6), layout="TNC")], for_training=False)
    module.init_params(mx.init.Normal(1))
    data = samples(3, (7, 6))[0]
    source = [[batch(data[:, :2]), batch(data[:, 2:4])], [batch(data[:, 4:6]), batch(data[:, 6:])]]
    truth = data @ weights(module)["fc_weight"].T
    np.testing.assert_allclose(module.predict(source).asnumpy(), truth, atol=1e-5)


def test_a_device_without_rows_is_updated_but_keeps_its_statistics(engine):
    module = ready(convnet(batch_norm=True), (4, 3, 8, 8), 3, engine=engine)
    train(module, [as_list(*samples(4, (3, 8, 8)), [2, 1, 1])])
    means = module._exec_group.aux_arrays[0]
    before = [mean.asnumpy() for mean in means]
    train(module, [as_list(*samples(4, (3, 8, 8), seed=1), [3, 0, 1])])
    moved = [
        not np.array_equal(mean.asnumpy(), old) for mean, old in zip(means, before, strict=True)
    ]
    assert moved == [True, False, True]
    for first, *others in module._exec_group.param_arrays:
        for other in others:
            np.testing.assert_array_equal(other.asnumpy(), first.asnumpy())


def test_new_batch_and_image_sizes_keep_parameters_and_optimizer_state(mxnet, engine):
    steps = [samples(rows, (3, size, size)) for rows, size in [(8, 8), (4, 10), (12, 7), (8, 8)]]
    theirs = ready(convnet(mxnet), (8, 3, 8, 8), 1, mxnet)
    train(theirs, [batch(*step, mxnet) for step in steps])
    ours = ready(convnet(), (8, 3, 8, 8), 2, engine=engine)
    train(ours, [as_list(x, y, [len(x) // 2] * 2) for x, y in steps])
    assert_same_weights(ours, theirs)
    assert ours._optimizer.rescale_grad == 1 / 8


def test_bound_shapes_are_cached_up_to_a_limit(engine):
    module = ready(mlp(), (1, 6), engine=engine)

    def executor_for(rows):
        module.forward(batch(*samples(rows)))
        return module._exec_group.execs[0]

    first, second = executor_for(1), executor_for(2)
    for rows in range(3, SHAPES_PER_DEVICE + 3):
        assert executor_for(1) is first
        executor_for(rows)
    assert executor_for(2) is not second


def test_a_batch_that_is_changed_in_place_is_read_afresh():
    module, reused = ready(mlp(), (10, 6), devices=2), batch(DATA, LABEL)
    values = weights(module)

    def assert_counts(data, label, real):
        module.forward(reused, is_train=True)
        truth = mlp_by_hand(values, data)
        np.testing.assert_allclose(module.get_outputs()[0].asnumpy(), truth, atol=1e-6)
        module.update_metric(metric := mx.metric.Accuracy(), reused.label)
        assert (metric.sum_metric, metric.num_inst) == (
            sum((truth.argmax(1) == label)[:real]),
            real,
        )

    assert_counts(DATA, LABEL, 10)
    reused.data[0][:] = -DATA
    assert_counts(-DATA, LABEL, 10)
    reused.pad = 6
    assert_counts(-DATA, LABEL, 4)
    reused.data[0], reused.label[0] = DATA[:7], LABEL[:7].copy()
    assert_counts(DATA[:7], LABEL[:7], 1)
    reused.label[0][0] = CLASSES
    with pytest.raises(LabelError, match=f"holds the label {CLASSES}"):
        module.forward(reused, is_train=True)
    reused.label = None
    with pytest.raises(LabelError, match="training needs the labels"):
        module.forward_backward(reused)


def test_a_batch_that_names_its_arrays_may_give_them_in_any_order(engine):
    symbol = mx.sym.Variable("a") - mx.sym.Variable("b")
    module = mx.mod.Module(symbol, ["a", "b"], None, engine=engine)
    module.bind([("a", (2, 1)), ("b", (2, 1))], for_training=False)
    module.init_params()
    arrays = [np.ones((2, 1)), np.full((2, 1), 5)]
    module.forward(mx.io.DataBatch(arrays, provide_data=[("b", (2, 1)), ("a", (2, 1))]))
    assert module.get_outputs()[0].asnumpy().tolist() == [[4], [4]]


def test_an_input_without_a_batch_axis_goes_whole_to_every_device(engine):
    symbol = mx.sym.broadcast_mul(mx.sym.Variable("data"), mx.sym.Variable("scale"))
    module = mx.mod.Module(
        symbol, ["data", "scale"], None, context=[mx.cpu(0), mx.cpu(1)], engine=engine
    )
    shapes = [("data", (10, 6)), mx.io.DataDesc("scale", (1, 6), layout="HW")]
    module.bind(shapes, inputs_need_grad=True)
    module.init_params()
    module.forward(mx.io.DataBatch([DATA, DATA[:1]]))
    module.backward([np.ones((10, 6))])
    np.testing.assert_allclose(module.get_outputs()[0].asnumpy(), DATA * DATA[:1])
    np.testing.assert_allclose(module.get_input_grads()[1].asnumpy()[0], DATA.sum(0), atol=1e-5)


def test_a_buffer_may_be_reused_between_forward_and_backward(engine):
    expected = train(ready(mlp(), (10, 6), engine=engine), [batch(DATA, LABEL)])
    module, reused = ready(mlp(), (10, 6), engine=engine), batch(DATA, LABEL)
    module.forward(reused)
    reused.data[0][:] = 0
    reused.label[0][:] = 0
    module.backward()
    module.update()
    assert_same_weights(module, expected, 0)


def test_soft_dense_and_ignored_labels_are_valid(mxnet, engine):
    soft = np.random.default_rng(0).dirichlet(np.ones(CLASSES), 8).astype(np.float32)
    dense = np.random.default_rng(0).choice([0, 1, 2, 255], (8, 5, 5))

    def pixels(lib):
        x = lib.sym.Convolution(lib.sym.Variable("data"), kernel=(1, 1), num_filter=3, name="conv")
        options = {"multi_output": True, "use_ignore": True, "ignore_label": 255}
        return lib.sym.SoftmaxOutput(x, name="softmax", **options)

    for network, shape, label in ((mlp, (6,), soft), (pixels, (2, 5, 5), dense)):
        data = samples(8, shape)[0]
        found, expected = (
            ready(network(lib), data.shape, 2, lib, labels=[("softmax_label", label.shape)], **how)
            for lib, how in ((mx, {"engine": engine}), (mxnet, {}))
        )
        found.fit([batch(data, label)], num_epoch=2)
        assert_same_weights(found, train(expected, [batch(data, label, mxnet)] * 2))


GOOD = batch(DATA[:5], LABEL[:5])
BAD_BATCHES = {
    "too many batches": ([GOOD] * 3, ShapeError, r"3 batches for 2 device"),
    "too few batches": ([GOOD], ShapeError, r"1 batches for 2 device"),
    "an empty list": ([], ShapeError, "empty list"),
    "no rows": (as_list(DATA[:0], LABEL[:0], [0, 0]), ShapeError, "no rows"),
    "shards that disagree": (
        [GOOD, batch(DATA[:5, :4], LABEL[:5])],
        ShapeError,
        r"'data' on .pu\(1\) has shape \(5, 4\), but .pu\(0\) has \(5, 6\)",
    ),
    "another width": (
        batch(DATA[:, :4], LABEL),
        ShapeError,
        r"'data' on .pu\(0\) has shape \(5, 4\) \(bound as \(5, 6\)\).*'fc1_weight'",
    ),
    "too few labels": (
        [GOOD, batch(DATA[:5], LABEL[:4])],
        ShapeError,
        r"'softmax_label' on .pu\(1\) has shape \(4,\).*5 rows",
    ),
    "labels of another width": (
        batch(DATA, np.zeros((10, 3))),
        ShapeError,
        r"'softmax_label' on .pu\(0\) has shape \(5, 3\)",
    ),
    "labels on one device only": ([GOOD, batch(DATA[:5])], ShapeError, r".pu\(1\) has the inputs"),
    "two data arrays": (mx.io.DataBatch([DATA, DATA], [LABEL]), ShapeError, r"\['data'\].*2 array"),
    "too much padding": (batch(DATA, LABEL, pad=11), ShapeError, "pad=11"),
    "unknown keys": (
        {"x": DATA, "y": LABEL},
        ShapeError,
        r"\['x', 'y'\].*\['data', 'softmax_label'\]",
    ),
    "a label too large": (
        [GOOD, batch(DATA[:2], [0, CLASSES])],
        LabelError,
        r"on .pu\(1\) holds the label 4.*0 to 3",
    ),
    "a negative label": (batch(DATA, -LABEL), LabelError, "label -3"),
    "a label that is NaN": (batch(DATA, LABEL * np.nan), LabelError, "label nan"),
    "text": ("data.rec", TypeError, "expected a batch.*str"),
    "arrays of text": (mx.io.DataBatch([DATA.astype(str)], [LABEL]), TypeError, "numbers"),
}


def test_fit_names_a_batch_whose_labels_are_missing(engine):
    module = ready(mlp(), (10, 6), 2, engine=engine)
    with pytest.raises(ShapeError, match=r"\['data', 'y'\]"):
        module.fit([{"data": DATA, "y": LABEL}], num_epoch=1)
    with pytest.raises(LabelError, match="needs the labels.*softmax_label"):
        module.forward_backward(batch(DATA))


@pytest.mark.parametrize("case", BAD_BATCHES)
def test_a_bad_batch_is_named_and_changes_nothing(engine, case):
    bad, error, message = BAD_BATCHES[case]
    expected = train(ready(mlp(), (10, 6), 2, engine=engine), [batch(DATA, LABEL)])
    module = ready(mlp(), (10, 6), 2, engine=engine)
    module.forward(batch(DATA, LABEL))
    with pytest.raises(error, match=message):
        module.forward(bad)
    module.backward()
    module.update()
    assert_same_weights(module, expected, 0)


@pytest.mark.parametrize("label", [CLASSES, -1])
@pytest.mark.parametrize("metric", ["acc", "ce", "loss"])
def test_score_refuses_a_label_out_of_range(engine, metric, label):
    module = ready(mlp(), (10, 6), 2, engine=engine)
    with pytest.raises(LabelError, match=f"label {label}.*0 to 3"):
        module.score([batch(DATA[:2], [0, label])], metric)


def test_labels_for_a_metric_must_match_the_last_forward_pass():
    module, metric = ready(mlp(), (10, 6), 2), mx.metric.Accuracy()
    module.forward(as_list(DATA, LABEL, [6, 4]))
    with pytest.raises(ShapeError, match=r"on .pu\(0\) has shape \(5,\).*ran 6 rows"):
        module.update_metric(metric, [[LABEL[:5]], [LABEL[5:]]], pre_sliced=True)
    with pytest.raises(ShapeError, match="1 lists of labels for 2 device"):
        module.update_metric(metric, [[LABEL]], pre_sliced=True)
    with pytest.raises(TypeError, match="pre_sliced=True"):
        module.update_metric(metric, [[LABEL[:6]], [LABEL[6:]]])
    module.update_metric(metric, [LABEL])
    assert metric.num_inst == 10
