import numpy as np
import pytest

import modtrain as mx
from modtrain.engine.torch.runners import policy
from modtrain.engine.torch.symbol import TorchEngine
from modtrain.errors import ModtrainWarning, ParameterError, ShapeError
from tests.models import SGD, assert_same_weights, cpus, train, weights
from tests.runs import Killed, dies_at
from tests.sequences import (
    FEATURES,
    LONGEST,
    Sentences,
    bucket_batch,
    bucket_list,
    bucketed,
    sentences,
    tagger,
)

LENGTHS = [3, 5, 2, 3, 3, 4, 3, 2, 3]


def batches(lib=mx, layout="NT", lengths=LENGTHS):
    return [bucket_batch(*sentences(n, seed=i), lib, layout) for i, n in enumerate(lengths)]


@pytest.mark.parametrize(("devices", "layout"), [(1, "NT"), (2, "NT"), (2, "TN")])
def test_fit_gives_mxnets_weights(mxnet, engine, devices, layout):
    def fitted(lib, **options):
        sym_gen = tagger(lib, layout, batch_norm=True)
        first = bucketed(lib, 1, layout, sym_gen, optimizer=None).get_params()
        module = lib.mod.BucketingModule(sym_gen, LONGEST, context=cpus(devices, lib), **options)
        module.fit(
            Sentences(batches(lib, layout), lib, layout),
            eval_metric=lib.metric.Perplexity(None),
            optimizer_params=SGD,
            arg_params=first[0],
            aux_params=first[1],
            num_epoch=2,
        )
        mxnet.nd.waitall()
        return {name: array.asnumpy() for name, array in module.get_params()[0].items()}

    assert_same_weights(fitted(mx, engine=engine), fitted(mxnet), 1e-4)


@pytest.mark.parametrize("layout", ["NT", "TN"])
def test_lists_with_uneven_and_empty_shards_train_and_predict_as_one_batch(engine, layout):
    splits = {3: (2, 0, 3), 5: (2, 2, 2), 2: (0, 1, 0)}
    whole = [bucket_batch(*sentences(n, sum(rows)), layout=layout) for n, rows in splits.items()]
    lists = [bucket_list(*sentences(n, sum(rows)), rows, layout) for n, rows in splits.items()]
    one, three = bucketed(layout=layout), bucketed(devices=3, layout=layout, engine=engine)
    expected = one.fit(whole, whole, "ce", num_epoch=1)
    assert three.fit(lists, lists, "ce", num_epoch=1) == [pytest.approx(r) for r in expected]
    assert_same_weights(three, one)
    np.testing.assert_allclose(
        three.predict(lists).asnumpy(), one.predict(whole).asnumpy(), atol=1e-6
    )


def test_padding_is_cut_off():
    data, label = sentences(3)
    padded, short = bucketed(devices=2), bucketed()
    padded.fit([bucket_batch(data, label, pad=2)], num_epoch=1)
    short.fit([bucket_batch(data[:4], label[:4])], num_epoch=1)
    assert_same_weights(padded, short)
    assert padded.predict([bucket_batch(data, label, pad=2)]).shape == (4 * 3, 4)


def test_a_graph_for_one_batch_size_warns_once_and_takes_a_short_first_batch():
    def sym_gen(length):
        x = mx.sym.reshape(mx.sym.var("data"), shape=(6, length, FEATURES))
        return mx.sym.FullyConnected(x.sum(axis=1), num_hidden=2, name="out"), ["data"], None

    module = bucketed(sym_gen=sym_gen)
    source = [{"data": sentences(n, 4)[0], "bucket_key": np.full(4, n)} for n in (2, 3)]
    with pytest.warns(ModtrainWarning, match="padding cannot be cut") as caught:
        found = module.predict(source).asnumpy()
    params, sums = weights(module), np.concatenate([each["data"].sum(1) for each in source])
    np.testing.assert_allclose(found, sums @ params["out_weight"].T + params["out_bias"], atol=1e-6)
    assert len(caught) == 1


def test_a_bucket_that_first_ran_without_labels_can_train_on_time_major_ones():
    def sym_gen(length):
        x = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=4, flatten=False, name="fc")
        return mx.sym.SoftmaxOutput(x, preserve_shape=True, name="softmax"), "data", "softmax_label"

    batch = bucket_batch(*sentences(3), layout="TN")
    module, fresh = (bucketed(mx, devices, "TN", sym_gen) for devices in (2, 1))
    module.forward(mx.io.DataBatch(batch.data, bucket_key=3), is_train=False)
    assert_same_weights(train(module, [batch]), train(fresh, [batch]))


def test_buckets_may_have_inputs_of_their_own():
    def sym_gen(count):
        names = [f"t{step}" for step in range(count)]
        x = mx.sym.FullyConnected(sum(map(mx.sym.var, names)), num_hidden=4, name="fc")
        return mx.sym.SoftmaxOutput(x, name="softmax"), names, ["softmax_label"]

    class Source(list):
        provide_data = tuple((f"t{step}", (2, 3)) for step in range(3))
        provide_label = (("softmax_label", (2,)),)

    ones, label = mx.nd.ones((2, 3)), [mx.nd.array([0, 1])]
    source = Source(mx.io.DataBatch([ones / n] * n, label, bucket_key=n) for n in (2, 3, 1))
    module = mx.mod.BucketingModule(sym_gen, 3)
    module.fit(source, num_epoch=1, initializer=mx.init.One())
    plain = mx.mod.Module(*sym_gen(1))
    plain.fit([mx.io.DataBatch([ones], label)] * 3, num_epoch=1, initializer=mx.init.One())
    assert_same_weights(module, plain)


def test_a_parameter_that_a_bucket_lacks_stays_as_it_is(mxnet, engine):
    # A sentence of one step has no use for `step_weight`. On two devices, MXNet goes by name.
    lengths = [3, 1, 1, 4, 1, 2]
    ours = train(bucketed(devices=2, engine=engine), batches(lengths=lengths))
    theirs = bucketed(mxnet, devices=2, optimizer=None)
    for length in set(lengths):
        theirs.prepare(bucket_batch(*sentences(length), mxnet))
    theirs.init_optimizer(optimizer_params=SGD)
    assert_same_weights(ours, train(theirs, batches(mxnet, lengths=lengths)))


def test_accumulating_over_buckets_adds_up_their_own_gradients():
    steps, expected = batches(lengths=[3, 1]), weights(bucketed())
    for batch in steps:
        alone = bucketed()
        alone.forward_backward(batch)
        for name, grad in alone._curr_module._exec_group.execs[0].grad_dict.items():
            if name in expected:
                expected[name] -= 0.1 * grad.asnumpy() / 12
    module = bucketed(optimizer=None)
    module.fit(steps, num_epoch=1, accumulate=2, optimizer_params={"learning_rate": 0.1})
    assert_same_weights(module, expected)


def test_states_are_shared_by_all_buckets(engine):
    def sym_gen(length):
        total = mx.sym.sum(mx.sym.var("data"), axis=1) + mx.sym.var("carry")
        return mx.sym.FullyConnected(total, num_hidden=FEATURES, name="fc"), ["data"], None

    module = bucketed(devices=2, sym_gen=sym_gen, state_names=["carry"], engine=engine)
    params, carry = weights(module), np.ones((6, FEATURES))
    module.set_states(value=1)
    for length in (2, 5, 3):
        data, label = sentences(length)
        module.forward(bucket_batch(data, label), is_train=False)
        module.set_states(module.get_outputs(merge_multi_context=False))
        carry = (data.sum(1) + carry) @ params["fc_weight"].T + params["fc_bias"]
    np.testing.assert_allclose(module.get_states()[0].asnumpy(), carry, atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*cannot be put back")
def test_a_resumed_run_is_the_unbroken_one(tmp_path):
    def run(*callbacks):
        mx.random.seed(0)
        sym_gen = tagger(dropout=0.3, batch_norm=True)
        module = mx.mod.BucketingModule(sym_gen, LONGEST, context=cpus(2))
        history = module.fit(
            Sentences(batches(lengths=[*LENGTHS, 1])),
            batches()[:2],
            optimizer="adam",
            num_epoch=2,
            accumulate=2,
            clip_norm=0.1,
            ema=0.9,
            callbacks=[mx.callback.GradientGuard(), *callbacks],
        )
        with module.averaged():
            return weights(module), history

    with pytest.raises(Killed):
        run(mx.callback.Checkpoint(tmp_path, every=1), dies_at(8))
    resumed, unbroken = run(mx.callback.Checkpoint(tmp_path, every=1)), run()
    assert_same_weights(resumed[0], unbroken[0], tolerance=0)
    assert resumed[1] == unbroken[1]


@pytest.mark.filterwarnings("ignore:.*cannot be put back")
def test_few_buckets_compile_and_a_resumed_run_compiles_the_same(tmp_path, monkeypatch):
    compiled = []

    def note(engine, training, backend):
        compiled.append(engine.bucket)
        return engine.programs[training].function

    def run(*callbacks):
        compiled.clear()
        module = mx.mod.BucketingModule(tagger(), LONGEST, compile=True)
        source = Sentences(batches(lengths=[2, 3, 4, 6, 7, 8, 6, 2]))
        module.fit(
            source, num_epoch=1, callbacks=[mx.callback.Checkpoint(tmp_path, every=1), *callbacks]
        )

    monkeypatch.setattr(TorchEngine, "compile_function", note)
    with pytest.raises(Killed):
        run(dies_at(6))
    assert compiled == ["2", "3", "4", "6"]
    run()
    assert compiled == ["6", "2"]


@pytest.mark.cpu_only("the budget is for CPU graphs")
def test_memory_is_kept_for_a_bounded_share_of_the_buckets(monkeypatch):
    lengths = [n for _ in range(4) for n in (2, 3, 4, 5)]
    plain = train(bucketed(compile=False), batches(lengths=lengths))
    sizes = {
        key: each._exec_group.execs[0].plan.activations for key, each in plain._buckets.items()
    }
    monkeypatch.setattr("modtrain.engine.torch.executor.BUCKET_ACTIVATIONS", sizes[2] + sizes[3])
    monkeypatch.setattr(policy, "_WORTH_KERNELS", (3, 0))
    module = train(bucketed(), batches(lengths=lengths))
    executors = {key: each._exec_group.execs[0] for key, each in module._buckets.items()}
    assert {k for k, e in executors.items() if e.execution_mode.name == "cpu_graph"} == {2, 3}
    assert not executors[2].execution_mode.cpu_kernels
    assert {key for key, executor in executors.items() if executor.results} == {5}
    assert_same_weights(module, plain, tolerance=0)


@pytest.mark.mxnet
def test_on_mxnet_the_buckets_share_one_copy_of_the_weights():
    module = train(bucketed(engine="mxnet"), batches()[:3])
    first, *others = (
        each._exec_group.execs[0]._inference.native.arg_dict["in_weight"]
        for each in module._buckets.values()
    )
    first[:] = 7
    assert [array.asnumpy().min() for array in others] == [7, 7]


def test_each_library_loads_the_others_checkpoint(mxnet, tmp_path):
    def outputs(module, lib):
        module.forward(bucket_batch(*sentences(3), lib), is_train=False)
        return module.get_outputs()[0].asnumpy()

    for writer, reader in ((mx, mxnet), (mxnet, mx)):
        prefix = str(tmp_path / writer.__name__)
        trained = train(bucketed(writer), batches(writer)[:3])
        trained.save_checkpoint(prefix, 2)
        loaded = reader.mod.BucketingModule.load(prefix, 2, tagger(reader), LONGEST)
        assert set(loaded._buckets) == {2, 3, 5}
        source = Sentences([], reader)
        loaded.bind(source.provide_data, source.provide_label, for_training=False)
        np.testing.assert_allclose(outputs(loaded, reader), outputs(trained, writer), atol=1e-6)


def test_a_checkpoint_with_optimizer_states_goes_on_in_new_buckets_too(tmp_path):
    first = train(bucketed(), batches()[:3])
    first.save_checkpoint(tmp_path / "run", 1, save_optimizer_states=True)
    second = mx.mod.BucketingModule.load(
        tmp_path / "run", 1, tagger(), LONGEST, load_optimizer_states=True
    )
    second.fit(Sentences(batches()[3:]), num_epoch=1, optimizer_params=SGD)
    assert_same_weights(second, train(first, batches()[3:]), tolerance=0)


def test_keys_that_are_pairs_can_be_saved_and_others_write_nothing(tmp_path):
    def saved(key):
        module = mx.mod.BucketingModule(lambda key: tagger()(LONGEST), key)
        module.bind(Sentences([]).provide_data, Sentences([]).provide_label)
        module.init_params()
        module.save_checkpoint(tmp_path / "run", 1)
        return mx.mod.BucketingModule.load(tmp_path / "run", 1, module._sym_gen, key)

    with pytest.raises(TypeError, match="integer bucket keys"):
        saved("long")
    assert not list(tmp_path.iterdir())
    assert list(saved((5, 7))._buckets) == [(5, 7)]


def test_a_rebind_keeps_weights_and_optimizer():
    module, source = bucketed(), Sentences([], rows=4)
    train(module, batches()[:4])
    module.bind(source.provide_data, source.provide_label, force_rebind=True)
    assert_same_weights(train(module, batches()[4:]), train(bucketed(), batches()), tolerance=0)


def test_a_refused_batch_leaves_the_module_usable():
    module = bucketed(devices=2, sym_gen=lambda n: tagger(batch_norm=n == 4)(n))
    with pytest.raises(ShapeError, match=r"bucket keys \[2, 3\]"):
        module.forward([bucket_batch(*sentences(2)), bucket_batch(*sentences(3))])
    with pytest.raises(ParameterError, match="bucket 4 has the parameter 'batchnorm0_gamma'"):
        module.forward(bucket_batch(*sentences(4)))
    with pytest.raises(ShapeError, match="'data'"):
        module.forward(mx.io.DataBatch(bucket_batch(*sentences(3)).data, bucket_key=2))
    assert_same_weights(train(module, batches()[:3]), train(bucketed(), batches()[:3]))


def test_fit_asks_for_the_default_buckets_shapes_if_nothing_gives_them():
    with pytest.raises(ShapeError, match="default bucket 5.*provide_data"):
        mx.mod.BucketingModule(tagger(), LONGEST).fit(batches(), num_epoch=1)


def test_scripts_find_the_fixed_parameters_where_mxnet_keeps_them(mxnet):
    def fixed(lib):
        sym_gen = tagger(lib, "NT")
        name = next(each for each in sym_gen(LONGEST)[0].list_arguments() if "weight" in each)
        return lib.mod.BucketingModule(
            sym_gen, LONGEST, fixed_param_names=[name]
        )._fixed_param_names

    assert fixed(mx) == fixed(mxnet)
