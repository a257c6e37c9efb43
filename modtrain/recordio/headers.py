"""What an image's header says, before any memory is taken for its pixels.

Pillow reads it, but for the two kinds that fill record files and have a fast path: a JPEG, one of
whose segments that path edits, and a bare PNG, which is decoded sooner than Pillow has opened it.
"""

import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import FormatError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 2**27

JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"

# Ours for Pillow's names. Some of its other formats start programs.
_FORMATS = {
    "JPEG": "JPEG",
    "PNG": "PNG",
    "WEBP": "WebP",
    "BMP": "BMP",
    "GIF": "GIF",
    "TIFF": "TIFF",
    "PPM": "PNM",
    "JPEG2000": "JPEG 2000",
    "AVIF": "AVIF",
}

_APP1, _START_OF_SCAN = 0xE1, 0xDA
_SEQUENTIAL_FRAMES = {0xC0, 0xC1}
_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SEGMENT = re.compile(rb"\xff([^\x00\x01\xd0-\xd9\xff])(..)", re.DOTALL)

_WIDTH_TAG, _HEIGHT_TAG, _ORIENTATION_TAG = 256, 257, 274

# JPEG spends at least a bit on 8 x 8 pixels. PNG packs 8 in a byte, and deflates 1032 to 1 at best.
_MAX_PIXELS_PER_BYTE = {"JPEG": 8 * 64, "PNG": 8 * 1032}


class Header(NamedTuple):
    """An image's format and its size as stored. The fields after those are for JPEG alone."""

    format: str
    rows: int
    columns: int
    components: int = 0
    orientation: int = 1
    """EXIF's code for how to turn the image upright. From 5 on, rows and columns change places."""
    rows_offset: int | None = None
    """Where the file states `rows`, if it holds the image in one pass from top to bottom."""


def read_header(encoded: bytes) -> Header:
    """The header of an image, whose size is within the limits."""
    if encoded.startswith(JPEG_START):
        try:
            return _checked(_jpeg(encoded), len(encoded))
        except (struct.error, LookupError):
            raise _damaged(encoded, "the JPEG header is broken") from None
    if is_bare_png(encoded):
        columns, rows = struct.unpack_from(">II", encoded, len(_PNG_START))
        return _checked(Header("PNG", rows, columns), len(encoded))
    # Pillow opens neither TIFF nor PNM in every type of pixel that OpenCV decodes for `mx.image`.
    if encoded.startswith((b"II*\0", b"MM\0*")):
        with damage_named(encoded, "the TIFF header"):
            tags = _tags(encoded)
            return _checked(Header("TIFF", tags[_HEIGHT_TAG], tags[_WIDTH_TAG]), len(encoded))
    return open_image(b"Pf" + encoded[2:] if encoded.startswith(b"PF") else encoded)[0]


def is_bare_png(encoded: bytes) -> bool:
    """Whether it has 8 bits of grey or RGB, and no chunk between its header and its pixels."""
    is_plain = encoded[24:26] in (b"\x08\x00", b"\x08\x02") and encoded[37:41] == b"IDAT"
    return is_plain and encoded.startswith(_PNG_START)


def open_image(encoded: bytes) -> "tuple[Header, Image]":
    """The header, and Pillow's image, which has yet to be decoded."""
    if not encoded:
        raise FormatError("there is no image: it has 0 bytes")
    for name, (opener, accepts) in openers().items():
        if accepts(encoded[:16].ljust(16)) is True:  # Some plugins index a shorter start.
            with damage_named(encoded, f"the {name} header"):
                image = opener(io.BytesIO(encoded))
            return _checked(Header(name, image.height, image.width), len(encoded)), image
    raise FormatError(
        f"its {len(encoded)} bytes, which start with {encoded[:8]!r}, are a damaged image or "
        f"none of {', '.join(_FORMATS.values())}"
    )


@cache
def openers() -> dict[str, Any]:
    """Pillow's plugins. `Image.open` would put its own limit on the size before ours."""
    from PIL import Image

    Image.init()
    return {name: Image.OPEN[key] for key, name in _FORMATS.items() if key in Image.OPEN}


@contextmanager
def damage_named(encoded: bytes, part: str) -> Iterator[None]:
    """Pillow's plugins answer bad bytes with errors of a dozen kinds."""
    try:
        yield
    except (FormatError, MemoryError):
        raise
    except Exception as error:
        cause = f" ({error})" if str(error) else ""
        raise _damaged(encoded, f"{part} is broken{cause}") from None


def _damaged(encoded: bytes, cause: str) -> FormatError:
    return FormatError(f"its {len(encoded)} bytes are a damaged image: {cause}")


def _checked(header: Header, length: int) -> Header:
    pixels = header.rows * header.columns
    if not 0 < pixels <= MAX_PIXELS:
        cause = f"an image must have from 1 to {MAX_PIXELS:,}"
    elif pixels > length * _MAX_PIXELS_PER_BYTE.get(header.format, MAX_PIXELS):
        cause = f"its {length} bytes cannot hold that many: it is truncated or damaged"
    else:
        return header
    raise FormatError(
        f"the {header.format} image claims {header.columns} x {header.rows} pixels, but {cause}"
    )


def _jpeg(data: bytes) -> Header:
    position, orientation, frame = len(JPEG_START), 1, None
    # A search, since decoders pass over stray bytes between segments.
    while segment := _SEGMENT.search(data, position):
        kind, body = segment[1][0], segment.end()
        position = body - 2 + int.from_bytes(segment[2], "big")
        if kind in _FRAMES and frame is None:
            frame = kind, body + 1
        elif kind == _APP1 and data.startswith(b"Exif\0\0", body):
            orientation = _orientation(data[body:position])
        elif kind == _START_OF_SCAN and frame is not None:
            if data.rfind(JPEG_END, position) < 0:
                raise FormatError(f"the JPEG image is truncated: its {len(data)} bytes have no end")
            rows, columns, components = struct.unpack_from(">HHB", data, frame[1])
            is_one_pass = frame[0] in _SEQUENTIAL_FRAMES and data[body] == components
            rows_offset = frame[1] if is_one_pass else None
            return Header("JPEG", rows, columns, components, orientation, rows_offset)
    raise LookupError


def _orientation(exif: bytes) -> int:
    try:
        with damage_named(exif, "EXIF"):
            code = _tags(exif).get(_ORIENTATION_TAG)
    except FormatError:
        return 1  # The image itself may be sound.
    return code if code in range(1, 9) else 1


def _tags(data: bytes) -> Any:
    """The first directory of a TIFF file, or of the EXIF data that is laid out as one."""
    from PIL import Image

    (tags := Image.Exif()).load(data)
    return tags
