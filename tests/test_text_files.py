"""Every reader of text files gets its lines from `read_lines`."""

import gzip
import io

import pytest

from modtrain._files import read_lines
from modtrain.errors import FormatError

TEXT = "café\r\n\r\n猫 😀\rform\ffeed\u2028\n\r\rlast"


@pytest.mark.parametrize("block_bytes", [1, 2, 3, 5, 1000])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["", "\r", "\r\n"])
def test_lines_are_pythons_wherever_a_block_ends(
    tmp_path, monkeypatch, block_bytes, encoding, ending
):
    monkeypatch.setattr("modtrain._files._BLOCK_BYTES", block_bytes)
    content = (TEXT + ending).encode(encoding)
    (tmp_path / "a.txt").write_bytes(content)
    expected = io.TextIOWrapper(io.BytesIO(content), encoding)
    assert list(read_lines(tmp_path / "a.txt")) == list(enumerate(expected, 1))


@pytest.mark.parametrize("line", [b"1,2\n", b"1,2\r"])
def test_a_large_file_is_streamed(tmp_path, line):
    (tmp_path / "a.gz").write_bytes(gzip.compress(line * 10**6)[:-9])
    lines = read_lines(tmp_path / "a.gz")
    assert next(lines) == (1, "1,2\n")
    with pytest.raises(FormatError, match="truncated"):
        list(lines)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_other_wide_encodings_are_refused_with_the_cure(tmp_path, encoding):
    (tmp_path / "a.txt").write_text("1,2\n", encoding)
    with pytest.raises(FormatError, match="a.txt', line 1: .*save it as UTF-8"):
        list(read_lines(tmp_path / "a.txt"))
