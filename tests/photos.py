"""Folders of images that are cut from scikit-learn's two photographs."""

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images

import modtrain as mx

TWO = [mx.cpu(0), mx.cpu(1)]

both_loaders = pytest.mark.parametrize(
    "loader",
    [mx.io.ImageFolderIter, pytest.param(mx.dali.ImageIter, marks=pytest.mark.dali)],
    ids=["native", "DALI"],
)


def write_photos(root, counts, side=40):
    """A folder for each class. A class is told by its tint, which its name decides."""
    photographs, draws = load_sample_images().images, np.random.default_rng(0)
    for name, count in counts.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        tint = 100 * (np.arange(3) == ord(name[:1] or "a") % 3)
        for number in range(count):
            top, left, rows, columns = (
                *draws.integers(200, size=2),
                *draws.integers(side, 2 * side, 2),
            )
            window = Image.fromarray(photographs[number % 2][top:, left:][:200, :200])
            pixels = np.asarray(window.resize((columns, rows))) * 0.6 + tint
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{number}.jpg", quality=95)
    return root


def epoch(batches):
    """The images, labels and files of one epoch, without the padding."""
    images, labels, paths = [], [], []
    for batch in batches:
        for shard in batch if isinstance(batch, list) else [batch]:
            samples = len(shard.data[0]) - shard.pad
            images += list(shard.data[0].asnumpy()[:samples])
            labels += list(shard.label[0].asnumpy()[:samples]) if shard.label else []
            paths += (shard.paths or [])[:samples]
    batches.reset()
    return np.array(images), np.array(labels), paths
