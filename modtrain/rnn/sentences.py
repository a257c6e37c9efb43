"""From sentences to batches for a language model."""

import random
import warnings
from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from itertools import count
from typing import Any

import numpy as np

from .. import ndarray
from .._validation import whole_number
from ..errors import ModtrainWarning
from ..io import DataBatch, DataDesc, DataIter
from ..io.iterator import StateDict


def encode_sentences(
    sentences: Iterable[Iterable[Hashable]],
    vocab: dict[Any, int] | None = None,
    invalid_label: int = -1,
    invalid_key: Hashable = "\n",
    start_label: int = 0,
    unknown_token: Hashable | None = None,
) -> tuple[list[list[int]], dict[Any, int]]:
    """The sentences as lists of ids, and the vocabulary.

    Without `vocab`, words are numbered from `start_label` as they come. With it, a word that it
    lacks counts as `unknown_token`, which is added to it if need be.
    """
    ids = {invalid_key: invalid_label} if vocab is None else vocab
    taken = {invalid_label, *ids.values()}
    free = (number for number in count(start_label) if number not in taken)

    def encode(word: Hashable) -> int:
        if word not in ids and vocab is not None:
            if unknown_token is None:
                raise ValueError(f"the vocabulary lacks {word!r}: pass an unknown_token for such")
            word = unknown_token
        if word not in ids:
            ids[word] = next(free)
        return ids[word]

    return [[encode(word) for word in sentence] for sentence in sentences], ids


class BucketSentenceIter(DataIter):
    """Shuffled batches of sentences of like length, each word labelled with the next.

    A sentence is filled up with `invalid_label` to the shortest of `buckets` that holds it. By
    default, each length that fills a batch is a bucket. Only whole batches are given, so each
    epoch leaves out a few sentences of each bucket, at random. `layout` is "NT" or "TN".
    """

    def __init__(
        self,
        sentences: Sequence[Sequence[int]],
        batch_size: int,
        buckets: Sequence[int] | None = None,
        invalid_label: int = -1,
        data_name: str = "data",
        label_name: str = "softmax_label",
        dtype: Any = "float32",
        layout: str = "NT",
    ) -> None:
        super().__init__(whole_number("batch_size", batch_size, 1))
        self.major_axis = layout.find("N")
        if self.major_axis not in (0, 1):
            raise ValueError(f"layout must be 'NT' or 'TN', but is {layout!r}")
        self.data_name, self.label_name = data_name, label_name
        self.invalid_label, self.dtype, self.layout = invalid_label, dtype, layout

        if buckets is None or len(buckets) == 0:
            lengths = Counter(map(len, sentences))
            buckets = [length for length, n in lengths.items() if length and n >= batch_size]
        members = _by_bucket(sentences, sorted(map(int, buckets)), batch_size)
        self.buckets = list(members)
        self.data = [self._filled_up(group, length) for length, group in members.items()]
        starts = [range(0, len(rows) - batch_size + 1, batch_size) for rows in self.data]
        self.idx = np.array([(bucket, at) for bucket, each in enumerate(starts) for at in each])
        self._orders = [np.arange(len(rows)) for rows in self.data]
        self.default_bucket_key = self.buckets[-1]
        self.provide_data, self.provide_label = self._describe(self.default_bucket_key)
        self.reset()

    def reset(self) -> None:
        # These are MXNet's two generators, so that a seeded script sees the same batches.
        shuffled = list(range(len(self.idx)))
        random.shuffle(shuffled)
        self.idx = self.idx[shuffled]
        self._orders = [np.random.permutation(order) for order in self._orders]
        self.curr_idx = 0

    def next(self) -> DataBatch:
        if self.curr_idx >= len(self.idx):
            raise StopIteration
        bucket, start = self.idx[self.curr_idx]
        self.curr_idx += 1
        words = self.data[bucket][self._orders[bucket][start : start + self.batch_size]]
        following = np.roll(words, -1, axis=1)
        following[:, -1] = self.invalid_label
        data, label = (
            [ndarray.array(rows.T if self.major_axis else rows, dtype=self.dtype)]
            for rows in (words, following)
        )
        length = self.buckets[bucket]
        return DataBatch(data, label, 0, None, length, *self._describe(length))

    def _batch_count(self) -> int:
        return len(self.idx)

    def _get_state(self) -> StateDict:
        setup = {"batch size": self.batch_size, "bucket sizes": list(map(len, self.data))}
        return {"setup": setup, "batches": self.idx, "rows": self._orders, "cursor": self.curr_idx}

    def _set_state(self, state: StateDict) -> bool:
        if fits := state["setup"] == self._get_state()["setup"]:
            self.idx, self._orders, self.curr_idx = state["batches"], state["rows"], state["cursor"]
        return fits

    def _filled_up(self, sentences: list[Sequence[int]], length: int) -> np.ndarray:
        rows = np.full((len(sentences), length), self.invalid_label, self.dtype)
        for row, sentence in zip(rows, sentences, strict=True):
            row[: len(sentence)] = sentence
        return rows

    def _describe(self, length: int) -> tuple[list[DataDesc], list[DataDesc]]:
        shape = (length, self.batch_size) if self.major_axis else (self.batch_size, length)
        return (
            [DataDesc(self.data_name, shape, layout=self.layout)],
            [DataDesc(self.label_name, shape, layout=self.layout)],
        )


def _by_bucket(
    sentences: Sequence[Sequence[int]], lengths: list[int], batch_size: int
) -> dict[int, list[Sequence[int]]]:
    """The sentences of each bucket that has any."""
    groups: list[list[Sequence[int]]] = [[] for _ in range(len(lengths) + 1)]
    for sentence in sentences:
        groups[bisect_left(lengths, len(sentence))].append(sentence)
    too_long = groups.pop()
    if not any(groups):
        raise ValueError(
            f"none of the {len(sentences)} sentences fits into the buckets {lengths}. Pass longer "
            f"buckets; the default ones need {batch_size} sentences of one length."
        )
    if too_long:
        warnings.warn(
            f"{len(too_long)} of {len(sentences)} sentences are longer than the largest bucket, "
            f"{lengths[-1]}, and are left out",
            ModtrainWarning,
            stacklevel=3,
        )
    return {length: group for length, group in zip(lengths, groups, strict=True) if group}
