"""Record files of generated images, for tests. A record's label is its id."""

import io
import itertools
import os
import struct
from pathlib import Path

import cv2
import numpy as np

from modtrain import recordio
from modtrain.recordio.framing import frame


def picture(number, shape=(8, 8, 3)):
    """The image of record `number`: noise in OpenCV's layout, (height, width, BGR)."""
    return np.random.default_rng(number).integers(0, 256, shape, dtype=np.uint8)


def write_records(folder, count, shape=(8, 8, 3), *, name="data", img_fmt=".png", label_width=1):
    """Write records 0 to `count - 1` and return the paths of the .rec and the .idx, as strings.

    `shape` is a tuple, or a function from id to tuple. Wider labels are id, id + 1, and so on.
    """
    rec, idx = (str(Path(folder) / f"{name}.{ending}") for ending in ("rec", "idx"))
    with recordio.MXIndexedRecordIO(idx, rec, "w") as writer:
        for number in range(count):
            label = number if label_width == 1 else number + np.arange(label_width)
            image = picture(number, shape(number) if callable(shape) else shape)
            header = recordio.IRHeader(0, label, number, 0)
            writer.write_idx(number, recordio.pack_img(header, image, img_fmt=img_fmt))
    return rec, idx


def photo(rows, columns, number=0):
    """A smooth BGR image, which JPEG keeps well."""
    coarse = picture(number, (rows // 24 + 2, columns // 24 + 2, 3))
    return cv2.resize(coarse, (columns, rows), interpolation=cv2.INTER_CUBIC)


def encoded(image, ending=".png", *options):
    return cv2.imencode(ending, image, options)[1].tobytes()


def with_orientation(jpeg, code):
    """A JPEG with an EXIF segment that holds this orientation."""
    exif = b"Exif\0\0II*\0" + struct.pack("<IHHHIHHI", 8, 1, 274, 3, 1, code, 0, 0)
    return jpeg[:2] + b"\xff\xe1" + struct.pack(">H", len(exif) + 2) + exif + jpeg[2:]


def write_files(folder, files, *, name="data"):
    """Write the bytes of image files as records 0, 1 and so on. Returns as `write_records` does."""
    rec, idx = (str(Path(folder) / f"{name}.{ending}") for ending in ("rec", "idx"))
    with recordio.MXIndexedRecordIO(idx, rec, "w") as writer:
        for number, content in enumerate(files):
            writer.write_idx(number, recordio.pack((0, number, number, 0), content))
    return rec, idx


def write_faces(folder, *, contents_first=True, first_key=1):
    """A face-recognition set of six images, two of each person. Labels are [person, 0.5]."""
    end = first_key + 6
    contents = [(0, [end, end + 3], b"")]
    images = [(first_key + n, [n // 2, 0.5], encoded(photo(8, 8, n), ".jpg")) for n in range(6)]
    people = [(end + n, [first_key + 2 * n, first_key + 2 * n + 2], b"") for n in range(3)]
    rec, idx = (str(Path(folder) / f"faces.{ending}") for ending in ("rec", "idx"))
    with recordio.MXIndexedRecordIO(idx, rec, "w") as writer:
        for key, label, content in (
            contents + images if contents_first else images + contents
        ) + people:
            writer.write_idx(key, recordio.pack((0, label, key, 0), content))
    return rec, idx


def write_past_4_gb(folder):
    """A sparse .rec: nine records of 500 MB of zeros, then images 100 and 101, the indexed."""
    rec, idx = (str(Path(folder) / f"large.{ending}") for ending in ("rec", "idx"))
    with open(rec, "wb") as file, open(idx, "w") as index:
        for key in range(9):
            file.write(struct.pack("<IIIfQQ", 0xCED7230A, 24 + 500_000_000, 0, 0, key, 0))
            file.seek(500_000_000, os.SEEK_CUR)
        for key in (100, 101):
            index.write(f"{key}\t{file.tell()}\n")
            file.write(frame(recordio.pack((0, key, key, 0), encoded(picture(key)))))
    return rec, idx


def write_folders(root, counts):
    """A folder for each name in `counts`, with that many PNGs. Image n overall is `picture(n)`."""
    numbers = itertools.count()
    for name, count in counts.items():
        (root / name).mkdir(parents=True)
        for number in itertools.islice(numbers, count):
            (root / name / f"{number:03}.png").write_bytes(encoded(picture(number)))
    return root


def ids(batches):
    """The ids of an epoch's rows, without the filler."""
    return [int(n) for batch in batches for n in batch.index[: len(batch.index) - batch.pad]]


def saved(image, kind, **options):
    """The file that Pillow writes."""
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()
