"""Batches of images through DALI, without a pipeline to write."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..._files import StrPath
from ..._optional import import_dali
from ...batch.data_batch import DataDesc
from ...context import Context
from ...errors import UnsupportedError
from ...io.arguments import parsing_strings
from ...io.images.datasets import ImageDataset, open_files, open_records
from ...io.images.geometry import LANCZOS
from ...io.images.iterators import ImagePipeline
from ...io.images.normaliser import Normaliser
from .feeding import PipelineTransfer
from .inputs import SampleInputs

_LACKING = ("random_h", "random_s", "random_l", "max_random_contrast", "max_random_illumination")


class ImageIter(ImagePipeline):
    """Batches of images from one DALI pipeline for each device, which decodes on that device.

    It gives the samples, labels and random draws of `mx.io.ImageRecordIter` and
    `mx.io.ImageFolderIter`, and nearly their pixels.

    Args:
        root: a .rec file, whose .idx may lie beside it; or what `ImageFolderIter` takes.
        data_shape: (channels, height, width), with 1 channel or 3.
        batch_size: the samples in a batch, over all devices.
        path_imgrec, path_imgidx: a .rec file and its index, in the place of `root`.
        path_imglist: a .lst with the files under `root`, or with new labels for the records.
        classes: the names of the class folders, by label.
        settings: those of `ImageRecordIter`, such as `context`, `shuffle` and `rand_mirror`.

    Raises:
        UnsupportedError: a setting asks for something that the pipelines lack.
        MissingDependencyError: DALI is not installed.

    Example:
        >>> contexts = [mx.cpu(0), mx.cpu(1)]
        >>> batches = mx.dali.ImageIter("photos/train", (3, 32, 32), 8, resize=32, context=contexts)
        >>> [shard.data[0].shape for shard in batches.next()]
        [(4, 3, 32, 32), (4, 3, 32, 32)]
    """

    @parsing_strings
    def __init__(
        self,
        root: StrPath | Iterable[StrPath] | None = None,
        data_shape: Sequence[int] | None = None,
        batch_size: int | None = None,
        *,
        path_imgrec: StrPath | None = None,
        path_imgidx: StrPath | None = None,
        path_imglist: StrPath | None = None,
        classes: Sequence[str] | None = None,
        **settings: Any,
    ) -> None:
        if (root is None) == (path_imgrec is None) or data_shape is None or batch_size is None:
            raise TypeError("ImageIter needs root or else path_imgrec, data_shape and batch_size")
        if isinstance(root, (str, os.PathLike)) and os.fspath(root).lower().endswith(".rec"):
            beside = f"{os.fspath(root)[:-4]}.idx"
            root, path_imgrec = None, root
            path_imgidx = path_imgidx or (beside if os.path.exists(beside) else None)
        if path_imgidx if path_imgrec is None else classes is not None:
            raise ValueError("path_imgidx is for a .rec file, and classes for class folders")
        _refuse_what_is_lacking(data_shape, settings)
        import_dali()
        self._verifies = settings.get("on_error") == "skip"

        def open_dataset(skips_errors: bool) -> ImageDataset:
            if root is not None:
                return open_files(root, path_imglist, classes)
            assert path_imgrec is not None
            return open_records(path_imgrec, path_imgidx, path_imglist, past_damage=skips_errors)

        super().__init__(open_dataset, data_shape, batch_size, **settings)

    def _stages(
        self,
        dataset: ImageDataset,
        contexts: Sequence[Context],
        augment: Any,
        normaliser: Normaliser,
        descs: tuple[DataDesc, DataDesc],
        threads: int,
    ) -> tuple[Any, PipelineTransfer]:
        inputs = SampleInputs(augment, normaliser.channels, verifies=self._verifies)
        return inputs, PipelineTransfer(contexts, normaliser, *descs, inputs, dataset, threads)


def _refuse_what_is_lacking(data_shape: Sequence[int], settings: Mapping[str, Any]) -> None:
    lacking = [name for name in _LACKING if settings.get(name)]
    lacking += ["transform"] * (settings.get("transform") is not None)
    if (method := settings.get("inter_method") or 0) > LANCZOS:
        lacking.append(f"inter_method={method}")
    if settings.get("dtype") in ("float64", np.float64):
        lacking.append("dtype='float64'")
    if tuple(np.ravel(data_shape))[:1] == (4,):
        lacking.append("an alpha channel in data_shape")
    if lacking:
        raise UnsupportedError(
            f"mx.dali.ImageIter does not implement {', '.join(lacking)}. Leave that out, or use "
            "mx.io.ImageRecordIter or mx.io.ImageFolderIter."
        )
