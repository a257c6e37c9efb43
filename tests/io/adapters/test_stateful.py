"""A source with `state_dict` and `load_state_dict` resumes exactly, and reads nothing again."""

import itertools

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler, RandomSampler, TensorDataset

import modtrain as mx
from modtrain.errors import ModtrainWarning
from modtrain.io import NDArrayIter, PrefetchingIter, ResizeIter
from modtrain.io.adapters.epoch_iterator import EpochIterator, load_source_state, source_state
from tests.io.resuming import (
    check_every_checkpoint,
    content,
    resumed_run,
    seed_all,
    stored,
    train,
    unbroken_run,
)
from tests.models import samples
from tests.records import write_records
from tests.runs import Killed, dies_at, long_run

pytestmark = pytest.mark.filterwarnings(
    "error::modtrain.errors.ModtrainWarning", "ignore:'set_vital'", "ignore:This DataLoader will"
)

ROWS = np.arange(10)


class Counting(mx.io.DataIter):
    """Its order comes from a seed that the new process does not have."""

    def __init__(self):
        super().__init__(1)
        self.seed, self.start, self.reads = np.random.randint(10**6), 0, 0

    def reset(self):
        self.seed, self.start = self.seed + 1, 0

    def next(self):
        if self.start == 3:
            raise StopIteration
        self.start, self.reads = self.start + 1, self.reads + 1
        return [self.seed, self.start]

    def state_dict(self):
        return {"seed": self.seed, "start": self.start}

    def load_state_dict(self, state):
        self.seed, self.start = state["seed"], state["start"]


class Restarting:
    """A loaded state takes effect in the next `__iter__`. Its state holds the epoch it was told."""

    epoch = given = pending = 0

    def __iter__(self):
        self.given, self.pending = self.pending, 0
        while self.given < 3:
            self.given += 1
            yield [self.epoch, self.given]

    def set_epoch(self, epoch):
        self.epoch = epoch

    def state_dict(self):
        return {"epoch": self.epoch, "given": self.given}

    def load_state_dict(self, state):
        self.epoch, self.pending = state["epoch"], state["given"]


class Numbered(NDArrayIter):
    """It extends the inherited state with its own."""

    count = 0

    def next(self):
        batch = super().next()
        self.count += 1
        return [self.count, batch]

    def state_dict(self):
        return {"base": super().state_dict(), "count": self.count}

    def load_state_dict(self, state):
        super().load_state_dict(state["base"])
        self.count = state["count"]


@pytest.fixture(scope="module")
def torchdata():
    return pytest.importorskip("torchdata.stateful_dataloader")


def loader(torchdata, order="shuffled", **options):
    orders = {
        "in order": dict,
        "shuffled": lambda: {"shuffle": True},
        "own generator": lambda: {
            "shuffle": True,
            "generator": torch.Generator().manual_seed(np.random.randint(99)),
        },
        "torch's sampler": lambda: {"sampler": RandomSampler(ROWS)},
        "distributed": lambda: {"sampler": DistributedSampler(ROWS, 1, 0)},
        "stateful distributed": lambda: {
            "sampler": torchdata.sampler.StatefulDistributedSampler(ROWS, 1, 0)
        },
    }
    return torchdata.StatefulDataLoader(ROWS, 4, **orders[order](), **options)


@pytest.mark.parametrize(
    "wrap", [lambda source: source, PrefetchingIter, lambda source: ResizeIter(source, 2, False)]
)
@pytest.mark.parametrize("make", [Counting, Restarting, lambda: Numbered(ROWS, ROWS, 4, True)])
def test_a_users_source_resumes_exactly(make, wrap):
    check_every_checkpoint(lambda: wrap(make()))


@pytest.mark.parametrize(
    "order",
    [
        "in order",
        "shuffled",
        "own generator",
        "torch's sampler",
        "distributed",
        "stateful distributed",
    ],
)
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_data_loader_resumes_exactly(torchdata, order, workers):
    every = 1 if not workers else 2 if order == "shuffled" else 5
    check_every_checkpoint(lambda: loader(torchdata, order, num_workers=workers), every=every)


def test_persistent_workers_resume_exactly(torchdata):
    check_every_checkpoint(lambda: loader(torchdata, num_workers=1, persistent_workers=True))


def test_taking_states_changes_nothing(torchdata):
    log, _ = unbroken_run(lambda: loader(torchdata))
    seed_all(1)
    plain = loader(torchdata)
    assert [content(batch) for batch in plain] == [step[1] for step in log[:3]]
    seed_all(1)
    assert train(EpochIterator(loader(torchdata))) == log


@pytest.mark.parametrize("kind", ["iterator", "restarting", "torchdata"])
def test_a_state_from_between_the_last_batch_and_the_reset_has_no_batches_left(request, kind):
    makers = {"iterator": Counting, "restarting": Restarting}
    make = makers.get(kind, lambda: loader(request.getfixturevalue("torchdata")))
    epochs = EpochIterator(make())
    list(epochs.remaining())
    resumed = EpochIterator(make(), 0, stored(epochs.state_dict()))
    epochs.advance()
    assert list(resumed) == []
    assert content(list(resumed)) == content(list(epochs))


@pytest.mark.parametrize(("workers", "step"), [(0, 4), (0, 6), (0, 9), (2, 9)])
def test_fit_resumes_a_stateful_data_loader_without_replay(torchdata, tmp_path, workers, step):
    reads = []

    class Watched(TensorDataset):
        def __getitem__(self, index):
            reads.append(index)
            return super().__getitem__(index)

    def source():
        dataset = Watched(*map(torch.from_numpy, samples(43, (3, 8, 8))))
        return torchdata.StatefulDataLoader(dataset, 8, shuffle=True, num_workers=workers)

    expected, _ = long_run(source=source)
    with pytest.raises(Killed):
        long_run(mx.callback.Checkpoint(tmp_path, every=1), dies_at(step + 1), source=source)
    reads.clear()
    resumed, _ = long_run(mx.callback.Checkpoint(tmp_path, every=1), seed=5, source=source)
    for name, weight in expected.get_params()[0].items():
        np.testing.assert_array_equal(resumed.get_params()[0][name].asnumpy(), weight.asnumpy())
    assert workers or len(reads) == 3 * 43 - (step // 6 * 43 + step % 6 * 8)


def test_a_state_of_the_first_release_is_replayed(torchdata):
    log, saves = unbroken_run(lambda: loader(torchdata))
    for save in saves:
        del save[1]["snapshot"]
        with pytest.warns(ModtrainWarning, match="skips ahead"):
            assert resumed_run(loader(torchdata), save) == log[save[-1] :]


@pytest.mark.parametrize("workers", [0, 1])
def test_another_number_of_workers_starts_the_epoch_over(torchdata, workers):
    epochs = EpochIterator(loader(torchdata, num_workers=2))
    next(iter(epochs))
    with pytest.warns(ModtrainWarning, match="epoch 0 starts over"):
        epochs = EpochIterator(loader(torchdata, num_workers=workers), 0, epochs.state_dict())
    assert sorted(torch.cat(list(epochs)).tolist()) == list(ROWS)


def test_an_epoch_that_was_cut_short_is_not_continued(torchdata):
    with pytest.warns(ModtrainWarning, match="left in mid-epoch"):
        check_every_checkpoint(lambda: ResizeIter(loader(torchdata), 2), every=2)


def test_a_state_that_needs_pickle_is_replayed():
    class Unstorable(Restarting):
        def state_dict(self):
            return {"generator": np.random.default_rng(0)}

    with pytest.warns(ModtrainWarning, match="cannot hold a Generator.*skips ahead"):
        check_every_checkpoint(Unstorable)


def test_a_proxy_does_not_borrow_the_state_of_its_source():
    class Proxy:
        def __init__(self):
            self.inner = NDArrayIter(ROWS, ROWS, 4)

        def __getattr__(self, name):
            return getattr(self.inner, name)

    assert source_state(Proxy()) is None


def test_a_state_that_the_source_refuses_starts_the_epoch_over():
    epochs = EpochIterator(Counting())
    next(iter(epochs))
    state = epochs.state_dict()
    state["snapshot"]["state"].clear()
    with pytest.warns(ModtrainWarning, match="epoch 0 starts over: .*KeyError"):
        assert len(list(EpochIterator(Counting(), 0, state))) == 3


def test_nothing_is_read_again():
    epochs = EpochIterator(Counting())
    list(itertools.islice(epochs, 2))
    assert len(list(EpochIterator(source := Counting(), 0, epochs.state_dict()))) == 1
    assert source.reads == 1


def test_a_validation_iterator_is_restored():
    (source := Counting()).next()
    assert load_source_state(fresh := Counting(), stored(source_state(source)))
    assert fresh.next() == source.next()


@pytest.mark.parametrize("ending", ["pad", "roll_over"])
@pytest.mark.parametrize("shuffle", [True, False])
def test_image_iter_resumes_exactly(tmp_path, shuffle, ending):
    rec, idx = write_records(tmp_path, 10)
    options = {"path_imgidx": idx if shuffle else None, "shuffle": shuffle, "rand_crop": True}
    check_every_checkpoint(
        lambda: mx.image.ImageIter(4, (3, 4, 4), 1, rec, last_batch_handle=ending, **options)
    )
