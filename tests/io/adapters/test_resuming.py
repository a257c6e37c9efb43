"""Resuming from a state gives what the unbroken run gave."""

import itertools
import struct

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import modtrain as mx
from modtrain.errors import ModtrainWarning
from modtrain.io import DatasetIter, ExternalSourceIter, NDArrayIter, PrefetchingIter, ResizeIter
from modtrain.io.adapters.base import NoBatches, quietly
from modtrain.io.adapters.epoch_iterator import (
    EpochIterator,
    load_source_state,
    one_epoch,
    source_state,
)
from tests.io.resuming import check_every_checkpoint, content, seed_all, stored, train, unbroken_run
from tests.records import write_records

pytestmark = pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning")

ROWS = np.arange(10)


def arrays(batch_size=4, handle="pad", kind=NDArrayIter, **names):
    return kind(ROWS, ROWS, batch_size, shuffle=True, last_batch_handle=handle, **names)


def noisy(info):
    if info.idx_in_epoch >= 10:
        raise StopIteration
    return np.array([info.idx_in_epoch, info.epoch_idx, np.random.rand()]), torch.rand(())


def dataset(**options):
    return DatasetIter(ROWS, 4, True, lambda row: (row + np.random.rand(), row), **options)


class Noisy:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return index + torch.rand(1)


class Shuffling(mx.io.DataIter):
    """Each of its shuffles builds on the last."""

    def __init__(self, generator=np.random):
        super().__init__(4)
        self.generator, self.order, self.start = generator, np.arange(10), 0

    def reset(self):
        self.generator.shuffle(self.order)
        self.start = 0

    def next(self):
        if self.start >= 10:
            raise StopIteration
        self.start += 4
        return self.order[self.start - 4 : self.start] + np.random.rand()


class Halves(NDArrayIter):
    """Its state is more than its base class knows."""

    half = None

    def next(self):
        if self.half is None:
            first, self.half = np.split(super().next().data[0].asnumpy(), 2)
            return first
        second, self.half = self.half, None
        return second


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resuming")
    np.savetxt(folder / "rows.csv", ROWS + 0.5)
    (folder / "images").write_bytes(struct.pack(">4I", 0x803, 10, 1, 1) + bytes(range(10)))
    (folder / "labels").write_bytes(struct.pack(">2I", 0x801, 10) + bytes(range(10)))
    write_records(folder, 10)
    return folder


def mnist(files, **options):
    seed = np.random.randint(1000)
    return mx.io.MNISTIter(
        image=files / "images", label=files / "labels", batch_size=4, seed=seed, **options
    )


def csv(files):
    return mx.io.CSVIter(data_csv=files / "rows.csv", data_shape=1, batch_size=4)


def images(files):
    [rec] = files.glob("*.rec")
    return mx.io.ImageRecordIter(
        path_imgrec=rec, data_shape=(3, 4, 4), batch_size=4, shuffle=True, rand_crop=True
    )


EXACT = {
    "arrays": lambda _: arrays(),
    "roll_over": lambda _: arrays(handle="roll_over"),
    "discard": lambda _: arrays(handle="discard"),
    "mnist": mnist,
    "csv": csv,
    "images": images,
    "callback": lambda _: ExternalSourceIter(noisy, 4),
    "callback without a short batch": lambda _: ExternalSourceIter(noisy, 5),
    "dataset": lambda _: dataset(num_parts=2, part_index=1, seed=torch.initial_seed()),
    "resized": lambda _: ResizeIter(arrays(), 4),
    "resized, going on": lambda _: ResizeIter(arrays(handle="roll_over"), 2, False),
    "prefetched": lambda _: PrefetchingIter(arrays(), prefetch=2),
    "side by side": lambda files: PrefetchingIter([arrays(data_name="x"), csv(files)]),
    "both": lambda _: ResizeIter(PrefetchingIter(arrays(), prefetch=3), 2, False),
}

SKIPPING = {
    "list": lambda: [[0, 1], [2, 3]],
    "DataLoader": lambda: DataLoader(Noisy(), 4, shuffle=True),
    "own generator": lambda: DataLoader(
        ROWS, 4, shuffle=True, generator=torch.Generator().manual_seed(np.random.randint(99))
    ),
    "sampler": lambda: DataLoader(ROWS, 2, sampler=DistributedSampler(ROWS, 2, 0)),
    "DataIter": Shuffling,
    "DataIter with a seed": lambda: Shuffling(np.random.RandomState(0)),
    "subclass": lambda: arrays(kind=Halves),
    "resized generator": lambda: ResizeIter(([n] for n in itertools.count()), 3),
    "resized DataLoader": lambda: ResizeIter(DataLoader(Noisy(), 4, shuffle=True), 2, False),
    "prefetched DataLoader": lambda: PrefetchingIter(DataLoader(ROWS, 4, shuffle=True)),
}


@pytest.mark.parametrize("name", EXACT)
def test_ours_resume_exactly(files, name):
    check_every_checkpoint(lambda: EXACT[name](files))


def test_workers_take_the_seed_of_the_state():
    check_every_checkpoint(lambda: dataset(num_workers=2), every=6)


@pytest.mark.parametrize("name", SKIPPING)
def test_others_skip_ahead_to_the_same_batches_with_one_warning(name):
    # A wrapper's state from before its first batch cannot tell that the batch was peeked at.
    with pytest.warns(ModtrainWarning, match="skips ahead") as caught:
        resumed = check_every_checkpoint(SKIPPING[name], every=2 if "ed DataLoader" in name else 1)
    assert len(caught) == resumed


def test_persistent_workers_skip_ahead_to_the_same_order():
    def make():
        return DataLoader(ROWS, 4, shuffle=True, num_workers=1, persistent_workers=True)

    with pytest.warns(ModtrainWarning, match="skips ahead"):
        check_every_checkpoint(make, every=7)


def test_real_mxnet_skips_ahead_to_the_same_batches_under_the_same_seed(mxnet):
    with pytest.warns(ModtrainWarning, match="skips ahead"):
        check_every_checkpoint(lambda: arrays(kind=mxnet.io.NDArrayIter), seed=1)


@pytest.mark.parametrize("name", ["roll_over", "callback", "both"])
def test_taking_states_changes_nothing(files, name):
    log, _ = unbroken_run(lambda: EXACT[name](files))
    seed_all(1)
    assert train(EpochIterator(EXACT[name](files))) == log


def test_nothing_is_read_again():
    asked = []

    def source(number):
        asked.append(number)
        return np.zeros((1, 1))

    epochs = EpochIterator(ExternalSourceIter(source, 1, batch=True))
    list(itertools.islice(epochs, 3))
    next(iter(EpochIterator(ExternalSourceIter(source, 1, batch=True), 0, epochs.state_dict())))
    assert asked == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "make",
    [
        arrays,
        dataset,
        Shuffling,
        SKIPPING["DataLoader"],
        SKIPPING["sampler"],
        SKIPPING["resized generator"],
        lambda: ResizeIter(map(np.atleast_1d, itertools.count()), 3),
        lambda: ResizeIter(PrefetchingIter(([n] for n in itertools.count()), prefetch=2), 3),
    ],
)
@pytest.mark.parametrize("steps", [2, 3, 5])
def test_the_same_object_goes_on_after_an_interrupt(make, steps):
    log, _ = unbroken_run(make)
    seed_all(1)
    epochs, saved = EpochIterator(source := make()), []

    def interrupt(epoch, done):
        if len(done) == steps:
            saved.extend([epoch, epochs.state_dict(), mx.random.get_state()])
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(epochs, 0, interrupt)
    epoch, state, generators = saved
    with quietly():
        epochs = EpochIterator(source, epoch, stored(state))
    mx.random.set_state(generators)
    assert train(epochs, epoch) == log[steps:]


@pytest.mark.parametrize("make", [arrays, lambda: Shuffling(np.random.RandomState(0))])
def test_an_iterator_that_was_scored_meanwhile_still_has_the_rest(make):
    epochs = EpochIterator(source := make())
    next(iter(epochs))
    state = epochs.state_dict()
    list(one_epoch(source, reset=True))
    with quietly():
        assert len(list(EpochIterator(source, 0, state))) == 2


@pytest.mark.parametrize("wrap", [lambda source: source, PrefetchingIter])
def test_a_batch_that_failed_is_the_next(monkeypatch, wrap):
    source = NDArrayIter(ROWS, batch_size=2)
    monkeypatch.setattr(source, "getpad", lambda: 0 // (source.cursor - 4))
    epochs = EpochIterator(wrap(source))
    with pytest.raises(ZeroDivisionError):
        list(epochs)
    rest = EpochIterator(wrap(NDArrayIter(ROWS, batch_size=2)), 0, epochs.state_dict())
    assert [content(batch.data[0]) for batch in rest] == [[4, 5], [6, 7], [8, 9]]


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        (arrays, lambda: arrays(5), "batch size was 4 and is now 5"),
        (arrays, dataset, "kind was 'NDArrayIter' and is now 'DatasetIter'"),
        (arrays, SKIPPING["list"], "kind"),
        (SKIPPING["list"], arrays, "kind"),
        (SKIPPING["list"], lambda: [[0], [1], [2]], "length was 2 and is now 3"),
        (dataset, lambda: dataset(num_parts=2), "number of parts was 1 and is now 2"),
        (lambda: ResizeIter(arrays(), 2), lambda: ResizeIter(arrays(5), 2), "batch size"),
        (lambda: PrefetchingIter(arrays()), lambda: PrefetchingIter(arrays(2)), "batch size"),
    ],
)
def test_a_state_that_does_not_fit_starts_the_epoch_over(before, after, reason):
    epochs = EpochIterator(before(), 2)
    next(iter(epochs))
    with pytest.warns(ModtrainWarning, match=f"epoch 2 starts over: .*{reason}") as caught:
        epochs = EpochIterator(after(), 2, stored(epochs.state_dict()))
    assert (epochs.resumed, len(caught)) == (False, 1)
    assert len(list(epochs)) == len(list(after()))


def test_a_state_shares_no_memory_with_its_iterator():
    state = EpochIterator(source := arrays()).state_dict()
    for array in state["at"]["shuffled"]:
        array[:] = 0
    assert sorted({row for batch in source for row in content(batch.data[0])}) == list(ROWS)


def test_a_state_moves_a_validation_iterator_that_resumes_exactly():
    list(one_epoch(source := dataset(), reset=True))
    saved = stored(source_state(source))
    mx.random.seed(5)
    assert load_source_state(fresh := dataset(), saved)
    assert content(list(one_epoch(fresh, reset=True))) == content(
        list(one_epoch(source, reset=True))
    )
    for other in ([[0]], ResizeIter([[0]], 1), arrays(kind=Halves)):
        assert source_state(other) is None


@pytest.mark.parametrize("name", [name for name in EXACT if "callback" not in name])
def test_the_length_is_that_of_the_coming_epoch(files, name):
    epochs = EpochIterator(EXACT[name](files))
    for _ in range(2):
        assert epochs.num_batches() == len(list(epochs))


def test_a_length_that_takes_reading_is_unknown():
    for source in (ExternalSourceIter(noisy, 4), Shuffling(), iter([])):
        assert EpochIterator(source).num_batches() is None


def test_no_batches_has_an_error_of_its_own():
    with pytest.raises(NoBatches):
        EpochIterator([]).peek()
