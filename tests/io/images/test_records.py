import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from modtrain.errors import FormatError, ModtrainWarning
from modtrain.io import ImageRecordIter
from modtrain.io.images.datasets import RecordDataset
from modtrain.recordio import MXIndexedRecordIO, pack, pack_img
from tests.records import (
    encoded,
    ids,
    picture,
    write_faces,
    write_files,
    write_past_4_gb,
    write_records,
)


def opened(rec, idx=None, **settings):
    settings = {"data_shape": (3, 8, 8), "batch_size": 4, **settings}
    return ImageRecordIter(path_imgrec=rec, path_imgidx=idx, **settings)


@pytest.mark.parametrize("contents_first", [True, False])
@pytest.mark.parametrize("index", ["whole", "none", "images alone"])
def test_the_face_layout_is_recognised_unasked(tmp_path, index, contents_first):
    rec, idx = write_faces(tmp_path, contents_first=contents_first)
    if index == "images alone":
        lines = Path(idx).read_text().splitlines()
        Path(idx).write_text("\n".join(line for line in lines if line[0] in "123456"))
    (batch,) = opened(rec, None if index == "none" else idx, batch_size=6)
    assert batch.index.tolist() == [1, 2, 3, 4, 5, 6]
    assert batch.label[0].asnumpy().tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("first_key", [2**24 + 1, 2**24 + 3])
def test_a_face_set_may_be_too_large_for_its_float32_count(tmp_path, first_key):
    found = ids(opened(*write_faces(tmp_path, first_key=first_key)))
    assert found == list(range(first_key, first_key + 6))


@pytest.mark.parametrize("label", [3, 50])
def test_a_first_record_that_lost_its_image_is_not_a_table_of_contents(tmp_path, label):
    rec, idx = tmp_path / "a.rec", tmp_path / "a.idx"
    with MXIndexedRecordIO(idx, rec, "w") as writer:
        for key in range(6):
            writer.write_idx(key, pack((0, [label, 60], key, 0), encoded(picture(0)) * bool(key)))
    with pytest.raises(FormatError, match="key 0.*no image"):
        opened(rec, idx, label_width=2).next()


def test_a_missing_index_is_rebuilt_with_a_warning(tmp_path):
    rec, idx = write_records(tmp_path, 5)
    os.remove(idx)
    with pytest.warns(ModtrainWarning, match="data.idx' does not exist"):
        assert sorted(ids(opened(rec, idx, shuffle=True))) == list(range(5))


def test_an_image_in_a_split_record_is_read(tmp_path):
    rec, idx = tmp_path / "a.rec", tmp_path / "a.idx"
    with MXIndexedRecordIO(idx, rec, "w") as writer:
        writer.write_idx(0, pack_img((0, 0, 0, 0xCED7230A), picture(0), img_fmt=".png"))
    for index in (idx, None):
        found = opened(rec, index).next().data[0].asnumpy()[0]
        assert np.array_equal(found, picture(0).transpose(2, 0, 1)[::-1])


@pytest.mark.parametrize("index", ["listed", "scanned"])
def test_images_past_4_gb_are_read(tmp_path, index):
    rec, idx = write_past_4_gb(tmp_path)
    if index == "listed":
        assert ids(opened(rec, idx)) == [100, 101]
    else:
        samples = RecordDataset(rec, None, past_damage=False)
        assert samples.read(len(samples) - 1) == (encoded(picture(101)), (101,), 101)


def test_ten_times_the_records_take_the_same_memory_but_for_the_index(tmp_path):
    def peak(count):
        paths = write_files(tmp_path, [encoded(picture(0, (32, 32, 3)))] * count, name=str(count))
        tracemalloc.start()
        try:
            batches = opened(*paths, shuffle=True, preprocess_threads=1)
            assert sum(1 for _ in batches) == count // 4
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(4)  # Imports and caches.
    # A record has 3,000 bytes, and a list of Python tuples alone would take 120 for each.
    # With fewer records, the tuples that Python keeps for reuse would count for as much.
    # The table of `weakref.finalize`, which earlier tests fill, may be rebuilt in one run of two.
    assert (min(peak(10_000), peak(10_000)) - peak(1000)) / 9000 < 100


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("bad", [{0}, {2, 9}, {4, 5, 6, 7}], ids=str)
def test_skipping_gives_each_good_sample_once_and_counts_the_rest(tmp_path, bad, threads):
    files = [b"junk" if n in bad else encoded(picture(n)) for n in range(10)]
    batches = opened(*write_files(tmp_path, files), on_error="skip", preprocess_threads=threads)
    with pytest.warns(ModtrainWarning, match=f"skipped {len(bad)} bad.*key {min(bad)}, offset"):
        epoch = list(batches)
    batches.reset()
    assert ids(epoch) == ids(batches) == [n for n in range(10) if n not in bad]
    assert batches.skipped == len(bad)
    for batch in epoch:
        expected = [picture(number).transpose(2, 0, 1)[::-1] for number in batch.index]
        assert np.array_equal(batch.data[0].asnumpy(), expected)
        assert np.array_equal(batch.label[0].asnumpy(), batch.index)


@pytest.mark.parametrize("files", [1, 2], ids=["scanned", "indexed"])
def test_skipping_goes_on_past_broken_framing_and_a_cut_end(tmp_path, files):
    paths = write_records(tmp_path, 10)
    content, at = bytearray(Path(paths[0]).read_bytes()), Path(paths[1]).read_text().split()[7]
    content[int(at)] = 0
    Path(paths[0]).write_bytes(content[:-30])
    with pytest.warns(ModtrainWarning, match="skipped 2 bad"):
        assert ids(opened(*paths[:files], on_error="skip")) == [0, 1, 2, 4, 5, 6, 7, 8]


def test_skipping_everything_is_an_error(tmp_path):
    with pytest.raises(FormatError, match="every sample was skipped"):
        list(opened(*write_files(tmp_path, [b"junk"] * 5), on_error="skip"))


def test_a_repeated_offset_is_refused_with_its_line(tmp_path):
    rec, idx = write_records(tmp_path, 2)
    Path(idx).write_text("0\t0\n1\t0\n")
    with pytest.raises(FormatError, match="line 2: offset 0 is on an earlier line"):
        opened(rec, idx)
