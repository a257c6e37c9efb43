"""`FeedForward` takes whole arrays, and returns them: from those to batches, and back."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .._validation import given
from ..batch.concat import ConcatenatedBatch
from ..batch.normalise import Batch, is_array
from ..io import NDArrayIter
from ..module import BaseModule

Pieces = list[tuple[np.ndarray, int]]
"""One batch's arrays, each with its batch axis."""


def as_source(X: Any, y: Any, symbol: Any, batch_size: int, **order: Any) -> Any:
    """An iterator over arrays, under `symbol`'s names for its inputs. A source passes through."""
    if not is_array(X):
        return X
    arguments = [] if symbol is None else symbol.list_arguments()
    data, label = (next((n for n in arguments if n.endswith(e)), None) for e in ("data", "label"))
    y = np.zeros(X.shape[0], np.float32) if y is None else y
    names = given(data_name=data, label_name=label)
    return NDArrayIter(X, y, min(X.shape[0], batch_size), **order, **names)


def for_training(X: Any, y: Any, symbol: Any, batch_size: int) -> Any:
    if is_array(X) and y is None:
        raise ValueError("fit needs the labels y along with an array X")
    return as_source(X, y, symbol, batch_size, shuffle=True, last_batch_handle="roll_over")


def for_validation(data: Any, symbol: Any, batch_size: int) -> Any:
    """A source from one, from a pair of data and labels, or from a pair of a source and None."""
    if not isinstance(data, (tuple, list)) or len(data) != 2:
        return data
    X, y = data
    if y is None:
        return X
    # Two batches are a source, and no batch is an array or a list of numbers.
    if is_array(y) or (isinstance(y, list) and all(map(np.isscalar, y))):
        X, y = (each if is_array(each) else np.array(each) for each in data)
        return as_source(X, y, symbol, batch_size)
    return data


def predictions(module: BaseModule, batches: Iterable[Any], with_inputs: bool) -> list[Any]:
    """The outputs for every sample, and `with_inputs`, its data and labels. A lone one is bare."""
    found = []
    for outputs, _, source in module.iter_predict(batches):
        own = [(array.asnumpy(), module._output_axis(i)) for i, array in enumerate(outputs)]
        found.append([own, *(_samples(module._read(source)) if with_inputs else ())])
    return [_concatenated(kind) for kind in zip(*found, strict=True)]


def _samples(batch: Batch) -> list[Pieces]:
    """The data and the labels, without padding."""
    whole, inputs = ConcatenatedBatch(batch), batch.inputs
    labels = whole.labels(batch.labels, batch.pre_sliced)
    sides = (whole.data(batch), inputs.data), (labels, inputs.label_names(len(labels)))
    return [
        [
            (whole.real_rows(array, axis).asnumpy(), axis)
            for array, axis in zip(arrays, map(inputs.axis, names), strict=True)
        ]
        for arrays, names in sides
    ]


def _concatenated(batches: Sequence[Pieces]) -> Any:
    arrays = [
        np.concatenate([array for array, _ in pieces], pieces[0][1])
        for pieces in zip(*batches, strict=True)
    ]
    return arrays[0] if len(arrays) == 1 else arrays
