import functools

import numpy as np
import pytest
import torch

import modtrain as mx
from modtrain import _cuda
from modtrain.errors import ModtrainWarning
from modtrain.io.images.normaliser import Normaliser
from modtrain.io.images.to_device import BufferPool
from modtrain.ndarray.interop import as_tensor
from tests.records import write_records

SETTINGS = {"shuffle": True, "mean_r": 9, "std_g": 3, "max_random_illumination": 5, "seed": 1}


@pytest.fixture(scope="module")
def rec(tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("thirteen"), 13)[0]


def opened(rec, batch_size=10, **settings):
    return mx.io.ImageRecordIter(
        path_imgrec=rec, data_shape=(3, 8, 8), batch_size=batch_size, **SETTINGS, **settings
    )


def real_rows(batch, role):
    values = getattr(batch, role)[0].asnumpy()
    return values[: len(values) - batch.pad]


def assert_same_rows(lists, batches):
    for shards, whole in zip(list(lists), batches, strict=True):
        for role in ("data", "label"):
            joined = np.concatenate([real_rows(shard, role) for shard in shards])
            assert np.array_equal(joined, real_rows(whole, role))


def test_a_list_of_contexts_shares_out_the_global_batch(rec):
    contexts = [mx.cpu(n) for n in range(4)]
    lists = opened(rec, context=contexts)
    assert lists.provide_data[0].shape == (10, 3, 8, 8)
    first, last = epoch = list(lists)
    assert [shard.data[0].shape[0] for shard in first] == [3, 3, 2, 2]
    assert [shard.data[0].context for shard in first] == contexts
    assert [shard.pad for shard in last] == [2, 2, 1, 2]
    assert_same_rows(epoch, opened(rec))


def test_a_device_may_get_no_rows(rec):
    assert_same_rows(opened(rec, 1, context=[mx.cpu(0), mx.cpu(1)]), opened(rec, 1))


def test_one_context_gives_plain_channels_last_batches(rec):
    data = opened(rec, context=mx.cpu(1)).next().data[0]
    assert data.context == mx.cpu(1)
    assert as_tensor(data).is_contiguous(memory_format=torch.channels_last)


def test_memory_is_used_again_only_once_every_view_of_it_is_dropped(rec):
    batches = opened(rec, 1, prefetch_buffer=1)
    kept = as_tensor(batches.next().data[0]).numpy()[0, 1]
    before = kept.copy()
    assert sum(1 for _ in batches) == 12
    assert np.array_equal(kept, before)

    pool = BufferPool((4, 4), np.float32)
    view = pool.take()[1:]
    view[...] = 7
    pool.take()[...] = 1
    del view
    assert (pool.take()[1:] == 7).all()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_device_normalises_as_the_host_does(dtype):
    normaliser = Normaliser(3, dtype, mean_g=116.8, std_b=57.4, scale=0.3, max_random_contrast=1)
    draws = np.random.default_rng(0)
    pixels, lighting = draws.integers(0, 256, (2, 4, 5, 3), np.uint8), draws.random((2, 2), "f4")
    on_host = np.empty(pixels.shape, dtype)
    for image in zip(pixels, lighting, on_host, strict=True):
        normaliser.on_host(*image)
    arguments = map(torch.from_numpy, (pixels, lighting, normaliser.constants))
    np.testing.assert_array_equal(normaliser.on_device(*arguments).numpy(), on_host, strict=True)


def test_a_module_trains_on_the_lists_as_on_whole_batches(rec, engine):
    def weights(context):
        mx.random.seed(0)
        scores = mx.sym.FullyConnected(mx.sym.Variable("data") / 255, num_hidden=13, name="fc")
        net = mx.sym.SoftmaxOutput(scores, name="softmax")
        module = mx.mod.Module(net, context=[mx.cpu(0), mx.cpu(1)], engine=engine)
        module.fit(opened(rec, context=context), num_epoch=2)
        return module.get_params()[0]["fc_weight"].asnumpy()

    assert np.array_equal(weights([mx.cpu(0), mx.cpu(1)]), weights(None))


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning")
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_gpus_get_the_batches_that_the_host_does(rec, dtype):
    contexts = [mx.gpu(0), mx.gpu(mx.num_gpus() - 1), mx.cpu()]
    shards = opened(rec, context=contexts, dtype=dtype).next()
    assert [as_tensor(shard.data[0]).is_cuda for shard in shards] == [True, True, False]
    assert_same_rows(opened(rec, 2, context=contexts, dtype=dtype), opened(rec, 2, dtype=dtype))


@pytest.mark.gpu
def test_batches_outlast_a_busy_gpu(rec):
    sums = []
    for batch in opened(rec, 1, context=mx.gpu(0), prefetch_buffer=1):
        torch.cuda._sleep(10_000_000)
        sums.append(as_tensor(batch.data[0]).double().sum())
    expected = [batch.data[0].asnumpy().sum(dtype=float) for batch in opened(rec, 1)]
    assert [value.item() for value in sums] == pytest.approx(expected)


@pytest.mark.gpu(waits=True)
def test_without_a_side_stream_batches_are_copied_plainly(rec, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("out of streams")

    monkeypatch.setattr(torch.cuda, "Stream", refuse)
    monkeypatch.setattr(_cuda, "_copy_stream", functools.cache(_cuda._copy_stream.__wrapped__))
    with pytest.warns(ModtrainWarning, match="out of streams"):
        assert_same_rows(opened(rec, context=[mx.gpu(0)]), opened(rec))
