"""What DALI's private attributes give, and what happens in a DALI without them."""

import pytest

import modtrain as mx
from modtrain.errors import ModtrainWarning
from modtrain.io.adapters import dali_internals
from modtrain.io.adapters.epoch_iterator import EpochIterator
from tests.dali.sources import ids, pipeline, plugin_iterator, readers
from tests.io.external.callbacks import NumberedBatches
from tests.io.resuming import check_every_checkpoint
from tests.records import write_records

pytestmark = pytest.mark.dali


class PublicOnly:
    """A pipeline whose private attributes have all gone."""

    def __init__(self, real):
        self.real = real

    __class__ = property(lambda self: type(self.real))

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.real, name)


def callback_pipeline():
    def graph(fn):
        return fn.external_source(NumberedBatches(), num_outputs=2, batch=True, batch_info=True)

    return pipeline(graph, 4, enable_checkpointing=True)


def test_the_installed_dali_has_what_pipelines_need():
    (made := callback_pipeline()).build()
    assert dali_internals.can_restore(made) and dali_internals.can_set_epoch(made)
    dali_internals.set_epoch(made, 3)
    assert dali_internals.epoch_of(made) == 3


def test_without_them_begin_epoch_is_warned_about():
    data = mx.dali.DALIClassificationIterator(PublicOnly(callback_pipeline()))
    with pytest.warns(ModtrainWarning, match="begin_epoch is 3"):
        assert ids(EpochIterator(data, 3)) == list(range(10))


def test_without_them_resuming_skips_ahead(tmp_path):
    records = write_records(tmp_path, 10)

    def make():
        [made] = readers(records, 1, 4, options={"enable_checkpointing": True})
        return mx.dali.DALIClassificationIterator(PublicOnly(made), reader_name="Reader")

    with pytest.warns(ModtrainWarning, match="skips ahead"):
        check_every_checkpoint(make, every=4)


def test_an_unknown_plugin_is_read_as_any_iterator_is(tmp_path, monkeypatch):
    pipelines = readers(write_records(tmp_path, 8), 1, 4)
    data = plugin_iterator("pytorch", pipelines, reader_name="Reader")
    assert dali_internals.is_plugin_iterator(data)
    monkeypatch.setattr(dali_internals, "_has", lambda *_: False)
    epochs = EpochIterator(data)
    assert [ids(epochs), ids(epochs)] == [list(range(8))] * 2
