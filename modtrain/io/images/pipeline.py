"""The iterator that record files and folders share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..._validation import part_of, whole_number
from ...batch.data_batch import DataBatch, DataDesc
from ...context import as_context, cpu
from ...errors import CallOrderError
from ..iterator import DataIter
from ..prefetch import Prefetcher
from ..single_input import output_type
from . import options
from .augment import Augmenter
from .batching import Batcher, Staged
from .colour import Colour
from .delivery import Delivery
from .geometry import Geometry
from .normaliser import Normaliser
from .order import Order
from .picture import import_decoders
from .samples import Samples
from .skips import Skips


class ImagePipeline(DataIter):
    """Batches of the samples that `open_samples` gives, decoded and augmented on threads.

    `open_samples` is told whether bad samples are skipped. It may scan a large file, and so is
    called only once the arguments have been found good.
    """

    def __init__(
        self,
        open_samples: Callable[[bool], Samples],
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
        **augmentation: Any,
    ) -> None:
        super().__init__(whole_number("batch_size", batch_size, 1))
        channels, height, width = options.image_shape(data_shape)
        label_width = whole_number("label_width", label_width, 1)
        threads = whole_number("preprocess_threads", preprocess_threads, 1)
        depth = whole_number("prefetch_buffer", prefetch_buffer, 1)
        dtype = output_type(dtype, ("float32", "float16", "float64", "uint8"))
        skips_errors = options.skips_errors(on_error)
        geometry, colour, normalisation = options.share_out(
            type(self).__name__, augmentation, Geometry, Colour, Normaliser
        )
        augment = Augmenter(
            Geometry((height, width), **geometry), Colour(channels, **colour), reduced_decode
        )
        normaliser = Normaliser(channels, dtype, **normalisation)

        size = self.batch_size
        data = DataDesc(data_name, (size, channels, height, width), dtype)
        label = DataDesc(label_name, (size, label_width) if label_width > 1 else (size,))
        self.provide_data, self.provide_label = [data], [label]
        self._gives_lists = isinstance(context, (list, tuple))
        contexts = context if self._gives_lists else [cpu() if context is None else context]
        if not contexts:
            raise ValueError("context must name at least one device, but is empty")
        self._delivery = Delivery([as_context(c) for c in contexts], normaliser, data, label)

        samples = open_samples(skips_errors)
        part = part_of(len(samples), num_parts, part_index)
        self.num_samples = part.stop - part.start
        self._batcher = Batcher(
            samples=samples,
            order=Order(len(samples), part, bool(shuffle), options.seed_or_global(seed)),
            augment=augment,
            normaliser=normaliser,
            allocate=self._delivery.allocate,
            batch_size=size,
            seed=options.seed_or_global(seed if seed_aug is None else seed_aug),
            threads=threads,
            skips_errors=skips_errors,
            is_sound=np.zeros(len(samples), bool),
        )
        import_decoders()
        self._shards: list[DataBatch] = []
        self._skips = Skips()
        self._prefetcher: Prefetcher[Staged] = Prefetcher(threads, depth)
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
            self._skips.add(batch, len(self._batcher.samples))
            if len(batch.good_rows):
                self._shards = self._delivery.shards(batch)
                return True
        self._skips.report(type(self).__name__)
        return False

    def getdata(self) -> Any:
        return self._of_current(lambda shard: shard.data[0])

    def getlabel(self) -> Any:
        return self._of_current(lambda shard: shard.label[0])

    def getindex(self) -> Any:
        return self._of_current(lambda shard: shard.index)

    def getpad(self) -> Any:
        return self._of_current(lambda shard: shard.pad)

    def _pin_batches(self, gpu: torch.device | None) -> bool:
        self._delivery.pins_for = gpu
        return True

    def _seek_epoch(self, epoch: int) -> None:
        """Go to the start of this epoch."""
        self._skips.in_epoch = 0
        self._start(whole_number("epoch", epoch, 0), 0)

    def _place(self) -> dict[str, Any]:
        """Where the iterator stands after the batches handed out so far, in JSON's types."""
        return {
            "source": self._identity,
            "epoch": self._epoch,
            "batches": self._batches_taken,
            "order_seed": self._batcher.order.seed,
            "augment_seed": self._batcher.seed,
            "skips": self._skips.as_plain(),
        }

    def _resume(self, place: dict[str, Any]) -> bool:
        """Go on from `place`, with its seeds. If it does not fit, start its epoch and say False."""
        if place.get("source") != self._identity:
            self._seek_epoch(place["epoch"])
            return False
        order = replace(self._batcher.order, seed=place["order_seed"])
        self._batcher = replace(self._batcher, order=order, seed=place["augment_seed"])
        self._skips = Skips.from_plain(place["skips"])
        self._start(place["epoch"], place["batches"])
        return True

    def _start(self, epoch: int, first_batch: int) -> None:
        self._epoch, self._first_batch = epoch, first_batch
        self._shards = []
        self._prefetcher.start(self._batcher.jobs(epoch, first_batch))

    @property
    def _batches_taken(self) -> int:
        """In this epoch, counting those that raised an error or were skipped whole."""
        return self._first_batch + self._prefetcher.taken

    @property
    def _identity(self) -> dict[str, Any]:
        """What must be the same for a batch's number to mean the same samples."""
        order = self._batcher.order
        return {
            "samples": order.count,
            "part": [order.part.start, order.part.stop],
            "batch_size": self.batch_size,
            "shuffle": order.shuffle,
        }

    def _of_current(self, pick: Callable[[Any], Any]) -> Any:
        if not self._shards:
            raise CallOrderError("there is no current batch: iter_next() must return True first")
        picked = [pick(shard) for shard in self._shards]
        return picked if self._gives_lists else picked[0]
