import contextlib
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from modtrain.errors import FormatError
from modtrain.recordio import pack, unpack_img
from modtrain.recordio.headers import read_header
from tests.records import encoded, photo, picture, saved, with_orientation

FILES = {
    **{
        end: encoded(photo(20, 35), end)
        for end in (".jpg", ".png", ".bmp", ".tif", ".ppm", ".webp")
    },
    "progressive": encoded(photo(20, 35), ".jpg", cv2.IMWRITE_JPEG_PROGRESSIVE, 1),
    "exif": with_orientation(encoded(photo(20, 35), ".jpg"), 3),
    "lossy webp": encoded(photo(20, 35), ".webp", cv2.IMWRITE_WEBP_QUALITY, 50),
    "webp with alpha": encoded(picture(0, (20, 35, 4)), ".webp", cv2.IMWRITE_WEBP_QUALITY, 50),
    "pfm": encoded(photo(20, 35).astype(np.float32), ".pfm"),
    "float tiff": encoded(photo(20, 35).astype(np.float32), ".tif"),
    "gif": saved(Image.fromarray(photo(20, 35)), "gif"),
}


@pytest.mark.parametrize("kind", FILES)
def test_the_size_is_read_without_decoding(kind):
    assert read_header(FILES[kind])[1:3] == (20, 35)


@pytest.mark.parametrize("kind", FILES)
def test_a_broken_header_raises_nothing_but_format_errors(kind):
    draws = np.random.default_rng(0)
    for length in range(200):
        damaged = bytearray(FILES[kind])
        damaged[length % len(damaged)] = draws.integers(256)
        for content in (FILES[kind][:length], bytes(damaged)):
            with contextlib.suppress(FormatError):
                read_header(content)


@pytest.mark.parametrize(
    ("side", "cause"), [(60000, "from 1 to 134,217,728"), (9000, "cannot hold")]
)
@pytest.mark.parametrize(("kind", "form"), [(".jpg", ">HH"), (".png", ">II")])
def test_a_size_that_is_merely_claimed_is_refused(kind, form, side, cause):
    size = struct.pack(form, *((20, 35) if kind == ".jpg" else (35, 20)))
    claim = FILES[kind].replace(size, struct.pack(form, side, side))
    if kind == ".png":
        claim = claim[:29] + struct.pack(">I", zlib.crc32(claim[12:29])) + claim[33:]
    with pytest.raises(FormatError, match=f"claims {side} x {side} pixels.*{cause}"):
        unpack_img(pack((0, 0, 0, 0), claim))


def test_jpeg_2000_is_read():
    content = encoded(photo(40, 50), ".jp2")
    assert read_header(content)[:3] == ("JPEG 2000", 40, 50)
    assert unpack_img(pack((0, 0, 0, 0), content))[1].shape == (40, 50, 3)


def test_a_format_whose_size_cannot_be_checked_is_not_decoded():
    claim = b"#?RADIANCE\nFORMAT=32-bit_rle_rgbe\n\n-Y 30000 +X 30000\n"
    with pytest.raises(FormatError, match="RADIAN.*none of JPEG, PNG"):
        unpack_img(pack((0, 0, 0, 0), claim))


@pytest.mark.parametrize(
    ("ending", "options"),
    [
        (".jpg", (cv2.IMWRITE_JPEG_PROGRESSIVE, 1)),
        (".png", (cv2.IMWRITE_PNG_BILEVEL, 1, cv2.IMWRITE_PNG_COMPRESSION, 9)),
    ],
)
def test_a_blank_image_is_not_too_small_for_its_size(ending, options):
    assert read_header(encoded(np.zeros((3000, 3000), np.uint8), ending, *options)).rows == 3000
