import numpy as np
import pytest

import modtrain as mx
from modtrain.errors import GradientError, ModtrainWarning, ParameterError, ShapeError
from tests import sequences
from tests.models import (
    CLASSES,
    SGD,
    as_list,
    assert_same_weights,
    batch,
    cpus,
    mlp,
    ready,
    samples,
    start,
    tagger,
    train,
    weights,
)
from tests.runs import Killed, dies_at


def softmax_gradient(scores, labels):
    exps = np.exp(scores.asnumpy())
    return exps / exps.sum(1, keepdims=True) - np.eye(CLASSES)[labels.asnumpy().astype(int)]


def chain(lib=mx, devices=(1, 1), python_loss=False, between=lambda x: x, **options):
    """`mlp`, cut in two, and perhaps with its loss in Python."""
    sym, first, second = lib.sym, *(cpus(count, lib) for count in devices)
    lower = sym.FullyConnected(sym.var("data"), num_hidden=8, name="fc1")
    lower = between(sym.Activation(lower, act_type="tanh", name="act"))
    upper = sym.FullyConnected(sym.var("data"), num_hidden=CLASSES, name="fc2")
    modules = lib.mod.SequentialModule()
    modules.add(lib.mod.Module(lower, label_names=None, context=first, **options))
    if python_loss:
        scores = lib.mod.Module(upper, label_names=None, context=second, **options)
        last = lib.mod.PythonLossModule(grad_func=softmax_gradient)
        modules.add(scores, auto_wiring=True)
    else:
        last = lib.mod.Module(sym.SoftmaxOutput(upper, name="softmax"), context=second, **options)
    return modules.add(last, take_labels=True, auto_wiring=True)


def bound(module, lib=mx, rows=8, optimizer=SGD):
    module.bind([("data", (rows, 6))], [("softmax_label", (rows,))])
    start(module, lib)
    if optimizer:
        module.init_optimizer(optimizer_params=optimizer)
    return module


def steps(lib=mx):
    return [batch(*samples(8, seed=seed), lib) for seed in range(4)]


@pytest.mark.parametrize("python_loss", [False, True])
def test_training_gives_mxnets_weights_and_metric(mxnet, engine, python_loss):
    def run(lib, **options):
        module = bound(chain(lib, (2, 1), python_loss, **options), lib, optimizer=None)
        metric = lib.metric.Accuracy()
        source = lib.io.NDArrayIter(*samples(32), 8)
        module.fit(source, eval_metric=metric, optimizer_params=SGD, num_epoch=2)
        return weights(module), metric.get()

    ours, theirs = run(mx, engine=engine), run(mxnet)
    assert_same_weights(ours[0], theirs[0])
    assert ours[1] == theirs[1]


@pytest.mark.parametrize("python_loss", [False, True])
@pytest.mark.parametrize("devices", [(3, 3), (3, 2)])
def test_lists_with_uneven_and_empty_shards_are_one_batch(engine, devices, python_loss):
    splits = [(3, 3, 2), (2, 0, 3), (0, 1, 0)]
    whole = [batch(*samples(sum(rows), seed=i)) for i, rows in enumerate(splits)]
    lists = [as_list(*samples(sum(rows), seed=i), rows) for i, rows in enumerate(splits)]
    single, module = ready(mlp(), (8, 6)), chain(mx, devices, python_loss, engine=engine)
    history = bound(module).fit(lists, lists, num_epoch=1)
    assert history == [pytest.approx(record) for record in single.fit(whole, whole, num_epoch=1)]
    assert_same_weights(module, single)
    assert (
        module.predict(lists).asnumpy().argmax(1) == single.predict(whole).asnumpy().argmax(1)
    ).all()


def test_each_device_keeps_its_element_of_a_list():
    module = bound(chain(devices=(2, 2)))
    module.forward(as_list(*samples(8), (1, 7)))
    assert [len(rows) for rows in module.get_outputs(merge_multi_context=False)[0]] == [1, 7]


@pytest.mark.parametrize("python_loss", [False, True])
@pytest.mark.parametrize("devices", [(2, 2), (2, 1)])
@pytest.mark.parametrize("pads", [(1, 2), (0, 2), 3], ids=str)
def test_a_direct_forward_leaves_padding_out_of_the_metric(devices, python_loss, pads):
    data, label = samples(8)
    module, metric = bound(chain(mx, devices, python_loss)), mx.metric.Accuracy()
    if pads == 3:
        real = np.arange(8) < 5
        module.forward(padded := batch(data, label, pad=3))
        module.update_metric(metric, padded.label)
    else:
        real = np.concatenate([np.arange(4) < 4 - pad for pad in pads])
        shards = as_list(data, label, (4, 4))
        for shard, pad in zip(shards, pads, strict=True):
            shard.pad = pad
        module.forward(shards)
        module.update_metric(metric, [shard.label for shard in shards], pre_sliced=True)
    hits = module.get_outputs()[0].asnumpy().argmax(1) == label
    assert (metric.sum_metric, metric.num_inst) == (hits[real].sum(), real.sum())


def test_fit_cuts_the_padding_off():
    module, single = bound(chain(python_loss=True)), ready(mlp(), (8, 6))
    for each in (module, single):
        each.fit(mx.io.NDArrayIter(*samples(11), 8), num_epoch=1)
    assert_same_weights(module, single)


@pytest.mark.parametrize("python_loss", [False, True])
def test_where_padding_has_to_run_it_stays_out_of_predictions(python_loss):
    module = bound(chain(python_loss=python_loss, between=lambda x: x.reshape((8, 8))))
    source = mx.io.NDArrayIter(*samples(11), 8)
    with pytest.warns(ModtrainWarning, match="padding cannot be cut"):
        found = module.predict(source).asnumpy()
    expected = bound(chain(python_loss=python_loss)).predict(source).asnumpy()
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_time_major_outputs_are_handed_on_along_their_batch_axis():
    descs = [mx.io.DataDesc("data", (3, 4, 6), layout="TNC")]
    labels = [mx.io.DataDesc("softmax_label", (3, 4), layout="TN")]
    module = mx.mod.SequentialModule()
    module.add(mx.mod.Module(mx.sym.var("data") * 1, label_names=None, context=cpus(2)))
    module.add(mx.mod.Module(tagger(), context=cpus(2)), take_labels=True, auto_wiring=True)
    module.bind(descs, labels)
    start(module).init_optimizer(optimizer_params=SGD)
    data, label = samples(12)
    data, label = data.reshape(3, 4, 6), label.reshape(3, 4)
    train(module, [as_list(data, label, (3, 1), axis=1), batch(data, label)])
    single = train(ready(tagger(), descs[0], labels=labels), [batch(data, label)] * 2)
    assert_same_weights(module, single)


def test_clipping_accumulating_and_averaging_span_the_chain():
    module, single = bound(chain(), optimizer=None), ready(mlp(), (8, 6), optimizer=None)
    for each in (module, single):
        each.fit(steps(), optimizer_params=SGD, num_epoch=2, accumulate=3, clip_norm=0.05, ema=0.5)
    assert_same_weights(module, single, 1e-6)
    with module.averaged(), single.averaged():
        assert_same_weights(module, single, 1e-6)


def test_one_optimizer_instance_counts_each_step_once():
    module, single = bound(chain(), optimizer=None), ready(mlp(), (8, 6), optimizer=None)
    for each in (module, single):
        schedule = mx.lr_scheduler.FactorScheduler(step=2, factor=0.5)
        adam = mx.optimizer.Adam(0.1, rescale_grad=1 / 8, lr_scheduler=schedule)
        adam.set_lr_mult({"fc2_weight": 0.1})
        each.fit(steps(), optimizer=adam, num_epoch=2)
        assert adam.num_update == 8
    assert_same_weights(module, single)


def test_a_second_fit_retunes_every_module():
    module, single = bound(chain(python_loss=True)), ready(mlp(), (8, 6))
    for each in (module, single):
        each.fit(steps(), num_epoch=1)
        each.fit([batch(*samples(4))], num_epoch=1, optimizer_params={"learning_rate": 0.5})
    assert_same_weights(module, single)


@pytest.mark.cpu_only("the guard does not wait for a GPU")
def test_the_guard_stops_the_step_before_any_module_takes_it():
    module = bound(chain())
    before, update = weights(module), module.update

    def poisoned():
        module._modules[1]._exec_group.grad_arrays[0][0][:] = np.nan
        update()

    module.update = poisoned
    with pytest.raises(GradientError, match="'fc2_weight'"):
        module.fit(steps(), num_epoch=1, callbacks=[mx.callback.GradientGuard()])
    assert_same_weights(module, before, tolerance=0)


@pytest.mark.parametrize("is_named", [True, False])
def test_a_resumed_run_is_the_unbroken_one(tmp_path, is_named):
    def run(*callbacks):
        mx.random.seed(0)
        module = chain(
            mx, (2, 1), True, lambda x: mx.sym.Dropout(mx.sym.BatchNorm(x, name="bn"), p=0.3)
        )
        history = module.fit(
            mx.io.NDArrayIter(*samples(43), 8, shuffle=True),
            steps(),
            optimizer="adam" if is_named else mx.optimizer.Adam(rescale_grad=1 / 16),
            num_epoch=3,
            accumulate=2,
            clip_norm=0.1,
            ema=0.9,
            callbacks=callbacks,
        )
        with module.averaged():
            return weights(module), history

    with pytest.raises(Killed):
        run(mx.callback.Checkpoint(tmp_path, every=1), dies_at(6))
    resumed, unbroken = run(mx.callback.Checkpoint(tmp_path, every=1)), run()
    assert_same_weights(resumed[0], unbroken[0], tolerance=0)
    assert resumed[1] == unbroken[1]


def test_parameters_are_assigned_to_all_modules_or_to_none():
    module = bound(chain())
    before = weights(module)
    zeros = {name: mx.nd.zeros(value.shape) for name, value in before.items()}
    with pytest.raises(ShapeError, match="'fc2_bias'"):
        module.set_params(zeros | {"fc2_bias": mx.nd.zeros(9)}, {})
    with pytest.raises(ParameterError, match="'fc3_bias'"):
        module.set_params(zeros | {"fc3_bias": mx.nd.zeros(9)}, {}, allow_missing=True)
    assert_same_weights(module, before, tolerance=0)


def test_mistakes_in_the_wiring_are_named():
    def layer():
        return mx.mod.Module(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=6, name="fc"))

    with pytest.raises(ShapeError, match=r"\['fc_output'\].*auto_wiring"):
        mx.mod.SequentialModule().add(layer()).add(layer()).bind([("data", (2, 6))])
    twice = mx.mod.SequentialModule().add(layer()).add(layer(), auto_wiring=True)
    twice.bind([("data", (2, 6))])
    with pytest.raises(ParameterError, match="module 1 .* 'fc_bias'"):
        twice.init_params()


def test_a_chain_may_start_with_buckets():
    def sym_gen(length):
        scores = sequences.tagger()(length)[0].get_internals()["out_output"]
        return scores.reshape((-1, length, CLASSES)), ["data"], None

    loss = mx.sym.SoftmaxOutput(mx.sym.var("data"), preserve_shape=True, name="softmax")
    module = mx.mod.SequentialModule().add(mx.mod.BucketingModule(sym_gen, sequences.LONGEST))
    module.add(mx.mod.Module(loss), take_labels=True, auto_wiring=True)
    single = sequences.bucketed()
    source = sequences.Sentences([sequences.bucket_batch(*sequences.sentences(n)) for n in (2, 4)])
    module.fit(
        source, None, "ce", optimizer_params=SGD, arg_params=single.get_params()[0], num_epoch=1
    )
    single.fit(source, num_epoch=1)
    assert_same_weights(module, single)
