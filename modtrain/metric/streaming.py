"""How built-in metrics accumulate: in statistics that merge exactly, whatever the batches.

A statistic is a Python number, or a 64-bit scalar tensor while it is on a GPU. The same arithmetic
serves both, and nothing leaves a GPU until the metric is read. A statistic with axes stays
a tensor.
"""

import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..batch.tree import ArrayTree
from ..errors import LabelError, ShapeError
from ..ndarray.interop import as_tensor
from .base import EvalMetric, Names, as_list, overrides
from .labels import Ignored, Labels, RangeCheck, about_model, ignored_in, paired_outputs

__all__: list[str] = []

Stats = Sequence[Any]
# A shard's statistics, under the number of the output (0 if all are pooled) and their device.
Reading = tuple[tuple[int, torch.device], Stats]


@dataclass
class _Tally:
    """Each output's statistics, and beside them the sum and count that a script has written."""

    outputs: dict[int, Stats] = field(default_factory=dict)
    written: list[Any] = field(default_factory=lambda: [0.0, 0])


def _total(tally_name: str, position: int) -> Any:
    """One of MXNet's four running totals, worked out from the statistics when it is asked for."""

    def read(metric: "StreamingMetric") -> Any:
        return metric._totals(getattr(metric, tally_name))[position]

    def write(metric: "StreamingMetric", value: Any) -> None:
        totals = metric._totals(getattr(metric, tally_name))
        totals[position] = value
        setattr(metric, tally_name, _Tally(written=totals))

    return property(read, write, doc="One of the running totals, which a script may also set.")


class StreamingMetric(EvalMetric):
    """A metric whose value is that of the whole pass as one batch. Subclasses define `_measure`."""

    sum_metric = _total("_local", 0)
    num_inst = _total("_local", 1)
    global_sum_metric = _total("_global", 0)
    global_num_inst = _total("_global", 1)

    # Whether the value is a mean over the outputs of each one's own value.
    _per_output = False

    # See `deferred`.
    _deferred: tuple[Any, ...] = ()

    def __init__(self, name: str, output_names: Names, label_names: Names, **config: Any) -> None:
        self._start_over()
        super().__init__(name, output_names, label_names, has_global_stats=True, **config)

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):  # A new setting is not for the batches so far.
            self._count_deferred()
        super().__setattr__(name, value)

    def _measure(self, labels: Labels, pred: Tensor) -> Stats:
        """The statistics of one output on one shard. They must not share memory with either."""
        raise NotImplementedError

    def _merge(self, a: Stats, b: Stats) -> Stats:
        return list(map(operator.add, a, b))

    def _sum_and_count(self, stats: Stats) -> Sequence[float]:
        return stats

    def update(self, labels: Any, preds: Any) -> None:
        self._commit(self._read_lists(labels, preds))

    def update_dict(self, label: Mapping[str, Any], pred: Mapping[str, Any]) -> None:
        if overrides(self, "update"):
            super().update_dict(label, pred)
        else:
            self._commit(self._read_dicts(label, pred, *about_model.get()))

    def reset(self) -> None:
        self._start_over()

    def _start_over(self) -> None:
        self._unread: dict[tuple[int, Hashable], Stats] = {}
        self._range, self._deferred = RangeCheck(), ()
        self._local, self._global = _Tally(), _Tally()
        self._cleared = (0.0, 0)

    def _read_lists(self, labels: Any, preds: Any) -> list[Reading]:
        return self._read(list(enumerate(as_list(labels))), as_list(preds), *about_model.get())

    def _read_dicts(
        self, labels: Mapping[str, Any], outputs: Mapping[str, Any], ignored: Ignored, logits: bool
    ) -> list[Reading]:
        picked, preds = [*labels.items()], [*outputs.values()]
        if self.output_names is not None:
            preds = [pred for _, pred in self._pick(outputs, self.output_names, "output")]
        if self.label_names is not None:
            picked = self._pick(labels, self.label_names, "label")
        if logits and picked and self.output_names is None:
            preds = paired_outputs(outputs, len(picked))
        return self._read(picked, preds, ignored, logits)

    def _read(
        self,
        labels: Sequence[tuple[Any, Any]],
        preds: Sequence[Any],
        ignored: Ignored,
        logits: bool,
    ) -> list[Reading]:
        """Measure one shard and count nothing yet, so that an error leaves the metric as it was."""
        if len(labels) != len(preds):
            raise (ShapeError if labels else LabelError)(
                f"metric {self.name!r} needs one label for each output, but got {len(labels)} "
                f"label(s) and {len(preds)} output(s). Its output_names and label_names can pick "
                "those that belong together."
            )
        readings = []
        for number, (name, label) in enumerate(labels):
            if isinstance(label, ArrayTree) or isinstance(preds[number], ArrayTree):
                raise TypeError(
                    f"metric {self.name!r} needs arrays, but the label or the output is a list or "
                    "a dict. Pass eval_metric='loss', a torchmetrics object or an EvalMetric."
                )
            values, pred = as_tensor(label), as_tensor(preds[number])
            if values.numel() or pred.numel():
                skipped = ignored_in(name, ignored) if ignored else ()
                axes = vars(self).setdefault("_class_axes", {})  # An old pickle lacks it.
                stats = self._measure(Labels(values, name, self.name, skipped, logits, axes), pred)
                readings.append(((number if self._per_output else 0, pred.device), stats))
        return readings

    def _commit(self, readings: Iterable[Reading]) -> None:
        unread = self._unread
        for key, stats in readings:
            if key[1] == _HOST:
                stats = _on_host(stats)
            unread[key] = self._merge(unread[key], stats) if key in unread else stats

    def _count_deferred(self) -> None:
        if batches := self._deferred:
            self._deferred = ()
            self._commit(batches[0].read(self, batches))

    def _totals(self, tally: _Tally) -> list[Any]:
        self._count_deferred()
        # A label out of range takes the batches since the last read with it.
        unread, self._unread = self._unread, {}
        self._range.finish()
        for (number, _), stats in unread.items():
            stats = _on_host(stats)
            for outputs in (self._local.outputs, self._global.outputs):
                outputs[number] = (
                    self._merge(outputs[number], stats) if number in outputs else stats
                )

        total, count = tally.written
        for stats in tally.outputs.values():
            output_total, output_count = self._sum_and_count(stats)
            total, count = total + output_total, count + output_count
        return [total, count]


_HOST = torch.device("cpu")


def _on_host(stats: Stats) -> Stats:
    return [
        value if isinstance(value, (int, float)) else value.cpu() if value.ndim else value.item()
        for value in stats
    ]
