"""Batches of images from a RecordIO file, from folders or from a list."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from random import Random
from typing import Any, ClassVar

import numpy as np
import torch

from ..._files import StrPath
from ..._validation import part_of, whole_number
from ...batch.data_batch import DataBatch, DataDesc
from ...context import Context, as_context, cpu
from ...errors import CallOrderError, LabelError, UnsupportedError
from ...ndarray import NDArray
from ...ndarray.interop import as_tensor
from ..arguments import parsing_strings
from ..iterator import DataIter, output_type
from . import options
from .augment import ColourAugmenter, ImageTransform
from .datasets import FileDataset, ImageDataset, open_files, open_records
from .decode import import_decoders
from .geometry import GeometryAugmenter
from .loader import BatchLoader, EpochSampler, SkippedSamples, StagedBatch
from .mixing import BatchMixer
from .normaliser import Normaliser
from .prefetch import Prefetcher
from .preparation import preparation
from .rand_augment import RandAugment
from .to_device import DeviceTransfer
from .user_transform import UserTransform


class ImagePipeline(DataIter):
    """Batches from the dataset that `open_dataset` opens, decoded and augmented on threads.

    `open_dataset` is told whether bad samples are skipped. It may scan a large file, and so is
    called only once the arguments have been found good.
    """

    classes: list[str] | None
    """The names of the classes by label, where folders or a `.classes.txt` file give them."""

    _loader_type: ClassVar[type[BatchLoader]] = BatchLoader

    def __init__(
        self,
        open_dataset: Callable[[bool], ImageDataset],
        data_shape: Sequence[int],
        batch_size: int,
        /,
        *,
        label_width: int = 1,
        shuffle: bool = False,
        seed: int | None = None,
        seed_aug: int | None = None,
        num_parts: int = 1,
        part_index: int = 0,
        round_batch: bool = True,
        dtype: Any = None,
        preprocess_threads: int = 4,
        prefetch_buffer: int = 4,
        data_name: str = "data",
        label_name: str = "softmax_label",
        context: Any = None,
        on_error: str = "raise",
        reduced_decode: bool | None = None,
        transform: Callable[[Any], Any] | None = None,
        **augmentation: Any,
    ) -> None:
        super().__init__(whole_number("batch_size", batch_size, 1))
        channels, height, width = options.image_shape(data_shape)
        label_width = whole_number("label_width", label_width, 1)
        threads = whole_number("preprocess_threads", preprocess_threads, 1)
        depth = whole_number("prefetch_buffer", prefetch_buffer, 1)
        dtype = output_type(dtype, ("float32", "float16", "float64", "uint8"))
        skips_errors = options.skips_errors(on_error)
        augment, normalisation, mixing = self._transforms(
            channels, (height, width), reduced_decode, augmentation
        )
        normaliser, mixer = Normaliser(channels, dtype, **normalisation), BatchMixer(**mixing)
        self._gives_lists = isinstance(context, (list, tuple))
        contexts = context if self._gives_lists else [cpu() if context is None else context]
        if not contexts:
            raise ValueError("context must name at least one device, but is empty")
        contexts = [as_context(each) for each in contexts]

        dataset = open_dataset(skips_errors)
        self.classes = dataset.classes
        self._preparation = None if transform else preparation(augment, normaliser)
        if transform is not None:
            before = None if augment.is_neutral else augment
            augment = UserTransform(transform, before, channels, (height, width)).tried(dataset)
            if augment.gives_floats:
                normaliser.refuse_floats()

        size = self.batch_size
        has_labels = not isinstance(dataset, FileDataset) or dataset.has_labels
        columns = label_width if has_labels else 0
        data = DataDesc(data_name, (size, channels, height, width), dtype)
        label = DataDesc(label_name, (size,) if columns == 1 else (size, columns))
        self._mixer = _fitted(mixer, self.classes, data, label)
        given = DataDesc(label_name, (size, self._mixer.num_classes or 0)) if mixer.mixes else label
        self.provide_data, self.provide_label = [data], [given] * has_labels
        augment, self._transfer = self._stages(
            dataset, contexts, augment, normaliser, (data, label), threads
        )

        part = part_of(len(dataset), num_parts, part_index)
        self.num_samples = part.stop - part.start
        self._loader = self._loader_type(
            dataset=dataset,
            sampler=EpochSampler(len(dataset), part, bool(shuffle), options.seed_or_global(seed)),
            augment=augment,
            normaliser=normaliser,
            allocate=self._transfer.allocate,
            batch_size=size,
            seed=options.seed_or_global(seed if seed_aug is None else seed_aug),
            threads=threads,
            skips_errors=skips_errors,
            is_verified=np.zeros(len(dataset), bool),
        )
        import_decoders()
        self._shards: list[DataBatch] = []
        self._skips = SkippedSamples()
        self._prefetcher: Prefetcher[StagedBatch] = Prefetcher(threads, depth)
        self._seek_epoch(0)

    @property
    def skipped(self) -> int:
        """How many samples `on_error="skip"` has left out so far, each counted once."""
        return len(self._skips.positions)

    def reset(self) -> None:
        """Begin the next epoch, unless no batch of this one has been asked for."""
        self._skips.report(type(self).__name__)
        if self._batches_taken:
            self._seek_epoch(self._epoch + 1)

    def next(self) -> DataBatch | list[DataBatch]:
        if not self.iter_next():
            raise StopIteration
        return self._of_current(lambda shard: shard)

    def iter_next(self) -> bool:
        self._shards = []
        while (batch := self._prefetcher.next()) is not None:
            self._skips.add(batch, len(self._loader.dataset))
            if len(batch.good_rows):
                self._shards = self._finished(batch)
                return True
        self._skips.report(type(self).__name__)
        return False

    def getdata(self) -> Any:
        return self._of_current(lambda shard: shard.data[0])

    def getlabel(self) -> Any:
        return self._of_current(lambda shard: shard.label and shard.label[0])

    def getindex(self) -> Any:
        return self._of_current(lambda shard: shard.index)

    def getpad(self) -> Any:
        return self._of_current(lambda shard: shard.pad)

    def _transforms(
        self,
        channels: int,
        size: tuple[int, int],
        reduced: bool | None,
        settings: Mapping[str, Any],
    ) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        """What makes an image's pixels, and the settings of the `Normaliser` and `BatchMixer`."""
        stages = GeometryAugmenter, ColourAugmenter, RandAugment, Normaliser, BatchMixer
        geometry, colour, policy, normalisation, mixing = options.split_arguments(
            type(self).__name__, settings, *stages
        )
        transform = ImageTransform(
            GeometryAugmenter(size, **geometry),
            ColourAugmenter(channels, **colour),
            RandAugment(channels, **policy),
            reduced,
        )
        return transform, normalisation, mixing

    def _stages(
        self,
        dataset: ImageDataset,
        contexts: Sequence[Context],
        augment: Any,
        normaliser: Normaliser,
        descs: tuple[DataDesc, DataDesc],
        threads: int,
    ) -> tuple[Any, DeviceTransfer]:
        """What the threads do with each image, and what brings a batch to the devices."""
        as_floats = isinstance(augment, UserTransform) and augment.gives_floats
        return augment, DeviceTransfer(contexts, normaliser, *descs, as_floats=as_floats)

    def _finished(self, batch: StagedBatch) -> list[DataBatch]:
        """A batch's shards: on their devices, mixed, and with their files' names."""
        mixer, dataset = self._mixer, self._loader.dataset
        if mixer.mixes:
            _check_classes(batch, mixer, dataset)
        shards: list[Any] = self._transfer.shards(batch)
        self._transfer.look_ahead(self._prefetcher.peek())
        place = self._loader.seed, self._epoch, self._batches_taken, self._loader.sampler.part.start
        random = Random(repr(place)) if mixer.mixes or mixer.random_erasing else None
        positions = iter(batch.positions.tolist())
        for shard in shards:
            (images,), (labels,) = shard.data, shard.label
            if random:
                mixed = mixer(as_tensor(images), as_tensor(labels), len(images) - shard.pad, random)
                shard.label = [NDArray(mixed, labels.context)]
            if isinstance(dataset, FileDataset):
                shard.paths = list(map(dataset.given_path, islice(positions, len(images))))
            if not self.provide_label:
                shard.label = None
        return shards

    def _pin_batches(self, gpu: torch.device | None) -> bool:
        self._transfer.pins_for = gpu
        return True

    def _seek_epoch(self, epoch: int) -> None:
        """Go to the start of this epoch."""
        self._skips.in_epoch = 0
        self._start(whole_number("epoch", epoch, 0), 0)

    def _get_state(self) -> dict[str, Any]:
        """Where the iterator stands after the batches handed out so far, in JSON's types."""
        return {
            "source": self._identity,
            "epoch": self._epoch,
            "batches": self._batches_taken,
            "order_seed": self._loader.sampler.seed,
            "augment_seed": self._loader.seed,
            "skips": self._skips.state_dict(),
        }

    def _set_state(self, state: dict[str, Any]) -> bool:
        """Go on from `state`, with its seeds. If it does not fit, start its epoch and say False."""
        if state.get("source") != self._identity:
            self._seek_epoch(state["epoch"])
            return False
        sampler = replace(self._loader.sampler, seed=state["order_seed"])
        self._loader = replace(self._loader, sampler=sampler, seed=state["augment_seed"])
        self._skips = SkippedSamples.from_state_dict(state["skips"])
        self._start(state["epoch"], state["batches"])
        return True

    def _start(self, epoch: int, first_batch: int) -> None:
        self._epoch, self._first_batch = epoch, first_batch
        self._shards = []
        self._prefetcher.start(self._loader.jobs(epoch, first_batch))

    @property
    def _batches_taken(self) -> int:
        """In this epoch, counting those that raised an error or were skipped whole."""
        return self._first_batch + self._prefetcher.taken

    @property
    def _identity(self) -> dict[str, Any]:
        """What must be the same for a batch's number to mean the same samples."""
        sampler = self._loader.sampler
        return {
            "samples": sampler.count,
            "part": [sampler.part.start, sampler.part.stop],
            "batch_size": self.batch_size,
            "shuffle": sampler.shuffle,
        }

    def _of_current(self, pick: Callable[[Any], Any]) -> Any:
        if not self._shards:
            raise CallOrderError("there is no current batch: iter_next() must return True first")
        picked = [pick(shard) for shard in self._shards]
        return picked if self._gives_lists else picked[0]


def _fitted(
    mixer: BatchMixer, classes: Sequence[str] | None, data: DataDesc, label: DataDesc
) -> BatchMixer:
    """`mixer` with its number of classes, if it suits these batches."""
    if not mixer.mixes:
        return mixer
    if len(label.shape) > 1:
        raise ValueError("mixup and cutmix need one label for each image, which is its class")
    if mixer.mixup and data.dtype is np.uint8:
        raise UnsupportedError("dtype='uint8' cannot hold images after mixup")
    if not (mixer.num_classes or classes):
        raise ValueError("mixup and cutmix need num_classes, as these images do not name theirs")
    return replace(mixer, num_classes=mixer.num_classes or len(classes or ()))


def _check_classes(batch: StagedBatch, mixer: BatchMixer, dataset: ImageDataset) -> None:
    rows = batch.good_rows
    labels = batch.arrays()[1][rows]
    if (is_odd := ~np.isin(labels, np.arange(mixer.num_classes or 0))).any():
        raise LabelError(
            f"{dataset.location(batch.positions[rows[is_odd][0]])}: its label is "
            f"{labels[is_odd][0]:g}, which is none of the {mixer.num_classes} classes to mix"
        )


class ImageRecordIter(ImagePipeline):
    """Batches of images from a .rec file, decoded and augmented on threads.

    `path_imgidx` may list only some records; without it the file is scanned once. `path_imglist`
    names a .lst whose labels replace the records' own. A batch's `index` holds its records' ids.

    An epoch has each sample of the part once, and the last batch is padded, as `pad` says.
    The seed decides every epoch's order and augmentation.

    `settings` are MXNet's, with MXNet's defaults (see docs/images.md):

    - batches: `label_width`, `shuffle`, `seed`, `seed_aug`, `num_parts`, `part_index`, `dtype`,
      `preprocess_threads`, `prefetch_buffer`, `data_name`, `label_name`
    - geometry: `resize`, `max_rotate_angle`, `rotate`, `max_shear_ratio`, `pad`, `fill_value`,
      `rand_crop`, `random_resized_crop`, `mirror`, `rand_mirror`, `inter_method`, and `min_` and
      `max_` of `random_scale`, `aspect_ratio`, `img_size`, `crop_size` and `random_area`
    - colour: `brightness`, `contrast`, `saturation`, `random_h`, `random_s`, `random_l`,
      `pca_noise`
    - values: `mean_r`, `mean_g`, `mean_b`, `mean_a`, the same four of `std_`, `scale`,
      `max_random_contrast`, `max_random_illumination`

    and these of our own:

    - recipes: `rand_augment`, `random_erasing`, and `mixup` and `cutmix` with `num_classes`
    - `transform`: a function of Pillow's image, such as one of torchvision's.
    - `context`: the device to put batches on. With a list, `batch_size` rows are shared among the
      devices, and each step yields a list with a `DataBatch` for each.
    - `on_error`: "raise", or "skip" to leave bad samples out and count them in `skipped`.
    - `reduced_decode`: whether a JPEG that will be shrunk anyway is decoded at a reduced size.
    """

    @parsing_strings
    def __init__(
        self,
        *,
        path_imgrec: StrPath,
        data_shape: Sequence[int],
        batch_size: int,
        path_imgidx: StrPath | None = None,
        path_imglist: StrPath | None = None,
        **settings: Any,
    ) -> None:
        def open_dataset(skips_errors: bool) -> ImageDataset:
            return open_records(path_imgrec, path_imgidx, path_imglist, past_damage=skips_errors)

        super().__init__(open_dataset, data_shape, batch_size, **settings)


class ImageFolderIter(ImagePipeline):
    """Batches of images from files of their own. `settings` are those of `ImageRecordIter`.

    `root` is a folder with a folder for each class. The attribute `classes` then lists their names
    by label: sorted, or as the argument gives them, so that two sets can share their labels.

    Or `root` is a .lst whose paths start at its own folder. If they start elsewhere, give that
    folder as `root` and the .lst as `path_imglist`.

    A folder of images without class folders, or a list of paths, gives batches without labels.
    A batch's `paths` holds each row's file.

    Raises:
        FormatError: there are no images; or later, one of them is damaged.
        LabelError: there is a folder that `classes` lacks.

    Example:
        >>> batches = mx.io.ImageFolderIter("photos/train", (3, 32, 32), 2, resize=32)
        >>> batches.classes, batches.next().paths
        (['cat', 'dog'], ['photos/train/cat/0.jpg', 'photos/train/cat/1.jpg'])
    """

    def __init__(
        self,
        root: StrPath | Iterable[StrPath],
        data_shape: Sequence[int],
        batch_size: int,
        *,
        path_imglist: StrPath | None = None,
        classes: Sequence[str] | None = None,
        **settings: Any,
    ) -> None:
        def open_dataset(skips_errors: bool) -> ImageDataset:
            return open_files(root, path_imglist, classes)

        super().__init__(open_dataset, data_shape, batch_size, **settings)
