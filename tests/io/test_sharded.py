"""Batches of JAX arrays that lie on several devices."""

import numpy as np
import pytest

import modtrain as mx
from modtrain.batch.normalise import InputSpec, read_batch
from modtrain.errors import ShapeError
from modtrain.ndarray.interop import as_tensor
from tests.models import assert_same_weights, batch, mlp, ready, samples

DATA, LABELS = samples(8)


@pytest.fixture
def shard(jax):
    def shard(array, *axes, devices=(0, 1)):
        grid = np.array(jax.devices())[np.array(devices)]
        mesh = jax.sharding.Mesh(grid, ("first", "second")[: grid.ndim])
        return jax.device_put(array, jax.NamedSharding(mesh, jax.P(*axes)))

    return shard


@pytest.mark.parametrize("devices", [(0, 1), (3, 1), ((0, 1), (2, 3))])
def test_each_shard_is_a_devices_part_on_its_own_memory(shard, devices):
    data = shard(DATA, "first", devices=devices)
    read = read_batch({"images": data, "labels": LABELS}, InputSpec(("data",), ("label",)))
    assert read.pre_sliced and read.rows() == [4, 4]
    pointers = {each.data.unsafe_buffer_pointer() for each in data.addressable_shards}
    for part, rows in zip(read.shards, (slice(4), slice(4, 8)), strict=True):
        assert as_tensor(part.data[0]).data_ptr() in pointers
        assert (np.asarray(part.data[0]) == DATA[rows]).all()
        assert (np.asarray(part.labels[0]) == LABELS[rows]).all()


@pytest.mark.parametrize("axes", [("first",), (), (None, "first")])
@pytest.mark.parametrize("pad", [0, 1, 5])
def test_any_sharding_trains_and_predicts_as_the_plain_batch_does(shard, axes, pad):
    sharded = mx.io.DataBatch([shard(DATA, *axes)], [shard(LABELS, *axes[:1])], pad=pad)
    found, expected = ready(mlp(), (8, 6), 2), ready(mlp(), (8, 6))
    plain = batch(DATA, LABELS, pad=pad)
    assert found.fit([sharded], num_epoch=1) == expected.fit([plain], num_epoch=1)
    assert_same_weights(found, expected)
    outputs = found.predict([sharded]), expected.predict([plain])
    np.testing.assert_allclose(*(each.asnumpy() for each in outputs), atol=1e-6)


def test_shards_need_as_many_devices(shard):
    with pytest.raises(ShapeError, match="got 2 batches for 3 device"):
        ready(mlp(), (8, 6), 3).forward((shard(DATA, "first"), shard(LABELS, "first")))
