"""Encoding and decoding images with OpenCV, and reading a file's header without decoding it."""

import re
import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..errors import FormatError

_MAX_PNG_COMPRESSION = 9

MAX_PIXELS = 2**27

JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
_JPEG_2000_START = b"\xff\x4f\xff\x51"

_APP1, _START_OF_SCAN = 0xE1, 0xDA
_SEQUENTIAL_FRAMES = {0xC0, 0xC1}
_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SEGMENT = re.compile(rb"\xff([^\x00\x01\xd0-\xd9\xff])(..)", re.DOTALL)

_TIFF_WIDTH, _TIFF_HEIGHT, _TIFF_ORIENTATION = 256, 257, 274
_TIFF_TYPES = {3: "H", 4: "I"}

_PNM_SIZE = re.compile(rb"P[1-6Ff](?:\s|#[^\n]*\n)+(\d{1,10})(?:\s|#[^\n]*\n)+(\d{1,10})")

# JPEG spends at least a bit on 8 x 8 pixels. PNG packs 8 in a byte, and deflates 1032 to 1 at best.
_MAX_PIXELS_PER_BYTE = {"JPEG": 8 * 64, "PNG": 8 * 1032}


def encode(image: np.ndarray, extension: str, quality: int) -> bytes:
    """The bytes of an image file of the kind that `extension` names."""
    import cv2

    options = {
        ".jpg": [cv2.IMWRITE_JPEG_QUALITY, quality],
        ".jpeg": [cv2.IMWRITE_JPEG_QUALITY, quality],
        ".png": [cv2.IMWRITE_PNG_COMPRESSION, min(quality, _MAX_PNG_COMPRESSION)],
    }.get(extension.lower(), [])
    try:
        succeeded, encoded = cv2.imencode(extension, image, options)
    except cv2.error:
        succeeded = False
    if not succeeded:
        raise ValueError(
            f"cannot encode a {image.dtype} array of shape {image.shape} as {extension!r}: "
            "expected (height, width) or (height, width, 1, 3 or 4), and a format such as '.jpg'"
        )
    return encoded.tobytes()


def decode(encoded: bytes, flags: int) -> np.ndarray:
    """The pixels of an image file, read with OpenCV's `IMREAD_...` flags."""
    import cv2

    header = read_header(encoded)  # Refuses a size that is merely claimed.
    try:
        image = cv2.imdecode(np.frombuffer(encoded, np.uint8), flags)
    except cv2.error:
        image = None
    if image is None:
        raise FormatError(
            f"its {len(encoded)} bytes are a damaged image, or a kind of {header.format} that "
            "OpenCV does not read"
        )
    return image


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
    if not encoded:
        raise FormatError("there is no image: it has 0 bytes")
    for name, signatures, parse in _FORMATS:
        if encoded.startswith(signatures):
            try:
                header = parse(encoded)
            except (struct.error, LookupError):
                raise FormatError(
                    f"its {len(encoded)} bytes are a damaged image: the {name} header is broken"
                ) from None
            _check_size(header, len(encoded))
            return header
    # OpenCV may know it, but would take as much memory as the file claims.
    raise FormatError(
        f"its {len(encoded)} bytes, which start with {encoded[:8]!r}, are a damaged image or "
        f"none of {', '.join(name for name, _, _ in _FORMATS)}"
    )


def _check_size(header: Header, length: int) -> None:
    pixels = header.rows * header.columns
    if not 0 < pixels <= MAX_PIXELS:
        cause = f"an image must have from 1 to {MAX_PIXELS:,}"
    elif pixels > length * _MAX_PIXELS_PER_BYTE.get(header.format, MAX_PIXELS):
        cause = f"its {length} bytes cannot hold that many: it is truncated or damaged"
    else:
        return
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
            orientation = _orientation(data[body + 6 : position])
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
        code = _tiff_tags(exif)[_TIFF_ORIENTATION]
    except (struct.error, LookupError):
        return 1
    return code if 1 <= code <= 8 else 1


def _tiff_tags(data: bytes) -> dict[int, int]:
    """The whole-number tags of the first directory. Of a repeated tag, decoders take the first."""
    order = "<" if data.startswith(b"II") else ">"
    (start,) = struct.unpack_from(order + "I", data, 4)
    (count,) = struct.unpack_from(order + "H", data, start)
    tags: dict[int, int] = {}
    for entry in range(start + 2, start + 2 + 12 * count, 12):
        tag, kind = struct.unpack_from(order + "HH", data, entry)
        if kind in _TIFF_TYPES:
            tags.setdefault(tag, *struct.unpack_from(order + _TIFF_TYPES[kind], data, entry + 8))
    return tags


def _tiff(data: bytes) -> Header:
    tags = _tiff_tags(data)
    return Header("TIFF", tags[_TIFF_HEIGHT], tags[_TIFF_WIDTH])


def _png(data: bytes) -> Header:
    columns, rows = struct.unpack_from(">II", data, 16)
    return Header("PNG", rows, columns)


def _gif(data: bytes) -> Header:
    columns, rows = struct.unpack_from("<HH", data, 6)
    return Header("GIF", rows, columns)


def _bmp(data: bytes) -> Header:
    is_oldest_kind = data[14] == 12
    columns, rows = struct.unpack_from("<HH" if is_oldest_kind else "<ii", data, 18)
    return Header("BMP", abs(rows), columns)


def _webp(data: bytes) -> Header:
    # For each kind of first chunk: where the size is, the bits of a side, and what to add to it.
    offset, stride, bits, bias = {
        b"WEBPVP8 ": (26, 16, 14, 0),
        b"WEBPVP8L": (21, 14, 14, 1),
        b"WEBPVP8X": (24, 24, 24, 1),
    }[data[8:16]]
    size = int.from_bytes(data[offset : offset + 6], "little")
    return Header("WebP", (size >> stride) % 2**bits + bias, size % 2**bits + bias)


def _pnm(data: bytes) -> Header:
    if not (size := _PNM_SIZE.match(data)):
        raise LookupError
    return Header("PNM", int(size[2]), int(size[1]))


def _jpeg_2000(data: bytes) -> Header:
    if (start := data.find(_JPEG_2000_START)) < 0:
        raise LookupError
    right, bottom, left, top = struct.unpack_from(">4I", data, start + 8)
    return Header("JPEG 2000", max(bottom - top, 0), max(right - left, 0))


_FORMATS: list[tuple[str, tuple[bytes, ...], Callable[[bytes], Header]]] = [
    ("JPEG", (JPEG_START,), _jpeg),
    ("PNG", (b"\x89PNG",), _png),
    ("WebP", (b"RIFF",), _webp),
    ("BMP", (b"BM",), _bmp),
    ("GIF", (b"GIF8",), _gif),
    ("TIFF", (b"II*\0", b"MM\0*"), _tiff),
    ("PNM", (b"P1", b"P2", b"P3", b"P4", b"P5", b"P6", b"PF", b"Pf"), _pnm),
    ("JPEG 2000", (b"\0\0\0\x0cjP  ", _JPEG_2000_START), _jpeg_2000),
]
