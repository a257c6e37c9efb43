"""A confusion matrix as a picture."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._files import StrPath, atomic_write
from ._optional import import_extra
from .errors import ShapeError

# With more classes than these, cells have no room for their counts, and then axes for their names.
_MOST_WITH_COUNTS, _MOST_WITH_NAMES = 25, 60
_LONGEST_NAME = 24


def plot_confusion_matrix(
    matrix: Any, classes: Sequence[str] | None = None, path: StrPath | None = None
) -> Any:
    """Draw how often each true class (a row) was taken for each class (a column).

    A cell's shade is its share of its row, so that small classes show too.

    Args:
        matrix: the counts, or a metric that has them, such as `MacroF1`.
        classes: the names by label, such as the training iterator's `classes`.
        path: a .png, .svg or .pdf file to write.

    Returns:
        Matplotlib's figure.

    Raises:
        ShapeError: the matrix is not square, or has another number of classes.
        MissingDependencyError: the `plot` extra is not installed.
    """
    counts = np.asarray(matrix.confusion_matrix() if hasattr(matrix, "get") else matrix)
    if counts.ndim != 2 or not 0 < (size := len(counts)) == counts.shape[1]:
        raise ShapeError(f"a confusion matrix is square and not empty, unlike {counts.shape}")
    if classes is not None and len(classes) != size:
        raise ShapeError(f"the matrix has {size} classes, but there are {len(classes)} names")
    side = min(3.2 + 0.36 * size, 13)
    figure = import_extra("matplotlib.figure", "plot").Figure(
        (side + 0.9, side), dpi=130, layout="constrained"
    )
    axes = figure.add_subplot(xlabel="predicted class", ylabel="true class")
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    figure.colorbar(image, label="share of the true class", shrink=0.7)
    if size <= _MOST_WITH_NAMES:
        names = [_shortened(str(name)) for name in (range(size) if classes is None else classes)]
        slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        is_wide = max(map(len, names)) > 2
        axes.set_xticks(range(size), names, parse_math=False, **(slant if is_wide else {}))
        axes.set_yticks(range(size), names, parse_math=False)
    for row, column in np.argwhere(counts) if size <= _MOST_WITH_COUNTS else ():
        colour = "white" if shares[row, column] > 0.55 else "black"
        text = f"{counts[row, column]:.6g}"
        axes.text(column, row, text, color=colour, fontsize=8, ha="center", va="center")
    if path is not None:
        with atomic_write(path) as file:
            figure.savefig(file, format=os.path.splitext(path)[1][1:].lower() or "png")
    return figure


def _shortened(name: str) -> str:
    return (
        name
        if len(name) <= _LONGEST_NAME
        else name[: _LONGEST_NAME - 1] + "\N{HORIZONTAL ELLIPSIS}"
    )
