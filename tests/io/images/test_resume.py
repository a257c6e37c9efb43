import json
import pickle
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest

import modtrain as mx
from modtrain.errors import FormatError, ModtrainWarning
from modtrain.io.images.datasets import RecordDataset
from tests.records import encoded, ids, picture, write_files, write_folders

pytestmark = pytest.mark.filterwarnings("ignore:.*has skipped")

SETTINGS = {
    "data_shape": (3, 16, 16),
    "batch_size": 3,
    "shuffle": True,
    "rand_crop": True,
    "rand_mirror": True,
    "brightness": 0.3,
    "max_random_contrast": 0.2,
    "on_error": "skip",
}
BAD = {0, 1, 2, 7, 11}


@pytest.fixture(scope="module")
def rec(tmp_path_factory):
    files = [b"junk" if n in BAD else encoded(picture(n, (60, 24, 3)), ".jpg") for n in range(14)]
    return write_files(tmp_path_factory.mktemp("resume"), files)[0]


def opened(rec, devices=0, **settings):
    context = [mx.cpu(n) for n in range(devices)] or None
    return mx.io.ImageRecordIter(path_imgrec=rec, context=context, **{**SETTINGS, **settings})


def saved(batches):
    return json.loads(json.dumps(batches._get_state()))


def rest(batches):
    """All that can be seen of what is left of this epoch, and of the next."""
    seen = []
    for _ in range(2):
        for batch in batches:
            for shard in batch if isinstance(batch, list) else [batch]:
                arrays = shard.data[0].asnumpy(), shard.label[0].asnumpy(), shard.index
                seen.append([shard.pad, batches.skipped, *(array.tobytes() for array in arrays)])
        seen.append("end")
        batches.reset()
    return seen


@pytest.mark.parametrize("taken", [0, 1, 3, 9])
@pytest.mark.parametrize(
    "settings",
    [{}, {"devices": 2}, {"shuffle": False}, {"num_parts": 2, "part_index": 1}],
    ids=str,
)
def test_a_resumed_iterator_gives_what_the_first_would_have(rec, settings, taken):
    first = opened(rec, seed=1, seed_aug=2, **settings)
    first._seek_epoch(3)
    list(islice(first, taken))
    second = opened(rec, seed=3, preprocess_threads=1, **settings)
    assert second._set_state(saved(first))
    assert second._get_state() == first._get_state()
    assert rest(second) == rest(first)


def test_an_unseeded_run_goes_on_in_a_new_process(rec):
    script = (
        "import pickle, sys\n"
        "from tests.io.images.test_resume import opened, rest, saved\n"
        "batches = opened(sys.argv[1], devices=2)\n"
        "batches.next()\n"
        "pickle.dump((saved(batches), rest(batches)), sys.stdout.buffer)"
    )
    root = Path(mx.__file__).parents[1]
    output = subprocess.check_output([sys.executable, "-c", script, rec], cwd=root, timeout=120)
    place, expected = pickle.loads(output)
    batches = opened(rec, devices=2)
    assert batches._set_state(place)
    assert rest(batches) == expected


def test_folders_resume_too(tmp_path):
    root = write_folders(tmp_path, {"cat": 4, "dog": 4})
    first, second = (mx.io.ImageFolderIter(root, seed=seed, **SETTINGS) for seed in (1, 2))
    first.next()
    assert second._set_state(saved(first))
    assert rest(second) == rest(first)


def test_the_batches_before_the_place_are_not_read(rec, monkeypatch):
    first = opened(rec, shuffle=False, batch_size=2)
    assert ids(islice(first, 4)) == [3, 4, 5, 6, 8, 9]
    place = saved(first)
    del first
    second = opened(rec, shuffle=False, batch_size=2)
    list(second)  # So that it has nothing in hand.

    positions, read = [], RecordDataset.read
    monkeypatch.setattr(RecordDataset, "read", lambda *at: positions.append(at[1]) or read(*at))
    second._set_state(place)
    assert ids(second) == [10, 12, 13]
    assert sorted(positions) == [10, 11, 12, 13]


def test_a_reset_after_resuming_in_mid_epoch_begins_the_next(rec):
    first, second = opened(rec), opened(rec)
    first.next()
    second._set_state(saved(first))
    with pytest.warns(ModtrainWarning, match="skipped"):
        list(second)
    second._set_state(saved(first))
    second.reset()
    assert (second._get_state()["epoch"], second._get_state()["batches"]) == (1, 0)


def test_a_batch_that_raised_its_error_is_behind_the_place(rec):
    first, second = (opened(rec, shuffle=False, on_error="raise") for _ in range(2))
    with pytest.raises(FormatError):
        first.next()
    second._set_state(saved(first))
    assert ids([second.next()]) == ids([first.next()]) == [3, 4, 5]


@pytest.mark.parametrize(
    "change", [{"batch_size": 4}, {"num_parts": 2}, {"shuffle": False}, "samples"], ids=str
)
def test_a_place_that_does_not_fit_gives_the_start_of_its_epoch(rec, tmp_path, change):
    first = opened(rec)
    first._seek_epoch(2)
    first.next()
    if change == "samples":
        rec, change = write_files(tmp_path, [encoded(picture(n)) for n in range(13)])[0], {}
    second, expected = opened(rec, **change), opened(rec, **change)
    expected._seek_epoch(2)
    assert not second._set_state(saved(first))
    assert rest(second) == rest(expected)
