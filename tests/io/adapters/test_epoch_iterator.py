"""Epochs of every kind of source."""

import itertools

import numpy as np
import pytest
import torch

import modtrain as mx
from modtrain.errors import ModtrainWarning
from modtrain.io.adapters.epoch_iterator import EpochIterator, one_epoch
from tests.dali.sources import endless, external, ids, plugin_iterator, readers
from tests.records import write_records

pytestmark = pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning")

TEN = list(range(10))


class Counter:
    """An iterator with nothing but `next` and `reset`."""

    def __init__(self, length=3):
        self.length, self.position, self.resets = length, 0, 0

    def next(self):
        if self.position == self.length:
            raise StopIteration
        self.position += 1
        return self.position - 1

    def reset(self):
        self.position = 0
        self.resets += 1


def labels(batches):
    """The labels of plain DataBatches, less their padding."""
    return [
        int(label)
        for batch in batches
        for label in batch.label[0].asnumpy()[: batch.label[0].shape[0] - batch.pad]
    ]


@pytest.fixture(scope="module")
def ten_records(tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("rec"), 10)


class TestOneEpoch:
    def test_resets_first_only_if_asked(self):
        source = Counter()
        source.next()
        assert list(one_epoch(source, reset=False)) == [1, 2]
        assert list(one_epoch(source, reset=False)) == []
        assert list(one_epoch(source, reset=True)) == [0, 1, 2]

    @pytest.mark.parametrize("limit", [0, 1, 2])
    def test_fetches_no_more_than_the_limit(self, limit):
        source = Counter()
        assert list(one_epoch(source, reset=True, limit=limit)) == list(range(limit))
        assert source.position == limit

    def test_limited_passes_share_a_generator(self):
        source = (number for number in itertools.count())
        assert [list(one_epoch(source, reset=True, limit=2)) for _ in range(2)] == [[0, 1], [2, 3]]

    def test_bad_input_is_named(self):
        with pytest.raises(ValueError, match="the list gave no batches"):
            list(one_epoch([], reset=True))
        with pytest.raises(ValueError, match="generator.*used up"):
            list(one_epoch((number for number in ()), reset=True))
        with pytest.raises(ValueError, match="-1"):
            list(one_epoch([0], reset=True, limit=-1))
        with pytest.raises(TypeError, match="but got a DataBatch"):
            list(one_epoch(mx.io.DataBatch([np.ones(2)]), reset=True))


class TestEpochs:
    @pytest.mark.parametrize(
        "make",
        [Counter, lambda: [0, 1, 2], lambda: torch.utils.data.DataLoader(range(3))],
        ids=["iterator", "list", "DataLoader"],
    )
    def test_each_is_whole_and_has_the_batch_that_was_peeked_at(self, make):
        epochs = EpochIterator(make())
        assert epochs.peek() == epochs.peek() == 0
        assert [list(epochs) for _ in range(3)] == [[0, 1, 2]] * 3

    def test_the_source_is_reset_after_each_and_not_before_the_first(self):
        source = Counter()
        source.next()
        epochs = EpochIterator(source)
        assert [list(epochs), list(epochs)] == [[1, 2], [0, 1, 2]]
        assert (source.resets, source.position) == (2, 0)

    def test_a_source_that_was_left_at_its_end_starts_over(self):
        source = Counter()
        epochs = EpochIterator(source)
        for _ in range(2):
            list(one_epoch(source, reset=True))
            assert list(epochs) == [0, 1, 2]

    def test_one_that_was_broken_off_does_not_shorten_the_next(self):
        epochs = EpochIterator(Counter())
        next(iter(epochs))
        assert list(epochs) == [0, 1, 2]

    def test_an_iterator_that_starts_over_in_iter_repeats_nothing(self):
        class Restarting(Counter):
            __next__ = Counter.next

            def __iter__(self):
                self.reset()
                return self

        assert list(EpochIterator(Restarting())) == [0, 1, 2]

    def test_no_batches_is_an_error(self):
        with pytest.raises(ValueError, match="Counter gave no batches"):
            EpochIterator(Counter(0)).peek()

    def test_a_generator_gives_one_and_then_an_error(self):
        epochs = EpochIterator(number for number in range(3))
        assert list(epochs) == [0, 1, 2]
        with pytest.raises(ValueError, match="generator.*used up"):
            list(epochs)


class TestRealMXNet:
    @staticmethod
    def rolling(mxnet):
        values = np.arange(10)
        return mxnet.io.NDArrayIter(values, values, 4, last_batch_handle="roll_over")

    def test_rows_that_roll_over_are_not_padding(self, mxnet):
        epochs = EpochIterator(self.rolling(mxnet))
        assert labels(epochs) + labels(epochs) == TEN + TEN

    def test_scoring_with_roll_over_is_warned_about_once(self, mxnet):
        source = self.rolling(mxnet)
        with pytest.warns(ModtrainWarning, match="last_batch_handle") as caught:
            for _ in range(2):
                list(one_epoch(source, reset=True))
        assert len(caught) == 1

    @staticmethod
    def images(mxnet, rec):
        return mxnet.io.ImageRecordIter(
            path_imgrec=rec, data_shape=(3, 8, 8), batch_size=4, preprocess_threads=1
        )

    def test_the_first_pass_of_a_padding_iterator_is_exact(self, mxnet, ten_records):
        source = self.images(mxnet, ten_records[0])
        with pytest.warns(ModtrainWarning, match="round_batch"):
            assert labels(one_epoch(source, reset=True)) == TEN

    def test_later_epochs_lose_only_the_rows_that_one_warning_tells_of(self, mxnet, tmp_path):
        epochs = EpochIterator(self.images(mxnet, write_records(tmp_path, 102)[0]))
        with pytest.warns(ModtrainWarning, match="round_batch") as caught:
            seen = [labels(epochs) for _ in range(3)]
        assert len(caught) == 1
        assert seen[0] == seen[2] == list(range(102))
        assert seen[1][:96] == list(range(2, 98))

    def test_an_iterator_that_never_pads_is_exact(self, mxnet, tmp_path):
        source = self.images(mxnet, write_records(tmp_path, 12)[0])
        for limit in (None, 1, None):
            expected = list(range(4 if limit else 12))
            assert labels(one_epoch(source, reset=True, limit=limit)) == expected


@pytest.fixture(params=["modtrain", "pytorch", pytest.param("mxnet", marks=pytest.mark.mxnet)])
def dali_iterator(request, dali):
    """Makes one of our DALI iterators, or one of a plugin's."""

    def make(pipelines, policy="PARTIAL", **arguments):
        arguments["last_batch_policy"] = mx.dali.LastBatchPolicy[policy]
        if request.param == "modtrain":
            return mx.dali.DALIClassificationIterator(pipelines, **arguments)
        return plugin_iterator(request.param, pipelines, **arguments)

    return make


@pytest.mark.parametrize("auto_reset", [False, True])
class TestDali:
    @pytest.mark.parametrize("policy", ["PARTIAL", "FILL"])
    @pytest.mark.parametrize("batch_size", [1, 3, 4])
    @pytest.mark.parametrize("prepare_first_batch", [True, False])
    def test_every_whole_pass_and_epoch_has_each_sample_once(
        self, dali_iterator, ten_records, auto_reset, policy, batch_size, prepare_first_batch
    ):
        source = dali_iterator(
            readers(ten_records, 3, batch_size, random_shuffle=True),
            policy,
            reader_name="Reader",
            auto_reset=auto_reset,
            prepare_first_batch=prepare_first_batch,
        )
        getattr(source, "provide_data", None)
        epochs = EpochIterator(source)
        for limit in (0, 1, len(source), 0):
            list(one_epoch(source, reset=True, limit=limit))
            assert ids(one_epoch(source, reset=True)) == TEN
            list(one_epoch(source, reset=True, limit=limit))
            epochs.peek()
            assert ids(epochs) == TEN

    def test_no_epoch_is_skipped(self, dali_iterator, ten_records, auto_reset):
        pipelines = readers(ten_records, 5, 2)[:1]
        source = dali_iterator(pipelines, reader_name="Reader", auto_reset=auto_reset)
        epochs = EpochIterator(source)
        seen = [ids(epochs), ids(epochs), *(ids(one_epoch(source, reset=True)) for _ in range(2))]
        assert [*seen, ids(epochs)] == [[0, 1], [2, 3], [4, 5], [6, 7], [8, 9]]

    @pytest.mark.parametrize("size", [-1, 8])
    def test_limited_passes_go_on_and_a_whole_pass_starts_over(
        self, dali_iterator, auto_reset, size
    ):
        pipeline = external([[0, 1], [2, 3], [4, 5], [6, 7]], 2)
        source = dali_iterator(pipeline, size=size, auto_reset=auto_reset)
        passes = [
            ids(one_epoch(source, reset=True, limit=limit)) for limit in (2, 2, 3, 3, 1, None)
        ]
        assert passes == [TEN[:4], TEN[4:8], TEN[:6], TEN[6:8], TEN[:2], TEN[:8]]

    @pytest.mark.parametrize("size", [-1, 8])
    def test_prefetching_changes_none_of_those_passes(self, dali_iterator, auto_reset, size):
        pipeline = external([[0, 1], [2, 3], [4, 5], [6, 7]], 2)
        inner = dali_iterator(pipeline, size=size, auto_reset=auto_reset)
        source = mx.io.PrefetchingIter(inner, prefetch=2)
        limits = (2, 2, 3, 3, 1, None, 3, None, None)
        passes = [ids(one_epoch(source, reset=True, limit=limit)) for limit in limits]
        whole = TEN[:8]
        assert passes == [
            TEN[:4],
            TEN[4:8],
            TEN[:6],
            TEN[6:8],
            [0, 1],
            whole,
            TEN[:6],
            whole,
            whole,
        ]

    def test_an_endless_source_is_never_read_out(self, dali_iterator, auto_reset):
        source = dali_iterator(endless(2)[0], auto_reset=auto_reset)
        assert [ids(one_epoch(source, reset=True, limit=1)) for _ in range(2)] == [[0, 1], [2, 3]]
        assert ids([EpochIterator(source).peek()]) == [4, 5]

    def test_drop_gives_the_same_batches_every_epoch(self, dali_iterator, ten_records, auto_reset):
        pipelines = readers(ten_records, 1, 4)
        source = dali_iterator(pipelines, "DROP", reader_name="Reader", auto_reset=auto_reset)
        for limit in (1, 2, 3):
            assert ids(EpochIterator(source)) == ids(one_epoch(source, reset=True)) == TEN[:8]
            list(one_epoch(source, reset=True, limit=limit))


@pytest.mark.dali
@pytest.mark.parametrize("framework", ["pytorch", pytest.param("mxnet", marks=pytest.mark.mxnet)])
@pytest.mark.parametrize(
    ("reader", "policy", "arguments", "setting"),
    [
        ({"pad_last_batch": False}, "FILL", {"reader_name": "Reader"}, "pad_last_batch"),
        ({"pad_last_batch": False}, "PARTIAL", {"reader_name": "Reader"}, "pad_last_batch"),
        ({"shard_id": 0}, "PARTIAL", {"reader_name": "Reader"}, "shard_id"),
        ({}, "DROP", {"reader_name": "Reader"}, "last_batch_policy"),
        ({}, "PARTIAL", {"size": 10, "last_batch_padded": True}, "reader_name"),
    ],
)
def test_a_plugin_that_cannot_be_exact_is_warned_about_once(
    ten_records, framework, reader, policy, arguments, setting
):
    pipelines = readers(ten_records, 3, 3, **reader)
    policy = mx.dali.LastBatchPolicy[policy]
    source = plugin_iterator(framework, pipelines, last_batch_policy=policy, **arguments)
    with pytest.warns(ModtrainWarning, match=setting) as caught:
        batches = [*EpochIterator(source), *one_epoch(source, reset=True)]
    assert len(caught) == 1
    assert {len(shards) for shards in batches} == {3}
