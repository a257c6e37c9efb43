import base64

import cv2
import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from modtrain.errors import FormatError
from modtrain.io import ImageRecordIter
from modtrain.io.images import decode
from tests.records import encoded, photo, picture, saved, with_orientation, write_files

# 16 x 16 pixels of C, M, Y, K = 20, 200, 120, 30.
CMYK = base64.b85decode(
    "|JeWT01iQ9Z(?NtWB>pF0095n07C!*0RaI40RjO50RjR70s;gB0s;a81q1{G1O^2L1_lKN1_lQS2nGiU2L=WR3kV4c3JM"
    "Ae1_%ob3knPg3JMDUzyK5o01yBW1Va%3O%VWD5dcdO0RO}Q761VO0RR910000000000000091^>hV6c7Ob00000000000"
    "000000030+5ip&LjX+xSpZ7_06ze=iMHHWKmY&-|Je"
)
NOISE = encoded(picture(0, (96, 96, 3)), ".jpg")


@pytest.fixture(params=["simplejpeg", "opencv"])
def decoder(request, monkeypatch):
    if request.param == "opencv":
        monkeypatch.setattr(decode, "strict_decoder", lambda: None)
    else:
        pytest.importorskip("simplejpeg")


def opened(folder, files, shape, **settings):
    rec, idx = write_files(folder, files)
    return ImageRecordIter(
        path_imgrec=rec, path_imgidx=idx, data_shape=shape, batch_size=len(files), **settings
    )


def decoded(folder, content, shape, **settings):
    """As (rows, columns, channels)."""
    return (
        opened(folder, [content], shape, **settings).next().data[0].asnumpy()[0].transpose(1, 2, 0)
    )


def by_opencv(content, flags=cv2.IMREAD_COLOR):
    return np.atleast_3d(cv2.imdecode(np.frombuffer(content, np.uint8), flags))[:, :, ::-1]


@pytest.mark.parametrize("depth", [np.uint8, np.uint16])
@pytest.mark.parametrize("stored", [1, 3, 4])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_any_png_gives_the_channels_asked_for(tmp_path, channels, stored, depth):
    values = np.array([[70], None, [30, 90, 200], [30, 90, 200, 128]][stored - 1], depth)
    image = np.tile(values * (np.iinfo(depth).max // 255), (4, 4, 1))
    rgba = [70, 70, 70, 255] if stored == 1 else [200, 90, 30, 128 if stored == 4 else 255]
    expected = [np.dot(rgba[:3], [0.299, 0.587, 0.114])] if channels == 1 else rgba[:channels]
    found = decoded(tmp_path, encoded(image), (channels, 4, 4))
    np.testing.assert_allclose(found[0, 0], expected, atol=channels == 1)


def test_cmyk_and_grey_jpegs_become_rgb(tmp_path, decoder):
    ink = np.array([20, 200, 120])
    found = decoded(tmp_path, CMYK, (3, 16, 16))[8, 8]
    np.testing.assert_allclose(found, (255 - ink) * (255 - 30) / 255, atol=2)
    grey = encoded(np.full((8, 8), 70, np.uint8), ".jpg")
    assert decoded(tmp_path, grey, (4, 8, 8))[0, 0].tolist() == [70, 70, 70, 255]


@pytest.mark.parametrize("code", range(1, 9))
def test_a_photo_is_turned_upright(tmp_path, decoder, code):
    content = with_orientation(encoded(photo(16, 24), ".jpg"), code)
    expected = by_opencv(content)
    assert np.array_equal(decoded(tmp_path, content, (3, *expected.shape[:2])), expected)


@pytest.mark.parametrize(("channels", "flags"), [(1, 0), (3, 1)])
@pytest.mark.parametrize("reduction", [2, 4, 8])
def test_a_large_jpeg_is_decoded_at_a_reduced_size(tmp_path, decoder, reduction, channels, flags):
    content = encoded(picture(0, (20 * reduction, 20 * reduction, 3)), ".jpg")
    found = decoded(tmp_path, content, (channels, 20, 20), resize=20, reduced_decode=True)
    assert np.array_equal(found, by_opencv(content, flags | 8 * reduction))


@pytest.mark.parametrize(
    ("side", "setting", "flags"), [(512, None, 1), (1200, None, 65), (1200, False, 1)]
)
def test_by_default_a_fixed_resize_reduces_large_photos_alone(tmp_path, side, setting, flags):
    content = encoded(photo(side, side), ".jpg")
    found = decoded(tmp_path, content, (3, 32, 32), resize=32, reduced_decode=setting)
    assert np.array_equal(found, cv2.resize(by_opencv(content, flags), (32, 32)))


def test_a_reduced_random_window_shows_the_same_part(tmp_path, decoder):
    files = [encoded(cv2.resize(photo(48, 64, n), (403, 301)), ".jpg") for n in range(16)]
    settings = {"random_resized_crop": True, "min_random_area": 0.05, "max_aspect_ratio": 0.3}
    reduced, whole = (
        opened(tmp_path, files, (3, 32, 32), reduced_decode=how, **settings)
        .next()
        .data[0]
        .asnumpy()
        for how in (None, False)
    )
    assert 0 < np.abs(reduced - whole).mean(axis=(1, 2, 3)).max() < 4


@pytest.mark.parametrize(
    "settings",
    [
        {"rand_crop": True},
        {"random_resized_crop": True, "min_random_area": 0.02, "max_random_area": 0.4},
        *({"rand_crop": True, "resize": side, "inter_method": 10} for side in (20, 70, 300)),
        {"rand_crop": True, "resize": 17, "inter_method": 10, "reduced_decode": True},
    ],
    ids=str,
)
def test_stopping_below_the_crop_changes_no_pixel(tmp_path, settings):
    kinds = [(), (cv2.IMWRITE_JPEG_PROGRESSIVE, 1), (cv2.IMWRITE_JPEG_RST_INTERVAL, 2)]
    files = [encoded(picture(n, (190 + n, 90, 3)), ".jpg", *kinds[n % 3]) for n in range(30)]
    files[0] = with_orientation(files[0], 3)
    batches = opened(tmp_path, files, (3, 16, 16), **settings)
    first_time = batches.next().data[0].asnumpy()
    batches._seek_epoch(0)
    assert np.array_equal(batches.next().data[0].asnumpy(), first_time)


@pytest.mark.parametrize("content", [NOISE[:-900], encoded(picture(0))[:-60]], ids=["jpg", "png"])
def test_a_truncated_image_is_an_error(tmp_path, decoder, content):
    with pytest.raises(FormatError, match="key 0, offset 0: .*(truncated|damaged)"):
        decoded(tmp_path, content, (3, 8, 8))


@pytest.mark.parametrize(
    "patch", [b"", bytes(900), b"\xff\xd9"], ids=["hole", "zeros", "early end"]
)
def test_damage_below_the_crop_is_an_error_in_every_epoch(tmp_path, patch):
    pytest.importorskip("simplejpeg")
    batches = opened(tmp_path, [NOISE[:-2000] + patch + NOISE[-1100:]], (3, 8, 8))
    for _ in range(2):
        with pytest.raises(FormatError, match="damaged image"):
            batches.next()
        batches.reset()


@pytest.mark.parametrize(
    "content",
    [NOISE + b"trailer", NOISE[:-2] + bytes(300) + NOISE[-2:], NOISE[:20] + b"abc" + NOISE[20:]],
    ids=["trailer", "padding", "stray bytes"],
)
def test_flaws_that_cameras_leave_are_harmless(tmp_path, decoder, content):
    assert np.array_equal(decoded(tmp_path, content, (3, 96, 96)), by_opencv(NOISE))


def chunk(kind, content):
    (info := PngImagePlugin.PngInfo()).add(kind, content)
    return {"pnginfo": info}


RGBA = (200, 100, 50, 64)
OPAQUE, GREY = (*RGBA[:3], 255), (124, 124, 124, 255)
ORDINARY = {
    "png with sRGB": ("RGB", "png", chunk(b"sRGB", b"\0"), OPAQUE),
    "png with gAMA": ("RGB", "png", chunk(b"gAMA", (45455).to_bytes(4, "big")), OPAQUE),
    "png, grey with alpha": ("LA", "png", {}, (*GREY[:3], 64)),
    "png with a transparent colour": ("RGB", "png", {"transparency": RGBA[:3]}, (*RGBA[:3], 0)),
    "png with a palette": ("P", "png", {}, RGBA),
    "tiff with alpha": ("RGBA", "tiff", {}, RGBA),
    "tiff, grey with alpha": ("LA", "tiff", {"compression": "tiff_lzw"}, (*GREY[:3], 64)),
    "tiff in CMYK": ("CMYK", "tiff", {}, OPAQUE),
    "tiff of 16 bits": ("I;16", "tiff", {}, GREY),
    "big tiff": ("RGB", "tiff", {"big_tiff": True}, OPAQUE),
    "pgm of 16 bits": ("I;16", "ppm", {}, GREY),
    "webp with alpha": ("RGBA", "webp", {"lossless": True}, RGBA),
    "gif": ("L", "gif", {}, GREY),
    "bmp": ("RGB", "bmp", {}, OPAQUE),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("kind", ORDINARY)
def test_an_ordinary_file_gives_the_colour_that_was_saved(tmp_path, kind, channels):
    mode, ending, options, colour = ORDINARY[kind]
    image = Image.new("RGBA", (4, 4), RGBA)
    if mode == "I;16":
        image = Image.fromarray(np.full((4, 4), 124 * 257, np.uint16))
    else:
        image = image.quantize() if mode == "P" else image.convert(mode)
    found = decoded(tmp_path, saved(image, ending, **options), (channels, 4, 4))[0, 0]
    assert tuple(found) == (GREY if channels == 1 else colour)[:channels]


@pytest.mark.parametrize("ending", ["png", "tiff", "webp"])
def test_other_formats_are_turned_upright_too(tmp_path, ending):
    (turned := Image.Exif())[274], pixels = 6, picture(0, (4, 6, 3))
    content = saved(Image.fromarray(pixels), ending, exif=turned, lossless=True)
    assert np.array_equal(decoded(tmp_path, content, (3, 6, 4)), np.rot90(pixels, -1))


def test_floats_are_refused_rather_than_clipped(tmp_path):
    with pytest.raises(FormatError, match="float32, but must have 8 or 16 bits"):
        decoded(tmp_path, saved(Image.new("F", (4, 4), 0.5), "tiff"), (3, 4, 4))
