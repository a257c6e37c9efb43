"""`PrefetchingIter`."""

import itertools
import threading
import traceback
from collections import namedtuple

import numpy as np
import pytest
import torch

import modtrain as mx
from modtrain.batch.normalise import InputSpec, read_batch
from modtrain.errors import ShapeError
from modtrain.io import DataBatch, NDArrayIter, PrefetchingIter
from modtrain.io.adapters.epoch_iterator import one_epoch
from modtrain.ndarray.interop import as_tensor
from tests.io.external.callbacks import labels, read
from tests.models import cpus

TEN = np.arange(10)
RENAMES = [{"data": "a"}, {"data": "b"}], [{"softmax_label": "y"}, {"softmax_label": "z"}]
Simple = namedtuple("Simple", ["data"])


def threads():
    return {thread for thread in threading.enumerate() if thread.name == "modtrain-read-ahead"}


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("renamed", [False, True])
def test_it_gives_mxnets_batches(mxnet, count, renamed):
    def observe(library):
        iters = [library.io.NDArrayIter(TEN + 100 * i, TEN - i, 4) for i in range(count)]
        data = library.io.PrefetchingIter(iters, *(names[:count] for names in RENAMES if renamed))
        seen = [data.provide_data, data.provide_label, data.batch_size, data.n_iter]
        for limit in (None, 1, None):
            batches = list(itertools.islice(data, limit))
            seen += [read(batches), [batch.pad for batch in batches]]
            seen += [batch.provide_data for batch in batches if renamed or count > 1]
            data.reset()
        return seen

    assert observe(mx) == observe(mxnet)


def test_it_reads_ahead_by_its_depth_and_no_further():
    asked, third = [], threading.Event()

    def source():
        for number in itertools.count():
            asked.append(number)
            if number == 2:
                third.set()
            yield number

    data = PrefetchingIter(source(), prefetch=2)
    assert data.next() == 0
    assert third.wait(60)
    del data
    assert asked == [0, 1, 2]


@pytest.mark.parametrize(
    "library", ["numpy", "torch", "modtrain", pytest.param("MXNet", marks=pytest.mark.mxnet)]
)
@pytest.mark.parametrize(
    "kind",
    [
        lambda array: DataBatch([array]),
        lambda array: [DataBatch([array])],
        lambda array: Simple([array]),
        lambda array: {"data": array},
        lambda array: ({"data": array},),
        lambda array: (array,),
        lambda array: array,
    ],
)
def test_batches_keep_their_kind_and_survive_a_source_that_reuses_them(request, library, kind):
    zeros = {"numpy": np.zeros, "torch": torch.zeros, "modtrain": mx.nd.zeros}.get(library)
    buffer = (zeros or request.getfixturevalue("mxnet").nd.zeros)(1)
    given = kind(buffer)

    def source():
        for number in range(3):
            buffer[:] = number
            yield given

    batches = list(PrefetchingIter(source()))
    arrays = [read_batch(batch, InputSpec(("data",), ())).shards[0].data[0] for batch in batches]
    assert [as_tensor(array).item() for array in arrays] == [0, 1, 2]
    assert (type(batches[0]), type(arrays[0])) == (type(given), type(buffer))


def test_mxnets_own_iterators_reuse_their_buffers_to_no_harm(mxnet, tmp_path):
    np.savetxt(path := tmp_path / "ids.csv", range(120), fmt="%d")
    files = {"data_csv": str(path), "label_csv": str(path)}
    inner = mxnet.io.CSVIter(**files, data_shape=(1,), batch_size=2)
    assert labels(list(PrefetchingIter(inner, prefetch=8))) == list(range(120))


@pytest.mark.parametrize("count", [1, 2])
def test_what_an_iterator_adds_to_a_batch_is_kept(count):
    given = DataBatch([TEN], bucket_key=7, index=TEN)
    given.weights = "any"
    batch = PrefetchingIter([[given] for _ in range(count)]).next()
    assert (batch.bucket_key, batch.weights, batch.index.tolist()) == (7, "any", list(range(10)))


class TestJoining:
    def test_lists_are_joined_device_by_device(self):
        def dataset(offset):
            return mx.io.DatasetIter([(n + offset, n) for n in range(5)], 4, context=cpus(2))

        data = PrefetchingIter([dataset(10), dataset(20)], *RENAMES)
        assert data.provide_data == [("a", (4,)), ("b", (4,))]
        first, last = data
        assert read(first)[1] == [[12, 13], [22, 23], [2, 3], [2, 3]]
        assert read(last) == [[[14], [24], [4], [4]], [[], [], [], []]]
        assert last[0].provide_label == [("y", (1,)), ("z", (1,))]

    def test_dicts_give_a_dict_and_tuples_their_data_first(self):
        sources = [[{"data": 1, "softmax_label": 2}], [{"data": 3}]]
        assert PrefetchingIter(sources, *RENAMES).next() == {"a": 1, "y": 2, "b": 3}
        batch = PrefetchingIter([[(TEN, TEN + 1)], [(TEN + 2, TEN + 3)]]).next()
        assert [array[0] for array in batch.data + batch.label] == [0, 2, 1, 3]

    def test_renaming_keeps_the_layout(self):
        inner = NDArrayIter(np.zeros((3, 8)), batch_size=4, layout="TN")
        data = PrefetchingIter(inner, [{"data": "words"}])
        assert data.provide_data == data.next().provide_data == [("words", (3, 4))]
        assert data.provide_data[0].layout == "TN"

    @pytest.mark.parametrize(
        ("sources", "message"),
        [
            ([[(TEN,)], [(TEN,), (TEN,)]], "iterator 0 .* has ended"),
            ([[DataBatch([TEN], pad=1)], [DataBatch([TEN])]], r"pads of \[1, 0\]"),
            ([[DataBatch([TEN])], [[DataBatch([TEN])] * 2]], "a single batch and a list of 2"),
            ([[{"data": TEN}], [{"data": TEN}]], "'data'.*rename_data"),
        ],
    )
    def test_sources_that_do_not_match_are_an_error(self, sources, message):
        with pytest.raises(ShapeError, match=message):
            list(PrefetchingIter(sources))


def test_an_error_arrives_in_its_turn_with_its_traceback_and_stays_until_reset():
    class Faulty:
        def __iter__(self):
            yield 1
            yield 1 / 0

    data = PrefetchingIter(Faulty(), prefetch=3)
    assert data.next() == 1
    for _ in range(2):
        with pytest.raises(ZeroDivisionError) as caught:
            data.next()
    assert "yield 1 / 0" in "".join(traceback.format_exception(caught.value))
    data.reset()
    assert data.next() == 1


def test_limited_passes_lose_nothing_of_a_generator():
    data = PrefetchingIter(itertools.count(), prefetch=3)
    assert [list(one_epoch(data, reset=True, limit=2)) for _ in range(2)] == [[0, 1], [2, 3]]


def test_a_subclass_is_reset_before_a_pass():
    class Counting(PrefetchingIter):
        resets = 0

        def reset(self):
            self.resets += 1
            super().reset()

    one_epoch(data := Counting(range(3)), reset=True)
    assert data.resets == 1


@pytest.mark.parametrize("leave", [list, PrefetchingIter.reset, None])
def test_no_thread_is_left_behind(leave):
    others = threads()
    data = PrefetchingIter([NDArrayIter(TEN), NDArrayIter(TEN)])
    data.next()
    assert len(threads() - others) == 2
    if leave:
        leave(data)
    else:
        del data
    assert threads() <= others


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([],), ValueError, "empty"),
        (([range(3)] * 2,), ValueError, "twice"),
        (([DataBatch([TEN])],), TypeError, r"pass \[batches\]"),
        ((range(3), {"data": "a"}), ValueError, "rename_data takes a list"),
        ((range(3), None, RENAMES[1]), ValueError, "rename_label"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        PrefetchingIter(*arguments)
