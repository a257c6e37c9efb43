"""CSV files as people save them read as the clean file does, or are refused with line and cause."""

import gzip

import numpy as np
import pytest

import modtrain as mx
from modtrain.errors import FormatError, ModtrainWarning, UnsupportedError

pytestmark = pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning")

CLEAN = "1.5,2,-3.25\n4,1500.5,6\n0.125,8,9000\n"
VALUES = [[1.5, 2, -3.25], [4, 1500.5, 6], [0.125, 8, 9000]]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def opened(tmp_path):
    def written(name, content):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def make(data, labels=None, **options):
        options = {"data_shape": (3,), "batch_size": 2, **options}
        if labels is not None:
            options["label_csv"] = written("labels.csv", labels)
        return mx.io.CSVIter(data_csv=written("données 1.csv", data), **options)

    return make


def rows(batches, role="data"):
    arrays = [(getattr(batch, role)[0].asnumpy(), batch.pad) for batch in batches]
    return [row for array, pad in arrays for row in array[: len(array) - pad].tolist()]


@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize("label_shape", [(1,), (2,)])
def test_it_gives_mxnets_batches(mxnet, tmp_path, dtype, label_shape):
    data, labels = tmp_path / "data.csv", tmp_path / "labels.csv"
    np.savetxt(data, np.arange(42).reshape(7, 6), "%d", ",")
    np.savetxt(labels, np.arange(7 * label_shape[0]).reshape(7, -1), "%d", ",")
    options = {"data_shape": (2, 3), "label_shape": label_shape, "batch_size": 3, "dtype": dtype}
    ours, theirs = (
        io.CSVIter(data_csv=str(data), label_csv=str(labels), **options) for io in (mx.io, mxnet.io)
    )
    for mine, expected in zip(ours, theirs, strict=True):
        assert mine.pad == expected.pad
        for one, other in zip(mine.data + mine.label, expected.data + expected.label, strict=True):
            np.testing.assert_array_equal(one.asnumpy(), other.asnumpy(), strict=True)


def test_padding_takes_nothing_from_the_next_epoch(opened):
    batches = opened(CLEAN, "7\n8\n9\n", batch_size=7)
    for _ in range(2):
        [batch] = batches
        assert (batch.label[0].asnumpy().tolist(), batch.pad) == ([7, 8, 9, 7, 8, 9, 7], 4)
        batches.reset()


SAVED_AS = {
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "blank lines": "\n" + CLEAN.replace("\n", "\n \n"),
    "empty rows below": CLEAN + ",,\n,,\n",
    "header": "a,b,c\n" + CLEAN,
    "legacy header": ("größe,b,c\n" + CLEAN).encode("cp1252"),
    "title": "Results 2024\n\na,b,c\n" + CLEAN,
    "comments": "# 3 columns\n" + CLEAN + "# end\n",
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": "a;b;c\n" + EUROPEAN,
    "columns of spaces": CLEAN.replace(",", "   "),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.split()),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "typeset minus": CLEAN.replace("-", "\u2212"),
    "exponents": CLEAN.replace("9000", "9E+03"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_reads_as_the_clean_one(opened, form):
    assert rows(opened(SAVED_AS[form])) == VALUES


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN.replace("4,", ","), {}, "line 2, column 1 is empty"),
        (CLEAN.replace("1.5", "n/a"), {}, "line 1, column 1 is 'n/a'"),
        (CLEAN.replace("1.5", "about 1.5"), {}, "line 1, column 1 is 'about 1.5'"),
        (CLEAN.replace(",8", ",#DIV/0!"), {}, "line 3, column 2 is '#DIV/0!'"),
        (CLEAN.replace("1500.5", '"1,500.5"'), {}, "line 2, column 2 .* thousands"),
        (CLEAN.replace("1500.5", "1,500.5"), {}, "line 2 has 4 value"),
        (CLEAN.replace(",6", ""), {}, "line 2 has 2 value"),
        (CLEAN + "a,b,c\n" + CLEAN, {}, "line 4, .* header may only stand at the top"),
        (EUROPEAN.replace("0,125", "0.125"), {}, "line 3, column 1 .* decimal mark"),
        ("1;2;1.200\n", {}, "line 1: the '.' in '1.200' may be"),
        (CLEAN, {"dtype": "int32"}, "line 1, column 1 is 1.5, which dtype=int32"),
        ("1,2,256\n", {"dtype": "uint8"}, "column 3 is 256"),
        ("1,2,1e39\n", {}, "column 3 .* too large"),
        (CLEAN, {"data_shape": (1 << 20, 1 << 20)}, "line 1 has 3 value"),
        ("a,b,c\n", {}, "no line of numbers"),
        (b"PK\x03\x04", {}, "spreadsheet"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], {}, "truncated"),
        (CLEAN, {"labels": "0\n\n1\n"}, "3 rows of numbers, but .* has 2"),
        (CLEAN.replace("\n4", "\n\n4"), {"labels": "0\n1\n\n2\n"}, "line 2 .* line 3 .* blank"),
    ],
)
def test_what_cannot_be_read_is_refused_with_line_and_cause(opened, content, options, message):
    with pytest.raises(FormatError, match=message):
        opened(content, **options)


@pytest.mark.parametrize(
    ("content", "width", "message", "expected", "skip_rows"),
    [
        ("0,1,2\n" + CLEAN, 3, "line 1 counts up", [[0, 1, 2], *VALUES], 0),
        ("about 3\n1\n", 1, "line 1 is taken as a title", [[1]], 1),
    ],
)
def test_a_doubtful_first_line_is_warned_about(
    opened, content, width, message, expected, skip_rows
):
    with pytest.warns(ModtrainWarning, match=message):
        assert rows(opened(content, data_shape=width)) == expected
    assert rows(opened(content, data_shape=width, skip_rows=skip_rows)) == expected


@pytest.mark.parametrize(("content", "width"), [("1,2\n,\n3,4\n", 2), ('1\n""\n3\n', 1)])
def test_a_row_of_missing_values_is_not_lost_silently(opened, content, width):
    with pytest.warns(ModtrainWarning, match="line 2 .* only empty fields"):
        opened(content, data_shape=width)
    with pytest.raises(FormatError, match="2 rows of numbers"):
        opened(content, "0\n1\n2\n", data_shape=width)


def test_an_option_settles_a_mark_with_two_meanings(opened):
    assert rows(opened("1;2;1,250\n", decimal=",")) == [[1, 2, 1.25]]


def test_large_integers_stay_exact(opened):
    assert rows(opened(f"1,2,{2**53 + 1}\n", dtype="int64")) == [[1, 2, 2**53 + 1]]


def test_a_folder_is_read_by_name_without_its_stray_files(tmp_path):
    first, *rest = CLEAN.splitlines(keepends=True)
    (tmp_path / "b.csv").write_text("a;b;c\n" + "".join(rest).replace(",", ";"))
    (tmp_path / "a.csv").write_text(first)
    for stray in (".DS_Store", "Thumbs.db"):
        (tmp_path / stray).write_bytes(b"\0\1")
    assert rows(mx.io.CSVIter(data_csv=tmp_path, data_shape=3, batch_size=2)) == VALUES


def test_a_file_of_many_chunks_is_whole_and_keeps_its_line_numbers(opened, monkeypatch):
    monkeypatch.setattr("modtrain._files._CHUNK_CHARACTERS", 50)
    monkeypatch.setattr("modtrain.io.csv.table._BYTES_IN_MEMORY", 100)
    assert rows(opened(CLEAN * 20, batch_size=7)) == VALUES * 20
    with pytest.raises(FormatError, match="line 61, column 2"):
        opened(CLEAN * 20 + "1,x,3\n")


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"shuffle": True}, UnsupportedError),
        ({"num_parts": 2}, UnsupportedError),
        ({"delimiter": ";;"}, ValueError),
        ({"decimal": "'"}, ValueError),
        ({"header": 1}, TypeError),
    ],
)
def test_bad_arguments_are_named(opened, options, error):
    with pytest.raises(error, match=next(iter(options))):
        opened(CLEAN, **options)
