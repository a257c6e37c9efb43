"""A `DistributedSampler`, wherever it lies in a source."""

from itertools import islice

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Sampler

from modtrain.errors import ModtrainWarning
from modtrain.io.adapters.epoch_iterator import EpochIterator, one_epoch

pytestmark = pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning")


class Backwards(Sampler):
    def __init__(self, inner):
        self.parts = {"only": inner}

    def __iter__(self):
        return reversed(list(self.parts["only"]))


class Prefetcher:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


class OwnIteration(DistributedSampler):
    def __iter__(self):
        yield from super().__iter__()


SOURCES = [
    lambda rows, sampler: DataLoader(rows, 2, sampler=sampler),
    lambda rows, sampler: DataLoader(
        rows, sampler=BatchSampler(sampler, 2, False), batch_size=None
    ),
    lambda rows, sampler: Prefetcher(DataLoader(rows, 2, sampler=Backwards(Backwards(sampler)))),
]


def flat(batches):
    return torch.cat(list(batches)).tolist()


@pytest.mark.parametrize("kind", [DistributedSampler, OwnIteration])
@pytest.mark.parametrize("make", SOURCES)
def test_each_epoch_has_its_own_order_and_each_sample_once(make, kind):
    rows = torch.arange(10)
    samplers = [kind(rows, 4, rank) for rank in range(4)]
    workers = [EpochIterator(make(rows, sampler)) for sampler in samplers]
    for epoch in range(3):
        order = torch.randperm(10, generator=torch.Generator().manual_seed(epoch)).tolist()
        assert list(map(flat, workers)) == [order[rank::4] for rank in range(4)]
    assert [len(list(sampler)) for sampler in samplers] == [3] * 4


def test_one_that_counts_in_its_own_way_is_named():
    class Pads(DistributedSampler):
        def __iter__(self):
            return iter([1, 0])

    with pytest.warns(ModtrainWarning, match="Pads may repeat samples"):
        assert flat(
            one_epoch(DataLoader(range(3), 2, sampler=Pads(range(3), 2, 1)), reset=True)
        ) == [1, 0]


@pytest.mark.parametrize("read", [2, 5])
def test_a_sampler_with_a_state_of_its_own_resumes_without_its_repeats(read):
    library = pytest.importorskip("torchdata.stateful_dataloader")

    def loader():
        sampler = library.sampler.StatefulDistributedSampler(range(21), 2, 1)
        return library.StatefulDataLoader(range(21), 2, sampler=sampler)

    unbroken, broken = EpochIterator(loader()), EpochIterator(loader())
    first = list(islice(broken, read))
    resumed = EpochIterator(loader(), 0, broken.state_dict())
    assert flat([*first, *resumed, *resumed]) == (expected := flat([*unbroken, *unbroken]))
    assert len(expected) == 20
