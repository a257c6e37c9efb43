"""A contact sheet: small images in a grid, each with its label."""

import math
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np

from ..io.images.datasets import ImageDataset
from ..io.images.decode import EncodedImage
from ..io.images.geometry import AREA, NEAREST, ResizeImage
from ..recordio import codec

_MAX_IMAGES, _MAX_COLUMNS = 60, 10
_SIDE, _CAPTION, _GAP = 112, 20, 8
_PAPER, _INK, _FONT_SCALE = 245, (30, 30, 30), 0.42


def contact_sheet(
    dataset: ImageDataset, positions: Sequence[int], caption: Callable[[float], str]
) -> bytes:
    """A PNG of samples taken at even steps through `positions`, sorted by label."""
    count = min(len(positions), _MAX_IMAGES)
    chosen = (dataset.read(positions[n * len(positions) // count]) for n in range(count))
    labelled = [(float(sample.labels[0]), _thumbnail(sample.encoded)) for sample in chosen]
    labelled.sort(key=lambda pair: pair[0])

    columns = min(count, _MAX_COLUMNS)
    height, width = _SIDE + _CAPTION + _GAP, _SIDE + _GAP
    shape = _GAP + math.ceil(count / columns) * height, _GAP + columns * width, 3
    sheet = np.full(shape, _PAPER, np.uint8)
    for number, (label, image) in enumerate(labelled):
        top, left = _GAP + number // columns * height, _GAP + number % columns * width
        down, across = (_SIDE - image.shape[0]) // 2, (_SIDE - image.shape[1]) // 2
        sheet[top + down :, left + across :][: image.shape[0], : image.shape[1]] = image[:, :, ::-1]
        _write(sheet, caption(label), centre=left + _SIDE // 2, base=top + _SIDE + _CAPTION - 5)
    return codec.encode(sheet, ".png", 3)


def _thumbnail(encoded: bytes) -> np.ndarray:
    image = EncodedImage(encoded, channels=3).pixels()
    factor = _SIDE / max(image.shape[:2])
    rows, columns = (max(1, round(side * factor)) for side in image.shape[:2])
    return ResizeImage((rows, columns), AREA if factor < 1 else NEAREST)(image)


def _write(sheet: np.ndarray, text: str, centre: int, base: int) -> None:
    import cv2

    font = cv2.FONT_HERSHEY_SIMPLEX

    def width_of(text: str) -> int:
        return cv2.getTextSize(text, font, _FONT_SCALE, 1)[0][0]

    # OpenCV 4 draws ASCII alone, so accents come off their letters.
    letters = (c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    text = "".join(letters).encode("ascii", "replace").decode()
    while width_of(text) > _SIDE:
        text = text[:-3] + ".."
    origin = centre - width_of(text) // 2, base
    cv2.putText(sheet, text, origin, font, _FONT_SCALE, _INK, 1, cv2.LINE_AA)
