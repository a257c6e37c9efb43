import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import modtrain as mx
from modtrain.errors import CallOrderError, ShapeError
from modtrain.io import NDArrayIter
from modtrain.ndarray.interop import as_tensor

TEN = np.arange(10)


@pytest.fixture(autouse=True)
def _numpy_left_unseeded():
    yield
    np.random.set_bit_generator(np.random.MT19937())


def rows(batches):
    return [batch.data[0].asnumpy().tolist() for batch in batches]


def epochs(batches, count):
    for _ in range(count):
        yield list(batches)
        batches.reset()


def described(descriptions):
    return [(each.name, each.shape, each.dtype, each.layout) for each in descriptions]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("handle", ["pad", "discard", "roll_over"])
@pytest.mark.parametrize("count", [8, 10, 11])
def test_batches_are_mxnets_under_one_numpy_seed(mxnet, count, handle, shuffle):
    data, label = np.arange(count * 2).reshape(count, 2), np.arange(count)

    def run(library):
        np.random.seed(3)
        batches = library.io.NDArrayIter(data, label, 4, shuffle, handle)
        return [
            [
                (rows([batch]), batch.label[0].asnumpy().tolist(), handle == "pad" and batch.pad)
                for batch in epoch
            ]
            for epoch in epochs(batches, 5)
        ]

    assert run(mx) == run(mxnet)


@pytest.mark.parametrize(
    "arrays",
    [TEN, [TEN], [TEN] * 11, {"b": TEN.astype("uint8"), "a": np.zeros((10, 3), "float16")}],
    ids=["array", "list of one", "list of eleven", "dict"],
)
def test_names_order_and_types_are_mxnets(mxnet, arrays):
    ours, theirs = (
        library.io.NDArrayIter(arrays, arrays, 4, data_name="x") for library in (mx, mxnet)
    )
    assert described(ours.provide_data) == described(theirs.provide_data)
    assert described(ours.provide_label) == described(theirs.provide_label)


def test_a_real_mxnet_array_keeps_its_type(mxnet):
    batch = NDArrayIter(mxnet.nd.array(TEN, dtype="int32"), batch_size=3).next()
    assert (batch.data[0].dtype, rows([batch])) == (np.int32, [[0, 1, 2]])


def test_our_arrays_keep_type_and_context_and_others_become_float32():
    ours = mx.nd.NDArray(torch.arange(20)[::2], mx.cpu(1))
    batch = NDArrayIter(ours, torch.arange(10), 3).next()
    assert (batch.data[0].dtype, batch.data[0].context) == (np.int64, mx.cpu(1))
    assert rows([batch]) == [[0, 2, 4]]
    assert batch.label[0].dtype == np.float32


@pytest.mark.gpu
def test_rows_of_a_gpu_array_stay_on_the_gpu():
    batches = list(NDArrayIter(torch.arange(5, device="cuda"), batch_size=3))
    assert all(as_tensor(batch.data[0]).is_cuda for batch in batches)
    assert rows(batches) == [[0, 1, 2], [3, 4, 0]]


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(count=st.integers(1, 20), batch_size=st.integers(1, 25), shuffle=st.booleans())
def test_without_its_pad_every_epoch_has_each_row_once(count, batch_size, shuffle):
    values = np.arange(count)
    for epoch in epochs(NDArrayIter(values, -values, batch_size, shuffle), 3):
        assert [batch.pad for batch in epoch][:-1] == [0] * (len(epoch) - 1)
        assert epoch[-1].pad == -count % batch_size
        data = np.ravel(np.array(rows(epoch)).reshape(-1, batch_size))
        assert sorted(data[:count]) == list(values)
        assert np.array_equal(np.concatenate([b.label[0].asnumpy() for b in epoch]), -data)


def test_rolled_over_rows_are_not_padding_and_survive_a_second_reset():
    batches = NDArrayIter(TEN, batch_size=4, last_batch_handle="roll_over")
    list(batches)
    batches.reset()
    batches.reset()
    second = list(batches)
    assert rows(second) == [[8, 9, 0, 1], [2, 3, 4, 5], [6, 7, 8, 9]]
    assert [batch.pad for batch in second] == [0, 0, 0]


def test_hard_reset_and_a_reset_in_mid_epoch_roll_nothing_over():
    batches = NDArrayIter(TEN, batch_size=4, last_batch_handle="roll_over")
    list(batches)
    batches.hard_reset()
    assert rows([batches.next()]) == [[0, 1, 2, 3]]
    batches.reset()
    assert rows([batches.next()]) == [[0, 1, 2, 3]]


def test_our_seed_repeats_a_shuffle():
    def run(seed):
        mx.random.seed(seed)
        return rows(NDArrayIter(TEN, batch_size=10, shuffle=True))

    assert run(1) == run(1) != run(2)


@pytest.mark.parametrize(
    "wrap", [np.asarray, torch.from_numpy, lambda a: mx.nd.NDArray(as_tensor(a))]
)
def test_writing_into_a_batch_changes_neither_the_source_nor_the_next_epoch(wrap):
    source = TEN.astype(np.float32)
    batches = NDArrayIter(wrap(source), batch_size=5)
    batches.next().data[0][:] = -1
    batches.reset()
    assert source.tolist() == TEN.tolist()
    assert rows(batches) == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]


def test_one_pickled_without_its_shortcuts_goes_on():
    source = NDArrayIter(TEN, batch_size=5)
    del source._ordered_until, source._data_rows[0]._is_contiguous
    restored = pickle.loads(pickle.dumps(source))
    assert rows(restored) == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]
    restored.reset()
    assert rows(restored) == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]


def test_an_array_with_gaps_gives_its_own_rows():
    source = mx.nd.NDArray(torch.arange(12.0)[::2])
    assert rows(NDArrayIter(source, batch_size=4)) == [[0, 2, 4, 6], [8, 10, 0, 2]]


def test_a_time_major_layout_is_cut_along_its_second_axis():
    data = np.arange(12).reshape(3, 4)
    batches = NDArrayIter(data, np.arange(4), 2, layout="TN")
    assert described(batches.provide_data) == [("data", (3, 2), np.float32, "TN")]
    assert described(batches.provide_label) == [("softmax_label", (2,), np.float32, "N")]
    assert rows(batches) == [data[:, :2].tolist(), data[:, 2:].tolist()]


def test_a_pickled_copy_goes_on_from_the_same_batch():
    batches = NDArrayIter(TEN, batch_size=5)
    batches.next()
    assert rows(pickle.loads(pickle.dumps(batches))) == [[5, 6, 7, 8, 9]]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"label": TEN[:9]}, ShapeError, "'softmax_label' has 9 rows, but 'data' has 10"),
        ({"label": list(range(10))}, ShapeError, "pass np.array"),
        ({"data": TEN[:0]}, ShapeError, "no rows"),
        ({"data": []}, ValueError, "at least one data array"),
        ({"data": np.array(["a"])}, TypeError, "'data' is not an array of numbers"),
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"batch_size": 2.0}, TypeError, "batch_size must be an integer"),
        ({"last_batch_handle": "keep"}, ValueError, "last_batch_handle .* 'keep'"),
        ({"batch_size": 11, "last_batch_handle": "discard"}, ShapeError, "10 rows do not fill"),
        ({"layout": "CHW"}, ValueError, "batch axis"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        NDArrayIter(**{"data": TEN, **arguments})


def test_there_is_no_batch_before_iter_next():
    with pytest.raises(CallOrderError, match="iter_next"):
        NDArrayIter(TEN).getdata()
