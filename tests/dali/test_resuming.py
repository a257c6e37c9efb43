"""Resuming DALI pipelines in mid-epoch."""

import itertools

import pytest

import modtrain as mx
from modtrain.errors import ModtrainWarning
from modtrain.io.adapters.epoch_iterator import EpochIterator, source_state
from tests.dali.sources import external, ids, pipeline, plugin_iterator, readers
from tests.io.external.callbacks import Numbered, NumberedBatches
from tests.io.resuming import check_every_checkpoint, content, resumed_run, unbroken_run

pytestmark = [
    pytest.mark.dali,
    pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning"),
]

SAVING = {"enable_checkpointing": True}


def shards(records, count=3, policy="PARTIAL", options=SAVING, shuffle=True):
    pipelines = readers(records(10), count, 2, options=options, random_shuffle=shuffle)
    return mx.dali.DALIClassificationIterator(
        pipelines, reader_name="Reader", last_batch_policy=mx.dali.LastBatchPolicy[policy]
    )


def augmented(source, parallel=False, **options):
    def graph(fn):
        batch = isinstance(source, NumberedBatches)
        modes = {"batch": batch, "batch_info": batch, "parallel": parallel}
        data, labels = fn.external_source(source, num_outputs=2, **modes)
        return data + fn.random.uniform(data), labels

    return pipeline(graph, 4, **options)


@pytest.mark.parametrize("policy", ["PARTIAL", "FILL", "DROP"])
def test_shuffled_uneven_shards_resume_exactly(records, policy):
    check_every_checkpoint(lambda: shards(records, policy=policy))


def test_a_large_checkpoint_serves_for_several_batches(records, monkeypatch):
    size = len(shards(records, 1).checkpoints()[0])
    monkeypatch.setattr("modtrain.dali.cursor._CHECKPOINT_BYTES_PER_BATCH", size * 2 // 5)
    states = [save[1]["at"] for save in unbroken_run(lambda: shards(records, 1))[1][1:7]]
    assert [state["anchor"]["given"] for state in states] == [0, 0, 0, 3, 3, 3]
    check_every_checkpoint(lambda: shards(records, 1))


@pytest.mark.parametrize(("size", "parallel"), [(-1, False), (10, False), (-1, True)])
def test_callbacks_resume_exactly(size, parallel):
    def make():
        source = augmented(NumberedBatches(), parallel, **SAVING)
        return mx.dali.DALIClassificationIterator(source, size=size, auto_reset=size > 0)

    check_every_checkpoint(make, every=4 if parallel else 1)


def test_sources_that_end_apart_resume_exactly():
    check_every_checkpoint(
        lambda: mx.dali.DALIClassificationIterator(
            [augmented(Numbered(count), **SAVING) for count in (4, 12)]
        )
    )


@pytest.mark.parametrize("wrap", [mx.io.PrefetchingIter, lambda d: mx.io.ResizeIter(d, 3, False)])
def test_wrapped_pipelines_resume_exactly(records, wrap):
    check_every_checkpoint(lambda: wrap(shards(records)))


def test_shapes_are_those_of_a_full_batch_at_any_state():
    def make():
        return mx.dali.DALIClassificationIterator(augmented(NumberedBatches(), **SAVING))

    for epoch, state, *_ in unbroken_run(make)[1][3:5]:
        EpochIterator(data := make(), epoch, state)
        assert data.provide_data[0].shape[0] == 4


def test_asking_for_shapes_does_not_move_the_state(records):
    data = shards(records)
    assert data.provide_data
    resumed = EpochIterator(shards(records), 0, EpochIterator(data).state_dict())
    assert content(list(resumed)) == content(list(data))


@pytest.mark.parametrize("options", [SAVING, {}])
@pytest.mark.parametrize("wrap", [lambda data: data, mx.io.PrefetchingIter])
def test_the_same_iterator_just_goes_on(records, options, wrap):
    epochs = EpochIterator(data := wrap(shards(records, options=options)))
    first = list(itertools.islice(epochs, 1))
    assert ids([*first, *EpochIterator(data, 0, epochs.state_dict())]) == list(range(10))


@pytest.mark.parametrize("reason", ["enable_checkpointing", "have run already"])
def test_pipelines_that_cannot_be_restored_skip_ahead(records, reason):
    def make():
        return shards(records, 1, options={} if "enable" in reason else SAVING, shuffle=False)

    log, saves = unbroken_run(make)
    data = make()
    assert data.provide_data
    with pytest.warns(ModtrainWarning, match=f"{reason}.*batch 2 of epoch 1") as caught:
        assert resumed_run(data, saves[9]) == log[saves[9][-1] :]
    assert len(caught) == 1


@pytest.mark.filterwarnings("ignore:Checkpointing enabled")
def test_an_iterable_source_is_not_in_a_checkpoint_and_skips_ahead():
    def make():
        return mx.dali.DALIClassificationIterator(external([[0, 1], [2, 3]], 2, **SAVING))

    assert source_state(make()) is None
    with pytest.warns(ModtrainWarning, match="skips ahead"):
        check_every_checkpoint(make)


@pytest.mark.cpu_only("DALI's own plugins cannot drive a simulated GPU")
def test_the_plugins_iterator_skips_ahead(records):
    def make():
        return plugin_iterator("pytorch", readers(records(10), 1, 4), reader_name="Reader")

    with pytest.warns(ModtrainWarning, match="skips ahead") as caught:
        resumed = check_every_checkpoint(make)
    assert len(caught) == resumed


@pytest.mark.filterwarnings("ignore:begin_epoch is")
def test_another_number_of_pipelines_starts_the_epoch_over(records):
    epochs = EpochIterator(shards(records))
    next(iter(epochs))
    with pytest.warns(ModtrainWarning, match="number of pipelines was 3 and is now 2"):
        epochs = EpochIterator(shards(records, 2), 0, epochs.state_dict())
    assert (epochs.resumed, ids(epochs)) == (False, list(range(10)))
