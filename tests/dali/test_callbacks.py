"""One callback in DALI's `fn.external_source` and in `ExternalSourceIter`; and `begin_epoch`."""

import pytest

import modtrain as mx
from modtrain.errors import ModtrainWarning
from modtrain.io.adapters.epoch_iterator import EpochIterator
from tests.dali.sources import endless, external, ids, pipeline, plugin_iterator, readers
from tests.io.external.callbacks import Numbered, NumberedBatches, read
from tests.io.recording import fit_rows, regression

pytestmark = [
    pytest.mark.dali,
    pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning"),
]


def calling(source, parallel=False, batch_size=4, **options):
    batch = isinstance(source, NumberedBatches)
    modes = {"batch": batch, "batch_info": batch, "parallel": parallel}
    return pipeline(
        lambda fn: fn.external_source(source, num_outputs=2, **modes), batch_size, **options
    )


def epoch_numbers(epochs, count):
    assert all([row[0] for row in rows] == list(range(count)) for rows in epochs)
    return [number for rows in epochs for number in sorted({row[3] for row in rows})]


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize(
    ("source", "batches"),
    [(Numbered(8), 2), (NumberedBatches(10), 3), (Numbered(10), 2)],
    ids=["by sample", "by batch", "by sample, where DALI drops the short batch"],
)
def test_a_callback_gives_the_same_batches_in_dali(source, batches, parallel):
    batch = isinstance(source, NumberedBatches)
    ours = mx.io.ExternalSourceIter(source, 4, batch=batch, batch_info=batch)
    theirs = mx.dali.DALIClassificationIterator(calling(source, parallel))
    for _ in range(3):
        assert read(shard for [shard] in theirs) == read(ours)[:batches]
        ours.reset(), theirs.reset()


def test_a_size_brings_a_dropped_batch_to_light():
    data = mx.dali.DALIClassificationIterator(calling(Numbered(10)), size=10)
    with pytest.warns(ModtrainWarning, match="ended after 8 samples"):
        fit_rows(regression(), data, num_epoch=2)


def test_a_source_by_sample_keeps_its_last_batch_by_filling_it():
    data = mx.dali.DALIClassificationIterator(
        calling(Numbered(12)), size=10, last_batch_padded=True
    )
    assert epoch_numbers(fit_rows(regression(), data, num_epoch=3), 10) == [0, 1, 2]


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize(("size", "depth"), [(-1, 2), (10, 1), (10, 4)])
@pytest.mark.parametrize("has_run", [False, True])
def test_a_callback_is_told_the_epoch_that_fit_is_in(parallel, size, depth, has_run):
    source = calling(NumberedBatches(), parallel, prefetch_queue_depth=depth)
    data, module = mx.dali.DALIClassificationIterator(source, size=size), regression()
    if has_run:
        module.bind(data.provide_data, data.provide_label)
    assert epoch_numbers(fit_rows(module, data, begin_epoch=5, num_epoch=7), 10) == [5, 6]
    assert epoch_numbers(fit_rows(module, data, num_epoch=2), 10) == [7, 8]
    for epoch in (1, 2, 3, 4):
        seen = fit_rows(module, data, begin_epoch=epoch, num_epoch=epoch + 1)
        assert epoch_numbers(seen, 10) == [epoch]
        module.score(data, "mse", num_batch=[0, 1, None, 0][epoch - 1])


def test_all_pipelines_move_to_the_epoch_also_behind_a_wrapper():
    sources = [calling(Numbered(4)), calling(Numbered(8), parallel=True)]
    data = mx.io.PrefetchingIter(mx.dali.DALIClassificationIterator(sources))
    seen = fit_rows(regression(2), data, begin_epoch=5, num_epoch=7)
    assert [[row[3] for row in rows] for rows in seen] == [[5] * 12, [6] * 12]


def test_a_checkpoint_after_a_skip_holds_the_true_epoch():
    data = mx.dali.DALIClassificationIterator(calling(Numbered(8), enable_checkpointing=True))
    fit_rows(regression(), data, begin_epoch=5, num_epoch=6)
    [saved] = data.checkpoints()
    data = mx.dali.DALIClassificationIterator(
        calling(Numbered(8), enable_checkpointing=True, checkpoint=saved)
    )
    assert epoch_numbers(fit_rows(regression(), data, num_epoch=1), 8) == [6]


@pytest.fixture(params=["reader", "iterable", "plugin reader", "plugin callback"])
def unmovable(request, records):
    """An iterator over ten samples that cannot skip an epoch."""
    if request.param == "iterable":
        return mx.dali.DALIClassificationIterator(external([range(6), range(6, 10)], 6))
    if request.param == "plugin callback":
        return plugin_iterator("pytorch", calling(Numbered(10), batch_size=5))
    pipelines = readers(records(10), 2, 5, random_shuffle=True)
    if request.param == "reader":
        return mx.dali.DALIClassificationIterator(pipelines, reader_name="Reader")
    return plugin_iterator("pytorch", pipelines, reader_name="Reader")


@pytest.mark.cpu_only("DALI's own plugins cannot drive a simulated GPU")
def test_where_dali_cannot_skip_there_is_one_warning(unmovable):
    with pytest.warns(ModtrainWarning, match="begin_epoch is 5") as caught:
        seen = [ids(EpochIterator(unmovable, epoch)) for epoch in (5, 6)]
    assert (len(caught), seen) == (1, [list(range(10))] * 2)


@pytest.mark.cpu_only("DALI's own plugins cannot drive a simulated GPU")
def test_one_fit_for_each_epoch_needs_no_skip(unmovable):
    assert [ids(EpochIterator(unmovable, epoch)) for epoch in range(3)] == [list(range(10))] * 3


def test_one_fit_for_each_epoch_passes_over_no_shard(records):
    shard = readers(records(10), 5, 2)[0]
    data = mx.io.PrefetchingIter(mx.dali.DALIClassificationIterator(shard, reader_name="Reader"))
    assert [ids(EpochIterator(data, epoch)) for epoch in range(3)] == [[0, 1], [2, 3], [4, 5]]


def test_a_restored_reader_needs_no_warning(records):
    def make(**options):
        pipelines = readers(records(10), 1, 5, options={"enable_checkpointing": True, **options})
        return mx.dali.DALIClassificationIterator(pipelines, reader_name="Reader")

    list(EpochIterator(data := make()))
    assert ids(EpochIterator(make(checkpoint=data.checkpoints()[0]), 1)) == list(range(10))


@pytest.mark.parametrize("wrap", [lambda data: data, mx.io.PrefetchingIter])
def test_resizing_an_endless_source_loses_none_of_it(wrap):
    data = mx.io.ResizeIter(wrap(mx.dali.DALIClassificationIterator(endless(2)[0])), 2)
    assert [ids(EpochIterator(data, epoch)) for epoch in range(2)] == [[0, 1, 2, 3], [4, 5, 6, 7]]
