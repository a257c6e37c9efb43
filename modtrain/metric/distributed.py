"""One metric over the batches of several processes.

Built-in metrics count where they are, and their statistics are merged when a value is wanted.
Nobody knows how to merge a user's metric, so every process gives it every process's rows.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from itertools import zip_longest
from typing import Any

import torch

from .._distributed import ProcessGroup
from .._trees import map_arrays
from ..ndarray import NDArray
from ..ndarray.interop import as_tensor, to_mxnet
from .base import EvalMetric, as_list, overrides
from .composite import CompositeEvalMetric, is_mxnet_metric, is_streaming, update_any
from .labels import about_model
from .state import Tallies, merged, set_tallies, tallies
from .streaming import StreamingMetric

__all__: list[str] = []


class DistributedMetric:
    """`metric`, counted by all workers of `process_group`. Every method is theirs to call together.

    `update_metric` is given `local`, and `all_gather` follows it.
    """

    def __init__(self, metric: Any, process_group: ProcessGroup) -> None:
        self.metric = metric
        self._process_group = process_group
        self._built_in: list[StreamingMetric] = []
        self._relays: list[_Relay] = []
        mirror = self._mirror(metric) if process_group.size > 1 else metric
        self.local = mirror if self._relays else metric

    def all_gather(self) -> None:
        """Give the users' metrics this step's rows from all workers."""
        if self._relays:
            gathered = self._process_group.all_gather_object(
                [relay.take_calls() for relay in self._relays]
            )
            for relay, calls in zip(self._relays, zip(*gathered, strict=True), strict=True):
                relay.deliver(calls)

    def all_reduce(self) -> list[Tallies]:
        """Add the other workers' counts, at the end of a pass. Returns this worker's own."""
        own = [tallies(metric) for metric in self._built_in]
        if own:
            shares = zip(*self._process_group.all_gather_object(own), strict=True)
            for metric, share in zip(self._built_in, shares, strict=True):
                set_tallies(metric, merged(metric, share))
        return own

    @contextmanager
    def all_reduced(self) -> Iterator[None]:
        """Within `with`, the metric covers all workers. After it, the pass can go on."""
        own = self.all_reduce()
        try:
            yield
        finally:
            for metric, saved in zip(self._built_in, own, strict=True):
                set_tallies(metric, saved)

    def _mirror(self, metric: Any) -> Any:
        if is_streaming(metric):
            self._built_in.append(metric)
            return metric
        if isinstance(metric, CompositeEvalMetric) and not overrides(
            metric, "update", "update_dict"
        ):
            mirror = copy.copy(metric)
            mirror.metrics = [self._mirror(child) for child in metric.metrics]
            return mirror
        self._relays.append(_Relay(metric))
        return self._relays[-1]


Arrays = dict[Any, Any]
# Whether it was `update_dict`, the labels, the outputs, and the value of `about_model`.
_Update = tuple[bool, Arrays, Arrays, Any]


class _Relay(EvalMetric):
    """Holds back the calls that were meant for `metric`."""

    def __init__(self, metric: Any) -> None:
        super().__init__(getattr(metric, "name", "relay"))
        self._metric = metric
        self._calls: list[_Update] = []

    def update(self, labels: Any, preds: Any) -> None:
        self._hold(False, *(dict(enumerate(as_list(side))) for side in (labels, preds)))

    def update_dict(self, label: Mapping[str, Any], pred: Mapping[str, Any]) -> None:
        self._hold(True, label, pred)

    def take_calls(self) -> list[_Update]:
        calls, self._calls = self._calls, []
        return calls

    def deliver(self, by_worker: Sequence[list[_Update]]) -> None:
        for alike in zip_longest(*by_worker):
            for call in _joined([call for call in alike if call]):
                copy_context().run(self._make, *call)

    def _make(self, by_name: bool, labels: Arrays, preds: Arrays, about: Any) -> None:
        about_model.set(about)
        sides = [
            {
                key: NDArray(value) if torch.is_tensor(value) else value
                for key, value in side.items()
            }
            for side in (labels, preds)
        ]
        if by_name:
            update_any(self._metric, *sides)
        else:
            own = to_mxnet if is_mxnet_metric(self._metric) else lambda array: array
            self._metric.update(*(list(map(own, side.values())) for side in sides))

    def _hold(self, by_name: bool, *sides: Mapping[Any, Any]) -> None:
        labels, preds = map_arrays(lambda a: as_tensor(a).to("cpu", copy=True), [*map(dict, sides)])
        self._calls.append((by_name, labels, preds, about_model.get()))


def _joined(calls: list[_Update]) -> list[_Update]:
    """One call with the rows of all, unless their arrays differ in more than the first axis."""
    values = [[value for side in call[1:3] for value in side.values()] for call in calls]
    has_trees = not all(torch.is_tensor(value) for own in values for value in own)
    if has_trees or len({tuple(value.shape[1:] for value in own) for own in values}) > 1:
        return calls
    by_name, labels, preds, about = calls[0]
    labels = {key: torch.cat([call[1][key] for call in calls]) for key in labels}
    preds = {key: torch.cat([call[2][key] for call in calls]) for key in preds}
    return [(by_name, labels, preds, about)]
