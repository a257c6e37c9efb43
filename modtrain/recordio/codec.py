"""Encoding and decoding images with OpenCV, as MXNet does."""

import numpy as np

from ..errors import FormatError
from .headers import read_header

_MAX_PNG_COMPRESSION = 9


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
