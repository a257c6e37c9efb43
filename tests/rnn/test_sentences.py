import random

import numpy as np
import pytest

import modtrain as mx
from modtrain.errors import ModtrainWarning
from modtrain.rnn import BucketSentenceIter, encode_sentences
from tests.io.resuming import check_every_checkpoint

TEXT = [line.split() for line in ("the cat sat", "the dog", "a cat saw the dog")]
DRAWS = np.random.default_rng(0)
SENTENCES = [DRAWS.integers(1, 50, length).tolist() for length in DRAWS.integers(1, 9, 60)]


@pytest.mark.parametrize(
    "options",
    [{}, {"invalid_label": 0, "start_label": 1}, {"invalid_label": 2, "invalid_key": "a"}],
)
def test_words_are_numbered_as_by_mxnet(mxnet, options):
    assert encode_sentences(TEXT, **options) == mxnet.rnn.encode_sentences(TEXT, **options)


def test_unknown_words_share_one_id_that_no_other_word_has():
    vocab = {"the": 0, "cat": 1}
    encoded, _ = encode_sentences(TEXT, vocab, unknown_token="?")
    assert encoded == [[0, 1, 2], [0, 2], [2, 1, 2, 0, 2]]
    assert vocab == {"the": 0, "cat": 1, "?": 2}
    with pytest.raises(ValueError, match="lacks 'sat'"):
        encode_sentences(TEXT, vocab)


@pytest.mark.filterwarnings("ignore:.*longer than the largest bucket")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"buckets": [6, 3, 8, 20], "layout": "TN"},
        {"buckets": [4], "invalid_label": 0, "dtype": "int32"},
    ],
)
def test_two_seeded_epochs_are_mxnets(mxnet, options):
    def epochs(lib):
        random.seed(1)
        np.random.seed(1)
        batches = lib.rnn.BucketSentenceIter(SENTENCES, 7, **options)
        seen = [batches.default_bucket_key, batches.buckets, repr(batches.provide_label)]
        for _ in range(2):
            for batch in batches:
                arrays = [(a.dtype, a.asnumpy().tolist()) for a in batch.data + batch.label]
                seen.append((batch.bucket_key, batch.pad, repr(batch.provide_data), arrays))
            batches.reset()
        return seen

    assert epochs(mx) == epochs(mxnet)


def test_each_word_is_labelled_with_the_next():
    batch = BucketSentenceIter([[5, 6, 7]], 1, [4]).next()
    assert batch.data[0].asnumpy().tolist() == [[5, 6, 7, -1]]
    assert batch.label[0].asnumpy().tolist() == [[6, 7, -1, -1]]


def test_sentences_that_fit_no_bucket_are_counted_aloud():
    with pytest.warns(ModtrainWarning, match="1 of 3 sentences are longer"):
        BucketSentenceIter([[1], [1, 2], [1, 2, 3]], 1, [2])
    with pytest.raises(ValueError, match="none of the 2 sentences"):
        BucketSentenceIter([[1], [1, 2]], 2)


def test_empty_sentences_make_no_bucket():
    assert BucketSentenceIter([[], [], [1, 2], [3, 4]], 2).buckets == [2]


def test_a_run_resumes_at_any_batch():
    assert check_every_checkpoint(lambda: BucketSentenceIter(SENTENCES, 7, [4, 8])) > 20
