"""Where an epoch ends, and which rows of its batches are samples and which are filler.

A pipeline says neither: a reader's batches are all full, and they never stop.
"""

import warnings
from typing import Any

from ..errors import ModtrainWarning
from .pipelines import Pipelines


class Count:
    """The count for sources of unknown length: every row is a sample until they end."""

    size = -1
    """The iterator's `size`."""

    batches: int | None = None
    """How many batches an epoch yields, where that is known."""

    _warned = False

    @property
    def is_over(self) -> bool:
        """Whether the epoch's last run has been counted."""
        return False

    @property
    def has_batches(self) -> bool:
        """Whether the epoch has more to yield. A batch that is dropped must still be run."""
        return True

    def samples_in(self, rows: list[int]) -> list[int]:
        """Count a run that gave each pipeline's `rows`, and say how many of them are samples."""
        return rows

    def next_epoch(self) -> None:
        """Start counting again, after an epoch that was read to its end."""

    def start_over(self) -> None:
        """Forget what has been counted of this epoch."""

    def state_dict(self) -> Any:
        """What has been counted so far, in plain values."""

    def load_state_dict(self, state: Any) -> None:
        """Go on from a `state_dict`."""

    def _warn(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"epochs of this DALI iterator may miss some samples and repeat others: {reason}",
                ModtrainWarning,
                stacklevel=2,
            )


class ShardCount(Count):
    """The count for a reader, from the size of the shard that each pipeline is in."""

    def __init__(self, pipelines: Pipelines, reader_name: str, *, drop: bool) -> None:
        metas = _reader_metas(pipelines, reader_name)
        meta, batch_size = metas[0], pipelines.batch_size
        samples, shards = meta["epoch_size"], meta["number_of_shards"]
        self._shard_sizes = [
            (shard + 1) * samples // shards - shard * samples // shards for shard in range(shards)
        ]
        self._shard_ids = [each["shard_id"] for each in metas]
        self._rotates = not meta["stick_to_shard"]
        self._batch_size = batch_size
        self._run = 0

        smallest, largest = min(self._shard_sizes), max(self._shard_sizes)
        self._runs = -(-largest // batch_size)
        self.batches: int = smallest // batch_size if drop else self._runs
        if drop:
            self.size = smallest
        else:
            self.size = largest if meta["pad_last_batch"] else self._runs * batch_size

        if len(set(self._shard_ids)) < len(metas):
            self._warn(
                f"its pipelines read shards {self._shard_ids} of {shards}. "
                "Give each reader its own shard_id, and set num_shards."
            )
        elif not meta["pad_last_batch"] and smallest != self._runs * batch_size:
            self._warn(
                f"{samples} samples in {shards} shard(s) do not fill batches of {batch_size}, so "
                f"reader {reader_name!r} runs on into the next epoch. Pass it pad_last_batch=True."
            )
        elif not all(pipeline.empty() for pipeline in pipelines.members):
            self._warn("its pipelines are already running. Give each iterator new pipelines.")
        elif pipelines.restored and self._rotates and smallest != largest:
            self._warn(
                "a restored pipeline does not tell which of its uneven shards it has moved on to. "
                f"Pass stick_to_shard=True to reader {reader_name!r}."
            )

    @property
    def is_over(self) -> bool:
        return self._run >= self._runs

    @property
    def has_batches(self) -> bool:
        return self._run < self.batches

    def samples_in(self, rows: list[int]) -> list[int]:
        read = self._run * self._batch_size
        self._run += 1
        left = (self._shard_sizes[shard] - read for shard in self._shard_ids)
        return list(map(min, rows, left))

    def state_dict(self) -> Any:
        return [self._run, list(self._shard_ids)]

    def load_state_dict(self, state: Any) -> None:
        self._run, self._shard_ids = state

    def next_epoch(self) -> None:
        self._run = 0
        if self._rotates:
            self._shard_ids = [(shard + 1) % len(self._shard_sizes) for shard in self._shard_ids]


class SizeCount(Count):
    """The count for a given number of samples, over all pipelines."""

    def __init__(self, pipelines: Pipelines, size: int, *, drop: bool, padded: bool) -> None:
        full = pipelines.batch_size * len(pipelines.members)
        self.size = self._left = size
        self.batches = size // full if drop else -(-size // full)
        self._fewest = full if drop else 1
        self._padded = padded
        self._has_readers = bool(pipelines.members[0].reader_meta())

    @property
    def is_over(self) -> bool:
        return self._left == 0

    @property
    def has_batches(self) -> bool:
        return self._left >= self._fewest

    def samples_in(self, rows: list[int]) -> list[int]:
        samples = list(rows)
        while sum(samples) > self._left:
            # Filler is taken to be spread evenly, with the odd rows on the last pipelines.
            samples[max(reversed(range(len(rows))), key=samples.__getitem__)] -= 1
        self._left -= sum(samples)
        if samples != rows and not self._padded:
            self._warn(
                f"size={self.size} ends inside a batch, whose other rows are lost. Pass "
                "reader_name instead, or last_batch_padded=True if the source pads that batch."
            )
        elif self._has_readers and len(set(samples)) > 1:
            self._warn(
                f"size={self.size} does not tell which shards are longer. Pass reader_name instead."
            )
        return samples

    def next_epoch(self) -> None:
        if self._left:
            self._warn(
                f"size={self.size}, but the sources ended after {self.size - self._left} samples. "
                "Correct size, or pass size=-1 to read them to their end."
            )
        self.start_over()

    def start_over(self) -> None:
        self._left = self.size

    def state_dict(self) -> Any:
        return self._left

    def load_state_dict(self, state: Any) -> None:
        self._left = state


def choose_count(
    pipelines: Pipelines, size: int, reader_name: str | None, *, drop: bool, padded: bool
) -> Count:
    """The most exact count that the iterator's arguments allow."""
    if size == 0:
        raise ValueError("size is 0: pass the samples in an epoch, or -1 to read to the end")
    if reader_name:
        if size > 0 or padded:
            raise ValueError(
                f"{'size' if size > 0 else 'last_batch_padded'} cannot be set together with "
                "reader_name, as it is then read from the reader"
            )
        return ShardCount(pipelines, reader_name, drop=drop)
    if size < 0:
        return Count()
    if reader_name := _reader_of_size(pipelines, size):
        count = ShardCount(pipelines, reader_name, drop=drop)
        count.size = size
        return count
    return SizeCount(pipelines, size, drop=drop, padded=padded)


def _reader_of_size(pipelines: Pipelines, size: int) -> str | None:
    """The pipelines' one reader, if `size` is all its data, as `pipe.epoch_size(name)` is."""
    readers = [pipeline.reader_meta() for pipeline in pipelines.members]
    if len(readers[0]) != 1 or any(each.keys() != readers[0].keys() for each in readers):
        return None
    [(name, meta)] = readers[0].items()
    whole = size in (meta["epoch_size"], meta["epoch_size_padded"])
    return name if whole and meta["number_of_shards"] == len(readers) else None


def _reader_metas(pipelines: Pipelines, name: str) -> list[dict[str, Any]]:
    metas = []
    for index, pipeline in enumerate(pipelines.members):
        readers = pipeline.reader_meta()
        if name not in readers:
            raise ValueError(
                f"reader_name is {name!r}, but the readers of pipeline {index} are "
                f"{sorted(readers)}. Pass name={name!r} to the reader; an external source needs "
                "no reader_name."
            )
        metas.append(readers[name])
    for key, setting in _SHARED_SETTINGS.items():
        values = [meta[key] for meta in metas]
        if len(set(values)) > 1:
            raise ValueError(
                f"reader {name!r} must have the same {setting} in all pipelines, but has {values}"
            )
    return metas


_SHARED_SETTINGS = {
    "epoch_size": "number of samples",
    "number_of_shards": "num_shards",
    "pad_last_batch": "pad_last_batch",
    "stick_to_shard": "stick_to_shard",
}
