"""Built-in metrics against MXNet and scikit-learn."""

import copy
import math

import numpy as np
import pytest
import torch
from sklearn import metrics as sklearn

import modtrain as mx
from modtrain.errors import LabelError, ShapeError
from modtrain.metric.base import registry
from modtrain.metric.labels import RangeCheck
from modtrain.metric.shards import update_from_shards
from tests import gpus

ROWS = 23


def probabilities(random, *shape):
    scores = np.exp(2 * random.randn(*shape))
    return (scores / scores.sum(1, keepdims=True)).astype("float32")


def classes(count):
    return lambda r: (r.randint(count, size=ROWS).astype("float32"), probabilities(r, ROWS, count))


def numbers(random):
    label = random.randn(ROWS, random.randint(1, 4)).astype("float32")
    return label, label + random.randn(*label.shape).astype("float32")


CASES = [
    ("acc", {}, classes(5)),
    ("top_k_accuracy", {"top_k": 2}, classes(5)),
    ("top_k_acc", {"top_k": 5}, classes(5)),
    ("ce", {}, classes(5)),
    ("nll_loss", {"eps": 0.01}, classes(5)),
    ("perplexity", {"ignore_label": None}, classes(5)),
    ("perplexity", {"ignore_label": 0}, classes(5)),
    ("f1", {}, classes(2)),
    ("f1", {"average": "micro"}, classes(2)),
    ("mcc", {}, classes(2)),
    ("pearsonr", {}, numbers),
    ("pearsonr", {"average": "micro"}, numbers),
    ("mse", {}, numbers),
    ("rmse", {}, numbers),
    ("mae", {}, numbers),
    ("loss", {}, numbers),
    ("torch", {}, numbers),
    ("caffe", {}, numbers),
    ("pcc", {}, classes(5)),
]
every_metric = pytest.mark.parametrize(("name", "arguments", "data"), CASES)


def value(metric, label, pred):
    metric = mx.metric.create(metric)
    metric.update([np.asarray(label)], [torch.as_tensor(np.asarray(pred), device=gpus.device())])
    return metric.get()[1]


def feed(metric, pairs, cuts, devices, place=lambda tensor, d: tensor.to(gpus.device(d))):
    """Cut the rows at `cuts`, and give `devices` pieces at a time as one batch."""
    pieces = np.split(np.arange(ROWS), cuts)
    for start in range(0, len(pieces), devices):
        labels, outputs = (
            [
                {f"a{n}": place(torch.from_numpy(p[side][rows]), d) for n, p in enumerate(pairs)}
                for d, rows in enumerate(pieces[start : start + devices])
            ]
            for side in range(2)
        )
        update_from_shards(metric, labels, outputs, merged=None)


@every_metric
@pytest.mark.parametrize("outputs", [1, 2])
def test_any_split_gives_mxnets_value_for_the_whole_pass(mxnet, name, arguments, data, outputs):
    random = np.random.RandomState(0)
    pairs = [data(random) for _ in range(outputs)]
    theirs = mxnet.metric.create(name, **arguments)
    theirs.update(*([mxnet.nd.array(pair[side]) for pair in pairs] for side in range(2)))
    expected = pytest.approx(theirs.get()[1], rel=1e-5)

    for devices in (1, 2, 4):
        ours = mx.metric.create(name, **arguments)
        feed(ours, pairs, np.sort(random.randint(ROWS, size=3 * devices)), devices)
        assert ours.get() == ours.get_global() == (theirs.name, expected)
    if "average" not in arguments:
        assert ours.num_inst == theirs.num_inst
        assert ours.sum_metric == pytest.approx(theirs.sum_metric, rel=1e-5)


@every_metric
def test_a_modules_score_is_mxnets_for_one_whole_batch(mxnet, name, arguments, data):
    label, pred = data(np.random.RandomState(0))

    def score(library, batch_size, devices):
        head = library.sym.LinearRegressionOutput if data is numbers else library.sym.SoftmaxOutput
        symbol = head(library.sym.Variable("data"), name="softmax")
        batches = library.io.NDArrayIter(pred, label, batch_size)
        module = library.mod.Module(symbol, context=[library.cpu(i) for i in range(devices)])
        module.bind(batches.provide_data, batches.provide_label, for_training=False)
        module.init_params()
        return dict(module.score(batches, library.metric.create(name, **arguments)))

    assert score(mx, 5, 2) == pytest.approx(score(mxnet, ROWS, 1), rel=1e-5)


def test_every_name_that_mxnet_registers_is_ours_too(mxnet):
    for name, kind in mxnet.registry.get_registry(mxnet.metric.EvalMetric).items():
        if kind.__module__ == "mxnet.metric":
            assert registry.classes[name] is getattr(mx.metric, kind.__name__)


@pytest.mark.parametrize(
    ("metric", "data", "oracle"),
    [
        ("acc", classes(3), lambda y, p: sklearn.accuracy_score(y, p.argmax(1))),
        ('["top_k_acc", {"top_k": 2}]', classes(3), sklearn.top_k_accuracy_score),
        ("ce", classes(3), sklearn.log_loss),
        ("f1", classes(2), lambda y, p: sklearn.f1_score(y, p.argmax(1))),
        ("mcc", classes(2), lambda y, p: sklearn.matthews_corrcoef(y, p.argmax(1))),
        ("pcc", classes(4), lambda y, p: sklearn.matthews_corrcoef(y, p.argmax(1))),
        ("mse", numbers, sklearn.mean_squared_error),
        ("rmse", numbers, lambda y, p: math.sqrt(sklearn.mean_squared_error(y, p))),
        ("mae", numbers, sklearn.mean_absolute_error),
        ("pearsonr", numbers, lambda y, p: np.corrcoef(y.ravel(), p.ravel())[0, 1]),
    ],
)
def test_values_are_scikit_learns_across_local_resets(metric, data, oracle):
    label, pred = data(np.random.RandomState(1))
    metric = mx.metric.create(metric)
    metric.update(label[:4], pred[:4])
    metric.reset_local()
    metric.update(label[4:], pred[4:])
    assert metric.get()[1] == pytest.approx(oracle(label[4:], pred[4:]), rel=1e-5)
    assert metric.get_global()[1] == pytest.approx(oracle(label, pred), rel=1e-5)
    metric.reset()
    assert math.isnan(metric.get()[1]) and math.isnan(metric.get_global()[1])


@every_metric
def test_a_config_or_a_copy_makes_the_same_metric(name, arguments, data):
    pairs = [data(np.random.RandomState(seed)) for seed in range(2)]
    first = mx.metric.create(name, **arguments)
    all_three = first, mx.metric.create(**first.get_config()), copy.deepcopy(first)
    for metric in all_three:
        feed(metric, pairs, [], 1)
    assert len({metric.get() for metric in all_three}) == 1


@every_metric
def test_inputs_are_neither_changed_nor_kept(name, arguments, data):
    label, pred = (a.astype("float64") for a in data(np.random.RandomState(0)))
    before = label.copy(), pred.copy()
    metric = mx.metric.create(name, **arguments)
    metric.update([label], [pred])
    np.testing.assert_equal((label, pred), before)
    label[:] = pred[:] = 0
    assert metric.get()[1] == value(mx.metric.create(name, **arguments), *before)


@every_metric
def test_nothing_is_read_from_a_device_before_the_metric_is(name, arguments, data):
    # A meta tensor has no values, so any attempt to wait for one raises.
    metric = mx.metric.create(name, **arguments)
    feed(metric, [data(np.random.RandomState(0))], [5, 9], 2, lambda t, _: t.to("meta"))
    with pytest.raises(RuntimeError, match="meta"):
        metric.get()


@pytest.mark.gpu
@every_metric
def test_a_gpu_beside_the_host_gives_the_hosts_value_without_waiting(name, arguments, data):
    label, pred = data(np.random.RandomState(0))
    metric, on_gpu = mx.metric.create(name, **arguments), torch.from_numpy(pred).cuda()
    label_on_gpu = torch.from_numpy(label).cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        metric.update(label[:5], on_gpu[:5])
        metric.update(label_on_gpu[5:9], on_gpu[5:9])
        metric.update(label[9:], pred[9:])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    expected = value(mx.metric.create(name, **arguments), label, pred)
    assert metric.get()[1] == pytest.approx(expected)


SCORES = np.array([[0.2, 0.8], [0.6, 0.4], [0.3, 0.7], [0.9, 0.1]], "float32")
BY_CLASS = ["acc", "top_k_acc", "ce", "f1", "mcc", '["perplexity", {"ignore_label": null}]']


@pytest.mark.parametrize("metric", BY_CLASS)
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int32", "int64", "float16", "bool"])
@pytest.mark.parametrize("shape", [(4,), (4, 1)])
def test_labels_may_have_any_type_and_a_trailing_axis(metric, dtype, shape):
    label = np.array([1, 0, 0, 0], "float32")
    assert value(metric, label.astype(dtype).reshape(shape), SCORES) == value(metric, label, SCORES)


@pytest.mark.parametrize("shapes", [((3,), (3, 1)), ((3, 1), (3,)), ((1, 3), (3, 1))])
def test_regression_compares_row_by_row(shapes):
    label, pred = np.reshape([1, 2, 3], shapes[0]), np.reshape([1, 2, 6.0], shapes[1])
    assert value("rmse", label, pred) == pytest.approx(math.sqrt(3))


@pytest.mark.parametrize(
    ("metric", "label"),
    [("mse", (4,)), ("mae", (2, 4)), ("acc", (3,)), ("acc", (0,)), ("ce", (4, 3)), ("f1", (1,))],
)
def test_labels_are_never_broadcast(metric, label):
    with pytest.raises(ShapeError, match=r"label 0 has shape .*\(4, 2\)"):
        value(metric, np.zeros(label), SCORES)


@pytest.mark.parametrize("metric", BY_CLASS)
@pytest.mark.parametrize("label_shape", [(3, 4, 5), (3, 20), (3, 1, 4, 5)])
def test_dense_labels_count_as_one_row_for_each_pixel(metric, label_shape):
    random = np.random.RandomState(0)
    label, pred = random.randint(2, size=label_shape), probabilities(random, 3, 2, 4, 5)
    last = np.moveaxis(pred, 1, -1)
    expected = value(metric, label.ravel(), last.reshape(-1, 2))
    assert value(metric, label, last if "perplexity" in metric else pred) == pytest.approx(expected)


def test_soft_labels_weigh_the_cross_entropy_and_stand_for_their_likeliest_class():
    soft = np.array([[0.1, 0.9], [1, 0], [0.75, 0.25], [0.6, 0.4]])
    assert value("ce", soft, SCORES) == pytest.approx(-(soft * np.log(SCORES)).sum() / 4)
    assert value("top_k_acc", soft, SCORES) == 3 / 4
    assert value("f1", soft, SCORES) == pytest.approx(2 / 3)


def test_top_k_may_exceed_the_classes():
    assert value(mx.metric.TopKAccuracy(5), [0, 1, 0, 1], SCORES) == 1


def test_predictions_may_be_class_indices_or_one_probability():
    assert value("acc", [1, 7, 3], [1.0, 7.0, 2.0]) == pytest.approx(2 / 3)
    assert value("f1", [1, 0, 0, 0], SCORES[:, 1:]) == pytest.approx(2 / 3)


@pytest.mark.parametrize(("mark", "ignored"), [(-1, ()), (255, [255]), (255, {"y": [255]})])
def test_ignored_labels_are_misses_for_accuracy_and_absent_for_the_rest(mark, ignored):
    metric = mx.metric.create(["acc", "top_k_acc", "ce", "f1"])
    metric.add(mx.metric.Accuracy(ignore_label=mark))
    labels, outputs = {"y": torch.tensor([1, 0, mark, 1])}, {"p": torch.from_numpy(SCORES)}
    update_from_shards(metric, [labels], [outputs], None, ignored)
    cross_entropy = -np.log([0.8, 0.6, 0.1]).mean()
    assert metric.get()[1] == pytest.approx([2 / 4, 2 / 4, cross_entropy, 2 / 3, 2 / 3])


def test_what_one_label_ignores_still_counts_in_another():
    metric, label, pred = mx.metric.CrossEntropy(), torch.tensor([1, 0, 0, 0]), torch.tensor(SCORES)
    update_from_shards(
        metric, [{"a": label, "b": label}], [{"p": pred, "q": pred}], None, {"a": [0]}
    )
    assert metric.num_inst == 1 + 4


@pytest.mark.parametrize("name", BY_CLASS)
@pytest.mark.parametrize("bad", [2, -2, math.nan])
def test_a_class_out_of_range_is_named_and_leaves_the_metric_as_it_was(name, bad):
    metric = mx.metric.create(["loss", name])
    good, outputs = {"y": torch.tensor([1, 1, 0, 0])}, {"p": torch.from_numpy(SCORES)}
    metric.update_dict(good, outputs)
    before = metric.get(), [child.num_inst for child in metric.metrics]
    wrong = {"y": torch.tensor([1, 0, bad, 0])}
    with pytest.raises(LabelError, match=f"label 'y' holds {bad},.* 0 to 1"):
        update_from_shards(metric, [good, wrong], [outputs, outputs], None)
    with pytest.raises(LabelError, match=f"holds {bad},"):
        metric.update(wrong["y"], outputs["p"])
    assert (metric.get(), [child.num_inst for child in metric.metrics]) == before


def test_a_deferred_check_remembers_an_earlier_batch_and_raises_once():
    check = RangeCheck()
    for high in (3, 12, 4):
        check.defer(torch.tensor(0), torch.tensor(high), 10, "label 'y'")
    with pytest.raises(LabelError, match="label 'y' holds 12.* 0 to 9"):
        check.finish()
    check.finish()


@pytest.mark.gpu
@pytest.mark.parametrize("name", BY_CLASS)
def test_on_a_gpu_a_class_out_of_range_surfaces_at_the_next_read(name):
    metric, pred = mx.metric.create(name), torch.from_numpy(SCORES).cuda()
    metric.update(torch.tensor([1, 0, 5, 0]).cuda(), pred)
    with pytest.raises(LabelError, match="holds 5"):
        metric.get()
    metric.update(torch.tensor([1, 0, 0, 0]).cuda(), pred)
    assert metric.get()[1] == pytest.approx(value(name, [1, 0, 0, 0], SCORES))


def test_small_terms_survive_beside_a_large_sum():
    metric = mx.metric.Loss()
    for loss in [2.0**30] + [1.0] * 15:
        metric.update(None, torch.tensor([loss]))
    assert metric.sum_metric == 2**30 + 15


def test_correlation_is_exact_far_from_zero():
    label, pred = (a.astype("float64").ravel() for a in numbers(np.random.RandomState(0)))
    metric = mx.metric.PearsonCorrelation()
    for row in range(len(label)):
        metric.update(label[row : row + 1] + 1e9, pred[row : row + 1] + 1e9)
    assert metric.get()[1] == pytest.approx(np.corrcoef(label, pred)[0, 1], rel=1e-6)
