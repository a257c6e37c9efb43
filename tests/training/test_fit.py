"""The loops: what they call, what they log, and how a second `fit` goes on."""

import logging

import numpy as np
import pytest
import torch
from sklearn import metrics

import modtrain as mx
from modtrain.errors import ModtrainWarning, UnsupportedError
from tests.models import (
    SGD,
    as_list,
    assert_same_weights,
    batch,
    convnet,
    cpus,
    mlp,
    mlp_by_hand,
    ready,
    samples,
    start,
    tagger,
    train,
    weights,
)

DATA, LABEL = samples(10)


class Lists(list):
    """Batches as lists, with whatever `provide_data` a test sets."""


def test_fit_equals_a_hand_written_pytorch_loop(engine):
    module = ready(mlp(), (4, 6), 2, engine=engine)
    params = {name: torch.tensor(v, requires_grad=True) for name, v in weights(module).items()}
    decaying = [p for name, p in params.items() if name.endswith("weight")]
    others = [p for name, p in params.items() if name.endswith("bias")]
    groups = [{"params": decaying, "weight_decay": SGD["wd"]}, {"params": others}]
    optimizer = torch.optim.SGD(groups, lr=SGD["learning_rate"], momentum=SGD["momentum"])
    for first in [0, 4, 8] * 5:
        x, y = torch.tensor(DATA[first : first + 4]), torch.tensor(LABEL[first : first + 4]).long()
        hidden = torch.tanh(x @ params["fc1_weight"].T + params["fc1_bias"])
        scores = hidden @ params["fc2_weight"].T + params["fc2_bias"]
        optimizer.zero_grad()
        (torch.nn.functional.cross_entropy(scores, y, reduction="sum") / 4).backward()
        optimizer.step()

    module.fit(mx.io.NDArrayIter(DATA, LABEL, 4), num_epoch=5)
    assert_same_weights(module, {name: p.detach().numpy() for name, p in params.items()})


@pytest.mark.parametrize("kvstore", [None, "local", "device", mx.kv.create("local")])
def test_every_kvstore_sums_the_gradients(engine, kvstore):
    module = ready(mlp(), (10, 6), 2, optimizer=None, engine=engine)
    module.fit([batch(DATA, LABEL)], num_epoch=3, kvstore=kvstore, optimizer_params=SGD)
    assert_same_weights(module, train(ready(mlp(), (10, 6)), [batch(DATA, LABEL)] * 3))


@pytest.mark.parametrize("reported", [None, 5, 10])
def test_the_global_batch_sets_rescale_grad_whatever_lists_report(reported):
    source = Lists([as_list(DATA, LABEL, [5, 5]), as_list(DATA[:3], LABEL[:3], [2, 1])])
    if reported:
        source.provide_data = [("data", (reported, 6))]
        source.provide_label = [("softmax_label", (reported,))]
    module, metric = mx.mod.Module(mlp(), context=cpus(2)), mx.metric.Accuracy()
    module.fit(source, eval_metric=metric, num_epoch=1)
    assert (module._optimizer.rescale_grad, metric.num_inst) == (1 / 10, 13)


@pytest.mark.parametrize("told_by", ["bind", "provide_data", "the batches"])
def test_fit_learns_the_layout_from_whoever_knows_it(told_by):
    data, label = samples(3, (5, 6))[0], np.arange(15).reshape(3, 5) % 4
    descs = (
        [mx.io.DataDesc("data", (3, 5, 6), layout="TNC")],
        [mx.io.DataDesc("softmax_label", (3, 5), layout="TN")],
    )
    module, metric = mx.mod.Module(tagger(), context=cpus(2)), mx.metric.Accuracy()
    source = Lists([as_list(data, label, [3, 2], axis=1)])
    if told_by == "bind":
        module.bind(*descs)
        source.provide_data = [("data", (3, 5, 6))]
    else:
        for teller in [source] if told_by == "provide_data" else source[0]:
            teller.provide_data, teller.provide_label = descs
    module.fit(source, eval_metric=metric, num_epoch=1)
    assert (module._optimizer.rescale_grad, metric.num_inst) == (1 / 5, 15)


def test_fit_called_for_each_epoch_keeps_its_executors():
    module, seen = ready(mlp(), (4, 6)), set()
    for epoch in range(3):
        module.fit(
            mx.io.NDArrayIter(DATA, LABEL, 4),
            begin_epoch=epoch,
            num_epoch=epoch + 1,
            batch_end_callback=lambda _: seen.add(module._exec_group.execs[0]),
        )
    assert len(seen) == 2


def test_the_first_batch_of_a_generator_is_trained_on():
    module = ready(mlp(), (10, 6))
    module.fit((batch(*samples(10, seed=seed)) for seed in range(3)), num_epoch=1)
    batches = [batch(*samples(10, seed=seed)) for seed in range(3)]
    assert_same_weights(module, train(ready(mlp(), (10, 6)), batches), 0)


def test_a_source_without_batches_is_an_error():
    module = ready(mlp(), (10, 6))
    for run in (lambda: module.fit([], num_epoch=1), lambda: module.score([], "acc")):
        with pytest.raises(ValueError, match="no batches"):
            run()


@pytest.mark.parametrize("devices", [1, 2, 4])
def test_metrics_are_scikit_learns_on_any_number_of_devices(engine, devices):
    data, label = samples(43)
    label, x = label % 2, mx.sym.Variable("data")
    source = mx.io.NDArrayIter(data, label, 8)

    def scores(head, outputs, names):
        symbol = head(mx.sym.FullyConnected(x, num_hidden=outputs), name="softmax")
        module = ready(symbol, (8, 6), devices, engine=engine)
        return module.predict(source).asnumpy(), [v for _, v in module.score(source, names)]

    found, values = scores(mx.sym.SoftmaxOutput, 2, ["f1", "mcc", "ce"])
    classes = found.argmax(1)
    expected = [f(label, classes) for f in (metrics.f1_score, metrics.matthews_corrcoef)]
    assert values == pytest.approx([*expected, metrics.log_loss(label, found)], abs=1e-6)

    found, values = scores(mx.sym.LinearRegressionOutput, 1, ["rmse", "pearsonr"])
    expected = [
        metrics.root_mean_squared_error(label, found),
        np.corrcoef(label, found[:, 0])[0, 1],
    ]
    assert values == pytest.approx(expected, abs=1e-6)


def test_a_users_metric_gets_each_batch_once_merged(engine):
    calls = []

    class Spy(mx.metric.EvalMetric):
        def update(self, labels, preds):
            calls.append((type(labels[0]), labels[0].asnumpy().tolist(), preds[0].shape))

    module = ready(mlp(), (10, 6), 3, engine=engine)
    module.score([as_list(DATA, LABEL, [7, 0, 3])], Spy("spy"))
    assert calls == [(mx.nd.NDArray, LABEL.tolist(), (10, 4))]


def test_overrides_get_the_iterators_kind_of_batch_without_its_padding():
    seen = []

    class Tagged(mx.io.DataBatch):
        pass

    class Watching(mx.mod.Module):
        def forward(self, data_batch, is_train=None):
            seen.append(data_batch)
            super().forward(data_batch, is_train)

        def update_metric(self, eval_metric, labels, **options):
            seen.append(options)
            super().update_metric(eval_metric, labels, **options)

    single, as_dict = (
        Tagged([DATA], [LABEL], pad=3, index=np.arange(10)),
        {"data": DATA, "label": LABEL},
    )
    single.origin = "camera 2"
    Watching(mlp(), context=cpus(2)).fit([single, (single, single), as_dict], num_epoch=1)

    cut, for_single, pair, for_pair, mapping, for_mapping = seen
    assert (for_single, for_pair, for_mapping) == ({}, {"pre_sliced": True}, {})
    assert type(pair) is tuple
    assert mapping is as_dict
    for each in (cut, *pair):
        assert (type(each), each.origin, each.pad, len(each.index)) == (Tagged, "camera 2", 0, 7)
        np.testing.assert_array_equal(each.data[0], DATA[:7])
    assert (single.pad, len(single.data[0])) == (3, 10)


@pytest.mark.parametrize("method", ["get_params", "set_params", "init_params"])
def test_an_override_sees_the_parameters_pass_at_the_end_of_each_epoch(method):
    module, calls = ready(mlp(), (10, 6)), []
    own = getattr(module, method)
    setattr(module, method, lambda *args, **kwargs: calls.append(method) or own(*args, **kwargs))
    module.fit([batch(DATA, LABEL)], num_epoch=2)
    assert len(calls) == 2


def test_an_epoch_ends_with_the_first_devices_parameters_on_all():
    module = ready(mlp(), (10, 6), devices=2)
    first, second = module._exec_group.param_arrays[0]

    def overwrite(_):
        first[:] = 3

    module.fit([batch(DATA, LABEL)], num_epoch=1, batch_end_callback=overwrite)
    assert (second.asnumpy() == 3).all()


def test_the_loops_serve_a_module_that_only_wraps_another():
    class Wrapper(mx.mod.BaseModule):
        def __init__(self, inner):
            super().__init__()
            self.binded = self.params_initialized = self.optimizer_initialized = True
            self.inner = inner
            for step in ("forward", "backward", "update", "update_metric", "get_outputs"):
                setattr(self, step, getattr(inner, step))
            self.get_params, self.init_params = inner.get_params, inner.init_params

        data_shapes = property(lambda self: self.inner.data_shapes)
        label_shapes = property(lambda self: self.inner.label_shapes)

    source, expected = mx.io.NDArrayIter(DATA, LABEL, 4), ready(mlp(), (4, 6))
    wrapper = Wrapper(ready(mlp(), (4, 6), 2))
    for module in (wrapper, expected):
        module.fit(source, num_epoch=2)
    assert_same_weights(wrapper, expected)
    truth = mlp_by_hand(weights(expected), DATA)
    np.testing.assert_allclose(wrapper.predict(source).asnumpy(), truth, atol=1e-5)


def test_callbacks_and_log_lines(caplog):
    events = []

    def note(kind, name):
        return lambda param: events.append((kind, param.epoch, param.nbatch, name in param.locals))

    module = ready(mlp(), (4, 6))
    with caplog.at_level(logging.INFO):
        module.fit(
            mx.io.NDArrayIter(DATA, LABEL, 5),
            mx.io.NDArrayIter(DATA, LABEL, 10),
            validation_metric="ce",
            batch_end_callback=[
                note("batch", "data_batch"),
                lambda p: p.locals["self"].get_outputs(),
            ],
            epoch_end_callback=lambda epoch, symbol, args, aux: events.append((epoch, len(args))),
            eval_batch_end_callback=note("eval batch", "eval_batch"),
            eval_end_callback=note("eval", "self"),
            begin_epoch=3,
            num_epoch=4,
        )
    assert events == [
        ("batch", 3, 0, True),
        ("batch", 3, 1, True),
        (3, 4),
        ("eval batch", 3, 0, True),
        ("eval", 3, 1, True),
    ]
    assert [message.split("=")[0] for message in caplog.messages] == [
        "Epoch[3] Train-accuracy",
        "Epoch[3] Time cost",
        "Epoch[3] Validation-cross-entropy",
    ]


def test_the_forms_of_predict():
    module, source = ready(mlp(), (4, 6), 2), mx.io.NDArrayIter(DATA, LABEL, 4)
    truth = mlp_by_hand(weights(module), DATA)
    assert [out.shape for (out,) in module.predict(source, merge_batches=False)] == [
        (4, 4),
        (4, 4),
        (2, 4),
    ]
    assert [out.shape for out in module.predict(source, 2, always_output_list=True)] == [(8, 4)]
    np.testing.assert_allclose(module.predict(source, reset=False).asnumpy(), truth[8:], atol=1e-6)
    assert [(n, len(b.data[0])) for _, n, b in module.iter_predict(source)] == [
        (0, 4),
        (1, 4),
        (2, 2),
    ]
    for array in (DATA, mx.nd.array(DATA), torch.tensor(DATA)):
        np.testing.assert_allclose(module.predict(array).asnumpy(), truth, atol=1e-6)


def test_a_seeded_run_repeats(engine):
    def run(seed):
        np.random.set_bit_generator(np.random.MT19937())  # As in a process that never seeded NumPy.
        mx.random.seed(seed)
        module = mx.mod.Module(convnet(dropout=0.5), context=cpus(2), engine=engine)
        source = mx.io.NDArrayIter(*samples(20, (3, 8, 8)), 8, shuffle=True)
        module.fit(source, num_epoch=2, initializer=mx.init.Xavier())
        return weights(module)

    first = run(7)
    assert_same_weights(run(7), first, 0)
    assert not np.allclose(run(8)["fc_weight"], first["fc_weight"])


def fitted(*calls):
    module = ready(mlp(), (10, 6), 2, optimizer=None)
    for options in calls:
        module.fit([batch(DATA, LABEL)], num_epoch=2, **options)
    return module


def by_hand(optimizer, first, then):
    """Two steps with the `first` settings, and two with these attributes changed."""
    module = ready(mlp(), (10, 6), optimizer=None)
    module.init_optimizer(optimizer=optimizer, optimizer_params=first)
    train(module, [batch(DATA, LABEL)] * 2)
    vars(module._optimizer).update(then)
    return train(module, [batch(DATA, LABEL)] * 2)


@pytest.mark.parametrize(
    ("optimizer", "second", "changes"),
    [
        ("sgd", {}, {}),
        ("sgd", {"optimizer": "sgd"}, {}),
        ("sgd", {"optimizer_params": {"learning_rate": 0.3}}, {"lr": 0.3}),
        ("sgd", {"optimizer": "sgd", "optimizer_params": (("learning_rate", 0.01),)}, {"lr": 0.01}),
        ("nag", {"optimizer_params": {"momentum": 0.5, "wd": 0}}, {"momentum": 0.5, "wd": 0}),
        ("adam", {"optimizer_params": {"learning_rate": 0.001}}, {"lr": 0.001}),
    ],
)
def test_a_second_fit_applies_what_is_passed_and_keeps_the_state(optimizer, second, changes):
    first = {"learning_rate": 0.05} if optimizer == "adam" else SGD
    found = fitted({"optimizer": optimizer, "optimizer_params": first}, second)
    assert_same_weights(found, by_hand(optimizer, first, changes))


def test_a_second_fit_with_an_instance_of_the_same_rule_keeps_the_state():
    instance = mx.optimizer.SGD(learning_rate=0.3, momentum=0.9, rescale_grad=0.1)
    found = fitted({"optimizer_params": SGD}, {"optimizer": instance})
    assert_same_weights(found, by_hand("sgd", SGD, {"lr": 0.3, "wd": 0}))


def test_a_second_fit_with_another_rule_starts_it_afresh():
    found = fitted({"optimizer_params": SGD}, {"optimizer": "adam"})
    expected = fitted({"optimizer_params": SGD})
    expected.init_optimizer(optimizer="adam", force_init=True)
    assert_same_weights(found, train(expected, [batch(DATA, LABEL)] * 2))


def test_passing_a_running_schedule_again_does_not_restart_it():
    def settings():
        return SGD | {"lr_scheduler": mx.lr_scheduler.FactorScheduler(1, 0.5)}

    found = fitted(*[{"optimizer_params": settings()}] * 2)
    assert_same_weights(found, by_hand("sgd", settings(), {}))


def test_a_new_rate_replaces_an_old_schedule():
    first = SGD | {"lr_scheduler": mx.lr_scheduler.FactorScheduler(1, 0.5)}
    found = fitted({"optimizer_params": first}, {"optimizer_params": {"learning_rate": 0.3}})
    assert found._optimizer.learning_rate == 0.3


def test_an_instance_keeps_its_rescale_grad_with_a_warning():
    with pytest.warns(ModtrainWarning, match="rescale_grad=1.*1/10"):
        module = fitted({"optimizer": mx.optimizer.SGD()})
    assert module._optimizer.rescale_grad == 1


def test_a_module_bound_for_inference_can_go_on_to_train(engine):
    module = mx.mod.Module(mlp(), engine=engine)
    module.bind([("data", (1, 6))], for_training=False)
    start(module).fit([batch(DATA, LABEL)], num_epoch=2, optimizer_params=SGD)
    assert_same_weights(module, fitted({"optimizer_params": SGD}))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_epoch": None}, ValueError, "num_epoch"),
        ({"monitor": object()}, TypeError, "monitor"),
        ({"kvstore": "dist_async"}, UnsupportedError, "dist_async"),
        ({"kvstore": "locale"}, ValueError, "unknown kvstore 'locale'"),
        ({"optimizer": "sdg"}, ValueError, "sdg"),
        ({"optimizer": 0.1}, TypeError, "optimizer must be"),
        ({"eval_metric": "acuracy"}, ValueError, "acuracy"),
    ],
)
def test_a_bad_argument_to_fit_is_named(options, error, message):
    with pytest.raises(error, match=message):
        mx.mod.Module(mlp()).fit([batch(DATA, LABEL)], **{"num_epoch": 1} | options)
