"""Every reader of text files gets its lines from `read_lines`."""

import gzip

import pytest

from modtrain._files import read_lines
from modtrain.errors import FormatError

TEXT = "café\r\n\r\n猫 😀\rform\ffeed\u2028\n\r\rlast"


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_has_the_same_lines_in_any_unicode_encoding(tmp_path, encoding, compress):
    (tmp_path / "a.txt").write_bytes(compress(TEXT.encode(encoding)))
    expected = ["café\n", "\n", "猫 😀\n", "form\ffeed\u2028\n", "\n", "\n", "last"]
    assert list(read_lines(tmp_path / "a.txt")) == list(enumerate(expected, 1))


@pytest.mark.parametrize("line", [b"1,2\n", b"1,2\r"])
def test_a_large_file_is_streamed(tmp_path, line):
    (tmp_path / "a.gz").write_bytes(gzip.compress(line * 10**6)[:-9])
    lines = read_lines(tmp_path / "a.gz")
    assert next(lines) == (1, "1,2\n")
    with pytest.raises(FormatError, match="truncated"):
        list(lines)
