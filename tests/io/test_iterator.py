import pickle
from pathlib import Path

import numpy as np
import pytest

import modtrain as mx
from tests.io.resuming import content, stored


class ByNext(mx.io.DataIter):
    def __init__(self):
        super().__init__(batch_size=2)
        self.reset()

    def reset(self):
        self.left = [2, 1, 0]

    def next(self):
        if not self.left:
            raise StopIteration
        return mx.io.DataBatch([self.left.pop()])


class ByGetters(mx.io.DataIter):
    position = 0

    def iter_next(self):
        self.position += 1
        return self.position <= 2

    def getdata(self):
        return [self.position]

    def getlabel(self):
        return [10 * self.position]

    def getpad(self):
        return self.position - 1

    def getindex(self):
        return -self.position


def test_a_subclass_may_define_next():
    batches = ByNext()
    assert [batch.data for batch in batches] == [[0], [1], [2]]
    batches.reset()
    assert next(batches).data == [0]


def test_a_subclass_may_define_iter_next_and_the_getters():
    found = [(batch.data, batch.label, batch.pad, batch.index) for batch in ByGetters()]
    assert found == [([1], [10], 0, -1), ([2], [20], 1, -2)]


def arrays(batch_size=4):
    return mx.io.NDArrayIter(np.arange(10), np.arange(10), batch_size, shuffle=True)


def dataset(batch_size=4):
    return mx.io.DatasetIter([(n, n) for n in range(10)], batch_size, shuffle=True)


def sentences(batch_size=4):
    return mx.rnn.BucketSentenceIter([[n, n] for n in range(16)], batch_size)


STATEFUL = [
    arrays,
    dataset,
    sentences,
    lambda *size: mx.io.ResizeIter(arrays(*size), 3),
    lambda *size: mx.io.PrefetchingIter(arrays(*size)),
]


@pytest.mark.parametrize("make", STATEFUL)
def test_a_loaded_state_gives_the_rest_of_the_epoch(make):
    (first := make()).next()
    state, rest = stored(first.state_dict()), content(list(first))
    for iterator in (make(), first):
        iterator.load_state_dict(state)
        assert content(list(iterator)) == rest != []


@pytest.mark.parametrize("make", STATEFUL)
def test_a_state_that_does_not_fit_is_an_error_that_says_why(make):
    with pytest.raises(ValueError, match="does not fit .*batch size was 4 and is now 2"):
        make(2).load_state_dict(make().state_dict())
    with pytest.raises(ValueError, match="not from a built-in iterator's state_dict"):
        make().load_state_dict({})


def test_the_state_of_another_kind_of_iterator_is_refused():
    with pytest.raises(ValueError, match="kind was 'NDArrayIter' and is now 'DatasetIter'"):
        dataset().load_state_dict(arrays().state_dict())


def test_a_subclass_has_no_state_until_it_defines_one():
    with pytest.raises(NotImplementedError, match="ByNext does not define state_dict"):
        ByNext().state_dict()


def test_iterators_pickled_by_the_first_release_go_on():
    # MNISTIter after one batch, ResizeIter, PrefetchingIter, and one around the other.
    iterators = pickle.loads(Path(__file__).with_name("first_release.pickle").read_bytes())
    labels = [[content(batch.label[0]) for batch in iterator] for iterator in iterators]
    assert labels == [[[2, 3]], [[0, 1], [2, 3], [0, 1]], [[0, 1], [2, 3]], [[0, 1]]]
