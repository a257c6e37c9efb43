"""Decoding an image to uint8 pixels, and telling a damaged JPEG from one with harmless flaws.

Grey and colour JPEGs have a fast path, and so do bare PNGs. Pillow reads all else.
"""

import importlib
import re
from functools import cache
from typing import Any

import numpy as np

from ...errors import FormatError
from ...recordio import codec
from ...recordio.headers import (
    JPEG_END,
    JPEG_START,
    Header,
    damage_named,
    is_bare_png,
    open_image,
    openers,
    read_header,
)

MODES = {1: "L", 3: "RGB", 4: "RGBA"}
"""Pillow's, by the number of channels."""

# libpng's weights, out of 2**15. It rounds down, so MXNet's grey is often a level under Pillow's.
_LUMA_OF_PNG = np.array([[9797], [19234], [3737]], np.int32)

# How far past a row the smoothing of colour reaches, in rows of the decoded image.
_SMOOTHING_ROWS = 4

_HARMLESS = re.compile("Invalid SOS|JFIF revision|Unknown Adobe|subsampling|ICC|color conversion")
_STRAY_BYTES = re.compile(r"(\d+) extraneous bytes")
_MAX_STRAY_BYTES = 16

# By EXIF orientation: whether to transpose, and then the step along rows and along columns.
_UPRIGHT = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


class EncodedImage:
    """An encoded image whose upright size is known, so that its decoding can be planned.

    Pixels are (rows, columns, channels): grey, RGB or RGBA for 1, 3 or 4 `channels`.
    """

    def __init__(self, encoded: bytes, channels: int) -> None:
        self._encoded, self._channels = encoded, channels
        jpeg = read_header(encoded) if encoded.startswith(JPEG_START) else None
        self._jpeg = jpeg if jpeg and jpeg.components in (1, 3) else None
        if self._jpeg is None:
            header, self._pixels = _decode_whole(encoded, channels)
            self.header = jpeg or header
            self.size = self._pixels.shape[0], self._pixels.shape[1]
        else:
            self.header = header = self._jpeg
            is_turned = header.orientation >= 5
            self.size = (header.columns, header.rows) if is_turned else header[1:3]

    @property
    def is_reducible(self) -> bool:
        """Whether it can be decoded straight to a half, a quarter or an eighth of its size."""
        return self._jpeg is not None

    def pixels(self, reduction: int = 1, rows: int | None = None) -> np.ndarray:
        """The image at 1 / `reduction` of its size; see `_decode_jpeg` for `rows`."""
        if self._jpeg is None:
            return self._pixels
        grey = self._channels == 1
        image = _decode_jpeg(self._encoded, self._jpeg, grey, reduction, rows or self.size[0])
        return _with_alpha(image) if self._channels == 4 else image


def import_decoders() -> None:
    """Call before starting threads: an import that is half done at a fork locks the child up."""
    for name in ("cv2", "PIL.ImageEnhance", "PIL.ImageOps"):
        importlib.import_module(name)
    openers()
    strict_decoder()


def _decode_whole(encoded: bytes, channels: int) -> tuple[Header, np.ndarray]:
    if is_bare_png(encoded):
        pixels = _with_opencv(encoded, grey=channels == 1, reduction=1)
        return Header("PNG", *pixels.shape[:2]), _with_alpha(pixels) if channels == 4 else pixels
    header, image = open_image(encoded)
    with damage_named(encoded, f"the {header.format} data"):
        return header, _upright_pixels(image, channels)


def _upright_pixels(image: Any, channels: int) -> np.ndarray:
    from PIL import Image, ImageOps

    is_png = image.format == "PNG"
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255.
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() >= 2**16:
            raise FormatError(f"its pixels are {values.dtype}, but must have 8 or 16 bits")
        image = Image.fromarray((values >> 8).astype(np.uint8))
    elif image.mode == "P":
        image = image.convert("RGBA")  # Or its transparency would be lost, with a warning.
    elif image.mode == "LAB":
        image = image.convert("RGB")
    if is_png and channels == 1 and image.mode in ("RGB", "RGBA"):
        return (np.asarray(image)[:, :, :3] @ _LUMA_OF_PNG >> 15).astype(np.uint8)
    converted = image if image.mode == MODES[channels] else image.convert(MODES[channels])
    return np.atleast_3d(np.asarray(converted))


def _with_alpha(image: np.ndarray) -> np.ndarray:
    import cv2

    return cv2.cvtColor(image, cv2.COLOR_RGB2RGBA)


@cache
def strict_decoder() -> Any:
    """simplejpeg, or None. It runs the same libjpeg-turbo as OpenCV, but reports damaged data."""
    try:
        import simplejpeg
    except ImportError:
        return None
    return simplejpeg


def _decode_jpeg(
    encoded: bytes, header: Header, grey: bool, reduction: int, rows: int
) -> np.ndarray:
    """The upright image as (rows, columns, RGB or grey), at 1 / `reduction` of its size.

    Only the top `rows` of the result are sure to be filled. Stopping there hides damage, so ask
    for fewer than all only of an image that has been decoded whole before.
    """
    image = _with_simplejpeg(encoded, header, grey, reduction, rows) if strict_decoder() else None
    if image is None:
        image = _with_opencv(encoded, grey, reduction)
    if header.orientation == 1:
        return image
    transpose, down, across = _UPRIGHT[header.orientation]
    return np.ascontiguousarray((image.swapaxes(0, 1) if transpose else image)[::down, ::across])


def _with_simplejpeg(
    encoded: bytes, header: Header, grey: bool, reduction: int, rows: int
) -> np.ndarray | None:
    """None for a sound image of a kind that simplejpeg does not read."""
    shape = -(-header.rows // reduction), -(-header.columns // reduction), 1 if grey else 3
    image = np.empty(shape, np.uint8)
    settings: dict[str, Any] = {"colorspace": "GRAY" if grey else "RGB", "buffer": image}
    if reduction > 1:
        settings["min_width"] = shape[1]

    stop = (rows + _SMOOTHING_ROWS) * reduction
    if stop < header.rows and header.orientation == 1 and (at := header.rows_offset):
        # Told that the image ends here, the decoder passes over the rest as stray bytes.
        encoded = b"".join([encoded[:at], stop.to_bytes(2, "big"), memoryview(encoded)[at + 2 :]])
    else:
        try:
            strict_decoder().decode_jpeg(encoded, strict=True, **settings)
        except ValueError as error:
            if not _is_harmless(str(error), encoded):
                raise FormatError(
                    f"its {len(encoded)} bytes are a damaged image ({error})"
                ) from None
        else:
            return image
    try:
        strict_decoder().decode_jpeg(encoded, strict=False, **settings)
    except ValueError:
        return None
    return image


def _is_harmless(complaint: str, encoded: bytes) -> bool:
    """Cameras leave a few stray bytes, or pad with one value. More means damaged data."""
    if not (stray := _STRAY_BYTES.search(complaint)):
        return _HARMLESS.search(complaint) is not None
    count, end = int(stray[1]), encoded.rfind(JPEG_END)
    return count <= _MAX_STRAY_BYTES or len(set(encoded[end - count : end])) == 1


def _with_opencv(encoded: bytes, grey: bool, reduction: int) -> np.ndarray:
    import cv2

    flags = cv2.IMREAD_IGNORE_ORIENTATION | (cv2.IMREAD_GRAYSCALE if grey else cv2.IMREAD_COLOR)
    if reduction > 1:
        flags |= getattr(cv2, f"IMREAD_REDUCED_GRAYSCALE_{reduction}")
    image = codec.decode(encoded, flags)
    return image[:, :, np.newaxis] if grey else cv2.cvtColor(image, cv2.COLOR_BGR2RGB, dst=image)
