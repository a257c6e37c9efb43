"""Class names: which a source has, and how its labels are brought to those that a model learnt."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from .. import _cuda
from ..errors import LabelError, ModtrainWarning
from ..io.images.iterators import ImagePipeline
from ..io.iterator import DataIter, is_builtin
from ..ndarray import NDArray
from ..ndarray.interop import as_tensor


def classes_of(source: Any) -> list[str] | None:
    """Those of our image iterators, or of a `DataLoader` over torchvision's `ImageFolder`."""
    source = _unwrapped(source)
    if isinstance(source, ImagePipeline):
        names = source.classes
    else:
        dataset = getattr(source, "dataset", None)
        is_mapped = getattr(dataset, "target_transform", True) is not None
        names = None if is_mapped else getattr(dataset, "classes", None)
    is_named = isinstance(names, (list, tuple)) and all(isinstance(each, str) for each in names)
    return list(names or ()) if is_named else None


def preparation_of(source: Any) -> dict[str, Any] | None:
    return source._preparation if isinstance(source := _unwrapped(source), ImagePipeline) else None


def relabelling(source: Any, learnt: Sequence[str] | None) -> Callable[[Any], Any] | None:
    """What turns an array of `source`'s labels into places in `learnt`, if that is needed."""
    names = classes_of(source)
    if learnt is None or names is None or names == list(learnt[: len(names)]):
        return None
    source, unknown = _unwrapped(source), [name for name in names if name not in learnt]
    contrast = f"the model was trained on {listed(learnt)}"
    if not (isinstance(source, ImagePipeline) and is_builtin(type(source))):
        # Its script may have mended the labels, and left the names.
        warnings.warn(
            f"this {type(source).__name__} has the classes {listed(names)}, but {contrast}. Unless "
            "its labels are the training's, the score is wrong: give it a target_transform.",
            ModtrainWarning,
            stacklevel=3,
        )
        return None
    if unknown:
        raise LabelError(f"these images have the classes {listed(unknown)}, but {contrast}")
    if source.provide_label[0].shape[1:]:
        raise LabelError(f"these images' labels are not one class each, and {contrast}")
    places = torch.tensor([learnt.index(name) for name in names])
    places_on = cache(lambda device: _cuda.to_device(places, device))

    def relabel(array: Any) -> NDArray:
        labels = as_tensor(array)
        indices = labels.long().clamp(0, len(names) - 1)
        moved = places_on(labels.device)[indices].to(labels.dtype)
        return NDArray(moved.where(indices == labels, labels), array.context)

    return relabel


def listed(names: Sequence[str], most: int = 12) -> str:
    return f"{list(names[:most])}" + (f" and {len(names) - most} more" if names[most:] else "")


def _unwrapped(source: Any) -> Any:
    """The iterator inside a `ResizeIter` or a `PrefetchingIter`."""
    while isinstance(source, DataIter) and len(source._adapters) == 1:
        source = source._adapters[0].data
    return source
