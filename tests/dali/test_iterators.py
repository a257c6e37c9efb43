"""The iterators' arguments, batches, resets and errors."""

import inspect
import subprocess
import sys

import numpy as np
import pytest

import modtrain as mx
from modtrain.dali import DALIClassificationIterator, DALIGenericIterator
from modtrain.errors import CallOrderError, ModtrainWarning, ShapeError
from tests.dali.sources import (
    arrays,
    endless,
    external,
    ids,
    pipeline,
    plugin_iterator,
    readers,
    shard_ids,
)
from tests.records import picture

DATA, LABEL = DALIGenericIterator.DATA_TAG, DALIGenericIterator.LABEL_TAG
TEN = list(range(10))


@pytest.fixture(params=["reader", "size", "unknown size"])
def over_ten(request, records):
    """Makes an iterator over ten samples in three batches."""

    def make(**arguments):
        if request.param == "reader":
            pipelines = readers(records(10), 2, 2, random_shuffle=True)
            return DALIClassificationIterator(pipelines, reader_name="Reader", **arguments)
        pipelines = [external([[0, 1], [2, 3], [4]], 2), external([[5, 6], [7, 8], [9]], 2)]
        size = 10 if request.param == "size" else -1
        return DALIClassificationIterator(pipelines, size, **arguments)

    return make


@pytest.mark.cpu_only("it runs no pipeline")
def test_the_module_and_its_policies_need_no_dali():
    script = """
import sys
import modtrain.dali
assert "nvidia.dali" not in sys.modules
sys.modules["nvidia.dali"] = None
from modtrain.dali import *
assert [policy.name for policy in LastBatchPolicy] == ["FILL", "DROP", "PARTIAL"]
try:
    DALIClassificationIterator([object()])
except ImportError as error:
    print(error)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install" in result.stdout, result.stderr


@pytest.mark.parametrize(
    "name", ["DALIGenericIterator", "DALIClassificationIterator", "feed_ndarray"]
)
def test_arguments_are_the_plugins_but_for_the_default_policy(dali, mxnet, name):
    from nvidia.dali.plugin import mxnet as plugin

    ours, theirs = (inspect.signature(getattr(each, name)).parameters for each in (mx.dali, plugin))
    assert list(ours) == list(theirs)
    assert all(
        ours[key].default == theirs[key].default for key in ours if key != "last_batch_policy"
    )


@pytest.mark.parametrize("policy", ["PARTIAL", "FILL", "DROP"])
@pytest.mark.parametrize("padded", [True, False])
@pytest.mark.filterwarnings("ignore:.*pad_last_batch")
@pytest.mark.cpu_only("DALI's own plugins cannot drive a simulated GPU")
def test_size_and_len_are_the_plugins(records, policy, padded):
    arguments = {"reader_name": "Reader", "last_batch_policy": mx.dali.LastBatchPolicy[policy]}
    ours, theirs = (readers(records(26), 3, 4, pad_last_batch=padded) for _ in range(2))
    ours = DALIClassificationIterator(ours, **arguments)
    theirs = plugin_iterator("pytorch", theirs, **arguments)
    assert (ours.size, len(ours), ours.batch_size) == (theirs.size, len(theirs), theirs.batch_size)


@pytest.mark.parametrize("squeeze_labels", [True, False])
@pytest.mark.cpu_only("DALI's own plugins cannot drive a simulated GPU")
def test_descriptions_and_values_are_the_plugins(records, mxnet, squeeze_labels):
    arguments = {"reader_name": "Reader", "data_layout": "NHWC", "squeeze_labels": squeeze_labels}
    ours = DALIClassificationIterator(readers(records(12), 2, 3), **arguments)
    theirs = plugin_iterator("mxnet", readers(records(12), 2, 3), **arguments)
    for role in ("provide_data", "provide_label"):
        [mine], [other] = getattr(ours, role), getattr(theirs, role)
        assert (*mine, mine.dtype, mine.layout) == (*other, other.dtype, other.layout)
    for my_shards, other_shards in zip(ours, theirs, strict=True):
        for mine, other in zip(my_shards, other_shards, strict=True):
            for found, expected in zip(
                mine.data + mine.label, other.data + other.label, strict=True
            ):
                np.testing.assert_array_equal(found.asnumpy(), expected.asnumpy(), strict=True)


def test_kept_batches_are_not_overwritten_by_later_runs(records):
    batches = list(DALIClassificationIterator(readers(records(26), 2, 2), reader_name="Reader"))
    images = {
        number: image
        for shards in batches
        for shard in shards
        for number, image in zip(shard_ids(shard), shard.data[0].asnumpy(), strict=True)
    }
    for number in range(26):
        np.testing.assert_array_equal(images[number], picture(number)[..., ::-1])


def test_outputs_are_sorted_by_tag_and_named(dali):
    def graph(fn):
        data, label = fn.external_source(lambda: arrays([1, 2]), num_outputs=2)
        return label, data, data * 10, data > 1

    output_map = [("class", LABEL), ("x", DATA), ("dense", LABEL), ("mask", DATA)]
    iterator = DALIGenericIterator([pipeline(graph, 2), pipeline(graph, 2)], output_map)
    assert iterator.provide_data == [("x", (4, 2)), ("mask", (4, 2))]
    assert iterator.provide_label == [("class", (4,)), ("dense", (4, 2))]
    shard, _ = iterator.next()
    assert shard.provide_data == [("x", (2, 2)), ("mask", (2, 2))]
    assert [each.dtype for each in shard.provide_label] == [np.int32, np.float32]
    assert [array.asnumpy().tolist() for array in shard.label] == [[1, 2], [[10, 10], [20, 20]]]
    assert shard.data[1].asnumpy().tolist() == [[False, False], [True, True]]


def test_nothing_runs_until_a_shape_is_asked_for_and_that_batch_is_not_lost(dali):
    source, asked = endless(2)
    iterator = DALIClassificationIterator(source, size=6, prepare_first_batch=True)
    assert len(iter(iterator)) == 3
    iterator.reset()
    assert not asked
    assert iterator.provide_label == [("softmax_label", (2,))]
    iterator.reset()
    assert ids(iterator) == list(range(6))


@pytest.mark.parametrize("auto_reset", [False, "no", True, "yes"])
@pytest.mark.parametrize("resets", [0, 1, 2])
@pytest.mark.parametrize("reads_the_end", [True, False])
def test_no_epoch_is_empty(over_ten, auto_reset, resets, reads_the_end):
    iterator = over_ten(auto_reset=auto_reset)
    for _ in range(3):
        loop = iter(iterator)
        assert ids(loop if reads_the_end else [next(loop) for _ in range(3)]) == TEN
        for _ in range(resets):
            iterator.reset()


@pytest.mark.parametrize("size", [-1, 2])
def test_extra_resets_skip_no_epoch(dali, size):
    def source(info):
        if info.iteration == 1:
            raise StopIteration
        return arrays([info.epoch_idx] * 2)

    epochs = pipeline(lambda fn: fn.external_source(source, num_outputs=2, batch_info=True), 2)
    iterator = DALIClassificationIterator(epochs, size, auto_reset=True)
    for epoch in range(3):
        iterator.reset()
        assert ids(iterator) == [epoch] * 2
        iterator.reset()


@pytest.mark.parametrize(("auto_reset", "goes_on"), [("no", False), (None, False), ("yes", True)])
def test_next_goes_on_after_the_end_only_with_auto_reset(over_ten, auto_reset, goes_on):
    iterator = over_ten(auto_reset=auto_reset)
    list(iterator)
    assert (next(iterator, None) is not None) == goes_on


def test_reset_in_mid_epoch_reads_on_only_when_a_batch_is_asked_for(dali):
    source, asked = endless(2)
    iterator = DALIClassificationIterator(source, size=20)
    next(iterator)
    before = len(asked)
    iterator.reset()
    assert len(asked) == before
    assert ids(iterator) == list(range(20, 40))


def test_reset_never_reads_out_a_source_that_may_be_endless(dali):
    iterator = DALIClassificationIterator(endless(2)[0])
    next(iterator)
    iterator.reset()
    assert ids([next(iterator)]) == [2, 3]


def test_an_iterator_of_unknown_size_is_true_but_has_no_len(dali):
    iterator = DALIClassificationIterator(endless(2)[0])
    assert iterator
    with pytest.raises(TypeError, match="reader_name"):
        len(iterator)


def files(folder, count, checkpoint=None, **reader_options):
    paths = [folder / f"{number}.bin" for number in range(count)]
    for path in paths:
        if not path.exists():  # Another pipeline may have it mapped.
            path.write_bytes(b"0")
    return pipeline(
        lambda fn: fn.readers.file(
            files=list(map(str, paths)),
            labels=list(range(count)),
            name="Reader",
            random_shuffle=True,
            initial_fill=8,
            pad_last_batch=True,
            **reader_options,
        ),
        batch_size=3,
        enable_checkpointing=True,
        checkpoint=checkpoint,
    )


def test_a_checkpoint_between_epochs_restores_the_next_shuffle(dali, tmp_path):
    iterator = DALIClassificationIterator(files(tmp_path, 10), reader_name="Reader")
    first = [shard_ids(shard) for [shard] in iterator]
    [checkpoint] = iterator.checkpoints()
    restored = DALIClassificationIterator(files(tmp_path, 10, checkpoint), reader_name="Reader")
    second = [shard_ids(shard) for [shard] in iterator]
    assert [shard_ids(shard) for [shard] in restored] == second != first
    next(iter(iterator))
    with pytest.raises(CallOrderError, match="mid-epoch"):
        iterator.checkpoints()


def test_restoring_uneven_shards_that_rotate_is_warned_about(dali, tmp_path):
    iterator = DALIClassificationIterator(files(tmp_path, 7, num_shards=2), reader_name="Reader")
    restored = files(tmp_path, 7, *iterator.checkpoints(), num_shards=2)
    with pytest.warns(ModtrainWarning, match="stick_to_shard"):
        DALIClassificationIterator(restored, reader_name="Reader")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"output_map": ["data", "label"]}, r"\(name, tag\) pair.*'data'"),
        ({"output_map": [("x", DATA), ("y", "target")]}, "'target'"),
        ({"output_map": [("x", DATA), ("x", LABEL)]}, "must differ"),
        ({"output_map": [("x", DATA)]}, "pipeline 0 has 2 output"),
        ({"reader_name": "reader"}, r"'reader'.*\['Reader'\]"),
        ({"reader_name": "Reader", "size": 10}, "size cannot be set"),
        ({"reader_name": "Reader", "last_batch_padded": True}, "last_batch_padded cannot be set"),
        ({"size": 0}, "size is 0"),
        ({"last_batch_policy": "PARTIAL"}, "last_batch_policy"),
        ({"data_layout": "TN"}, "data_layout"),
    ],
)
def test_a_wrong_argument_is_named(records, arguments, cause):
    arguments = {"output_map": [("x", DATA), ("y", LABEL)], **arguments}
    with pytest.raises(ValueError, match=cause):
        DALIGenericIterator(readers(records(10), 2, 2), **arguments)


def test_pipelines_that_do_not_go_together_are_named(records):
    first, _ = readers(records(10), 2, 2)
    for pipelines, cause in [
        ([], "empty"),
        ([first, first], "twice"),
        ([first, readers(records(10), 2, 3)[1]], r"batch_size.*\[2, 3\]"),
        ([first, readers(records(12), 2, 2)[1]], r"number of samples.*\[10, 12\]"),
        ([first, readers(records(10), 2, 2, pad_last_batch=False)[1]], "pad_last_batch"),
    ]:
        with pytest.raises(ValueError, match=cause):
            DALIClassificationIterator(pipelines, reader_name="Reader")
    with pytest.raises(TypeError, match="pipeline_def"):
        DALIClassificationIterator(readers)


def test_samples_of_several_shapes_are_named_and_the_next_batch_still_comes(dali):
    source = [([np.ones(2), np.ones(3)], np.zeros(2)), (np.ones((2, 2)), np.array([2.0, 3.0]))]
    ragged = pipeline(lambda fn: fn.external_source(source, num_outputs=2), 2)
    iterator = DALIClassificationIterator([external([[7, 7], [0, 1]], 2), ragged])
    with pytest.raises(ShapeError, match=r"'data' of pipeline 1.*\(2,\) and \(3,\)"):
        next(iterator)
    assert ids(iterator) == [0, 1, 2, 3]


def test_shapes_of_an_iterator_with_no_batches_are_an_error(records):
    iterator = DALIClassificationIterator(
        readers(records(10), 2, 6),
        reader_name="Reader",
        last_batch_policy=mx.dali.LastBatchPolicy.DROP,
    )
    with pytest.raises(ValueError, match="no batches.*DROP"):
        _ = iterator.provide_data
