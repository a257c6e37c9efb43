"""Copies out of DALI's buffers."""

import numpy as np
import pytest
import torch

import modtrain as mx
from modtrain.dali import DALIClassificationIterator, feed_ndarray
from modtrain.errors import ShapeError
from modtrain.ndarray.interop import as_tensor
from tests.dali.sources import arrays, pipeline

VALUES = np.arange(6, dtype=np.float32).reshape(3, 2)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=DEVICES)
def output(request, dali):
    """A tensor list of VALUES."""
    on_gpu = request.param == "cuda"
    source = pipeline(
        lambda fn: [fn.external_source(lambda: VALUES, device="gpu" if on_gpu else "cpu")],
        batch_size=3,
        place=None,
        device_id=0 if on_gpu else None,
    )
    source.build()
    yield source.run()[0]


@pytest.mark.parametrize("device", DEVICES)
def test_feed_ndarray_fills_arrays_and_views_of_them(output, device):
    for source in (output, output.as_tensor()):
        whole, wide = torch.zeros(3, 2, device=device), torch.zeros(3, 4, device=device)
        feed_ndarray(source, mx.nd.NDArray(whole))
        feed_ndarray(source, wide[:, ::2])
        assert whole.tolist() == wide[:, ::2].tolist() == VALUES.tolist()
        assert not wide[:, 1::2].any()


def test_feed_ndarray_fills_a_real_mxnet_array(output, mxnet):
    array = mxnet.nd.zeros((3, 2))
    feed_ndarray(output.as_tensor(), array)
    np.testing.assert_array_equal(array.asnumpy(), VALUES)


@pytest.mark.parametrize(
    ("array", "error", "cause"),
    [
        (torch.zeros(2, 2), ShapeError, r"\(3, 2\).*\(2, 2\)"),
        (torch.zeros(3, 2, dtype=torch.float16), TypeError, "float32.*float16"),
        (np.zeros((3, 2), np.float32), TypeError, "ndarray"),
    ],
)
def test_feed_ndarray_leaves_an_array_that_does_not_fit_as_it_was(output, array, error, cause):
    with pytest.raises(error, match=cause):
        feed_ndarray(output.as_tensor(), array)
    assert not array.any()


@pytest.mark.gpu
def test_gpu_batches_stay_on_the_gpu_and_are_right_on_a_busy_stream(dali):
    source = [arrays([number] * 4) for number in range(20)]

    def graph(fn):
        data, label = fn.external_source(source, num_outputs=2)
        return data.gpu(), label

    kept = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for [shard] in DALIClassificationIterator(pipeline(graph, 4, device_id=0)):
            assert (shard.data[0].context, shard.label[0].context) == (mx.gpu(0), mx.cpu(0))
            kept.append(as_tensor(shard.data[0]).sum())
            # DALI runs ahead while the next copy waits behind this.
            torch.cuda._sleep(10_000_000)
        assert [total.item() for total in kept] == [8 * number for number in range(20)]
